"""Runs attention over a forest on variable-length flash attention, as one operator with its own backward pass.

A forest is a microbatch whose sequences share equal prefixes, with one node for each token. `flash_calls` expresses its
mask as several calls of the kernel, whose results this file merges.

The operator reads the number of its calls and their sizes from a tensor on the host. So the kernel is told each call's
true longest sequence, and yet one compiled graph serves every forest.
"""

from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._forest import Array, Forest
from sapwood._kernels import cudnn
from sapwood._kernels.flash_calls import CallKind, flash_calls
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.transfer import to_device

# If the longest sequence has one query, the kernel takes a path for decoding, which lays its results out differently.
_MIN_LONGEST = 2
_SIZES_OF_ROWS = 7  # the span's start and stop, the longest sequence, and the lengths of four tables
_BOUNDS, _NODES, _ROWS_BY_NODE, _NODE_OFFSETS = range(4)  # those tables


@dataclass(frozen=True)
class Flash:
    """Variable-length flash attention, prepared for one forest. It can't soft-cap scores or add ALiBi."""

    tables: Tensor  # int32, on the device: the tables of each call's queries and keys, end to end
    sizes: Tensor  # on the host: for each call, its kind, and the sizes of its queries and keys
    window: int

    @classmethod
    def of(cls, forest: Forest, window: int | None, device: torch.device, cudnn_length: int | None = None) -> "Flash":
        """Plans the kernel's calls for this forest, and packs their description into two tensors.

        Chains with at least `cudnn_length` keys may go to cuDNN.
        """
        tables: list[Array] = []
        sizes: list[int] = []
        for call in flash_calls(forest, window, cudnn_length):
            sizes.append(int(call.kind))
            for sequences in zip(*call.sequences, strict=True):  # the queries, and then the keys
                row_sizes, row_tables = _Rows.describe(sequences)
                sizes += row_sizes
                tables += row_tables
        packed_tables = to_device(np.concatenate(tables).astype(np.int32), device)
        return cls(packed_tables, torch.tensor(sizes), window or 0)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
        return flash_attention(q, k, v, scoring.sinks, self.tables, self.sizes, self.window, scoring.scale)[0]


class _Rows(NamedTuple):
    """The nodes that are a call's queries or its keys. Unless they are the whole span in order, they are gathered."""

    span: slice  # from the first of the nodes to the last; the tables count nodes from its start
    longest: int
    tables: Tensor  # the whole forest's. A view costs the host time in each layer, so each is made only when needed.
    table_starts: list[int]  # where each of these rows' four tables starts, and where the last ends

    @property
    def is_gathered(self) -> bool:
        return self.table_starts[_NODES + 1] > self.table_starts[_NODES]

    @property
    def bounds(self) -> Tensor:
        """[sequences + 1] the row at which each sequence starts."""
        return self._table(_BOUNDS)

    @property
    def nodes(self) -> Tensor:
        """[rows] each row's node, if they are gathered."""
        return self._table(_NODES)

    def _table(self, number: int) -> Tensor:
        return self.tables[self.table_starts[number] : self.table_starts[number + 1]]

    @staticmethod
    def describe(sequences: tuple[Array, ...]) -> tuple[list[int], list[Array]]:
        """Returns the sizes and the tables from which `_unpack_calls` makes these rows."""
        lengths = [len(sequence) for sequence in sequences]
        nodes = np.concatenate(sequences)
        span = np.arange(nodes.min(), nodes.max() + 1)
        tables = [np.cumsum([0, *lengths])]
        if np.array_equal(nodes, span):
            tables += [nodes[:0]] * 3
        else:
            rows_by_node = np.argsort(nodes, kind="stable")
            tables += [nodes - span[0], rows_by_node, np.searchsorted(nodes[rows_by_node], span)]
        longest = max(*lengths, _MIN_LONGEST)
        sizes = [int(span[0]), int(span[-1]) + 1, longest, *map(len, tables)]
        return sizes, tables

    def take(self, x: Tensor) -> Tensor:
        """Returns these rows of x: [nodes, ...]. They are a view of it unless they are gathered."""
        if self.is_gathered:
            return x[self.span].index_select(0, self.nodes)
        return x[self.span]

    def first_nodes(self, count: int) -> Tensor:
        """Returns the nodes of the first `count` gathered rows, counted from the forest's start."""
        start = self.table_starts[_NODES]
        nodes = self.tables[start : start + count]
        return nodes + self.span.start if self.span.start else nodes

    def write_back(self, x: Tensor, rows: Tensor) -> None:
        """Makes changes to the result of `take` reach x. No node may have several rows."""
        if self.is_gathered:
            x[self.span][self.nodes] = rows

    def accumulate(self, total: Tensor | None, grad: Tensor, num_nodes: int) -> Tensor:
        """Adds the rows' gradients to their nodes' total, which is None at first."""
        if self.is_gathered:
            rows_by_node = self._table(_ROWS_BY_NODE)  # [rows] the rows, sorted by node
            node_offsets = self._table(_NODE_OFFSETS)  # [span] where each node's rows start among those
            # This sums each node's copies in a fixed order and in fp32, which `index_add_` on a GPU does not.
            sums = functional.embedding_bag(rows_by_node, grad.flatten(1), node_offsets, mode="sum")
            grad = sums.unflatten(1, grad.shape[1:])
        if total is None:
            if len(grad) == num_nodes:
                return grad.contiguous()
            total = grad.new_zeros(num_nodes, *grad.shape[1:])
        total[self.span].add_(grad)
        return total


class _Call(NamedTuple):
    """One call of the kernel, as it is unpacked from the tensors of `Flash`."""

    queries: _Rows
    keys: _Rows
    kind: CallKind

    @property
    def is_causal(self) -> bool:
        return self.kind != CallKind.UNMASKED

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp of the call's queries."""
        if self.kind == CallKind.CAUSAL_ON_CUDNN:
            return self._frame().attend(q, k, v, scale)
        return _compat.varlen_flash_attention(*self._inputs(q, k, v), self._options(window, scale))

    def gradients(
        self, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the call's rows of q, k and v."""
        if self.kind == CallKind.CAUSAL_ON_CUDNN:
            return self._frame().gradients(grad, out, lse, q, k, v, scale)
        call_grad, call_out, call_lse = map(self.queries.take, (grad, out, lse))
        return _compat.varlen_flash_attention_backward(
            call_grad, *self._inputs(q, k, v), call_out, call_lse, self._options(window, scale)
        )

    def accumulate_keys(self, total: Tensor | None, grad: Tensor, num_nodes: int) -> Tensor:
        """Adds the gradient of the call's keys or values to their nodes' total, which is None at first."""
        if self.kind != CallKind.CAUSAL_ON_CUDNN:
            return self.keys.accumulate(total, grad, num_nodes)
        if total is None:
            total = grad.new_zeros(num_nodes, *grad.shape[1:])
        self._frame().add_to_keys(total, grad)
        return total

    def _frame(self) -> cudnn.Frame:
        num_ancestors = self.keys.longest - self.queries.longest
        ancestors = self.keys.first_nodes(num_ancestors) if self.keys.is_gathered else None
        return cudnn.Frame(self.queries.span, num_ancestors, ancestors)

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries.take(q), self.keys.take(k), self.keys.take(v)

    def _options(self, window: int, scale: float) -> _compat.VarlenOptions:
        return _compat.VarlenOptions(
            query_bounds=self.queries.bounds,
            key_bounds=self.keys.bounds,
            max_queries=self.queries.longest,
            max_keys=self.keys.longest,
            is_causal=self.is_causal,
            window=window if self.is_causal else 0,
            scale=scale,
        )


def _unpack_calls(tables: Tensor, sizes: Tensor) -> list[_Call]:
    """Reads the calls back from the two tensors that `Flash.of` packs them into."""
    numbers = iter(sizes.numpy().tolist())
    offset = 0

    def next_rows() -> _Rows:
        nonlocal offset
        start, stop, longest, *table_lengths = islice(numbers, _SIZES_OF_ROWS)
        table_starts = list(accumulate(table_lengths, initial=offset))
        offset = table_starts[-1]
        return _Rows(slice(start, stop), longest, tables, table_starts)

    return [_Call(next_rows(), next_rows(), CallKind(kind)) for kind in numbers]


@_compat.custom_op("sapwood::flash_attention")
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tables: Tensor, sizes: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output, [nodes, heads, head_dim], and the log-sum-exp of each query's scores, [nodes, heads]."""
    calls = _unpack_calls(tables, sizes)
    causal_results = [call.attend(q, k, v, window, scale) for call in calls if call.is_causal]
    causal_outs, causal_lses = zip(*causal_results, strict=True)
    out = _concatenate(causal_outs)
    lse = _concatenate(causal_lses)
    for call in calls[len(causal_results) :]:
        _merge(out, lse, call.queries, *call.attend(q, k, v, window, scale))
    if sinks is not None:
        out.mul_(torch.sigmoid(lse - sinks)[..., None])
        lse = torch.logaddexp(lse, sinks)
    return out, lse


def _concatenate(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _merge(out: Tensor, lse: Tensor, queries: _Rows, prefix_out: Tensor, prefix_lse: Tensor) -> None:
    """Merges the queries' attention to a shared prefix into their attention to all other keys, in place."""
    merged_out = queries.take(out)
    merged_lse = queries.take(lse)
    lse_difference = (prefix_lse - merged_lse)[..., None]
    merged_out.mul_(torch.sigmoid(-lse_difference)).addcmul_(prefix_out, torch.sigmoid(lse_difference))
    torch.logaddexp(merged_lse, prefix_lse, out=merged_lse)
    queries.write_back(out, merged_out)
    queries.write_back(lse, merged_lse)


@_compat.custom_op("sapwood::flash_attention_backward")
def _flash_attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Tensor,
    sizes: Tensor,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v.

    Given the merged output and log-sum-exp, each call yields exactly its own keys' part of the gradients.
    """
    grad_k: Tensor | None = None
    grad_v: Tensor | None = None

    def backward_of(call: _Call) -> Tensor:
        """Adds the call's part to the keys' and the values' gradients, and returns that of its queries."""
        nonlocal grad_k, grad_v
        call_grad_q, call_grad_k, call_grad_v = call.gradients(grad, out, lse, q, k, v, window, scale)
        grad_k = call.accumulate_keys(grad_k, call_grad_k, len(k))
        grad_v = call.accumulate_keys(grad_v, call_grad_v, len(v))
        return call_grad_q

    calls = _unpack_calls(tables, sizes)
    grad_q = _concatenate(tuple(backward_of(call) for call in calls if call.is_causal))
    for call in calls:
        if not call.is_causal:
            call.queries.accumulate(grad_q, backward_of(call), len(q))
    assert grad_k is not None and grad_v is not None
    return grad_q, grad_k, grad_v


@flash_attention.register_fake
def _output_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@_flash_attention_backward.register_fake
def _gradient_shapes(grad: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, sinks, tables, sizes = ctx.saved_tensors
    gradients = _flash_attention_backward(grad.contiguous(), out, lse, q, k, v, tables, sizes, ctx.window, ctx.scale)
    grad_sinks = None
    if ctx.needs_input_grad[3]:
        sink_probabilities = (sinks - lse).exp()
        grad_sinks = -(sink_probabilities * (grad.float() * out).sum(-1)).sum(0)
    return *gradients, grad_sinks, None, None, None, None


flash_attention.register_autograd(_backward, setup_context=_save_for_backward)
