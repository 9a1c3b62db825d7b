"""Faults brought about in real processes: the exit status, the message, and that the run then goes on."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import faults
import psutil
import pytest
import tiny

import sapwood
from sapwood._runtime import launch

pytestmark = pytest.mark.slow
TWO = {"parallel.devices": 2}
STAGES = {"parallel.devices": 3, "parallel.pipeline": 3}


@pytest.fixture
def job(job):
    return job | {"steps": 8, "checkpoint.every": 2}


def start(job, fault=None, **details):
    environment = os.environ | (faults.environment(fault, **details) if fault else {})
    return subprocess.Popen(tiny.command("train", job), stderr=subprocess.PIPE, text=True, env=environment)


def wait_for(process, words):
    assert any(words in line for line in process.stderr), f"it never said {words!r}"
    return psutil.Process(process.pid).children(recursive=True)


def ending(process):
    """The exit status, and what was said after the last step."""
    lines = process.communicate(timeout=300)[1].splitlines()
    last = max((index for index, line in enumerate(lines) if line.startswith("step ")), default=-1)
    return process.returncode, "\n".join(lines[last + 1 :])


def assert_goes_on(job, tmp_path):
    alone = {key: value for key, value in job.items() if not key.startswith("parallel")}
    sapwood.train(alone)
    sapwood.train(alone, output=tmp_path / "calm")
    found, expected = ([entry["loss"] for entry in tiny.metrics(run)] for run in (job["output"], tmp_path / "calm"))
    assert found == pytest.approx(expected, rel=1e-5)


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("more", [{}, {"lora": {"rank": 2, "dropout": 0.2}}], ids=["all", "lora-dropout"])
def test_a_run_killed_at_random_moments_ends_on_the_same_bits(job, tmp_path, more):
    """SAPWOOD_KILLS sets how often. With a save after every step, many kills land inside one."""
    kills, generator = int(os.environ.get("SAPWOOD_KILLS", 3)), random.Random(0)
    job |= more | {"steps": 20 * kills, "checkpoint.every": 1}
    for _ in range(kills):
        wait_for(process := start(job), "tokens/s")
        time.sleep(generator.uniform(0, 0.25))
        process.kill()
        assert ending(process)[0] == -signal.SIGKILL
    assert ending(start(job))[0] == ending(start(job | {"output": str(tmp_path / "calm")}))[0] == 0
    assert [entry["step"] for entry in tiny.metrics(job["output"])] == list(range(1, job["steps"] + 1))
    assert len({Path(run, "model/model.safetensors").read_bytes() for run in (job["output"], tmp_path / "calm")}) == 1


def test_a_run_moves_between_layouts_on_signals_to_any_rank(job, models, tmp_path):
    job |= {"steps": 10, "checkpoint.every": "1h", "model": str(models("qwen3"))}
    stages = [({}, 0, "SIGINT"), (TWO, 1, "SIGUSR1"), ({"parallel.devices": 4}, 3, "SIGTERM")]
    stages.append(({"parallel.devices": 4, "parallel.tensor": 2}, 0, "SIGINT"))
    for number, (layout, rank, name) in enumerate(stages, 1):
        status, said = ending(start(job | layout, "send", rank=rank, step=2 * number, signal=name))
        assert status == 128 + getattr(signal, name), said
        assert f"step-{2 * number}. Run the same command" in said
    assert_goes_on(job, tmp_path)


def test_a_run_moves_between_one_process_and_a_pipeline_of_divided_experts(job, models, tmp_path):
    job |= {"checkpoint.every": "1h", "model": str(models("mixtral", tie_word_embeddings=True)), "load_balance": 0.1}
    divided = {"parallel.devices": 4, "parallel.pipeline": 2, "parallel.expert": 2}
    for step, layout in (2, {}), (5, divided):
        status, said = ending(start(job | layout, "send", rank=0, step=step, signal="SIGINT"))
        assert status == 130, said
    assert_goes_on(job, tmp_path)
    ours, alone = (tiny.metrics(run, "expert_load") for run in (job["output"], tmp_path / "calm"))
    assert [entry["expert_load"] for entry in ours] == [entry["expert_load"] for entry in alone] != []
    assert "Tokens for each expert" in sapwood.report(job["output"]).read_text()


def test_a_save_far_slower_than_the_timeout_doesnt_stop_the_run(job):
    """A torchtitan run died at its first checkpoint this way."""
    job |= TWO | {"parallel.timeout": "1s", "steps": 3}
    status, said = ending(start(job, "slow_save", rank=1, seconds=4))
    assert status == 0, said
    assert not Path(job["output"], "failures").exists()


def test_the_launcher_waits_for_a_save_past_the_elastic_launchers_grace(job):
    job |= TWO | {"steps": 10**5, "checkpoint.every": "1h"}
    ranks = wait_for(process := start(job, "slow_save", seconds=4, grace=1), "tokens/s")
    for one in (process, *ranks):  # as Slurm does
        one.send_signal(signal.SIGINT)
    assert ending(process)[0] == 130
    assert Path(job["output"], f"checkpoints/step-{tiny.metrics(job['output'])[-1]['step']}").exists()
    assert_gone(ranks)


@pytest.mark.parametrize(("layout", "second"), [({}, signal.SIGINT), (TWO, signal.SIGINT), (TWO, signal.SIGKILL)])
def test_a_second_interrupt_or_a_kill_leaves_no_process(job, tmp_path, layout, second):
    ranks = wait_for(process := start(job | layout, "hang", rank=0, step=4, aloud=True), "Hanging.")
    process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    process.send_signal(second)
    assert ending(process)[0] == (130 if second == signal.SIGINT else -second)
    assert_gone(ranks)
    assert_goes_on(job, tmp_path)


@pytest.mark.parametrize(
    ("layout", "fault", "details", "words"),
    [
        ({}, "exhaust_memory", {}, ["ran out of memory", "batch.micro_tokens"]),
        (TWO, "crash", {"rank": 1}, ["Rank 1 failed first", "ZeroDivisionError"]),
        (TWO, "send", {"rank": 0, "signal": "SIGKILL"}, ["Rank 0 failed first", "SIGKILL", "batch.micro_tokens"]),
        (TWO, "abort_as_rocm_does", {"rank": 1}, ["Rank 1 failed first", "HSA_STATUS", "batch.micro_tokens"]),
        (TWO, "hang", {"rank": 1}, ["Rank 1 didn't arrive", "stuck_reading_a_file", "parallel.timeout"]),
        (TWO, "send", {"rank": 1, "signal": "SIGSTOP"}, ["Rank 1 didn't arrive", "frozen"]),
        (TWO, "stuck_gpu", {"rank": 1}, ["Rank 1 has a stuck GPU", "parallel.timeout"]),
        (TWO, "stuck_collective", {}, ["A collective hasn't finished", "Waiting: ranks 0-1"]),
        (STAGES, "send", {"rank": 1, "signal": "SIGKILL"}, ["Rank 1 (pipeline stage 1) failed first", "SIGKILL"]),
        (STAGES, "hang", {"rank": 2}, ["Rank 2 (pipeline stage 2) didn't arrive", "stuck_reading_a_file"]),
    ],
    ids=["memory", "crash", "killed", "rocm", "hang", "frozen", "gpu", "collective", "stage-killed", "stage-hangs"],
)
def test_a_failure_ends_in_one_short_report(job, tmp_path, layout, fault, details, words):
    patience = {"parallel.timeout": "8s"} if "didn't arrive" in words[0] or fault.startswith("stuck") else {}
    status, said = ending(start(job | layout | patience, fault, step=6, **details))
    assert status == 1
    assert [word for word in (*words, "The last checkpoint is", "same command") if word not in said] == [], said
    assert len(said.splitlines()) <= 15 and "Traceback" not in said
    assert any(log.stat().st_size for log in Path(job["output"]).glob("failures/*/rank-*.log"))
    assert_goes_on(job, tmp_path)


def test_a_crash_before_training_is_reported_once_and_isnt_taken_for_a_stop(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    status, said = ending(start(job | TWO, "crash_before_training", rank=1))
    assert status == 1 and "Traceback" not in said, said
    assert "Rank 1 failed first" in said and "ZeroDivisionError" in said
    assert "prove_saving" in Path(said.rpartition("Full traces: ")[2], "rank-1.log").read_text()


def test_failed_ranks_can_be_restarted(job, tmp_path, cold):
    status, said = ending(start(job | TWO | {"parallel.restarts": 1}, "crash", rank=1, step=6))
    assert status == 0, said
    assert_goes_on(job, tmp_path)


@pytest.mark.parametrize("layout", [{}, TWO])
def test_a_save_that_fails_keeps_the_last_good_checkpoint(job, tmp_path, layout):
    good = f"{job['output']}/checkpoints/step-2"
    process = start(job | layout, "refuse_large_files", rank=len(layout), step=3, after=good)
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 1
    assert "step 4 couldn't be saved" in said and "still" in said and "step 8/8" in said and "Traceback" not in said
    assert [path.name for path in Path(job["output"], "checkpoints").iterdir()] == ["step-2"]
    assert_goes_on(job, tmp_path)


def test_a_rank_that_aborts_is_named_though_the_launcher_has_ended_the_others(tmp_path):
    (notes := tmp_path / "run/failures/0").mkdir(parents=True)
    (tmp_path / "rank-0.json").write_text(json.dumps({"notes": str(notes)}))
    error = launch._explain(tmp_path, 2, {0: -signal.SIGTERM, 1: -signal.SIGABRT})
    assert error.exit_status == 1 and str(error).startswith("Rank 1 failed first: it was ended by SIGABRT")
    assert launch._explain(tmp_path, 2, {0: -signal.SIGTERM, 1: -signal.SIGTERM}).exit_status == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("exits", "is_asked_to_stop", "status", "words"),
    [
        ({0: -signal.SIGTERM, 1: 1}, False, 1, "NCCL error"),
        ({0: -signal.SIGKILL, 1: 1}, False, 1, "Rank 0 ended with SIGKILL"),
        ({0: -signal.SIGTERM, 1: 1}, True, 128 + signal.SIGTERM, "Stopped"),
    ],
)
def test_a_lost_connection_before_training_is_the_cause_only_if_nothing_else_is(
    tmp_path, monkeypatch, exits, is_asked_to_stop, status, words
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(SystemExit), launch.reporting_crashes(tmp_path, 1):
        raise RuntimeError("NCCL error: unhandled system error")
    if is_asked_to_stop:
        (tmp_path / launch.STOP_FILE).touch()
    error = launch._explain(tmp_path, 2, exits)
    assert error.exit_status == status and words in str(error)
