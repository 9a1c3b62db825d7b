"""Qwen, from 2 to 3.5."""

import torch
from torch import Tensor

from sapwood._export.gguf.architectures.common import (
    Architectures,
    describe_decoder,
    describe_scan,
    describe_softmax_experts,
    mixer_of,
    period_of,
    split_gate_and_up,
    stay_within_window,
)
from sapwood._export.gguf.conversion import Conversion, require
from sapwood._export.gguf.rope import describe_rope, describe_sections
from sapwood._models.config import DeltaNetConfig


def _qwen(model: Conversion, architecture: str, biases: str = "") -> None:
    describe_decoder(model, architecture)
    describe_rope(model)
    stay_within_window(model)
    model.allow_biases(biases)


def _qwen2(model: Conversion) -> None:
    _qwen(model, "qwen2", biases="attn_[qkv]")


def _qwen3(model: Conversion) -> None:
    _qwen(model, "qwen3")


def _qwen3_vl(model: Conversion) -> None:
    _qwen(model, "qwen3vl")
    describe_sections(model)


def _qwen3_moe(model: Conversion) -> None:
    _qwen(model, "qwen3moe")
    describe_softmax_experts(model)


def _with_deltanet(model: Conversion, architecture: str) -> DeltaNetConfig:
    own, layers = mixer_of(model, DeltaNetConfig), model.config.layers
    require(own, "no layer of linear attention")
    assert own
    require(own.key_dim == own.value_dim, "linear attention whose keys and values differ in size")
    _qwen(model, architecture, biases="ssm_dt")
    describe_scan(
        model,
        heads=own.value_heads,
        head_dim=own.value_dim,
        groups=own.key_heads,
        state_size=own.key_dim,
        taps=own.taps,
    )
    model.metadata["full_attention_interval"] = period_of([layer.attends for layer in layers])
    model.rename({"ffn_norm": "post_attention_norm"})
    return own


def _describe_experts_with_a_shared_one(model: Conversion) -> None:
    describe_softmax_experts(model)
    split_gate_and_up(model)
    model.transform("ffn_gate_inp_shexp", torch.flatten)


def _qwen3_next(model: Conversion) -> None:
    own = _with_deltanet(model, "qwen3next")
    _describe_experts_with_a_shared_one(model)
    values = own.value_heads // own.key_heads * own.value_dim

    def parts(rows: Tensor) -> list[Tensor]:
        """Queries, keys, values and gates, from rows that go by key head."""
        by_head = rows.unflatten(0, (own.key_heads, -1))
        return [part.flatten(0, 1) for part in by_head.split([own.key_dim, own.key_dim, values, values], dim=1)]

    model.split(
        "ssm_in", {"attn_qkv": lambda rows: torch.cat(parts(rows)[:3]), "attn_gate": lambda rows: parts(rows)[3]}
    )


def _qwen3_5(model: Conversion, architecture: str = "qwen35") -> None:
    own = _with_deltanet(model, architecture)
    describe_sections(model)
    first_value = 2 * own.key_heads * own.key_dim

    def in_turn(rows: Tensor) -> Tensor:
        """A key head's value heads stand together in transformers, and llama.cpp deals them out in turn."""
        grouped = rows.unflatten(0, (own.key_heads, own.value_heads // own.key_heads, -1))
        return grouped.transpose(0, 1).flatten(0, 2)

    model.transform("attn_qkv|ssm_conv1d", lambda rows: torch.cat([rows[:first_value], in_turn(rows[first_value:])]))
    model.transform("attn_gate|ssm_(alpha|beta|a|dt)", in_turn)
    model.transform("ssm_out", lambda weight: in_turn(weight.T).T)


def _qwen3_5_moe(model: Conversion) -> None:
    _qwen3_5(model, "qwen35moe")
    _describe_experts_with_a_shared_one(model)


ARCHITECTURES: Architectures = {
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_vl_text": _qwen3_vl,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe,
}
