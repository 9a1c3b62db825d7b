# Teaches the form of the game's calls, from chats whose guesses are random. See docs/guides/agents.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/guessing/chats.jsonl, chat_template: examples/guessing/template.jinja}
lora: {rank: 16}
batch: {examples: 6}
optimizer: {lr: 1e-3}
output: runs/guessing/warm
