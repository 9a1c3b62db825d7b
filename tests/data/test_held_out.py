"""A row's own content decides which side of `data.eval=0.25` it is on, and `eval` says when it scores trained rows."""

import json
import re
import shutil
from itertools import chain
from pathlib import Path

import prepared
import pytest
import tiny

import sapwood
from sapwood._runs.record import RunRules
from sapwood._runs.run import Run

ROWS = [{"id": n, "prompt": f"oak {n}", "response": "ash " * (1 + n)} for n in range(24)]


@pytest.fixture
def job(job, tmp_path):
    return job | {
        "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS),
        "data.eval": 0.25,
        "eval.max_new_tokens": 1,
    }


def sides(*settings):
    """The examples that are trained on, and those that are held out."""
    data = prepared.data(*settings)
    return [list(chain(*dataset.in_order(9999))) for dataset in (data.whole[0], data.evals["eval"])]


def held_lines(*settings):
    return {example.line for example in sides(*settings)[1]}


def scored_lines(run, file, *more):
    found = sapwood.eval(run, *more, predictions=file)
    return {json.loads(line)["line"] for line in file.read_text().splitlines()}, found["trained_examples"]


def test_no_setting_and_no_file_format_moves_a_row(job, tmp_path):
    held = held_lines(job)
    assert 2 <= len(held) <= 12
    for settings in (
        ["data.system=Be brief."],
        ["data.prompt=Q: {prompt}", "data.response=response"],
        ["head=classify", "data.prompt=prompt", "data.response=response"],
        ["grpo.rewards=exact_match"],
    ):
        assert held_lines(job, *settings) == held
    assert set() < held_lines(job, "data.max_length=30", "data.bad_rows=skip") < held
    (table := tmp_path / "rows.csv").write_text(
        "\n".join(["Response,Prompt", *(f"{row['response']},{row['prompt']}" for row in ROWS)])
    )
    assert {line - 1 for line in held_lines(job, {"data.train": table})} == held


@pytest.mark.parametrize("form", ["columns", "pattern", "messages"])
def test_what_isnt_trained_on_doesnt_part_duplicates(job, form):
    def row(number):
        prompt, response = f"oak {number % 30}", "ash"
        if form != "messages":
            return {"ticket": f"T-{number}", "prompt": prompt, "response": response}
        turns = ("user", prompt), ("assistant", response)
        return {"messages": [{"role": role, "content": text, "sent": number} for role, text in turns]}

    named = {"data.prompt": "Q: {prompt}", "data.response": "response"} if form == "pattern" else {}
    trained, held = sides(job, named, {"data.train": list(map(row, range(300)))})
    assert not {example.content for example in trained} & {example.content for example in held}


def test_the_share_is_met_and_no_other_row_or_source_moves_a_row(job, tmp_path):
    def file(name, numbers):
        return tiny.write_jsonl(tmp_path / name, [{"text": f"oak {number}"} for number in numbers])

    def held_texts(*files):
        return {example.content for example in sides(job, {"data.train": list(files)})[1]}

    first, second = file("a.jsonl", range(1000)), file("b.jsonl", range(1000, 1100))
    assert len(held_texts(first)) == pytest.approx(250, abs=4 * (1000 * 0.25 * 0.75) ** 0.5)
    together = held_texts(first) | held_texts(second)
    assert held_texts(first, second) == held_texts(file("c.jsonl", reversed(range(1100)))) == together


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_few_rows_leave_neither_side_empty(job, share):
    assert sorted(map(len, sides(job, {"data.eval": share}))) == [1, 23]


@pytest.mark.parametrize("source", ["rows", "rows/*.jsonl"])
def test_a_file_that_is_evaluated_isnt_trained_on_for_lying_among_the_others(job, tmp_path, source):
    (tmp_path / "rows").mkdir()
    tiny.write_jsonl(tmp_path / "rows/march.jsonl", ROWS[:20])
    april = tiny.write_jsonl(tmp_path / "rows/april.jsonl", ROWS[20:])
    counts = sapwood.data(job, {"data.train": str(tmp_path / source), "data.eval": april})
    assert (counts["examples"], counts["eval_examples"], counts["eval_overlap"]) == (20, {"eval": 4}, 0)


def test_a_hub_data_set_is_evaluated_on_its_test_split(job, tmp_path, monkeypatch):
    import datasets

    (hub := tmp_path / "hub").mkdir()
    tiny.write_jsonl(hub / "train.jsonl", ROWS[:20])
    tiny.write_jsonl(hub / "test.jsonl", ROWS[20:])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    real = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *a, **k: real(str(hub), *a, cache_dir=tmp_path / "c", **k))
    for limit in None, 10:
        source = {"path": "some/trees", "limit": limit}
        counts = sapwood.data(job, {"data.train": source, "data.eval": source})
        assert (counts["examples"], counts["eval_examples"]) == (limit or 20, {"eval": 4})


@pytest.mark.parametrize("how", ["model", "resume_from"])
def test_the_rows_of_the_runs_before_count_even_once_they_are_gone(job, tmp_path, capsys, how):
    first = sapwood.train(job, {"data.train": ROWS[:10], "data.eval": None})["output"]
    second = {"data.train": ROWS[10:15], "data.eval": ROWS[5:20], "output": tmp_path / "second", "steps": 4}
    sapwood.train(job, second, {how: first})
    assert "an earlier run trained this model on 5 evaluation examples" in capsys.readouterr().err
    shutil.rmtree(first)
    assert sapwood.eval(second["output"])["trained_examples"] == 10


@pytest.mark.parametrize("split", ["content", "row", "tokens"])
def test_a_stored_run_keeps_its_rows_whatever_is_overridden(job, tmp_path, monkeypatch, capsys, split):
    rules = RunRules(held_out_by=split, is_literal=split != "content")
    with monkeypatch.context() as patch:
        patch.setattr("sapwood._commands.train.rules_of_run", lambda *_: rules)
        run = sapwood.train(job)["output"]
    assert Run(Path(run)).record().rules == rules
    if split != "content":
        Path(run, "trained-rows.bin").unlink()
    held, trained = scored_lines(run, tmp_path / "a.jsonl")
    assert len(held) == (len(held_lines(job)) if split == "content" else 6)
    assert trained == 0 and scored_lines(run, tmp_path / "b.jsonl", "data.system=Hi.") == (held, 0)
    assert "trained on" not in capsys.readouterr().err
    everything = sapwood.eval(run, {"data.eval": job["data.train"]}, "data.system=Hi.")
    assert everything["trained_examples"] == 24 - len(held)
    assert f"trained on {24 - len(held)} of these 24 examples" in capsys.readouterr().err


def test_an_old_run_whose_tokens_have_been_corrected_evaluates_exports_and_says_how_to_branch(job, tmp_path):
    run = Path(sapwood.train(job)["output"])
    tiny.as_format_1(run, identity=Run(run).record().identity | {"data": "as it was then"})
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
