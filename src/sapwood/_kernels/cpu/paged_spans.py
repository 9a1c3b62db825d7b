"""Cuts one forward pass of paged attention into spans, and shares them out among the threads.

A span is a run of queries with a run of the keys that they see, in all heads. It gives a "part" of each query's
softmax, and those are merged at the end. So sequences can read a shared prefix together, and threads can split one.

Where the result must not depend on that cut, a query has one part, which goes through its spans in order.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array

_MIN_SHARED_KEYS = 32  # a shorter prefix isn't worth a span of its own
_MAX_SHARING_QUERIES = 32  # a longer chain fills its tiles by itself
_MIN_KEYS_PER_THREAD = 32
_SPAN_OVERHEAD = 12  # the cost of starting and finishing a span, in keys


class Span(NamedTuple):
    """The queries and the keys in these two half-open ranges. Key `j` is in slot `table[table_start + j]`."""

    first_query: int
    end_query: int
    first_key: int
    end_key: int
    table_start: int

    @property
    def queries(self) -> int:
        """The number of its queries."""
        return self.end_query - self.first_query

    @property
    def keys(self) -> int:
        """The number of its keys."""
        return self.end_key - self.first_key


def spans_by_prefix(
    table: Array, starts: Array, last_seen: Array, chain_lengths: Array, multiple: int = 1
) -> list[Span]:
    """Returns spans that cover each chain's keys once. Neighbouring chains have one span for the slots they share.

    Such a span ends at a multiple of `multiple`.
    """
    chain_ends = np.cumsum(chain_lengths)
    query_bounds = [0, *chain_ends.tolist()]
    table_starts = starts[chain_ends - 1].tolist()
    key_counts = (last_seen[chain_ends - 1] + 1).tolist()
    sharing_counts = np.where(chain_lengths <= _MAX_SHARING_QUERIES, key_counts, 0).tolist()
    slots = [table[start : start + count] for start, count in zip(table_starts, sharing_counts, strict=True)]
    shared_with_next = [_common_prefix_length(left, right) // multiple * multiple for left, right in pairwise(slots)]

    spans = []
    pending = [(0, len(chain_lengths), 0)]  # runs of chains, each with the first key that no span has yet
    while pending:
        first, end, first_key = pending.pop()
        is_alone = end - first == 1
        end_key = key_counts[first] if is_alone else min(shared_with_next[first : end - 1])
        if is_alone or end_key >= first_key + _MIN_SHARED_KEYS:
            spans.append(Span(query_bounds[first], query_bounds[end], first_key, end_key, table_starts[first]))
            first_key = end_key
        if not is_alone:
            worth_sharing = first_key + _MIN_SHARED_KEYS
            forks = [chain for chain in range(first + 1, end) if shared_with_next[chain - 1] < worth_sharing]
            pending += [(start, stop, first_key) for start, stop in pairwise([first, *forks, end])]
    return spans


def _common_prefix_length(left: Array, right: Array) -> int:
    length = min(len(left), len(right))
    differences = (left[:length] != right[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def cut_by_queries(spans: list[Span], max_queries: int, first_seen: Array, last_seen: Array) -> Iterator[Span]:
    """Yields the spans in pieces of at most `max_queries`, each without the keys that none of its queries sees."""
    first_keys = first_seen.tolist()
    last_keys = last_seen.tolist()
    for span in spans:
        for first in range(span.first_query, span.end_query, max_queries):
            end = min(first + max_queries, span.end_query)
            first_key = max(span.first_key, min(first_keys[first:end]))
            end_key = min(span.end_key, max(last_keys[first:end]) + 1)
            if first_key < end_key:
                yield Span(first, end, first_key, end_key, span.table_start)


def in_phases(spans: Iterable[Span], queries: int) -> list[list[Span]]:
    """Groups spans into phases that run in turn. A query has at most one span in each, and meets its keys in order."""
    phases: list[list[Span]] = []  # the last first, so that all chains' unshared keys fall into one phase
    later_phases = [0] * queries
    for span in sorted(spans, key=lambda span: -span.first_key):
        phase = max(later_phases[span.first_query : span.end_query])
        later_phases[span.first_query : span.end_query] = [phase + 1] * span.queries
        if phase == len(phases):
            phases.append([])
        phases[phase].append(span)
    return [sorted(phase) for phase in reversed(phases)]


def share_out_whole(spans: list[Span], key_costs: list[int], threads: int) -> list[int]:
    """Gives each worker a run of whole spans at about an equal cost. Returns where each one's start: [workers + 1]."""
    costs = np.array([(span.keys + _SPAN_OVERHEAD) * cost for span, cost in zip(spans, key_costs, strict=True)])
    midpoints = costs.cumsum() - costs / 2
    return np.unique(np.searchsorted(midpoints, np.linspace(0, costs.sum(), threads + 1))).tolist()


def share_out(spans: list[Span], key_costs: list[int], threads: int) -> tuple[list[Span], list[int]]:
    """Gives each worker a run of the spans at an equal cost, cutting a span by its keys where a share ends within it.

    `key_costs` has the cost of one key in each span. Returns the spans, and where each worker's start: [workers + 1].
    """
    workers = min(threads, 1 + sum(span.keys for span in spans) // _MIN_KEYS_PER_THREAD)
    total_cost = sum((span.keys + _SPAN_OVERHEAD) * cost for span, cost in zip(spans, key_costs, strict=True))
    pieces: list[Span] = []
    bounds = [0]
    spent = 0
    for span, cost in zip(spans, key_costs, strict=True):
        rest = span
        while len(bounds) < workers:
            keys_left_in_share = (total_cost * len(bounds) // workers - spent) // cost
            if keys_left_in_share >= rest.keys:
                break
            if keys_left_in_share > 0:
                cut = rest.first_key + keys_left_in_share
                pieces.append(rest._replace(end_key=cut))
                rest = rest._replace(first_key=cut)
                spent += keys_left_in_share * cost
            bounds.append(len(pieces))
        pieces.append(rest)
        spent += (rest.keys + _SPAN_OVERHEAD) * cost
    return pieces, [*bounds, len(pieces)]
