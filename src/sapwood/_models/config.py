"""Defines `ModelConfig`: everything that decides the decoder's arithmetic, and what its modules are called.

A module's "role" is the name by which Sapwood's code knows it, such as "q", whatever a family's checkpoints call it.
A layer's "mixer" is its attention or recurrent sublayer. A "node" is a token of a microbatch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# Maps each role to Hugging Face's name for that module in Llama. A family lists only the names that differ.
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

# A module with this name has no level of its own: its children are registered directly in its parent.
INLINE = ""

# How a checkpoint stores experts: a tensor for each expert, or one tensor for all, which may be transposed.
# "either" is stacked, in a family for which transformers also reads a tensor for each expert.
# "transposable" is transposed unless it has the model's own shape, which is how transformers saves it again.
ExpertFiles = Literal["apart", "stacked", "either", "transposed", "transposable"]


@dataclass(frozen=True)
class RopeConfig:
    """The settings of rotary position embeddings, with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of features that is rotated
    scale: float = 1.0


@dataclass(frozen=True)
class MoEConfig:
    """The settings of a layer's mixture of experts."""

    num_experts: int
    top_k: int
    intermediate_size: int
    normalized: bool = True  # whether a node's chosen experts' weights sum to one
    normalizing_eps: float = 1e-20  # is added to their sum, under a sigmoid router
    projections: tuple[str, ...] = ("gate_up",)  # as in `ModelConfig.mlp`
    files: ExpertFiles = "apart"
    # The names of an expert's gate, up and down projections, in files that hold each expert apart.
    names_apart: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: Literal["softmax", "sigmoid", "scaled"] = "softmax"
    groups: tuple[int, int] = (1, 1)  # how many groups of experts there are, and how many a node may choose from
    scale: float = 1.0  # multiplies the chosen experts' weights
    biased: bool = False  # whether the router and the experts have biases
    clamp: tuple[float, float] | None = None  # the limit and the sharpness of gpt-oss's SwiGLU
    shared_size: int = 0  # the intermediate size of the shared expert, which every node goes through
    gates_shared: bool = False  # whether a sigmoid gate scales the shared expert's output
    latent_size: int | None = None  # the size of the experts' input and output, in place of the hidden size


@dataclass(frozen=True)
class IndexerConfig:
    """The settings of indexed attention, in which a query sees only the groups of keys that an indexer rates best."""

    heads: int
    head_dim: int
    budget: int  # the most keys in the groups that a query chooses
    group_size: int

    @property
    def dense_length(self) -> int:
        """Returns the length of the longest sequence in which every query still sees all its keys."""
        return self.budget + self.group_size - 1


@dataclass(frozen=True)
class AttentionConfig:
    """The settings in which one layer's attention differs from the model's."""

    head_dim: int | None = None
    num_kv_heads: int | None = None
    # KV sharing: a layer "gives" its keys and values to later layers of the same window, which "take" them.
    keys: Literal["own", "gives", "takes"] = "own"
    values_are_keys: bool = False  # one projection makes both, before their norms
    indexer: IndexerConfig | None = None


@dataclass(frozen=True)
class LatentConfig:
    """The settings of DeepSeek's multi-head latent attention (MLA)."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int  # the size of the part of a head's query and key that RoPE doesn't rotate
    rope_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs neighbouring features, not the two halves


@dataclass(frozen=True)
class DeltaNetConfig:
    """The settings of a gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size
    fused: bool  # two input projections whose outputs are grouped by key head, in place of four
    output_gate: str = "silu"  # the activation of the gate on its output


@dataclass(frozen=True)
class MambaConfig:
    """The settings of a Mamba-2 layer."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int  # the convolution's kernel size
    step_limits: tuple[float, ...]  # the time step is clamped to this range
    conv_bias: bool
    bias: bool


@dataclass(frozen=True)
class ConvConfig:
    """The settings of LFM2's gated short convolution."""

    taps: int  # the kernel size
    bias: bool


MixerConfig = AttentionConfig | LatentConfig | DeltaNetConfig | MambaConfig | ConvConfig


@dataclass(frozen=True)
class LayerConfig:
    """The settings that may differ from one layer to the next."""

    rope: RopeConfig | None = None
    window: int | None = None  # a query sees this many positions, its own among them
    moe: MoEConfig | None = None
    mixer: MixerConfig | None = AttentionConfig()
    mlp_size: int | None = None  # the dense MLP's intermediate size; by default the model's, or no MLP beside experts
    takes_ngrams: bool = False  # whether n-gram embeddings are added to its input

    @property
    def attends(self) -> bool:
        """Returns whether the layer's mixer is some form of attention."""
        return isinstance(self.mixer, AttentionConfig | LatentConfig)

    @property
    def gives_keys(self) -> bool:
        """Returns whether later layers reuse this layer's keys and values."""
        return isinstance(self.mixer, AttentionConfig) and self.mixer.keys == "gives"

    @property
    def takes_keys(self) -> bool:
        """Returns whether the layer reuses an earlier layer's keys and values."""
        return isinstance(self.mixer, AttentionConfig) and self.mixer.keys == "takes"

    @property
    def indexer(self) -> IndexerConfig | None:
        """Returns the settings of the layer's indexer, if it has indexed attention."""
        return self.mixer.indexer if isinstance(self.mixer, AttentionConfig) else None

    @property
    def is_recurrent(self) -> bool:
        """Returns whether the layer's mixer is a recurrence or a convolution."""
        return self.mixer is not None and not self.attends


@dataclass(frozen=True)
class NormConfig:
    """The settings of a model's norms, or of some of them."""

    eps: float
    centres: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False
    offset: float = 0.0  # added to the weight


@dataclass(frozen=True)
class StreamsConfig:
    """The settings of hyper-connections: several residual streams, which each sublayer reads and writes by gates."""

    count: int
    rank: int  # of the projection that makes the gates for reading


@dataclass(frozen=True)
class NGramConfig:
    """The settings of n-gram embeddings, which are looked up by hashes of a token and those just before it."""

    order: int  # the longest n-gram; the shortest has two tokens
    heads_per_order: int  # each head has a hash, and rows of its own
    size: int  # of all the heads' embeddings together
    min_rows: int  # each head's number of rows is another prime, from this one on
    row_multiple: int  # to which a table is padded
    shards: int  # the number of tensors in which files hold a table
    seed: int  # of a new model's hashes
    taps: int  # the kernel size of the convolution, whose dilation is the order
    end_token: int  # no n-gram reaches back past this
    image_token: int = 0  # stands for each of an image's tokens


@dataclass(frozen=True)
class MTPConfig:
    """The settings of a multi-token prediction (MTP) layer, which a family's checkpoints may hold.

    From a token and the model's output at the token before it, the layer predicts the token after it.
    """

    layer: LayerConfig
    # Maps starts of names within the layer to those of whole names in the files. The first that matches holds.
    stored_names: Mapping[str, str]
    names: Mapping[str, str] = field(default_factory=dict)  # as in `ModelConfig`, where the layer's differ


@dataclass(frozen=True)
class VisionConfig:
    """The settings that say how images enter a multimodal model."""

    tower: tuple[str, ...]  # transformers' modules, by their names in the whole model
    projector: tuple[str, ...]  # named in the same way; these modules may lie within the tower
    patches_per_token: int
    tower_size: tuple[int, int]  # the tower's number of layers, and their hidden size
    two_way: Literal["none", "sliding", "all"] = "none"  # the layers in which an image's tokens see each other
    rope_sections: tuple[int, ...] = ()  # how many frequencies rotate with an image's time, rows and columns
    interleaves_sections: bool = True  # the three take turns among the frequencies, and don't each have a run of them
    delimiter_ids: tuple[int, ...] = ()  # the tokens before and after an image, if only the chat template writes them
    max_image_tokens: int | None = None  # the most tokens in an image for which the decoder's attention is right
    deep_layers: int = 0  # further image features are added after each of this many first layers (DeepStack)


class Heads(NamedTuple):
    """The numbers of query heads and key heads, and their size, as a layer's attention kernel sees them."""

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
    norm_places: tuple[str, ...] = ("before",)  # whether a norm comes "before" each sublayer, "after" it, or both
    norm_after: NormConfig | None = None  # of the norms after the sublayers, if they differ from the rest
    final_norm: NormConfig | None = None  # likewise
    norms_embeddings: bool = False  # with no weight
    streams: StreamsConfig | None = None  # if so, their gates stand in for all of those norms
    qkv: tuple[str, ...] = ("q", "k", "v")  # or fused, as ("qkv",)
    qkv_by_head: bool = False  # a fused projection gives each head's three parts together
    mlp: tuple[str, ...] = ("gate", "up")  # or fused, as ("gate_up",); or with no gate, as ("up",)
    biased: tuple[str, ...] = ()  # which of "qkv", "o" and "mlp" have biases
    transposed: bool = False  # weights are [inputs, outputs]
    qk_norm: str | None = None  # over each "head", over "all" heads together, or "unweighted" over each head
    v_norm: bool = False  # over each head, with no weight
    qkv_limit: float | None = None
    gated_attention: bool = False  # each query comes with a gate for its head's output
    attention_gate: Literal["head", "feature"] | None = None  # or a projection of its own gives each of these one
    sinks: bool = False
    # A pair (beta, stride), with which queries are multiplied by 1 + beta * log(1 + position // stride).
    query_growth: tuple[float, int] | None = None
    score_scale: float | None = None  # by default, one over the root of head_dim
    score_cap: float = 0.0
    logit_cap: float = 0.0
    logit_scale: float = 1.0
    labels: int = 0  # the outputs of a scoring head, which replaces the language-model head
    alibi_slopes: tuple[float, ...] = ()
    learned_positions: int = 0
    embedding_scale: float = 1.0
    per_layer_table: tuple[int, int] | None = None  # a further embedding for each layer: its rows, and its size
    ngrams: NGramConfig | None = None
    parallel_residual: bool = False  # the MLP takes the block's input, not the mixer's result
    residual_scale: float = 1.0  # multiplies what each sublayer adds to the residual
    scales_blocks: bool = False  # each block's output is multiplied by a stored number
    pad_token_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    names: Mapping[str, str] = field(default_factory=dict)  # by role, the module names that differ from Llama's
    stored_names: Mapping[str, str] = field(default_factory=dict)  # parts of names, and what the files have instead
    carried: tuple[str, ...] = ()  # patterns for stored tensors that aren't trained, and are exported as they came
    unadapted: tuple[str, ...] = ()  # projections to which `lora.targets=all` gives no adapter
    vision: VisionConfig | None = None  # set only if the model is to be given images
    mtp: MTPConfig | None = None  # that the family's checkpoints may hold
    has_mtp: bool = False  # whether the model has it, as the last of `layers`

    @property
    def main_layers(self) -> tuple[LayerConfig, ...]:
        """Returns the layers whose output the model predicts from, which are all but an MTP layer."""
        return self.layers[:-1] if self.has_mtp else self.layers

    def is_of_mtp(self, name: str) -> bool:
        """Returns whether the named tensor or module lies within the model's MTP layer."""
        return self.has_mtp and name.startswith(self.block_prefix(len(self.main_layers)))

    def block_prefix(self, number: int) -> str:
        """Returns the start of the names of all that lies within one layer."""
        return f"{self.name_of('trunk')}.{self.name_of('blocks')}.{number}."

    @property
    def stream_count(self) -> int:
        """Returns the number of residual streams, which lie side by side in the hidden states between sublayers."""
        return self.streams.count if self.streams else 1

    @property
    def ngram_layers(self) -> list[int]:
        """Returns the numbers of the layers that take n-gram embeddings."""
        return [number for number, layer in enumerate(self.layers) if layer.takes_ngrams]

    @property
    def dense_length(self) -> float:
        """Returns the length of the longest sequence in which no indexer hides a key. It may be infinite."""
        return min((layer.indexer.dense_length for layer in self.layers if layer.indexer), default=math.inf)

    @property
    def has_experts(self) -> bool:
        """Returns whether any layer has a mixture of experts."""
        return any(layer.moe for layer in self.layers)

    @property
    def moe_layers(self) -> list[int]:
        """Returns the numbers of the main layers that have a mixture of experts."""
        return [number for number, layer in enumerate(self.main_layers) if layer.moe]

    @property
    def num_experts(self) -> int:
        """Returns the number of experts in each layer that has any, or zero for a dense model."""
        return next((layer.moe.num_experts for layer in self.layers if layer.moe), 0)

    @property
    def balances_by_bias(self) -> bool:
        """Returns whether the experts' load is balanced by a bias in the router, and not by a term in the loss."""
        return any(layer.moe and layer.moe.router == "sigmoid" for layer in self.layers)

    @property
    def has_scans(self) -> bool:
        """Returns whether any layer has a linear recurrence: gated DeltaNet or Mamba-2."""
        return any(isinstance(layer.mixer, DeltaNetConfig | MambaConfig) for layer in self.layers)

    @property
    def deep_layers(self) -> int:
        """Returns the number of layers, from the first, after which further image features are added."""
        return min(self.vision.deep_layers, len(self.layers)) if self.vision else 0

    def is_two_way(self, layer: LayerConfig) -> bool:
        """Returns whether an image's tokens attend to each other in both directions in the layer."""
        two_way = self.vision.two_way if self.vision else "none"
        return two_way == "all" or (two_way == "sliding" and layer.window is not None)

    def heads_of(self, layer: LayerConfig) -> Heads:
        """Returns the head counts and the head size of an attention layer."""
        mixer = layer.mixer
        if isinstance(mixer, LatentConfig):
            padded_dim = max(mixer.plain_dim + mixer.rope_dim, mixer.value_dim)
            return Heads(self.num_heads, self.num_heads, padded_dim)
        assert isinstance(mixer, AttentionConfig)
        num_kv_heads = mixer.num_kv_heads or self.num_kv_heads
        head_dim = mixer.head_dim or self.head_dim
        return Heads(self.num_heads, num_kv_heads, head_dim)

    def name_of(self, role: str) -> str:
        """Returns the name of the module with this role: the family's name, else Llama's, else the role itself."""
        return self.names.get(role, LLAMA_NAMES.get(role, role))
