"""Everything that decides the decoder's arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of features that turns
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    rope: Rope | None
    window: int | None = None  # a query sees this many positions, its own among them


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    groups: int  # key and value heads
    head_width: int
    layers: tuple[Layer, ...]
    tied: bool
    norm_eps: float
    init_std: float
    activation: str = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def splits_attention(self, ranks: int) -> bool:
        """Whether tensor parallelism can give each rank the same number of whole heads."""
        return self.groups % ranks == 0

    def splits_mlp(self, ranks: int) -> bool:
        return self.mlp_width >= ranks * ranks  # pieces may be uneven, but none may be empty
