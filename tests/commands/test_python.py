"""From Python: rows in memory, a model that stays loaded, callbacks, transforms, sweeps and the notebook."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import datasets
import huggingface_hub.utils
import pandas
import pyarrow
import pytest
import tiny
import transformers

import sapwood

ROWS = [{"question": f"{a} {b}", "answer": a} for a in tiny.WORDS[:6] for b in "xyz"]
KINDS = {
    "list": list,
    "generator": lambda rows: (row for row in rows),
    "frame": pandas.DataFrame,
    "arrow": pyarrow.Table.from_pylist,
    "dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
}


def losses(result):
    return [entry["loss"] for entry in result["history"] if "loss" in entry]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_in_memory_train_as_a_file_does_and_resume(job, tmp_path, kind):
    job |= {"schedule": {"name": "constant", "warmup": 0}, "data.cache": tmp_path / "cache"}
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    expected = sapwood.train(job, {"data.train": file, "steps": 4, "output": tmp_path / "file"})
    assert expected["history"] == tiny.metrics(tmp_path / "file", "step")
    sapwood.train(job, {"data.train": KINDS[kind](ROWS), "data.eval": KINDS[kind](ROWS[:4]), "steps": 2})
    sapwood.train(job, {"data.train": {"path": KINDS[kind](ROWS)}, "steps": 3})
    shutil.rmtree(tmp_path / "cache")
    assert losses(sapwood.train(job["output"], steps=4)) == losses(expected)


def test_missing_cells_and_what_isnt_a_row_are_named(job):
    frame = pandas.DataFrame({"question": ["oak", "ash"], "answer": ["elm", float("nan")]})
    for rows, words in (
        (frame, r"response is empty\s+line 2"),
        (iter([3]), "Row 1 is of type int"),
        (iter([]), "No rows"),
    ):
        with pytest.raises(sapwood.Refused, match=words):
            sapwood.data(job, {"data.train": rows})


@pytest.mark.slow
def test_rows_in_memory_and_callbacks_on_two_ranks(job, tmp_path):
    (tmp_path / "mine.py").write_text("def stop(event, step):\n    return event == 'step' and step == 2\n")
    job |= {"data.train": pandas.DataFrame(ROWS), "callbacks": f"{tmp_path}/mine.py:stop"}
    alone, two = sapwood.train(job, output=tmp_path / "alone"), sapwood.train(job, "parallel.devices=2")
    assert two["step"] == 2 and losses(two) == pytest.approx(losses(alone), rel=1e-5)


def test_a_loaded_model_gives_the_commands_replies_and_loads_once(job, tmp_path, monkeypatch):
    data = {"train": ROWS, "prompt": "old {question}", "response": "answer", "system": "tall"}
    run = sapwood.train(job, {"data": data, "sampling.max_new_tokens": 5})["output"]
    sapwood.predict(run, input=(file := tiny.write_jsonl(tmp_path / "in.jsonl", ROWS)), to=tmp_path / "out.jsonl")
    expected, reply = list(map(json.loads, (tmp_path / "out.jsonl").open())), sapwood.chat(run, prompt="oak x")
    model = sapwood.load(run)
    monkeypatch.delattr("sapwood._setup.inference.InferenceSetup.load")
    for rows in file, *(kind(ROWS) for kind in KINDS.values()):
        assert model.predict(rows) == expected
    assert model.predict(["oak x"]) == [{"question": "oak x", "reply": expected[0]["reply"], "finish_reason": "stop"}]
    assert model.chat("oak x") == model.chat([{"role": "user", "content": "old oak x"}]) == reply
    assert "error" in model.predict([{"other": 1}])[0] and model.predict([]) == []


def test_a_quiet_run_prints_only_warnings(job, capfd):
    sapwood.train(job, "log.quiet=true", "epochs=2")
    assert [line[:15] for line in "".join(capfd.readouterr()).splitlines()] == ["Warning: epochs"]
    sapwood.train(job["output"])
    assert "already finished" in capfd.readouterr().err


def test_callbacks_hear_of_everything_and_one_may_end_the_run(job):
    heard = []

    def listen(event, step, metrics):
        heard.append((event, step))
        assert Path(metrics["checkpoint"]).exists() if event == "save" else {"loss", "eval_loss"} & metrics.keys()

    job |= {"steps": 9, "log.every": 5, "checkpoint": {"every": 2, "keep": 1}, "data.eval": 0.3}
    result = sapwood.train(job, callbacks=[listen, lambda step, **_: step == 3])
    by_event = {kind: [step for event, step in heard if event == kind] for kind in ("step", "evaluation", "save")}
    assert by_event == {"step": [1, 2, 3], "evaluation": [0, 3], "save": [2, 3]}
    assert result["step"] == 3 and Path(result["model"]).exists()
    assert sapwood.train(job)["step"] == 9


def test_a_callback_that_fails_loses_nothing(job):
    with pytest.raises(
        sapwood.SapwoodError, match=r"(?s)after step 2: ZeroDivisionError.*test_python.py.*Step 2 is saved"
    ):
        sapwood.train(job, callbacks=lambda step: 1 / (step - 2))
    assert [entry["step"] for entry in sapwood.train(job)["history"]] == [1, 2, 3]


def test_a_transform_maps_and_drops_rows_and_is_never_stale(job, tmp_path, capsys):
    file = tiny.write_jsonl(tmp_path / "odd.jsonl", [{"pair": f"{word}|elm"} for word in tiny.WORDS])
    dropped = {"oak"}

    def split(row):
        question, answer = row["pair"].split("|")
        return None if question in dropped else {"prompt": question, "completion": answer}

    job |= {"data.train": file, "data.transform": split}
    found = sapwood.data(job, show=1)
    assert (found["examples"], found["shown"][0]["line"]) == (13, 2) and "dropped 1 row" in capsys.readouterr().err
    dropped.add("ash")
    assert sapwood.data(job)["examples"] == 12
    with pytest.raises(sapwood.Refused, match=r"transform raised KeyError\s+line 1 \(KeyError: 'other'"):
        sapwood.data(job, {"data.transform": lambda row: row["other"]})
    run = sapwood.train(job)["output"]
    replies = sapwood.load(run, {"data.transform": split, "sampling.max_new_tokens": 2}).predict(file)
    assert ["error" in row for row in replies[:3]] == [True, True, False]


def test_a_runs_own_code_runs_only_when_it_is_allowed(job, tmp_path):
    (code := tmp_path / "mine.py").write_text("def same(row):\n    return row\ndef hear():\n    pass\n")
    job |= {"data.transform": f"{code}:same", "callbacks": f"{code}:hear", "data.eval": 0.3, "eval.max_new_tokens": 2}
    run = sapwood.train(job)["output"]
    assert sapwood.eval(run, trust_code=True)["trained_examples"] == 0
    code.write_text("raise SystemExit('it ran')")
    for command in sapwood.train, sapwood.data, sapwood.plan, sapwood.verify, sapwood.eval, sapwood.load:
        with pytest.raises(sapwood.Refused, match="would run code"):
            command(run)
    assert "runs no code" in sapwood.report(run).read_text()
    assert sapwood.eval(run, "data.transform=null")["trained_examples"] == 0
    assert sapwood.export(run, to=tmp_path / "out", step=3).exists()


def test_a_sweep_ranks_its_runs_shares_their_tokens_and_goes_on(job, tmp_path, capsys):
    job |= {"data.train": iter(ROWS), "data.eval": 0.3, "data.cache": tmp_path / "cache"}
    found = sapwood.sweep(job, over={"optimizer.lr": [1e-5, 1e-2], "lora.rank": [1, 2]})
    figures = [run["eval_loss"] for run in found["runs"]]
    assert (
        figures
        == sorted(figures)
        == [tiny.metrics(run["output"], "eval_loss")[-1]["eval_loss"] for run in found["runs"]]
    )
    assert found["runs"][0]["settings"]["optimizer.lr"] == 1e-2 and found["best"] == found["runs"][0]["output"]
    assert len(list(tmp_path.glob("cache/tokens-*/*/store.json"))) == 1
    page = Path(found["report"]).read_text()
    assert page.index(f"best is <b>{Path(found['best']).name}") < page.index("Settings that differ")
    assert "different rows" not in page + capsys.readouterr().err
    for runs in [job["output"]], Path(job["output"]).iterdir():
        again = sapwood.report(*runs, to=tmp_path / "again.html", answers=0).read_text()
        assert all(Path(run["output"]).name in again for run in found["runs"])

    wider = sapwood.sweep(job, {"data.train": ROWS}, over={"lora.rank": [1, 2], "optimizer.lr": [1e-5, 1e-2, 1e30]})
    assert wider["runs"] == found["runs"] and len(wider["failed"]) == 2
    assert capsys.readouterr().err.count("already finished") == 4


def test_the_sweep_command_warns_of_runs_that_were_scored_on_different_rows(job):
    done = tiny.run("sweep", job, "--over", "data.eval=[0.2,0.5]", "data.train.limit=[20]")
    assert done.returncode == 0 and "scored on different rows" in done.stderr, done.stderr
    assert (
        "data.eval=0.5 data.train.limit=20" in done.stdout
        and "different rows" in Path(job["output"], "report.html").read_text()
    )


def test_each_run_in_a_process_has_its_own_memory_peak(job, tmp_path):
    held = []
    first = sapwood.train(job, callbacks=lambda: held.append(b"x" * 2**27))
    held.clear()
    assert sapwood.train(job, output=tmp_path / "second")["peak_memory_bytes"] < first["peak_memory_bytes"] - 2**27


@pytest.mark.slow
def test_the_notebook_runs(model, tmp_path):
    import nbclient
    import nbformat

    shutil.copytree(model, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # which then stands in for the hub's
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/sweep.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(bool(line.strip()) for cell in cells for line in cell.source.splitlines()) < 20
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}).get("text/html", "") for cell in cells for output in cell.outputs]
    assert any("<progress" in one for one in shown) and "<th>reply</th>" in shown[-1]


def test_a_call_leaves_the_programs_environment_and_logging_as_they_were(job, monkeypatch, request):
    def settings():
        hub_bars = huggingface_hub.utils.are_progress_bars_disabled()
        return (
            dict(os.environ),
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            hub_bars,
        )

    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    request.addfinalizer(partial(transformers.logging.set_verbosity, transformers.logging.get_verbosity()))
    transformers.logging.set_verbosity_info()
    transformers.logging.enable_progress_bar()
    before = settings()
    run = sapwood.train(job, "log.quiet=true")["output"]
    sapwood.load(run, "sampling.max_new_tokens=2").chat("oak")
    with pytest.raises(sapwood.Refused):
        sapwood.eval(run)
    assert settings() == before
