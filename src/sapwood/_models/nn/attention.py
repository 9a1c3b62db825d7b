"""Grouped-query attention, with the variations that `ModelConfig` can describe.

The input is a "forest": a microbatch whose sequences are merged into prefix trees. Each of its tokens, or "nodes",
attends to itself and its ancestors. The kernel that knows the trees comes with the `LayerContext`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sapwood._kernels.pointwise import rms_norm, rotate
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.tiling import TILE
from sapwood._models.cache_shapes import KeysShape
from sapwood._models.config import AttentionConfig, LayerConfig, ModelConfig
from sapwood._models.costs import FP32, ActivationSizes, SublayerMemory
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.fusion import FusedProjections
from sapwood._models.nn.indexer import Indexer, index_state_size
from sapwood._models.nn.layers import Projection, meta_parameter
from sapwood._models.nn.sublayer import ATTENTION, AttentionContext, LayerContext, Mixer, select

_MAX_FUSED_HEAD_DIM = 256


def score_config(config: ModelConfig, on_device: Callable[[tuple[float, ...]], Tensor]) -> ScoreConfig:
    """Returns the scale, soft cap and ALiBi slopes of the attention scores. `on_device` makes the slopes a tensor."""
    slopes = on_device(config.alibi_slopes) if config.alibi_slopes else None
    scale = config.score_scale or config.head_dim**-0.5
    return ScoreConfig(scale, config.score_cap, slopes)


def fused_kernel(config: ModelConfig, layer: LayerConfig) -> str:
    """Returns the name of the kernel that a layer uses when fused attention is on.

    Only FlexAttention can change the scores. Neither it nor FlashAttention takes very wide heads.
    """
    if config.heads_of(layer).dim > _MAX_FUSED_HEAD_DIM:
        return "tiled"
    return "flex" if config.score_cap or config.alibi_slopes else "flash"


class AttentionMixer(Mixer):
    """The base class of the sublayers that call an attention kernel."""

    def __init__(self, factory: ModuleFactory, layer: LayerConfig) -> None:
        super().__init__(factory, ATTENTION)
        self.heads = factory.config.heads_of(layer)
        self._layer = layer

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the output projection."""
        return [self.child("o")]

    def cache_shape(self) -> KeysShape:
        """Returns the shape of the layer's KV cache."""
        layer = self._layer
        index_size = index_state_size(layer.indexer, layer.rope) if layer.indexer and layer.rope else 0
        return KeysShape(self.heads, layer.window, layer.takes_keys, index_size)

    def scratch(self, sizes: ActivationSizes, longest: int, is_fused: bool) -> float:
        """Returns the bytes of the kernel's working memory, which only tiled attention has.

        That holds the scores for one tile three times over, and the fp32 gradients of the keys and values.
        """
        is_indexed = longest > self.config.dense_length
        if is_fused and fused_kernel(self.config, self._layer) != "tiled" and not is_indexed:
            return 0
        scores = self.heads.queries * TILE * min(longest + TILE, sizes.nodes) * 3 * FP32
        gradients = sizes.nodes * self.heads.keys * self.heads.dim * 2 * FP32
        _, ranks = sizes.within(sizes.splits[ATTENTION])
        return (scores + gradients) / ranks


class Attention(AttentionMixer, FusedProjections):
    """An attention sublayer: the projections, norms and RoPE around whichever kernel the context brings."""

    def __init__(self, factory: ModuleFactory, layer: LayerConfig, attention: AttentionConfig) -> None:
        super().__init__(factory, layer)
        config = factory.config
        hidden_size = config.hidden_size
        num_heads, num_kv_heads, head_dim = self.heads
        q_size = num_heads * head_dim
        kv_size = num_kv_heads * head_dim
        self._qkv_sizes = (q_size, kv_size, kv_size)
        self._kv_sharing = attention.keys

        self._input_roles: tuple[str, ...]
        if attention.keys == "takes":
            self._input_roles = ("q",)
        elif attention.values_are_keys:
            self._input_roles = ("q", "k")
        else:
            self._input_roles = config.qkv
        if config.attention_gate:
            self._input_roles += ("attention_gate",)
        output_sizes = {
            "attention_gate": num_heads if config.attention_gate == "head" else q_size,
            "q": 2 * q_size if config.gated_attention else q_size,
            "k": kv_size,
            "v": kv_size,
            "qkv": q_size + 2 * kv_size,
        }
        qkv_bias = "qkv" in config.biased
        o_bias = "o" in config.biased
        for role in self._input_roles:
            projection = factory.projection(role, hidden_size, output_sizes[role], qkv_bias, "colwise", self.is_split)
            self.add(role, projection)
        self.add("o", factory.projection("o", q_size, hidden_size, o_bias, "rowwise", self.is_split))

        has_norm_weights = config.qk_norm in ("head", "all")
        if has_norm_weights:
            self.add("q_norm", factory.norm(q_size if config.qk_norm == "all" else head_dim))
        if has_norm_weights and attention.keys != "takes":
            self.add("k_norm", factory.norm(kv_size if config.qk_norm == "all" else head_dim))
        if attention.indexer:
            self.add("indexer", Indexer(factory.within("indexer"), attention.indexer))
        if config.sinks:
            self.sinks = meta_parameter(num_heads)
            self._local_heads = factory.execution.tensor.chunk(num_heads) if self.is_split else range(num_heads)

    @property
    def colwise(self) -> list[Projection]:
        """Returns the projections that make the queries, the keys, the values and any gates."""
        return [self.child(role) for role in self._input_roles]

    def initial_values(self) -> dict[str, Tensor]:
        """Returns the initial values of the attention sinks, if the layer has any."""
        return {"sinks": torch.zeros(self.heads.queries)} if self.config.sinks else {}

    def can_split(self, ranks: int) -> bool:
        """Returns whether tensor parallelism can divide the heads among this many ranks."""
        has_separate_qkv = len(self.config.qkv) == 3
        return self.heads.keys % ranks == 0 and has_separate_qkv and self.config.qk_norm != "all"

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given.

        If later layers reuse this layer's keys and values, it returns them after the output.
        """
        attention = context.attention
        assert attention is not None
        noise = self.noise(context)
        q, *kv_parts = self._project_qkv(hidden, noise)
        gates = None
        if self.config.attention_gate:
            gates = kv_parts.pop().unflatten(1, (q.shape[1] // self.heads.dim, -1))
        elif self.config.gated_attention:
            q, gates = q.unflatten(1, (-1, 2, self.heads.dim)).unbind(2)
        q = self._apply_rotary(self._normed_heads("q_norm", q), attention)
        if attention.query_scales is not None:
            q = q * attention.query_scales
        if attention.keys_and_values:
            k, v = attention.keys_and_values
        else:
            k, v = self._keys_and_values(kv_parts, attention)

        attended = attention.kernel(q, k, v, self._scoring(hidden, attention))
        attended = select(rows, attended)
        if gates is not None:
            attended = attended * select(rows, gates).sigmoid()
        output = self.child("o")(attended.flatten(1), select(rows, noise))
        if self._kv_sharing == "gives":
            return output, k, v
        return output

    def _project_qkv(self, hidden: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Returns the queries, the keys and values that this layer makes itself, and any gates, as projected."""
        parts = self.project(hidden, noise)
        if limit := self.config.qkv_limit:
            parts = [part.clamp(-limit, limit) for part in parts]
        if self.config.qkv_by_head:
            return list(parts[0].unflatten(1, (-1, 3, self.heads.dim)).unbind(2))
        if self._input_roles == ("qkv",):
            return list(parts[0].split(self._qkv_sizes, dim=1))
        if len(parts) == len(self._input_roles):
            return parts
        # Separate projections ran as one matmul.
        widths = [projection.outputs for projection in self.colwise]
        parts = list(parts[0].split(widths, dim=1))
        saves_only_values = self._layer.rope and not self.config.qk_norm and torch.is_grad_enabled()
        if saves_only_values:  # which would keep the rest alive
            parts[-1] = parts[-1].contiguous()
        return parts

    def _keys_and_values(self, parts: list[Tensor], attention: AttentionContext) -> tuple[Tensor, Tensor]:
        """Returns the keys and values as the kernel takes them. If there is one part, both are made from it."""
        k = self._apply_rotary(self._normed_heads("k_norm", parts[0]), attention)
        v = self._split_heads(parts[-1])
        if self.config.v_norm:
            v = rms_norm(v, 1.0, self.config.norm.eps)
        return k, v

    def _scoring(self, hidden: Tensor, attention: AttentionContext) -> ScoreConfig:
        """Returns the score settings, with this device's heads' attention sinks, or with what an indexer adds."""
        scoring = attention.scoring
        if self.has("indexer") and attention.needs_index:
            return ScoreConfig(scoring.scale, key_index=self.child("indexer")(hidden, attention.rotation))
        if not self.config.sinks:
            return scoring
        sinks = self.sinks[self._local_heads.start : self._local_heads.stop].float()
        return ScoreConfig(scoring.scale, scoring.cap, scoring.slopes, sinks)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Returns x as [nodes, heads, head_dim], which it may already be."""
        return x if x.ndim == 3 else x.unflatten(1, (-1, self.heads.dim))

    def _normed_heads(self, norm_role: str, x: Tensor) -> Tensor:
        """Returns x as [nodes, heads, head_dim], after the query or key norm if the family has one."""
        if self.config.qk_norm == "all":
            return self._split_heads(self.normalize(norm_role, x))
        if self.config.qk_norm == "unweighted":
            return rms_norm(self._split_heads(x), 1.0, self.config.norm.eps)
        return self.normalize(norm_role, self._split_heads(x))

    def _apply_rotary(self, x: Tensor, attention: AttentionContext) -> Tensor:
        return x if attention.rotation is None else rotate(x, *attention.rotation)

    def flops_per_key(self, needs_grad: bool) -> int:
        """Returns the FLOPs for each key that a query sees: two matmuls forward, and four more backward."""
        return (12 if needs_grad else 4) * self.heads.queries * self.heads.dim

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        config = self.config
        rows, ranks = sizes.within(sizes.splits[ATTENTION])
        q_size, kv_size, _ = self._qkv_sizes
        q_row_bytes = q_size / ranks * sizes.itemsize
        kv_row_bytes = kv_size / ranks * sizes.itemsize
        queries = rows * q_row_bytes
        all_keys = sizes.nodes * kv_row_bytes
        output = rows * (q_row_bytes + FP32 * self.heads.queries / ranks)  # with each head's log-sum-exp

        earlier_copies = 0  # of q and k
        if config.qk_norm:
            earlier_copies += 1  # a norm saves them as they were before it
        if len(config.qkv) == 1 and self._layer.rope is not None:
            earlier_copies += 1  # a view of a fused projection keeps them alive
        is_gated = config.gated_attention or config.attention_gate is not None
        gate_copies = 2 if config.gated_attention or config.attention_gate == "feature" else 0
        value_copies = 1 if config.v_norm and "v" in self._input_roles else 0

        copies_output = is_gated or (sizes.overlaps_tensor and ranks > 1)  # for the output projection
        for_projections, matmul_results = self._projection_memory(sizes, self.active_paths[0], copies_output)
        for_queries = queries * (1 + earlier_copies + gate_copies) + output
        saved = self._norm_input_bytes(sizes) + for_projections + for_queries
        if self._kv_sharing != "takes":
            saved += 2 * all_keys + rows * kv_row_bytes * (earlier_copies + value_copies)
        working = 2 * queries + 2 * all_keys + sizes.gathered_hidden
        return SublayerMemory(saved, matmul_results + output, working)
