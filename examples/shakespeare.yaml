# A small model that learns Shakespeare on a laptop, from Andrej Karpathy's "tiny Shakespeare" or any other text:
#   sapwood train examples/shakespeare.yaml data.train=tinyshakespeare.txt
#   sapwood chat runs/shakespeare --prompt "ROMEO:" eval.max_new_tokens=60
model: llama
init: random
model_config:
  hidden_size: 96
  num_hidden_layers: 4
  num_attention_heads: 3
  intermediate_size: 256
  max_position_embeddings: 128
  tie_word_embeddings: true
tokenizer: openai-community/gpt2
output: runs/shakespeare
data: {train: tinyshakespeare.txt, eval: 0.02}
batch: {examples: 8}
optimizer: {name: muon, lr: 5.0e-3}
eval: {every: 100}
log: {every: 20}
