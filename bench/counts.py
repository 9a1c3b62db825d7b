"""Counts a step's waits, launches, graphs, memory and bytes moved, on the stand-in CUDA driver. No GPU is involved."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from bench import gpu, gpu_cases
from bench.gpu_cases import Case, row_lengths
from bench.gpu_peer import peer_steps
from bench.shapes import SHAPES
from bench.traffic import Traffic
from tests.support import standin

STEPS = 4  # the last is counted


@dataclass(frozen=True)
class Counted:
    gpu: str
    case: Case
    more: tuple[str, ...] = ()


CASES = {name: Counted("H100", case) for name, case in gpu_cases.CASES.items() if not case.system_prompt} | {
    "7b-qlora-t4": Counted("T4", Case("Mistral-7B", 2048, 8, precision="fp16"), ("lora.quantize=nf4",)),
    "30b-moe-lora": Counted("H100", Case("Qwen3-30B-A3B", 2048, 4)),
}


class Unset:
    """Weights with whatever values are there, since the stand-in computes none."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes = shapes

    def read(self, name: str, region: tuple[slice, ...] = ()) -> torch.Tensor:
        return torch.empty((), dtype=torch.bfloat16, device="cuda").expand(self.shapes[name])[region]


def sapwood_steps(counted: Counted, folder: Path, facts: dict) -> Iterator[None]:
    """Plans and trains as `sapwood train` does, with the settings of `make bench-gpu`, but reads no weights."""
    from sapwood._config.load import load
    from sapwood._models.files.sources import shapes_of
    from sapwood._parallel.mesh import Mesh
    from sapwood._plan.parallel_dims import ParallelDims
    from sapwood._planner.hardware import present
    from sapwood._runtime.world import World
    from sapwood._setup.run_setup import set_up_run
    from sapwood._setup.trainer import objective_for
    from sapwood._training.meters import Meter
    from sapwood._training.optimizer import Optimizer
    from sapwood._training.runner import ModelRunner

    case = counted.case
    (folder / "config.json").write_text(json.dumps(SHAPES[case.shape] | {"max_position_embeddings": 8192}))
    gpu.write_tokenizer(folder)
    rows = gpu.write_rows(case, folder / "rows.jsonl", STEPS)
    places = {"model": folder, "data.train": rows, "data.cache": folder / "cache"}
    hardware = replace(present("cuda"), host_memory=2**50)  # nothing is saved, so this machine's memory mustn't count
    setup = set_up_run(load([gpu.settings(case, "cuda") | places, *counted.more]), hardware, ParallelDims())
    estimate, spec, mesh = setup.planner.estimate, setup.model.spec, Mesh(World("cuda"), ParallelDims())
    runner = ModelRunner(spec, Unset(shapes_of(spec.meta_model)), estimate.plan, mesh)
    objective = objective_for(setup, runner)
    assert runner.plan == estimate.plan, "a part of the fast path failed"
    facts |= {"planned": estimate.memory.total, "plan": str(runner.plan)}
    meter, optimizer = (
        Meter(runner),
        Optimizer(runner.weights, setup.config.optimizer, mesh, runner.plan.offloads("optimizer")),
    )
    for batch in setup.batches():
        result = runner.forward_backward(objective, batch)
        optimizer.step(gpu.LEARNING_RATE, result.grad_norm, result.loss_scale)
        optimizer.zero_grad()
        meter.read(batch, result.forests, may_be_short=False)
        assert runner.packer.budget == runner.plan.micro_tokens, "memory ran out"
        yield


def count(name: str) -> dict:
    """In a process on the stand-in."""
    from torch._dynamo.utils import counters

    counted, facts, traffic = CASES[name], {}, Traffic()
    with tempfile.TemporaryDirectory() as folder:
        is_peer = name.endswith("-peer")
        steps = peer_steps(counted.case, "cuda", STEPS) if is_peer else sapwood_steps(counted, Path(folder), facts)
        for _ in range(STEPS - 1):
            next(steps)
        before = {kind: standin.counter(kind) for kind in ("waits", "launches")}
        with traffic.counting():
            next(steps)
    facts |= {kind: standin.counter(kind) - earlier for kind, earlier in before.items()}
    facts |= {"graphs": counters["stats"]["unique_graphs"], "peak": torch.cuda.max_memory_reserved()}
    tokens = sum(row_lengths(counted.case, STEPS - 1))
    return facts | {"tokens": tokens, "bytes": traffic.other.total() / tokens, "largest": traffic.other.most_common(25)}


def measure(name: str) -> dict:
    program = f"import json; from bench.counts import count; print(json.dumps(count({name!r})))"
    environment = standin.environment(CASES[name].gpu)
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=gpu.ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def row(name: str, facts: dict) -> str:
    planned = f"{facts['planned'] / 2**30:.1f}" if "planned" in facts else ""
    cells = [name, facts["waits"], f"{facts['launches']:,}", facts["graphs"], f"{facts['peak'] / 2**30:.1f}", planned]
    cells.append(f"{facts['bytes'] / 1e6:.1f}")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--kernels", action="store_true", help="also the plan, and the kernels that move most")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; the cases are {', '.join(CASES)}")
    print(f"Counted on the stand-in driver, with torch {torch.__version__}.")
    columns = "Case", "Host waits", "Launches", "Graphs", "Peak GiB", "Planned GiB", "Other MB a token"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.cases:
        facts = measure(name)
        print(row(name, facts), flush=True)
        if options.kernels:
            tokens = facts["tokens"]
            print(facts.get("plan", ""))
            print(*(f"{moved / tokens / 1e6:8.2f} MB  {kernel[:130]}" for kernel, moved in facts["largest"]), sep="\n")


if __name__ == "__main__":
    main()
