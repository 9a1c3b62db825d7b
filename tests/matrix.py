"""Cases that cover every pair of options, and the program that ranks run to work through them."""

import itertools
import json
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from sapwood._commands.job import Job
from sapwood._commands.plan import Planning
from sapwood._config.layout import Layout
from sapwood._config.load import load
from sapwood._data.examples import STARTS_SEQUENCE, TARGET, Example
from sapwood._data.steps import Step
from sapwood._kernels.matmul import local
from sapwood._model.weights import Held, Layered, shapes_of
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.world import World
from sapwood._plan.hardware import present
from sapwood._training import selfcheck
from sapwood._training import trainer as trainer_module
from sapwood._training.meters import Meter
from sapwood._training.preference import Preference, ReferenceScores
from sapwood._training.trainer import Trainer

LR = 1e-2
# replicas, shards, context, tensor
LAYOUTS = [
    (1, 1, 1, 1),
    *[(2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2)],
    *[(2, 2, 1, 1), (1, 4, 1, 1), (1, 2, 1, 2), (1, 2, 2, 1), (1, 1, 2, 2), (2, 1, 1, 2), (2, 1, 2, 1), (1, 1, 1, 4)],
]
OPTIONS = {
    "layout": LAYOUTS,
    "lora": [None, {"rank": 3}],
    "recompute": ["none", "selective", "full"],
    "tied": [False, True],
    "share": [False, True],
    "micro_tokens": [24, 4096],
    "family": ["llama-biased", "llama-odd", "mistral", "qwen2", "qwen3"],
}


def every_pair(options, is_allowed=lambda _: True, cost=lambda _: 1):
    """Greedily: of many random cases, the one that covers the most pairs not yet covered, for its cost."""
    generator, cases = random.Random(0), []
    drawn = ({key: generator.choice(values) for key, values in options.items()} for _ in range(3000))
    candidates = [(case, set(itertools.combinations(map(repr, case.items()), 2))) for case in drawn if is_allowed(case)]
    wanted = set().union(*(pairs for _, pairs in candidates))
    while wanted:
        best, pairs = max(candidates, key=lambda one: len(one[1] & wanted) / cost(one[0]))
        cases.append(best)
        wanted -= pairs
    return cases


def steps(vocabulary=331):
    """A full step; one in which a rank gets no targets; and a short one, which leaves ranks with no examples."""
    generator = np.random.default_rng(0)

    def example(length, prefix=(), first_target=1):
        packed = np.array([*prefix, *generator.integers(0, vocabulary, length)], np.uint32)
        packed[first_target:] |= TARGET
        return Example(packed)

    full = [example(3 + 2 * n, range(9) if n % 3 else (), 4 + n) for n in range(1, 10)]
    return [Step(1, full), Step(2, [example(40, first_target=40), example(40, first_target=38)]), Step(3, [example(7)])]


def pair_steps():
    """The last leaves ranks with no pairs."""
    generator = np.random.default_rng(0)

    def pair(prompt):
        sides = [
            np.array([*prompt, *generator.integers(0, 331, generator.integers(1, 9))], np.uint32) for _ in range(2)
        ]
        for side in sides:
            side[len(prompt) :] |= TARGET
        sides[1][0] |= STARTS_SEQUENCE
        return Example(np.concatenate(sides), is_pair=True)

    pairs = [pair(range(length)) for length in range(2, 9)]
    return [Step(1, pairs[:6]), Step(2, pairs[1:]), Step(3, pairs[:1])]


def moved_adapters(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.05
        for name, shape in shapes.items()
        if "lora_A" in name or "lora_B" in name
    }


def planned(*settings):
    """The job, its plan and its mesh, in one process on the CPU."""
    job = Job(load(settings))
    return job, Planning(job, present("cpu"), Layout()).assessment.plan, Mesh(World("cpu"), Layout())


def trainer_for(*settings, change=lambda plan: plan):
    job, plan, mesh = planned(*settings)
    model = job.outline(plan)
    weights = Layered(Held(moved_adapters(shapes_of(model))), job.first_weights(model))
    return Trainer(model, weights, job.config, change(plan), mesh)


def run_case(world, mesh, settings):
    config = load([settings])
    job = Job(config)
    plan = Planning(job, present("cpu"), mesh.layout).assessment.plan
    model = job.outline(plan)
    weights = Layered(Held(moved_adapters(shapes_of(model))), job.first_weights(model))
    trainer = Trainer(model, weights, config, plan, mesh)
    meter, optimizer, found = Meter(trainer, plan), trainer.optimizer, []

    def parts(tensors):
        return {name: (region_of(optimizer.weights[name]), local(t).detach().clone()) for name, t in tensors.items()}

    if "dpo" in settings:
        (scores := ReferenceScores()).add(trainer, [pair for step in pair_steps() for pair in step.examples])
        trainer.objective = Preference(config.dpo, scores, mesh, model.balance)
    for step in pair_steps() if "dpo" in settings else steps():
        outcome = trainer.gradient(step)
        gradients = parts({name: gradient / outcome.loss_scale for name, gradient in optimizer.gradients().items()})
        optimizer.update(LR, outcome.grad_norm, outcome.loss_scale)
        optimizer.clear()
        reading = meter.read(step, outcome.forests, is_last=True)
        flops = reading["tflops_per_device"] * reading["seconds"] * world.size
        found.append({**outcome.figures, "norm": outcome.grad_norm, "gradients": gradients, "flops": flops})
    return {"steps": found, "weights": parts(optimizer.weights)}


def launch(folder, ranks, cases, backend="aot_eager"):
    """Each rank's results, and the process. `aot_eager` traces as the real compiler does, but generates no code."""
    (folder / "cases.json").write_text(json.dumps(cases))
    command = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", __file__, folder, backend]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=900)
    return [torch.load(file, weights_only=False) for file in sorted(folder.glob("rank-*.pt"))], done


def whole(parts_by_rank):
    """Put together from the ranks' parts. Copies must agree, and nothing may be missing."""
    tensors = {}
    for name in parts_by_rank[0]:
        parts = [own[name] for own in parts_by_rank]
        shape = [max(region[dim].stop for region, _ in parts) for dim in range(len(parts[0][0]))]
        tensors[name] = torch.full(shape, torch.nan)
        for region, values in parts:
            assert tensors[name][region].isnan().all() or torch.equal(tensors[name][region], values.float())
            tensors[name][region] = values
    return tensors


def main(folder, backend):
    world, meshes, results = World("cpu"), {}, {}
    torch.compile = partial(torch.compile, backend=backend)
    selfcheck.warn = trainer_module.warn = pytest.fail  # a fallback would pass for the fast path
    for name, (layout, settings) in json.loads((folder / "cases.json").read_text()).items():
        layout = Layout(*layout)
        meshes[layout] = meshes.get(layout) or Mesh(world, layout)
        print(name, file=sys.stderr)
        results[name] = run_case(world, meshes[layout], settings)
    torch.save(results, folder / f"rank-{world.rank}.pt")
    world.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
