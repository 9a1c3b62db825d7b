"""The product on one device, used as people use it."""

import json
import math
import shutil
from pathlib import Path

import prepared
import pytest
import tiny
import torch
from peft import PeftModel
from reference import their_gradient, theirs
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, get_scheduler

import sapwood
from sapwood._config.schema import Schedule
from sapwood._export import huggingface
from sapwood._planner.hardware import known_gpu
from sapwood._training.schedule import LRSchedule


def test_a_run_follows_a_plain_adamw_loop(job):
    job |= {"optimizer.weight_decay": 0.1, "optimizer.clip": 0.5, "batch.micro_tokens": 64, "optimizer.eps": 1e-5}
    sapwood.train(job)
    model = theirs(job["model"])
    groups = [{"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, eps=1e-5)
    for step, logged in zip(prepared.batches(job), tiny.metrics(job["output"]), strict=True):
        loss, _ = their_gradient(model, step.examples)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss, norm.item()), rel=1e-5)
        assert logged["computed_tokens"] <= logged["tokens"] == step.tokens
        assert logged["tokens_per_second_per_device"] == pytest.approx(step.tokens / logged["seconds"])
        assert logged["mfu"] is None
        for group in optimizer.param_groups:
            group["lr"] = logged["lr"]
        optimizer.step()
    torch.testing.assert_close(theirs(Path(job["output"], "model")).state_dict(), model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["cosine", "linear"])
def test_rates_after_the_warm_up_are_transformers(name):
    schedule = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=1), 4, 20).lr_lambdas[0]
    rates = LRSchedule(Schedule(name=name), 1, 20, 4)
    assert list(map(rates.lr, range(1, 21))) == pytest.approx([0.25, 0.5, 0.75, 1, *map(schedule, range(4, 20))])


def test_wsd_holds_the_peak_and_then_falls_towards_the_floor():
    rates = LRSchedule(Schedule(name="wsd", decay=4, floor=0.2), 1, 8, 2)
    assert [rates.lr(step) for step in range(1, 9)] == pytest.approx([0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_epochs_end_on_a_short_step_and_evaluation_brackets_the_run(job):
    sapwood.train(job, {"steps": None, "data.eval": job["data.train"], "eval.every": 4})
    assert [entry["examples"] for entry in tiny.metrics(job["output"])] == [4, 4, 4, 4, 4, 2]
    evaluations = tiny.metrics(job["output"], "eval_loss")
    assert [entry["step"] for entry in evaluations] == [0, 4, 6]
    examples = next(prepared.data(job).train[0][1].in_order(99))
    assert evaluations[0]["eval_loss"] == pytest.approx(their_gradient(theirs(job["model"]), examples)[0], rel=1e-5)
    assert sapwood.eval(job["output"])["loss"] == pytest.approx(evaluations[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_a_csv_becomes_a_model_that_answers_and_stops_everywhere(job, models, tmp_path, family):
    answers = {"oak": "tall old", "elm root": "near", "the pine grows": "fir yew ash"}
    table = tmp_path / "rows.csv"
    table.write_text("Ask,Say\n" + "".join(f"{ask},{say}\n" for ask, say in answers.items()))
    base, run = models(family), Path(job["output"])
    data = {"train": table, "eval": table, "prompt": "ask", "response": "say", "system": "the old oak"}
    sapwood.train(job, model=base, data=data, lora={"rank": 16}, steps=120)
    assert sapwood.eval(run)["exact_match"] == 1
    assert sapwood.chat(run, prompt="oak") == "tall old"
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    for model in theirs(run / "model"), PeftModel.from_pretrained(theirs(base), run / "adapter"):
        for ask, say in answers.items():
            messages = [{"role": "system", "content": "the old oak"}, {"role": "user", "content": ask}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
            reply = model.generate(input_ids=ids, max_new_tokens=30)[0, ids.shape[1] :]
            assert tokenizer.decode(reply) == f"{say}<|im_end|>"


def test_the_bases_files_are_copied_and_not_saved_again(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    settings = json.loads((base / "config.json").read_text())
    del settings["rope_parameters"]
    (base / "config.json").write_text(json.dumps(settings := settings | {"rope_theta": 777.0, "custom": [1]}))
    sapwood.train(job, model=base)
    result = Path(job["output"], "model")
    assert json.loads((result / "config.json").read_text()) == settings
    assert all(
        (result / name).read_bytes() == (base / name).read_bytes() for name in ("tokenizer.json", "chat_template.jinja")
    )


def test_a_sharded_base_loads_and_an_unmerged_run_exports_in_shards(job, models, tmp_path, monkeypatch):
    base, run = models("llama", shard="30KB"), Path(job["output"])
    sapwood.train(job, "lora.rank=2", "export.merge=false", model=base)
    assert not (run / "model").exists()
    monkeypatch.setattr(huggingface, "MAX_SHARD_BYTES", 50_000)
    merged, adapter = sapwood.export(run, to=tmp_path / "hf"), sapwood.export(run, to=tmp_path / "peft", format="peft")
    assert len(list(merged.glob("*.safetensors"))) > 1
    expected = PeftModel.from_pretrained(theirs(base), adapter).merge_and_unload()
    torch.testing.assert_close(theirs(merged).state_dict(), expected.state_dict())
    assert sapwood.chat(run, "eval.max_new_tokens=5", prompt="oak") == sapwood.chat(
        merged, "eval.max_new_tokens=5", prompt="oak"
    )
    with pytest.raises(sapwood.Refused, match="already holds"):
        sapwood.export(run, to=merged)


def test_pretraining_needs_only_a_config_and_a_tokenizer(job, tmp_path):
    (tmp_path / "shape").mkdir()
    shutil.copy(Path(job["model"], "config.json"), tmp_path / "shape")
    (tmp_path / "text.txt").write_text("the old oak grows near the tall pine " * 200)
    data = {"train": tmp_path / "text.txt", "max_length": 32}
    sapwood.train(job, model=tmp_path / "shape", tokenizer=job["model"], init="random", data=data, steps=30)
    losses = [entry["loss"] for entry in tiny.metrics(job["output"])]
    assert losses[0] == pytest.approx(math.log(tiny.VOCABULARY), abs=0.1)
    assert losses[-1] < 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lack model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"is \[3\]"),
        (lambda tensors: tensors.update({"model.norm.bias": torch.ones(32)}), "no place"),
    ],
)
def test_weights_that_dont_match_the_config_are_refused(job, tmp_path, damage, message):
    base = shutil.copytree(job["model"], tmp_path / "base")
    damage(tensors := load_file(base / "model.safetensors"))
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(sapwood.Refused, match=message):
        sapwood.train(job, model=base)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA L40S", 362), ("NVIDIA L4", 121), ("NVIDIA H100 PCIe", 756), ("NVIDIA H100 80GB HBM3", 989),
     ("AMD Instinct MI250X", 191.5), ("NVIDIA A10", 125), ("NVIDIA H100 NVL", 835), ("NVIDIA A16", None)],
)  # fmt: skip
def test_a_device_gets_its_own_peak_or_none(name, peak):
    assert getattr(known_gpu(name), "half_peak", None) == peak


@pytest.mark.slow
def test_the_command_trains_in_plain_lines_and_prints_json_alone(job):
    done = tiny.run("train", job)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "step 3/3" in done.stderr
    assert "\x1b" not in done.stderr
    done = tiny.run("eval", {"data.eval": job["data.train"], "eval.limit": 5}, job["output"], "--json")
    assert json.loads(done.stdout)["examples"] == 5
