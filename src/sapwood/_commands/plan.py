"""`sapwood plan`, and the same plan for the commands that train."""

import os
from dataclasses import asdict, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from sapwood._commands.frozen import check_teacher, plan_for
from sapwood._commands.job import Job
from sapwood._commands.rollouts import reward_models
from sapwood._config.load import load
from sapwood._config.parallel_dims import ParallelDims
from sapwood._config.plan import Plan
from sapwood._config.schema import Config, Lora
from sapwood._console import size, warn
from sapwood._data.packer import ForestPacker
from sapwood._data.prepare import rules_for
from sapwood._errors import Refused
from sapwood._planner import advice
from sapwood._planner.hardware import Hardware, described, present
from sapwood._planner.memory import ForestLoad, MemoryModel
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.planner import PlanEstimate, Workload, choose_plan
from sapwood._planner.sampling import SamplingLoad


def plan(config: Config, gpu: str | None) -> dict[str, Any]:
    if gpu and config.device not in ("auto", "cuda"):
        raise Refused(f"--gpu and device={config.device} contradict each other.")
    hardware = described(gpu) if gpu else present(config.device)
    job = Job(config, is_sketch=not config.data.train and "vocab_size" in config.overrides)
    if config.data.train and job.files.lacks_tokenizer:
        warn("the model has no tokenizer, so the data isn't read, and every example counts as data.max_length long.")
        job = Job(config.model_copy(update={"data": config.data.model_copy(update={"train": None})}))
    return Planner(job, hardware, layout_for(config, hardware)).summary()


def layout_for(config: Config, hardware: Hardware, started: int | None = None) -> ParallelDims:
    """A CPU counts as many devices as the layout needs."""
    parallel = config.parallel
    own = parallel.replicas * parallel.context * parallel.tensor if hardware.kind == "cpu" else hardware.count
    return ParallelDims.of(parallel, started or (own if parallel.devices == "auto" else parallel.devices))


class Planner:
    """Plans a job for some hardware, from its model's config and its data's totals. It loads no weights."""

    def __init__(self, job: Job, hardware: Hardware, layout: ParallelDims) -> None:
        if hardware.kind == "cpu" and hardware.count == 1:  # ranks on one machine divide its memory
            hardware = replace(hardware, count=int(os.environ.get("LOCAL_WORLD_SIZE", layout.devices)))
        self._job, self._hardware, self._layout = job, hardware, layout
        self._stats, self._frozen_stats = cache(self._count), cache(self._count_frozen)

    def _count(self, lora: Lora | None, tensor: int) -> ParamStats:
        spec = self._job.spec if lora == self._job.spec.lora else replace(self._job.spec, lora=lora)
        return ParamStats.of(spec.meta_model, tensor, bool(lora and lora.quantize != "none"))

    @cached_property
    def work(self) -> Workload:
        job, config = self._job, self._job.config
        if not config.data.train:
            length = rules_for(config.data, job.files.base.context, 0).window
            tokens = config.batch.tokens or (config.batch.examples or 1) * length
            return Workload(length, tokens, length, config.steps, config.steps and config.steps * tokens)
        batches, datasets = job.batches(), job.data.whole
        longest = max(dataset.totals.longest for dataset in (*datasets, *job.data.evals.values()))
        largest = max(dataset.totals.largest for dataset in datasets)
        most = config.batch.tokens + largest if config.batch.tokens else (config.batch.examples or 1) * largest
        mean = sum(dataset.totals.tokens for dataset in datasets) / sum(map(len, datasets))
        examples = next(iter(batches)).examples[:256]
        (forest,) = ForestPacker(most, config.batch.share_prefixes).forests(examples)
        computed = len(forest) / sum(map(len, examples))
        predicting = min(2 * len(np.unique(forest.target_nodes)) / len(forest), 1)
        work = Workload(
            longest, most, min(mean, longest), batches.total, round(batches.end * mean), computed, predicting
        )
        work = self._with_samples(work) if config.samples_to_train else replace(work, sampling=self._scoring_load())
        if job.teacher:
            check_teacher(job.teacher, job.spec, self._layout, config.is_quantized, work.longest)
        return replace(work, logit_copies=job.objective.logit_copies, other_bytes=self._other_bytes)

    def _with_samples(self, prompts: Workload) -> Workload:
        """As if every reply reached its limit."""
        config, context = self._job.config, self._job.files.base.context
        samples, reply = config.grpo.group_size if config.grpo else 1, min(config.most_new_tokens, context - 1)
        in_a_step = config.batch.examples or -(-prompts.step_tokens // round(prompts.mean_length))
        length = prompts.mean_length + reply
        return replace(
            prompts,
            longest=min(prompts.longest + reply, context),
            step_tokens=samples * (prompts.step_tokens + in_a_step * reply),
            mean_length=min(length, context),
            run_tokens=round((prompts.steps or 0) * in_a_step * samples * length),
            computed=(prompts.computed * prompts.mean_length / samples + reply) / length,
            predicting=1.0,
            sampling=SamplingLoad(max(in_a_step * samples, self._most_evaluated()), prompts.longest, reply),
        )

    def _most_evaluated(self) -> int:
        return max(
            (min(len(one), self._job.config.eval.limit or len(one)) for one in self._job.data.evals.values()), default=0
        )

    def _scoring_load(self) -> SamplingLoad | None:
        if not self._job.questions:
            return None
        sets, replying = self._job.questions.values(), self._job.replying
        longest = max(len(question.context) for own in sets for question in own)
        replies = max(map(len, sets)) * self._job.config.sampling.samples
        return SamplingLoad(replies, longest, max(map(replying.most_tokens, sets)))

    @cached_property
    def _reward_models_bytes(self) -> int:
        return sum(model.inference.weight_bytes for model in reward_models(self._job.files).values())

    def _count_frozen(self, tensor: int, is_nf4: bool) -> ParamStats:
        assert self._job.frozen_spec
        return ParamStats.of(self._job.frozen_spec.meta_model, tensor, is_nf4)

    def _other_bytes(self, plan: Plan, load: ForestLoad) -> float:
        """Of the reward models, and of a teacher or a reference."""
        if not (spec := self._job.frozen_spec):
            return self._reward_models_bytes
        own = plan_for(spec, plan, is_teacher=bool(self._job.teacher))
        frozen = MemoryModel(self._frozen_stats(plan.layout.tensor, own.is_nf4), "adamw", own, load)
        return self._reward_models_bytes + frozen.as_a_frozen_model()

    def _estimate(self, config: Config, layout: ParallelDims, frugal: bool = False) -> PlanEstimate:
        work = self.work
        if config.data.max_length != self._job.config.data.max_length:
            work = replace(work, longest=min(work.longest, int(config.data.max_length)))
        return choose_plan(config, self._hardware, layout, self._stats(config.lora, layout.tensor), work, frugal)

    @cached_property
    def estimate(self) -> PlanEstimate:
        return self._estimate(self._job.config, self._layout)

    def suggestions(self) -> list[advice.Suggestion]:
        config, devices = self._job.config, self._layout.devices

        def fits(*overrides: str) -> bool:
            changed = load([config.model_dump(mode="json", by_alias=True), {"parallel.devices": devices}, *overrides])
            return self._estimate(changed, layout_for(changed, self._hardware), frugal=True).fits

        return (
            [] if self.estimate.fits else advice.suggestions(config, self._hardware, devices, self.work.longest, fits)
        )

    def refuse_unless_it_fits(self) -> None:
        found = self.estimate
        if found.fits:
            return
        if found.peak > (found.limit or 0):
            lines = [f"The run needs {size(found.peak)} on each device, and the limit is {size(found.limit or 0)}."]
        else:
            lines = [f"Each rank needs {size(found.host_memory)} on the host, and has {size(found.host_limit or 0)}."]
        if suggestions := self.suggestions():
            lines.append("It fits with any one of these:")
            lines += [
                f"  {' '.join(one.overrides)}  ({'changes' if one.changes_result else 'keeps'} the result)"
                for one in suggestions
            ]
        raise Refused(
            "\n".join([*lines, "To try all the same, set memory.limit=none. `sapwood plan` shows the parts."])
        )

    def summary(self) -> dict[str, Any]:
        config, found, suggestions = self._job.config, self.estimate, self.suggestions()
        stats, plan = self._stats(config.lora, self._layout.tensor), found.plan
        seconds, assumption = advice.time_range(self._hardware, found, stats, self.work)
        reasons = advice.reasons(config, self._hardware, found)
        return {
            "fits": found.fits,
            "device": self._hardware.name,
            "devices": self._layout.devices,
            "layout": str(self._layout),
            "path": stats.model.path,
            "parameters": stats.parameters + self._job.spec.tower_parameters,
            "active_parameters": stats.active,
            "trainable_parameters": stats.trainable,
            **{key: getattr(plan, key) for key in ("precision", "attention", "compile", "recompute", "offload")},
            "micro_tokens": plan.micro_tokens,
            "mlp_chunk": plan.mlp_chunk,
            "longest": self.work.longest,
            "peak_memory_bytes": found.peak,
            "memory_limit_bytes": found.limit,
            "memory_bytes": {part: int(value) for part, value in asdict(found.memory).items()},
            "sampling": plan.sampling and asdict(plan.sampling),
            "host_memory_bytes": found.host_memory,
            "flops_per_token": round(stats.flops.per_token(round(self.work.mean_length))),
            "steps": self.work.steps,
            "seconds": seconds,
            "time_assumption": assumption,
            "choices": {key: {"value": value, "reason": why} for key, (value, why) in reasons.items()},
            "suggestions": [list(one.overrides) for one in suggestions],
            "suggestion_changes_result": [one.changes_result for one in suggestions],
        }
