"""Means over rows with their 95% intervals, and the paired difference between two models on the same rows.

The row is the unit that varies: a conversation's turns, a prompt's samples and a reply's tokens rise and fall together.
So a mean is a ratio of sums over rows, and its standard error is the cluster-robust one.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array

_Z = NormalDist().inv_cdf(0.975)
_MIN_ROWS = 3  # for an interval that is estimated from the rows' spread


class Estimate(NamedTuple):
    """A mean and its 95% interval, which is None where there are too few rows for one."""

    mean: float
    low: float | None
    high: float | None
    rows: int


@dataclass(frozen=True)
class Measure:
    """One score, as each row's total and weight: say its right turns and all its turns, or its loss and its tokens."""

    by_row: Mapping[Hashable, tuple[float, float]]
    is_share: bool = False  # whether everything that was added up is 0 or 1

    @classmethod
    def of(cls, scores: Iterable[tuple[Hashable, float]]) -> "Measure":
        """Adds up scores, each of which comes with its row and weighs one."""
        by_row: dict[Hashable, tuple[float, float]] = {}
        is_share = True
        for row, score in scores:
            total, weight = by_row.get(row, (0.0, 0))
            by_row[row] = (total + score, weight + 1)
            is_share = is_share and score in (0, 1)
        return cls(by_row, is_share)

    @property
    def weight(self) -> float:
        """How many replies or tokens were scored."""
        return sum(weight for _, weight in self.by_row.values())

    @property
    def mean(self) -> float:
        return sum(total for total, _ in self.by_row.values()) / self.weight

    def on(self, rows: Collection[Hashable]) -> "Measure":
        """Returns the measure of those of these rows that it has."""
        return Measure({row: sums for row, sums in self.by_row.items() if row in rows}, self.is_share)

    def influences(self, rows: Iterable[Hashable]) -> Array:
        """Returns how far each of these rows moves the mean. Their squares add up to the mean's variance."""
        totals, weights = np.array([self.by_row.get(row, (0, 0)) for row in rows], float).T
        return (totals - self.mean * weights) / self.weight


def estimate(measure: Measure) -> Estimate:
    """Returns a mean with Student's interval or, for a share, Wilson's."""
    mean = measure.mean
    rows = len(measure.by_row)
    variance = float(np.square(measure.influences(measure.by_row)).sum())
    if not measure.is_share:
        return _student_interval(mean, variance, rows)

    # The number of independent trials that would vary as much. With one reply in each row, it is the number of rows.
    trials = mean * (1 - mean) / variance if variance > 1e-18 else rows
    trials = min(trials, measure.weight)
    shrinkage = 1 + _Z**2 / trials
    centre = (mean + _Z**2 / (2 * trials)) / shrinkage
    margin = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2)) / shrinkage
    return Estimate(mean, max(min(centre - margin, mean), 0.0), min(max(centre + margin, mean), 1.0), rows)


def paired_difference(first: Measure, second: Measure) -> Estimate:
    """Returns the first mean less the second, for two models that were given the same rows.

    For shares the interval is Bonett and Price's, which adds a row in favour of each side. Without that, four changed
    rows that all went one way would pass for proof.
    """
    rows = list({**first.by_row, **second.by_row})
    mean = first.mean - second.mean
    variance = float(np.square(first.influences(rows) - second.influences(rows)).sum())
    if not first.is_share or not second.is_share:
        return _student_interval(mean, variance, len(rows))

    count = len(rows)
    centre = mean * count / (count + 2)
    squared_differences = count**2 * variance + count * mean**2  # summed over the rows
    margin = _Z * math.sqrt(((squared_differences + 2) / (count + 2) - centre**2) / (count + 2))
    return Estimate(mean, max(min(centre - margin, mean), -1.0), min(max(centre + margin, mean), 1.0), count)


def _student_interval(mean: float, variance: float, rows: int) -> Estimate:
    if rows < _MIN_ROWS or not math.isfinite(variance):
        return Estimate(mean, None, None, rows)
    margin = _student_quantile(rows - 1) * math.sqrt(variance * rows / (rows - 1))
    return Estimate(mean, mean - margin, mean + margin, rows)


def _student_quantile(degrees: int) -> float:
    """Returns the 97.5th percentile of Student's t, by Fisher's expansion. It is within 1% from two degrees up."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))
