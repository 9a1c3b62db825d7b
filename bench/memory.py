"""The plan's peak memory against that of the whole `sapwood train` process, on a CPU. It needs Linux and 8 GiB."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench.workloads import EXPERTS, MODEL, QWEN3_5, banking77, gsm8k, instructions, preferences

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = "lora.rank=16"
GRPO = f"{LORA} objective=grpo grpo.rewards=[{__file__}:by_length] grpo.group_size=4 sampling.max_new_tokens=48"


def by_length(completions: list, **_: object) -> list[float]:
    """A reward that differs within a group, so that a run has something to learn."""
    return [float(len(str(completion))) for completion in completions]


def questions() -> list[dict]:
    return [{"prompt": row["prompt"]} for row in gsm8k()]


def solutions() -> list[dict]:
    return [{"text": f"{row['prompt'][0]['content']}\n{row['completion'][0]['content']}"} for row in gsm8k()]


class Case(NamedTuple):
    """A run of a few steps."""

    model: str
    rows: Callable[[], list[dict]]
    examples: int  # in a step
    settings: str = ""
    shape: dict | None = None  # with it, `model` is a family, whose weights are drawn
    steps: int = 3


CASES = {
    "full": Case(LARGER_MODEL, gsm8k, 2, "checkpoint.every=2"),
    "accumulating": Case(MODEL, gsm8k, 4, "batch.micro_tokens=512", steps=2),
    "lora": Case(MODEL, banking77, 8, LORA),
    "nf4": Case(MODEL, gsm8k, 2, f"{LORA} lora.quantize=nf4"),
    "dpo": Case(MODEL, preferences, 4, f"{LORA} objective=dpo"),
    "grpo": Case(MODEL, questions, 2, GRPO, steps=2),
    "staleness": Case(MODEL, questions, 2, f"{GRPO} grpo.staleness=1"),
    "distill": Case(MODEL, gsm8k, 2, f"{LORA} objective=distill distill.teacher={LARGER_MODEL}", steps=2),
    "qat": Case(MODEL, gsm8k, 2, "qat=q4_0", steps=2),
    "experts": Case("qwen3_moe", gsm8k, 4, shape=EXPERTS),
    "long": Case(MODEL, instructions, 4, LORA, steps=40),
    # No constant of the memory model was set from these.
    "gpt2": Case("openai-community/gpt2", solutions, 1, "data.max_length=512"),
    "hybrid": Case("qwen3_5_text", gsm8k, 4, LORA, shape=QWEN3_5),
}


def measure(case: Case, folder: Path) -> tuple[int, int, int]:
    """Trains a case, and returns the peaks in bytes: as planned, as its last step reported, and up to its exit."""
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in case.rows()))
    run = folder / "run"
    settings = [f"model={case.model}", f"data.train={rows}", f"batch.examples={case.examples}", f"steps={case.steps}"]
    settings += [*case.settings.split(), "device=cpu", "precision=fp32", f"output={run}"]
    if case.shape:
        settings += ["init=random", f"model_config={json.dumps(case.shape)}", f"tokenizer={MODEL}"]

    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "sapwood", "train", *settings], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    planned = json.loads((run / "run.json").read_text())["plan"]["peak_memory_bytes"]
    entries = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    reported = max(entry.get("peak_memory_bytes", 0) for entry in entries)
    return planned, reported, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    print(f"| Case | Planned MiB | Reported MiB | Measured MiB | Error |\n{'|---' * 5}|")
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            planned, reported, measured = measure(CASES[name], Path(folder))
        figures = " | ".join(f"{peak >> 20:,}" for peak in (planned, reported, measured))
        print(f"| {name} | {figures} | {planned / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
