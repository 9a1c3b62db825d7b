"""A card says how to serve its model, how it is quantized, and which model the chain of runs began with."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import sapwood
from sapwood._setup import model_files

COMMIT = "a" * 40


@pytest.fixture
def first_run(job, monkeypatch):
    """A LoRA run on a model that stands for one on the hub."""
    find = model_files.find_pretrained

    def find_on_hub(name, *options):
        if name == "oak/base":
            return replace(find(job["model"]), name=name, revision=COMMIT)
        return find(name, *options)

    monkeypatch.setattr(model_files, "find_pretrained", find_on_hub)
    return Path(sapwood.train(job, model="oak/base", lora={"rank": 2}, steps=1)["output"])


def card_in(folder):
    return ModelCard.load(Path(folder, "README.md"))


def base_of(folder):
    data = card_in(folder).data
    return data.base_model, data.base_model_relation


def test_each_card_has_its_command_and_its_quantization(first_run, tmp_path):
    sapwood.export(first_run, format="gguf", quantize="q4_0", to=tmp_path / "gguf", proof=False)
    sapwood.export(first_run, quantize="int4", to=tmp_path / "int4", proof=False)
    for folder, facts, relation in [
        (first_run / "adapter", ["```sh\nsapwood serve .\n"], "adapter"),
        (first_run / "model", ["vllm serve .\nsapwood serve .\n"], "finetune"),
        (tmp_path / "gguf", ["llama-server -m model.gguf", "type: q4_0"], "finetune"),
        (tmp_path / "int4", ["vllm serve .\n", "type: int4", "group_size: 32", "- mlp.down_proj"], "finetune"),
    ]:
        assert all(fact in card_in(folder).text for fact in facts)
        assert base_of(folder) == ("oak/base", relation)


def test_the_first_base_outlasts_the_runs_between(first_run, job, tmp_path):
    second = sapwood.train(job, model=first_run, output=tmp_path / "second", lora={"rank": 2}, steps=1)
    assert base_of(second["adapter"]) == ("oak/base", "finetune")
    shutil.rmtree(first_run)
    sapwood.export(second["output"], quantize="fp8", to=tmp_path / "shipped", proof=False)
    shutil.rmtree(second["output"])
    third = sapwood.train(job, model=tmp_path / "shipped", output=tmp_path / "third", steps=1)
    assert base_of(third["model"]) == ("oak/base", "finetune")
    assert f"revision: {COMMIT}\ntrained_from: shipped" in card_in(third["model"]).text


def test_an_older_export_names_its_base_only_in_its_card(first_run, job, tmp_path):
    older = shutil.copytree(first_run / "model", tmp_path / "older")
    settings = json.loads((older / "generation_config.json").read_text())
    del settings["sapwood"]["first_base"]
    (older / "generation_config.json").write_text(json.dumps(settings))
    assert base_of(sapwood.train(job, model=older, output=tmp_path / "next", steps=1)["model"])[0] == "oak/base"
