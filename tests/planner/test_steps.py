"""Memory is planned for the forests that a run's steps really have."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

from sapwood._config.load import load
from sapwood._data.batching.packer import ForestPacker
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import described
from sapwood._setup import step_sizes
from sapwood._setup.run_setup import set_up_run

ONE_DEVICE = ParallelDims()


def random_rows(lengths, prefix=0):
    """Returns rows of token ids that have these lengths, and of which the first `prefix` are the same in all."""
    generator = np.random.default_rng(0)
    return [{"input_ids": [7] * prefix + generator.integers(10, 200, length - prefix).tolist()} for length in lengths]


@pytest.fixture
def set_up(models, tmp_path):
    model = models("llama", max_position_embeddings=2048)

    def set_up(rows, *settings, held_out=None):
        data = {"train": str(tiny.write_jsonl(tmp_path / "train.jsonl", rows))}
        if held_out:
            data["eval"] = str(tiny.write_jsonl(tmp_path / "eval.jsonl", held_out))
        return set_up_run(load([{"model": str(model), "data": data}, *settings]), described("H100"), ONE_DEVICE)

    return set_up


def packed(setup, budget, ranks):
    """Returns the nodes in each step's largest forest and its forests on a rank, from the packer that a run uses."""
    splits = []
    for batch in setup.batches():
        by_rank = [ForestPacker(budget, True, rank, ranks).forests(batch.examples) for rank in range(ranks)]
        splits.append((max(len(forest) for forests in by_rank for forest in forests), len(by_rank[0])))
    return splits


def planned(setup, budget, ranks):
    plan = replace(setup.plan, micro_tokens=budget, layout=ParallelDims(shards=ranks))
    return setup.planner.work.forest_loads(plan)


@pytest.mark.parametrize("prefix", [0, 30])
def test_the_planned_forests_hold_every_step_and_less_than_an_example_more(set_up, prefix):
    lengths = np.random.default_rng(1).lognormal(4.5, 0.3, 160).astype(int) + prefix
    setup = set_up(random_rows(lengths, prefix))
    for budget, ranks in [(4096, 1), (1550, 1), (1300, 1), (500, 1), (4096, 2), (600, 2)]:
        splits = packed(setup, budget, ranks)
        loads = planned(setup, budget, ranks)
        for nodes, forests in splits:
            assert any(nodes <= load.nodes and min(forests, 2) <= load.forests for load in loads), (
                budget,
                nodes,
                loads,
            )
        assert loads[0].nodes < max(nodes for nodes, _ in splits) + lengths.max()
        assert loads[-1].forests <= max(forests for _, forests in splits) + 1


def test_a_step_of_one_forest_is_planned_to_the_node(set_up):
    setup = set_up(random_rows(range(50, 98), prefix=20))
    (forest_load,) = planned(setup, 4096, 1)
    assert (forest_load.nodes, forest_load.forests) == max(packed(setup, 4096, 1))


def test_a_long_row_counts_only_if_the_run_may_reach_it(set_up, tmp_path, monkeypatch):
    rows = random_rows([10] * 63 + [2000])

    def nodes(*settings):
        setup = set_up(rows, "data.shuffle=false", *settings)
        return setup.planner.work.largest_forests(setup.plan).nodes

    assert nodes("steps=3") <= 160
    assert nodes("steps=4") >= 2000
    assert nodes("steps=3", f"resume_from={tmp_path}") >= 2000  # a branch starts somewhere else in the data
    monkeypatch.setattr(step_sizes, "_MAX_EXAMPLES_SCANNED", 20)
    assert nodes("steps=4") >= 2000


def test_an_evaluations_forests_count_when_they_need_more_than_a_steps(set_up):
    rows = random_rows([10] * 8)
    alone = set_up(rows, "batch.examples=1").planner.estimate
    evaluated = set_up(rows, "batch.examples=1", held_out=random_rows([2000] * 8)).planner.estimate
    trained = set_up(random_rows([2000] * 8), "batch.examples=3").planner.estimate
    assert alone.peak < evaluated.peak < trained.peak


def test_a_usual_step_computes_a_shared_prefix_again_in_each_forest(set_up):
    setup = set_up(random_rows([300] * 32, prefix=200))
    for budget, ranks in [(4096, 1), (650, 1), (650, 2), (300, 1)]:
        plan = replace(setup.plan, micro_tokens=budget, layout=ParallelDims(shards=ranks))
        forests = ForestPacker(budget, True, 0, ranks).forests(next(iter(setup.batches())).examples)
        expected = (len(forests), np.mean(list(map(len, forests))))
        assert setup.planner.work.usual_forests(plan) == pytest.approx(expected, rel=0.04)
