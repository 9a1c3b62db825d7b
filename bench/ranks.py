"""Two ranks on one machine: Sapwood beside the plain loop under DDP and under FSDP2, and what a save costs."""

import argparse
import json
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch

from bench.speed import best_size, run, sapwood_run
from bench.workloads import MODEL

TORCHRUN = ("torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m")


def speed(name: str, steps: int) -> None:
    ours = sapwood_run(name, "fp32", steps, "parallel.devices=2")
    tokens, seconds = (sum(step[key] for step in ours[1:]) for key in ("tokens", "seconds"))
    print(f"\n{name}, two ranks\n  sapwood {tokens / seconds:6,.0f} tokens/s", flush=True)
    rates = {}
    for peer in "ddp", "fsdp":
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            run(*TORCHRUN, "bench.peers", peer, name, "fp32", best_size("plain", name, "fp32"), steps, result)
            rates[peer] = tokens / sum(json.loads(result.read_text())["seconds"])
        print(f"  {peer:7} {rates[peer]:6,.0f} tokens/s", flush=True)
    print(f"  {tokens / seconds / max(rates.values()):.2f}x {max(rates, key=rates.get)} (target 1.5x)", flush=True)


def state() -> None:
    """On each rank, with all weights training: the bytes that it holds, and how long a save holds it up."""
    from sapwood._checkpoint.checkpointer import Checkpointer
    from sapwood._checkpoint.run import Run
    from sapwood._commands.job import Job
    from sapwood._config.load import load
    from sapwood._config.parallel_dims import ParallelDims
    from sapwood._config.plan import Plan
    from sapwood._data.batches import Batch
    from sapwood._data.examples import TARGET, Example
    from sapwood._objectives.sft import SFT
    from sapwood._parallel.mesh import Mesh
    from sapwood._runtime.world import World
    from sapwood._training.gradients import local_gradients
    from sapwood._training.optimizer import Optimizer
    from sapwood._training.runner import ModelRunner

    job, world = Job(load([MODEL])), World("cpu")
    mesh = Mesh(world, ParallelDims(shards=world.size))
    runner = ModelRunner(job.spec, job.initial_weights(), job.config, Plan(mesh.layout, "fp32", 64), mesh)
    runner.forward_backward(SFT(job.config), Batch(1, [Example(torch.arange(32).numpy().astype("uint32") | TARGET)]))
    parts = Optimizer(runner.weights, job.config.optimizer, mesh, on_host=False).parts()
    tensors = [part.values for part in parts.values()]
    held = sum(tensor.nbytes for tensor in (*tensors, *local_gradients(runner.weights).values()))
    print(f"Rank {world.rank} of {world.size}: {held / 2**20:,.0f} MiB of weights, gradients and optimizer state")
    if world.size == 1:
        copies, saves = [], []
        with (
            tempfile.TemporaryDirectory() as folder,
            Checkpointer(run := Run(Path(folder)), job.config.checkpoint, world) as saver,
        ):
            run.rewind(0)
            for step in range(1, 7):
                saves.append(timeit.timeit(partial(saver.save, parts, {"step": step}), number=1))
                saver.wait()
                # Into the same memory, since a virtual machine's pages differ in speed.
                rooms = [part.values for part in saver._staged.values()]
                copies.append(timeit.timeit(partial(torch._foreach_copy_, rooms, tensors), number=1))
        print(f"A save holds training for {min(saves):.3f} s ({saves[0]:.2f} s at first); a copy, {min(copies):.3f} s")
    world.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gsm8k-lora", "gsm8k-full"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--state", action="store_true", help="only what each rank holds")
    options = parser.parse_args()
    if options.state:
        return state()
    print(run("bench.ranks", "--state") + run(*TORCHRUN, "bench.ranks", "--state"), end="", flush=True)
    for name in options.workloads:
        speed(name, options.steps)


if __name__ == "__main__":
    main()
