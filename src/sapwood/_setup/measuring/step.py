"""Times a training step of a probe, which is a few of the model's blocks, and counts it up to the whole model's.

The probe runs through the run's own runner, objective and optimizer, so all of the plan's choices are in its time.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._config.schema import Config
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._forest import Forest
from sapwood._models.causal_lm import CausalLM
from sapwood._objectives.base import Context, ForestScores, LogProbObjective, Objective
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._parallel.mesh import Mesh
from sapwood._plan.plan import Plan
from sapwood._planner.timing import StepParts
from sapwood._setup.measuring.probes import Probe, probe_of
from sapwood._setup.measuring.timeline import Timeline
from sapwood._setup.planning import Planner
from sapwood._training.optimizer import Optimizer
from sapwood._training.runner import ModelRunner
from sapwood._verify.plain import PlainModel

_MAX_SECONDS = 8.0


class TimedStep(NamedTuple):
    """The seconds that the whole model would take for some forests, which are microbatches."""

    parts: StepParts  # of one update
    scoring: float  # all of a step's passes without a gradient, of any model
    forests: list[Forest]


def time_step(planner: Planner, probe: Probe, examples: list[Example], plan: Plan, mesh: Mesh) -> TimedStep:
    """Times steps on some examples, all of which every rank takes. Every rank calls it."""
    config = planner.model.config
    method = planner.method
    timeline = Timeline(mesh.world)
    device = mesh.world.device
    runner = ModelRunner(probe.spec, probe.weights(plan, device), plan, mesh)
    _prepare_for_timing(runner, probe, timeline)
    frozen_runner = None
    if frozen := planner.frozen:
        frozen_probe = probe_of(frozen.spec)
        frozen = replace(frozen, spec=frozen_probe.spec, initial_weights=partial(frozen_probe.weights, plan, device))
        frozen_runner = frozen.load(runner.plan, mesh)
        _prepare_for_timing(frozen_runner, frozen_probe, timeline)

    batch = _batch_of(examples, config.samples_to_train)
    reference_scores = ReferenceScores() if method.needs.reference_scores else None
    context = Context(runner, frozen_runner, reference_scores, config.training_max_new_tokens)
    objective: Objective = _WithoutUsersCode(context) if config.loss else method.objective(context)
    optimizers = _optimizers(runner, probe, config)
    forests: list[Forest] = []

    def step() -> None:
        timeline.begin("between")
        if reference_scores:
            reference_scores.add(examples, runner.score(Batch.for_evaluation(examples)))
        prepared = objective.prepare(batch)
        for _ in range(objective.updates):
            timeline.begin("between")
            forests[:] = runner.forward_backward(objective, prepared).forests
            for optimizer, count in optimizers:
                timeline.begin("optimizer", count)
                optimizer.step(lr=0, norm=1)
                optimizer.zero_grad()

    seconds = timeline.medians(step, _MAX_SECONDS)
    head = seconds["head"]
    # Between the blocks lie the embedding and the gradient's norm, but also FSDP's collectives, which are timed apart.
    if mesh.weights is None:
        head += seconds["between"]
    parts = StepParts(*(part / objective.updates for part in (seconds["blocks"], head, seconds["optimizer"])))
    scoring = seconds["scoring"]
    if reference_scores:  # a row is scored only once, however often it is trained on
        scoring *= planner.work.passes.policy
    return TimedStep(parts, scoring, forests)


class _WithoutUsersCode(LogProbObjective):
    """Stands in for a loss that the user wrote, which a plan doesn't run. Its gradient takes the same way."""

    def normalizer(self, batch: Batch) -> float:
        return batch.targets

    def sums(self, scores: ForestScores, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -scores.log_probs.sum()}

    def plain_losses(self, model: PlainModel, batch: Batch) -> Iterator[Tensor]:
        raise NotImplementedError  # it is never verified


def _batch_of(examples: list[Example], is_sampled: bool) -> Batch:
    """Returns a batch of the examples. Samples get rewards under which every one of them is trained on."""
    if not is_sampled:
        return Batch(1, examples)
    # A group of one has no advantage, so a lone sample is there twice. Equal prefixes are merged.
    batch = Batch(1, examples if len(examples) > 1 else 2 * examples)
    count = len(batch.examples)
    return batch.with_extras(
        groups=np.zeros(count, int),
        rewards=np.arange(count) % 2.0,
        is_cut=np.zeros(count, bool),
        sampled=np.zeros(batch.targets),
    )


def _optimizers(runner: ModelRunner, probe: Probe, config: Config) -> list[tuple[Optimizer, float]]:
    """Returns an optimizer for each block's weights and one for the rest, with how many each stands for."""
    remaining = dict(runner.weights)
    groups = []
    for block, count in zip(runner.model.blocks, probe.counts, strict=True):
        in_block = set(block.parameters())
        names = [name for name, weight in remaining.items() if weight in in_block]
        groups.append(({name: remaining.pop(name) for name in names}, count))
    groups.append((remaining, 1))
    on_host = runner.plan.offloads("optimizer")
    return [(Optimizer(weights, config.optimizer, runner.mesh, on_host), count) for weights, count in groups if weights]


def _prepare_for_timing(runner: ModelRunner, probe: Probe, timeline: Timeline) -> None:
    """Has a runner take a whole batch on every rank, and mark where its blocks and its head begin and end."""
    runner.packer = replace(runner.packer, rank=0, ranks=1)
    model: CausalLM = runner.model
    between = partial(timeline.begin, "between")

    def begin_forward(part: str, count: float) -> None:
        timeline.begin(part if torch.is_grad_enabled() else "scoring", count)

    model.register_forward_pre_hook(lambda *_: between(), prepend=True)
    for block, count in zip(model.blocks, probe.counts, strict=True):
        after = partial(begin_forward, "head", 1) if block is model.blocks[-1] else between
        _mark_forward(block, partial(begin_forward, "blocks", count), after)
        _mark_backward(block, partial(timeline.begin, "blocks", count), between)


def _mark_forward(block: nn.Module, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Has two functions called around a block's forward pass, and inside FSDP's hooks."""
    block.register_forward_pre_hook(lambda *_: before())
    block.register_forward_hook(lambda *_: after(), prepend=True)


def _mark_backward(block: nn.Module, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Has two functions called around a block's backward pass, and inside FSDP's hooks."""
    trains = any(weight.requires_grad for weight in block.parameters())

    def on_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *rest = arguments
        # The first block stands for later ones, whose inputs need a gradient.
        if trains and torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: after())
        return (hidden, *rest)

    def on_output(_: nn.Module, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.grad_fn:
            hidden.grad_fn.register_prehook(lambda _: before())

    block.register_forward_pre_hook(on_input)
    block.register_forward_hook(on_output, prepend=True)
