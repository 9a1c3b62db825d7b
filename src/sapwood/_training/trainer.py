"""A model made ready on its devices: one step's gradient, one update, one evaluation."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from sapwood._config.schema import Config
from sapwood._data.cut import Cutter
from sapwood._data.pool import Pool
from sapwood._data.steps import Step
from sapwood._forest import Forest
from sapwood._hashing import seed_of
from sapwood._model.decoder import Decoder
from sapwood._model.weights import Weights, fill
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.shard import parallelize
from sapwood._plan.flops import Flops
from sapwood._plan.plan import Plan
from sapwood._training.device import keep_freed_memory
from sapwood._training.objectives import NextToken, Objective
from sapwood._training.optimizer import Optimizer

_EVALUATED_TOGETHER = 256


@dataclass
class LossScale:
    """fp16 gradients are scaled up so that they don't vanish. The scale halves on overflow, and creeps back."""

    value: float = 2.0**16
    steady_steps: int = 0

    def settle(self, value: float) -> None:
        self.value, self.steady_steps = value, self.steady_steps + 1 if value == self.value else 0
        if self.steady_steps == 500:
            self.value, self.steady_steps = min(2 * value, 2.0**24), 0


@dataclass(frozen=True)
class Outcome:
    """The same on every rank, but for the forests."""

    figures: dict[str, float]  # the objective's
    grad_norm: float
    forests: list[Forest]
    loss_scale: float = 1.0  # that the gradient carries

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.figures["loss"]) and math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, model: Decoder, weights: Weights, config: Config, plan: Plan, mesh: Mesh) -> None:
        """Takes the model from the meta device to its devices."""
        self.model, self.mesh, self.flops, self._config = model, mesh, Flops.of(model), config
        self.objective: Objective = NextToken(plan.layout.tensor)
        self.loss_scale = LossScale() if plan.precision == "fp16" else None
        self.cutter = Cutter(
            plan.micro_tokens, config.batch.share_prefixes, mesh.stream, plan.layout.streams, self.flops.key_cost
        )
        if mesh.world.device.type == "cpu":
            keep_freed_memory()
        self._sharding = parallelize(model, mesh, plan.recompute, plan.keep_gathered)
        with mesh.world.together():
            fill(model, weights, mesh.world.device, region_of)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self._weights, self._config.optimizer, self.mesh)

    def dropout_seed(self, step: Step) -> int | None:
        lora = self._config.lora
        return seed_of(self._config.seed, step.number) if lora and lora.dropout else None

    def take(self, step: Step, lr: float) -> Outcome:
        """A gradient that isn't finite never reaches the weights."""
        outcome = self.gradient(step)
        if outcome.is_finite:
            self.optimizer.update(lr, outcome.grad_norm, outcome.loss_scale)
        self.optimizer.clear()
        return outcome

    def gradient(self, step: Step) -> Outcome:
        """Leaves the step's gradient on the weights. After an fp16 overflow, the step is done again."""
        forests = self.cutter.forests(step.examples)
        outcome = self._backward(step, forests, self.loss_scale.value if self.loss_scale else 1.0)
        while not outcome.is_finite and math.isfinite(outcome.figures["loss"]) and outcome.loss_scale > 1:
            self.optimizer.clear()
            outcome = self._backward(step, forests, outcome.loss_scale / 2)
        if self.loss_scale and outcome.is_finite:
            self.loss_scale.settle(outcome.loss_scale)
        return outcome

    def _backward(self, step: Step, forests: list[Forest], loss_scale: float) -> Outcome:
        scale, seed, sums = loss_scale / self.objective.weight(step), self.dropout_seed(step), []
        for forest in forests:
            self._sharding.before_forest(last=forest is forests[-1])
            loss, figures = self.objective.loss(self.model, forest, step, scale, seed)
            loss.backward()
            sums.append(figures)
        own = torch.cat([torch.stack(sums).sum(0), self.optimizer.complete_gradients()[None]])
        *totals, squared_norm = map(sum, self.mesh.world.table(*own.tolist()))  # the step's one wait for the device
        means = {name: total / loss_scale for name, total in zip(self.objective.names, totals, strict=True)}
        return Outcome(means, math.sqrt(squared_norm) / loss_scale, forests, loss_scale)

    @torch.no_grad()
    def evaluate(self, pool: Pool, limit: int | None) -> tuple[dict[str, float], int]:
        """The objective's figures, and the weight that they are means over."""
        sums, weight = torch.zeros(len(self.objective.names), dtype=torch.float64), 0
        for examples in pool.in_order(_EVALUATED_TOGETHER * self.cutter.ranks, limit):
            step = Step(0, examples)
            parts = [self.objective.loss(self.model, f, step, 1.0, None)[1] for f in self.cutter.forests(examples)]
            sums += torch.stack(parts).sum(0).cpu()
            weight += self.objective.weight(step)
        self._sharding.release()
        totals = map(sum, self.mesh.world.table(*sums.tolist()))
        return {name: total / weight for name, total in zip(self.objective.names, totals, strict=True)}, weight
