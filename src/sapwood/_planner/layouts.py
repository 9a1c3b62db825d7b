"""Searches the layouts, which are the ways to divide a run among its devices, for the fastest that fit."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from sapwood._config.devices import Parallel
from sapwood._errors import Refused
from sapwood._models.config import ModelConfig
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.estimate import PlanEstimate
from sapwood._planner.hardware import Hardware
from sapwood._planner.planner import PlanChooser
from sapwood._planner.workload import Workload

_MAX_LISTED = 5
_MAX_FINALISTS = 6  # layouts for which every plan is weighed
_MAX_PIPELINE_RANKS = 64


def best_layouts(
    layouts: Iterable[ParallelDims], make_chooser: Callable[[ParallelDims], PlanChooser]
) -> list[PlanEstimate]:
    """Returns the plans of the few fastest layouts that fit, the best first. A tight one counts as slower.

    `make_chooser` refuses a layout that the run can't have. The search is best-first: only the layout that seems
    fastest is ever looked at more closely, so most of the thousands cost one estimate.
    """
    queue = []
    for order, layout in enumerate(layouts):
        with suppress(Refused):
            chooser = make_chooser(layout)
            bounds = chooser.step_time_bounds()
            queue.append((next(bounds), order, bounds, chooser))
    heapq.heapify(queue)

    finalists: list[PlanChooser] = []
    while queue and len(finalists) < _MAX_FINALISTS:
        _, order, bounds, chooser = heapq.heappop(queue)
        tighter_bound = next(bounds, None)
        if tighter_bound is None:
            finalists.append(chooser)
        elif tighter_bound < math.inf:
            heapq.heappush(queue, (tighter_bound, order, bounds, chooser))

    estimates = [chooser.choose() for chooser in finalists]
    return sorted(estimates, key=lambda estimate: estimate.cost)[:_MAX_LISTED]


def layouts_to_weigh(
    parallel: Parallel, devices: int, hardware: Hardware, model: ModelConfig, work: Workload
) -> Iterator[ParallelDims]:
    """Yields the layouts that are worth trying and have the sizes that the user gave.

    The simplest comes first, and so wins a tie.
    """
    given = parallel.given_sizes

    def sizes(key: str, worth_trying: Iterable[int], must_divide: int) -> list[int]:
        candidates = [given[key]] if key in given else sorted({1, *worth_trying})
        return [size for size in candidates if must_divide % size == 0]

    # With fewer tokens than this on a context-parallel rank, its matmuls are too small.
    min_tokens = 512 if hardware.kind == "cpu" else 4096
    context_counts = [2**power for power in range(7) if work.longest >> power >= min_tokens]
    expert_counts = [count for count in range(1, model.num_experts + 1) if model.num_experts % count == 0]
    interleaves = [given["interleave"]] if "interleave" in given else [1, 2, 4]
    pipelines = sizes("pipeline", range(1, _MAX_PIPELINE_RANKS + 1), devices)
    tensors = sizes("tensor", range(1, hardware.per_machine + 1), devices)
    contexts = sizes("context", context_counts, devices)

    for pipeline, tensor, context in itertools.product(pipelines, tensors, contexts):
        dp_size, left_over = divmod(devices, pipeline * tensor * context)
        if left_over:
            continue
        # The weights are sharded over all ranks, or eight machines', or one's, or not at all.
        over_machines = [machines * hardware.per_machine // (tensor * context) for machines in (1, 8)]
        replica_counts = [dp_size // shards for shards in [1, *over_machines] if 0 < shards <= dp_size]
        for replicas in sizes("replicas", replica_counts, dp_size):
            experts = sizes("expert", expert_counts, devices // (pipeline * replicas))
            for expert, interleave in itertools.product(experts, interleaves):
                if pipeline > 1 or interleave == 1:
                    yield ParallelDims(replicas, dp_size // replicas, context, tensor, pipeline, expert, interleave)
