"""Attention over a paged KV cache, on the CPU: stores the new keys, attends to each span, and merges the parts.

A span is a run of queries with a run of the keys that they see. It gives a "part" of each of those queries' softmax.
A row is a query in one of the heads that share a key head.

How a pass is cut into spans depends on its batch and on the threads, and changes the last bits of the result. The
invariant form gives the same bits for any cut: each query has one part, which its spans carry on from one to the next.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._kernels.cpu.attention_tiles import BLOCK, HEIGHT
from sapwood._kernels.cpu.jit import Kernel, by_rows, share_of, workers_for
from sapwood._kernels.cpu.paged_parts import INITIAL_MAX_SCORE, attend_by_rows, attend_by_tiles, row_size
from sapwood._kernels.cpu.paged_spans import (
    Span,
    cut_by_queries,
    in_phases,
    share_out,
    share_out_whole,
    spans_by_prefix,
)
from sapwood._kernels.cpu.tiles import copy_row, round_up
from sapwood._kernels.cpu.vectors import LANES, Buffer, at, full, load, store
from sapwood._kernels.scores import ScoreConfig

_MAX_ROWS = 192  # of a span; they share each gathering of keys, and their sums stay in the L2 cache
_MAX_UNTILED_ROWS = LANES // 2 + HEIGHT  # more are worth a tile, though some of its lanes are idle
_KEY_READ_COST = 4  # what reading a key from memory costs, in rows that are multiplied by it
_MULTIPLICATIONS_PER_THREAD = 2**19
_NO_WINDOW = 2**31


class _KeysAndValues(Protocol):
    tensor: Tensor  # [slots, 2, kv_heads, head_dim]


class _Work(NamedTuple):
    """The spans that one kernel takes."""

    workers: int  # zero if there are no spans
    bounds: Tensor  # [workers + 1] where each worker's spans start
    spans: Tensor  # [spans, 6] the fields of a `Span`, and then its first query's part


class _Plan:
    """The work and the memory for the layers whose heads have one shape."""

    def __init__(
        self, spans: Iterable[Span], queries: int, heads: int, kv_heads: int, head_dim: int, is_invariant: bool
    ) -> None:
        self._group = heads // kv_heads
        self._slot_size = 2 * kv_heads * head_dim
        self._is_invariant = is_invariant
        self._query_of_part = list(range(queries)) if is_invariant else []
        self.phases: list[tuple[_Work, _Work]] = []  # each has its tiled work, and the rest
        max_untiled_queries = 0
        for phase in in_phases(spans, queries) if is_invariant else [spans]:
            tiled: list[Span] = []
            untiled: list[Span] = []
            for span in phase:
                (tiled if span.queries * self._group > _MAX_UNTILED_ROWS else untiled).append(span)
            # One kind waits for arithmetic and the other for memory, so each is shared out by itself.
            self.phases.append((self._work(tiled, LANES), self._work(untiled, HEIGHT)))
            max_untiled_queries = max([max_untiled_queries, *(span.queries for span in untiled)])

        query_of_part = np.array(self._query_of_part)
        parts = np.argsort(query_of_part, kind="stable")
        self.parts = torch.from_numpy(parts)  # by query
        self.part_bounds = torch.from_numpy(np.searchsorted(query_of_part[parts], np.arange(queries + 1)))
        self.sums = torch.empty(len(parts), heads, head_dim, dtype=torch.float32)
        self.softmaxes = torch.empty(len(parts), heads, 2, dtype=torch.float32)
        self.initial_softmax = torch.tensor([INITIAL_MAX_SCORE, 0.0], dtype=torch.float32)
        max_rows = round_up(max_untiled_queries * self._group, HEIGHT)
        max_workers = max(work.workers for _, work in self.phases)
        self.workspace = torch.empty(max_workers, kv_heads, max_rows, row_size(head_dim), dtype=torch.float32)
        self.no_slopes = torch.zeros(heads, dtype=torch.float32)
        self.no_sinks = torch.full((heads,), -math.inf, dtype=torch.float32)

    def _work(self, spans: list[Span], rows_at_once: int) -> _Work:
        """Shares the spans out among the threads, and numbers their parts."""
        key_costs = [round_up(span.queries * self._group, rows_at_once) + _KEY_READ_COST for span in spans]
        multiplications = self._slot_size * sum(span.keys * cost for span, cost in zip(spans, key_costs, strict=True))
        threads = min(torch.get_num_threads(), 1 + multiplications // _MULTIPLICATIONS_PER_THREAD)
        if self._is_invariant:
            bounds = share_out_whole(spans, key_costs, threads)
            fields = [(*span, span.first_query) for span in spans]
        else:
            pieces, bounds = share_out(spans, key_costs, threads)
            fields = []
            for piece in pieces:
                fields.append((*piece, len(self._query_of_part)))
                self._query_of_part += range(piece.first_query, piece.end_query)
        workers = len(bounds) - 1 if spans else 0
        return _Work(workers, torch.from_numpy(np.array(bounds)), torch.from_numpy(np.array(fields, np.int64)))


class CpuPagedAttention:
    """Paged attention for one forward pass, and for the layers that have one window. Its arithmetic is in fp32.

    It takes the fields of `PagedQueries`, and then the window. If it `is_invariant`, a query's output has the same bits
    whatever else is in the pass, and with any number of threads.
    """

    def __init__(
        self,
        table: Tensor,
        starts: Tensor,
        positions: Tensor,
        last_seen: Tensor,
        lengths: Array,
        window: int | None,
        is_invariant: bool = False,
    ) -> None:
        self._is_invariant = is_invariant
        self._last_seen = last_seen.numpy()
        self._window = window or _NO_WINDOW
        self._first_seen = positions.numpy() - self._window + 1
        self._table = table
        self._places = torch.stack([positions, last_seen])
        self._new_slots = table[starts + positions]
        multiple = BLOCK if is_invariant else 1
        self._spans = spans_by_prefix(table.numpy(), starts.numpy(), self._last_seen, lengths, multiple)
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def __call__(
        self, kv: _KeysAndValues, q: Tensor, k: Tensor | None, v: Tensor | None, scoring: ScoreConfig
    ) -> Tensor:
        cache = kv.tensor
        if k is not None and v is not None:
            _store(workers_for(k), cache, self._new_slots, by_rows(k), by_rows(v))

        plan = self._plan_for(q.shape[1], *cache.shape[2:])
        slopes = plan.no_slopes if scoring.slopes is None else scoring.slopes.float()
        sinks = plan.no_sinks if scoring.sinks is None else scoring.sinks.float()
        settings = self._window, float(scoring.scale), float(scoring.cap), self._is_invariant
        operands = plan.sums, plan.softmaxes, by_rows(q), cache, self._table, self._places, slopes, *settings
        if self._is_invariant:
            plan.sums.zero_()
            plan.softmaxes.copy_(plan.initial_softmax)
        for tiled, untiled in plan.phases:
            if tiled.workers:
                attend_by_tiles(*tiled, *operands)
            if untiled.workers:
                attend_by_rows(*untiled, plan.workspace, *operands)
        out = q.new_empty(q.shape)
        _merge(workers_for(plan.sums), out, plan.sums, plan.softmaxes, plan.parts, plan.part_bounds, sinks)
        return out

    def _plan_for(self, heads: int, kv_heads: int, head_dim: int) -> _Plan:
        shape = heads, kv_heads, head_dim
        if shape not in self._plans:
            queries = len(self._last_seen)
            max_rows = _MAX_ROWS
            if self._is_invariant:  # threads can't divide a shared prefix by its keys, so they divide its queries
                rows_per_thread = math.ceil(queries / torch.get_num_threads()) * heads // kv_heads
                max_rows = min(max_rows, max(rows_per_thread, LANES))
            max_queries = max(max_rows * kv_heads // heads, 1)
            spans = cut_by_queries(self._spans, max_queries, self._first_seen, self._last_seen)
            self._plans[shape] = _Plan(spans, queries, *shape, self._is_invariant)
        return self._plans[shape]


@Kernel
def _store(worker: int, workers: int, cache: Buffer, slots: Buffer, k: Buffer, v: Buffer) -> None:
    """Copies each new token's keys and values to its slot."""
    tokens, kv_heads, head_dim = k.shape
    first, last = share_of(worker, workers, tokens)
    for token in range(first, last):
        for head in range(kv_heads):
            copy_row(at(cache, slots[token], 0, head), head_dim, at(k, token, head), head_dim)
            copy_row(at(cache, slots[token], 1, head), head_dim, at(v, token, head), head_dim)


@Kernel
def _merge(
    worker: int,
    workers: int,
    out: Buffer,
    sums: Buffer,
    softmaxes: Buffer,
    parts: Buffer,
    part_bounds: Buffer,
    sinks: Buffer,
) -> None:
    """Writes each query's output from its parts, which are `parts[part_bounds[query] : part_bounds[query + 1]]`."""
    queries, heads, head_dim = out.shape
    first, last = share_of(worker, workers, queries * heads)
    for row in range(first, last):
        query = row // heads
        head = row % heads
        indices = range(part_bounds[query], part_bounds[query + 1])
        max_score = sinks[head]
        for index in indices:
            max_score = max(max_score, softmaxes[parts[index], head, 0])
        sum_exp = math.exp(sinks[head] - max_score)
        for index in indices:
            softmax = at(softmaxes, parts[index], head)
            softmax[0] = math.exp(softmax[0] - max_score)  # from here on, it is the part's weight
            sum_exp += softmax[0] * softmax[1]
        for start in range(0, head_dim, LANES):
            total = full(0.0)
            for index in indices:
                part = parts[index]
                total += load(at(sums, part, head, start), head_dim - start) * softmaxes[part, head, 0]
            store(at(out, query, head, start), total * (1 / sum_exp), head_dim - start)
