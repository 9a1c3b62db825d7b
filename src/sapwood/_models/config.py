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
class RopeConfig:
    """Rotary position embeddings, with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of features that turns
    scale: float = 1.0


@dataclass(frozen=True)
class MoEConfig:
    """A layer's mixture of experts."""

    num_experts: int
    top_k: int
    intermediate_size: int
    normalized: bool  # whether a node's chosen experts' weights sum to one


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rope: RopeConfig | None = None
    window: int | None = None  # a query sees this many positions, its own among them
    moe: MoEConfig | None = None


@dataclass(frozen=True)
class NormConfig:
    """All of a model's norms are of one kind."""

    eps: float
    centres: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False
    offset: float = 0.0  # added to the weight


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    tie_word_embeddings: bool
    norm: NormConfig
    init_std: float
    activation: str = "silu"
    norm_places: tuple[str, ...] = ("before",)  # each sublayer: "before", "after", or both
    qkv: tuple[str, ...] = ("q", "k", "v")  # or fused, as ("qkv",)
    mlp: tuple[str, ...] = ("gate", "up")  # or fused, as ("gate_up",); or with no gate, as ("up",)
    biased: tuple[str, ...] = ()  # which of "qkv", "o" and "mlp" have biases
    transposed: bool = False  # weights are [inputs, outputs]
    qk_norm: str | None = None  # over each "head", or "all" heads together
    qkv_limit: float | None = None
    score_scale: float | None = None  # by default, one over the root of head_dim
    score_cap: float = 0.0
    logit_cap: float = 0.0
    alibi_slopes: tuple[float, ...] = ()
    learned_positions: int = 0
    embedding_scale: float = 1.0
    pad_token_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    names: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_experts(self) -> bool:
        return any(layer.moe for layer in self.layers)

    def name_of(self, role: str) -> str:
        return self.names.get(role) or LLAMA_NAMES.get(role, role)
