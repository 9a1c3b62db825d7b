"""A layout's communicators: which there are, that all are warm before training, and how a plan counts them."""

from collections import Counter
from types import SimpleNamespace

import collectives_seen
import pytest

from sapwood._config.load import load
from sapwood._errors import Refused
from sapwood._plan.communicators import communicators_of
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import GIB, described
from sapwood._setup import warm_start
from sapwood._setup.planning import layout_for
from sapwood._setup.run_setup import set_up_run


@pytest.mark.slow
def test_no_collective_of_training_is_the_first_of_its_kind_on_its_group(job, models, tmp_path):
    job |= {"steps": 1, "log.quiet": True, "init": "random"}  # which writes no general chats
    generates = {"data.eval": 0.1, "eval.metrics": "exact_match", "sampling.max_new_tokens": 2}
    tied = {"tie_word_embeddings": True}
    cases = [
        job | generates | {"model": str(models("mixtral", **tied)), "parallel": {"pipeline": 2, "expert": 2}},
        job | {"model": str(models("qwen3.5")), "parallel": {"replicas": 2, "tensor": 2}},
        job
        | {"model": str(models("llama", num_hidden_layers=8, **tied)), "parallel": {"pipeline": 4, "interleave": 2}},
        job | {"parallel": {"context": 2}},
    ]
    for rank, results in enumerate(collectives_seen.on_ranks(4, cases, tmp_path)):
        for case, result in zip(cases, results, strict=True):
            warm, later = (
                {tuple(entry) for entry in result[when] if entry[0] not in result["on_the_host"]}
                for when in ("warm", "later")
            )
            where = f"rank {rank} with {case['parallel']}"
            assert later and later <= warm, where

            has_messages = {group for group, kind, _ in warm if kind == "send"}
            groups = {group for group, _, _ in warm} - has_messages
            assert max(Counter(tuple(result["ranks"][group]) for group in groups).values()) == 1, where
            assert groups <= {group for group, _, _ in later}, where


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        (ParallelDims(), []),
        (ParallelDims(shards=8), [8]),
        (ParallelDims(replicas=8), [8]),
        (ParallelDims(shards=8, expert=8), [8]),
        (ParallelDims(context=4, tensor=2), [8, 4, 2]),  # the context's ranks are those that shard the weights
        (ParallelDims(replicas=2, shards=8, expert=8), [16, 8, 2]),
        (ParallelDims(shards=2, tensor=8, pipeline=4), [64, 2, 8, 4, 4]),
    ],
)
def test_dimensions_that_group_the_same_ranks_share_a_communicator(layout, sizes):
    assert [grouping.size for grouping, _ in communicators_of(layout, False, False, False, True)] == sizes


@pytest.fixture
def plan_for(job):
    def plan(gpus, **parallel):
        config = load([job | {"device": "auto", "parallel": parallel}])
        return set_up_run(config, described(gpus), layout_for(config, described(gpus)))

    return plan


def reserve(setup):
    """In GiB, without the CUDA context. A tiny model's fragmentation is next to nothing."""
    return setup.planner.estimate.memory.reserve / GIB - 0.8


def test_a_plan_for_other_hardware_counts_each_communicator(plan_for, job, models):
    assert reserve(plan_for("8xH100")) == pytest.approx(1, abs=0.02)
    assert reserve(plan_for("8xH100", tensor=2)) == pytest.approx(3, abs=0.02)
    assert reserve(plan_for("8xH100", tensor=2, pipeline=2)) == pytest.approx(5.3, abs=0.02)
    job["init"] = "random"  # nothing is generated, so no stage broadcasts its weights
    assert reserve(plan_for("8xH100", tensor=2, pipeline=2)) == pytest.approx(4.3, abs=0.02)
    job["model"] = str(models("mixtral"))
    assert reserve(plan_for("4xH100", expert=4)) == pytest.approx(1.9, abs=0.02)


def test_a_warm_run_plans_for_the_fullest_rank_and_resumes_with_the_same_figures(plan_for, monkeypatch):
    setup = plan_for("4xH100", layout="auto")
    monkeypatch.setattr(warm_start, "Mesh", lambda *_: None)
    monkeypatch.setattr(warm_start, "warm_up", lambda *_: None)

    def warmed_up(least_free_gib, earlier=None):
        """This rank's communicators take 5 GiB and leave 73. Another program is on a second rank's device."""
        readings = [78 * GIB, 73 * GIB]
        monkeypatch.setattr(warm_start, "free_memory", lambda _: readings.pop(0))
        other_rank = (int(least_free_gib * GIB), 4 * GIB)
        world = SimpleNamespace(
            device=None, run_on_rank0=lambda work: work(), all_gather_object=lambda value: [value, other_rank]
        )
        return warm_start.warmed_up(setup, world, earlier and earlier.planner.summary())[0]

    def room_for_tensors(setup):
        estimate = setup.planner.estimate
        return (estimate.limit - estimate.memory.reserve) / GIB

    first = warmed_up(40)
    assert first.plan.layout == setup.plan.layout
    assert reserve(first) == pytest.approx(5, abs=0.02)
    assert room_for_tensors(first) == pytest.approx(40 - 0.3, abs=0.02)  # libraries' kernels have yet to load
    assert room_for_tensors(warmed_up(40.1, first)) == room_for_tensors(first)
    assert room_for_tensors(warmed_up(39, first)) == room_for_tensors(first) - 1
    with pytest.raises(Refused, match=r"has 102 MiB free now, after NCCL has taken 5\.0 GiB"):
        warmed_up(0.1).planner.refuse_unless_it_fits()
