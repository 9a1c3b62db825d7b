"""A CPU writes a large state from where it lies, with no copy."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path

import pytest
import torch

import sapwood
from sapwood._planner import memory
from sapwood._runs import checkpointer
from sapwood._runs.checkpoint import Checkpoint


class LateFuture(Future):
    """Does its work only once it is waited for, as the slowest disk would."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def result(self, timeout=None):
        if not self.done():
            self.set_result(self.work())
        return super().result(timeout)


class LateExecutor:
    def __init__(self, _):
        pass

    def submit(self, function, *arguments):
        return LateFuture(partial(function, *arguments))

    def shutdown(self, wait):
        pass


def differing_tensors(first_run, second_run):
    """Returns the names of the tensors that differ between two runs' first checkpoints."""
    first, second = (Checkpoint(min(Path(run, "checkpoints").iterdir())) for run in (first_run, second_run))
    assert first.manifest["step"] == 1 and first.shapes == second.shapes
    return [name for name in first.shapes if not torch.equal(first.read(name), second.read(name))]


def test_a_slow_save_without_a_copy_holds_its_own_steps_state(job, tmp_path, monkeypatch):
    job |= {"steps": 2, "checkpoint.every": 1}
    sapwood.train(job, output=tmp_path / "copied")

    monkeypatch.setattr(checkpointer, "MAX_COPY_TO_SAVE_ON_A_CPU", 0)
    monkeypatch.setattr(checkpointer, "ThreadPoolExecutor", LateExecutor)
    sapwood.train(job, output=tmp_path / "in-place")
    assert not differing_tensors(tmp_path / "copied", tmp_path / "in-place")

    monkeypatch.setattr(checkpointer.Checkpointer, "wait_before_update", lambda _: None)
    sapwood.train(job, output=tmp_path / "overwritten")
    assert differing_tensors(tmp_path / "copied", tmp_path / "overwritten")


def test_the_plan_counts_the_copy_only_where_one_is_made(job, monkeypatch):
    plan = sapwood.plan(job)
    assert plan["host_memory_bytes"] == pytest.approx(3 * 4 * plan["parameters"])  # the weights and Adam's two moments
    monkeypatch.setattr(memory, "MAX_COPY_TO_SAVE_ON_A_CPU", 0)
    assert sapwood.plan(job)["host_memory_bytes"] == 0
    assert sapwood.plan(job, "device=auto", gpu="H100")["host_memory_bytes"] >= plan["host_memory_bytes"]
