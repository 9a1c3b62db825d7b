"""`plan` counts what transformers does, at a published size of each family."""

import json

import pytest
import tiny
import torch
from transformers import AutoConfig

import sapwood
from bench.shapes import SHAPES

# Where nothing is given, the defaults of transformers' config are a published model's.
PUBLISHED = {
    "Qwen3.5-9B": {"model_type": "qwen3_5", "text_config": SHAPES["Qwen3.5-9B"]},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe"},
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next"},
    "Qwen3-VL": {"model_type": "qwen3_vl"},
    "Gemma-4-E4B": {
        "model_type": "gemma4",
        "text_config": SHAPES["Gemma-4-E4B"],
        "vision_config": {},
        "audio_config": {},
    },
    "Gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
    },
    "gpt-oss-20b": SHAPES["gpt-oss-20b"] | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "Mistral-Small-3.1": {"model_type": "mistral3", "tie_word_embeddings": False},
    "Ministral-3-8B": {
        "model_type": "mistral3",
        "text_config": {"model_type": "ministral3"},
        "tie_word_embeddings": False,
    },
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "Nemotron-H-8B": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    },
    "Granite-4.0-H-Tiny": {
        "model_type": "granitemoehybrid",
        "hidden_size": 1536,
        "intermediate_size": 512,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_hidden_layers": 40,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "vocab_size": 100352,
        "tie_word_embeddings": True,
        "position_embedding_type": "nope",
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "OLMo-3-7B": {"model_type": "olmo3", "vocab_size": 100278},
    "Granite-3.3-8B": {
        "model_type": "granite",
        "intermediate_size": 12800,
        "num_hidden_layers": 40,
        "num_key_value_heads": 8,
    },
    "GPT-NeoX-20B": {"model_type": "gpt_neox", "hidden_act": "gelu_fast"},
}


@pytest.mark.parametrize("name", ["gpt-oss-20b", *tiny.wide(*sorted(PUBLISHED.keys() - {"gpt-oss-20b"}))])
def test_the_parameter_count_is_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    config = AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        expected = tiny.auto_class(config).from_config(config).num_parameters()
    plan = sapwood.plan(tmp_path, "data.max_length=2048", gpu="512xH100")
    assert (plan["parameters"], plan["path"]) == (expected, "tuned")
    if name == "gpt-oss-20b":  # as its model card has them, which leaves the embedding out of the second
        assert [round(count / 1e9, 1) for count in (expected, plan["active_parameters"] - 201088 * 2880)] == [20.9, 3.6]
