"""One suite for every family, against transformers; and the models that train through transformers itself."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import seeing
import tiny
import torch
from peft import PeftModel
from reference import assert_same, example, our_gradient, ours, random_examples, their_gradient, theirs
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sapwood
from sapwood._config.load import load
from sapwood._config.schema import Lora
from sapwood._data.batching.packer import ForestPacker
from sapwood._export.huggingface import write_adapter
from sapwood._models.decoder import Decoder
from sapwood._models.families.registry import FAMILIES, MULTIMODAL
from sapwood._models.files.sources import InMemorySource
from sapwood._models.peft.files import to_peft
from sapwood._setup.model_files import ModelFiles

EXAMPLES = random_examples(np.random.default_rng(0), 12, tiny.VOCABULARY)
SPARSE = ("mixtral", "qwen3-moe", "qwen3.5-moe-vl", "qwen3-next", "gpt-oss", "granite4")


def test_the_suite_covers_every_family():
    assert {kind for kind, _ in tiny.FAMILIES.values()} == FAMILIES.keys()
    assert {kind for kind, *_ in (*tiny.MULTIMODAL.values(), *seeing.FAMILIES.values())} == MULTIMODAL.keys()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_branching_forest_gives_transformers_gradient(models, family):
    model = ours(models(family))
    assert isinstance(model, Decoder)
    assert_same(our_gradient(model, EXAMPLES), their_gradient(theirs(models(family)), EXAMPLES), 1e-5)


@pytest.mark.parametrize(
    "family", tiny.slow_but([one for one in tiny.FAMILIES if one not in SPARSE[:2]], "gpt-oss", "qwen3.5")
)
def test_a_branching_forest_gives_pefts_gradient(models, tmp_path, family):
    """With the adapter as it is exported. PEFT would join those two families' gate and up, so `verify` checks them."""
    model = ours(models(family), lora := Lora(rank=3))
    loss, gradients = our_gradient(model, EXAMPLES)
    files = ModelFiles(load([str(models(family))]))
    write_adapter(
        tmp_path,
        files.origin,
        InMemorySource({name: model.get_parameter(name).data for name in gradients}),
        lora,
        model,
    )
    expected = their_gradient(
        PeftModel.from_pretrained(theirs(models(family)), tmp_path, is_trainable=True).eval(), EXAMPLES
    )
    assert_same((loss, to_peft(InMemorySource(gradients), model)[0]), expected, 1e-5)


def results_to_load():
    """A LoRA run writes a whole model too, so CI trains all weights only in each kind of layer."""
    quick = "llama", "mixtral", "gpt2"
    for family in tiny.FAMILIES:
        slow = [] if family in quick else [pytest.mark.slow]
        wide = [] if family in (*quick, *tiny.KINDS) else [pytest.mark.wide]
        yield pytest.param(family, {"rank": 2}, id=f"{family}-lora", marks=slow)
        yield pytest.param(family, None, id=f"{family}-all", marks=slow + wide)


@pytest.mark.parametrize(("family", "lora"), list(results_to_load()))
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
@pytest.mark.parametrize("family", tiny.slow_but(SPARSE, "mixtral"))
def test_load_balancing_is_transformers_term_for_each_sequence_however_the_step_is_cut(job, models, family, lora):
    for batch in {}, {"micro_tokens": 1}:
        result = sapwood.verify(job, {"batch": batch}, model=models(family), lora=lora, load_balance=0.5)
        assert result["gradient_error"] < 2e-5, result


@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["all", "lora"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3-next", "deepseek-v3", "gemma4", "nemotron-h-latent", "granite4"])
def test_only_active_experts_count_as_work(models, monkeypatch, family, lora):
    """The counter sees neither attention nor the recurrence, so those are left out on both sides."""
    monkeypatch.setattr("sapwood._models.nn.fusion._can_fuse", lambda _: False)  # a fused B's zeros aren't useful work
    model, (forest,) = ours(models(family), lora), ForestPacker(99).forests([example([1, 2, 3, 4])])
    in_place = {
        torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1],
        torch.ops.sapwood.grouped_matmul: lambda x, matrices, *_, **__: 2 * x[0] * matrices[1] * matrices[2],
        torch.ops.sapwood.grouped_weight_gradient: lambda grad, x, *_, **__: 2 * x[0] * x[1] * grad[1],
    }
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(model.prepare_inputs(forest), 1.0).loss.backward()
    states = sum(block.token_mixer.flops_of_state(True) for block in model.blocks if block.token_mixer)
    assert replace(model.flops(), per_key={}).of_forest(forest) == counter.get_total_flops() + 4 * states


@pytest.mark.slow
def test_real_gpt2_gives_transformers_loss_fine_tunes_and_exports(job, gpt2, tmp_path, no_drift):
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
LEAKING = {
    "layer_types": ["conv", "full_attention"],
    "num_dense_layers": 1,
    "use_expert_bias": False,
    "num_experts": 4,
    "moe_intermediate_size": 16,
}
LACKS = {"lfm2_moe": "use_expert_bias"}
OTHERS = {
    "starcoder2": ({}, True),
    "granitemoe": ({"num_local_experts": 3, "logits_scaling": 3.0}, True),
    "mamba": (NO_ATTENTION | {"state_size": 4}, False),
    "lfm2_moe": (LEAKING, False),  # takes positions, but its convolution leaks
}


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.slow_but(OTHERS, "starcoder2"))
def test_a_model_with_no_description_trains_through_transformers(job, models, capsys, family, lora):
    (changes, packs) = OTHERS[family]
    job |= {"model": models(family, **changes), "lora": lora, "memory.recompute": "full", "steps": 2}
    assert sapwood.verify(job)["gradient_error"] < 1e-4
    assert ("each runs on its own" not in capsys.readouterr().err) == packs
    assert sapwood.plan(job)["path"].startswith(f"transformers, because of {LACKS.get(family, 'the model type')}")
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


@pytest.mark.parametrize("family", tiny.slow_but(tiny.KINDS, "granite4"))
def test_every_kind_of_layer_pretrains_and_resumes_to_the_same_bits(job, models, capsys, family):
    optimizer = {"name": ["adamw", "adamw8bit", "muon"][tiny.KINDS.index(family) % 3], "lr": 1e-2, "weight_decay": 0.1}
    job |= {
        "model": models(family),
        "init": "random",
        "optimizer": optimizer,
        "schedule": {"name": "constant", "warmup": 0},
    }
    del job["optimizer.lr"]
    sapwood.train(job, steps=2)
    results = [sapwood.train(job, steps=4, output=f"{job['output']}{end}") for end in ("", "-unbroken")]
    torch.testing.assert_close(*(load_file(Path(one["model"], "model.safetensors")) for one in results), atol=0, rtol=0)
    assert results[0]["loss"] < tiny.metrics(job["output"])[0]["loss"] and "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.KINDS)
def test_every_kind_of_layer_verifies_in_fp8_bf16_and_fp32(job, models, family, lora):
    """A norm over a dozen features magnifies FP8's rounding as no published model's does, so those are wider here."""
    wider_deltanet = {"hidden_size": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    wider = {
        "qwen3.5-moe": wider_deltanet,
        # The constants that steady its n-gram gates would hide the rounding that the tolerance is taken from.
        "qwen4-exp": wider_deltanet | {"ple_layer_ids": [], "hc_count": 4, "hc_lowrank": 64, "indexer_budget": 510},
        "gemma4": {"hidden_size": 64, "head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 64},
    }
    found = sapwood.verify(
        job, "batch.examples=16", model=models(family, **wider.get(family, {})), lora=lora, precision="fp8"
    )
    assert found["ok"], {name: check for name, check in found["checks"].items() if not check["ok"]}


@pytest.mark.slow
def test_n_gram_gates_pass_the_start_up_check_of_fp8(job, models):
    job |= {"model": models("qwen4-exp"), "lora.rank": 4, "steps": 1}
    plain = sapwood.train(job, output=job["output"] + "-plain")
    assert sapwood.train(job, precision="fp8")["loss"] == pytest.approx(plain["loss"], rel=0.01)


def test_rows_are_packed_no_longer_than_a_transformers_class_has_positions(job, models):
    """GPT-Neo cuts its causal mask out of a table of that size."""
    sizes = {"attention_types": [[["global"], 2]], "max_position_embeddings": 128, "num_key_value_heads": ...}
    job |= {"model": models("gpt_neo", **sizes), "batch.examples": 16, "data.eval": job["data.train"]}
    last = sapwood.train(job, steps=1)
    assert sapwood.eval(job["output"], "eval.max_new_tokens=2")["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
