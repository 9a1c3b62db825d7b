# GRPO on the guessing game. Add grpo.environment or grpo.agent, as docs/guides/agents.md does.
model: runs/guessing/warm
data: {train: runs/guessing/train.jsonl, eval: runs/guessing/held_out.jsonl}
sampling: {max_new_tokens: 80}
lora: {rank: 16}
grpo: {group_size: 6}
batch: {examples: 6}
optimizer: {lr: 3e-4}
schedule: {name: constant, warmup: 0}
