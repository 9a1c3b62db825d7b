"""Sets `plan`'s time for a step, with `--measure` and without, beside the steps of the real run.

The run stays alive and waits while the plans are made, halfway through its timed steps, so that all meet the same
drift. After a step to warm up, those steps go once through the rows. Replies never stop before their limit, and no
group is flat, as the plan assumes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import sapwood
from bench.turns import contestant, processor
from bench.workloads import WORKLOADS, Workload, gsm8k

TIMED_STEPS = 4
EPOCHS = 100  # so many that DPO's one reference pass, which the plan spreads over the steps, counts for nothing
BY_NUMBER = "def by_number(completions):\n    return [number % 2 for number in range(len(completions))]\n"
GRPO = "grpo.rewards={folder}/rewards.py:by_number grpo.group_size=8 sampling.max_new_tokens=48"


class Case(NamedTuple):
    workload: Workload
    examples: int  # in a step
    settings: str = ""
    ranks: int = 1


def gsm8k_prompts() -> list[dict]:
    return [{"prompt": row["prompt"]} for row in gsm8k()]


CASES = {
    "gsm8k-lora": Case(WORKLOADS["gsm8k-lora"], 4),
    "gsm8k-full": Case(WORKLOADS["gsm8k-full"], 3),
    "banking77": Case(WORKLOADS["banking77"], 8),
    "dpo": Case(WORKLOADS["dpo"], 8),
    "grpo": Case(Workload(gsm8k_prompts, lora=True), 1, GRPO),
    "two-ranks": Case(WORKLOADS["gsm8k-full"], 4, ranks=2),
    # Nothing was tuned on these.
    "360m": Case(WORKLOADS["held-out"], 8),
    "nf4": Case(WORKLOADS["gsm8k-lora"], 3, "lora.quantize=nf4 memory.recompute=full"),
    "experts": Case(WORKLOADS["experts-full"], 4),
}


def settings_of(case: Case, folder: Path) -> list[str]:
    (folder / "rewards.py").write_text(BY_NUMBER)
    settings = replace(case.workload, examples=case.examples).settings(folder, TIMED_STEPS)
    further = case.settings.format(folder=folder).split()
    return [*settings, *further, f"epochs={EPOCHS}", f"parallel.devices={case.ranks}"]


def train(settings: list[str]) -> None:
    from bench.ours import train_in_turns
    from sapwood._inference import replies
    from sapwood._setup import run_setup

    with (
        mock.patch.object(replies, "stop_settings", lambda *_: {}),
        mock.patch.object(run_setup, "chat_writer_for", lambda _: None),  # the chats for drift only delay the start
    ):
        train_in_turns(*settings)


def measured_plan(settings: list[str]) -> tuple[dict, float]:
    """Returns the plan of a new process, and the seconds that its whole command took."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "sapwood", "plan", "--measure", "--json", *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout), time.perf_counter() - began


def compare(name: str) -> None:
    from sapwood._planner.hardware import matmul_flops

    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_of(case, Path(folder))
        with contestant(["bench.forecasts", "--train", *settings], case.ranks) as run:
            for _ in range(1 + TIMED_STEPS // 2):
                run.step()
            matmul_flops.cache_clear()  # so that the plan has this moment's rate
            modelled = sapwood.plan(*settings)
            measured, took = measured_plan(settings)
            for _ in range(TIMED_STEPS // 2):
                run.step()
    steps = run.seconds[1:]
    print(f"    steps of {', '.join(f'{seconds:.2f}' for seconds in steps)} s", file=sys.stderr)
    real = statistics.mean(steps)
    errors = " | ".join(f"{plan['step_seconds'] / real - 1:+.0%}" for plan in (modelled, measured))
    print(f"| {name} | {real:.2f} | {errors} | {took:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    print(processor())
    print("| Case | A real step, s | Error of `plan` | With `--measure` | Which took, s |", "|---" * 5 + "|", sep="\n")
    for name in options.cases:
        compare(name)


if __name__ == "__main__":
    main()
