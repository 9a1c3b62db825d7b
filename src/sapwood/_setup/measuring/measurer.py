"""Times each part of a planned run on the ranks at hand, and works out the corrections to its time model.

A probe is a few of the model's blocks, with drawn weights. A forest is a microbatch, and a node is one of its tokens.
"""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sapwood._config.schema import Config
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.examples import Example
from sapwood._kernels.sampling import Distribution
from sapwood._parallel.mesh import Mesh
from sapwood._plan.plan import Plan
from sapwood._planner.corrections import Corrections, Measurement
from sapwood._planner.overlaps import with_overlaps
from sapwood._planner.sampling_time import sampling_seconds
from sapwood._planner.shares import shares_of
from sapwood._planner.timing import StepParts, calibration, corrected_by, rates_of
from sapwood._planner.traffic import Sent, Traffic
from sapwood._runtime.world import World
from sapwood._setup.datasets import batches_of
from sapwood._setup.measuring.at_hand import layout_at_hand
from sapwood._setup.measuring.collectives import time_collectives
from sapwood._setup.measuring.drawn import DrawnTokens
from sapwood._setup.measuring.examples import usual_forest, within
from sapwood._setup.measuring.probes import probe_of
from sapwood._setup.measuring.sampling import Round, time_sampling
from sapwood._setup.measuring.step import time_step
from sapwood._setup.planning import Planner

_MAX_PROBE_SECONDS = 3.0  # of a probe's step, at the rate of its device's matmuls


class _StepFindings(NamedTuple):
    """What the timing of one forest showed."""

    corrections: Corrections
    scoring: float  # as in `Measurement`
    nodes: int
    is_shortened: bool  # whether its examples were too slow to be timed at their full length


@dataclass(frozen=True)
class Measurer:
    """Measures a planned run. Every rank makes the same calls."""

    planner: Planner
    world: World
    device: str  # the name of those at hand

    def measure(self) -> Measurement:
        """Times the collectives, a step and any sampling, and returns what the planner needs to forecast from them."""
        plan = self._plan
        traffic = self._traffic()
        collectives = time_collectives(traffic, plan.layout, self.planner.hardware, self.world)
        corrections = Corrections(collectives=collectives.corrections)
        not_measured = []
        if untimed := sorted(traffic.keys() - collectives.corrections.keys()):
            not_measured.append(f"the traffic between ranks ({', '.join(untimed)})")

        mesh = Mesh(self.world, self._probe_plan.layout)
        step = self._time_a_forest(corrections, mesh)
        corrections = step.corrections
        gc.collect()  # frees that probe
        if self.planner.work.sampled_step:
            corrections = replace(corrections, sampling=self._sampling_correction(mesh))
        if (mesh.layout.ranks_per_forest, mesh.layout.expert) != (plan.layout.ranks_per_forest, plan.layout.expert):
            not_measured.append("a block that is divided among as many ranks as the run's")
        if step.is_shortened:
            not_measured.append("examples of the full length")
        if self.planner.work.images.share:
            not_measured.append("the vision tower")
        if self.planner.other_models.has_reward_models:
            not_measured.append("the reward models")
        return Measurement(
            corrections=corrections,
            scoring=step.scoring,
            device=self.device,
            devices=self.world.size,
            layout=str(mesh.layout),
            blocks=len(probe_of(self.planner.model.spec).counts),
            nodes=step.nodes,
            bandwidths=collectives.bandwidths,
            not_measured=tuple(not_measured),
        )

    @property
    def _config(self) -> Config:
        return self.planner.model.config

    @cached_property
    def _plan(self) -> Plan:
        return self.world.run_on_rank0(lambda: self.planner.estimate.plan)

    @cached_property
    def _probe_plan(self) -> Plan:
        """The run's plan in the layout that the ranks at hand can have."""
        layout = self._plan.layout
        has_fsdp = layout.replicas * layout.weight_shards > 1
        keep_gathered = self._plan.keep_gathered or not has_fsdp  # so that a pipeline's frozen weights stay out of FSDP
        plan = replace(self._plan, layout=layout_at_hand(layout, self.world.size), keep_gathered=keep_gathered)
        stats = self.planner.stats_in(plan.layout)
        return with_overlaps(plan, self._config.parallel.overlap, self.planner.hardware, stats)

    @cached_property
    def _calibration(self) -> float:
        """The factor that makes modelled seconds rough real ones, by which all ranks size their work alike."""
        return self.world.run_on_rank0(lambda: calibration(self.planner.hardware, self._plan) or 1.0)

    @cached_property
    def _drawn(self) -> DrawnTokens:
        return DrawnTokens(self.planner.model.spec.meta_model.config)

    @property
    def _samples(self) -> int:
        return self._config.grpo.group_size if self._config.grpo else 1

    def _traffic(self) -> dict[str, Sent]:
        """Returns the most that any rank sends in a usual step, by the layout's dimension."""
        plan = self._plan
        work = self.planner.work
        stats = self.planner.stats_in(plan.layout)
        most: dict[str, Sent] = {}
        for share in shares_of(stats, plan):
            traffic = Traffic(stats, plan, share, *work.usual_forests(plan), work.usual_predicting)
            for dimension, sent in traffic.sent.items():
                if sent.bytes > most.get(dimension, Sent()).bytes:
                    most[dimension] = sent
        return most

    def _steps(self) -> Iterator[list[Example]]:
        """Yields each step's examples, or its prompts, as a probe can take them."""
        planner = self.planner
        if planner.data:
            for batch in batches_of(self._config, planner.data):
                yield list(map(self._drawn.without_images, batch.examples))
        else:
            rows = math.ceil(planner.work.examples / self._samples)
            yield [self._drawn.row(planner.method, planner.work.assumed) for _ in range(rows)]

    def _trained_steps(self) -> Iterator[list[Example]]:
        """Yields the examples that each step trains on. Drawn replies make samples as long as the plan takes them."""
        for examples in self._steps():
            if self._config.samples_to_train:
                yield self._drawn.episodes(examples, self._samples, self.planner.work.mean_length)
            else:
                yield examples

    def _time_a_forest(self, corrections: Corrections, mesh: Mesh) -> _StepFindings:
        """Times a step of one usual forest, and adds to the collectives' corrections those of the step's parts."""
        planner = self.planner
        plan = self._plan
        work = planner.work
        probe_plan = self._probe_plan
        spec = planner.model.spec
        probe = probe_of(spec)
        flops = spec.meta_model.flops()

        packer = ForestPacker(plan.micro_tokens, plan.shares_prefixes, 0, plan.layout.dp_size, flops.key_cost)
        usual = usual_forest(self._trained_steps(), packer, flops)
        flops_per_second = rates_of(planner.hardware, plan).head * mesh.layout.ranks_per_forest / self._calibration
        max_flops = _MAX_PROBE_SECONDS * flops_per_second
        examples, is_shortened = within(max_flops, usual.examples, probe.spec.meta_model.flops(), plan.shares_prefixes)
        timed = time_step(planner, probe, examples, probe_plan, mesh)

        scale = usual.rank_flops * work.usual_tokens / sum(map(flops.of_forest, timed.forests))
        measured = StepParts(scale * timed.parts.blocks, scale * timed.parts.head, timed.parts.optimizer)
        # The model of the same thing: in the layout at hand, each rank has as many examples as in the run's.
        rank_examples = math.ceil(work.examples / plan.layout.dp_size)
        work_at_hand = replace(work, examples=rank_examples * mesh.layout.dp_size)
        stats = planner.stats_in(mesh.layout)
        corrections = corrected_by(measured, corrections, stats, planner.hardware, probe_plan, work_at_hand)
        nodes = sum(forest.computed for forest in timed.forests)
        return _StepFindings(corrections, scale * timed.scoring / sum(measured), nodes, is_shortened)

    def _sampling_correction(self, mesh: Mesh) -> float:
        """Times the sampling of the busiest rank, and returns its time over the model's."""
        planner = self.planner
        plan = self._plan
        devices = plan.layout.devices
        stats = planner.stats_in(plan.layout)
        step = planner.work.sampled_step
        assert step
        step = step._replace(draws=1)

        def prompt_nodes(prompts: list[list[int]]) -> int:
            (forest,) = ForestPacker(2**62).forests([Example.of_turn(prompt, []) for prompt in prompts])
            return len(forest)

        def modelled(sampled: Round) -> float:
            on_all_devices = step._replace(
                episodes=devices * len(sampled.prompts) * sampled.samples,
                prompt_tokens=devices * prompt_nodes(sampled.prompts),
                new_tokens=round(sampled.new_tokens),
            )
            return self._calibration * sampling_seconds(stats, planner.hardware, plan, on_all_devices)

        prompts = [example.sequences()[0][0].tolist() for example in next(self._steps())]
        whole = Round(prompts[::devices], self._samples, step.new_tokens)  # the ranks divide whole groups
        sampling = self._config.sampling
        distribution = Distribution(self._config.training_temperature, sampling.top_k, sampling.top_p)
        seconds = time_sampling(planner.model.spec, whole, distribution, modelled, self._probe_plan, mesh)
        with_these_prompts = step._replace(prompt_tokens=prompt_nodes(prompts))
        return seconds / sampling_seconds(stats, planner.hardware, plan, with_these_prompts)
