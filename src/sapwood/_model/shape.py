"""Everything that decides the decoder's arithmetic, and what its modules are called."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# By role, Hugging Face's name for each of Llama's modules. A family gives those of its own that differ.
LLAMA_NAMES = {
    "trunk": "model",
    "embedding": "embed_tokens",
    "blocks": "layers",
    "norm": "norm",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{role: f"{role}_proj" for role in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")},
    "router": "gate",
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of features that turns
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    normalized: bool  # whether a node's chosen experts' weights sum to one


@dataclass(frozen=True)
class Layer:
    rope: Rope | None = None
    window: int | None = None  # a query sees this many positions, its own among them
    experts: Experts | None = None


@dataclass(frozen=True)
class Norm:
    eps: float
    centres: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False
    offset: float = 0.0  # added to the weight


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
    norm: Norm
    init_std: float
    activation: str = "silu"
    norm_places: tuple[str, ...] = ("before",)  # each sublayer: "before", "after", or both
    qkv: tuple[str, ...] = ("q", "k", "v")  # or fused, as ("qkv",)
    mlp: tuple[str, ...] = ("gate", "up")  # or fused, as ("gate_up",); or with no gate, as ("up",)
    biased: tuple[str, ...] = ()  # which of "qkv", "o" and "mlp" have biases
    transposed: bool = False  # weights are [inputs, outputs]
    qk_norm: str | None = None  # over each "head", or "all" heads together
    qkv_limit: float | None = None
    score_scale: float | None = None  # by default, one over the root of the head's width
    score_cap: float = 0.0
    logit_cap: float = 0.0
    slopes: tuple[float, ...] = ()  # ALiBi's
    positions: int = 0  # that have a learned embedding
    embedding_scale: float = 1.0
    padding: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    names: Mapping[str, str] = field(default_factory=dict)

    def name_of(self, role: str) -> str:
        return self.names.get(role) or LLAMA_NAMES.get(role, role)
