"""Schedules and stages, by arithmetic."""

import itertools

import numpy as np
import pytest

from sapwood._models.costs import Flops, LayerFlops
from sapwood._parallel.schedules import Action, in_flight_by_stage, ticks_of
from sapwood._parallel.stages import stages_of


@pytest.mark.parametrize(("ranks", "interleave"), [(1, 1), *itertools.product((2, 3, 4, 8), (1, 2, 3))])
def test_any_number_of_forests_goes_through_every_stage_in_order(ranks, interleave):
    stages = ranks * interleave
    for forests in range(1, 3 * ranks + 2):
        ticks = ticks_of(ranks, interleave, forests, True)
        when = {action: number for number, tick in enumerate(ticks) for action in tick}
        assert len(when) == sum(map(len, ticks)) == 2 * stages * forests
        assert all(len({action.stage % ranks for action in tick}) == len(tick) for tick in ticks)
        for forest in range(forests):
            path = [Action(n, forest) for n in range(stages)] + [Action(n, forest, True) for n in range(stages)][::-1]
            assert np.diff([when[action] for action in path]).min() > 0
        for rank in range(ranks):
            changes = [-1 if one.is_backward else 1 for tick in ticks for one in tick if one.stage % ranks == rank]
            assert np.cumsum(changes).max() == sum(in_flight_by_stage(rank, ranks, interleave, forests))
        if forests % ranks == 0:  # the bubble that Narayanan et al. (2021) give
            assert len(ticks) == 2 * (forests * interleave + ranks - 1)


def flops(layers, head):
    return Flops(0, 0, {}, tuple(map(LayerFlops, layers)), head)


def test_the_head_counts_in_the_balance():
    assert [len(stage.layers) for stage in stages_of(flops([1] * 30, 10), 4, 100)] == [10, 10, 10, 0]
    assert [len(stage.layers) for stage in stages_of(flops([3] * 2 + [1] * 10, 2), 3, 100)] == [2, 6, 4]


def test_no_other_cut_is_more_even():
    generator = np.random.default_rng(0)
    for _ in range(20):
        *layers, head = costs = generator.integers(1, 20, 9).tolist()
        found = [
            sum(layers[n] for n in one.layers) + head * one.is_last for one in stages_of(flops(layers, head), 3, 9)
        ]
        cuts = itertools.combinations(range(1, 9), 2)
        assert sum(np.square(found)) == min(
            sum(part.sum() ** 2 for part in np.split(np.array(costs), cut)) for cut in cuts
        )
