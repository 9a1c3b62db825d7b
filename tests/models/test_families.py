"""One suite for every family, against transformers; and the models that train through transformers itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from reference import assert_same, example, our_gradient, ours, random_examples, their_gradient, theirs
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sapwood
from sapwood._data.packer import ForestPacker
from sapwood._models.decoder import Decoder
from sapwood._models.families import FAMILIES

EXAMPLES = random_examples(np.random.default_rng(0), 12, tiny.VOCABULARY)
SPARSE = ("mixtral", "qwen3-moe")


def test_the_suite_covers_every_family():
    assert {kind for kind, _ in tiny.FAMILIES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_branching_forest_gives_transformers_gradient(models, family):
    model = ours(models(family))
    assert isinstance(model, Decoder)
    assert_same(our_gradient(model, EXAMPLES), their_gradient(theirs(models(family)), EXAMPLES), 2e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.slow_but(tiny.FAMILIES, "llama", "mixtral", "gpt2"))
def test_a_result_loads_again_as_it_was_trained(job, models, family, lora):
    last = sapwood.train(
        job, {"data.eval": job["data.train"], "eval.limit": 4}, model=models(family), lora=lora, steps=2
    )
    assert sapwood.eval(job["output"], "eval.max_new_tokens=2")["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert (
        load_file(Path(last["model"], "model.safetensors")).keys()
        == load_file(models(family) / "model.safetensors").keys()
    )
    expected = their_gradient(theirs(last["model"]), EXAMPLES)[0]
    assert our_gradient(ours(last["model"]), EXAMPLES)[0] == pytest.approx(expected, rel=1e-5)
    if lora:
        adapted = PeftModel.from_pretrained(theirs(models(family)), last["adapter"]).merge_and_unload()
        torch.testing.assert_close(adapted.state_dict(), theirs(last["model"]).state_dict())


@pytest.mark.slow
def test_every_sample_config_has_transformers_parameter_count_on_the_tuned_path(samples):
    for folder in sorted((samples / "models").iterdir()):
        with torch.device("meta"):
            expected = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()
        plan = sapwood.plan(folder, gpu="64xH100")
        assert (plan["parameters"], plan["path"]) == (expected, "tuned"), folder.name
        if folder.name == "Mixtral-8x7B":
            assert plan["active_parameters"] == expected - 32 * 6 * 3 * 4096 * 14336


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic"}, {"rope_type": "linear"}, {"rope_type": "longrope"}])
def test_rope_that_depends_on_length_is_fixed_from_the_runs(job, models, rope):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0], "original_max_position_embeddings": 16}
    rope = rope | {"factor": 2.0} | (factors if rope["rope_type"] == "longrope" else {})
    folder = models("llama", rope_parameters=rope, max_position_embeddings=32)
    tokens = np.random.default_rng(0).integers(0, 99, 40).tolist()
    rows = tiny.write_jsonl(Path(job["output"]).with_name("rows.jsonl"), [{"input_ids": tokens}])
    found = sapwood.train(job, model=folder, data={"train": rows, "max_length": 40}, steps=1)["loss"]
    assert found == pytest.approx(their_gradient(theirs(folder), [example(tokens)])[0], rel=1e-5)


def test_by_default_longrope_stays_as_it_is_for_short_text(models):
    rope = {"type": "longrope", "short_factor": [1.0, 1.1], "long_factor": [3.0, 9.0]}
    folder = models("phi3", rope_scaling=rope, original_max_position_embeddings=128)
    assert_same(our_gradient(ours(folder), EXAMPLES), their_gradient(theirs(folder), EXAMPLES), 2e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("family", SPARSE)
def test_load_balancing_is_transformers_term_for_each_sequence_however_the_step_is_cut(job, models, family, lora):
    for batch in {}, {"micro_tokens": 1}:
        result = sapwood.verify(job, {"batch": batch}, model=models(family), lora=lora, load_balance=0.5)
        assert result["gradient_error"] < 2e-5, result


def test_only_active_experts_count_as_work(models):
    model, (forest,) = ours(models("mixtral")), ForestPacker(99).forests([example([1, 2, 3, 4])])
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(model.prepare_inputs(forest), 1.0).loss.backward()
    assert model.flops().of_forest(forest) == counter.get_total_flops() + (1 + 2 + 3 + 4) * 12 * 2 * 32


@pytest.mark.slow
def test_real_gpt2_gives_transformers_loss_fine_tunes_and_exports(job, gpt2, tmp_path):
    text = "It is a truth universally acknowledged, that a single man in possession of a good fortune must want a wife."
    (tmp_path / "text.txt").write_text(text)
    ids = AutoTokenizer.from_pretrained(gpt2).encode(text + "<|endoftext|>")
    last = sapwood.train(job, {"data.train": tmp_path / "text.txt", "optimizer.lr": 2e-3}, model=gpt2, lora={}, steps=6)
    before, after = (their_gradient(theirs(name), [example(ids)])[0] for name in (gpt2, last["model"]))
    assert tiny.metrics(job["output"])[0]["loss"] == pytest.approx(before, rel=1e-5)
    assert after < 0.7 * before


NO_ATTENTION = dict.fromkeys(
    ["num_attention_heads", "num_key_value_heads", "max_position_embeddings", "intermediate_size"], ...
)
OTHERS = {
    "gpt_neox": ({"num_key_value_heads": ...}, True),
    "granitemoe": ({"num_local_experts": 3, "logits_scaling": 3.0}, True),
    "mamba": (NO_ATTENTION | {"state_size": 4}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),  # takes positions, but its convolution leaks
}


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.slow_but(OTHERS, "gpt_neox"))
def test_a_model_with_no_description_trains_through_transformers(job, models, capsys, family, lora):
    (changes, packs) = OTHERS[family]
    job |= {"model": models(family, **changes), "lora": lora, "memory.recompute": "full", "steps": 2}
    assert sapwood.verify(job)["gradient_error"] < 1e-4
    assert ("each runs on its own" not in capsys.readouterr().err) == packs
    assert sapwood.plan(job)["path"].startswith(f"transformers, because of the model type {family}")
    last = sapwood.train(job, {"data.eval": job["data.train"], "eval.limit": 3})
    assert sapwood.eval(job["output"], "eval.max_new_tokens=2")["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert (
        load_file(Path(last["model"], "model.safetensors")).keys()
        == load_file(job["model"] / "model.safetensors").keys()
    )
    with pytest.raises(sapwood.Refused, match="fp8 can't be used"):
        sapwood.plan(job, precision="fp8")


@pytest.mark.slow
def test_such_a_model_verifies_sharded(job, models):
    job |= {"model": models("mamba", **OTHERS["mamba"][0]), "parallel.devices": 2, "batch.examples": 3}
    assert sapwood.verify(job)["ok"]


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("mixtral", {"router_jitter_noise": 0.1}),
    ],
)
def test_a_field_that_the_decoder_lacks_sends_the_model_to_transformers(job, models, family, change):
    job |= {"model": models(family, **change)}
    assert sapwood.plan(job)["path"].startswith("transformers")
    assert sapwood.verify(job)["ok"]


def test_a_models_own_code_runs_only_when_asked(job, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN_MARK", str(tmp_path / "ran"))
    base = shutil.copytree(job["model"], tmp_path / "base")
    (base / "own.py").write_text(
        "import os\nfrom transformers import LlamaConfig, LlamaForCausalLM\nopen(os.environ['RAN_MARK'], 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | own))
    with pytest.raises(sapwood.Refused, match="trust_remote_code=true"):
        sapwood.train(job, model=base)
    assert not (tmp_path / "ran").exists()
    assert Path(sapwood.train(job, model=base, trust_remote_code=True)["model"], "own.py").exists()


def test_mistrals_own_folder_is_the_same_model(models, tmp_path):
    names = {
        "model.embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "model.": "",
        "input_layernorm": "attention_norm",
    }
    names |= {
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
    }
    names |= {"mlp.up_proj": "feed_forward.w3"} | {f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"}
    tensors = {}
    for name, tensor in load_file(models("mistral") / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # row i of a head pairs with row i + 4
            tensor = tensor[[8 * head + row for head in range(len(tensor) // 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        for theirs_, own in names.items():
            name = name.replace(theirs_, own)
        tensors[name] = tensor
    save_file(tensors, tmp_path / "consolidated.safetensors")
    sizes = {
        "dim": 32,
        "n_layers": 2,
        "head_dim": 8,
        "hidden_dim": 48,
        "n_heads": 4,
        "n_kv_heads": 2,
        "vocab_size": 331,
    }
    (tmp_path / "params.json").write_text(
        json.dumps(sizes | {"norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 5})
    )
    assert_same(our_gradient(ours(tmp_path), EXAMPLES), their_gradient(theirs(models("mistral")), EXAMPLES), 2e-5)
