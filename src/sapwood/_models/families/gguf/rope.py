"""Describes a model's RoPE in llama.cpp's terms: its metadata, its frequency factors and its order of rows."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood._console import warn
from sapwood._models.config import RopeConfig
from sapwood._models.families.gguf.conversion import Conversion, require

_MAX_FREQUENCY_FACTOR = 1e30  # stands in for the infinite factor of a pair that doesn't rotate
_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}


def rope_settings(model: Conversion, layer_type: str = "full_attention") -> Mapping[str, Any]:
    """Returns transformers' RoPE parameters for one type of layer, or the model's only ones."""
    return model.rope_parameters.get(layer_type, model.rope_parameters)


def main_rope(model: Conversion) -> RopeConfig:
    """Returns the RoPE of the layers without a sliding window, or that of the sliding layers if there are no others."""
    by_window = {layer.window: layer.rope for layer in model.config.layers if layer.rope}
    return by_window.get(None) or next(iter(by_window.values()))


def describe_rope(model: Conversion, scalings: Collection[str] = ("linear", "yarn"), factors: bool = False) -> None:
    """Adds RoPE's base, size and scaling to the metadata.

    `scalings` are the RoPE types that the architecture computes itself. With `factors`, it also takes a tensor of
    factors for the frequencies.
    """
    settings = rope_settings(model)
    rope = main_rope(model)
    rope_type = settings["rope_type"]
    base = float(settings["rope_theta"])
    model.metadata |= {"rope.freq_base": base, "rope.dimension_count": 2 * len(rope.frequencies)}
    if rope_type == "default":
        return
    if factors and rope.scale == 1:
        add_frequency_factors(model)
        return
    require(rope_type in scalings, f"{rope_type} RoPE")
    original_context = settings.get("original_max_position_embeddings", model.context)
    factor = float(settings["factor"] or model.context / original_context)
    model.metadata |= {
        "rope.scaling.type": rope_type,
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context,
    }
    if rope_type == "yarn":
        _describe_yarn(model, factor)


def _describe_yarn(model: Conversion, factor: float) -> None:
    settings = rope_settings(model)
    for key, usual in _YARN_BETAS.items():
        require((settings.get(key) or usual) == usual, f"YaRN's {key} other than {usual}")
    if not settings.get("truncate", True):  # as in the published gpt-oss
        warn("llama.cpp rounds the ends of YaRN's ramp, which this model doesn't, so its results differ slightly.")
    require(factor >= 1, "a YaRN factor below 1")
    usual_attention_factor = 1 + 0.1 * math.log(factor)
    extra_factor = main_rope(model).scale / usual_attention_factor
    if not math.isclose(extra_factor, 1):
        model.metadata["rope.scaling.attn_factor"] = extra_factor


def add_frequency_factors(model: Conversion) -> None:
    """Adds the tensor of factors by which llama.cpp divides plain RoPE's frequencies to get the model's."""
    frequencies = torch.tensor(main_rope(model).frequencies, dtype=torch.float64)
    exponents = torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies)
    plain_frequencies = rope_settings(model)["rope_theta"] ** -exponents
    model.constants["rope_freqs.weight"] = (plain_frequencies / frequencies).clamp(max=_MAX_FREQUENCY_FACTOR).float()


def describe_plain_sliding_rope(model: Conversion) -> None:
    """Adds the sliding layers' RoPE base, for an architecture in which they have their own, and no scaling."""
    settings = rope_settings(model, "sliding_attention")
    require(settings["rope_type"] == "default", f"{settings['rope_type']} RoPE in its sliding layers")
    model.metadata["rope.freq_base_swa"] = float(settings["rope_theta"])


def describe_sections(model: Conversion) -> None:
    """Adds the sections of multimodal RoPE to the metadata.

    Multimodal RoPE deals its pairs out in turn to three axes, and text has one position on all of them. The sections
    are even whatever the config says, since llama.cpp doesn't rotate a pair once its axis has run out.
    """
    pairs = len(main_rope(model).frequencies)
    pairs_per_axis = [len(range(axis, pairs, 3)) for axis in range(3)]
    model.metadata["rope.dimension_sections"] = [*pairs_per_axis, 0]


def in_adjacent_pairs(rows: Tensor, size: int) -> Tensor:
    """Returns the rows reordered so that the two of each RoPE pair are adjacent.

    Hugging Face's RoPE pairs the two halves of every `size` rows. Some of llama.cpp's architectures pair neighbours.
    """
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def interleave_queries_and_keys(model: Conversion) -> None:
    """Reorders the query and key projections, for an architecture whose RoPE pairs neighbouring rows."""
    model.transform("attn_[qk]", lambda rows: in_adjacent_pairs(rows, model.config.head_dim))
