"""Weighs the ways to divide a run among its devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from sapwood._config.devices import Parallel
from sapwood._config.parallel_dims import ParallelDims
from sapwood._errors import Refused
from sapwood._models.config import ModelConfig
from sapwood._planner.hardware import Hardware
from sapwood._planner.planner import PlanChooser, PlanEstimate
from sapwood._planner.workload import Workload

LISTED = 5
_FINALISTS = 8
_MOST_PIPELINE_RANKS = 64


def best_layouts(layouts: Iterable[ParallelDims], chooser: Callable[[ParallelDims], PlanChooser]) -> list[PlanEstimate]:
    """The few fastest that fit, in order. `chooser` refuses a layout that the run can't have."""
    choosers = []
    for layout in layouts:
        with suppress(Refused):
            choosers.append(chooser(layout))
    bounded = sorted(((one.least_seconds(), one) for one in choosers), key=lambda pair: pair[0])

    found: list[tuple[float, PlanChooser]] = []
    for least, one in bounded:
        if len(found) == _FINALISTS and least >= found[-1][0]:
            break
        if (smallest := one.choose("smallest")).fits:
            usual = one.choose("few")
            found.append((usual.seconds if usual.fits else smallest.seconds, one))
            found = sorted(found, key=lambda pair: pair[0])[:_FINALISTS]
    return sorted((one.choose() for _, one in found), key=lambda one: one.seconds)[:LISTED]


def layouts_to_weigh(
    parallel: Parallel, devices: int, hardware: Hardware, model: ModelConfig, work: Workload
) -> Iterator[ParallelDims]:
    """With the sizes that were given. The simplest comes first, and so wins a tie."""
    given = parallel.given_sizes

    def sizes(key: str, worth_trying: Iterable[int], dividing: int) -> list[int]:
        return [size for size in ([given[key]] if key in given else sorted({1, *worth_trying})) if dividing % size == 0]

    def up_to(most: int) -> range:
        return range(1, most + 1)

    least_context = 512 if hardware.kind == "cpu" else 4096  # tokens on a rank; with fewer, its matmuls are too small
    for pipeline in sizes("pipeline", up_to(_MOST_PIPELINE_RANKS), devices):
        for tensor in sizes("tensor", up_to(hardware.per_machine), devices // pipeline):
            for context in sizes("context", up_to(work.longest // least_context), devices // pipeline // tensor):
                data = devices // (pipeline * tensor * context)
                # Sharding over all ranks, over a machine's or eight machines', or not at all.
                spans = (machines * hardware.per_machine // (tensor * context) for machines in (1, 8))
                for replicas in sizes(
                    "replicas", (data // shards for shards in (1, *spans) if 0 < shards <= data), data
                ):
                    experts = sizes("expert", up_to(model.num_experts), devices // (pipeline * replicas))
                    stages = [given["interleave"]] if "interleave" in given else (1, 2, 4)
                    for expert, interleave in itertools.product(experts, stages):
                        if pipeline > 1 or interleave == 1:
                            yield ParallelDims(
                                replicas, data // replicas, context, tensor, pipeline, expert, interleave
                            )
