"""A score is of whole replies, by the model that was asked for."""

import json
from pathlib import Path

import pytest
import tiny

import sapwood
from sapwood._training.trainer import Trainer

WORKING = "the old oak grows near the tall pine, the elm near the yew, and the fir near the birch: 7"


def lines(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.fixture(scope="module")
def wordy(model, tmp_path_factory):
    """A run that shows its working, and then answers 7."""
    rows = [{"prompt": "oak", "response": WORKING}] * 2
    settings = {"batch.examples": 2, "optimizer.lr": 2e-2, "steps": 80, "precision": "fp32"}
    return sapwood.train(settings, model=model, data={"train": rows}, output=tmp_path_factory.mktemp("wordy"))["output"]


def test_a_reply_that_is_longer_than_the_expected_one_is_scored_whole(wordy, tmp_path, capsys):
    settings = {"data.eval": [{"prompt": "oak", "response": "7"}], "eval.metrics": "final_number"}
    scores = sapwood.eval(wordy, settings, predictions=tmp_path / "whole.jsonl")
    assert (scores["final_number"], scores["cut_replies"]) == (1, 0)
    assert [(row["prediction"], row["finish_reason"]) for row in lines(tmp_path / "whole.jsonl")] == [(WORKING, "stop")]
    during = sapwood.train(wordy, settings, "optimizer.lr=0", model=wordy, steps=1, output=tmp_path / "run")
    assert during["eval_final_number"] == 1

    capsys.readouterr()
    scores = sapwood.eval(wordy, settings, "eval.max_new_tokens=3", predictions=tmp_path / "cut.jsonl")
    assert scores["cut_replies"] == 1 and "1 of the replies were cut" in capsys.readouterr().err
    assert lines(tmp_path / "cut.jsonl")[0]["finish_reason"] == "length"


def test_predict_leaves_room_for_the_replies_that_were_trained_and_marks_the_cut_ones(job, models, tmp_path):
    rows = [{"prompt": "oak", "response": "~" * 600}]  # a token each, so the model learns never to stop
    model = models("llama", max_position_embeddings=2048)
    run = sapwood.train(job, {"data.train": rows, "batch.examples": 1}, model=model, steps=25)["output"]
    for source in run, sapwood.export(run, to=tmp_path / "exported"):
        (row,) = sapwood.load(source).predict(["oak"])
        assert len(row["reply"]) > 600 and row["finish_reason"] == "length"


def test_a_run_with_its_base_as_the_model_scores_the_base_on_the_runs_rows(job):
    result = sapwood.train(job, {"data.eval": 0.3, "lora.rank": 2})
    before = sapwood.eval(result["output"], model=job["model"])
    assert before["loss"] == pytest.approx(result["history"][0]["eval_loss"], rel=1e-5)
    assert before["loss"] != pytest.approx(result["eval_loss"], rel=1e-3)
    assert not Path(result["output"], "evaluations.jsonl").exists()
    short = "sampling.max_new_tokens=8"
    assert sapwood.chat(result["output"], short, model=job["model"], prompt="oak") == sapwood.chat(
        job["model"], short, prompt="oak"
    )


def test_the_result_of_a_run_that_was_extended_and_killed_is_not_taken_in_silence(job, tmp_path, monkeypatch):
    run = sapwood.train(job, "checkpoint.every=1", "sampling.max_new_tokens=2")["output"]
    take = Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(sapwood.SapwoodError):
        patch.setattr(Trainer, "train_step", lambda self, batch: (0 / (batch.step - 6), take(self, batch)))
        sapwood.train(run, steps=9)
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "oak"}])
    with pytest.raises(sapwood.Refused, match="has gone on since its result was written"):
        sapwood.predict(run, input=source, to=tmp_path / "out.csv")
    with pytest.raises(sapwood.Refused, match="has gone on since its result was written"):
        sapwood.train(job, model=run, output=tmp_path / "child")
    assert sapwood.predict(run, input=source, to=tmp_path / "out.csv", step=5)["rows"] == 1


def test_the_scores_outlast_a_disk_that_is_too_full_for_the_predictions(job, tmp_path, monkeypatch):
    result = sapwood.train(job, {"data.eval": 0.3, "eval.max_new_tokens": 2})

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(sapwood.SapwoodError, match=f"(?s)No space left.*loss {result['eval_loss']:.3f}"[:-1]):
        sapwood.eval(result["output"], predictions=tmp_path / "replies.jsonl")
    assert lines(Path(result["output"], "evaluations.jsonl"))[0]["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)
    assert not list(tmp_path.glob("*replies*"))
