"""RoPE in llama.cpp's terms."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood._console import warn
from sapwood._export.gguf.conversion import Conversion, require
from sapwood._models.config import RopeConfig

_STILL = 1e30  # what the frequency of a pair that doesn't turn is divided by
_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}


def rope_settings(model: Conversion, layer_type: str = "full_attention") -> Mapping[str, Any]:
    return model.rope_parameters.get(layer_type, model.rope_parameters)


def main_rope(model: Conversion) -> RopeConfig:
    """That of the layers without a window, if there are any."""
    by_window = {layer.window: layer.rope for layer in model.config.layers if layer.rope}
    return by_window.get(None) or next(iter(by_window.values()))


def describe_rope(model: Conversion, scalings: Collection[str] = ("linear", "yarn"), factors: bool = False) -> None:
    """`scalings` are those that the architecture computes. With `factors`, it also takes frequencies as a tensor."""
    settings, rope = rope_settings(model), main_rope(model)
    kind, base = settings["rope_type"], float(settings["rope_theta"])
    model.metadata |= {"rope.freq_base": base, "rope.dimension_count": 2 * len(rope.frequencies)}
    if kind == "default":
        return
    if factors and rope.scale == 1:
        add_frequency_factors(model)
        return
    require(kind in scalings, f"{kind} RoPE")
    original = settings.get("original_max_position_embeddings", model.context)
    factor = float(settings["factor"] or model.context / original)
    model.metadata |= {
        "rope.scaling.type": kind,
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }
    if kind == "yarn":
        _describe_yarn(model, factor)


def _describe_yarn(model: Conversion, factor: float) -> None:
    settings = rope_settings(model)
    for key, usual in _YARN_BETAS.items():
        require((settings.get(key) or usual) == usual, f"YaRN's {key} other than {usual}")
    if not settings.get("truncate", True):  # as in the published gpt-oss
        warn("llama.cpp rounds the ends of YaRN's ramp, which this model doesn't, so its results differ slightly.")
    require(factor >= 1, "a YaRN factor below 1")
    beyond_usual = main_rope(model).scale / (1 + 0.1 * math.log(factor))
    if not math.isclose(beyond_usual, 1):
        model.metadata["rope.scaling.attn_factor"] = beyond_usual


def add_frequency_factors(model: Conversion) -> None:
    """What each of plain RoPE's frequencies is divided by."""
    frequencies = torch.tensor(main_rope(model).frequencies, dtype=torch.float64)
    exponents = torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies)
    plain = rope_settings(model)["rope_theta"] ** -exponents
    model.constants["rope_freqs.weight"] = (plain / frequencies).clamp(max=_STILL).float()


def describe_plain_sliding_rope(model: Conversion) -> None:
    """For an architecture whose layers with a window have a base of their own, and no scaling."""
    settings = rope_settings(model, "sliding_attention")
    require(settings["rope_type"] == "default", f"{settings['rope_type']} RoPE in its sliding layers")
    model.metadata["rope.freq_base_swa"] = float(settings["rope_theta"])


def describe_sections(model: Conversion) -> None:
    """Multimodal RoPE deals its pairs out in turn to three axes, and text has one position on all of them.

    The sections are even whatever the config says, since llama.cpp leaves a pair still once its axis has run out.
    """
    pairs = len(main_rope(model).frequencies)
    model.metadata["rope.dimension_sections"] = [*(len(range(axis, pairs, 3)) for axis in range(3)), 0]


def in_adjacent_pairs(rows: Tensor, size: int) -> Tensor:
    """Hugging Face's RoPE pairs the two halves of every `size` rows. Some of llama.cpp's pair neighbours."""
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def turn_neighbours(model: Conversion) -> None:
    model.transform("attn_[qk]", lambda rows: in_adjacent_pairs(rows, model.config.head_dim))
