"""The decoder: a forest in, its targets' log-probs out. Modules and weights have Hugging Face's Llama names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._forest import Array, Forest, mix
from sapwood._kernels import attention
from sapwood._kernels.attention import Attend, Scoring
from sapwood._kernels.logprobs import Scores, Targets
from sapwood._kernels.nf4 import block_size
from sapwood._kernels.pointwise import gate, rotate
from sapwood._kernels.transfer import to_device
from sapwood._model.layers import Embedding, OutputHead, Projection, RMSNorm
from sapwood._model.shape import Rope, Shape


@dataclass(frozen=True)
class Share:
    """Which of a forest's nodes this device works on. On one device, all of them."""

    forest: Forest
    nodes: Array  # embedded and scored
    attention: Array  # ascending
    mlp: Array
    targets: Array  # which of the forest's targets those nodes predict

    @classmethod
    def whole(cls, forest: Forest) -> "Share":
        forest = forest.padded(1)
        nodes = np.arange(len(forest))
        return cls(forest, nodes, nodes, nodes, np.arange(len(forest.target_nodes)))


@dataclass(frozen=True)
class Staged:
    """A forest as one device needs it, already there."""

    forest: Forest
    tokens: Tensor
    positions: Tensor  # of attention's nodes
    attends: dict[int | None, Attend]  # by window
    noises: tuple[Tensor, Tensor] | tuple[None, None]  # for attention's nodes and the MLP's; decides dropout
    rows: Tensor  # which of `tokens` predict
    targets: Targets
    places: Tensor  # of this device's targets among the forest's


class Surroundings(NamedTuple):
    """What a block needs to know about the forest."""

    attend: Attend
    rotation: tuple[Tensor, Tensor] | None
    attention_noise: Tensor | None
    mlp_noise: Tensor | None


class Attention(nn.Module):
    copies = 1

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        queries, keys = shape.heads * shape.head_width, shape.groups * shape.head_width
        self.q_proj = Projection(shape.width, queries, shape.qkv_bias)
        self.k_proj = Projection(shape.width, keys, shape.qkv_bias)
        self.v_proj = Projection(shape.width, keys, shape.qkv_bias)
        self.o_proj = Projection(queries, shape.width, shape.out_bias)
        self.q_norm = RMSNorm(shape.head_width, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_width, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.scale = shape.head_width**-0.5
        self.widening, self.narrowing = (self.q_proj, self.k_proj, self.v_proj), (self.o_proj,)

    def scoring(self, device: torch.device) -> Scoring:
        return Scoring(self.scale)

    def forward(self, hidden: Tensor, around: Surroundings, rows: Tensor | None) -> Tensor:
        noise = around.attention_noise
        q, k, v = (
            p(hidden, noise).unflatten(1, (-1, self.head_width)) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if around.rotation is not None:
            q, k = rotate(q, *around.rotation), rotate(k, *around.rotation)
        mixed = around.attend(q, k, v, self.scoring(hidden.device)).flatten(1)
        return self.o_proj(_only(rows, mixed), _only(rows, noise))


class MLP(nn.Module):
    copies = 1  # how many times each node goes through it

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Projection(shape.width, shape.mlp_width, shape.mlp_bias)
        self.up_proj = Projection(shape.width, shape.mlp_width, shape.mlp_bias)
        self.down_proj = Projection(shape.mlp_width, shape.width, shape.mlp_bias)
        self.activation = shape.activation
        self.widening, self.narrowing = (self.gate_proj, self.up_proj), (self.down_proj,)

    def forward(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        return self.down_proj(gate(self.gate_proj(hidden, noise), self.up_proj(hidden, noise), self.activation), noise)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = MLP(shape)

    @property
    def sublayers(self) -> tuple[Any, Any]:
        return self.self_attn, self.mlp

    def forward(self, hidden: Tensor, around: Surroundings, rows: Tensor | None) -> Tensor:
        """hidden: [nodes, width]. With `rows`, only those nodes go on after attention."""
        hidden = _only(rows, hidden) + self.self_attn(self.input_layernorm(hidden), around, rows)
        return hidden + self.mlp(self.post_attention_layernorm(hidden), _only(rows, around.mlp_noise))


class Trunk(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape.vocabulary, shape.width, shape.padding)
        self.layers = nn.ModuleList(Block(shape) for _ in shape.layers)
        self.norm = RMSNorm(shape.width, shape.norm_eps)


class Decoder(nn.Module):
    """Built on the meta device. The attributes after the modules say how it runs, and never change what it gives."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.model = Trunk(shape)
        self.lm_head = OutputHead(shape.vocabulary, shape.width)
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.dtype, self.device = torch.float32, torch.device("cpu")
        self.prune = True  # the last block goes on after attention only with nodes that predict
        self.row_multiple = 1  # that the number of those is rounded up to
        self.share: Callable[[Forest], Share] = Share.whole
        self.prepare_attention: Callable[..., Attend] = partial(attention.prepare, "tiled")

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.model.layers))

    @property
    def embeddings(self) -> list[Embedding]:
        return [self.model.embed_tokens]

    @property
    def flash_kernel(self) -> str:
        return "flash"

    def splits(self, ranks: int, quantized: bool) -> tuple[bool, bool]:
        """Whether tensor parallelism can divide the attention, and the MLP. No head or NF4 block may straddle ranks."""
        attention, mlp = (
            not quantized or sublayer.narrowing[0].inputs % (block_size(sublayer.narrowing[0].inputs) * ranks) == 0
            for sublayer in self.blocks[0].sublayers
        )
        return ranks == 1 or (attention and self.shape.groups % ranks == 0), mlp and self.shape.mlp_width >= ranks**2

    def stage(self, forest: Forest, dropout_seed: int | None = None) -> Staged:
        share, put = self.share(forest), self._put
        whole, own = share.forest, share.targets
        row_of = np.zeros(len(whole), np.int64)
        row_of[share.nodes] = np.arange(len(share.nodes))
        rows, of_target = np.unique(row_of[whole.target_nodes[own]], return_inverse=True)
        if self.row_multiple > 1:
            rows = np.pad(rows, (0, -len(rows) % self.row_multiple if len(rows) else self.row_multiple))
        noise = None if dropout_seed is None else node_noise(whole, dropout_seed)
        windows = {layer.window for layer in self.shape.layers}
        return Staged(
            forest=forest,
            tokens=put(whole.tokens[share.nodes]),
            positions=put(whole.positions[share.attention]),
            attends={window: self.prepare_attention(whole, share.attention, window, self.device) for window in windows},
            noises=(None, None) if noise is None else (put(noise[share.attention]), put(noise[share.mlp])),
            rows=put(rows),
            targets=Targets(put(of_target), put(whole.target_tokens[own]), put(whole.target_weights[own])),
            places=put(own),
        )

    def forward(self, staged: Staged, scale: float | None = None) -> Scores:
        """Scores this device's share of the targets, with zeros for the rest.

        With `scale`, the loss is the targets' weighted sum times it. Without, the gradient goes through the log-probs.
        """
        rotations = {rope: self._rotation(rope, staged.positions) for rope in {one.rope for one in self.shape.layers}}
        rows, targets, last = staged.rows, staged.targets, self.blocks[-1]
        hidden = self.model.embed_tokens(staged.tokens).to(self.dtype)
        for block, layer in zip(self.blocks, self.shape.layers, strict=True):
            around = Surroundings(staged.attends[layer.window], rotations[layer.rope], *staged.noises)
            hidden = block(hidden, around, rows if self.prune and block is last else None)
        targets = targets._replace(
            weights=None if scale is None or targets.weights is None else targets.weights * scale
        )
        found, loss = self.lm_head(self.model.norm(hidden), None if self.prune else rows, targets)
        return Scores(found.new_zeros(len(staged.forest.target_nodes)).index_copy(0, staged.places, found), loss)

    def _put(self, array: Array) -> Tensor:
        return to_device(array, self.device)

    def _rotation(self, rope: Rope | None, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if rope is None:
            return None
        angles = positions[:, None, None].float() * self._put(np.array(rope.frequencies, np.float32))
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        still = cos.new_ones(len(cos), 1, self.shape.head_width - 2 * len(rope.frequencies))
        return torch.cat([cos, cos, still], dim=-1).to(self.dtype), sin.to(self.dtype)


def node_noise(forest: Forest, seed: int) -> Array:
    """[nodes] 32 bits that depend on the seed and on the node's prefix alone."""
    return (mix(forest.prefix_hashes() ^ np.uint64(seed)) >> np.uint64(32)).astype(np.int64)


def _only(rows: Tensor | None, tensor: Tensor | None) -> Any:
    return tensor if rows is None or tensor is None else tensor[rows]
