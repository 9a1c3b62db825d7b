"""Checkpoints: going on, going back, and refusing to."""

import fcntl
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import sapwood
from sapwood._runs import checkpoint, run
from sapwood._training.runner import LossScale
from sapwood._training.trainer import Trainer


def losses(folder):
    return {entry["step"]: entry["loss"] for entry in tiny.metrics(folder)}


def saved(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").iterdir())


def weights(folder):
    return Path(folder, "model/model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.fixture
def fail_at(monkeypatch):
    def fail_at(number, *arguments, **settings):
        take = Trainer.train_step
        with monkeypatch.context() as patch, pytest.raises(sapwood.SapwoodError, match="ZeroDivisionError"):
            patch.setattr(Trainer, "train_step", lambda self, batch: (0 / (batch.step - number), take(self, batch)))
            sapwood.train(*arguments, **settings)

    return fail_at


@pytest.fixture
def job(job):
    return job | {"steps": 8, "checkpoint.every": 2}


@pytest.mark.parametrize("more", [{}, {"lora": {"rank": 2, "dropout": 0.2}}, {"precision": "fp16"}])
def test_the_same_command_goes_on_to_the_same_bits(job, fail_at, tmp_path, more):
    job |= more | {"data.eval": 0.2, "eval.every": 2}
    sapwood.train(job, output=tmp_path / "calm")
    fail_at(6, job)
    sapwood.train(job)
    assert weights(job["output"]) == weights(tmp_path / "calm")
    assert [entry["step"] for entry in tiny.metrics(job["output"])] == list(range(1, 9))
    assert tiny.metrics(job["output"], "eval_loss") == tiny.metrics(tmp_path / "calm", "eval_loss")
    assert saved(job["output"]) == [6, 8]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes().replace(b"2", b"3", 1))]
)
def test_a_damaged_checkpoint_falls_back_and_with_none_whole_the_run_stops(job, fail_at, capsys, file, damage):
    fail_at(6, job)
    expected, folder = losses(job["output"]), Path(job["output"], "checkpoints")
    damage(folder / "step-4" / file)
    fail_at(6, job)
    assert "Going back to step-2" in capsys.readouterr().err
    assert losses(job["output"]) == expected
    damage(folder / "step-4" / file), damage(folder / "step-2" / file)
    with pytest.raises(sapwood.Refused, match="No checkpoint is whole"):
        sapwood.train(job)
    shutil.rmtree(folder)
    with pytest.raises(sapwood.Refused, match="No checkpoint is whole"):
        sapwood.train(job)
    assert losses(job["output"]) == expected


def test_opening_a_checkpoint_runs_no_code_from_it(job, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    sapwood.train(job, steps=2)
    folder = Path(job["output"], "checkpoints/step-2")
    (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    checkpoint.write_manifest(folder, {"identity": {}}, {})  # as a forger would
    with pytest.raises(sapwood.Refused, match="no place in a checkpoint"):
        sapwood.train(job)
    assert not (tmp_path / "sprung").exists()


def test_changes_are_named_and_refused_but_speed_settings_and_moves_are_not(job, fail_at, models, tmp_path):
    fail_at(6, job)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.chats(22, seed=1))
    before = snapshot(job["output"])
    for change, named in [
        ({"optimizer.lr": 0.5}, r"optimizer\.lr \(was 0\.01, is 0\.5\)"),
        ({"batch.examples": 2}, "batch.examples"),
        ({"seed": 1}, "seed"),
        ({"lora.rank": 2}, "lora.rank"),
        ({"steps": 7}, "its length"),
        ({"data.train": other}, "training data"),
        ({"data.train_on": "last"}, "training data"),
        ({"model": models("mistral")}, "base model"),
    ]:
        with pytest.raises(sapwood.Refused, match=f"(?s){named}.*To start afresh") as refusal:
            sapwood.train(job, change)
        assert ("checkpoints/step-4" in str(refusal.value)) == (named not in ("lora.rank", "base model"))
    assert snapshot(job["output"]) == before
    moved = {
        "model": shutil.copytree(job["model"], tmp_path / "m"),
        "data.train": shutil.copy(job["data.train"], other),
    }
    assert sapwood.train(job, moved, "batch.micro_tokens=30", "memory.recompute=full")["step"] == 8


def test_a_finished_run_changes_nothing_and_a_longer_one_keeps_its_warm_up(job, capsys):
    job |= {"schedule": {"name": "constant", "warmup": 0.5}}
    first, before = sapwood.train(job), snapshot(job["output"])
    assert sapwood.train(job) == first
    assert snapshot(job["output"]) == before
    assert "already finished" in capsys.readouterr().err
    sapwood.train(job, steps=40)
    assert [entry["lr"] for entry in tiny.metrics(job["output"])] == [0.0025, 0.005, 0.0075] + [0.01] * 37


def test_a_branch_from_a_milestone_follows_its_parent_until_it_skips(job, tmp_path):
    sapwood.train(job, {"checkpoint": {"every": 1, "keep": 1, "keep_every": 3}})
    assert saved(job["output"]) == [3, 6, 8]
    branch = {"resume_from": f"{job['output']}/checkpoints/step-3", "output": tmp_path / "branch"}
    sapwood.train(job, branch, "skip_steps=6-7")
    parent, found = losses(job["output"]), losses(tmp_path / "branch")
    assert found == {4: parent[4], 5: parent[5], 6: None, 7: None, 8: found[8]}
    assert found[8] != parent[8]
    exported = sapwood.export(job["output"], to=tmp_path / "three", step=3)
    sapwood.train(job, "skip_steps=4-8", output=tmp_path / "three-steps")
    assert (exported / "model.safetensors").read_bytes() == weights(tmp_path / "three-steps")
    with pytest.raises(sapwood.Refused, match="That run has step-8, step-6, step-3"):
        sapwood.export(job["output"], to=tmp_path / "five", step=5)


@pytest.mark.slow
def test_a_folder_that_is_in_use_or_isnt_a_run_is_left_alone(job):
    folder = Path(job["output"])
    folder.mkdir()
    (folder / "config.yaml").write_text("mine")
    with pytest.raises(sapwood.Refused, match="isn't a Sapwood run"):
        sapwood.train(job)
    assert [path.name for path in folder.iterdir()] == ["config.yaml"]
    (folder / "config.yaml").unlink()
    with (folder / ".lock").open("a") as lock, pytest.raises(sapwood.Refused, match="Another run is using"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        sapwood.train(job)
    assert sapwood.train(job)["step"] == 8


def test_the_lock_of_a_run_that_is_still_dying_is_waited_for(tmp_path):
    with (tmp_path / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(0.3, fcntl.flock, [lock, fcntl.LOCK_UN]).start()
        with run.Run(tmp_path).claimed(), pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_room_is_measured_while_other_ranks_and_the_mirror_remove_their_files(tmp_path, monkeypatch):
    (sending := tmp_path / "checkpoints/.mirror.partial").mkdir(parents=True)
    probes = [tmp_path / f".probe-0-{rank}.partial" for rank in (1, 2)]
    for probe in probes:
        probe.touch()
    (kept := tmp_path / "checkpoints/kept").write_bytes(bytes(1000))
    (tmp_path / "checkpoints/the-same-bytes").hardlink_to(kept)
    stat = os.stat

    def seen_and_then_removed(path, **options):
        status = stat(path, **options)
        if Path(path) in probes:
            for probe in probes:
                probe.unlink()
            sending.rmdir()
        return status

    monkeypatch.setattr(run.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 0}))
    with monkeypatch.context() as racing:
        racing.setattr(os, "stat", seen_and_then_removed)
        run.Run(tmp_path)._check_room(1000)
    assert not sending.exists()
    with pytest.raises(sapwood.Refused, match="has room for"):
        run.Run(tmp_path)._check_room(1001)


def test_too_little_room_is_found_before_the_first_step(job, monkeypatch):
    monkeypatch.setattr(run.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    with pytest.raises(sapwood.Refused, match="checkpoints and the result need"):
        sapwood.train(job)
    assert not Path(job["output"]).exists()


@pytest.fixture
def poisoned(job, tmp_path):
    """Any row with token 300 in it has no finite loss."""
    base = shutil.copytree(job["model"], tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    tensors["model.embed_tokens.weight"][300] = torch.nan
    save_file(tensors, base / "model.safetensors")

    def poisoned(*bad):
        rows = [{"input_ids": [5, 300 if line in bad else line, 7, 8]} for line in range(1, 9)]
        data = {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "shuffle": False}
        return job | {"model": str(base), "data": data, "batch.examples": 1, "lora.rank": 2}

    return poisoned


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_that_isnt_finite_is_skipped_and_its_rows_named(poisoned, tmp_path, capsys, precision):
    job = poisoned(3) | {"precision": precision}
    sapwood.train(job)
    assert "rows.jsonl, lines 3" in capsys.readouterr().err
    assert losses(job["output"])[3] is None
    sapwood.train(job, "skip_steps=3", output=tmp_path / "without")
    assert weights(job["output"]) == weights(tmp_path / "without")


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_several_in_a_row_stop_the_run_which_can_then_skip_them(poisoned, devices):
    job = poisoned(4, 5, 6)
    with pytest.raises(sapwood.SapwoodError, match="skip_steps=4-6") as failure:
        sapwood.train(job, parallel={"devices": devices})
    assert failure.value.exit_status == 1
    assert sapwood.train(job, "skip_steps=4-6")["step"] == 8


def test_an_fp16_overflow_redoes_the_step_at_a_lower_scale(job, tmp_path, monkeypatch):
    sapwood.train(job, output=tmp_path / "fp32")
    monkeypatch.setattr(LossScale.__init__, "__defaults__", (2.0**30, 0))
    sapwood.train(job, precision="fp16")
    assert losses(job["output"]) == pytest.approx(losses(tmp_path / "fp32"), rel=5e-3)
    assert (
        json.loads(Path(job["output"], "checkpoints/step-8/manifest.json").read_text())["loss_scale"]["value"] < 2**24
    )


def test_a_run_keeps_the_default_learning_rate_that_it_began_with(models, tmp_path, monkeypatch):
    tiny.write_jsonl(rows := tmp_path / "rows.jsonl", tiny.chats(8))
    settings = {"model": models("llama"), "data.train": rows, "lora.rank": 2, "schedule.name": "constant"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("sapwood._setup.run_setup.RunSetup.peak_lr", 2e-4)
        sapwood.train(settings, steps=2, output=(run := tmp_path / "run"))

    def last_lr(output, **more):
        return sapwood.train(settings, steps=4, output=output, **more)["lr"]

    assert last_lr(tmp_path / "branch", resume_from=run) == last_lr(run) == 2e-4
    assert last_lr(tmp_path / "new") == pytest.approx(0.6 / 512, rel=0.03)
    sapwood.train(settings, "optimizer.lr=2e-4", steps=2, output=tmp_path / "chosen")
    with pytest.raises(sapwood.Refused, match=r"optimizer.lr \(was 0.0002, is 0.0012"):
        last_lr(tmp_path / "chosen")


def test_a_run_kept_from_format_1_opens_and_goes_on(tmp_path, monkeypatch):
    """The folder was written by a release and must never be written again."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "kept"))
    expected = losses("undisturbed")
    assert sapwood.export("run", to="exported", format="peft").exists()
    sapwood.train("run")
    assert losses("run") == pytest.approx(expected, rel=1e-4)


def test_a_run_kept_from_the_second_release_keeps_its_files_rows_and_split(tmp_path, monkeypatch):
    """It was written by a release that read its sources otherwise, and must never be written again."""
    stored = Path(__file__).with_name("stored")
    monkeypatch.chdir(shutil.copytree(stored / "format-1-rows", tmp_path / "kept"))
    shutil.copytree(stored / "format-1/base", "base")
    result = sapwood.train("run")
    assert losses("run") == pytest.approx(losses("undisturbed"), rel=1e-4)
    expected = tiny.metrics("undisturbed", "eval_loss")[-1]["eval_loss"]
    scores = sapwood.eval("run")
    assert [result["eval_loss"], scores["loss"]] == pytest.approx([expected] * 2, rel=1e-4)
    assert scores["examples"] == 5


def test_milestones_outlast_a_resume_that_doesnt_ask_for_them(job, tmp_path):
    job |= {"checkpoint": {"every": 1, "keep": 1, "mirror": tmp_path / "mirror"}}
    sapwood.train(job, "checkpoint.keep_every=3")
    for steps in 10, 13:
        sapwood.train(job, steps=steps)
        assert saved(job["output"]) == saved(tmp_path / "mirror") == [3, 6, steps]


def test_a_passing_read_error_costs_no_checkpoint(job, monkeypatch):
    sapwood.train(job)
    checksum = checkpoint.checksum

    def fails_once(file):
        monkeypatch.setattr(checkpoint, "checksum", checksum)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(checkpoint, "checksum", fails_once)
    before = snapshot(job["output"])
    with pytest.raises(sapwood.SapwoodError, match=r"Input/output error\. Nothing was changed"):
        sapwood.train(job, steps=9)
    assert snapshot(job["output"]) == before
    assert sapwood.train(job, steps=9)["step"] == 9
