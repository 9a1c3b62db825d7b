"""Times a sweep of 12 LoRA settings with `--halve` and without, and says whether both have the same winner."""

import argparse
import json
import tempfile
import time

from bench.speed import run
from bench.workloads import MODEL, sample

GRID = ["--over=optimizer.lr=[1e-4,3e-4,1e-3,3e-3]", "--over=lora.rank=[4,16,64]"]


def sweep(steps: int, *options: str) -> tuple[float, dict]:
    """Returns the whole command's seconds, and the winner's settings."""
    data = [f"data.train={sample('banking77_train.csv')}", "data.prompt=text", "data.response=category"]
    data += ["data.eval=0.01", "eval.limit=32", f"steps={steps}", "export.merge=false", "device=cpu"]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = json.loads(run("sapwood", "sweep", MODEL, *data, f"output={folder}", *GRID, *options, "--json"))
        return time.perf_counter() - began, result["runs"][0]["settings"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48)
    steps = parser.parse_args().steps
    halved_seconds, halved_winner = sweep(steps, "--halve")
    print(f"Halving: {halved_seconds:.0f} s, and the best is {halved_winner}", flush=True)
    whole_seconds, whole_winner = sweep(steps)
    print(f"Every run whole: {whole_seconds:.0f} s, and the best is {whole_winner}")
    print(f"{whole_seconds / halved_seconds:.2f}x as fast (target 2.5x)")


if __name__ == "__main__":
    main()
