"""Checkpoints as they are published: multimodal, quantized, and with tensors that aren't trained."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from reference import example, their_gradient, theirs
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sapwood
from sapwood._models.files.quantized import DequantizedSource
from sapwood._models.files.sources import InMemorySource
from sapwood._setup import gradient_check

TOKENS = [5, 9, 200, 41, 7, 7, 130, 66]


def rewritten(folder, to, change, **settings):
    shutil.copytree(folder, to)
    change(tensors := load_file(to / "model.safetensors"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, to / "model.safetensors")
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | settings))
    return to


def first_loss(job, tmp_path, **more):
    rows = tiny.write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": TOKENS}])
    result = sapwood.train(job, {"data.train": rows, "steps": 1}, **more)
    return result["loss"], result


def their_loss(model):
    return pytest.approx(their_gradient(model, [example(TOKENS)])[0], rel=1e-5)


@pytest.mark.parametrize("family", tiny.slow_but(tiny.MULTIMODAL, "gemma3-vl"))
def test_a_multimodal_model_comes_out_whole_with_its_towers_untouched(job, models, tmp_path, capsys, family):
    base = shutil.copytree(models(family), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    result = sapwood.train(job, model=base, new_tokens=["<new>"], steps=1)["model"]
    assert "Not trained, and exported as they are" in capsys.readouterr().err
    before, after = (load_file(Path(one, "model.safetensors")) for one in (base, result))
    assert before.keys() == after.keys() and Path(result, "preprocessor_config.json").read_text() == '{"size": 7}'
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    language_model = r".*(language_model|lm_head)|model\.(layers|embed_tokens|norm)\."  # the last as in Qwen2.5-VL
    assert changed and all(re.match(language_model, name) for name in changed)
    model, found = AutoModelForImageTextToText.from_pretrained(result, output_loading_info=True)
    assert not any(found.values()) and [type(model).__name__] == AutoConfig.from_pretrained(result).architectures
    assert sapwood.plan(job, model=result)["parameters"] == model.num_parameters()


def test_an_adapter_for_the_language_model_alone_or_with_a_tower_is_merged(job, models, tmp_path):
    for number, targets in enumerate([r".*language_model.*\.[qo]_proj", r".*\.(q_proj|fc1)"]):
        model = get_peft_model(theirs(models("gemma3-vl")), LoraConfig(target_modules=targets, init_lora_weights=False))
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(adapter := tmp_path / f"adapter-{number}")
        assert first_loss(job, tmp_path, model=adapter, output=tmp_path / str(number))[0] == their_loss(model)


def test_stacked_experts_and_a_further_prediction_layer_stay_as_they_were_stored(job, models, tmp_path):
    def as_published(tensors):
        tensors.clear()
        tensors.update(theirs(models("qwen3.5-moe-vl")).state_dict() | {"mtp.fc.weight": torch.randn(4, 4)})

    base = rewritten(models("qwen3.5-moe-vl"), tmp_path / "base", as_published)
    loss, result = first_loss(job, tmp_path, model=base)
    before, after = (load_file(Path(one, "model.safetensors")) for one in (base, result["model"]))
    assert loss == their_loss(theirs(base)) and before.keys() == after.keys()
    assert torch.equal(before["mtp.fc.weight"], after["mtp.fc.weight"])


def test_an_unknown_tensor_within_the_language_model_is_still_refused(job, models, tmp_path):
    odd = {"model.language_model.layers.0.linear_attn.odd": torch.ones(1)}
    with pytest.raises(sapwood.Refused, match=r"linear_attn\.odd, for which its config\.json has no place"):
        sapwood.train(
            job, model=rewritten(models("qwen3.5-vl"), tmp_path / "base", lambda tensors: tensors.update(odd))
        )


def as_mxfp4(stored, plain):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def as_fp8(stored, plain, block=(16, 24)):
    """With blocks that don't divide the matrices."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = (torch.arange(length) // size for length, size in zip(stored[name].shape, block, strict=True))
        scales = 0.005 + 0.01 * torch.rand(rows[-1] + 1, columns[-1] + 1, generator=generator)
        values = (stored[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        stored |= {name: values, f"{name}_scale_inv": scales if block[0] < 999 else scales.squeeze()}
        stored[name.replace("weight", "activation_scale")] = torch.ones(())
        plain[name] = values.float() * scales[rows][:, columns]


def as_nf4(stored, plain):
    made = load_file(Path(__file__).with_name("stored") / "bitsandbytes.safetensors")
    for layer, kind in enumerate(["nested", "plain"]):
        name = f"model.layers.{layer}.self_attn.q_proj"
        stored |= {key.replace(kind, name, 1): tensor for key, tensor in made.items() if key.startswith(f"{kind}.")}
        plain[f"{name}.weight"] = made[f"{kind}_dequantized"]


FORMATS = {
    "MXFP4": ("gpt-oss", {"intermediate_size": 64}, as_mxfp4, {"quant_method": "mxfp4"}),
    "FP8": ("deepseek-v3", {}, as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 24]}),
    "FP8 by tensor": ("ministral3-vl", {}, lambda *both: as_fp8(*both, (999, 999)), {"quant_method": "fp8"}),
    "FP8 through transformers": (
        "olmoe",
        {"num_experts": 8},
        as_fp8,
        {"quant_method": "fp8", "weight_block_size": [16, 24]},
    ),
    "bitsandbytes NF4": (
        "llama",
        {},
        as_nf4,
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_trains_as_its_values_and_the_results_say_so(job, models, tmp_path, name):
    (family, changes, quantize, settings), plain = FORMATS[name], {}
    folder = models(family, **changes)
    base = rewritten(folder, tmp_path / "base", lambda tensors: quantize(tensors, plain), quantization_config=settings)
    expected = rewritten(folder, tmp_path / "plain", lambda tensors: tensors.update(plain))
    loss, result = first_loss(job, tmp_path, model=base, lora={"rank": 2})
    assert loss == their_loss(theirs(expected))
    assert "quantization_config" not in Path(result["model"], "config.json").read_text()
    assert (
        load_file(Path(result["model"], "model.safetensors")).keys() == load_file(folder / "model.safetensors").keys()
    )
    assert (
        f"published_as: {name.partition(' by')[0].partition(' thr')[0]}"
        in Path(result["model"], "README.md").read_text()
    )
    assert json.loads(Path(result["adapter"], "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )


def test_bitsandbytes_values_are_its_own():
    made = load_file(Path(__file__).with_name("stored") / "bitsandbytes.safetensors")
    weights = DequantizedSource(InMemorySource(made), {}, "made")
    for kind in "nested", "plain", "fp4":
        torch.testing.assert_close(weights.read(f"{kind}.weight"), made[f"{kind}_dequantized"], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"quant_method": "gptq"}, "already quantized, and not as"), ({"quant_method": "fp8"}, "scales aren't in a form")],
)
def test_a_quantization_that_cant_be_read_is_refused(job, model, tmp_path, settings, said):
    name = "model.layers.0.mlp.up_proj.weight"
    base = rewritten(
        model,
        tmp_path / "base",
        lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}),
        quantization_config=settings,
    )
    with pytest.raises(sapwood.SapwoodError, match=said):
        sapwood.train(job, model=base)


@pytest.mark.parametrize("share", [0.9, 0.25], ids=["fewer-layers", "narrower"])
@pytest.mark.parametrize("family", tiny.slow_but([*tiny.KINDS, "qwen3.5-vl", "gemma4-vl", "gemma3-vl"], "gemma4-vl"))
def test_a_model_too_large_for_the_reference_verifies_cut_down(job, models, monkeypatch, family, share):
    own = tiny.FAMILIES[family][1]
    types = own.get("layer_types", ["sliding_attention", "full_attention"] * ("gemma4" in family))
    deeper = {"num_hidden_layers": 2 * len(types) or 4} | ({"layer_types": 2 * types} if types else {})
    deeper = {"hybrid_override_pattern": "M-*EM" * 2} if family == "nemotron-h" else deeper
    job |= {"model": models(family, **deeper), "lora": {"rank": 2}}
    monkeypatch.setattr(gradient_check, "_MAX_PARAMETERS", share * theirs(job["model"]).get_decoder().num_parameters())
    found = sapwood.verify(job)
    assert found["ok"] and found["cut_down"]
