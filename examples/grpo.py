"""GRPO on a question whose answer can be checked. The model has four tokens, and is rewarded for the right number.

python examples/grpo.py [KEY=VALUE]...
"""

import itertools
import json
import random
import sys
from pathlib import Path

import sapwood

FOLDER = Path("runs/grpo")


def main() -> None:
    pairs = random.Random(0).sample(list(itertools.permutations(range(1, 25), 2)), 400)
    rows = [
        {"question": f"Which is larger, {a} or {b}? Answer with one number.", "answer": max(a, b)} for a, b in pairs
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"train": FOLDER / "questions.jsonl", "eval": 0.25},
        "grpo": {"rewards": ["final_number"]},
        "sampling": {"max_new_tokens": 4},
        "lora": {"rank": 16},
        "batch": {"examples": 8},
        "steps": 20,
        "output": FOLDER / "run",
    }
    sapwood.train(settings, *sys.argv[1:])


if __name__ == "__main__":
    main()
