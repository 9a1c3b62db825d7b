"""Everything that decides the decoder's arithmetic, and what its modules are called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# By role, Hugging Face's name for each of Llama's modules. A family gives those of its own that differ.
LLAMA_NAMES = {
    "trunk": "model",
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{role: f"{role}_proj" for role in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down", "in", "out")},
    **{f"expert_{role}": f"{role}_proj" for role in ("gate", "up", "gate_up", "down")},
    "moe": "mlp",
    "router": "gate",
    "mixer_norm": "norm",
    "convolution": "conv1d",
}
INLINE = ""  # as a module's name: its children stand directly in its owner
ExpertFiles = Literal["apart", "stacked", "transposed"]  # a tensor for each expert, or one for all, perhaps transposed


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
    normalized: bool = True  # whether a node's chosen experts' weights sum to one
    projections: tuple[str, ...] = ("gate_up",)  # as in `ModelConfig.mlp`
    files: ExpertFiles = "apart"
    router: Literal["softmax", "sigmoid", "scaled"] = "softmax"
    groups: tuple[int, int] = (1, 1)  # of experts: how many there are, and how many a node may choose from
    scale: float = 1.0  # of the chosen experts' weights
    biased: bool = False  # the router and the experts
    clamp: tuple[float, float] | None = None  # the limit and the sharpness of gpt-oss's SwiGLU
    shared_size: int = 0  # of an expert that every node goes through
    gates_shared: bool = False
    latent_size: int | None = None  # that the experts take and give, in place of the hidden size


@dataclass(frozen=True)
class AttentionConfig:
    """How a layer's attention differs from the model's."""

    head_dim: int | None = None
    num_kv_heads: int | None = None
    keys: Literal["own", "gives", "takes"] = "own"  # and values: to later layers of the same window, or from earlier
    values_are_keys: bool = False  # before their norms


@dataclass(frozen=True)
class LatentConfig:
    """DeepSeek's latent attention."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int  # of a head's query and key, apart from what RoPE turns
    rope_dim: int
    value_dim: int
    interleaved: bool  # RoPE turns neighbouring features, not the two halves


@dataclass(frozen=True)
class DeltaNetConfig:
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    fused: bool  # two projections whose outputs go by key head, in place of four


@dataclass(frozen=True)
class MambaConfig:
    """Mamba-2."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int
    step_limits: tuple[float, ...]
    conv_bias: bool
    bias: bool


@dataclass(frozen=True)
class ConvConfig:
    """LFM2's gated short convolution."""

    taps: int
    bias: bool


MixerConfig = AttentionConfig | LatentConfig | DeltaNetConfig | MambaConfig | ConvConfig


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rope: RopeConfig | None = None
    window: int | None = None  # a query sees this many positions, its own among them
    moe: MoEConfig | None = None
    mixer: MixerConfig | None = AttentionConfig()
    mlp_size: int | None = None  # of the dense MLP. By default the model's, or none beside experts.

    @property
    def attends(self) -> bool:
        return isinstance(self.mixer, AttentionConfig | LatentConfig)

    @property
    def gives_keys(self) -> bool:
        return isinstance(self.mixer, AttentionConfig) and self.mixer.keys == "gives"

    @property
    def takes_keys(self) -> bool:
        return isinstance(self.mixer, AttentionConfig) and self.mixer.keys == "takes"

    @property
    def is_recurrent(self) -> bool:
        return self.mixer is not None and not self.attends


@dataclass(frozen=True)
class NormConfig:
    """All of a model's norms are of one kind."""

    eps: float
    centres: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False
    offset: float = 0.0  # added to the weight


@dataclass(frozen=True)
class VisionConfig:
    """How images enter a multimodal model."""

    tower: tuple[str, ...]  # transformers' modules, by their names in the whole model
    projector: tuple[str, ...]  # the same; they may lie within the tower
    patches_per_token: int
    tower_size: tuple[int, int]  # its layers, and their hidden size
    two_way: Literal["none", "sliding", "all"] = "none"  # the layers in which an image's tokens see each other
    rope_sections: tuple[int, ...] = ()  # the frequencies that turn with an image's time, rows and columns
    deep_layers: int = 0  # the first layers, after each of which further features are added


class Heads(NamedTuple):
    """As a layer's attention kernel sees them."""

    queries: int
    keys: int
    dim: int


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
    qkv_by_head: bool = False  # a fused projection gives each head's three parts together
    mlp: tuple[str, ...] = ("gate", "up")  # or fused, as ("gate_up",); or with no gate, as ("up",)
    biased: tuple[str, ...] = ()  # which of "qkv", "o" and "mlp" have biases
    transposed: bool = False  # weights are [inputs, outputs]
    qk_norm: str | None = None  # over each "head", or "all" heads together
    v_norm: bool = False  # over each head, with no weight
    qkv_limit: float | None = None
    gated_attention: bool = False  # each query comes with a gate for its head's output
    sinks: bool = False
    query_growth: tuple[float, int] | None = (
        None  # with the log of the position: its rate, and the positions in a stride
    )
    score_scale: float | None = None  # by default, one over the root of head_dim
    score_cap: float = 0.0
    logit_cap: float = 0.0
    logit_scale: float = 1.0
    labels: int = 0  # of a scoring head, which stands in place of the language model's
    alibi_slopes: tuple[float, ...] = ()
    learned_positions: int = 0
    embedding_scale: float = 1.0
    per_layer_table: tuple[int, int] | None = None  # a further embedding for each layer: its rows, and its size
    parallel_residual: bool = False  # the MLP takes the block's input, not the mixer's result
    residual_scale: float = 1.0  # of what each sublayer adds
    scales_blocks: bool = False  # each block's output is multiplied by a stored number
    pad_token_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    names: Mapping[str, str] = field(default_factory=dict)
    stored_names: Mapping[str, str] = field(default_factory=dict)  # parts of names, and what the files have instead
    carried: tuple[str, ...] = ()  # patterns for stored tensors that aren't trained, and are exported as they came
    unadapted: tuple[str, ...] = ()  # projections on which PEFT refuses an adapter
    vision: VisionConfig | None = None  # if it is to be given images

    @property
    def has_experts(self) -> bool:
        return any(layer.moe for layer in self.layers)

    @property
    def moe_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if layer.moe]

    @property
    def num_experts(self) -> int:
        """In each layer that has any."""
        return next((layer.moe.num_experts for layer in self.layers if layer.moe), 0)

    @property
    def balances_by_bias(self) -> bool:
        return any(layer.moe and layer.moe.router == "sigmoid" for layer in self.layers)

    @property
    def has_scans(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetConfig | MambaConfig) for layer in self.layers)

    @property
    def deep_layers(self) -> int:
        return min(self.vision.deep_layers, len(self.layers)) if self.vision else 0

    def is_two_way(self, layer: LayerConfig) -> bool:
        """Whether an image's tokens see each other there."""
        two_way = self.vision.two_way if self.vision else "none"
        return two_way == "all" or (two_way == "sliding" and layer.window is not None)

    def heads_of(self, layer: LayerConfig) -> Heads:
        mixer = layer.mixer
        if isinstance(mixer, LatentConfig):
            return Heads(self.num_heads, self.num_heads, max(mixer.plain_dim + mixer.rope_dim, mixer.value_dim))
        assert isinstance(mixer, AttentionConfig)
        return Heads(self.num_heads, mixer.num_kv_heads or self.num_kv_heads, mixer.head_dim or self.head_dim)

    def name_of(self, role: str) -> str:
        return self.names.get(role, LLAMA_NAMES.get(role, role))
