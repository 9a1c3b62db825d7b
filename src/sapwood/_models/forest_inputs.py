"""Makes one device's inputs for the tuned decoder from a "forest", a microbatch whose sequences are prefix trees.

Each token of a forest is a "node", and each token whose log-prob is wanted is a "target".
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array, Forest
from sapwood._kernels import attention, cudnn, recurrence
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.logprobs import Targets
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._models.config import LayerConfig, ModelConfig
from sapwood._models.execution import Execution, TokenShard
from sapwood._models.nn import balance
from sapwood._models.nn.attention import fused_kernel
from sapwood._models.nn.mtp import without_roots
from sapwood._models.nn.ngrams import ngrams_in
from sapwood._models.nn.noise import node_noise
from sapwood._models.vision.tower import grid_positions

MTP_KERNEL = "mtp"  # the key of the attention kernel of a multi-token prediction (MTP) layer


class KernelKind(NamedTuple):
    """All that an attention kernel is prepared for, besides the forest."""

    name: str
    window: int | None
    is_two_way: bool
    num_heads: int
    head_dim: int


def prepare(model: CausalLM, forest: Forest, dropout_seed: int | None) -> ModelInputs:
    """Returns the model's inputs for this device's share of a forest."""
    put = model.put
    config = model.config
    execution = model.execution
    shard = execution.forests.shard(forest)
    padded = shard.forest
    rows, row_of_target = _predicting_rows(shard, execution.row_multiple)
    noise = None if dropout_seed is None else node_noise(padded, dropout_seed)
    needs_recurrence = config.has_mtp or any(layer.is_recurrent for layer in config.layers)
    replayed_experts = None
    if padded.experts is not None:
        replayed_experts = (put(padded.experts[shard.between]), put(padded.experts[shard.nodes]))
    ngrams = None
    if config.ngrams and execution.stage.is_first:
        ngrams = put(ngrams_in(padded, config.ngrams)[shard.nodes])
    return ModelInputs(
        forest=forest,
        tokens=model.token_ids(padded.tokens[shard.nodes]),
        positions=put(padded.positions[shard.nodes]),
        rows=put(rows),
        targets=Targets(
            rows=put(row_of_target),
            tokens=put(padded.target_tokens[shard.targets]),
            weights=put(padded.target_weights[shard.targets]),
        ),
        target_places=put(shard.targets),
        kernels=_attention_kernels(model, forest, shard),
        recurrence=_recurrent_kernel(execution, padded) if needs_recurrence else None,
        attention_positions=put(_rope_positions(config, padded)[shard.attention]),
        noises=(None, None) if noise is None else (put(noise[shard.between]), put(noise[shard.nodes])),
        replayed_experts=replayed_experts,
        paths=tuple(map(put, balance.sequence_paths(shard))) if model.counts_loads else (),
        images=model.image_inputs(padded.tokens[shard.between], padded.images),
        ngrams=ngrams,
        needs_index=_needs_index(config, forest),
    )


def kernel_kind(model: CausalLM, layer: LayerConfig, forest: Forest) -> KernelKind:
    """Returns the key under which layers share an attention kernel. Only the tiled one takes an index."""
    config = model.config
    is_fused = model.execution.fused_attention and not (layer.indexer and _needs_index(config, forest))
    name = fused_kernel(config, layer) if is_fused else "tiled"
    heads = config.heads_of(layer)
    return KernelKind(name, layer.window, config.is_two_way(layer), heads.queries, heads.dim)


def _needs_index(config: ModelConfig, forest: Forest) -> bool:
    """Returns whether a sequence is so long that an indexer hides keys. Otherwise the indexers needn't run."""
    return bool(forest.positions.max(initial=0) >= config.dense_length)


def _rope_positions(config: ModelConfig, forest: Forest) -> Array:
    """Returns the positions that RoPE uses: [nodes], or [nodes, 3] where images have rows and columns."""
    if forest.images and config.vision and config.vision.rope_sections:
        return grid_positions(forest)
    return forest.positions


def _predicting_rows(shard: TokenShard, multiple: int) -> tuple[Array, Array]:
    """Returns the rows of this device's nodes that predict, and for each local target its index in those rows."""
    row_of_node = np.zeros(len(shard.forest), np.int64)
    row_of_node[shard.nodes] = np.arange(len(shard.nodes))
    target_nodes = shard.forest.target_nodes[shard.targets]
    rows, row_of_target = np.unique(row_of_node[target_nodes], return_inverse=True)
    if multiple > 1:
        padding = -len(rows) % multiple if len(rows) else multiple
        rows = np.pad(rows, (0, padding))
    return rows, row_of_target


def _attention_kernels(model: CausalLM, forest: Forest, shard: TokenShard) -> dict[Hashable, AttentionKernel]:
    """Returns a kernel for each kind of attention that the model has."""
    config = model.config
    kinds = {kernel_kind(model, layer, forest) for layer in config.main_layers if layer.attends}
    kernels: dict[Hashable, AttentionKernel] = {kind: _attention_kernel(model.execution, shard, kind) for kind in kinds}
    if config.has_mtp:
        mtp_shard = replace(shard, forest=without_roots(shard.forest))
        mtp_kind = kernel_kind(model, config.layers[-1], forest)
        kernels[MTP_KERNEL] = _attention_kernel(model.execution, mtp_shard, mtp_kind)
    return kernels


def _attention_kernel(execution: Execution, shard: TokenShard, kind: KernelKind) -> AttentionKernel:
    name, window, is_two_way, num_heads, head_dim = kind
    device = execution.device
    local_heads = max(num_heads // execution.tensor.size, 1)
    cudnn_length = cudnn.min_length(local_heads, head_dim, device)
    kernel = attention.prepare(name, shard.forest, shard.attention, window, device, is_two_way, cudnn_length)
    return execution.forests.with_all_keys(kernel, shard.forest)


def _recurrent_kernel(execution: Execution, forest: Forest) -> RecurrentKernel:
    kernel = recurrence.prepare(forest, execution.fused_recurrence)
    return execution.forests.with_all_nodes(kernel, forest)
