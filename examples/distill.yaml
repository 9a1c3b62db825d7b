# On-policy distillation. The teacher is the result of examples/grpo.py, so run that first. Any model with the student's
# tokens will do, and it is usually a larger one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
distill: {teacher: runs/grpo/run, beta: 1.0, on_policy: true}
data: {train: runs/grpo/questions.jsonl, eval: 0.25}
sampling: {max_new_tokens: 4}
lora: {rank: 16}
steps: 15
output: runs/distilled
