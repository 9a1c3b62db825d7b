"""The decoder: a forest in, its targets' log-probs out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._forest import Array, Forest, mix
from sapwood._kernels import attention
from sapwood._kernels.attention import Attend, Scoring
from sapwood._kernels.logprobs import Targets
from sapwood._kernels.nf4 import block_size
from sapwood._kernels.transfer import to_device
from sapwood._model.blocks import Block, Named, Surroundings
from sapwood._model.interface import Model, Scored, Staged
from sapwood._model.layers import Embedding, OutputHead, Projection
from sapwood._model.shape import Rope, Shape


@dataclass(frozen=True)
class Share:
    """Which of a forest's nodes this device works on. On one device, all of them."""

    forest: Forest
    nodes: Array  # embedded and scored
    between: Array  # held between sublayers
    attention: Array  # ascending
    mlp: Array
    targets: Array  # which of the forest's targets `nodes` predict

    @classmethod
    def whole(cls, forest: Forest) -> "Share":
        forest = forest.padded(1)
        nodes = np.arange(len(forest))
        return cls(forest, nodes, nodes, nodes, nodes, np.arange(len(forest.target_nodes)))


class Decoder(Model):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, trunk = shape, Named(shape)
        self.add_module(shape.name_of("trunk"), trunk)
        self.embeddings = [trunk.add("embedding", Embedding(shape.vocabulary, shape.width, shape.padding))]
        if shape.positions:
            self.embeddings.append(trunk.add("positions", Embedding(shape.positions, shape.width)))
        self.blocks = list(trunk.add("blocks", nn.ModuleList(Block(shape, layer) for layer in shape.layers)))
        self._final_norm = (trunk.normalization("norm", shape.width),)  # in a tuple, or it would be registered again
        self.lm_head = OutputHead(shape.vocabulary, shape.width, shape.logit_cap)
        if shape.tied:
            self.lm_head.weight = self.embeddings[0].weight
        self.prune = True  # the last block goes on after attention only with nodes that predict
        self.row_multiple = 1  # that the number of those is rounded up to
        self.share: Callable[[Forest], Share] = Share.whole
        self.prepare_attention: Callable[..., Attend] = partial(attention.prepare, "tiled")
        self.sum_over_nodes: Callable[[Tensor], Tensor] = lambda own: own  # over the devices that share a forest

    @property
    def flash_kernel(self) -> str:
        return "flex" if self.shape.score_cap or self.shape.slopes else "flash"

    def scoring(self, device: torch.device) -> Scoring:
        slopes = to_device(np.array(self.shape.slopes, np.float32), device) if self.shape.slopes else None
        return Scoring(self.shape.score_scale or self.shape.head_width**-0.5, self.shape.score_cap, slopes)

    def splits(self, ranks: int, quantized: bool) -> tuple[bool, bool]:
        """No head or NF4 block may straddle ranks, and DoRA's norms need whole rows."""

        def allows(last: Projection) -> bool:
            return not quantized or last.inputs % (block_size(last.inputs) * ranks) == 0

        def can_split(index: int) -> bool:
            sublayers = [block.sublayers[index] for block in self.blocks]
            has_dora = any(one.is_dora for sublayer in sublayers for one in (*sublayer.widening, *sublayer.narrowing))
            return not has_dora and all(one.can_split(ranks) and allows(one.narrowing[0]) for one in sublayers)

        return ranks == 1 or can_split(0), ranks == 1 or can_split(1)

    def stage(self, forest: Forest, dropout_seed: int | None = None) -> Staged:
        share, put = self.share(forest), self.put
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
            positions=put(whole.positions[share.nodes]),
            rows=put(rows),
            targets=Targets(put(of_target), put(whole.target_tokens[own]), put(whole.target_weights[own])),
            places=put(own),
            attends={window: self.prepare_attention(whole, share.attention, window, self.device) for window in windows},
            attention_positions=put(whole.positions[share.attention]),
            noises=(None, None) if noise is None else (put(noise[share.attention]), put(noise[share.mlp])),
            paths=self._paths(share) if self.balance else None,
        )

    def forward(self, staged: Staged, scale: float | None = None) -> Scored:
        shape, rows, targets, choices = self.shape, staged.rows, staged.targets, []
        rotations = {rope: self._rotation(rope, staged) for rope in {layer.rope for layer in shape.layers}}
        scoring, prunes = self.scoring(self.device), self.prune and not self.balance
        hidden = self._embedded(staged)
        for block, layer in zip(self.blocks, shape.layers, strict=True):
            attend, rotation = staged.attends[layer.window], rotations[layer.rope]
            around = Surroundings(attend, scoring, rotation, staged.noises[0], staged.noises[1], bool(self.balance))
            hidden, chosen = block(hidden, around, rows if prunes and block is self.blocks[-1] else None)
            choices += [] if chosen is None else [chosen]
        targets = targets._replace(
            weights=None if scale is None or targets.weights is None else targets.weights * scale
        )
        found, loss = self.lm_head(self._final_norm[0](hidden), None if prunes else rows, targets)
        log_probs = found.new_zeros(len(staged.forest.target_nodes)).index_copy(0, staged.places, found)
        return Scored(log_probs, loss, self._balance(choices, *staged.paths) * (scale or 1) if staged.paths else None)

    def _embedded(self, staged: Staged) -> Tensor:
        hidden = self.embeddings[0](staged.tokens).to(self.dtype)
        if self.shape.positions:
            hidden = hidden + self.embeddings[1](staged.positions).to(self.dtype)
        return hidden if self.shape.embedding_scale == 1 else hidden * self.shape.embedding_scale

    def _rotation(self, rope: Rope | None, staged: Staged) -> tuple[Tensor, Tensor] | None:
        if rope is None or staged.attention_positions is None:
            return None
        angles = staged.attention_positions[:, None, None].float() * self.put(np.array(rope.frequencies, np.float32))
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        still = cos.new_ones(len(cos), 1, self.shape.head_width - 2 * len(rope.frequencies))
        return torch.cat([cos, cos, still], dim=-1).to(self.dtype), sin.to(self.dtype)

    def _paths(self, share: Share) -> tuple[Tensor, Tensor]:
        forest, ends = share.forest, share.forest.sequence_ends[:, None]
        on_path = (share.between <= ends) & (ends < forest.subtree_end[share.between])
        weights = (forest.target_sequences == forest.sequence_ids[:, None]) @ forest.target_weights
        return self.put((on_path / (forest.positions[ends] + 1)).astype(np.float32)), self.put(weights)

    def _balance(self, choices: list[Tensor], paths: Tensor, weights: Tensor) -> Tensor:
        """For each sequence alone, transformers' term over its path; weighted by its targets, as the loss is."""
        probabilities, chosen = (paths @ part for part in (torch.stack(choices).mean(0)).unbind(1))
        return chosen.shape[1] * ((self.sum_over_nodes(chosen.detach()) * probabilities).sum(1) * weights).sum()


def node_noise(forest: Forest, seed: int) -> Array:
    """[nodes] 32 bits that depend on the seed and on the node's prefix alone."""
    return (mix(forest.prefix_hashes() ^ np.uint64(seed)) >> np.uint64(32)).astype(np.int64)
