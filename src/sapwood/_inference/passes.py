"""Runs one forward pass of generation: turns chains into a model's inputs, with kernels that use the cache.

A "chain" is one sequence's run of new tokens, and a "slot" is a token's place in the KV cache.
"""

from collections.abc import Sequence
from functools import cache as memoized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from sapwood._forest import Array
from sapwood._inference.cache import Cache
from sapwood._inference.sequences import Chain, TokenSequence
from sapwood._kernels import paged
from sapwood._kernels.paged import IndexedPagedAttention, PagedAttention, PagedKV, PagedQueries
from sapwood._kernels.resumed_recurrence import RecurrentChains, ResumedRecurrence
from sapwood._kernels.scores import ScoreConfig
from sapwood._models.cache_shapes import CacheKey, KeysShape
from sapwood._models.causal_lm import CausalLM, GenerationInputs
from sapwood._models.config import NGramConfig
from sapwood._models.vision.tower import grid_positions, position_shift_after


class ForwardPass:
    """One pass over some chains, of which those of one token must come first."""

    def __init__(self, model: CausalLM, cache: Cache, chains: Sequence[Chain], is_invariant: bool = False) -> None:
        self._model = model
        self._chains = chains
        lengths = np.array([chain.length for chain in chains])
        self._ends = np.cumsum(lengths)
        self._tokens = np.array([token for chain in chains for token in tokens_of(chain)])
        self._positions = positions_of(chains, lengths)
        table, starts = slot_table(chains, lengths)
        has_images = bool((self._tokens < 0).any())

        positions = model.put(self._positions)
        queries = PagedQueries(model.put(table), model.put(starts), positions, positions, lengths)
        two_way_queries = queries._replace(last_seen=model.put(self._last_seen())) if has_images else queries
        self._cache = cache
        self._queries = queries
        is_dense = self._positions.max() < model.config.dense_length
        self._kernels = attention_kernels(model, cache, queries, two_way_queries, is_invariant, is_dense)
        self._recurrences: dict[CacheKey, ResumedRecurrence] = {}
        if cache.states:
            states = RecurrentChains(lengths, model.put(np.array([chain.sequence.state for chain in chains])))
            has_drafts = any(chain.drafts for chain in chains)
            for layer, stored in cache.states.items():
                self._recurrences[layer] = ResumedRecurrence(states, stored, defers_commit=has_drafts)

    def run(self, expert_record: Tensor | None = None) -> Tensor:
        """Returns the hidden states of each chain's outputs in turn. Its tokens' experts go to any `expert_record`."""
        model = self._model
        outputs = [
            range(end - chain.outputs, end) for chain, end in zip(self._chains, self._ends.tolist(), strict=True)
        ]
        output_rows = np.array([row for rows in outputs for row in rows], np.int64)
        images = [image for chain in self._chains for image in chain.sequence.request.images]
        ngrams = model.config.ngrams
        inputs = GenerationInputs(
            tokens=model.token_ids(self._tokens),
            positions=model.put(self._rope_positions()),
            kernels=self._kernels | self._recurrences,
            rows=model.put(output_rows) if len(output_rows) < len(self._tokens) else None,
            images=model.image_inputs(self._tokens, images),
            expert_record=expert_record,
            ngrams=model.put(ngrams_of(self._chains, ngrams)) if ngrams else None,
            keep_outputs=self._cache.output_keeper(self._queries),
        )
        return model.advance(inputs)

    def commit(self, kept_lengths: Sequence[int]) -> None:
        """Leaves each recurrent state as it was after that many of its chain's tokens. Only drafts need this."""
        for recurrence in self._recurrences.values():
            recurrence.commit(np.array(kept_lengths))

    def _chains_with_images(self) -> list[tuple[TokenSequence, slice]]:
        """Returns the sequences whose requests have images, each with its rows in the pass."""
        chains = zip(self._chains, self._ends.tolist(), strict=True)
        return [
            (chain.sequence, slice(end - chain.length, end)) for chain, end in chains if chain.sequence.request.images
        ]

    def _last_seen(self) -> Array:
        """Returns the last position that each token sees, where attention is bidirectional within an image."""
        last_seen = self._positions.copy()
        for sequence, rows in self._chains_with_images():
            in_image = rows.start + np.flatnonzero(self._tokens[rows] < 0)
            last_seen[in_image] = sequence.prompt_forest.last_seen_two_ways()[self._positions[in_image]]
        return last_seen

    def _rope_positions(self) -> Array:
        """Returns the positions that RoPE uses: [tokens], or [tokens, 3] where images have rows and columns."""
        vision = self._model.config.vision
        if not vision or not vision.rope_sections:
            return self._positions
        rope_positions = np.repeat(self._positions[:, None], 3, axis=1)
        for sequence, rows in self._chains_with_images():
            positions = self._positions[rows]
            rope_positions[rows] += rope_shift(sequence)
            in_prompt = np.flatnonzero(positions < len(sequence.request.prompt))
            if len(in_prompt):
                rope_positions[rows.start + in_prompt] = grid_positions(sequence.prompt_forest)[positions[in_prompt]]
        return rope_positions


def tokens_of(chain: Chain) -> list[int]:
    """Returns a chain's tokens, with its drafts."""
    return [*chain.sequence.tokens[chain.start : chain.end], *chain.drafts]


def ngrams_of(chains: Sequence[Chain], settings: NGramConfig) -> Array:
    """Returns each of the chains' tokens with those before it, as `GenerationInputs.ngrams` has them."""
    reach = settings.order - 1
    windows = []
    for chain in chains:
        earlier = chain.sequence.tokens[max(chain.start - reach, 0) : chain.start]
        tokens = np.array([*[settings.end_token] * (reach - len(earlier)), *earlier, *tokens_of(chain)])
        windows.append(np.lib.stride_tricks.sliding_window_view(tokens, settings.order))
    return np.concatenate(windows)


def positions_of(chains: Sequence[Chain], lengths: Array) -> Array:
    """Returns the position of each of the chains' tokens in its sequence. `lengths` are the chains'."""
    offsets = np.array([chain.start for chain in chains]) - (np.cumsum(lengths) - lengths)
    return np.arange(lengths.sum()) + np.repeat(offsets, lengths)


def slot_table(chains: Sequence[Chain], lengths: Array) -> tuple[Array, Array]:
    """Returns the slots of the chains' sequences end to end, and for each token where its sequence's slots start."""
    slots = [chain.sequence.slots for chain in chains]
    starts = np.cumsum([0, *map(len, slots[:-1])])
    return np.concatenate(slots), np.repeat(starts, lengths)


def rope_shift(sequence: TokenSequence) -> int:
    """Returns what a prompt's images add to the RoPE positions of the tokens after them."""
    if not sequence.request.images:
        return 0
    return sum(map(position_shift_after, sequence.prompt_forest.images))


def attention_kernels(
    model: CausalLM,
    cache: Cache,
    queries: PagedQueries,
    two_way_queries: PagedQueries,
    is_invariant: bool = False,
    is_dense: bool = True,
) -> dict[CacheKey, Any]:
    """Returns each attention layer's kernel. Those that let an image's tokens see each other get `two_way_queries`.

    `is_dense` says that no query is so far on in its sequence that an indexer would hide any key from it.
    """
    config = model.config

    @memoized
    def prepared(window: int | None, is_two_way: bool) -> PagedAttention:
        return paged.prepare(two_way_queries if is_two_way else queries, window, model.execution.dtype, is_invariant)

    kernels: dict[CacheKey, Any] = {}
    for layer, shape in cache.shapes.layers.items():
        if isinstance(shape, KeysShape):
            assert isinstance(layer, int)
            is_two_way = two_way_queries is not queries and config.is_two_way(config.layers[layer])
            kernel = prepared(shape.window, is_two_way)
            if shape.index_size:
                kernel = IndexedPagedAttention(queries, kernel if is_dense else None)
            layer_cache = cache.keys_and_values[layer]
            kernels[layer] = (
                partial(_read_only, kernel, layer_cache) if shape.is_borrowed else partial(kernel, layer_cache)
            )
    return kernels


def _read_only(kernel: PagedAttention, kv: PagedKV, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
    """Attends for a layer that borrows its keys and values from an earlier one, which has stored them."""
    return kernel(kv, q, None, None, scoring)
