"""`sweep --halve`: which runs it drops, and that those which go on end as they would have."""

from pathlib import Path

import pytest
import tiny

import sapwood

RATES = [1e-5, 1e-4, 1e-3, 1e-2, 1e30]  # within reason, the higher the better


@pytest.fixture
def grid(job):
    del job["optimizer.lr"]
    return job | {"data.eval": job["data.train"], "eval.limit": 8, "steps": 8, "lora.rank": 2}


def adapter_of(run):
    return Path(run, "adapter/adapter_model.safetensors").read_bytes()


def last_step(run):
    return tiny.metrics(run)[-1]["step"]


def test_the_worse_half_is_dropped_three_times_and_the_winner_ends_on_the_same_bits(grid, tmp_path):
    result = sapwood.sweep(grid, over={"optimizer.lr": RATES}, halve=True)
    assert [run["settings"]["optimizer.lr"] for run in result["runs"]] == [1e-2]
    dropped = [(run["settings"]["optimizer.lr"], run["step"], last_step(run["output"])) for run in result["dropped"]]
    assert dropped == [(1e-3, 4, 4), (1e-4, 2, 2), (1e-5, 1, 1), (1e30, 1, 1)]

    whole = sapwood.train(grid, {"optimizer.lr": 1e-2}, output=tmp_path / "whole")
    assert adapter_of(result["best"]) == adapter_of(whole["output"])
    assert result["runs"][0]["eval_loss"] == whole["eval_loss"]

    histories = {file: file.read_bytes() for file in Path(grid["output"]).glob("*/metrics.jsonl")}
    assert sapwood.sweep(grid, over={"optimizer.lr": RATES}, halve=True) == result
    assert {file: file.read_bytes() for file in histories} == histories


def test_a_pause_uses_up_no_patience_and_a_sweep_without_halving_finishes_what_was_dropped(grid):
    grid |= {"eval.patience": 1, "eval.every": 4, "steps": 4}
    halved = sapwood.sweep(grid, over={"optimizer.lr": [1e-30, 2e-30, 3e-30]}, halve=True)
    assert last_step(halved["best"]) == 4
    whole = sapwood.sweep(grid, over={"optimizer.lr": [1e-30, 2e-30, 3e-30]})
    assert [last_step(run["output"]) for run in whole["runs"]] == [4, 4, 4] and not whole["dropped"]


def test_a_run_that_was_already_trained_whole_is_kept(grid):
    sapwood.sweep(grid, over={"optimizer.lr": [1e-5]}, steps=2)
    result = sapwood.sweep(grid, over={"optimizer.lr": [1e-5, 1e-3, 1e-2]}, steps=2, halve=True)
    assert [run["settings"]["optimizer.lr"] for run in result["runs"]] == [1e-2, 1e-5]


def test_halving_is_refused_where_the_runs_cannot_be_compared(grid):
    with pytest.raises(sapwood.Refused, match=r"data\.eval"):
        sapwood.sweep(grid, {"data.eval": None}, over={"lora.rank": [1, 2]}, halve=True)
    assert not Path(grid["output"]).exists()
    with pytest.raises(sapwood.Refused, match="No run can be dropped"):
        sapwood.sweep(grid, over={"data.train_on": ["last", "all"]}, halve=True, steps=2)


@pytest.mark.slow
def test_the_command_halves_runs_of_several_ranks(grid):
    done = tiny.run("sweep", grid | {"parallel.devices": 2, "steps": 2}, "--halve", "--over=optimizer.lr=[1e-5,1e-2]")
    assert done.returncode == 0, done.stderr
    assert "optimizer.lr=1e-5  (dropped at step 1)" in done.stdout
