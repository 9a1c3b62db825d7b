"""The small sweeps behind `optimizer.lr=auto`: each method's held-out result at rates around its default."""

import argparse
import csv
import itertools
import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sapwood
from bench.workloads import MODEL, RANK, preferences, sample


def labels() -> list[dict]:
    with sample("banking77_train.csv").open(newline="") as file:
        return [{"prompt": row["text"], "response": row["category"]} for row in csv.DictReader(file)]


def instructions() -> list[dict]:
    return json.loads(sample("rasbt_instruction.json").read_text())


def verdicts() -> list[dict]:
    sides = itertools.cycle(["chosen", "rejected"])
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(preferences(), sides, strict=False)
    ]


def comparisons() -> list[dict]:
    pairs = itertools.permutations(range(1, 25), 2)
    return [
        {"question": f"Which is larger, {a} or {b}? Answer with one number.", "answer": max(a, b)} for a, b in pairs
    ]


@dataclass(frozen=True)
class Task:
    rows: Callable[[], list[dict]]
    metric: str
    settings: tuple[str, ...]
    held_out: int = 64
    most_rows: int = 1000


SAMPLED = ("grpo.rewards=final_number", "sampling.max_new_tokens=4", "batch.examples=8")
HEAD = ("head=classify", "data.prompt=prompt", "data.response=response")
TASKS = {
    "labels": Task(labels, "eval_loss", ("steps=20",)),
    "instructions": Task(instructions, "eval_loss", ("steps=15",)),
    # With rows enough for every held-out label to be among those of training.
    "classify": Task(labels, "eval_loss", ("steps=40", *HEAD), held_out=200, most_rows=3000),
    "dpo": Task(preferences, "eval_loss", ("steps=12", "batch.examples=8"), held_out=48),
    "kto": Task(verdicts, "eval_loss", ("steps=12", "batch.examples=8"), held_out=48),
    "grpo": Task(comparisons, "eval_reward", ("steps=12", *SAMPLED), held_out=100),
}


def trial(task: Task, *settings: str) -> str:
    rows = random.Random(0).sample(every := task.rows(), min(len(every), task.most_rows))
    with tempfile.TemporaryDirectory() as folder:
        for name, part in ("eval", rows[: task.held_out]), ("train", rows[task.held_out :]):
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        data = {name: Path(folder, f"{name}.jsonl") for name in ("train", "eval")}
        sapwood.train(*task.settings, *settings, model=MODEL, data=data, output=Path(folder, "run"))
        logged = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    first, *_, last = (line[task.metric] for line in logged if task.metric in line)
    return f"lr {max(line.get('lr', 0) for line in logged):.2g}: {task.metric} {first:.3f} to {last:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--rates", nargs="+", default=["auto"])
    parser.add_argument("--all-weights", action="store_true", help="in place of LoRA")
    options = parser.parse_args()
    adapter = [] if options.all_weights else [f"lora.rank={RANK}"]
    for name, rate in itertools.product(options.tasks, options.rates):
        print(f"{name}, {trial(TASKS[name], *adapter, f'optimizer.lr={rate}')}", flush=True)


if __name__ == "__main__":
    main()
