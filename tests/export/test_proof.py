"""An export that rounds the weights is run in its real engine, and a fault that is planted in it is caught."""

import json
import shutil

import pytest
import taught
import tiny
import torch
from transformers import AutoModelForCausalLM

import sapwood
from sapwood._export.origin import Origin
from sapwood._models.files.sources import ChainedSource, RenamedSource
from sapwood._results import writing

pytestmark = pytest.mark.xdist_group("taught")
FORMATS = [("gguf", "q8_0"), ("hf", "fp8")]


@pytest.fixture(params=FORMATS, ids="-".join)
def options(request, tmp_path):
    format, quantize = request.param
    if format == "gguf":
        request.getfixturevalue("llama_cpp")
    return {"format": format, "quantize": quantize, "to": tmp_path / "exported"}


def test_a_sound_export_is_proven_and_its_card_keeps_that(taught_run, options):
    exported = sapwood.export(taught_run, **options)
    proof = exported.proof
    assert exported == options["to"] and exported["proof"] is proof
    assert proof["engine"].startswith("llama-server" if options["format"] == "gguf" else "transformers")
    assert (proof["rows"], proof["agreement"], proof["ok"], proof["faults"]) == (20, 1, True, [])
    plain = taught.plain_results(taught_run / "model" if options["format"] == "gguf" else exported)
    loss = sum(row[1] for row in plain) / sum(row[2] for row in plain)
    assert proof["loss"] == pytest.approx(loss, abs=3e-3 if options["format"] == "gguf" else 1e-5)
    card = (exported / "README.md").read_text()
    assert "isn't measurably worse" in card.replace("''", "'") and f"export: {round(proof['loss'], 4)}" in card


def test_a_dropped_system_prompt_is_caught(taught_run, options, monkeypatch, capsys):
    monkeypatch.setattr(Origin, "template_source", property(lambda origin: origin.template.source))
    exported = sapwood.export(taught_run, **options)
    assert exported.proof["ok"] is False
    assert "makes other tokens of 20 of the 20 prompts" in exported.proof["faults"][0]
    assert "where training had 'system\\nthe old oak" in capsys.readouterr().err
    card = " ".join((exported / "README.md").read_text().split())
    assert "does NOT answer as the run was scored" in card and "where training had" not in card


def test_a_wrong_stop_token_is_caught(models, options, tmp_path, monkeypatch):
    # llama.cpp stops at <|im_end|> whatever a file says, so this model's turns end with a token that it doesn't know.
    template = tiny.CHATML.replace("<|im_end|>", "<|im_start|>").replace("<|im_start|>{{", "{{")
    template = template.replace("%}<|im_start|>assistant", "%}assistant")
    run = taught.train(
        models, tmp_path, model=str(models("llama", template, "<|im_start|>", eos_token_id=1, **taught.WIDTHS))
    )
    write = writing.Exporter.write

    def with_another_stop_token(exporter, folder, *arguments):
        import gguf

        written = write(exporter, folder, *arguments)
        if written.is_file():
            for name, field in gguf.GGUFReader(written, "r+").fields.items():
                if name.endswith(("eos_token_id", "eot_token_id", "eom_token_id")):
                    field.parts[-1][0] = 0
        else:
            settings = json.loads((folder / "generation_config.json").read_text())
            (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 0}))
        return written

    monkeypatch.setattr(writing.Exporter, "write", with_another_stop_token)
    proof = sapwood.export(run, **options).proof
    assert proof["ok"] is False and any("its stop token is wrong" in fault for fault in proof["faults"])


def swap(monkeypatch, where=lambda quantize: True):
    """Makes exports write the first layer's two MLP inputs in each other's places."""
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    write = writing.Exporter.write

    def with_swapped_tensors(exporter, folder, quantize, *arguments):
        trained = exporter.trained
        if where(quantize):
            trained = ChainedSource(RenamedSource(trained, {gate: up, up: gate}), trained)
        with writing.Exporter(exporter.setup, trained, exporter.run, exporter.step, exporter.format) as faulty:
            return write(faulty, folder, quantize, *arguments)

    monkeypatch.setattr(writing.Exporter, "write", with_swapped_tensors)


def test_a_swapped_tensor_is_caught(taught_run, options, monkeypatch):
    swap(monkeypatch)
    proof = sapwood.export(taught_run, **options).proof
    assert proof["ok"] is False and proof["differences"]["loss"]["verdict"] == "worse"


def test_auto_takes_the_smallest_format_that_is_not_worse(taught_run, tmp_path, monkeypatch):
    swap(monkeypatch, where=lambda quantize: quantize == "int4")
    exported = sapwood.export(taught_run, format="hf", quantize="auto", to=tmp_path / "auto")
    assert (exported.quantize, exported.proof["ok"]) == ("fp8", True)
    model = AutoModelForCausalLM.from_pretrained(exported)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn


def test_a_few_rows_prove_nothing_and_auto_does_not_choose_by_them(taught_run, tmp_path, monkeypatch):
    swap(monkeypatch)
    proof = sapwood.export(taught_run, "eval.limit=1", quantize="int4", to=tmp_path / "a").proof
    assert proof["ok"] is None and "NOT proven: it takes 10 held-out rows, and has 1." in proof["verdict"]
    with pytest.raises(sapwood.Refused, match=r"auto chooses by the proof.*10 held-out rows"):
        sapwood.export(taught_run, "eval.limit=1", quantize="auto", to=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_it_says_plainly_when_there_is_no_proof(taught_run, tmp_path, monkeypatch, capsys):
    assert sapwood.export(taught_run, to=tmp_path / "exact").proof is None
    without_rows = sapwood.export(taught_run, "data.eval=null", quantize="fp8", to=tmp_path / "a")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    without_engine = sapwood.export(taught_run, format="gguf", to=tmp_path / "b")
    said = capsys.readouterr().err
    for exported, cause in (without_rows, "the run has no held-out rows"), (without_engine, "llama-server isn't on"):
        assert (exported.proof["engine"], exported.proof["ok"]) == (None, None)
        assert f"NOT proven: {cause}" in said and "NOT proven" in (exported / "README.md").read_text()
    with pytest.raises(sapwood.Refused, match="auto chooses by the proof"):
        sapwood.export(taught_run, format="gguf", quantize="auto", to=tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_plain_text_and_prompts_are_proven_on_what_the_model_goes_on_with(job, tmp_path):
    texts = [{"text": " ".join(tiny.WORDS[index:])} for index in range(10)]
    prompts = [{"prompt": word, "answer": "1"} for word in tiny.WORDS[:10]]
    rewards = {"grpo": {"rewards": [lambda completions, **_: list(map(len, completions))], "group_size": 2}}
    for name, rows, method in ("text", texts, {}), ("prompts", prompts, rewards):
        settings = {"data.train": rows, "data.eval": rows, "sampling.max_new_tokens": 3, "steps": 1}
        run = sapwood.train(job, settings, method, output=str(tmp_path / name))["output"]
        proof = sapwood.export(run, "export.dtype=fp16", to=tmp_path / f"{name}-fp16").proof
        assert (proof["rows"], proof["ok"]) == (10, True)
        assert proof["loss"] == pytest.approx(proof["run"]["loss"], abs=0.01)
