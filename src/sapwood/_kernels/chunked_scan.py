"""The linear recurrence in plain PyTorch and fp32, a chunk of nodes at a time.

Within a chunk the recurrence is a few matmuls. Only the states go from chunk to chunk, one depth after another, and a
parent's state gets the sum of its children's gradients.

Tensors are [chunks, key heads, value heads for each, nodes, ...].
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.segments import segments_of, unbranched
from sapwood._kernels.transfer import to_device

SIZES = (16, 32, 64)
_COST_OF_A_STATE = 16  # in nodes
_LEAST_LOG_DECAY = -30.0  # what is smaller counts as zero; denormal numbers are very slow on a CPU


class _Chunks:
    """One forest's chunks, worked out once for all the layers. Short ones are padded with their own first node."""

    def __init__(self, tree: np.ndarray, device: torch.device) -> None:
        _, runs = unbranched(tree)
        self.size = min(SIZES, key=lambda size: (-(-runs // size)).sum() * (size + _COST_OF_A_STATE))
        starts, lengths, levels = segments_of(tree, self.size)
        is_real = np.arange(self.size) < lengths[:, None]
        self._nodes, self._device = starts[:, None] + np.arange(self.size) * is_real, device
        self._slots = np.flatnonzero(is_real)[np.argsort(self._nodes[is_real])]
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}
        self.is_real = to_device(is_real[:, None, None, :, None], device)
        self.later = slice(levels[0].segments.stop if levels else 0, None)  # those that start from a state
        self.levels = [
            (own, slice(own.start, own.start + bearing), None if parents is None else to_device(parents, device))
            for own, bearing, parents in levels
        ]

    def _rows_for(self, heads: int) -> tuple[Tensor, Tensor]:
        """Each head of each node is a row. These take the rows into chunks, and back."""
        if heads not in self._rows:
            chunk, slot = np.divmod(self._slots[:, None], self.size)
            into = self._nodes[:, None] * heads + np.arange(heads)[:, None]
            back = (chunk * heads + np.arange(heads)) * self.size + slot
            self._rows[heads] = to_device(into.ravel(), self._device), to_device(back.ravel(), self._device)
        return self._rows[heads]

    def places_of(self, nodes: np.ndarray) -> tuple[Tensor, Tensor]:
        """Their chunks, and where they stand in them."""
        chunk, slot = np.divmod(self._slots[nodes], self.size)
        return to_device(chunk, self._device), to_device(slot, self._device)

    def gather(self, tensor: Tensor, key_heads: int) -> Tensor:
        _, heads, width = tensor.shape
        rows = tensor.flatten(0, 1).index_select(0, self._rows_for(heads)[0])
        return rows.float().view(len(self._nodes), key_heads, heads // key_heads, self.size, width)

    def scatter(self, chunked: Tensor, like: Tensor) -> Tensor:
        """With zeros for the filler."""
        result, nodes = like.new_empty(like.shape), len(self._slots)
        rows, back = chunked.to(like.dtype).flatten(0, -2), self._rows_for(like.shape[1])[1]
        torch.index_select(rows, 0, back, out=result[:nodes].view(len(back), rows.shape[1]))
        result[nodes:].zero_()
        return result


@lru_cache(maxsize=1)  # by the tensor's identity
def _chunks(tree: Tensor, device: torch.device) -> _Chunks:
    return _Chunks(tree.numpy(), device)


def _exp_(logs: Tensor) -> Tensor:
    return functional.threshold(logs.clamp_(min=_LEAST_LOG_DECAY - 1).exp_(), np.exp(_LEAST_LOG_DECAY), 0, inplace=True)


def _over_value_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape[2] == 1 else tensor.sum(2, keepdim=True)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _sums_from_the_end(tensor: Tensor) -> Tensor:
    return tensor.flip(-2).cumsum(-2).flip(-2)


class ChunkedScan:
    """The constructor finds each chunk's first state and what each node writes. Both passes start from those."""

    def __init__(self, inputs: tuple[Tensor, ...], tree: Tensor, corrects: bool) -> None:
        q, k, v, log_decay, rate = self._inputs = inputs
        self._chunks, self._corrects, key_heads = _chunks(tree, q.device), corrects, k.shape[1]
        chunks = self._chunks
        self._q, self._k, values = (chunks.gather(tensor, key_heads) for tensor in (q, k, v))
        logs, self._rate = (chunks.gather(one[..., None], key_heads) * chunks.is_real for one in (log_decay, rate))

        # From each node to each later one. Summed anew, since a difference of long sums loses its digits.
        self._decay = _exp_(logs.expand(-1, -1, -1, -1, chunks.size).tril(-1).cumsum(-2)).tril_()
        self._from_start, self._to_end = _exp_(logs.cumsum(-2)), self._decay[..., -1, :, None]
        if corrects:  # each node's write takes those before it into account
            self._overlaps = self._k @ self._k.mT
            identity = torch.eye(chunks.size, device=q.device)
            inverse = torch.linalg.solve_triangular(
                self._rate * self._overlaps, identity, upper=False, unitriangular=True
            )
            self._solution = self._decay * inverse
        self._errors = values  # less, once they are known, what the first state recalls
        self._writes = torch.empty_like(values) if corrects else self._rate * values
        self._states = values.new_empty(*values.shape[:3], k.shape[2], v.shape[2])
        self._sweep()

    def _sweep(self) -> None:
        k, states, last_states = self._k, self._states, self._states[:0]
        for own, bearing, parents in self._chunks.levels:
            if parents is not None:
                torch.index_select(last_states, 0, parents, out=states[own])
            if self._corrects:
                if parents is not None:
                    self._errors[own].addcmul_(self._from_start[own], k[own] @ states[own], value=-1)
                torch.matmul(self._solution[own], self._rate[own] * self._errors[own], out=self._writes[own])
            last_states = k[bearing].mT @ (self._to_end[bearing] * self._writes[bearing])
            if parents is not None:
                last_states.addcmul_(self._from_start[bearing, :, :, -1:], states[bearing])

    def output(self) -> Tensor:
        later = self._chunks.later
        out = ((self._q @ self._k.mT) * self._decay) @ self._writes
        out[later].addcmul_(self._from_start[later], self._q[later] @ self._states[later])
        return self._chunks.scatter(out, self._inputs[2])

    def states_at(self, nodes: np.ndarray) -> Tensor:
        """[nodes, heads, key size, value size] after each of these has been written."""
        chunk, slot = self._chunks.places_of(nodes)
        written = self._k[chunk].mT @ (self._decay[chunk, :, :, slot, :, None] * self._writes[chunk])
        has_a_first_state = (chunk >= self._chunks.later.start)[:, None, None, None, None]
        first = torch.where(has_a_first_state, self._states[chunk], 0)
        return written.addcmul_(self._from_start[chunk, :, :, slot, :, None], first).flatten(1, 2)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        q, k, chunks, later = self._q, self._k, self._chunks, self._chunks.later
        grad, scores = chunks.gather(grad, k.shape[1]) * chunks.is_real, q @ k.mT
        grad_k, grad_logs = torch.zeros_like(k), torch.zeros_like(self._rate)
        grad_read = grad * self._from_start
        grad_errors = self._sweep_back((scores * self._decay).mT @ grad, grad_read, grad_k, grad_logs)
        grad_v, grad_rate = grad_errors * self._rate, _dot(grad_errors, self._errors)

        # Through the matrices within a chunk. `by_pair` is the gradient of the log-decay between two nodes.
        grad_scores = (grad @ self._writes.mT).mul_(self._decay)
        by_pair, grad_scores = grad_scores * scores, _over_value_heads(grad_scores)
        grad_q = grad_scores @ k
        grad_k += grad_scores.mT @ q
        if self._corrects:
            coupling = (grad_errors @ self._writes.mT).mul_(self._decay).tril_(-1).neg_()
            grad_rate += _dot(coupling, self._overlaps)
            by_pair.addcmul_(coupling.mul_(self._rate), self._overlaps)
            grad_k += _over_value_heads(coupling + coupling.mT) @ k
        by_node = by_pair.tril_(-1).sum(-1, keepdim=True) - by_pair.sum(-2)[..., None]

        # Through what queries and keys read from the first state.
        from_state = grad_read[later] @ self._states[later].mT
        grad_q[later] += _over_value_heads(from_state)
        by_node[later] += _dot(from_state, q[later])
        if self._corrects:
            from_state = (grad_v[later] * self._from_start[later]) @ self._states[later].mT
            grad_k[later] -= _over_value_heads(from_state)
            by_node[later] -= _dot(from_state, k[later])

        found = grad_q, grad_k, grad_v, grad_logs + _sums_from_the_end(by_node), grad_rate
        return list(map(chunks.scatter, found, self._inputs))

    def _sweep_back(self, grad_writes: Tensor, grad_read: Tensor, grad_k: Tensor, grad_logs: Tensor) -> Tensor:
        """Adds what comes through each chunk's last state. Gives the gradient of the errors times their rates."""
        k, grad_last, levels = self._k, self._states[:0], self._chunks.levels
        for depth, (own, bearing, parents) in reversed(list(enumerate(levels))):
            to_end, writes = self._to_end[bearing], self._writes[bearing]
            through_state = (k[bearing] @ grad_last).mul_(to_end)
            grad_writes[bearing] += through_state
            grad_k[bearing] += _over_value_heads((to_end * writes) @ grad_last.mT)
            grad_logs[bearing, :, :, 1:] += _dot(through_state, writes)[..., :-1, :].cumsum(-2)
            if self._corrects:
                grad_writes[own] = self._solution[own].mT @ grad_writes[own]
            if parents is None:
                break
            grad_first = self._q[own].mT @ grad_read[own]
            if self._corrects:
                grad_first -= k[own].mT @ (grad_writes[own] * (self._rate[own] * self._from_start[own]))
            kept = grad_last.mul_(self._from_start[bearing, :, :, -1:])
            grad_first[: len(kept)] += kept
            grad_logs[bearing] += (kept * self._states[bearing]).sum((-2, -1), keepdim=True)
            grad_last = torch.zeros_like(self._states[levels[depth - 1][1]]).index_add_(0, parents, grad_first)
        return grad_writes
