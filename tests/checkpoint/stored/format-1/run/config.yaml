model: base
tokenizer: null
init: pretrained
output: run
resume_from: null
seed: 0
data:
  prompt: null
  response: null
  text: null
  system: null
  train:
  - prompt: null
    response: null
    text: null
    system: null
    path: chats.jsonl
    weight: null
    limit: null
    name: null
    split: null
    revision: null
  eval: null
  chat_template: null
  template_args: {}
  special_tokens: text
  train_on: assistant
  max_length: auto
  long_rows: turns
  shuffle: true
  bad_rows: stop
  cache: null
epochs: 1.0
steps: 6
skip_steps: []
batch:
  examples: 3
  tokens: null
  micro_tokens: auto
  share_prefixes: true
optimizer:
  name: adamw
  lr: 0.05
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  clip: 1.0
  dtype: fp32
schedule:
  name: cosine
  warmup: 0.05
  decay: null
  floor: 0.0
lora:
  rank: 2
  alpha: auto
  dropout: 0.1
  targets:
  - q_proj
  - down_proj
  quantize: none
device: cpu
precision: fp32
attention: auto
compile: auto
memory:
  recompute: auto
  offload: auto
  mlp_chunk: auto
  limit: auto
parallel:
  devices: auto
  replicas: 1
  tensor: 1
  context: 1
  timeout: 10m
  restarts: 0
checkpoint:
  every: 3
  keep: 2
  keep_every: null
eval:
  every: null
  limit: null
  max_new_tokens: auto
export:
  merge: true
  dtype: auto
log:
  every: 1
  profile: null
