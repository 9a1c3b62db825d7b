"""A model made ready on its devices: one step's gradient, one update, one evaluation."""

import gc
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, repeat

import torch

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._console import say, warn
from sapwood._data.cut import Cutter
from sapwood._data.pool import Pool
from sapwood._data.steps import Step
from sapwood._forest import Forest
from sapwood._hashing import seed_of
from sapwood._kernels.compiling import Compiler
from sapwood._model.decoder import Decoder
from sapwood._model.foreign import Foreign
from sapwood._model.interface import Model, Staged
from sapwood._model.weights import Weights
from sapwood._parallel.failures import is_out_of_memory
from sapwood._parallel.mesh import Mesh
from sapwood._plan.flops import Flops
from sapwood._training.device import set_up_allocator
from sapwood._training.objectives import NextToken, Objective
from sapwood._training.optimizer import Optimizer
from sapwood._training.placement import place
from sapwood._training.selfcheck import proven
from sapwood._training.unreached import Unreached

_EVALUATED_TOGETHER = 256
_SHRINKAGES = 7 / 8, 3 / 4, 1 / 2  # of a step's forests, each time that memory runs out; the last repeats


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
    reached: frozenset[str] = frozenset()  # in a run's first steps: the weights whose gradient isn't all zero

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.figures["loss"]) and math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, model: Model, weights: Weights, config: Config, plan: Plan, mesh: Mesh) -> None:
        """Takes the model from the meta device to its devices."""
        set_up_allocator(mesh.world.device)
        if isinstance(model, Decoder):
            plan = proven(model, config, plan, mesh)
        self.model, self.mesh, self.plan, self.flops, self._config = model, mesh, plan, Flops.of(model), config
        self.objective: Objective = NextToken(plan.layout.tensor, model.balance)
        self.loss_scale = LossScale() if plan.precision == "fp16" else None
        self.cutter = Cutter(
            plan.micro_tokens, plan.shares_prefixes, mesh.stream, plan.layout.streams, self.flops.key_cost
        )
        compiler = Compiler(lambda cause: warn(f"torch.compile failed, so the run goes on without it: {cause}"))
        self._sharding = place(model, weights, config, plan, mesh, compiler)
        self._unreached = Unreached(model)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if isinstance(model, Foreign):
            self._decide_packing(model)
        self._ahead: dict[tuple[int, Cutter], list[Staged]] = {}  # by the step's number, and what cut it

    def _decide_packing(self, model: Foreign) -> None:
        try:
            model.packs = all(self.mesh.world.gather(model.keeps_sequences_apart()))
        finally:
            self._sharding.release()
        if not model.packs:
            self.cutter = replace(self.cutter, budget=1)
            say("This model's packed sequences would see each other, so each runs on its own.")

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self._weights, self._config.optimizer, self.mesh, self.plan.offloads("optimizer"))

    def dropout_seed(self, step: Step) -> int | None:
        lora = self._config.lora
        return seed_of(self._config.seed, step.number) if lora and lora.dropout and step.number else None

    def stage(self, step: Step) -> list[Staged]:
        """This rank's forests, on its device."""
        forests, seed = self.cutter.forests(step.examples), self.dropout_seed(step)
        return [self.model.stage(forest.padded(self.plan.rounded(len(forest))), seed) for forest in forests]

    def ahead(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The steps, each read, cut and copied to the device while the one before it runs."""
        remaining = iter(steps)

        def fetch() -> tuple[Step, Cutter, list[Staged]] | None:
            if self.mesh.world.device.index is not None:  # each thread has its own current device
                torch.accelerator.set_device_index(self.mesh.world.device.index)
            step = next(remaining, None)
            return None if step is None else (step, self.cutter, self.stage(step))

        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(fetch)
            while fetched := coming.result():
                step, cutter, staged = fetched
                coming, self._ahead = thread.submit(fetch), {(step.number, cutter): staged}
                yield step

    def take(self, step: Step, lr: float) -> Outcome:
        """A gradient that isn't finite never reaches the weights."""
        outcome = self.gradient(step)
        if outcome.is_finite:
            self.optimizer.update(lr, outcome.grad_norm, outcome.loss_scale)
            if self._unreached.is_watching and lr and step.targets:
                self._unreached.note(outcome.reached)
        self.optimizer.clear()
        return outcome

    def gradient(self, step: Step) -> Outcome:
        """Leaves the step's gradient on the weights. After an fp16 overflow, the step is done again."""
        outcome = self._within_memory(step, self.loss_scale.value if self.loss_scale else 1.0)
        while not outcome.is_finite and math.isfinite(outcome.figures["loss"]) and outcome.loss_scale > 1:
            self.optimizer.clear()
            outcome = self._within_memory(step, outcome.loss_scale / 2)
        if self.loss_scale and outcome.is_finite:
            self.loss_scale.settle(outcome.loss_scale)
        return outcome

    def _within_memory(self, step: Step, loss_scale: float) -> Outcome:
        """Ranks can't agree in the middle of a step to start it again, so only a device on its own does."""
        staged = self._ahead.pop((step.number, self.cutter), None) or self.stage(step)
        optimizer, shrinkages = self.optimizer, chain(_SHRINKAGES, repeat(_SHRINKAGES[-1]))
        while True:
            try:
                return self._backward(step, staged, loss_scale)
            except (RuntimeError, MemoryError) as error:
                largest = max((one.forest.computed for one in staged if len(one.forest.sequence_ids) > 1), default=0)
                if not is_out_of_memory(error) or self.mesh.world.size > 1 or not largest or self.cutter.budget == 1:
                    raise
            optimizer.clear()
            gc.collect()
            budget = int(min(largest, self.cutter.budget) * next(shrinkages))
            self.cutter = replace(self.cutter, budget=max(budget, 1))
            warn(
                f"memory ran out in step {step.number}, which is done again with batch.micro_tokens="
                f"{self.cutter.budget}, as later steps will be. The gradient is the same."
            )
            staged = self.stage(step)

    def _backward(self, step: Step, staged: list[Staged], loss_scale: float) -> Outcome:
        scale, sums, names = loss_scale / self.objective.weight(step), [], self.objective.names
        for one in staged:
            self._sharding.before_forest(last=one is staged[-1])
            loss, figures = self.objective.loss(self.model, one, step, scale)
            loss.backward()
            sums.append(figures)
            del loss  # a compiled graph holds some activations until it is gone
        own = [self.optimizer.complete_gradients()[None], torch.stack(sums).sum(0)]
        if self._unreached.is_watching:
            own.append(self.optimizer.gradient_sizes())
        squared_norm, *totals = self.mesh.world.sums(torch.cat(own))  # the step's one wait for the device
        means = {name: total / loss_scale for name, total in zip(names, totals, strict=False)}
        reached = frozenset(compress(self._weights, totals[len(names) :]))
        return Outcome(means, math.sqrt(squared_norm) / loss_scale, [one.forest for one in staged], loss_scale, reached)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        self._sharding.release()

    def evaluate(self, pool: Pool, limit: int | None) -> tuple[dict[str, float], int]:
        """The objective's figures, and the weight that they are means over."""
        sums, weight = torch.zeros(len(self.objective.names), dtype=torch.float64), 0
        with self.inferring():
            for examples in pool.in_order(_EVALUATED_TOGETHER * self.cutter.ranks, limit):
                step = Step(0, examples)
                figures = [self.objective.loss(self.model, one, step, 1.0)[1] for one in self.stage(step)]
                sums, weight = sums + torch.stack(figures).sum(0).cpu(), weight + self.objective.weight(step)
        totals = map(sum, self.mesh.world.table(*sums.tolist()))
        return {name: total / weight for name, total in zip(self.objective.names, totals, strict=True)}, weight
