"""The "tuned decoder": Sapwood's own transformer, which is configured for each family and tested against transformers.

Its input is a "forest": a microbatch whose sequences are merged into prefix trees and laid flat. Each token of a forest
is a "node", and each token whose log-prob is wanted is a "target". A forward pass is `prepare_inputs`, `embed`,
`run_layers` and `run_head`, and a `Carry` takes the hidden states from one to the next. A block's "mixer" is its
attention or recurrent sublayer.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._forest import Forest
from sapwood._kernels import logprobs
from sapwood._kernels.logprobs import HeadConfig, Scores, Targets
from sapwood._kernels.pointwise import rms_norm
from sapwood._models import forest_inputs
from sapwood._models.attention_contexts import AttentionContexts
from sapwood._models.cache_shapes import CacheKey, CacheShapes, KeysShape, StateShape, ngram_cache_key
from sapwood._models.carry import Carry, kv_source_layer, kv_sources_before
from sapwood._models.causal_lm import CausalLM, Feature, GenerationInputs, ModelInputs, ModelOutput
from sapwood._models.costs import ActivationSizes, BlockMemory, BlockTraffic, Flops
from sapwood._models.decoder_modules import add_modules
from sapwood._models.execution import Splits
from sapwood._models.flops import count_flops
from sapwood._models.nn import balance
from sapwood._models.nn.blocks import Block
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.formats import WeightFormat
from sapwood._models.nn.layers import Embedding, OutputHead
from sapwood._models.nn.mtp import MTPBlock, of_parents
from sapwood._models.nn.ngrams import NGramTable
from sapwood._models.nn.sublayer import (
    ATTENTION,
    MIXTURES,
    MLPS,
    LayerContext,
    Sublayer,
    select,
)
from sapwood._models.vision.tower import ImageInputs, Tower


class _NodeInputs(NamedTuple):
    """What the blocks need to know about the nodes, besides their kernels."""

    positions: Tensor | None
    rows: Tensor | None  # the nodes that go on after the last block's mixer, or None if all do
    noises: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)  # as in `ModelInputs`
    paths: Tensor | None = None  # [sequences, nodes] each sequence's nodes, while the experts' load is counted
    replayed_experts: tuple[Tensor, Tensor] | None = None  # as in `ModelInputs`
    expert_record: Tensor | None = None  # as in `GenerationInputs`
    needs_index: bool = False  # as in `AttentionContext`


class Decoder(CausalLM):
    """A decoder-only transformer, or one pipeline stage of it.

    Its modules have the names that they have in the family's transformers class.
    """

    limiting_reason = "its scoring head"
    lm_head: OutputHead  # on a pipeline's last stage, unless the model has a scoring head

    def __init__(self, factory: ModuleFactory, new_rows: range, load_balance: float, tower: Tower | None) -> None:
        """`new_rows` are the rows of the embedding and the head that train beside the adapters."""
        config = factory.config
        super().__init__(config, factory.execution, load_balance)
        self._attention_contexts = AttentionContexts(config, self.execution.dtype, self.execution.device)
        add_modules(self, factory, new_rows)
        factory.set_trainable(self)

        self.tower = tower
        if tower:
            for name, module in tower.named_children():
                self.get_submodule("model").add_module(name, module)

    @property
    def _trunk(self) -> Any:
        return self.get_submodule(self.config.name_of("trunk"))

    @property
    def blocks(self) -> list[Block]:
        """Returns the blocks that this pipeline stage has."""
        return list(self._trunk.child("blocks").values())

    @property
    def main_blocks(self) -> list[Block]:
        """Returns this pipeline stage's blocks, without an MTP layer."""
        return [block for block in self.blocks if not isinstance(block, MTPBlock)]

    @property
    def embeddings(self) -> list[Embedding]:
        """Returns this pipeline stage's tables of token, position, per-layer and n-gram embeddings, in that order."""
        trunk = self._trunk
        tables = [trunk.child(role) for role in ("embedding", "positions") if trunk.has(role)]
        if trunk.has("per_layer"):
            tables.append(trunk.child("per_layer").table)
        return tables + [table.ngram_embedding for table in self._ngram_tables.values()]

    @property
    def _ngram_tables(self) -> dict[int, NGramTable]:
        """Returns this pipeline stage's tables of n-gram embeddings, by the layer that takes each."""
        tables = self._trunk.child("ngram_tables") if self._trunk.has("ngram_tables") else {}
        return {int(layer): table for layer, table in tables.items()}

    @property
    def before_blocks(self) -> list[nn.Module]:
        """Returns the modules that a pipeline's first stage has besides its blocks."""
        modules: list[nn.Module] = list(self.embeddings)
        if self.config.per_layer_table:
            modules.append(self._trunk.child("per_layer"))
        return modules

    @property
    def _has_balancing_term(self) -> bool:
        return bool(self.load_balance) and not self.config.balances_by_bias

    def prunes_last_block(self, tensor_ranks: int, expert_ranks: int) -> bool:
        """Returns whether, in such a layout, the last block drops the nodes that predict nothing after its mixer."""
        # The nodes that predict aren't spread evenly over tensor ranks, and experts' loads need every node's routing.
        return tensor_ranks == expert_ranks == 1 and not self.load_balance

    @property
    def _is_last_block_pruned(self) -> bool:
        return self.prunes_last_block(self.execution.tensor.size, self.execution.experts.ranks)

    @property
    def _is_output_pruned(self) -> bool:
        """Returns whether the main layers' output has only the nodes that predict. An MTP layer needs all of it."""
        return self._is_last_block_pruned and not self.config.has_mtp

    # The forward pass

    def prepare_inputs(self, forest: Forest, dropout_seed: int | None = None) -> ModelInputs:
        """Returns this device's inputs for a forest. LoRA dropout is on only if `dropout_seed` is given."""
        return forest_inputs.prepare(self, forest, dropout_seed)

    def embed(self, inputs: ModelInputs) -> Carry:
        """Returns the input of the first layer."""
        return self._embed_tokens(inputs.tokens, inputs.positions, inputs.noises[0], inputs.images, inputs.ngrams)

    def _embed_tokens(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        noise: Tensor | None = None,
        images: ImageInputs | None = None,
        ngrams: Tensor | None = None,
    ) -> Carry:
        config = self.config
        dtype = self.execution.dtype
        hidden = self.embeddings[0](tokens).to(dtype)
        if config.learned_positions:
            hidden = hidden + self.embeddings[1](positions).to(dtype)
        if config.embedding_scale != 1:
            hidden = hidden * config.embedding_scale
        if config.norms_embeddings:
            hidden = rms_norm(hidden, 1.0, config.norm.eps)
        deep_features: list[Tensor] = []
        if self.tower:
            hidden, *deep_features = self._insert_images(hidden, images, self.tower)
        per_layer_inputs = {layer: table(ngrams).to(dtype) for layer, table in self._ngram_tables.items()}
        if config.per_layer_table:
            per_layer_inputs = dict(enumerate(self._trunk.child("per_layer")(tokens, hidden, noise)))
        if config.has_mtp:
            per_layer_inputs[len(config.main_layers)] = hidden.detach()
        if config.streams:
            hidden = hidden.repeat(1, config.streams.count)
        return Carry(hidden, per_layer_inputs, image_features=dict(enumerate(deep_features)))

    def _insert_images(self, hidden: Tensor, images: ImageInputs | None, tower: Tower) -> list[Tensor]:
        """Returns the embeddings with the images' features in place, and then the features for each deep layer."""
        levels = [hidden]
        for _ in range(self.config.deep_layers):
            levels.append(torch.zeros_like(hidden))
        if images:
            features_by_level = tower.features(images).unbind(1)
            levels = [
                level.index_copy(0, images.nodes, features)
                for level, features in zip(levels, features_by_level, strict=False)
            ]
        if tower.trained_modules and torch.is_grad_enabled():
            # All ranks must go back through the same graph, whether or not they have images.
            levels = [level if level.requires_grad else level.detach().requires_grad_() for level in levels]
        return levels

    def empty_carry(self, inputs: ModelInputs) -> Carry:
        """Returns uninitialized tensors into which this pipeline stage receives the previous stage's carry."""
        config = self.config
        execution = self.execution
        empty = partial(torch.empty, dtype=execution.dtype, device=execution.device)
        num_layers = len(config.layers)
        first_layer = next((block.number for block in self.blocks), num_layers)
        num_nodes = len(inputs.tokens) // execution.tensor.size

        is_pruned = first_layer == num_layers and self._is_output_pruned  # the stage has only the head
        hidden = empty(len(inputs.rows) if is_pruned else num_nodes, config.stream_count * config.hidden_size)

        per_layer_inputs = {}
        if config.ngrams:
            later_layers = [number for number in config.ngram_layers if number >= first_layer]
            per_layer_inputs = {number: empty(num_nodes, config.ngrams.size) for number in later_layers}
        if config.per_layer_table:
            _, size = config.per_layer_table
            per_layer_inputs = {number: empty(num_nodes, size) for number in range(first_layer, num_layers)}

        if config.has_mtp:
            per_layer_inputs[num_layers - 1] = empty(num_nodes, config.hidden_size)

        shared_kv = {}
        for source in kv_sources_before(config, first_layer):
            heads = config.heads_of(config.layers[source])
            ranks = execution.tensor.size if execution.tensor.splits.attention else 1
            shape = (num_nodes * ranks, heads.keys // ranks, heads.dim)
            shared_kv[source] = (empty(shape), empty(shape))

        routing = None
        if self._has_balancing_term and config.moe_layers[0] < first_layer:
            routing = empty(num_nodes, 2, config.num_experts, dtype=torch.float32)

        deep_layers = range(first_layer, config.deep_layers)
        image_features = {number: empty(num_nodes, config.hidden_size) for number in deep_layers}
        return Carry(hidden, per_layer_inputs, shared_kv, routing, image_features)

    def run_layers(self, carry: Carry, inputs: ModelInputs, layers: range | None = None) -> Carry:
        """Runs the given layers, or by default all the layers that this pipeline stage has."""
        blocks = [block for block in self.main_blocks if layers is None or block.number in layers]
        kernels: dict[CacheKey, Any] = {}
        for block in blocks:
            if block.layer.attends:
                kernels[block.number] = inputs.kernels[forest_inputs.kernel_kind(self, block.layer, inputs.forest)]
            else:
                kernels[block.number] = inputs.recurrence
                kernels[ngram_cache_key(block.number)] = inputs.recurrence
        rows = inputs.rows if self._is_output_pruned else None
        paths = inputs.paths[0] if inputs.paths else None
        nodes = _NodeInputs(
            inputs.attention_positions,
            rows,
            inputs.noises,
            paths,
            inputs.replayed_experts,
            needs_index=inputs.needs_index,
        )
        return self._run_blocks(blocks, carry, nodes, kernels)

    def _run_blocks(
        self, blocks: list[Block], carry: Carry, nodes: _NodeInputs, kernels: Mapping[CacheKey, Any]
    ) -> Carry:
        """Runs the blocks in turn, for training or for generation. `kernels` has each layer's, by its number."""
        config = self.config
        hidden = carry.hidden
        per_layer_inputs = dict(carry.per_layer_inputs)
        shared_kv = dict(carry.keys_and_values)
        routing_sum = carry.routing
        image_features = dict(carry.image_features)
        attention_layers = {block.layer for block in blocks if block.layer.attends}
        context_makers = {layer: self._attention_contexts.maker(layer, nodes.positions) for layer in attention_layers}

        for block in blocks:
            layer = block.layer
            kernel = kernels.get(block.number)
            reused_kv = shared_kv[kv_source_layer(config, block.number)] if layer.takes_keys else None
            attention_context = None
            if layer.attends:
                make_context = context_makers[layer]
                attention_context = make_context(
                    kernel=kernel, keys_and_values=reused_kv, needs_index=nodes.needs_index
                )
            context = LayerContext(
                attention=attention_context,
                ngram_kernel=kernels[ngram_cache_key(block.number)] if layer.takes_ngrams else None,
                recurrence=kernel if layer.is_recurrent else None,
                noises=nodes.noises,
                per_layer_input=per_layer_inputs.pop(block.number, None),
                reports_routing=nodes.paths is not None,
            )
            if layer.moe:
                context = self._with_experts(context, nodes, block.number)
            is_last_block = block.number == len(config.layers) - 1
            rows = nodes.rows if is_last_block else None
            hidden, routing, keys_and_values = block(hidden, context, rows)

            if block.number in image_features:
                hidden = hidden + select(rows, image_features.pop(block.number))
            if keys_and_values:
                shared_kv[block.number] = keys_and_values
            if routing is not None and nodes.paths is not None and torch.is_grad_enabled():
                loads = balance.tokens_per_expert(routing, nodes.paths)
                self.expert_loads[block.number] = loads + self.expert_loads.get(block.number, 0)
            if routing is not None and self._has_balancing_term:
                routing_sum = routing if routing_sum is None else routing_sum + routing

        if shared_kv:
            still_needed = kv_sources_before(config, blocks[-1].number + 1)
            shared_kv = {source: shared_kv[source] for source in still_needed}
        return Carry(hidden, per_layer_inputs, shared_kv, routing_sum, image_features)

    def _with_experts(self, context: LayerContext, nodes: _NodeInputs, number: int) -> LayerContext:
        """Returns the context of layer `number`, with its part of the experts that are replayed or recorded."""
        if nodes.replayed_experts:
            index = self.config.moe_layers.index(number)
            # They are copied, since a compiled block would be specialized on the strides of a view.
            local_experts, gathered_experts = (experts[:, index].clone() for experts in nodes.replayed_experts)
            return context._replace(replayed_experts=(local_experts, gathered_experts))
        if nodes.expert_record is not None:
            return context._replace(expert_record=nodes.expert_record[:, self.config.moe_layers.index(number)])
        return context

    def _head_input(self, hidden: Tensor, noise: Tensor | None = None) -> Tensor:
        """Applies the final norm or mixes the residual streams, and applies the scale of the logits."""
        if self.config.streams:
            hidden = self._trunk.child("final_streams")(hidden, noise).mixed
        hidden = self._trunk.normalize("norm", hidden)
        if self.config.logit_scale != 1:
            hidden = hidden * self.config.logit_scale
        return hidden

    def run_head(self, carry: Carry, inputs: ModelInputs, scale: float | None) -> ModelOutput:
        """Returns the targets' log-probs, the loss and any load-balancing term, given the output of the last layer."""
        if inputs.add_mtp_loss:
            inputs.add_mtp_loss(self._mtp_loss(carry, inputs))
        noise = select(inputs.rows if self._is_output_pruned else None, inputs.noises[0])
        hidden = self._head_input(carry.hidden, noise)
        target_weights = None
        if scale is not None and inputs.targets.weights is not None:
            target_weights = inputs.targets.weights * scale
        targets = inputs.targets._replace(weights=target_weights)
        rows = None if self._is_output_pruned else inputs.rows
        local_log_probs, loss = self.output_head(hidden, rows, targets, inputs.head_function)
        num_targets = len(inputs.forest.target_nodes)
        log_probs = local_log_probs.new_zeros(num_targets).index_copy(0, inputs.target_places, local_log_probs)
        if carry.routing is None:
            return ModelOutput(log_probs, loss)

        paths, sequence_weights = inputs.paths
        mean_routing = carry.routing / len(self.config.moe_layers)
        balancing_term = balance.balancing_term(mean_routing, paths, sequence_weights, self.execution.forests)
        return ModelOutput(log_probs, loss, balancing_term * (scale or 1))

    @torch.no_grad()
    def _mtp_input(self, hidden: Tensor) -> Tensor:
        """Returns what an MTP layer takes of the main layers' output: all the streams, or else the normed states."""
        return hidden if self.config.streams else self._trunk.normalize("norm", hidden)

    def _mtp_loss(self, carry: Carry, inputs: ModelInputs) -> Tensor:
        """Returns the MTP layer's cross-entropy, summed over this device's targets. Only that layer gets a gradient."""
        block = self.blocks[-1]
        assert inputs.recurrence
        parent_outputs = of_parents(self._mtp_input(carry.hidden).detach(), inputs.recurrence)
        mtp_carry = Carry(parent_outputs, {block.number: carry.per_layer_inputs[block.number].detach()})
        kept_rows = inputs.rows if self._is_last_block_pruned else None
        nodes = _NodeInputs(inputs.attention_positions, kept_rows, inputs.noises, needs_index=inputs.needs_index)
        hidden = self._run_blocks(
            [block], mtp_carry, nodes, {block.number: inputs.kernels[forest_inputs.MTP_KERNEL]}
        ).hidden

        def with_frozen_head(hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig) -> Scores:
            return logprobs.log_probs(hidden, weight.detach(), targets, head)

        assert inputs.positions is not None
        has_a_parent = inputs.positions[inputs.rows[inputs.targets.rows]] > 0
        targets = Targets(inputs.targets.rows, inputs.targets.tokens, weights=has_a_parent * inputs.mtp_scale)
        return self.lm_head(hidden, None if self._is_last_block_pruned else inputs.rows, targets, with_frozen_head).loss

    # Generating, on a device that has the whole model

    def advance(self, inputs: GenerationInputs) -> Tensor:
        """Runs some new tokens through the layers, and returns the hidden states of `inputs.rows`."""
        carry = self._embed_tokens(inputs.tokens, inputs.positions, images=inputs.images, ngrams=inputs.ngrams)
        # If experts are recorded, no token is dropped, so that a record doesn't depend on which pass computed it.
        drops_tokens = inputs.expert_record is None and not self.config.has_mtp
        kept_rows = inputs.rows if drops_tokens else None
        nodes = _NodeInputs(inputs.positions, kept_rows, expert_record=inputs.expert_record, needs_index=True)
        hidden = self._run_blocks(self.main_blocks, carry, nodes, inputs.kernels).hidden
        if inputs.keep_outputs:
            inputs.keep_outputs(hidden)
        return hidden if drops_tokens else select(inputs.rows, hidden)

    def draft_logits(self, inputs: GenerationInputs, parent_outputs: Tensor) -> Tensor:
        """Runs tokens through the MTP layer alone, and returns its logits for the tokens after `inputs.rows`."""
        block = self.blocks[-1]
        embedded = self.embeddings[0](inputs.tokens).to(self.execution.dtype)
        carry = Carry(self._mtp_input(parent_outputs), {block.number: embedded})
        nodes = _NodeInputs(inputs.positions, inputs.rows, needs_index=True)
        return self.lm_head.logits(self._run_blocks([block], carry, nodes, inputs.kernels).hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the fp32 logits for hidden states from `advance`."""
        return self.lm_head.logits(self._head_input(hidden))

    def cache_shapes(self) -> CacheShapes:
        """Returns the shape of what each layer caches while the model generates."""
        layers: dict[CacheKey, KeysShape | StateShape] = {}
        for block in self.blocks:
            if block.token_mixer:
                layers[block.number] = block.token_mixer.cache_shape()
            if block.layer.takes_ngrams:
                layers[ngram_cache_key(block.number)] = block.child("ngram_input").cache_shape()
        inner_widths = []
        for sublayer in self._sublayers():
            for path in sublayer.active_paths:
                projected = sum(projection.outputs for projection in path.in_projections)
                inner_widths.append(path.copies * (projected + path.out_projection.inputs))
        copies = 12 if self.config.has_scans else 2
        working_size = max(inner_widths) * copies + 8 * self.config.stream_count * self.config.hidden_size
        output_size = self.config.stream_count * self.config.hidden_size if self.config.has_mtp else 0
        return CacheShapes(layers, self.config.vocab_size, working_size, output_size)

    # What it can do

    def _sublayers(self) -> list[Sublayer]:
        return [sublayer for block in self.blocks for sublayer in block.sublayers]

    def supports(self, feature: Feature) -> bool:
        """Returns whether the model has the feature. It has all, except that a scoring head can't be put in GGUF."""
        return not (self.config.labels and feature is Feature.GGUF)

    def splits(self, ranks: int, weight_format: WeightFormat, divides_experts: bool = False) -> Splits:
        """Returns which kinds of sublayer tensor parallelism can divide among this many ranks, in every layer."""

        def can_split(sublayer: Sublayer) -> bool:
            # No head or NF4 block may straddle ranks, and DoRA's norms need whole rows.
            keeps_blocks_whole = all(
                weight_format.can_split_inputs(projection.inputs, ranks) for projection in sublayer.rowwise
            )
            has_dora = any(projection.is_dora for projection in (*sublayer.colwise, *sublayer.rowwise))
            return sublayer.can_split(ranks) and keeps_blocks_whole and not has_dora

        def can_split_all(kind: int) -> bool:
            return all(can_split(sublayer) for sublayer in self._sublayers() if sublayer.splits_with == kind)

        if ranks == 1:
            return Splits()
        return Splits(
            attention=can_split_all(ATTENTION),
            mlps=can_split_all(MLPS),
            mixtures=can_split_all(MIXTURES) and not divides_experts,
        )

    # What it costs

    def idle_parameters(self) -> int:
        """Returns the number of parameters in the experts that a token doesn't go through, and in n-gram tables."""
        idle = sum(table.ngram_embedding.weight.numel() for table in self._ngram_tables.values())
        for block in self.blocks:
            moe = block.layer.moe
            if not moe:
                continue
            for stack in block.child("moe").stacks:
                for weight in stack.parameters():
                    active = weight.numel() * moe.top_k // moe.num_experts
                    idle += weight.numel() - active
        return idle

    def flops(self) -> Flops:
        """Returns the useful FLOPs of a forward and backward pass."""
        # Activations need a gradient from the first weight that trains onwards.
        trains_embeddings = self.trains_all or bool(self.embeddings[0].new_rows)
        needs_grad = trains_embeddings or bool(self.tower and self.tower.trained_modules)
        before_blocks = 0
        if self.config.per_layer_table:
            before_blocks = self._trunk.child("per_layer").projection.flops(needs_grad)
        before_head = 0
        if self.config.streams:
            final_gates = self._trunk.child("final_streams")
            before_head = final_gates.flops_in(True) + final_gates.flops_out(True)
        return count_flops(before_blocks, self.blocks, before_head, self.output_head.weight, needs_grad)

    def block_memory(self, layer: int, sizes: ActivationSizes) -> BlockMemory:
        """Returns the bytes of activations that one block needs."""
        return self.blocks[layer].memory(sizes)

    def block_traffic(self, layer: int, splits: Splits) -> BlockTraffic:
        """Returns what the ranks exchange in one block's forward pass."""
        return self.blocks[layer].traffic(splits)

    def memory_beside_blocks(self, sizes: ActivationSizes) -> float:
        """Returns the bytes of the per-layer inputs with what their norm saves, and of the streams' last gates."""
        if self.config.streams:
            ngram_size = self.config.ngrams.size * len(self.config.ngram_layers) if self.config.ngrams else 0
            return self._trunk.child("final_streams").memory(sizes).saved + sizes.rows * ngram_size * sizes.itemsize
        if not self.config.per_layer_table:
            return 0
        _, size = self.config.per_layer_table
        return 2 * sizes.rows * len(self.config.layers) * size * sizes.itemsize

    def kernel_scratch(self, sizes: ActivationSizes, longest: int, fused_attention: bool) -> float:
        """Returns the largest working memory, in bytes, that any mixer's kernel needs."""
        distinct_mixers = {block.layer: block.token_mixer for block in self.blocks}.values()
        return max((mixer.scratch(sizes, longest, fused_attention) for mixer in distinct_mixers if mixer), default=0)
