"""Cases that cover every pair of options, and the program that ranks run to work through them."""

import gc
import itertools
import json
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import cpu_flash
import cuda_quirks
import numpy as np
import pytest
import torch

from sapwood._config.load import load
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import STARTS_SEQUENCE, TARGET, Example
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.matmul import local
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.sources import ChainedSource, InMemorySource, shapes_of
from sapwood._objectives.base import Context
from sapwood._objectives.dpo import DPO
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._objectives.retain import Retain
from sapwood._objectives.sft import SFT
from sapwood._parallel.gradients import local_gradients
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.parts import region_of
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import SamplingPlan
from sapwood._planner.hardware import present
from sapwood._process import spare_the_collector
from sapwood._runs.general_chats import BaseChat
from sapwood._runtime.world import World
from sapwood._setup.planning import planner_without_data
from sapwood._setup.run_setup import set_up_run
from sapwood._setup.sampler import sampler_for
from sapwood._setup.trainer import objective_for
from sapwood._setup.users_code import rollout_setup
from sapwood._training import runner
from sapwood._training.meters import Meter
from sapwood._training.optimizer import ClippedApart, Optimizer
from sapwood._verify import selfcheck

LR = 1e-2
# replicas, shards, context, tensor; and then pipeline, expert, interleave
LAYOUTS = [
    (1, 1, 1, 1),
    *[(2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2)],
    *[(2, 2, 1, 1), (1, 4, 1, 1), (1, 2, 1, 2), (1, 2, 2, 1), (1, 1, 2, 2), (2, 1, 1, 2), (2, 1, 2, 1), (1, 1, 1, 4)],
    *[(1, 1, 1, 1, 2), (1, 1, 1, 1, 2, 1, 2), (1, 1, 1, 1, 4), (1, 2, 1, 1, 2), (2, 1, 1, 1, 2, 1, 2)],
    *[(1, 1, 2, 1, 2), (1, 1, 1, 2, 2)],
]
EXPERT_LAYOUTS = [(1, 2, 1, 1, 1, 2), (1, 4, 1, 1, 1, 2), (2, 2, 1, 1, 1, 2), (1, 1, 2, 1, 1, 2), (1, 2, 1, 2, 1, 4)]
EXPERT_LAYOUTS += [(1, 2, 1, 1, 2, 2), (1, 1, 1, 2, 2, 2)]
OPTIONS = {
    "layout": LAYOUTS,
    "lora": [None, {"rank": 3}],
    "recompute": ["none", "selective", "full"],
    "tied": [False, True],
    "share": [False, True],
    "micro_tokens": [24, 4096],
    "family": ["llama-biased", "llama-odd", "mistral", "qwen2", "qwen3"],
}


def ranks_of(layout):
    return ParallelDims(*layout).devices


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
    return [
        Batch(1, full),
        Batch(2, [example(40, first_target=40), example(40, first_target=38)]),
        Batch(3, [example(7)]),
    ]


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
    return [Batch(1, pairs[:6]), Batch(2, pairs[1:]), Batch(3, pairs[:1])]


def general_chats(vocabulary=331, k=8):
    """Three chats with made-up distributions. Their contexts share a prefix, and their top tokens span all shards."""
    generator = np.random.default_rng(0)

    def chat(length):
        context = [1, 2, 3, *generator.integers(0, vocabulary, length).tolist()]
        reply = generator.integers(0, vocabulary, length).tolist()
        top_tokens = np.array([generator.permutation(vocabulary)[:k] for _ in reply], np.int32)
        top_probs = generator.dirichlet(np.ones(k + 1), length)[:, :k].astype(np.float32)
        return BaseChat("", "", context, reply, top_tokens, top_probs)

    return [chat(length) for length in (3, 9, 14)]


def moved_adapters(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.05
        for name, shape in shapes.items()
        if "lora_A" in name or "lora_B" in name
    }


def alone():
    return Mesh(World("cpu"), ParallelDims())


def set_up(*settings, layout=None):
    return set_up_run(load(settings), present("cpu"), layout or ParallelDims())


class Session:
    """A runner and its optimizer, for tests that take steps by hand. Adapters start away from zero."""

    def __init__(self, *settings, mesh=None, change=lambda plan: plan):
        mesh = mesh or alone()
        self.config = load(settings)
        self.setup = set_up(*settings, layout=mesh.layout) if self.config.data.train else None
        planner = self.setup.planner if self.setup else planner_without_data(self.config, present("cpu"), mesh.layout)
        model, plan = planner.model, planner.estimate.plan
        weights = ChainedSource(
            InMemorySource(moved_adapters(shapes_of(model.spec.meta_model))), model.initial_weights()
        )
        self.runner = runner.ModelRunner(model.spec, weights, change(plan), mesh, self.config.seed)
        self.retain = Retain(general_chats(), self.config.retain, self.config.seed) if self.config.retain else None
        self.objective = SFT(Context(self.runner, added_term=self.retain))
        self.optimizer = Optimizer(self.runner.weights, self.config.optimizer, mesh, plan.offloads("optimizer"))

    def use_dpo(self, pairs):
        """With the model as it now is for the reference."""
        scores = None
        if DPO.needs(self.config.dpo).reference_scores:
            scores = ReferenceScores()
            scores.add(pairs, self.runner.score(Batch.for_evaluation(pairs)))
        self.objective = DPO(Context(self.runner, reference_scores=scores, added_term=self.retain), self.config.dpo)

    def own_batches(self):
        """The run's, for the objective that its settings and data imply."""
        self.objective = objective_for(self.setup, self.runner, added_term=self.retain)
        self.rollouts = rollout_setup(self.setup)
        sampler = self.rollouts and sampler_for(self.setup, self.rollouts, self.runner)
        return (sampler.sample(batch).batch if sampler else batch for batch in self.setup.batches())

    def forward_backward(self, batch):
        self.optimizer.zero_grad()
        return self.runner.forward_backward(self.objective, self.objective.prepare(batch))

    def gradients(self):
        return local_gradients(self.runner.weights)

    def loss_and_gradients(self, batch):
        return self.forward_backward(batch).metrics["loss"], self.gradients()


def run_case(world, mesh, settings, holds_weights=True, keep_gathered=True):
    changes = {"keep_gathered": keep_gathered}
    if settings.get("attention") == "flash":  # which the planner refuses on a CPU
        changes["attention"] = settings.pop("attention")
    for field in ("keeps_rounded", "gathers_fp8"):  # which no setting turns off
        if field in settings:
            changes[field] = settings.pop(field)
    session = Session(settings, mesh=mesh, change=partial(replace, **changes))
    found = []
    meter, weights = Meter(session.runner), session.runner.weights

    def parts(tensors):
        return {name: (region_of(weights[name]), local(t).detach().clone()) for name, t in tensors.items()}

    batches = session.own_batches() if "data.train" in settings else pair_steps() if "dpo" in settings else steps()
    if "dpo" in settings and "data.train" not in settings:
        session.use_dpo([pair for batch in pair_steps() for pair in batch.examples])
    if session.config.replays_experts:  # the routers would choose their own samples' experts again
        batches = map(session.objective.move_off_start, batches)
    for batch in batches:
        result = session.forward_backward(batch)
        gradients = parts({name: gradient / result.loss_scale for name, gradient in session.gradients().items()})
        of_mtp = ClippedApart(session.runner.mtp_weights, result.mtp_grad_norm)
        session.optimizer.step(LR, result.grad_norm, result.loss_scale, of_mtp)
        session.runner.balance_experts()
        biases = {name: bias.tolist() for name, bias in session.runner.balancing_biases.items()}
        reading = meter.read(batch, result.forests, may_be_short=True)
        flops = reading["tflops_per_device"] * reading["seconds"] * world.size
        found.append(
            {
                **result.metrics,
                **batch.metrics,
                "norm": result.grad_norm,
                "gradients": gradients,
                "flops": flops,
                "biases": biases,
                "loads": result.expert_loads,
            }
        )
    sampled = None if "data.train" in settings else samples(world, session.runner, holds_weights)
    return {"steps": found, "weights": parts(weights), "samples": sampled}


def samples(world, runner, holds_weights):
    """All ranks' tokens and summed log-probs, and the training pass's. Ranks have unequal work, and some have none."""
    requests = [Request([*range(5, 14), *range(20, 21 + row)], 2 + row, row) for row in range(3)]
    own, params = requests[world.rank :: world.size], SamplingParams(StopCriteria(None), Distribution(1.0))
    with runner.sampling(SamplingPlan(2, 2**30, 64, holds_weights=holds_weights)) as engine:
        replies = {own[one.request].row: one for one in Generator(engine, params, 64).replies(own)}
    replies = dict(sorted(pair for share in world.all_gather_object(replies) for pair in share.items())).values()
    examples = [Example.of_turn(request.prompt, one.tokens) for request, one in zip(requests, replies, strict=True)]
    trained = None if runner.plan.compile else runner.score(Batch.for_evaluation(examples)).tolist()
    return {
        "tokens": [one.tokens for one in replies],
        "sampled": [sum(one.log_probs) for one in replies],
        "trained": trained,
    }


def launch(folder, ranks, cases, backend="aot_eager"):
    """Each rank's results, and the process. `aot_eager` traces as the real compiler does, but generates no code."""
    (folder / "cases.json").write_text(json.dumps(cases))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*torchrun, "-m", "matrix", folder, backend]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=900)
    return [torch.load(file, weights_only=False) for file in sorted(folder.glob("rank-*.pt"))], done


def whole(parts_by_rank):
    """Put together from the ranks' parts. Copies must agree, and nothing may be missing."""
    tensors = {}
    for name in dict.fromkeys(name for own in parts_by_rank for name in own):
        parts = [own[name] for own in parts_by_rank if name in own]
        shape = [max(region[dim].stop for region, _ in parts) for dim in range(len(parts[0][0]))]
        tensors[name] = torch.full(shape, torch.nan)
        for region, values in parts:
            assert tensors[name][region].isnan().all() or torch.equal(tensors[name][region], values.float())
            tensors[name][region] = values
    return tensors


def main(folder, backend):
    world, meshes, results = World("cpu"), {}, {}
    torch.compile = partial(torch.compile, backend=backend)
    if backend != "inductor":  # which would generate other code than it does for users
        cuda_quirks.turn_on()
    selfcheck.warn = runner.warn = pytest.fail  # a fallback would pass for the fast path
    for name, (layout, settings) in json.loads((folder / "cases.json").read_text()).items():
        layout = ParallelDims(*layout)
        meshes[layout] = meshes.get(layout) or Mesh(world, layout)
        print(name, file=sys.stderr)
        gc.freeze()  # the libraries, and what the compiler keeps, which each collection would walk
        results[name] = run_case(world, meshes[layout], settings, len(results) % 3 > 0, len(results) % 2 > 0)
    torch.save(results, folder / f"rank-{world.rank}.pt")
    world.close()


if __name__ == "__main__":
    spare_the_collector()
    with cpu_flash.registered():
        main(Path(sys.argv[1]), sys.argv[2])
