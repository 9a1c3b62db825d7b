"""Describes LFM2 and LFM3, which mix attention with gated short convolutions."""

import math
from dataclasses import replace
from typing import Any

from sapwood._models.config import ConvConfig, ModelConfig, MoEConfig, NormConfig
from sapwood._models.families.common import Families, Family, llama_like, with_experts
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import describe_rope
from sapwood._models.families.gguf.steps import (
    describe_decoder,
    describe_scaled_experts,
    mark_attention_layers,
    mixer_of,
    split_gate_and_up,
)
from sapwood._models.families.hf_config import HFConfig, Unsupported

_NAMES = {"attention_norm": "operator_norm", "mlp_norm": "ffn_norm", "norm": "embedding_norm"}
_NAMES |= {"mlp": "feed_forward", "moe": "feed_forward", "gate": "w1", "up": "w3", "down": "w2"}
_NAMES |= {"recurrent": "conv", "convolution": "conv"}
_LFM2_NAMES = _NAMES | {"o": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_LFM3_NAMES = _NAMES | {
    "attention_gate": "g_proj",
    "attention_after": "post_operator_norm",
    "mlp_after": "post_ffn_norm",
}


def _lfm(config: HFConfig, **differences: Any) -> ModelConfig:
    """Describes what all the LFM families share."""
    return llama_like(
        config,
        other_layers={"conv": ConvConfig(taps=config.conv_L_cache, bias=config.conv_bias)},
        norm=NormConfig(config.norm_eps),
        activation="silu",
        qk_norm="head",
        **differences,
    )


def _lfm2(config: HFConfig) -> ModelConfig:
    intermediate_size = config.intermediate_size
    # These are read even if the size isn't adjusted, since `HFConfig` refuses an unread, non-default field.
    multiplier = config.block_ffn_dim_multiplier
    multiple_of = config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        intermediate_size = int(2 * intermediate_size / 3)
        if multiplier is not None:
            intermediate_size = math.ceil(int(multiplier * intermediate_size) / multiple_of) * multiple_of
    return _lfm(config, intermediate_size=intermediate_size, names=_LFM2_NAMES)


def _lfm2_moe(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=config.norm_topk_prob,
        normalizing_eps=1e-6,
        router="sigmoid",
        scale=config.routed_scaling_factor,
        names_apart=("w1", "w3", "w2"),
    )
    stored_names = {"feed_forward.gate.e_score_correction_bias": "feed_forward.expert_bias"}
    model = _lfm(config, names=_LFM2_NAMES, stored_names=stored_names)
    num_dense_layers = config.num_dense_layers
    return with_experts(model, moe, lambda number: number >= num_dense_layers)


def _lfm3(config: HFConfig) -> ModelConfig:
    if config.attention_bias:
        raise Unsupported("attention_bias")
    model = _lfm(config, window=config.sliding_window, names=_LFM3_NAMES)
    return replace(
        model,
        attention_gate="head" if config.use_attention_gate else None,
        norm_places=("before", "after") if config.use_sandwich_norm else ("before",),
        stored_names={"self_attn.g_proj.": "self_attn.gate_proj."},
    )


# In GGUF


def _lfm2_in_gguf(model: Conversion, architecture: str = "lfm2") -> None:
    describe_decoder(model, architecture)
    mark_attention_layers(model)
    describe_rope(model)
    convolution = mixer_of(model, ConvConfig)
    assert convolution
    model.metadata["shortconv.l_cache"] = convolution.taps
    model.allow_biases("exp_probs_b")
    model.transform("ssm_conv1d", lambda weight: weight.squeeze(1))
    model.rename(
        {
            "ssm_in": "shortconv.in_proj",
            "ssm_conv1d": "shortconv.conv",
            "ssm_out": "shortconv.out_proj",
            "output_norm": "token_embd_norm",
        }
    )


def _lfm2_moe_in_gguf(model: Conversion) -> None:
    _lfm2_in_gguf(model, "lfm2moe")
    moe = describe_scaled_experts(model, has_shared=False)
    require(moe.normalized, "norm_topk_prob off")
    require(moe.scale == 1, "a routed_scaling_factor")
    model.metadata["leading_dense_block_count"] = model.config.moe_layers[0]
    split_gate_and_up(model)


FAMILIES: Families = {
    "lfm2": Family(_lfm2, _lfm2_in_gguf),
    "lfm2_moe": Family(_lfm2_moe, _lfm2_moe_in_gguf),
    "lfm3": Family(_lfm3),
}
