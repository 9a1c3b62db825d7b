"""The tuned decoder: one implementation, configured for each family and tested against transformers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._errors import Refused
from sapwood._forest import Array, Forest, mix
from sapwood._kernels import attention, recurrence
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.logprobs import Scores, Targets
from sapwood._kernels.nf4 import block_size
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._models import balance
from sapwood._models.attention import fused_kernel, score_config
from sapwood._models.blocks import Block
from sapwood._models.cache_shapes import CacheShapes
from sapwood._models.causal_lm import CausalLM, Feature, ModelInputs, ModelOutput
from sapwood._models.config import LatentConfig, LayerConfig
from sapwood._models.costs import ActivationSizes, BlockMemory, Flops, SublayerMemory
from sapwood._models.execution import TokenShard
from sapwood._models.factory import ModuleFactory, NamedModule
from sapwood._models.layers import Embedding, OutputHead, TrainedRows
from sapwood._models.per_layer import PerLayerEmbeddings
from sapwood._models.score_head import ScoreHead
from sapwood._models.sublayer import ATTENTION, MLPS, AttentionContext, LayerContext, Mixer, Sublayer


class _Nodes(NamedTuple):
    """What the blocks need to know of the nodes, besides their kernels."""

    tokens: Tensor
    positions: Tensor | None
    rows: Tensor | None  # that go on after the last block's mixer, unless all do
    noises: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)


class Decoder(CausalLM):
    """Its modules have the names that they have in the family's transformers class."""

    limiting_reason = "its scoring head"

    def __init__(
        self, make: ModuleFactory, new_rows: range, load_balance: float, layers: Iterable[int] | None = None
    ) -> None:
        """`new_rows` of the token tables train beside the adapters. With `layers`, only those blocks are built."""
        super().__init__(config := make.config, make.execution, load_balance)
        vocab_size, hidden_size, tensor = config.vocab_size, config.hidden_size, make.execution.tensor
        first_token = tensor.chunk(vocab_size).start
        trained_rows = TrainedRows.of(new_rows, hidden_size) if new_rows else None
        self._constants: dict[tuple[float, ...], Tensor] = {}

        trunk = self._add_trunk()
        trunk.add("embedding", Embedding(vocab_size, hidden_size, first_token, trained_rows, config.pad_token_id))
        if positions := config.learned_positions:
            trunk.add("positions", Embedding(positions, hidden_size, tensor.chunk(positions).start))
        if config.per_layer_table:
            trunk.add("per_layer", PerLayerEmbeddings(make.within("trunk"), *config.per_layer_table))
        numbers, in_blocks = layers or range(len(config.layers)), make.within("trunk").within("blocks")
        trunk.add("blocks", nn.ModuleDict({str(n): Block(in_blocks.within(str(n)), n) for n in numbers}))
        trunk.add("norm", make.norm(hidden_size))

        if config.labels:
            self.score = ScoreHead(config.labels, hidden_size, tensor.size)
        else:
            if trained_rows and not config.tie_word_embeddings:
                trained_rows = TrainedRows.of(new_rows, hidden_size)
            settings = replace(make.execution.head, cap=config.logit_cap, first_token=first_token)
            self.lm_head = OutputHead(vocab_size, hidden_size, settings, trained_rows)
        if config.tie_word_embeddings:
            self.lm_head.weight = trunk.child("embedding").weight
        make.set_trainable(self)

    def _add_trunk(self) -> NamedModule:
        """In a multimodal model it stands a level deeper."""
        owner: nn.Module = self
        *outer, name = self.config.name_of("trunk").split(".")
        for step in outer:
            owner.add_module(step, inner := nn.Module())
            owner = inner
        owner.add_module(name, trunk := NamedModule(self.config))
        return trunk

    @property
    def _trunk(self) -> Any:
        return self.get_submodule(self.config.name_of("trunk"))

    @property
    def blocks(self) -> list[Block]:
        return list(self._trunk.child("blocks").values())

    @property
    def embeddings(self) -> list[Embedding]:
        tables = [
            self._trunk.child(role) for role in ("embedding", "positions")[: 1 + bool(self.config.learned_positions)]
        ]
        return tables + ([self._trunk.child("per_layer").table] if self.config.per_layer_table else [])

    @property
    def _prunes(self) -> bool:
        """Load balancing needs every node's routing."""
        return self.execution.prunes_last_block and not self.load_balance

    def prepare_inputs(self, forest: Forest, dropout_seed: int | None = None) -> ModelInputs:
        shard, put, layers = self.execution.forests.shard(forest), self.put, self.config.layers
        padded, own = shard.forest, shard.targets
        rows, row_of_target = self._predicting_rows(shard)
        noise = None if dropout_seed is None else node_noise(padded, dropout_seed)
        kinds = {self._kind_of_kernel(layer) for layer in layers if layer.attends}
        return ModelInputs(
            forest=forest,
            tokens=put(padded.tokens[shard.nodes]),
            positions=put(padded.positions[shard.nodes]),
            rows=put(rows),
            targets=Targets(put(row_of_target), put(padded.target_tokens[own]), put(padded.target_weights[own])),
            target_places=put(own),
            kernels={kind: self._kernel(shard, *kind) for kind in kinds},
            recurrence=self._recurrence(padded) if any(layer.is_recurrent for layer in layers) else None,
            attention_positions=put(padded.positions[shard.attention]),
            noises=(None, None) if noise is None else (put(noise[shard.between]), put(noise[shard.nodes])),
            paths=tuple(map(put, balance.paths_of(shard))) if self.load_balance else (),
        )

    def _predicting_rows(self, shard: TokenShard) -> tuple[Array, Array]:
        """Which of this device's nodes predict; and for each of its targets, which of those predicts it."""
        row_of_node, multiple = np.zeros(len(shard.forest), np.int64), self.execution.row_multiple
        row_of_node[shard.nodes] = np.arange(len(shard.nodes))
        rows, row_of_target = np.unique(row_of_node[shard.forest.target_nodes[shard.targets]], return_inverse=True)
        if multiple > 1:
            rows = np.pad(rows, (0, -len(rows) % multiple if len(rows) else multiple))
        return rows, row_of_target

    def _kind_of_kernel(self, layer: LayerConfig) -> tuple[str, int | None]:
        return fused_kernel(self.config, layer) if self.execution.fused_attention else "tiled", layer.window

    def _kernel(self, shard: TokenShard, name: str, window: int | None) -> AttentionKernel:
        kernel = attention.prepare(name, shard.forest, shard.attention, window, self.execution.device)
        return self.execution.forests.with_all_keys(kernel, shard.forest)

    def _recurrence(self, forest: Forest) -> RecurrentKernel:
        return self.execution.forests.with_all_nodes(
            recurrence.prepare(forest, self.execution.fused_recurrence), forest
        )

    def embed(self, inputs: ModelInputs) -> Tensor:
        return self._embedded(inputs.tokens, inputs.positions)

    def _embedded(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        config, dtype = self.config, self.execution.dtype
        hidden = self.embeddings[0](tokens).to(dtype)
        if config.learned_positions:
            hidden = hidden + self.embeddings[1](positions).to(dtype)
        return hidden if config.embedding_scale == 1 else hidden * config.embedding_scale

    def run_layers(
        self, hidden: Tensor, inputs: ModelInputs, layers: range | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        blocks = [block for block in self.blocks if layers is None or block.number in layers]
        if (
            layers
            and layers.start
            and (self.config.per_layer_table or any(one.layer.takes_keys for one in self.blocks))
        ):
            raise Refused("This model's layers take more than the hidden states from earlier ones, so can't run apart.")
        kernels = {
            one.number: inputs.kernels[self._kind_of_kernel(one.layer)] if one.layer.attends else inputs.recurrence
            for one in blocks
        }
        nodes = _Nodes(inputs.tokens, inputs.attention_positions, inputs.rows if self._prunes else None, inputs.noises)
        return self._through(blocks, hidden, nodes, kernels)

    def _through(
        self, blocks: list[Block], hidden: Tensor, nodes: _Nodes, kernels: Mapping[int, Any]
    ) -> tuple[Tensor, list[Tensor]]:
        config, (tokens, positions, rows, noises) = self.config, nodes
        own_inputs = self._trunk.child("per_layer")(tokens, hidden, noises[0]) if config.per_layer_table else ()
        attentions = {
            layer: self._attention(layer, positions) for layer in {one.layer for one in blocks} if layer.attends
        }
        routings, given = [], dict[int | None, tuple[Tensor, ...]]()
        for block in blocks:
            layer, kernel = block.layer, kernels.get(block.number)
            borrowed = given[layer.window] if layer.takes_keys else None
            context = LayerContext(
                attention=attentions[layer](kernel=kernel, keys_and_values=borrowed) if layer.attends else None,
                recurrence=kernel if layer.is_recurrent else None,
                noises=noises,
                per_layer_input=own_inputs[block.number] if own_inputs else None,
                reports_routing=bool(self.load_balance),
            )
            is_last = block.number == len(config.layers) - 1
            hidden, routing, keys_and_values = block(hidden, context, rows if is_last else None)
            routings += [] if routing is None else [routing]
            given |= {layer.window: keys_and_values} if keys_and_values else {}
        return hidden, routings

    def _constant(self, values: tuple[float, ...]) -> Tensor:
        """Copied to the device once, since a CUDA graph can't hold a copy from memory that is then freed."""
        if values not in self._constants:
            self._constants[values] = self.put(np.array(values, np.float32))
        return self._constants[values]

    def _attention(self, layer: LayerConfig, positions: Tensor | None) -> Callable[..., AttentionContext]:
        """All of the context that layers of one kind have in common."""
        assert positions is not None
        config, dtype, rotation, query_scales = self.config, self.execution.dtype, None, None
        if rope := layer.rope:
            angles = positions[:, None, None].float() * self._constant(rope.frequencies)
            cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
            size = layer.mixer.rope_dim if isinstance(layer.mixer, LatentConfig) else config.heads_of(layer).dim
            unrotated = cos.new_ones(len(cos), 1, size - 2 * len(rope.frequencies))
            rotation = torch.cat([cos, cos, unrotated], dim=-1).to(dtype), sin.to(dtype)
        if config.query_growth:
            rate, stride = config.query_growth
            query_scales = (1 + rate * (positions[:, None, None] // stride).log1p()).to(dtype)
        scoring = score_config(config, self._constant)
        return partial(AttentionContext, scoring=scoring, rotation=rotation, query_scales=query_scales)

    def _for_the_head(self, hidden: Tensor) -> Tensor:
        hidden = self._trunk.normalize("norm", hidden)
        return hidden if self.config.logit_scale == 1 else hidden * self.config.logit_scale

    def head(self, hidden: Tensor, inputs: ModelInputs, scale: float | None) -> Scores:
        weights, hidden = inputs.targets.weights, self._for_the_head(hidden)
        targets = inputs.targets._replace(weights=None if scale is None or weights is None else weights * scale)
        own, loss = self.output_head(hidden, None if self._prunes else inputs.rows, targets, inputs.head_function)
        log_probs = own.new_zeros(len(inputs.forest.target_nodes)).index_copy(0, inputs.target_places, own)
        return Scores(log_probs, loss)

    def forward(self, inputs: ModelInputs, scale: float | None = None) -> ModelOutput:
        hidden, routings = self.run_layers(self.embed(inputs), inputs)
        output = ModelOutput(*self.head(hidden, inputs, scale))
        if not inputs.paths:
            return output
        paths, weights = inputs.paths
        if self.config.balances_by_bias:
            self.expert_loads += [balance.loads_of(routings, paths)] if torch.is_grad_enabled() else []
            return output
        term = balance.balancing_term(routings, paths, weights, self.execution.forests)
        return output._replace(load_balance=term * (scale or 1))

    def advance(
        self, tokens: Tensor, positions: Tensor, kernels: Mapping[int, Any], rows: Tensor | None = None
    ) -> Tensor:
        return self._through(self.blocks, self._embedded(tokens, positions), _Nodes(tokens, positions, rows), kernels)[
            0
        ]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.logits(self._for_the_head(hidden))

    def cache_shapes(self) -> CacheShapes:
        layers = {block.number: block.token_mixer.cache_shape() for block in self.blocks if block.token_mixer}
        paths = [path for block in self.blocks for one in block.sublayers for path in one.active_paths]
        widest = max(path.copies * (sum(one.outputs for one in path.inward) + path.outward.inputs) for path in paths)
        working = widest * (12 if self.config.has_scans else 2) + 8 * self.config.hidden_size
        return CacheShapes(layers, self.config.vocab_size, working)

    def supports(self, feature: Feature) -> bool:
        return not (self.config.labels and feature is Feature.GGUF)

    def splits(self, ranks: int, quantized: bool) -> tuple[bool, bool]:
        def can_split(sublayer: Sublayer) -> bool:
            """No head or NF4 block may straddle ranks, and DoRA's norms need whole rows."""
            cuts_a_block = quantized and any(one.inputs % (block_size(one.inputs) * ranks) for one in sublayer.rowwise)
            has_dora = any(projection.is_dora for projection in (*sublayer.colwise, *sublayer.rowwise))
            return sublayer.can_split(ranks) and not cuts_a_block and not has_dora

        def all_can(kind: int) -> bool:
            return all(can_split(one) for block in self.blocks for one in block.sublayers if one.splits_with == kind)

        return (True, True) if ranks == 1 else (all_can(ATTENTION), all_can(MLPS))

    def idle_parameters(self) -> int:
        mixtures = [(block.layer.moe, block.child("moe").stacks) for block in self.blocks if block.layer.moe]
        held = [(moe, weight.numel()) for moe, stacks in mixtures for one in stacks for weight in one.parameters()]
        return sum(size - size * moe.top_k // moe.num_experts for moe, size in held)

    def flops(self) -> Flops:
        needs_grad = self.trains_all or bool(self.embeddings[0].new_rows)  # from the first weight that trains, onwards
        total = self._trunk.child("per_layer").projection.flops(needs_grad) if self.config.per_layer_table else 0
        per_key = Counter[float]()
        for block in self.blocks:
            after_mixing = 0
            for sublayer in block.sublayers:
                going_in = sublayer.flops_in(needs_grad)
                inward = (one for path in sublayer.active_paths for one in (*path.inward, *sublayer.colwise))
                needs_grad = needs_grad or any(projection.rank for projection in inward)
                if isinstance(sublayer, Mixer):
                    per_key[block.layer.window or math.inf] += sublayer.flops_per_key(needs_grad)
                    total, going_in = total + going_in + sublayer.flops_of_state(needs_grad), 0
                after_mixing += going_in + sublayer.flops_out(needs_grad)
                needs_grad = needs_grad or any(projection.rank for projection in sublayer.rowwise)
            total += after_mixing
        head = 2 * self.output_head.weight.numel() * (2 + self.output_head.weight.requires_grad)
        return Flops(total - after_mixing, after_mixing + head, dict(per_key))  # the last block prunes

    def block_memory(self, sizes: ActivationSizes) -> list[BlockMemory]:
        counts, nothing = Counter(self.config.layers), SublayerMemory(0, 0, 0)
        found = []
        for block in {block.layer: block for block in reversed(self.blocks)}.values():
            rest = [one.memory(sizes) for one in block.sublayers if one is not block.token_mixer]
            after = SublayerMemory(
                sum(one.saved for one in rest),
                sum(one.kept for one in rest),
                max((one.working for one in rest), default=0),
            )
            found.append(
                BlockMemory(
                    counts[block.layer], block.token_mixer.memory(sizes) if block.token_mixer else nothing, after
                )
            )
        return found

    def memory_beside_blocks(self, sizes: ActivationSizes) -> float:
        """The per-layer inputs, and what their norm saves."""
        table = self.config.per_layer_table
        return 2 * sizes.rows * len(self.config.layers) * table[1] * sizes.itemsize if table else 0

    def kernel_scratch(self, sizes: ActivationSizes, longest: int, fused_attention: bool) -> float:
        mixers = {block.layer: block.token_mixer for block in self.blocks}.values()
        return max((mixer.scratch(sizes, longest, fused_attention) for mixer in mixers if mixer), default=0)


def node_noise(forest: Forest, seed: int) -> Array:
    """[nodes] 32 bits that depend on the seed and on the node's prefix alone."""
    return (mix(forest.prefix_hashes() ^ np.uint64(seed)) >> np.uint64(32)).astype(np.int64)
