"""The tuned decoder: one implementation, configured for each family and tested against transformers."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._forest import Array, Forest, mix
from sapwood._kernels import attention
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.logprobs import Scores, Targets
from sapwood._kernels.nf4 import block_size
from sapwood._models.attention import fused_kernel, score_config
from sapwood._models.blocks import Block
from sapwood._models.causal_lm import CausalLM, ModelInputs, ModelOutput
from sapwood._models.config import RopeConfig
from sapwood._models.costs import ActivationSizes, Flops, SublayerMemory
from sapwood._models.execution import TokenShard
from sapwood._models.factory import ModuleFactory, NamedModule
from sapwood._models.layers import Embedding, OutputHead, TrainedRows
from sapwood._models.sublayer import LayerContext, Sublayer


class Decoder(CausalLM):
    """Its parameters have the names and shapes of the family's Hugging Face checkpoints."""

    def __init__(
        self, make: ModuleFactory, new_rows: range, load_balance: float, layers: Iterable[int] | None = None
    ) -> None:
        """`new_rows` of the token tables train beside the adapters. With `layers`, only those blocks are built."""
        super().__init__(config := make.config, make.execution, load_balance)
        vocab_size, hidden_size, tensor = config.vocab_size, config.hidden_size, make.execution.tensor
        first_token = tensor.chunk(vocab_size).start
        trained_rows = TrainedRows.of(new_rows, hidden_size) if new_rows else None

        self.add_module(config.name_of("trunk"), trunk := NamedModule(config))
        trunk.add("embedding", Embedding(vocab_size, hidden_size, first_token, trained_rows, config.pad_token_id))
        if positions := config.learned_positions:
            trunk.add("positions", Embedding(positions, hidden_size, tensor.chunk(positions).start))
        numbers, in_blocks = layers or range(len(config.layers)), make.within("trunk").within("blocks")
        trunk.add("blocks", nn.ModuleDict({str(n): Block(in_blocks.within(str(n)), n) for n in numbers}))
        trunk.add("norm", make.norm(hidden_size))

        if trained_rows and not config.tie_word_embeddings:
            trained_rows = TrainedRows.of(new_rows, hidden_size)
        settings = replace(make.execution.head, cap=config.logit_cap, first_token=first_token)
        self.lm_head = OutputHead(vocab_size, hidden_size, settings, trained_rows)
        if config.tie_word_embeddings:
            self.lm_head.weight = trunk.child("embedding").weight
        make.set_trainable(self)

    @property
    def _trunk(self) -> Any:
        return self.get_submodule(self.config.name_of("trunk"))

    @property
    def blocks(self) -> list[Block]:
        return list(self._trunk.child("blocks").values())

    @property
    def embeddings(self) -> list[Embedding]:
        roles = ["embedding", "positions"] if self.config.learned_positions else ["embedding"]
        return [self._trunk.child(role) for role in roles]

    @property
    def _prunes(self) -> bool:
        """Load balancing needs every node's routing."""
        return self.execution.prunes_last_block and not self.load_balance

    def prepare_inputs(self, forest: Forest, dropout_seed: int | None = None) -> ModelInputs:
        shard, put = self.execution.forests.shard(forest), self.put
        padded, own = shard.forest, shard.targets
        rows, row_of_target = self._predicting_rows(shard)
        noise = None if dropout_seed is None else node_noise(padded, dropout_seed)
        return ModelInputs(
            forest=forest,
            tokens=put(padded.tokens[shard.nodes]),
            positions=put(padded.positions[shard.nodes]),
            rows=put(rows),
            targets=Targets(put(row_of_target), put(padded.target_tokens[own]), put(padded.target_weights[own])),
            target_places=put(own),
            kernels={window: self._kernel(shard, window) for window in {layer.window for layer in self.config.layers}},
            attention_positions=put(padded.positions[shard.attention]),
            noises=(None, None) if noise is None else (put(noise[shard.attention]), put(noise[shard.mlp])),
            paths=self._paths(shard) if self.load_balance else None,
        )

    def _predicting_rows(self, shard: TokenShard) -> tuple[Array, Array]:
        """Which of this device's nodes predict; and for each of its targets, which of those predicts it."""
        row_of_node, multiple = np.zeros(len(shard.forest), np.int64), self.execution.row_multiple
        row_of_node[shard.nodes] = np.arange(len(shard.nodes))
        rows, row_of_target = np.unique(row_of_node[shard.forest.target_nodes[shard.targets]], return_inverse=True)
        if multiple > 1:
            rows = np.pad(rows, (0, -len(rows) % multiple if len(rows) else multiple))
        return rows, row_of_target

    def _kernel(self, shard: TokenShard, window: int | None) -> AttentionKernel:
        execution = self.execution
        name = fused_kernel(self.config) if execution.fused_attention else "tiled"
        kernel = attention.prepare(name, shard.forest, shard.attention, window, execution.device)
        return execution.forests.with_all_keys(kernel, shard.forest)

    def _paths(self, shard: TokenShard) -> tuple[Tensor, Tensor]:
        forest, ends = shard.forest, shard.forest.sequence_ends[:, None]
        on_path = (shard.between <= ends) & (ends < forest.subtree_end[shard.between])
        weights = (forest.target_sequences == forest.sequence_ids[:, None]) @ forest.target_weights
        return self.put((on_path / (forest.positions[ends] + 1)).astype(np.float32)), self.put(weights)

    def embed(self, inputs: ModelInputs) -> Tensor:
        config, dtype = self.config, self.execution.dtype
        hidden = self.embeddings[0](inputs.tokens).to(dtype)
        if config.learned_positions:
            hidden = hidden + self.embeddings[1](inputs.positions).to(dtype)
        return hidden if config.embedding_scale == 1 else hidden * config.embedding_scale

    def run_layers(
        self, hidden: Tensor, inputs: ModelInputs, layers: range | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        blocks = [block for block in self.blocks if layers is None or block.number in layers]
        rotations = {rope: self._rotation(rope, inputs) for rope in {block.layer.rope for block in blocks}}
        scoring, routings = score_config(self.config, self.execution.device), []
        for block in blocks:
            kernel, rotation = inputs.kernels[block.layer.window], rotations[block.layer.rope]
            context = LayerContext(
                kernel, scoring, rotation, inputs.noises[0], inputs.noises[1], bool(self.load_balance)
            )
            is_last = block.number == len(self.config.layers) - 1
            hidden, routing = block(hidden, context, inputs.rows if is_last and self._prunes else None)
            if routing is not None:
                routings.append(routing)
        return hidden, routings

    def _rotation(self, rope: RopeConfig | None, inputs: ModelInputs) -> tuple[Tensor, Tensor] | None:
        if rope is None or inputs.attention_positions is None:
            return None
        angles = inputs.attention_positions[:, None, None].float() * self.put(np.array(rope.frequencies, np.float32))
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        unrotated = cos.new_ones(len(cos), 1, self.config.head_dim - 2 * len(rope.frequencies))
        return torch.cat([cos, cos, unrotated], dim=-1).to(self.execution.dtype), sin.to(self.execution.dtype)

    def head(self, hidden: Tensor, inputs: ModelInputs, scale: float | None) -> Scores:
        weights = inputs.targets.weights
        targets = inputs.targets._replace(weights=None if scale is None or weights is None else weights * scale)
        own, loss = self.lm_head(self._trunk.normalize("norm", hidden), None if self._prunes else inputs.rows, targets)
        log_probs = own.new_zeros(len(inputs.forest.target_nodes)).index_copy(0, inputs.target_places, own)
        return Scores(log_probs, loss)

    def forward(self, inputs: ModelInputs, scale: float | None = None) -> ModelOutput:
        hidden, routings = self.run_layers(self.embed(inputs), inputs)
        log_probs, loss = self.head(hidden, inputs, scale)
        if inputs.paths is None:
            return ModelOutput(log_probs, loss)
        return ModelOutput(log_probs, loss, self._load_balance_term(routings, *inputs.paths) * (scale or 1))

    def _load_balance_term(self, routings: list[Tensor], paths: Tensor, weights: Tensor) -> Tensor:
        """For each sequence alone, transformers' term over its path; weighted by its targets, as the loss is."""
        probabilities, chosen = (paths @ part for part in torch.stack(routings).mean(0).unbind(1))
        by_sequence = (self.execution.forests.sum_over_nodes(chosen) * probabilities).sum(1)
        return chosen.shape[1] * (by_sequence * weights).sum()

    def splits(self, ranks: int, quantized: bool) -> tuple[bool, bool]:
        def can_split(sublayer: Sublayer) -> bool:
            """No head or NF4 block may straddle ranks, and DoRA's norms need whole rows."""
            inner_size = sublayer.rowwise[0].inputs
            cuts_a_block = quantized and inner_size % (block_size(inner_size) * ranks)
            has_dora = any(projection.is_dora for projection in (*sublayer.colwise, *sublayer.rowwise))
            return sublayer.can_split(ranks) and not cuts_a_block and not has_dora

        if ranks == 1:
            return True, True
        mixers, mlps = zip(*(block.sublayers for block in self.blocks), strict=True)
        return all(map(can_split, mixers)), all(map(can_split, mlps))

    def flops(self) -> Flops:
        needs_grad = self.trains_all or bool(self.embeddings[0].new_rows)  # from the first weight that trains, onwards
        total, per_key = 0, Counter[float]()
        for block in self.blocks:
            stages = []
            for sublayer in block.sublayers:
                colwise, rowwise, _ = sublayer.active_path
                stages.append(sublayer.flops_in(needs_grad))
                needs_grad = needs_grad or any(projection.rank for projection in colwise)
                if sublayer is (mixer := block.sublayers[0]):
                    per_key[block.layer.window or math.inf] += mixer.flops_per_key(needs_grad)
                stages.append(sublayer.flops_out(needs_grad))
                needs_grad = needs_grad or bool(rowwise.rank)
            total += sum(stages)
        pruned = sum(stages[1:])  # of the last block, all that follows its attention
        head = 2 * self.config.vocab_size * self.config.hidden_size * (2 + self.trains_all)
        return Flops(total - pruned, pruned + head, dict(per_key))

    def block_memory(self, sizes: ActivationSizes) -> tuple[SublayerMemory, SublayerMemory]:
        mixer, mlp = self.blocks[-1].sublayers
        return mixer.memory(sizes), mlp.memory(sizes)


def node_noise(forest: Forest, seed: int) -> Array:
    """[nodes] 32 bits that depend on the seed and on the node's prefix alone."""
    return (mix(forest.prefix_hashes() ^ np.uint64(seed)) >> np.uint64(32)).astype(np.int64)
