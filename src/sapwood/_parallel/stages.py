"""Divides a model's layers among a pipeline's stages, so that the stages cost about the same."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from sapwood._models.costs import Flops
from sapwood._models.execution import Stage


def stages_of(flops: Flops, count: int, length: float) -> tuple[Stage, ...]:
    """Returns `count` stages that are balanced for sequences of this length.

    The head, with any MTP layer, counts as a layer, so the last stage may have nothing else. A model that runs beside
    another may have too few layers. Its spare stages come last, and pass on what they get.
    """
    layer_costs = [layer.per_token(length) for layer in flops.layers]
    mtp_cost = layer_costs.pop() if flops.has_mtp else 0
    costs = (*layer_costs, mtp_cost + flops.head)
    ends = _balanced_partition(costs, min(count, len(costs)))
    layers_by_stage = [tuple(range(start, min(stop, len(layer_costs)))) for start, stop in pairwise((0, *ends))]
    while len(layers_by_stage) < count:
        layers_by_stage.append(())
    if flops.has_mtp:
        layers_by_stage[-1] += (len(layer_costs),)
    return tuple(
        Stage(layers, is_first=number == 0, is_last=number == count - 1)
        for number, layers in enumerate(layers_by_stage)
    )


@lru_cache(256)
def _balanced_partition(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """Splits costs into consecutive parts with the least sum of squared totals, and returns where each part ends.

    In a tie, early parts get less, since early stages hold more microbatches at once.
    """
    cumulative = np.cumsum((0, *costs)) / sum(costs)
    part_costs = cumulative[:, None] - cumulative  # [stop, start]
    is_nonempty = np.tri(len(cumulative), k=-1, dtype=bool)
    squares = np.where(is_nonempty, part_costs**2, np.inf)

    # Dynamic programming, one more part at a time. `best[stop]` is the least sum for the costs before `stop`.
    best = squares[:, 0]
    best_starts = []  # for each added part, where it should start if it ends at `stop`
    for _ in range(parts - 1):
        totals = best + squares
        best = totals.min(1)
        is_best = totals <= best[:, None] * (1 + 1e-9)
        best_starts.append(is_best.argmax(1))

    ends = [len(costs)]
    for starts in reversed(best_starts):
        ends.append(int(starts[ends[-1]]))
    return tuple(reversed(ends))
