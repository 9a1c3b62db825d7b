"""Turns a forest's positions into what the attention layers need of them: RoPE's tables, and the queries' scales."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.transfer import to_device
from sapwood._models.config import LatentConfig, LayerConfig, ModelConfig, RopeConfig
from sapwood._models.nn.attention import score_config
from sapwood._models.nn.sublayer import AttentionContext
from sapwood._models.vision.tower import axes_of_frequencies


class AttentionContexts:
    """Makes each kind of attention layer's `AttentionContext`, once for each pass."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._config = config
        self._dtype = dtype
        self._device = device
        self._constants: dict[tuple[float, ...], Tensor] = {}

    def maker(self, layer: LayerConfig, positions: Tensor | None) -> Callable[..., AttentionContext]:
        """Returns `AttentionContext` with those fields filled in that all layers with this config have in common."""
        assert positions is not None
        config = self._config
        rotation = self._rope_tables(layer, layer.rope, positions) if layer.rope else None
        query_scales = None
        if config.query_growth:
            beta, stride = config.query_growth
            log_strides = (positions[:, None, None] // stride).log1p()
            query_scales = (1 + beta * log_strides).to(self._dtype)
        scoring = score_config(config, self._constant)
        return partial(AttentionContext, scoring=scoring, rotation=rotation, query_scales=query_scales)

    def _rope_tables(self, layer: LayerConfig, rope: RopeConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns RoPE's cosines, [nodes, 1, head_dim], and its sines, [nodes, 1, frequencies].

        The cosines are padded with ones for the features that aren't rotated.
        """
        config = self._config
        if config.vision and positions.ndim == 2:  # each frequency follows the time, the row or the column
            axes = axes_of_frequencies(config.vision, len(rope.frequencies))
            positions = positions.index_select(1, self._constant(axes).long())
        else:
            positions = positions[:, None]
        angles = positions[:, None].float() * self._constant(rope.frequencies)
        cos = angles.cos() * rope.scale
        sin = angles.sin() * rope.scale
        head_dim = layer.mixer.rope_dim if isinstance(layer.mixer, LatentConfig) else config.heads_of(layer).dim
        unrotated = cos.new_ones(len(cos), 1, head_dim - 2 * len(rope.frequencies))
        return torch.cat([cos, cos, unrotated], dim=-1).to(self._dtype), sin.to(self._dtype)

    def _constant(self, values: tuple[float, ...]) -> Tensor:
        """Returns the values as an fp32 tensor on the device.

        They are copied there only once, since a CUDA graph can't hold a copy from memory that is then freed.
        """
        if values not in self._constants:
            self._constants[values] = to_device(np.array(values, np.float32), self._device)
        return self._constants[values]
