"""FP8 and INT4 folders load in transformers and in Sapwood, and give the same log-probs in both."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification

import sapwood
from sapwood._export import huggingface
from sapwood._kernels.block_rounding import ChannelFP8, Int4
from sapwood._models.files.quantized import format_of

pytest.importorskip("compressed_tensors")

WIDE = {"intermediate_size": 64}
WIDE_EXPERTS = {"moe_intermediate_size": 32}
TOKENS = torch.randint(3, 300, (24,), generator=torch.Generator().manual_seed(0))


def load(folder, auto_class=None):
    auto_class = auto_class or tiny.auto_class(AutoConfig.from_pretrained(folder))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = auto_class.from_pretrained(folder, **options)
    assert not loading["missing_keys"] and not loading["unexpected_keys"] and not loading["mismatched_keys"]
    return model


def exported(job, tmp_path, quantize, **settings):
    run = sapwood.train(job, steps=1, **settings)
    sapwood.export(run["output"], quantize=quantize, to=tmp_path / quantize, proof=False)
    return Path(run["model"]), tmp_path / quantize


def assert_transformers_gives_our_loss(folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "tokens.jsonl", [{"input_ids": TOKENS.tolist()}])
    ours = sapwood.eval(folder, {"data.eval": rows, "precision": "fp32", "device": "cpu"})["loss"]
    with torch.no_grad():
        logits = load(folder)(TOKENS[None]).logits[0, :-1]
    assert ours == pytest.approx(torch.nn.functional.cross_entropy(logits, TOKENS[1:]).item(), abs=1e-5)


@pytest.mark.parametrize(("quantize", "rounding"), [("int4", Int4(64)), ("fp8", ChannelFP8())])
def test_transformers_gets_exactly_the_rounded_weights(job, models, tmp_path, monkeypatch, quantize, rounding):
    monkeypatch.setattr(huggingface, "MAX_SHARD_BYTES", 20_000)
    base = models("llama-biased", hidden_size=64, intermediate_size=128)
    plain, folder = exported(job, tmp_path, quantize, model=base, lora={"rank": 2})
    model = load(folder)
    model(TOKENS[None])  # which decompresses it
    loaded = model.state_dict()
    for file in plain.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            assert torch.equal(loaded[name], rounding.rounded(weight) if name.endswith("proj.weight") else weight)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head"]
    assert_transformers_gives_our_loss(folder, tmp_path)


# Those with changes have experts that get rounded.
CASES = {
    "mixtral": WIDE,
    "qwen3-moe": WIDE | WIDE_EXPERTS,
    "qwen3.5-moe-vl": WIDE_EXPERTS,
    "deepseek-v3": WIDE_EXPERTS,
    "nemotron-h": WIDE_EXPERTS,
    "gpt-oss": {},
    "gemma4-moe": {},
    "gemma3-vl": {},
    "gpt-neox": {},
}


@pytest.mark.parametrize("quantize", ["int4", "fp8"])
@pytest.mark.parametrize("family", tiny.slow_but(CASES, "mixtral"))
def test_transformers_and_sapwood_give_the_same_log_probs(job, models, tmp_path, family, quantize):
    _, folder = exported(job, tmp_path, quantize, model=models(family, **CASES[family]))
    assert_transformers_gives_our_loss(folder, tmp_path)
    scaled = [name for name in load_file(folder / "model.safetensors") if name.endswith("_scale") and "weight" in name]
    assert any(".experts." in name for name in scaled) == bool(CASES[family])
    assert not any("vis" in name for name in scaled)


def test_what_stays_unrounded_is_said_and_listed_for_engines(job, models, tmp_path, capsys):
    _, folder = exported(job, tmp_path, "int4", model=models("granite4"))
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.shared_mlp.output_linear", r"re:.*\.experts\..*"} <= set(ignored)
    assert any(name.startswith("model.layers.0.block_sparse_moe.router") for name in ignored)
    said = capsys.readouterr().err
    assert "stay unquantized" in said and "experts.down_proj" in said and "shared_mlp.output_linear" in said


@pytest.mark.parametrize(
    ("family", "quantize", "cause"),
    [("gpt2", "fp8", "Conv1D"), ("llama-odd", "int4", "multiples of 32"), ("mixtral", "int4", "its experts")],
)
def test_what_transformers_couldnt_load_is_refused(job, models, tmp_path, family, quantize, cause):
    with pytest.raises(sapwood.Refused, match=cause):
        exported(job, tmp_path, quantize, model=models(family))
    assert not (tmp_path / quantize).exists()


@pytest.mark.slow
def test_a_classifier_keeps_its_head(job, tmp_path):
    rows = [{"text": word, "label": str(index % 2)} for index, word in enumerate(tiny.WORDS)]
    job["data.train"] = str(tiny.write_jsonl(tmp_path / "labels.jsonl", rows))
    plain, folder = exported(job, tmp_path, "fp8", head="classify", data={"prompt": "text", "response": "label"})
    model = load(folder, AutoModelForSequenceClassification)
    assert torch.equal(model.score.weight, load_file(plain / "model.safetensors")["score.weight"])
    assert model(TOKENS[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    "change", [{"symmetric": False}, {"actorder": "group"}, {"num_bits": 8}, {"strategy": "tensor_group"}], ids=str
)
def test_other_kinds_of_compressed_tensors_are_refused(change):
    weights = {"type": "int", "num_bits": 4, "strategy": "group"}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    assert format_of("a", config | {"config_groups": {"group_0": {"weights": weights}}}) == "INT4"
    with pytest.raises(sapwood.Refused, match="already quantized"):
        format_of("a", config | {"config_groups": {"group_0": {"weights": weights | change}}})
