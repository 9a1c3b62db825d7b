"""Describes DeepSeek-V3, and the families that have its kind of experts or of attention."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sapwood._models.config import LatentConfig, ModelConfig, MoEConfig, MTPConfig
from sapwood._models.families.common import Families, Family, attention_biases, llama_like, with_experts
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import describe_rope, in_adjacent_pairs, main_rope, rope_settings
from sapwood._models.families.gguf.steps import (
    describe_decoder,
    describe_scaled_experts,
    mixer_of,
    split_gate_and_up,
)
from sapwood._models.families.hf_config import HFConfig, Unsupported
from sapwood._models.families.llama import describe_query_growth, query_growth_of


def experts_balanced_by_bias(config: HFConfig, shared_size: int) -> MoEConfig:
    """Returns DeepSeek-V3's kind of MoE: a sigmoid router over groups of experts, whose load a bias balances."""
    return MoEConfig(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=bool(config.norm_topk_prob),
        router="sigmoid",
        groups=(config.n_group, config.topk_group),
        scale=config.routed_scaling_factor,
        shared_size=shared_size,
    )


def _with_sparse_layers(model: ModelConfig, config: HFConfig, **differences: Any) -> ModelConfig:
    """Returns the model with experts in the layers that the config names. `differences` are fields of `MoEConfig`.

    After the last layer, the files may hold a multi-token prediction (MTP) layer.
    """
    moe = experts_balanced_by_bias(config, shared_size=config.moe_intermediate_size * config.n_shared_experts)
    moe = replace(moe, **differences)
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds is None:
        kinds = ["dense"] * config.first_k_dense_replace + ["sparse"] * len(model.layers)
    mtp_layer = rf"model\.layers\.{len(model.layers)}\..*"
    prefix = model.block_prefix(len(model.layers))
    mtp = MTPConfig(model.layers[-1], {"post_norm.": f"{prefix}shared_head.norm.", "": prefix})
    model = replace(model, carried=(mtp_layer,), mtp=mtp)
    return with_experts(model, moe, lambda number: kinds[number] == "sparse")


def _with_latent_attention(config: HFConfig, partial_rope: bool = False) -> ModelConfig:
    """Describes a dense model whose layers have multi-head latent attention."""
    if config.num_key_value_heads != config.num_attention_heads:
        raise Unsupported("num_key_value_heads")
    latent = LatentConfig(
        q_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=config.rope_interleave,
    )
    rope = config.rope_parameters
    yarn_factor = 1
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        yarn_factor = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    model = llama_like(
        config,
        partial_rope=partial_rope,
        biased=attention_biases(config),
        score_scale=yarn_factor**2 / math.sqrt(latent.plain_dim + latent.rope_dim),
        names={"kv_a": "kv_a_proj_with_mqa"},
    )
    return replace(model, layers=tuple(replace(layer, mixer=latent) for layer in model.layers))


def _deepseek_v3(config: HFConfig) -> ModelConfig:
    return _with_sparse_layers(_with_latent_attention(config), config)


def _mistral4(config: HFConfig) -> ModelConfig:
    model = replace(_with_latent_attention(config, partial_rope=True), query_growth=query_growth_of(config))
    return _with_sparse_layers(model, config, router="softmax", files="stacked")


def _minimax_m2(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        router="sigmoid",
        names_apart=("w1", "w3", "w2"),
    )
    stored_names = {
        "mlp.gate.e_score_correction_bias": "block_sparse_moe.e_score_correction_bias",
        ".mlp.": ".block_sparse_moe.",
    }
    return with_experts(llama_like(config, partial_rope=True, qk_norm="all", stored_names=stored_names), moe)


def _glm4_moe(config: HFConfig) -> ModelConfig:
    model = llama_like(
        config,
        partial_rope=True,
        biased=("qkv",) if config.attention_bias else (),
        qk_norm="head" if config.use_qk_norm else None,
    )
    return _with_sparse_layers(model, config)


# In GGUF

# transformers gives the norms of the latent vectors this epsilon, whatever the model's is. llama.cpp has one for all.
_LATENT_EPS = 1e-6
# llama.cpp takes a model with this many layers for a Lite one, whose queries have no low-rank projection.
_LAYERS_OF_LITE = 26, 27


def _describe_dense_then_experts(model: Conversion) -> None:
    """Describes a model whose first layers are dense, and whose later ones have experts."""
    moe = describe_scaled_experts(model)
    moe_layers = model.config.moe_layers
    require(moe_layers[0] + len(moe_layers) == len(model.config.layers), "dense layers among those of experts")
    model.metadata |= {
        "leading_dense_block_count": sum(layer.moe is None for layer in model.config.layers),
        "expert_shared_count": moe.shared_size // moe.intermediate_size,
    }
    split_gate_and_up(model)


def _deepseek_v3_in_gguf(model: Conversion) -> None:
    config = model.config
    latent = mixer_of(model, LatentConfig)
    assert latent
    require(config.norm.eps == _LATENT_EPS, f"rms_norm_eps other than {_LATENT_EPS}")
    require(not latent.q_rank or len(config.layers) not in _LAYERS_OF_LITE, "q_lora_rank at this number of layers")
    describe_decoder(model, "deepseek2")
    describe_rope(model, scalings=("yarn",))
    if rope_settings(model)["rope_type"] == "yarn":
        _put_yarn_in_the_scores(model)
    _describe_dense_then_experts(model)
    _describe_latent_attention(model, latent)
    if not latent.interleaved:
        _interleave_rope(model, latent)
    model.allow_biases("exp_probs_b")
    model.untie_head()


def _put_yarn_in_the_scores(model: Conversion) -> None:
    """Sets the YaRN multiplier with which llama.cpp scales whole scores, and leaves RoPE's magnitude at one."""
    mscale_all_dim = rope_settings(model).get("mscale_all_dim") or 0
    require(
        mscale_all_dim and math.isclose(main_rope(model).scale, 1), "YaRN whose mscale and mscale_all_dim aren't equal"
    )
    model.metadata.pop("rope.scaling.attn_factor", None)
    model.metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * mscale_all_dim


def _describe_latent_attention(model: Conversion, latent: LatentConfig) -> None:
    """Describes multi-head latent attention (MLA).

    llama.cpp attends over the latent vectors, as one head, so it applies the two halves of `kv_b` apart.
    """
    model.metadata |= {
        "attention.q_lora_rank": latent.q_rank or 0,
        "attention.kv_lora_rank": latent.kv_rank,
        "attention.head_count_kv": 1,
        "attention.key_length": latent.kv_rank + latent.rope_dim,
        "attention.value_length": latent.kv_rank,
        "attention.key_length_mla": latent.plain_dim + latent.rope_dim,
        "attention.value_length_mla": latent.value_dim,
    }

    def key_half(by_head: Tensor) -> Tensor:
        return by_head[:, : latent.plain_dim].mT

    def value_half(by_head: Tensor) -> Tensor:
        return by_head[:, latent.plain_dim :]

    model.transform("attn_kv_b", lambda rows: rows.unflatten(0, (model.config.num_heads, -1)))
    model.split("attn_kv_b", {"attn_k_b": key_half, "attn_v_b": value_half})


def _interleave_rope(model: Conversion, latent: LatentConfig) -> None:
    """Reorders the rows that RoPE rotates, which are the last of each head, into adjacent pairs."""
    size = latent.rope_dim

    def interleave_head(rows: Tensor) -> Tensor:
        return torch.cat([rows[:-size], in_adjacent_pairs(rows[-size:], size)])

    def interleave_all_heads(rows: Tensor) -> Tensor:
        return torch.cat([interleave_head(head) for head in rows.chunk(model.config.num_heads)])

    model.transform("attn_kv_a_mqa", interleave_head)
    model.transform("attn_q(_b)?", interleave_all_heads)


def _glm4_moe_in_gguf(model: Conversion) -> None:
    describe_decoder(model, "glm4moe")
    describe_rope(model)
    _describe_dense_then_experts(model)
    model.rename({"ffn_norm": "post_attention_norm"})
    model.allow_biases("attn_[qkv]|exp_probs_b")


def _mistral4_in_gguf(model: Conversion) -> None:
    """llama.cpp's `mistral4` is its `deepseek2`, except that it assumes YaRN's `mscale` to be one."""
    _deepseek_v3_in_gguf(model)
    describe_query_growth(model)
    model.metadata["attention.temperature_length"] = model.metadata["rope.scaling.original_context_length"]


def _minimax_m2_in_gguf(model: Conversion) -> None:
    describe_decoder(model, "minimax-m2")
    describe_rope(model)
    describe_scaled_experts(model, has_shared=False)
    split_gate_and_up(model)
    model.allow_biases("exp_probs_b")
    model.untie_head()


FAMILIES: Families = {
    "deepseek_v3": Family(_deepseek_v3, _deepseek_v3_in_gguf),
    "glm4_moe": Family(_glm4_moe, _glm4_moe_in_gguf),
    "glm4_moe_lite": Family(_deepseek_v3, _deepseek_v3_in_gguf),
    "minimax_m2": Family(_minimax_m2, _minimax_m2_in_gguf),
    "mistral4": Family(_mistral4, _mistral4_in_gguf),
}
