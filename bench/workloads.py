"""The rows that every trainer is timed on, from the sample data that SAPWOOD_SAMPLES points at."""

import csv
import json
import os
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


def sample(name: str) -> Path:
    if not os.environ.get("SAPWOOD_SAMPLES"):
        sys.exit("Set SAPWOOD_SAMPLES to the folder of sample data; docs/performance.md lists the files.")
    return Path(os.environ["SAPWOOD_SAMPLES"], "data", name)


def peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


def gsm8k() -> list[dict]:
    rows = map(json.loads, sample("gsm8k_train_head.jsonl").read_text().splitlines())
    return [{"prompt": _turn("user", row["question"]), "completion": _turn("assistant", row["answer"])} for row in rows]


def banking77() -> list[dict]:
    with sample("banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = ", ".join(dict.fromkeys(row["category"] for row in rows))
    system = _turn("system", f"Classify the customer's message. Answer with one of: {labels}")
    return [
        {"prompt": system + _turn("user", row["text"]), "completion": _turn("assistant", row["category"])}
        for row in rows
    ]


@dataclass(frozen=True)
class Workload:
    all_rows: Callable[[], list[dict]]
    lora: bool
    target: float  # times the fastest peer
    examples: int = 16  # in a step
    peers: tuple[str, ...] = ("plain", "trl")

    def rows(self, steps: int) -> list[dict]:
        return random.Random(0).sample(self.all_rows(), steps * self.examples)


WORKLOADS = {
    "gsm8k-lora": Workload(gsm8k, lora=True, target=1.5),
    "gsm8k-full": Workload(gsm8k, lora=False, target=1.6),
    "banking77": Workload(banking77, lora=True, target=10),
}
