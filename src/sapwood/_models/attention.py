"""Grouped-query attention over a forest, with the variations that `ModelConfig` can describe."""

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.pointwise import rotate
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.transfer import to_device
from sapwood._models.config import LayerConfig, ModelConfig
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.factory import ModuleFactory
from sapwood._models.layers import Projection
from sapwood._models.sublayer import LayerContext, Mixer, select


def score_config(config: ModelConfig, device: torch.device) -> ScoreConfig:
    slopes = to_device(np.array(config.alibi_slopes, np.float32), device) if config.alibi_slopes else None
    return ScoreConfig(config.score_scale or config.head_dim**-0.5, config.score_cap, slopes)


def fused_kernel(config: ModelConfig) -> str:
    """Only FlexAttention can change the scores."""
    return "flex" if config.score_cap or config.alibi_slopes else "flash"


class Attention(Mixer):
    """The projections, norms and RoPE around whichever kernel the context brings."""

    def __init__(self, make: ModuleFactory, layer: LayerConfig) -> None:
        super().__init__(config := make.config)
        is_split = make.execution.tensor.splits_attention
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self._sizes, self._has_rope = (q_size, kv_size, kv_size), layer.rope is not None
        outputs = {"q": q_size, "k": kv_size, "v": kv_size, "qkv": q_size + 2 * kv_size}
        for role in config.qkv:
            bias = "qkv" in config.biased
            self.add(role, make.projection(role, config.hidden_size, outputs[role], bias, "colwise", is_split))
        self.add("o", make.projection("o", q_size, config.hidden_size, "o" in config.biased, "rowwise", is_split))
        if config.qk_norm:
            self.add("q_norm", make.norm(q_size if config.qk_norm == "all" else config.head_dim))
            self.add("k_norm", make.norm(kv_size if config.qk_norm == "all" else config.head_dim))

    @property
    def colwise(self) -> list[Projection]:
        return [self.child(role) for role in self.config.qkv]

    @property
    def rowwise(self) -> list[Projection]:
        return [self.child("o")]

    def can_split(self, ranks: int) -> bool:
        config = self.config
        return config.num_kv_heads % ranks == 0 and len(config.qkv) == 3 and config.qk_norm != "all"

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        noise, limit = context.attention_noise, self.config.qkv_limit
        parts = [projection(hidden, noise) for projection in self.colwise]
        if limit:
            parts = [part.clamp(-limit, limit) for part in parts]
        q, k, v = parts if len(parts) == 3 else parts[0].split(self._sizes, dim=1)
        q, k, v = self._normed_heads("q_norm", q), self._normed_heads("k_norm", k), self._heads(v)
        if context.rotation is not None:
            q, k = rotate(q, *context.rotation), rotate(k, *context.rotation)
        mixed = context.kernel(q, k, v, context.scoring).flatten(1)
        return self.child("o")(select(rows, mixed), select(rows, noise))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.config.head_dim))

    def _normed_heads(self, role: str, x: Tensor) -> Tensor:
        if self.config.qk_norm == "all":
            return self._heads(self.normalize(role, x))
        return self.normalize(role, self._heads(x))

    def flops_per_key(self, needs_grad: bool) -> int:
        """Two matmuls forward, and four more backward."""
        return (12 if needs_grad else 4) * self.config.num_heads * self.config.head_dim

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        config, is_split = self.config, sizes.splits[0]
        rows, ranks = sizes.within(is_split)
        q_row, kv_row, _ = (size / ranks * sizes.itemsize for size in self._sizes)
        queries, keys_and_values = rows * q_row, 2 * sizes.nodes * kv_row
        output = rows * (q_row + 4 * config.num_heads / ranks)  # with each head's log-sum-exp
        # A norm saves q and k as they were before it, and a view of a fused projection keeps them alive.
        earlier_copies = bool(config.qk_norm) + (len(config.qkv) == 1 and self._has_rope)
        by_kernel = queries + keys_and_values + output + earlier_copies * rows * (q_row + kv_row)
        by_projections, matmul_results = self._projection_memory(sizes, is_split, saves_inner=False)
        working = 2 * queries + keys_and_values + sizes.gathered_hidden
        return SublayerMemory(by_projections + by_kernel, matmul_results + output, working)
