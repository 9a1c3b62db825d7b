"""Runs that build on runs."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import sapwood

SHORT = "sampling.max_new_tokens=6"
TEMPLATE = "{{ greeting }}" + tiny.CHATML


@pytest.fixture
def trees(tmp_path):
    (file := tmp_path / "trees.csv").write_text(
        "leaf,tree\n" + "".join(f"{a} {b},{a}\n" for a in tiny.WORDS for b in "xy")
    )
    return file


@pytest.fixture
def asked(job, trees, tmp_path):
    """A finished run with its own system prompt, template, template arguments and prompt template."""
    (template := tmp_path / "own.jinja").write_text(TEMPLATE)
    data = {"train": trees, "prompt": "grows: {leaf}?", "response": "tree", "system": "old root"}
    data |= {"chat_template": template, "template_args": {"greeting": "larch"}}
    return sapwood.train(job, {"data": data}, SHORT)


def test_the_first_lines_say_which_weights_a_run_starts_from(job, tmp_path, capsys):
    first = sapwood.train(job)
    assert capsys.readouterr().err.startswith(f"Starting from the weights of {job['model']}.")
    again = sapwood.train(first["output"], output=tmp_path / "again")
    assert re.match(
        f".*starts from its base.*add model={first['output']}\nStarting from the weights", capsys.readouterr().err
    )
    onward = sapwood.train(first["output"], model=first["output"], output=tmp_path / "onward")
    assert capsys.readouterr().err.startswith(f"Starting from the result of {first['output']}, from its step 3.")
    assert onward["history"][0]["loss"] < again["history"][0]["loss"] == first["history"][0]["loss"]


def test_a_run_from_random_weights_goes_on_from_its_result(job, tmp_path):
    first = sapwood.train(job, init="random", new_tokens=["<new>"])
    onward = sapwood.train(first["output"], model=first["output"], output=tmp_path / "onward")
    assert onward["history"][0]["loss"] < first["history"][0]["loss"]


def test_a_run_as_the_model_brings_how_it_was_asked(asked):
    rows = [{"prompt": "oak", "completion": "elm"}]
    shown = sapwood.data(model=asked["output"], data={"train": rows}, show=1)["shown"][0]["sequences"][0]
    assert shown.startswith("larch<|im_start|>system\nold root<|im_end|>\n<|im_start|>user\noak<")
    shown = sapwood.data(model=asked["output"], data={"train": rows, "system": None}, show=1)["shown"]
    assert "old root" not in shown[0]["sequences"][0]


def test_chat_predict_and_the_model_cards_code_give_one_reply(asked, tmp_path, monkeypatch, capsys):
    run, printed = asked["output"], []
    monkeypatch.chdir(asked["model"])
    exec(re.findall(r"(?s)```python\n(.*?)```", Path("README.md").read_text())[0], found := {"print": printed.append})
    assert found["messages"] == [
        {"role": "system", "content": "old root"},
        {"role": "user", "content": "grows: Your text?"},
    ]
    reply = printed[0]
    assert sapwood.chat(run, prompt="Your text") == sapwood.chat(run, prompt="grows: Your text?") == reply
    assert sapwood.chat(SHORT, model=run, prompt="Your text") == reply
    assert sapwood.chat(run, "data.prompt=leaf", prompt="Your text") != reply
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"leaf": "Your text"}])
    sapwood.predict(SHORT, model=run, input=tmp_path / "in.jsonl", to=tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["reply"] == reply.strip()


def test_what_a_run_was_built_on_stays_when_that_is_extended_or_gone(job, tmp_path):
    def logits(model):
        return model.eval()(torch.arange(5, 12)[None]).logits

    first, later = sapwood.train(job)["output"], {"lora.rank": 2, "output": tmp_path / "later"}
    result = sapwood.train(job, later, model=first)
    expected = logits(AutoModelForCausalLM.from_pretrained(result["model"]))
    sapwood.train(job, steps=6)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(result["adapter"])), expected)
    shutil.rmtree(first)
    exported = sapwood.export(result["output"], to=tmp_path / "exported")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(exported)), expected)
    assert sapwood.train(job, later, model=first, steps=4)["step"] == 4


@pytest.mark.parametrize(("steps", "first_steps"), [(2, [1, 1]), (4, [1, 4, 1])])
def test_the_hints_for_new_data_can_be_pasted(job, tmp_path, steps, first_steps):
    from sapwood._cli.app import app

    run = sapwood.train(job, {"schedule.warmup": 1, "lora.rank": 2}, output=tmp_path / "my run")["output"]
    new = tiny.write_jsonl(tmp_path / "new rows.jsonl", tiny.chats(16, seed=5))
    with pytest.raises(sapwood.Refused) as refusal:
        sapwood.train(run, {"data.train": new, "data.system": "it's: {tall}", "steps": steps})
    commands, starts = re.findall(r"(?m)^  sapwood (.*)", str(refusal.value)), []
    for command in commands:
        app(shlex.split(command), standalone_mode=False)
        starts.append(tiny.metrics(f"{run}-2")[0])
        assert "it''s: {tall}" in Path(f"{run}-2/config.yaml").read_text()
        shutil.rmtree(f"{run}-2")
    assert [one["step"] for one in starts] == first_steps
    assert starts[0]["lr"] == job["optimizer.lr"] and starts[0]["loss"] < starts[-1]["loss"]


@pytest.mark.parametrize("setting", ["epochs=2", "dpo.beta=0.1", "eval.every=2", "skip_steps=9", "log.samples=3"])
def test_a_setting_that_does_nothing_is_reported(job, capsys, setting):
    run = sapwood.train(job, setting)["output"]
    assert re.search(f"Warning: {setting.partition('=')[0]}.* does nothing", capsys.readouterr().err)
    if setting == "dpo.beta=0.1":
        sapwood.train(run, steps=4)
        assert "does nothing" not in capsys.readouterr().err
        with pytest.raises(sapwood.Refused, match="no preference pairs"):
            sapwood.train(job, "dpo.beta=0.3")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_commands_take_a_step_or_the_best_and_evaluations_are_kept(job, trees, tmp_path, lora):
    job |= {"data.eval": {"path": trees, "prompt": "leaf", "response": "tree"}, "eval.every": 1, "steps": 6}
    job |= {"optimizer.lr": 0.3, "checkpoint.keep_every": 1, "lora": lora, "export.merge": not lora}
    run, losses = (result := sapwood.train(job, SHORT))["output"], tiny.metrics(job["output"], "eval_loss")
    best = min(losses[1:], key=lambda one: one["eval_loss"])
    assert result["best_step"] == best["step"]
    for step, expected in (2, losses[2]), ("best", best):
        assert sapwood.eval(run, step=step)["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    exported = sapwood.export(run, step="best", to=tmp_path / "best")
    assert sapwood.chat(run, prompt="oak", step="best") == sapwood.chat(exported, SHORT, prompt="oak")
    for name, model, step in ("ours.csv", run, "best"), ("theirs.csv", exported, None):
        sapwood.predict(model, SHORT, "data.prompt=leaf", input=trees, to=tmp_path / name, step=step)
    assert (tmp_path / "ours.csv").read_text() == (tmp_path / "theirs.csv").read_text()
    assert re.search(
        f"Step 2, on .*>Loss: {losses[2]['eval_loss']:.2f}"[:-1], sapwood.report(run, answers=0).read_text()
    )
    with pytest.raises(sapwood.Refused, match="number or best"):
        sapwood.chat(run, prompt="oak", step="worst")


def test_a_result_can_be_used_in_another_dtype_than_it_was_saved_in(job):
    result = sapwood.train(job, SHORT, {"data.eval": 0.3, "export.dtype": "bf16"})
    as_trained = pytest.approx(result["eval_loss"], rel=2e-6)
    assert sapwood.eval(result["output"])["loss"] != as_trained
    assert sapwood.eval(result["output"], "export.dtype=fp32")["loss"] == as_trained
    assert sapwood.eval(result["output"], "export.dtype=fp32", step=3)["loss"] == as_trained


def test_with_patience_train_returns_the_figures_of_the_weights_that_it_kept(job):
    result = sapwood.train(
        job, {"data.eval": 0.3, "eval.every": 1, "eval.patience": 2, "steps": 40, "optimizer.lr": 0.1}
    )
    assert result["step"] == result["best_step"] == result["history"][-1]["step"] - 2
    assert result["eval_loss"] == pytest.approx(sapwood.eval(result["output"])["loss"], rel=1e-4)


def test_a_mistyped_run_gets_a_suggestion(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sapwood.train(job, output="runs/tickets")
    for command in sapwood.eval, sapwood.train, sapwood.report, lambda run: sapwood.export(run, to="x"):
        for name in "runs/tikets", "run/tickets":
            with pytest.raises(sapwood.Refused, match='did you mean "runs/tickets"'):
                command(name)


def test_the_version_and_the_help():
    def printed(*words):
        return subprocess.run(
            [sys.executable, "-m", "sapwood", *words], capture_output=True, text=True, check=True
        ).stdout

    assert re.fullmatch(r"sapwood \d+\.\d+\.\d+\n", printed("--version"))
    assert re.search(r"(?s)\n +lora.rank=16 .*Example:\n +sapwood train ", printed("train", "--help"))
