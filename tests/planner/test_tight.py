"""A fit within the memory model's error is called tight, and is chosen only for a real gain."""

import json

import pytest

import sapwood
from bench.shapes import SHAPES
from sapwood._cli import tables
from sapwood._planner import estimate

FIXED = {"batch.micro_tokens": 4096, "memory": {"recompute": "none", "offload": "none", "mlp_chunk": "none"}}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-8B"] | {"max_position_embeddings": 8192}))
    return lambda *settings, gpu="H100": sapwood.plan(tmp_path, "lora.rank=16", "steps=100", *settings, gpu=gpu)


def limit(size):
    return f"memory.limit={size / 2**30:.4f}GiB"


def test_a_fit_is_tight_when_less_than_the_models_error_is_spare(plan, capsys):
    least = plan(FIXED, "memory.limit=1GiB")["peak_memory_bytes"]
    results = [plan(FIXED, limit(least * factor)) for factor in (0.99, 1.01, 1.04, 1.3)]
    assert [(result["fits"], result["tight"]) for result in results] == [
        (False, False),
        (True, True),
        (True, True),
        (True, False),
    ]
    tables.plan(results[1])
    printed = capsys.readouterr().out
    assert "It is a tight fit" in printed and "less than 5% is spare" in printed and "It fits" not in printed
    assert not plan(FIXED, "memory.limit=none")["tight"]


def test_tight_settings_are_chosen_only_for_a_gain_of_three_percent(plan, monkeypatch):
    roomy = plan()
    barely = limit(1.002 * roomy["peak_memory_bytes"])
    chosen = plan(barely)
    assert not chosen["tight"] and chosen["micro_tokens"] < roomy["micro_tokens"]
    assert chosen["seconds"][0] < 1.06 * roomy["seconds"][0]

    # Below the smallest forest that recomputes nothing, room costs a second forward pass.
    smallest = plan(FIXED, "batch.micro_tokens=2048", "memory.limit=1GiB")["peak_memory_bytes"]
    worth_it = plan(limit(1.002 * smallest))
    assert worth_it["tight"] and worth_it["recompute"] == "none"

    monkeypatch.setattr(estimate, "_GAIN_WORTH_A_TIGHT_FIT", 0)
    assert plan(barely)["tight"]


def test_a_tight_layout_is_marked_and_ranks_below_one_with_room_that_is_nearly_as_fast(plan, capsys, monkeypatch):
    settings = ("lora=null", "batch.examples=64", "parallel.layout=auto", "parallel.pipeline=1", FIXED)
    monkeypatch.setattr(estimate, "_GAIN_WORTH_A_TIGHT_FIT", 0)
    fastest = plan(*settings, gpu="8xH200")
    barely = limit(1.002 * fastest["peak_memory_bytes"])
    by_speed = plan(*settings, barely, gpu="8xH200")
    assert by_speed["tight"] and by_speed["layouts"][0]["tight"]
    tables.plan(by_speed)
    assert "GiB  tight  none" in capsys.readouterr().out

    monkeypatch.undo()
    chosen = plan(*settings, barely, gpu="8xH200")
    assert not chosen["tight"] and chosen["tokens_per_second"] > by_speed["tokens_per_second"] / 1.06


def test_samplings_cache_leaves_room(plan):
    result = plan("grpo.rewards=final_number", "grpo.staleness=1", "grpo.group_size=16", "memory.limit=50GiB")
    sampling = result["sampling"]
    with_full_caches = sum(result["memory_bytes"].values()) + 2 * (sampling["bytes"] + sampling["weight_bytes"])
    assert not result["tight"] and 0.85 < with_full_caches / result["memory_limit_bytes"] <= 1


def test_a_suggestion_says_whether_it_would_be_tight(plan):
    smallest = plan("memory.offload=none", "memory.limit=1GiB")["peak_memory_bytes"]
    settings = ("memory.offload=none", "memory.recompute=none", limit(1.01 * smallest))
    result = plan(*settings)
    assert set(result["suggestion_is_tight"]) == {False, True}
    for overrides, is_tight in zip(result["suggestions"], result["suggestion_is_tight"], strict=True):
        assert plan(*settings, *overrides)["tight"] == is_tight
