"""Describes the Qwen families, from Qwen2 to Qwen3.5."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sapwood._models.config import DeltaNetConfig, ExpertFiles, ModelConfig, MoEConfig, MTPConfig, NormConfig
from sapwood._models.families.common import Families, Family, attention_biases, llama_like, with_experts
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import describe_rope, describe_sections
from sapwood._models.families.gguf.steps import (
    describe_decoder,
    describe_scan,
    describe_softmax_experts,
    mixer_of,
    period_of,
    split_gate_and_up,
    stay_within_window,
)
from sapwood._models.families.hf_config import HFConfig, Unsupported

_MTP_LAYERS = r"mtp\..*"  # the tensors of the multi-token prediction (MTP) layers
_MTP_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "post_norm.": "mtp.norm.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    "": "mtp.layers.0.",
}


def _qwen2(config: HFConfig) -> ModelConfig:
    return llama_like(config, window=config.sliding_window, biased=("qkv",))


def _qwen3(config: HFConfig) -> ModelConfig:
    """Describes Qwen3, and the language model of Qwen3-VL, whose three RoPE positions are all the same for text."""
    window = getattr(config, "sliding_window", None)
    return llama_like(config, window=window, biased=attention_biases(config), qk_norm="head")


def _sparse_layers(config: HFConfig) -> Callable[[int], bool]:
    """Returns a function that says whether the layer of a given number has experts."""
    dense_layers = config.mlp_only_layers or ()
    sparse_step = config.decoder_sparse_step

    def is_sparse(number: int) -> bool:
        return bool(config.num_experts) and number not in dense_layers and (number + 1) % sparse_step == 0

    return is_sparse


def _qwen3_moe(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=config.norm_topk_prob,
        projections=("gate", "up"),
    )
    return with_experts(_qwen3(config), moe, _sparse_layers(config))


def _qwen3_vl_moe(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, files="transposable")
    return with_experts(_qwen3(config), moe, _sparse_layers(config))


def qwen3_5(config: HFConfig, fused: bool = False, output_gate: str = "silu", **differences: Any) -> ModelConfig:
    """Describes Qwen3.5, which mixes gated attention with Gated DeltaNet.

    `fused` and `output_gate` are for the DeltaNet layers, and `differences` go to `llama_like`.
    """
    if config.hidden_act != "silu":
        raise Unsupported("hidden_act")
    delta_net = DeltaNetConfig(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        fused=fused,
        output_gate=output_gate,
    )
    model = llama_like(
        config,
        partial_rope=True,
        other_layers={"linear_attention": delta_net},
        intermediate_size=getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        norm=NormConfig(config.rms_norm_eps, offset=1.0),
        biased=attention_biases(config),
        qk_norm="head",
        gated_attention=True,
        names={"recurrent": "linear_attn", "shared_experts": "shared_expert"},
        carried=(_MTP_LAYERS, r"model\.visual\..*"),  # not trained, and exported as they came
        **differences,
    )
    attention_layer = next((layer for layer in model.layers if layer.attends), None)
    return replace(model, mtp=MTPConfig(attention_layer, _MTP_NAMES) if attention_layer else None)


def moe_with_shared_expert(config: HFConfig, normalized: bool, files: ExpertFiles) -> MoEConfig:
    """Returns the MoE of Qwen3-Next and later, whose shared expert has a gate."""
    return MoEConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=normalized,
        files=files,
        shared_size=config.shared_expert_intermediate_size,
        gates_shared=True,
    )


def _qwen3_5_moe(config: HFConfig) -> ModelConfig:
    model = qwen3_5(config)
    moe = moe_with_shared_expert(config, normalized=True, files="either")
    return with_experts(model, moe)


def _qwen3_next(config: HFConfig) -> ModelConfig:
    model = replace(qwen3_5(config, fused=True), carried=(_MTP_LAYERS,))
    moe = moe_with_shared_expert(config, normalized=config.norm_topk_prob, files="apart")
    return with_experts(model, moe, _sparse_layers(config))


# In GGUF


def _qwen_in_gguf(model: Conversion, architecture: str, biases: str = "") -> None:
    """Describes what all the Qwens share. `biases` is a regular expression for the modules that may have one."""
    describe_decoder(model, architecture)
    describe_rope(model)
    stay_within_window(model)
    model.allow_biases(biases)


def _qwen2_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen2", biases="attn_[qkv]")


def _qwen3_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen3")


def _qwen3_vl_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen3vl")
    describe_sections(model)


def _qwen3_moe_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen3moe")
    describe_softmax_experts(model)


def _qwen2_5_vl_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen2vl", biases="attn_[qkv]")
    describe_sections(model)


def _qwen3_vl_moe_in_gguf(model: Conversion) -> None:
    _qwen_in_gguf(model, "qwen3vlmoe")
    describe_sections(model)
    describe_softmax_experts(model)
    split_gate_and_up(model)


def _describe_deltanet_model(model: Conversion, architecture: str) -> DeltaNetConfig:
    """Describes a model that mixes attention with gated DeltaNet, and returns the DeltaNet layers' config."""
    deltanet = mixer_of(model, DeltaNetConfig)
    require(deltanet, "no layer of linear attention")
    assert deltanet
    require(deltanet.key_dim == deltanet.value_dim, "linear attention whose keys and values differ in size")
    _qwen_in_gguf(model, architecture, biases="ssm_dt")
    describe_scan(
        model,
        heads=deltanet.value_heads,
        head_dim=deltanet.value_dim,
        groups=deltanet.key_heads,
        state_size=deltanet.key_dim,
        taps=deltanet.taps,
    )
    model.metadata["full_attention_interval"] = period_of([layer.attends for layer in model.config.layers])
    model.rename({"ffn_norm": "post_attention_norm"})
    return deltanet


def _describe_experts_with_a_shared_one(model: Conversion) -> None:
    describe_softmax_experts(model)
    split_gate_and_up(model)
    model.transform("ffn_gate_inp_shexp", torch.flatten)


def _qwen3_next_in_gguf(model: Conversion) -> None:
    deltanet = _describe_deltanet_model(model, "qwen3next")
    _describe_experts_with_a_shared_one(model)
    value_rows = deltanet.value_heads // deltanet.key_heads * deltanet.value_dim  # for each key head
    sizes = [deltanet.key_dim, deltanet.key_dim, value_rows, value_rows]

    def split_qkvz(rows: Tensor) -> list[Tensor]:
        """Returns the rows of the queries, the keys, the values and the gates, from rows that go by key head."""
        by_head = rows.unflatten(0, (deltanet.key_heads, -1))
        return [part.flatten(0, 1) for part in by_head.split(sizes, dim=1)]

    def qkv_rows(rows: Tensor) -> Tensor:
        return torch.cat(split_qkvz(rows)[:3])

    def gate_rows(rows: Tensor) -> Tensor:
        return split_qkvz(rows)[3]

    model.split("ssm_in", {"attn_qkv": qkv_rows, "attn_gate": gate_rows})


def _qwen3_5_in_gguf(model: Conversion, architecture: str = "qwen35") -> None:
    deltanet = _describe_deltanet_model(model, architecture)
    describe_sections(model)
    first_value_row = 2 * deltanet.key_heads * deltanet.key_dim

    def reorder_value_heads(rows: Tensor) -> Tensor:
        """Reorders rows from [key heads, value heads for each, ...] to [value heads for each, key heads, ...].

        A key head's value heads stand together in transformers, and llama.cpp deals them out in turn.
        """
        grouped = rows.unflatten(0, (deltanet.key_heads, deltanet.value_heads // deltanet.key_heads, -1))
        return grouped.transpose(0, 1).flatten(0, 2)

    def reorder_values_in_qkv(rows: Tensor) -> Tensor:
        return torch.cat([rows[:first_value_row], reorder_value_heads(rows[first_value_row:])])

    model.transform("attn_qkv|ssm_conv1d", reorder_values_in_qkv)
    model.transform("attn_gate|ssm_(alpha|beta|a|dt)", reorder_value_heads)
    model.transform("ssm_out", lambda weight: reorder_value_heads(weight.T).T)


def _qwen3_5_moe_in_gguf(model: Conversion) -> None:
    _qwen3_5_in_gguf(model, "qwen35moe")
    _describe_experts_with_a_shared_one(model)


FAMILIES: Families = {
    "qwen2": Family(_qwen2, _qwen2_in_gguf),
    "qwen2_5_vl_text": Family(_qwen2, _qwen2_5_vl_in_gguf),
    "qwen3": Family(_qwen3, _qwen3_in_gguf),
    "qwen3_vl_text": Family(_qwen3, _qwen3_vl_in_gguf),
    "qwen3_moe": Family(_qwen3_moe, _qwen3_moe_in_gguf),
    "qwen3_vl_moe_text": Family(_qwen3_vl_moe, _qwen3_vl_moe_in_gguf),
    "qwen3_next": Family(_qwen3_next, _qwen3_next_in_gguf),
    "qwen3_5_text": Family(qwen3_5, _qwen3_5_in_gguf),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, _qwen3_5_moe_in_gguf),
}
