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
    padding: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
