"""Memory runs out on one of several real ranks, and they start again with smaller microbatches."""

import json
import os
import re
import subprocess
from pathlib import Path

import faults
import pytest
import tiny
import torch
from safetensors.torch import load_file

import sapwood
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.examples import Example
from sapwood._errors import SapwoodError
from sapwood._runtime import failures, out_of_memory
from sapwood._runtime.out_of_memory import MemoryHistory, RankOutOfMemory
from sapwood._runtime.world import World


@pytest.fixture
def job(job, tmp_path):
    """Eight unrelated rows of 20 tokens a step. Two ranks have 80 tokens each, and seven eighths of that is 70."""
    rows = [{"input_ids": [number + 3] * 10 + [5] * 10} for number in range(32)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    return job | {"data.train": str(data), "batch.examples": 8, "steps": 4, "checkpoint.every": 1}


def assert_ends_as_if_undisturbed(job, tmp_path):
    sapwood.train(job, output=tmp_path / "calm")
    actual, expected = (load_file(Path(run, "model/model.safetensors")) for run in (job["output"], tmp_path / "calm"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)  # a step moves a weight by 1e-2
    assert [entry["step"] for entry in tiny.metrics(job["output"])] == [1, 2, 3, 4]


@pytest.mark.slow
def test_our_launchers_ranks_go_on_with_a_smaller_microbatch_and_need_no_restart(job, tmp_path):
    fault = faults.environment("exhaust_memory_above", rank=1, step=3, tokens=75, within="backward")
    done = tiny.run("train", job | {"parallel.devices": 2, "batch.micro_tokens": 100}, env=os.environ | fault)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"ran out on rank 1 in step 3.*micro_tokens=(\d+)", done.stderr) == ["70"]
    assert "Resuming from" in done.stderr and "Traceback" not in done.stderr
    assert_ends_as_if_undisturbed(job, tmp_path)


@pytest.mark.slow
def test_ranks_that_srun_starts_go_on_too(job, tmp_path, port):
    environment = os.environ | faults.environment("exhaust_memory_above", rank=0, step=3, tokens=75, within="update")
    environment |= {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = []
    for rank in "01":
        task = environment | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        ranks.append(subprocess.Popen(tiny.command("train", job), env=task, stderr=subprocess.PIPE, text=True))
    said = "".join(rank.communicate(timeout=600)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], said
    assert re.findall(r"ran out on rank 0 in step 3.*micro_tokens=(\d+)", said) == ["70"]
    assert_ends_as_if_undisturbed(job, tmp_path)


@pytest.mark.slow
def test_ranks_with_nothing_smaller_end_in_one_report_however_many_restarts_are_left(job):
    fault = faults.environment("exhaust_memory_above", rank=1, step=1, tokens=0, within="backward")
    job |= {"parallel.devices": 2, "parallel.restarts": 5, "batch.examples": 2}
    done = tiny.run("train", job, env=os.environ | fault)
    assert done.returncode == 1
    assert done.stderr.count("Rank 1 failed first") == done.stderr.count("none can be smaller") == 1, done.stderr
    assert len(list(Path(job["output"], "failures").iterdir())) == 1


def run_out(run, settings, divisible_tokens):
    """Leaves the note that a rank would, and returns its folder."""
    folder = run / "failures" / f"{len(list(run.glob('failures/*'))):02}"
    history = MemoryHistory(run, settings, World("cpu"))
    with pytest.raises(failures.WithFacts) as raised, history.adding_to_the_note():
        try:
            torch.empty(2**50)
        except RuntimeError as error:
            raise RankOutOfMemory("step 7", divisible_tokens) from error
    folder.mkdir(parents=True)
    failures.leave_note(folder, 0, raised.value)
    return folder


def test_each_start_takes_less_until_the_settings_change(tmp_path):
    tokens = 8000
    for expected in 7000, 5250, 2625, 1312:
        folder = run_out(tmp_path, "settings", tokens)
        tokens = MemoryHistory(tmp_path, "settings", World("cpu")).micro_tokens(8192)
        assert tokens == expected
        assert f"the next start takes batch.micro_tokens={expected}" in failures.report(folder, 1)
    assert MemoryHistory(tmp_path, "settings", World("cpu")).micro_tokens(1000) == 1000
    assert MemoryHistory(tmp_path, "other settings", World("cpu")).micro_tokens(8192) == 8192


def test_the_user_may_try_again_where_a_launcher_may_not(tmp_path, monkeypatch):
    run_out(tmp_path, "settings", 80)
    run_out(tmp_path, "settings", 0)
    assert MemoryHistory(tmp_path, "settings", World("cpu")).micro_tokens(100) == 70
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(SapwoodError, match="none can be smaller"):
        MemoryHistory(tmp_path, "settings", World("cpu"))


@pytest.mark.parametrize(("is_the_command", "restarts"), [(False, 0), (True, 24)])
def test_neither_a_users_program_nor_a_rank_that_loops_is_started_again(
    tmp_path, monkeypatch, is_the_command, restarts
):
    monkeypatch.setattr(out_of_memory, "is_sapwoods_own", lambda: is_the_command)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("It was started again."))
    monkeypatch.setenv("SAPWOOD_MEMORY_RESTARTS", str(restarts))
    folder = run_out(tmp_path, "settings", 80)
    assert json.loads((folder / "rank-0.json").read_text())["micro_tokens"] == 70
    out_of_memory.start_again_if_noted(folder)


@pytest.mark.parametrize(("budget", "expected"), [(1000, 100), (65, 40), (39, 0)])
def test_any_rank_knows_the_largest_forest_that_could_be_split(budget, expected):
    """Of two ranks, one has the example of 120 tokens to itself."""
    lengths = [120, 20, 20, 20, 20, 20]
    examples = [Example.of_turn([token], [token] * (length - 1)) for token, length in enumerate(lengths)]
    for rank in range(2):
        assert ForestPacker(budget, rank=rank, ranks=2).largest_divisible(examples) == expected
