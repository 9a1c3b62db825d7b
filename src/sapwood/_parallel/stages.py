"""Divides a model's layers among a pipeline's stages, by what each costs."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from sapwood._models.costs import Flops
from sapwood._models.execution import Stage


def stages_of(flops: Flops, count: int, length: float) -> tuple[Stage, ...]:
    """For sequences of this length. The head counts as a layer, so the last stage may have nothing else.

    A model that runs beside another may have too few layers. Its spare stages come last, and pass on what they get.
    """
    costs = (*(layer.per_token(length) for layer in flops.layers), flops.head)
    ends = _even_cuts(costs, min(count, len(costs)))
    layers = [tuple(range(start, min(stop, len(flops.layers)))) for start, stop in pairwise((0, *ends))]
    layers += [()] * (count - len(layers))
    return tuple(Stage(own, number == 0, number == count - 1) for number, own in enumerate(layers))


@lru_cache(256)
def _even_cuts(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """Where each part ends, for the least sum of squares. In a tie, early parts get less: they hold more forests."""
    before = np.cumsum((0, *costs)) / sum(costs)
    spans = before[:, None] - before  # [stop, start]
    squares = np.where(np.tri(len(before), k=-1, dtype=bool), spans**2, np.inf)
    least, starts = squares[:, 0], []
    for _ in range(parts - 1):
        totals = least + squares
        least = totals.min(1)
        starts.append((totals <= least[:, None] * (1 + 1e-9)).argmax(1))
    ends = [len(costs)]
    for start in reversed(starts):
        ends.append(int(start[ends[-1]]))
    return tuple(reversed(ends))
