# A Llama of 1,055,991,808 parameters, sharded over every GPU. See first: sapwood plan examples/pretrain-1b.yaml
model: llama
init: random
model_config:
  hidden_size: 2048
  num_hidden_layers: 18
  num_attention_heads: 16
  intermediate_size: 5632
  vocab_size: 32000
  max_position_embeddings: 2048
  tie_word_embeddings: false
tokenizer: tokenizer.model   # SentencePiece, or any model's name, with at most 32,000 tokens
output: runs/1b
data:
  train: corpus/*.jsonl.zst
  eval: 0.0005
  max_length: 2048
steps: 20000
batch: {tokens: 1048576}
optimizer: {name: muon, lr: 6.0e-4, weight_decay: 0.1, betas: [0.95, 0.95]}
schedule: {name: wsd, warmup: 500, decay: 0.2}
memory: {recompute: selective}
checkpoint: {every: 30m, keep_every: 5000}
eval: {every: 1000}
log: {every: 10, profile: 30-31}
