"""Two ranks on one machine: Sapwood beside the plain loop under DDP and under FSDP2, and what a save costs."""

import argparse
import itertools
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch

from bench.speed import against, run
from bench.workloads import MODEL

TORCHRUN = ("torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m")
LAYOUTS = {
    "auto": ["parallel.layout=auto"],
    "sharded": [],
    "replicas": ["parallel.replicas=2"],
    "pipeline": ["parallel.pipeline=2"],
    "interleaved": ["parallel.pipeline=2", "parallel.interleave=2"],
    "tensor": ["parallel.tensor=2"],
}


def speed(name: str, layout: str, peers: list[str], rounds: int) -> None:
    print(f"\n{name}, two ranks, {layout}", flush=True)
    for peer in peers:
        against(peer, name, "fp32", rounds, *LAYOUTS[layout], ranks=2)


def state() -> None:
    """On each rank, with all weights training: the bytes that it holds, and how long a save holds it up."""
    from sapwood._config.load import load
    from sapwood._data.batching.batches import Batch
    from sapwood._data.examples import TARGET, Example
    from sapwood._objectives.base import Context
    from sapwood._objectives.sft import SFT
    from sapwood._parallel.gradients import local_gradients
    from sapwood._parallel.mesh import Mesh
    from sapwood._plan.parallel_dims import ParallelDims
    from sapwood._plan.plan import Plan
    from sapwood._runs.checkpointer import Checkpointer
    from sapwood._runs.record import RunRecord
    from sapwood._runs.run import Run
    from sapwood._runtime.world import World
    from sapwood._setup.model_setup import model_without_data
    from sapwood._training.optimizer import Optimizer
    from sapwood._training.runner import ModelRunner

    setup, world = model_without_data(load([MODEL])), World("cpu")
    mesh = Mesh(world, ParallelDims(shards=world.size))
    runner = ModelRunner(setup.spec, setup.initial_weights(), Plan(mesh.layout, "fp32", 64), mesh)
    runner.forward_backward(
        SFT(Context(runner)), Batch(1, [Example(torch.arange(32).numpy().astype("uint32") | TARGET)])
    )
    parts = Optimizer(runner.weights, setup.config.optimizer, mesh, on_host=False).parts()
    tensors = [part.values for part in parts.values()]
    held = sum(tensor.nbytes for tensor in (*tensors, *local_gradients(runner.weights).values()))
    print(f"Rank {world.rank} of {world.size}: {held / 2**20:,.0f} MiB of weights, gradients and optimizer state")
    if world.size == 1:
        saves = []
        writes = []
        with (
            tempfile.TemporaryDirectory() as folder,
            Checkpointer(run := Run(Path(folder)), setup.config.checkpoint, world) as saver,
        ):
            run.write_record(RunRecord(identity={}, steps=6, unbroken_steps=6, data={}, plan={}))
            run.rewind(0)
            for step in range(1, 7):
                saves.append(
                    timeit.timeit(partial(saver.save, parts, {"step": step, "best": {"step": None}}), number=1)
                )
                writes.append(timeit.timeit(saver.wait, number=1))
        print(f"A save holds training for {min(saves):.3f} s, and the next update for up to {min(writes):.1f} s")
    world.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gsm8k-lora", "gsm8k-full"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["auto"])
    parser.add_argument("--peers", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--state", action="store_true", help="only what each rank holds")
    options = parser.parse_args()
    if options.state:
        return state()
    if not sys.argv[1:]:
        print(run("bench.ranks", "--state") + run(*TORCHRUN, "bench.ranks", "--state"), end="", flush=True)
    for name, layout in itertools.product(options.workloads, options.layouts):
        speed(name, layout, options.peers, options.rounds)


if __name__ == "__main__":
    main()
