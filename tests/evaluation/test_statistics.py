"""The intervals are the textbook ones, and cover the truth as often as they claim."""

import numpy as np
import pytest
from scipy import stats

from sapwood._evaluation.statistics import Measure, estimate, paired_difference


def measure(scores):
    return Measure.of(enumerate(scores))


@pytest.mark.parametrize(("right", "rows"), [(0, 10), (7, 17), (1, 1), (250, 256), (40, 40)])
def test_a_share_has_wilsons_interval(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert estimate(measure([1] * right + [0] * (rows - right))) == pytest.approx((right / rows, *expected, rows))


@pytest.mark.parametrize("rows", [3, 5, 30, 400])
def test_other_scores_have_students_interval(rows):
    first, second = np.random.default_rng(rows).normal(size=(2, rows))
    alone = stats.ttest_1samp(first, 0).confidence_interval()
    paired = stats.ttest_rel(first, second).confidence_interval()
    for ours, theirs in (estimate(measure(first)), alone), (paired_difference(measure(first), measure(second)), paired):
        assert ours.mean == pytest.approx((theirs.low + theirs.high) / 2)
        assert ours.high - ours.low == pytest.approx(theirs.high - theirs.low, rel=0.01 if rows == 3 else 5e-4)


def test_two_rows_have_no_interval():
    assert estimate(measure([0.2, 0.5]))[1:3] == (None, None)


def test_a_difference_of_shares_is_bonett_and_prices():
    first = measure([1] * 9 + [0] * 2 + [1] * 39)
    second = measure([0] * 9 + [1] * 2 + [1] * 39)
    gained, lost = 10 / 52, 3 / 52
    margin = stats.norm.ppf(0.975) * ((gained + lost - (gained - lost) ** 2) / 52) ** 0.5
    assert paired_difference(first, second) == pytest.approx((0.14, gained - lost - margin, gained - lost + margin, 50))


@pytest.mark.parametrize("changed", [0, 1, 4, 5, 8, 20])
def test_a_few_changed_rows_are_more_than_noise_only_where_the_sign_test_agrees(changed):
    difference = paired_difference(measure([1] * 100), measure([0] * changed + [1] * (100 - changed)))
    assert (difference.low > 0) == (changed > 0 and stats.binomtest(changed, changed).pvalue < 0.05)


def test_turns_that_go_together_are_not_taken_for_independent_ones():
    generator = np.random.default_rng(0)
    covered = covered_as_independent = 0
    for _ in range(400):
        chances = generator.beta(0.3, 0.3, 60)  # a conversation's own, with a mean of a half
        turns = [(row, generator.random() < chance) for row, chance in enumerate(chances) for _ in range(1 + row % 8)]
        _, low, high, _ = estimate(Measure.of(turns))
        covered += low <= 0.5 <= high
        _, low, high, _ = estimate(measure([score for _, score in turns]))
        covered_as_independent += low <= 0.5 <= high
    assert covered >= 0.92 * 400 > 0.8 * 400 > covered_as_independent
