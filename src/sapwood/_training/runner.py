"""Runs a batch through a model in its parallel layout: forward and backward for a gradient, or forward for scores.

A batch is split into microbatches called forests, in which sequences are packed with their equal prefixes merged.
A target is a token whose log-prob the model computes. The plan holds every choice about speed and memory.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._console import say, warn
from sapwood._data.batching.batches import Batch
from sapwood._data.batching.packer import ForestPacker
from sapwood._forest import Array, Forest
from sapwood._hashing import seed_of
from sapwood._inference.engine import Engine
from sapwood._kernels.compiling import Compiler
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._models.files.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._models.vision.tower import MAX_PREFETCH_BYTES
from sapwood._models.weights.loading import ties_in
from sapwood._objectives.base import Loss, sum_by_sequence, target_indices_in_batch
from sapwood._parallel import gradients
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.pipeline import Pipeline
from sapwood._plan.plan import Plan, SamplingPlan
from sapwood._runtime.device import set_up_allocator
from sapwood._runtime.failures import is_out_of_memory
from sapwood._runtime.out_of_memory import RankOutOfMemory, smaller_budget
from sapwood._training.loads import ExpertLoads
from sapwood._training.pauses import pause_between_blocks
from sapwood._training.round_engines import RoundEngines
from sapwood._verify.selfcheck import proven

AdaptInputs = Callable[[CausalLM, ModelInputs], ModelInputs]

_LOSS_SCALE_GROWTH_INTERVAL = 500
_MAX_LOSS_SCALE = 2.0**24


@dataclass
class LossScale:
    """The factor by which fp16 gradients are scaled up so that they don't vanish.

    It halves on overflow, and doubles again after many steps without one.
    """

    value: float = 2.0**16
    steady_steps: int = 0

    def update(self, value: float) -> None:
        """Records that a step's gradient was finite at the scale `value`."""
        if value == self.value:
            self.steady_steps += 1
        else:
            self.steady_steps = 0
        self.value = value
        if self.steady_steps == _LOSS_SCALE_GROWTH_INTERVAL:
            self.value = min(2 * value, _MAX_LOSS_SCALE)
            self.steady_steps = 0


@dataclass(frozen=True)
class StepResult:
    """The result of a batch's forward and backward passes. It is the same on every rank, apart from `forests`."""

    metrics: dict[str, float]  # the objective's
    grad_norm: float
    forests: list[Forest]  # that this rank ran
    loss_scale: float = 1.0  # that the gradient carries
    reached: frozenset[str] = frozenset()  # if they were asked for: the weights whose gradient isn't all zero
    expert_loads: Array | None = None  # [moe_layers, experts] the tokens that each expert got, if they are counted
    mtp_grad_norm: float = 0.0  # of an MTP layer, which is no part of `grad_norm`

    @property
    def is_finite(self) -> bool:
        """Whether both the loss and the gradient are finite."""
        return math.isfinite(self.metrics["loss"]) and math.isfinite(self.grad_norm + self.mtp_grad_norm)


class _Prefetched(NamedTuple):
    """A batch's forests, prepared ahead of its step."""

    batch: Batch
    packer: ForestPacker  # that split the batch
    forests: list[ModelInputs]


class ModelRunner:
    """Holds this rank's part of a model, and runs batches through it. Every rank makes the same calls.

    Its results don't depend on the layout, or on how a batch is split into forests.
    """

    def __init__(self, spec: ModelSpec, weights: TensorSource, plan: Plan, mesh: Mesh, seed: int = 0) -> None:
        """Checks the plan's fast path on this machine, then builds the model and loads it. `seed` decides dropout."""
        set_up_allocator(mesh.world.device)
        self.mesh = mesh
        self.plan = proven(spec, plan, mesh)
        self.flops = spec.meta_model.flops()
        self._spec = spec
        self.compiler = Compiler(lambda cause: warn(f"torch.compile failed, so the run goes on without it: {cause}"))
        self.pipeline = Pipeline.build(spec, weights, self.plan, mesh, self.compiler)
        self.model = self.pipeline.models[0]  # in a pipeline, only this rank's first stage of it

        self.weights: dict[str, nn.Parameter] = {}  # the trainable ones
        for stage in self.pipeline.models:
            for name, weight in stage.named_parameters():
                if weight.requires_grad:
                    self.weights[name] = weight
        # Two kinds of weights need their gradients summed apart: those that a pipeline's first and last stages share,
        # and those of the vision tower.
        tied_names = set(ties_in(spec.meta_model).values()) if plan.layout.pipeline > 1 else ()
        self._tied = {name: weight for name, weight in self.weights.items() if name in tied_names}
        self._tower = {name: weight for name, weight in self.weights.items() if name in spec.vision_shapes}
        self.mtp_weights = {name: weight for name, weight in self.weights.items() if self.model.config.is_of_mtp(name)}

        self._loads = ExpertLoads(self.pipeline)
        self._engines = RoundEngines(spec, self.pipeline)
        self._metric_names: dict[tuple[Loss, bool], list[str]] = {}
        self.loss_scale = LossScale() if plan.precision == "fp16" else None
        budget = plan.micro_tokens if self._can_pack() else 1
        if not spec.is_tuned:  # a transformers class takes a microbatch as one row, and may have no longer mask
            budget = min(budget, spec.base.context)
        self.packer = ForestPacker(budget, plan.shares_prefixes, mesh.dp_rank, plan.layout.dp_size, self.flops.key_cost)
        self._dropout_seed = seed if spec.lora and spec.lora.dropout else None
        self._prefetched: _Prefetched | None = None
        self._other_work: Callable[[], None] | None = None

    def _can_pack(self) -> bool:
        """Returns whether the model keeps the sequences of a forest from seeing each other, on all ranks."""

        def on_all_ranks(is_true_here: bool) -> bool:
            return all(self.mesh.world.all_gather_object(is_true_here))

        with torch.no_grad():
            can_pack = self.model.check_packing(on_all_ranks)
        self.pipeline.release()
        if not can_pack:
            say("This model's packed sequences would see each other, so each runs on its own.")
        return can_pack

    def dropout_seed(self, batch: Batch) -> int | None:
        """Returns the seed of a batch's dropout, or None if the batch runs without dropout."""
        if self._dropout_seed is None or not batch.is_training:
            return None
        return seed_of(self._dropout_seed, batch.step)

    def prepare_inputs(self, batch: Batch, max_nodes: int | None = None) -> list[ModelInputs]:
        """Returns this rank's forests of a batch, padded and on its device. `max_nodes` lowers their budget."""
        packer = self.packer
        if max_nodes and max_nodes < packer.budget:
            packer = replace(packer, budget=max_nodes)
        forests = packer.forests(batch.examples)
        seed = self.dropout_seed(batch)
        prepared = []
        for forest in forests:
            padded = forest.padded(self.plan.rounded(len(forest)))
            inputs = self.model.prepare_inputs(padded, seed)
            targets = inputs.targets._replace(temperature=batch.temperature)
            prepared.append(replace(inputs, targets=targets))
        return prepared

    def prefetch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the same batches, and prepares each in another thread while the one before it runs.

        That thread reads the batch, splits it into forests, copies them to the device and decodes their images.
        """
        remaining = iter(batches)

        def fetch() -> _Prefetched | None:
            if self.mesh.world.device.index is not None:  # each thread has its own current device
                torch.accelerator.set_device_index(self.mesh.world.device.index)
            batch = next(remaining, None)
            if batch is None:
                return None
            packer = self.packer  # read first, since the running step may replace it
            with self.restarting_if_memory_runs_out(batch):
                forests = self.prepare_inputs(batch)
            bytes_left = MAX_PREFETCH_BYTES
            for inputs in forests:
                if self.model.tower and inputs.images:
                    bytes_left = self.model.tower.prefetch(inputs.images, bytes_left)
            return _Prefetched(batch, packer, forests)

        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(fetch)
            while fetched := future.result():
                future = thread.submit(fetch)
                self._prefetched = fetched
                yield fetched.batch

    def forward_backward(self, objective: Loss, batch: Batch, find_reached: bool = False) -> StepResult:
        """Runs a batch forward and backward, and leaves its gradient on `weights`.

        After an fp16 overflow, the batch runs again at half the loss scale. With `find_reached`, the result names the
        weights that got a gradient.
        """
        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        result = self._accumulate_within_memory(objective, batch, loss_scale, find_reached)
        # A finite loss with a gradient that isn't finite may be an overflow.
        while not result.is_finite and math.isfinite(result.metrics["loss"]) and result.loss_scale > 1:
            gradients.clear_gradients(self.weights)
            result = self._accumulate_within_memory(objective, batch, result.loss_scale / 2, find_reached)
        if self.loss_scale and result.is_finite:
            self.loss_scale.update(result.loss_scale)
        return result

    def _accumulate_within_memory(
        self, objective: Loss, batch: Batch, loss_scale: float, find_reached: bool
    ) -> StepResult:
        """Accumulates a batch's gradient, and starts again with smaller forests whenever memory runs out.

        Ranks can't agree in the middle of a step to start it again, so only a device on its own does that.
        """
        prefetched = self._prefetched
        self._prefetched = None
        # Since the prefetch, an objective may have changed the examples, or the packer's budget may have shrunk.
        if prefetched and prefetched.batch.examples is batch.examples and prefetched.packer == self.packer:
            forests = prefetched.forests
        else:
            forests = self.prepare_inputs(batch)

        times = 0
        while True:
            try:
                return self._accumulate(objective, batch, forests, loss_scale, find_reached)
            except (RuntimeError, MemoryError) as error:
                largest = self.packer.largest_divisible(batch.examples)
                if not is_out_of_memory(error) or self.mesh.world.size > 1 or largest <= 1:
                    raise
            gradients.clear_gradients(self.weights)
            gc.collect()
            self.packer = replace(self.packer, budget=smaller_budget(largest, times))
            times += 1
            warn(
                f"memory ran out in step {batch.step}, which is done again with batch.micro_tokens="
                f"{self.packer.budget}, as later steps will be. The gradient is the same."
            )
            forests = self.prepare_inputs(batch)

    @contextmanager
    def restarting_if_memory_runs_out(self, batch: Batch) -> Iterator[None]:
        """Has several ranks start again with smaller forests if this one runs out of memory in a batch."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if self.mesh.world.size == 1 or not is_out_of_memory(error):
                raise
            when = f"step {batch.step}" if batch.is_training else "an evaluation"
            raise RankOutOfMemory(when, self.packer.largest_divisible(batch.examples)) from error

    def _accumulate(
        self, objective: Loss, batch: Batch, forests: list[ModelInputs], loss_scale: float, find_reached: bool
    ) -> StepResult:
        """Runs this rank's forests forward and backward, and sums the gradients and the metrics over the ranks."""
        term = objective.added_term
        if term:  # it runs first, so that its tokens don't count among the experts' loads
            term_batch = term.batch_for(batch.step)
            term_forests = self.prepare_inputs(term_batch)
            term_scale = loss_scale / term.normalizer(term_batch)
            term_names, term_sums = self._losses(term, term_batch, term_forests, term_scale)
        self._loads.clear()
        mtp_scale = loss_scale / max(batch.targets, 1) if self._spec.mtp else None
        names, sums = self._losses(objective, batch, forests, loss_scale / objective.normalizer(batch), mtp_scale)
        if term:
            names = names + term_names
            sums = torch.cat([sums, term_sums])
            forests = forests + term_forests
        outside_tower = {name: weight for name, weight in self.weights.items() if name not in self._tower}
        gradients.sum_over_tensor_ranks(outside_tower, self.mesh)
        gradients.sum_tower_gradients(self._tower, self.mesh)
        gradients.sum_tied_gradients(self._tied, self.mesh)
        loads = self._loads.all_reduce()

        # All that the host needs goes into one all-reduce, which is the step's one wait for the device.
        own_weights = {name: weight for name, weight in self.weights.items() if name not in self.mtp_weights}
        local_squared_norm = gradients.squared_norm(own_weights, self.mesh, self._tied, self._tower)
        local_values = [local_squared_norm[None], gradients.squared_norm(self.mtp_weights, self.mesh)[None], sums]
        watched = self._spec.trainable_shapes if find_reached else {}
        if watched:
            local_values.append(gradients.gradient_sizes(self.weights, watched, self.mesh.world.device))
        squared_norm, mtp_squared_norm, *totals = self.mesh.world.all_reduce_to_host(torch.cat(local_values))
        gradient_sizes = totals[len(names) :]
        return StepResult(
            metrics={name: total / loss_scale for name, total in zip(names, totals, strict=False)},
            grad_norm=math.sqrt(squared_norm) / loss_scale,
            forests=[inputs.forest for inputs in forests],
            loss_scale=loss_scale,
            reached=frozenset(compress(watched, gradient_sizes)),
            expert_loads=None if loads is None else loads.numpy(),
            mtp_grad_norm=math.sqrt(mtp_squared_norm) / loss_scale,
        )

    def _losses(
        self, objective: Loss, batch: Batch, forests: list[ModelInputs], scale: float, mtp_scale: float | None = None
    ) -> tuple[list[str], Tensor]:
        """Runs the forests forward, and backward too if gradients are enabled.

        Returns the names of the objective's metrics, and this rank's sum of each as [metrics]. With `mtp_scale`,
        the model's MTP layer runs too, and its summed cross-entropy times that is added to the loss.
        """
        forest_metrics: list[dict[str, Tensor]] = []

        def compute_loss(model: CausalLM, inputs: ModelInputs) -> Tensor:
            if self._other_work and torch.is_grad_enabled():
                self._other_work()
            mtp_losses: list[Tensor] = []
            if mtp_scale is not None:
                inputs = replace(inputs, add_mtp_loss=mtp_losses.append, mtp_scale=mtp_scale)
            loss, metrics = objective.loss(model, inputs, batch, scale)
            if mtp_losses:
                loss = loss + mtp_losses[0]
                # Tensor ranks all score the same targets.
                metrics = metrics | {"mtp_loss": mtp_losses[0].detach() / self.plan.layout.tensor}
            forest_metrics.append(metrics)
            return loss

        self.pipeline.run(forests, compute_loss, objective.teacher)
        names = list(forest_metrics[0]) if forest_metrics else []
        if self.plan.layout.pipeline > 1:  # only the last stage sees the metrics, so the others ask it for their names
            key = (objective, mtp_scale is None)
            if key not in self._metric_names:
                self._metric_names[key] = self.mesh.world.all_gather_object(names)[-1]
            names = self._metric_names[key]
        if not forest_metrics:
            return names, torch.zeros(len(names), device=self.mesh.world.device)
        by_forest = [torch.stack(list(metrics.values())) for metrics in forest_metrics]
        return names, torch.stack(by_forest).sum(0)

    def balance_experts(self) -> None:
        """Moves the routers' load-balancing biases, if the model has any. It is called after each update."""
        self._loads.move_biases()

    @property
    def balancing_biases(self) -> dict[str, Tensor]:
        """The routers' load-balancing biases in this rank's stages, by name."""
        biases: dict[str, Tensor] = {}
        for stage in self.pipeline.models:
            biases.update(stage.balancing_biases)
        return biases

    def sampling(self, plan: SamplingPlan | None = None) -> AbstractContextManager[Engine]:
        """Opens an engine that samples on this device from a whole model with the current weights."""
        plan = plan or self.plan.sampling
        assert plan is not None
        return self._engines.open(plan)

    def sampling_from_a_copy(self) -> AbstractContextManager[Engine]:
        """Opens an engine that keeps the current weights while training goes on. Only those that train are copied."""
        assert self.plan.sampling is not None
        return self._engines.open_copy(self.plan.sampling)

    def pause_for(self, other_work: Callable[[], None]) -> None:
        """Has every later training pass stop now and then for other work on this thread, such as sampling.

        It stops before each forest. On a CPU, where those are few and long, it also does between any two blocks.
        """
        self._other_work = other_work
        if self.mesh.world.device.type == "cpu" and self.mesh.world.size == 1 and not self.plan.compile:
            pause_between_blocks(self.model, other_work)

    @torch.no_grad()
    def score(self, batch: Batch, adapt: AdaptInputs | None = None, max_nodes: int | None = None) -> Array:
        """Returns the summed log-prob of each sequence's targets, as [sequences].

        `adapt` changes each forest's inputs to the last stage, and `max_nodes` lowers the forests' budget.
        """
        log_probs = np.zeros(len(batch.sequence_targets), np.float32)

        def score_forest(model: CausalLM, inputs: ModelInputs) -> None:
            if adapt:
                inputs = adapt(model, inputs)
            sums = sum_by_sequence(model, inputs.forest, model(inputs).log_probs)
            log_probs[np.sort(inputs.forest.sequence_ids)] = sums.cpu().numpy()

        self.pipeline.run(self.prepare_inputs(batch, max_nodes), score_forest)
        return self._sum_over_ranks(log_probs)

    @torch.no_grad()
    def target_log_probs(self, batch: Batch) -> Array:
        """Returns the log-prob of each target, as [targets] in the batch's order."""
        log_probs = np.zeros(batch.targets, np.float32)

        def score_forest(model: CausalLM, inputs: ModelInputs) -> None:
            log_probs[target_indices_in_batch(inputs.forest, batch)] = model(inputs).log_probs.cpu().numpy()

        self.pipeline.run(self.prepare_inputs(batch), score_forest)
        return self._sum_over_ranks(log_probs)

    def _sum_over_ranks(self, log_probs: Array) -> Array:
        """Returns the whole batch's log-probs, given this rank's, which are zero wherever it scored nothing."""
        if self.mesh.tensor_rank != 0:  # tensor ranks all score the same targets
            log_probs = np.zeros_like(log_probs)
        return np.sum(self.mesh.world.all_gather_object(log_probs), axis=0)

    @torch.no_grad()
    def evaluate(self, objective: Loss, batches: Iterable[Batch]) -> tuple[dict[str, float], float]:
        """Returns the objective's metrics over at least one batch, and the normalizer that they are means over."""
        sums = torch.zeros(1, dtype=torch.float64)
        normalizer = 0.0
        with self.pipeline.rounded_once():
            for unprepared in batches:
                with self.restarting_if_memory_runs_out(unprepared):
                    batch = objective.prepare(unprepared)
                    names, batch_sums = self._losses(objective, batch, self.prepare_inputs(batch), 1.0)
                sums = sums + batch_sums.cpu()
                normalizer += objective.normalizer(batch)
        totals = map(sum, self.mesh.world.all_gather_scalars(*sums.tolist()))
        means = {name: total / normalizer for name, total in zip(names, totals, strict=True)}
        return means, normalizer
