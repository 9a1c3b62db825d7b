"""Times whole steps of GRPO and of distillation beside TRL's trainers, each in a process of its own.

Stop tokens are suppressed on both sides, so that every reply has the same number of sampled tokens, and rewards go by
the sample's number, so that no group is flat. The first step isn't counted.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from bench.speed import run
from bench.workloads import MODEL, RANK, banking77, gsm8k, peak_memory


class Case(NamedTuple):
    all_rows: Callable[[], list[dict]]
    prompts: int  # in a step
    samples: int  # for each; one in distillation, which is on-policy, with the model as its own teacher
    tokens: int
    microbatch: int  # TRL's, in sequences
    target: float


CASES = {
    "grpo-gsm8k": Case(gsm8k, 2, 8, 64, 4, 3),
    "grpo-banking77": Case(banking77, 2, 8, 8, 2, 15),
    "distill-gsm8k": Case(gsm8k, 16, 1, 64, 4, 1.8),
}


def by_number(completions: list, **_: object) -> list[float]:
    return [float(number % 2) for number in range(len(completions))]


def by_sapwood(case: Case, rows: list[dict], steps: int, folder: Path) -> list[float]:
    import sapwood
    from sapwood._generation import replies

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    method = {"grpo": {"rewards": [by_number], "group_size": case.samples}}
    if case.samples == 1:
        method = {"distill": {"teacher": MODEL, "beta": 1, "on_policy": True}}
    settings = {"data.train": folder / "rows.jsonl", "data.shuffle": False, "batch.examples": case.prompts}
    settings |= {"sampling.max_new_tokens": case.tokens, "lora.rank": RANK, "export.merge": False, "steps": steps}
    with mock.patch.object(replies, "stop_settings", lambda *_: {}):
        sapwood.train(MODEL, method, settings, device="cpu", precision="fp32", output=folder / "run")
    found = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    assert all(step["completion_length"] == case.tokens for step in found)
    return [step["seconds"] for step in found]


def by_trl(case: Case, rows: list[dict], steps: int, folder: Path) -> list[float]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback

    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    def model() -> object:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    settings = {"output_dir": folder, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"max_steps": steps, "report_to": "none", "save_strategy": "no", "shuffle_dataset": False}
    settings |= {"max_completion_length": case.tokens, "generation_kwargs": {"min_new_tokens": case.tokens}}
    settings |= {"per_device_train_batch_size": case.microbatch}
    settings |= {"gradient_accumulation_steps": case.prompts * case.samples // case.microbatch}
    usual = {"train_dataset": Dataset.from_list(rows), "callbacks": [Clock()]}
    usual |= {"peft_config": LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")}
    if case.samples == 1:
        trl.DistillationTrainer(
            model(), teacher_model=model(), args=trl.DistillationConfig(beta=1, **settings), **usual
        ).train()
    else:
        trl.GRPOTrainer(model(), by_number, trl.GRPOConfig(num_generations=case.samples, **settings), **usual).train()
    return [after - before for before, after in pairwise(times)]


PROGRAMS = {"sapwood": by_sapwood, "trl": by_trl}


def measure(name: str, program: str, steps: int) -> dict:
    case = CASES[name]
    rows = [{"prompt": row["prompt"]} for row in random.Random(0).sample(case.all_rows(), steps * case.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        seconds = PROGRAMS[program](case, rows, steps, Path(folder))[1:]
    return {"seconds": sum(seconds) / len(seconds), "gib": peak_memory() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", choices=PROGRAMS, help="run one program here, and print its figures as JSON")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.cases[0], arguments.only, arguments.steps)))
        return
    print(
        "| Case | Sapwood, s a step | GiB | TRL, s a step | GiB | Times TRL | Target |\n|---|---|---|---|---|---|---|"
    )
    for name in arguments.cases:
        outputs = (run("bench.methods", name, "--only", program, "--steps", arguments.steps) for program in PROGRAMS)
        ours, theirs = (json.loads(output.splitlines()[-1]) for output in outputs)
        cells = " | ".join(f"{one[key]:.1f}" for one in (ours, theirs) for key in ("seconds", "gib"))
        print(f"| {name} | {cells} | {theirs['seconds'] / ours['seconds']:.2f} | {CASES[name].target} |", flush=True)


if __name__ == "__main__":
    main()
