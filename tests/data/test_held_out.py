"""A row's own content decides which side of `data.eval=0.25` it is on, and `eval` says when it scores trained rows."""

import json
import re
from pathlib import Path

import pytest
import tiny

import sapwood
from sapwood._checkpoint.run import Run
from sapwood._commands import train
from sapwood._commands.job import Job
from sapwood._config.load import load

ROWS = [{"id": n, "prompt": f"oak {n}", "response": "ash " * (1 + n)} for n in range(24)]


@pytest.fixture
def job(job, tmp_path):
    return job | {
        "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS),
        "data.eval": 0.25,
        "eval.max_new_tokens": 1,
    }


def held_lines(*settings):
    return {example.line for example in next(Job(load(settings)).data.evals["eval"].in_order(99))}


def scored_lines(run, file, *more):
    found = sapwood.eval(run, *more, predictions=file)
    return {json.loads(line)["line"] for line in file.read_text().splitlines()}, found["trained_examples"]


def test_no_setting_and_no_file_format_moves_a_row(job, tmp_path):
    held = held_lines(job)
    assert len(held) == 6
    assert (
        held_lines(job, "data.system=Be brief.")
        == held_lines(job, "data.prompt=Q: {prompt}", "data.response=id")
        == held
    )
    assert set() < held_lines(job, "data.max_length=30", "data.bad_rows=skip") < held
    (table := tmp_path / "rows.csv").write_text(
        "\n".join(["Response,Prompt", *(f"{row['response']},{row['prompt']}" for row in ROWS)])
    )
    assert {line - 1 for line in held_lines(job, {"data.train": table})} == held


@pytest.mark.parametrize("split", ["rows", "stored tokens"])
def test_a_stored_run_keeps_its_rows_whatever_is_overridden(job, tmp_path, monkeypatch, capsys, split):
    with monkeypatch.context() as patch:
        patch.setattr(train.Job, "of_run", lambda config, _, **__: Job(config, split=split))
        run = sapwood.train(job)["output"]
    assert ("split" in Run(Path(run)).record()) == (split == "rows")
    held, trained = scored_lines(run, tmp_path / "a.jsonl")
    assert (len(held), trained) == (6, 0) and scored_lines(run, tmp_path / "b.jsonl", "data.system=Hi.") == (held, 0)
    assert "Warning" not in capsys.readouterr().err
    assert sapwood.eval(run, {"data.eval": job["data.train"]}, "data.system=Hi.")["trained_examples"] == 18
    assert "trained on 18 of these 24 examples" in capsys.readouterr().err


def test_an_old_run_whose_tokens_have_been_corrected_evaluates_exports_and_says_how_to_branch(job, tmp_path):
    run = Path(sapwood.train(job)["output"])
    record = {key: value for key, value in Run(run).record().items() if key != "split"}
    (run / "run.json").write_text(json.dumps(record | {"identity": record["identity"] | {"data": "as it was then"}}))
    with pytest.raises(sapwood.Refused, match=r"(?s)an earlier release.*resume_from=") as refusal:
        sapwood.train(run, steps=5)
    assert sapwood.eval(run)["examples"] == 6
    assert (sapwood.export(run, to=tmp_path / "exported") / "model.safetensors").exists()
    assert (
        sapwood.train(run, re.findall(r"resume_from=\S+", str(refusal.value))[0], steps=5, output=tmp_path / "branch")[
            "step"
        ]
        == 5
    )
