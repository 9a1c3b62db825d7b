"""A model learns by GRPO to call a tool for products that it can't work out.

A model this small never calls one by chance, so a short fine-tuning first shows it how, in one chat of three. In the
others it guesses. Only the reward, a right answer, then tells it which is the better way.

    python examples/tools.py
"""

import json
import random
from pathlib import Path

from transformers.utils import get_json_schema

import sapwood

FOLDER = Path("runs/tools")
USUAL = {"lora": {"rank": 16}, "schedule": {"name": "constant", "warmup": 0}}


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def chat(a: int, b: int, calls: bool) -> dict:
    call = {"role": "assistant", "tool_calls": [{"name": "multiply", "arguments": {"a": a, "b": b}}]}
    with_the_tool = [call, {"role": "tool", "content": str(a * b)}] if calls else []
    question, answer = {"role": "user", "content": f"{a} * {b}"}, {"role": "assistant", "content": str(a * b)}
    return {"messages": [question, *with_the_tool, answer], "tools": [get_json_schema(multiply)]}


def write(name: str, rows: list[dict]) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return FOLDER / name


def main() -> None:
    generator = random.Random(0)
    numbers = [(generator.randint(100, 999), generator.randint(12, 99)) for _ in range(320)]
    chats = write("chats.jsonl", [chat(a, b, calls=n % 3 == 0) for n, (a, b) in enumerate(numbers[:160])])
    shown = sapwood.train(
        USUAL,
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data={"train": chats, "chat_template": "basic"},
        batch={"examples": 8},
        optimizer={"lr": 1e-3},
        output=FOLDER / "shown",
    )
    questions = write("questions.jsonl", [{"question": f"{a} * {b}", "answer": a * b} for a, b in numbers[160:]])
    sapwood.train(
        USUAL,
        model=shown["model"],
        data={"train": questions, "eval": 0.25},
        grpo={"rewards": ["exact_match"], "tools": [multiply], "group_size": 4, "max_turns": 2, "loss": "grpo"},
        sampling={"max_new_tokens": 80},
        batch={"examples": 4},
        optimizer={"lr": 3e-4},
        steps=8,
        output=FOLDER / "run",
    )


if __name__ == "__main__":
    main()
