"""Says how many tokens each dataset of a mixture is due to have given at any time, as its share changes over a run.

Time is counted in tokens of the whole mixture. All arithmetic is exact, so the order never depends on rounding.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple


class Phase(NamedTuple):
    """The datasets' weights from some time on."""

    start: int
    weights: Sequence[float]


class Share:
    """One dataset's share of the tokens, over time."""

    def __init__(self, phases: Sequence[Phase], dataset: int) -> None:
        """The first of the `phases` starts at zero."""
        self._starts = [phase.start for phase in phases]
        self._shares = []
        for phase in phases:
            exact_weights = [Fraction(str(weight)) for weight in phase.weights]
            self._shares.append(exact_weights[dataset] / sum(exact_weights))
        self._tokens_before = [Fraction(0)]  # each phase
        for (start, end), share in zip(pairwise(self._starts), self._shares, strict=False):
            self._tokens_before.append(self._tokens_before[-1] + (end - start) * share)
        self._first_tokens = list(map(math.ceil, self._tokens_before))

    def tokens_at(self, time: int) -> Fraction:
        """Returns the tokens that are due by a time."""
        phase = bisect_right(self._starts, time) - 1
        return self._tokens_before[phase] + (time - self._starts[phase]) * self._shares[phase]

    def time_of(self, token: int) -> float:
        """Returns the last time at which no more than so many tokens are due. It is infinite if no more ever are."""
        phase = bisect_right(self._first_tokens, token) - 1
        share = self._shares[phase]
        if not phase and share:  # the usual case, in integers, which are many times as fast
            return token * share.denominator // share.numerator
        return self._starts[phase] + (token - self._tokens_before[phase]) // share if share else math.inf


def steps_before(fraction: float, steps: int) -> int:
    """Returns how many of a run's steps start before this fraction of it is done."""
    return math.ceil(Fraction(str(fraction)) * steps)
