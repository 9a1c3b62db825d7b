"""Plans a run for some hardware, and describes the plan."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from sapwood._config.load import load
from sapwood._config.schema import Config, Lora
from sapwood._console import size
from sapwood._data.prepare import Datasets
from sapwood._errors import Refused
from sapwood._models.nn.formats import WeightFormat
from sapwood._plan.communicators import Communicator
from sapwood._plan.parallel_dims import ParallelDims, min_devices_for
from sapwood._plan.plan import SamplingPlan
from sapwood._planner import advice
from sapwood._planner.communicators import communicators_for
from sapwood._planner.corrections import Measurement
from sapwood._planner.estimate import PlanEstimate
from sapwood._planner.hardware import Hardware, Warmed
from sapwood._planner.layouts import best_layouts, layouts_to_weigh
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.planner import PlanChooser
from sapwood._planner.recurrence import choose_recurrence
from sapwood._planner.sampling import SamplingLoad, plan_sampling
from sapwood._planner.settings import PlanSettings
from sapwood._planner.shares import shares_of
from sapwood._planner.timing import calibration, step_seconds
from sapwood._planner.traffic import Traffic
from sapwood._planner.weight_copies import weight_copies
from sapwood._planner.workload import Passes, Workload
from sapwood._setup.disk import feature_bytes, room_needed
from sapwood._setup.frozen import FrozenModel, check_teacher, frozen_model
from sapwood._setup.method import Method, method_without_data
from sapwood._setup.model_setup import ModelSetup, model_without_data, weight_format_of
from sapwood._setup.other_models import OtherModels
from sapwood._setup.qat import check_qat
from sapwood._setup.reward_models import ScoringModels, reward_models
from sapwood._setup.workload import workload_without_data

_STEPS_IF_UNKNOWN = 10_000
_MIN_SAMPLING_BYTES = 2**26  # a tiny model's step takes less than this, and it would sample one row at a time


def layout_for(config: Config, hardware: Hardware, started: int | None = None) -> ParallelDims:
    """Returns the parallel layout that a config asks for. `started` is the number of ranks, if they are running.

    A CPU counts as many devices as the layout needs.
    """
    parallel = config.parallel
    available = min_devices_for(parallel) if hardware.kind == "cpu" else hardware.count
    devices = available if parallel.devices == "auto" else parallel.devices
    return ParallelDims.of(parallel, started or devices)


class Planner:
    """Plans a run for some hardware, from its model's config and its data's totals. It loads no weights."""

    def __init__(
        self,
        model: ModelSetup,
        method: Method,
        work: Workload,
        hardware: Hardware,
        layout: ParallelDims,
        data: Datasets | None = None,
        frozen: FrozenModel | None = None,
        scoring_models: ScoringModels | None = None,
    ) -> None:
        """Plans nothing until asked. Under `parallel.layout=auto`, `layout` only says how many devices there are."""
        if model.config.qat:
            check_qat(model.spec, model.config.qat)
        if hardware.kind == "cpu":  # ranks on one machine divide its memory
            hardware = replace(hardware, per_machine=int(os.environ.get("LOCAL_WORLD_SIZE", layout.devices)))
        self.model = model
        self.method = method
        self.work = work
        self._hardware = hardware
        self._layout = layout
        self.data = data
        self.frozen = frozen
        self._scoring_models = scoring_models
        self.other_models = OtherModels(frozen, scoring_models or {}, hardware)
        self._cached_stats = cache(self._compute_stats)
        self._measurement: Measurement | None = None

    def _compute_stats(
        self, lora: Lora | None, weight_format: WeightFormat, tensor: int, divides_experts: bool
    ) -> ParamStats:
        spec = self.model.spec if lora == self.model.spec.lora else replace(self.model.spec, lora=lora)
        stats = ParamStats.of(spec.meta_model, tensor, weight_format, divides_experts)
        is_as_stored = bool(lora) and self.model.config.init == "pretrained" and not spec.base.quantization
        return replace(stats, has_bf16_base=is_as_stored and spec.base.config.dtype == torch.bfloat16)

    def _stats(self, config: Config, layout: ParallelDims) -> ParamStats:
        """Returns the counts of the model's parameters under a config, which may differ from the run's."""
        return self._cached_stats(config.lora, weight_format_of(config), layout.tensor, layout.expert > 1)

    @cached_property
    def hardware(self) -> Hardware:
        """The hardware, with any facts that the config's `machine` section states."""
        return self._hardware.with_stated(self.model.config.machine)

    def _chooser(self, config: Config, layout: ParallelDims) -> PlanChooser:
        """Returns what makes the `auto` choices for a config and a layout, which may differ from the run's."""
        work = self.work
        if config.data.max_length != self.model.config.data.max_length:
            work = work.cut_to(int(config.data.max_length))
        if self.frozen and self.frozen.is_teacher:
            check_teacher(self.frozen.spec, self.model.spec, layout, weight_format_of(config), work.longest)
        hardware = self._hardware.with_stated(config.machine)
        stats = self._stats(config, layout)
        return PlanChooser(PlanSettings.of(config), hardware, layout, stats, work, self.other_models)

    @cached_property
    def _in_given_layout(self) -> PlanEstimate:
        return self._chooser(self.model.config, self._layout).choose()

    @cached_property
    def layouts(self) -> list[PlanEstimate]:
        """The plans of the fastest few layouts that fit, among those with the sizes that the user gave."""
        config = self.model.config
        model_config = self.model.spec.meta_model.config
        if self._layout.devices == 1:
            return [self._in_given_layout] if self._in_given_layout.fits else []
        candidates = layouts_to_weigh(config.parallel, self._layout.devices, self.hardware, model_config, self.work)
        return best_layouts(candidates, partial(self._chooser, config))

    @cached_property
    def estimate(self) -> PlanEstimate:
        """The run's plan with its time and memory. Under `parallel.layout=auto`, it is the fastest that fits."""
        if self.model.config.parallel.layout == "auto" and not self._hardware.warmed and self.layouts:
            return self.layouts[0]
        return self._in_given_layout

    def stats_in(self, layout: ParallelDims) -> ParamStats:
        """Returns the counts of the run's parameters in a layout."""
        return self._stats(self.model.config, layout)

    def correct_times(self, measurement: Measurement) -> None:
        """Has all forecasts rest on a measurement. The choices stay those that `train`, which measures none, makes."""

        def corrected(estimate: PlanEstimate) -> PlanEstimate:
            corrections = measurement.corrections
            arguments = (self.stats_in(estimate.plan.layout), self.hardware, estimate.plan)
            update = step_seconds(*arguments, self.work, corrections)
            rewarding = self.other_models.seconds(*arguments, replace(self.work, passes=Passes())) * corrections.blocks
            seconds = update * (self.work.passes.updates + measurement.scoring) + rewarding
            return replace(estimate, seconds=seconds, sampling_seconds=estimate.sampling_seconds * corrections.sampling)

        self.estimate = corrected(self.estimate)
        self.layouts = list(map(corrected, self.layouts))
        self._measurement = measurement

    def communicators(self, layout: ParallelDims) -> tuple[Communicator, ...]:
        """Returns the communicators that the run uses in a layout."""
        config = self.model.config
        return communicators_for(PlanSettings.of(config), self._stats(config, layout), layout)

    def after_warming(self, warmed: Warmed) -> "Planner":
        """Returns a planner for the layout whose communicators are warm, and for the memory that they have left."""
        hardware = self._hardware.after_warming(warmed)
        others = (self.frozen, self._scoring_models)
        return Planner(self.model, self.method, self.work, hardware, warmed.layout, self.data, *others)

    def sampling_before_training(self, load: SamplingLoad) -> SamplingPlan | None:
        """Returns how one device samples once, in the memory that the steps will take later, or None if it can't.

        It is no part of the run's plan, so it can neither change that plan nor make it too large.
        """
        config = self.model.config
        estimate = self.estimate
        plan = estimate.plan
        stats = self._stats(config, plan.layout)
        in_use = estimate.memory.weights + estimate.memory.reserve  # the optimizer has no state yet
        below_limit = (estimate.limit or math.inf) - in_use
        free_bytes = min(max(estimate.peak - in_use, _MIN_SAMPLING_BYTES), below_limit)
        settings = replace(PlanSettings.of(config), sampling_batch="auto", sampling_speculate=False)
        copies = weight_copies(stats, plan)
        sampling = plan_sampling(settings, self.hardware, stats.model, plan.itemsize, load, free_bytes, copies)
        if sampling.total_bytes > below_limit:
            return None
        return replace(sampling, graphs=False, steps_at_once=1)  # so few passes wouldn't repay capturing a graph

    def suggestions(self) -> list[advice.Suggestion]:
        """Returns the changes of settings that would each make the run fit, or none if it fits already."""
        if self.estimate.fits:
            return []
        config = self.model.config
        devices = self._layout.devices

        def chooser_with(overrides: Sequence[str]) -> PlanChooser:
            changed = load([config.model_dump(mode="json", by_alias=True), {"parallel.devices": devices}, *overrides])
            return self._chooser(changed, layout_for(changed, self._hardware))

        def fits(*overrides: str) -> bool:
            return chooser_with(overrides).smallest().fits

        other_layout = [advice.Suggestion(("parallel.layout=auto",), False)] if self.layouts else []
        if self.layouts and config.parallel.layout == "auto":  # its choice fitted until the communicators were warm
            other_layout = [advice.Suggestion(tuple(self._layout_summary(self.layouts[0])["overrides"]), False)]
        settings = PlanSettings.of(config)
        longest = -(-self.work.longest // self.work.sequences)
        changes = advice.suggestions(settings, self.hardware, devices, longest, fits)
        other_layout = [replace(change, is_tight=self.layouts[0].is_tight) for change in other_layout]
        changes = [replace(change, is_tight=chooser_with(change.overrides).choose().is_tight) for change in changes]
        return other_layout + changes

    def refuse_unless_it_fits(self) -> None:
        """Refuses a run that needs more memory than there is, and names the settings that would make it fit."""
        estimate = self.estimate
        if estimate.fits:
            return
        limit = estimate.limit or 0
        if estimate.peak > limit:
            lines = [f"The run needs {size(estimate.peak)} on each device, and the limit is {size(limit)}."]
        else:
            lines = [f"Each rank needs {size(estimate.host_memory)} on the host, and has {size(estimate.host_limit)}."]
        if warmed := self._hardware.warmed:
            lines.append(warmed.describe())
        if estimate.snapshots:
            lines.append(f"With grpo.staleness, {advice.about_snapshots(estimate)}.")
        if suggestions := self.suggestions():
            lines.append("It fits with any one of these:")
            for suggestion in suggestions:
                effect = "changes" if suggestion.changes_result else "keeps"
                tight = "; tight" if suggestion.is_tight else ""
                lines.append(f"  {' '.join(suggestion.overrides)}  ({effect} the result{tight})")
        lines.append("To try all the same, set memory.limit=none. `sapwood plan` shows the parts.")
        raise Refused("\n".join(lines))

    def summary(self) -> dict[str, Any]:
        """Returns the plan, its memory and its time as JSON values, for `sapwood plan` and the run's record."""
        config = self.model.config
        estimate = self.estimate
        suggestions = self.suggestions()
        plan = estimate.plan
        stats = self._stats(config, plan.layout)
        seconds, assumption = advice.time_range(self.hardware, estimate, self.work, self._measurement)
        reasons = advice.reasons(PlanSettings.of(config), self.hardware, estimate, self.work)
        if stats.model.config.has_scans and self.hardware.kind != "cpu":
            kernels = "fla-core" if plan.fused_recurrence else "plain"
            reasons["recurrence"] = (kernels, choose_recurrence(self.hardware, plan.precision).reason)
        sampling = None
        if plan.sampling:
            time_share = estimate.sampling_seconds / estimate.total_seconds
            sampling = asdict(plan.sampling) | {"engines": estimate.snapshots or 1, "time_share": time_share}
        return {
            "fits": estimate.fits,
            "tight": estimate.is_tight,
            "device": self._hardware.name,
            "devices": self._layout.devices,
            "layout": str(plan.layout),
            "path": stats.model.path,
            "parameters": stats.parameters + self.model.spec.tower_parameters,
            "active_parameters": stats.active,
            "trainable_parameters": stats.trainable,
            "precision": plan.precision,
            "attention": plan.attention,
            "compile": plan.compile,
            "recompute": plan.recompute,
            "offload": plan.offload,
            "micro_tokens": plan.micro_tokens,
            "mlp_chunk": plan.mlp_chunk,
            "objective": self.method.name,
            "has_data": self.data is not None,
            "streamed": bool(self.data and self.data.stream),
            "assumed": [assumption._asdict() for assumption in self.work.assumed],
            "longest": self.work.longest,
            "peak_memory_bytes": estimate.peak,
            "memory_limit_bytes": estimate.limit,
            "memory_error": estimate.error,
            "measured_memory": self._hardware.warmed.figures() if self._hardware.warmed else None,
            "memory_bytes": {part: int(value) for part, value in asdict(estimate.memory).items()},
            "sampling": sampling,
            "host_memory_bytes": estimate.host_memory,
            "flops_per_token": round(stats.flops.per_token(self.work.usual_length)),
            "steps": self.work.steps,
            "seconds": seconds,
            "time_assumption": assumption,
            "measured_time": self._measurement.summary() if self._measurement else None,
            "choices": {key: {"value": value, "reason": reason} for key, (value, reason) in reasons.items()},
            "suggestions": [list(suggestion.overrides) for suggestion in suggestions],
            "suggestion_changes_result": [suggestion.changes_result for suggestion in suggestions],
            "suggestion_is_tight": [suggestion.is_tight for suggestion in suggestions],
        }

    def what_to_rent(self) -> dict[str, Any]:
        """Returns the machines that the plan assumes, what the run takes of them, and other layouts, as JSON values."""
        config = self.model.config
        estimate = self.estimate
        hardware = self.hardware
        work = self.work
        plan = estimate.plan
        devices = self._layout.devices
        devices_per_machine = min(devices, hardware.per_machine)
        idle_data_ranks = max(plan.layout.dp_size - math.ceil(work.examples), 0)

        time_range, _ = advice.time_range(hardware, estimate, work, self._measurement)
        gpu_hours = None
        if time_range and hardware.kind != "cpu":
            gpu_hours = [seconds * devices / 3600 for seconds in time_range]

        stats = self._stats(config, plan.layout)
        (fullest_share,) = (share for share in shares_of(stats, plan) if share.rank == estimate.fullest)
        sent = Traffic(stats, plan, fullest_share, *work.usual_forests(plan), work.usual_predicting).sent
        return {
            "step_seconds": self._step_seconds(estimate),
            "tokens_per_second": self._tokens_per_second(estimate),
            "gpu_hours": gpu_hours,
            "machines": -(-devices // devices_per_machine),
            "machine": {"gpus": devices_per_machine, "link": hardware.link, "network": hardware.network},
            "machine_memory_bytes": estimate.host_memory * devices_per_machine,
            "machine_memory_limit_bytes": hardware.host_memory_with(devices),
            "disk_bytes": room_needed(self.model, work.steps or _STEPS_IF_UNKNOWN),
            "feature_cache_bytes": feature_bytes(self.model.spec, self.data, plan),
            "idle_devices": idle_data_ranks * devices // plan.layout.dp_size,
            "communication_bytes": {dimension: round(traffic.bytes) for dimension, traffic in sent.items()},
            "layouts": [self._layout_summary(candidate) for candidate in self.layouts],
        }

    def _step_seconds(self, estimate: PlanEstimate) -> float | None:
        """Returns the forecast time of a usual step, or None if the device's rate isn't known."""
        factor = 1 if self._measurement else calibration(self.hardware, estimate.plan)
        return factor and estimate.total_seconds * factor

    def _tokens_per_second(self, estimate: PlanEstimate) -> float | None:
        """Returns the forecast speed of all devices together, or None if the device's rate isn't known."""
        seconds = self._step_seconds(estimate)
        return seconds and self.work.usual_tokens / seconds

    def _layout_summary(self, estimate: PlanEstimate) -> dict[str, Any]:
        """Describes one layout's plan, with the overrides that select that layout."""
        plan = estimate.plan
        manual_override = ["parallel.layout=manual"] if self.model.config.parallel.layout == "auto" else []
        return {
            "layout": str(plan.layout),
            "overrides": plan.layout.overrides + manual_override,
            "tight": estimate.is_tight,
            "peak_memory_bytes": estimate.peak,
            "tokens_per_second": self._tokens_per_second(estimate),
            "recompute": plan.recompute,
            "offload": plan.offload,
            "micro_tokens": plan.micro_tokens,
        }


def planner_without_data(config: Config, hardware: Hardware, layout: ParallelDims, is_sketch: bool = False) -> Planner:
    """Returns the planner of a config whose data isn't read. With `is_sketch`, an architecture needs no tokenizer."""
    model = model_without_data(config, is_sketch)
    method = method_without_data(model.files)
    frozen = frozen_model(model, method.needs, is_only_planned=True)
    work = workload_without_data(model.files, method)
    return Planner(model, method, work, hardware, layout, frozen=frozen, scoring_models=reward_models(model.files))
