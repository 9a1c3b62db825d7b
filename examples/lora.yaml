# LoRA on your own chats: sapwood train examples/lora.yaml data.train=my-chats.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/lora
data:
  train: chats.jsonl
  eval: 0.05
epochs: 2
lora: {rank: 16}
eval: {every: 50}
