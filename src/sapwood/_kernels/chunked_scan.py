"""Runs the linear recurrence (Mamba-2's, or the gated delta rule) in plain PyTorch and fp32, a chunk at a time.

It runs over a forest: a microbatch whose sequences share equal prefixes, as trees of tokens (nodes). A chunk is a short
unbranched run of nodes, and a level is the chunks of one depth. Within a chunk the recurrence is a few matmuls. Only
the states go from chunk to chunk, one level after another, and a parent's state gets the sum of its children's
gradients.

Each node decays the state and adds `outer(k, write)` to it. In Mamba-2 the write is `beta * v`. In the delta rule it is
beta times the error, which is v less what the state recalls for k.

Chunked tensors are [chunks, key heads, value heads per key head, nodes, ...].
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.segments import segments_of, unbranched
from sapwood._kernels.transfer import to_device

SIZES = (16, 32, 64)
_COST_OF_A_STATE = 16  # in nodes
_MIN_LOG_DECAY = -30.0  # what is smaller counts as zero; denormal numbers are very slow on a CPU


class _ChunkLevel(NamedTuple):
    """The chunks of one depth, which run together."""

    chunks: slice
    with_children: slice  # those of them that pass a state on
    parents: Tensor | None  # [chunks] each one's parent, as an index into the level before; None for roots


class _Chunks:
    """One forest's chunks, worked out once for all the layers. Short ones are padded with their own first node."""

    def __init__(self, tree: np.ndarray, device: torch.device) -> None:
        _, run_lengths = unbranched(tree)

        def cost(size: int) -> int:
            num_chunks = (-(-run_lengths // size)).sum()
            return num_chunks * (size + _COST_OF_A_STATE)

        self.size = min(SIZES, key=cost)
        starts, lengths, levels = segments_of(tree, self.size)
        is_real = np.arange(self.size) < lengths[:, None]
        self._nodes = starts[:, None] + np.arange(self.size) * is_real  # [chunks, size]
        self._device = device
        # [nodes] each node's slot, counted through all the chunks
        self._slots = np.flatnonzero(is_real)[np.argsort(self._nodes[is_real])]
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}
        self.is_real = to_device(is_real[:, None, None, :, None], device)
        num_roots = levels[0].segments.stop if levels else 0
        self.with_parent = slice(num_roots, None)  # the chunks that go on from another
        self.tree_of_root = starts[:num_roots].argsort().argsort()  # [roots] each one's place among the forest's trees
        self.levels: list[_ChunkLevel] = []
        for chunks, num_with_children, parents in levels:
            with_children = slice(chunks.start, chunks.start + num_with_children)
            parents_on_device = None if parents is None else to_device(parents, device)
            self.levels.append(_ChunkLevel(chunks, with_children, parents_on_device))

    def _rows_for(self, heads: int) -> tuple[Tensor, Tensor]:
        """Returns the indices that take rows into chunks, and those that take them back. A row is a node's head."""
        if heads not in self._rows:
            chunk, slot = np.divmod(self._slots[:, None], self.size)
            to_chunks = self._nodes[:, None] * heads + np.arange(heads)[:, None]
            to_nodes = (chunk * heads + np.arange(heads)) * self.size + slot
            self._rows[heads] = to_device(to_chunks.ravel(), self._device), to_device(to_nodes.ravel(), self._device)
        return self._rows[heads]

    def chunks_and_slots(self, nodes: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns each node's chunk, and its slot within that chunk."""
        chunk, slot = np.divmod(self._slots[nodes], self.size)
        return to_device(chunk, self._device), to_device(slot, self._device)

    def gather(self, tensor: Tensor, key_heads: int) -> Tensor:
        """Returns tensor: [nodes, heads, width] as a chunked tensor in fp32."""
        _, heads, width = tensor.shape
        to_chunks, _ = self._rows_for(heads)
        rows = tensor.flatten(0, 1).index_select(0, to_chunks)
        return rows.float().view(len(self._nodes), key_heads, heads // key_heads, self.size, width)

    def scatter(self, chunked: Tensor, like: Tensor) -> Tensor:
        """Undoes `gather`, into the shape and dtype of `like`. The filler (padding) at the end gets zeros."""
        result = like.new_empty(like.shape)
        num_nodes = len(self._slots)
        rows = chunked.to(like.dtype).flatten(0, -2)
        _, to_nodes = self._rows_for(like.shape[1])
        torch.index_select(rows, 0, to_nodes, out=result[:num_nodes].view(len(to_nodes), rows.shape[1]))
        result[num_nodes:].zero_()
        return result


@lru_cache(maxsize=1)  # by the tensor's identity
def _chunks(tree: Tensor, device: torch.device) -> _Chunks:
    return _Chunks(tree.numpy(), device)


def _exp_(logs: Tensor) -> Tensor:
    """Exponentiates log-decays in place. Those below `_MIN_LOG_DECAY` become exactly zero."""
    decays = logs.clamp_(min=_MIN_LOG_DECAY - 1).exp_()
    return functional.threshold(decays, np.exp(_MIN_LOG_DECAY), 0, inplace=True)


def _sum_over_value_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape[2] == 1 else tensor.sum(2, keepdim=True)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _reverse_cumsum(tensor: Tensor) -> Tensor:
    return tensor.flip(-2).cumsum(-2).flip(-2)


class ChunkedScan:
    """The recurrence over one forest. `inputs` are q, k, v, log_decay and beta.

    The constructor finds each chunk's first state and what each node writes. The output and the gradients both start
    from those. The trees start from zeros, or in a forward pass alone from `initial_states`, which is
    [trees, heads, key size, value size].
    """

    def __init__(
        self, inputs: tuple[Tensor, ...], tree: Tensor, use_delta_rule: bool, initial_states: Tensor | None = None
    ) -> None:
        q, k, v, log_decay, beta = inputs
        key_heads = k.shape[1]
        chunks = _chunks(tree, q.device)
        self._inputs = inputs
        self._chunks = chunks
        self._use_delta_rule = use_delta_rule
        self._q = chunks.gather(q, key_heads)
        self._k = chunks.gather(k, key_heads)
        values = chunks.gather(v, key_heads)
        log_decays = chunks.gather(log_decay[..., None], key_heads) * chunks.is_real
        self._beta = chunks.gather(beta[..., None], key_heads) * chunks.is_real

        # The decay from each node to each later one. It is summed anew, since a difference of long sums loses digits.
        self._decay = _exp_(log_decays.expand(-1, -1, -1, -1, chunks.size).tril(-1).cumsum(-2)).tril_()
        self._decay_from_start = _exp_(log_decays.cumsum(-2))
        self._decay_to_end = self._decay[..., -1, :, None]
        if use_delta_rule:  # each node's write takes those before it into account
            self._key_products = self._k @ self._k.mT
            identity = torch.eye(chunks.size, device=q.device)
            inverse = torch.linalg.solve_triangular(
                self._beta * self._key_products, identity, upper=False, unitriangular=True
            )
            self._solution = self._decay * inverse
        self._errors = values  # the delta rule subtracts what the first state recalls, once that is known
        self._writes = torch.empty_like(values) if use_delta_rule else self._beta * values
        self._first_states = values.new_empty(*values.shape[:3], k.shape[2], v.shape[2])
        self._with_state = chunks.with_parent  # the chunks that start from a state
        if initial_states is not None:
            by_root = initial_states[to_device(chunks.tree_of_root, q.device)]
            self._first_states[: len(by_root)] = by_root.unflatten(1, (key_heads, -1))
            self._with_state = slice(0, None)
        self._propagate_states()

    def _propagate_states(self) -> None:
        """Fills in each chunk's first state, and the delta rule's writes, level by level from the roots."""
        k = self._k
        states = self._first_states
        last_states = states[:0]
        for level, with_children, parents in self._chunks.levels:
            has_state = level.start >= self._with_state.start
            if parents is not None:
                torch.index_select(last_states, 0, parents, out=states[level])
            if self._use_delta_rule:
                if has_state:
                    self._errors[level].addcmul_(self._decay_from_start[level], k[level] @ states[level], value=-1)
                torch.matmul(self._solution[level], self._beta[level] * self._errors[level], out=self._writes[level])
            last_states = k[with_children].mT @ (self._decay_to_end[with_children] * self._writes[with_children])
            if has_state:
                last_states.addcmul_(self._decay_from_start[with_children, :, :, -1:], states[with_children])

    def output(self) -> Tensor:
        """Returns the output: [nodes, heads, value size]."""
        with_state = self._with_state
        out = ((self._q @ self._k.mT) * self._decay) @ self._writes
        out[with_state].addcmul_(
            self._decay_from_start[with_state], self._q[with_state] @ self._first_states[with_state]
        )
        return self._chunks.scatter(out, self._inputs[2])

    def states_at(self, nodes: np.ndarray) -> Tensor:
        """Returns the state after each of these nodes has written to it: [nodes, heads, key size, value size]."""
        chunk, slot = self._chunks.chunks_and_slots(nodes)
        written = self._k[chunk].mT @ (self._decay[chunk, :, :, slot, :, None] * self._writes[chunk])
        has_a_first_state = (chunk >= self._with_state.start)[:, None, None, None, None]
        first = torch.where(has_a_first_state, self._first_states[chunk], 0)
        return written.addcmul_(self._decay_from_start[chunk, :, :, slot, :, None], first).flatten(1, 2)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """Returns the gradient of each input, given the output's."""
        q = self._q
        k = self._k
        chunks = self._chunks
        with_parent = chunks.with_parent
        grad = chunks.gather(grad, k.shape[1]) * chunks.is_real
        scores = q @ k.mT
        grad_k = torch.zeros_like(k)
        grad_log_decay = torch.zeros_like(self._beta)
        grad_read = grad * self._decay_from_start
        grad_errors = self._propagate_gradients((scores * self._decay).mT @ grad, grad_read, grad_k, grad_log_decay)
        grad_v = grad_errors * self._beta
        grad_beta = _dot(grad_errors, self._errors)

        # Through the matrices within a chunk. `grad_pair_decay` is the gradient of the log-decay between two nodes.
        grad_scores = (grad @ self._writes.mT).mul_(self._decay)
        grad_pair_decay = grad_scores * scores
        grad_scores = _sum_over_value_heads(grad_scores)
        grad_q = grad_scores @ k
        grad_k += grad_scores.mT @ q
        if self._use_delta_rule:
            coupling = (grad_errors @ self._writes.mT).mul_(self._decay).tril_(-1).neg_()
            grad_beta += _dot(coupling, self._key_products)
            grad_pair_decay.addcmul_(coupling.mul_(self._beta), self._key_products)
            grad_k += _sum_over_value_heads(coupling + coupling.mT) @ k
        grad_node_decay = grad_pair_decay.tril_(-1).sum(-1, keepdim=True) - grad_pair_decay.sum(-2)[..., None]

        # Through what queries and keys read from the first state.
        first_states = self._first_states[with_parent]
        from_state = grad_read[with_parent] @ first_states.mT
        grad_q[with_parent] += _sum_over_value_heads(from_state)
        grad_node_decay[with_parent] += _dot(from_state, q[with_parent])
        if self._use_delta_rule:
            from_state = (grad_v[with_parent] * self._decay_from_start[with_parent]) @ first_states.mT
            grad_k[with_parent] -= _sum_over_value_heads(from_state)
            grad_node_decay[with_parent] -= _dot(from_state, k[with_parent])

        grad_log_decay = grad_log_decay + _reverse_cumsum(grad_node_decay)
        gradients = grad_q, grad_k, grad_v, grad_log_decay, grad_beta
        return [chunks.scatter(gradient, like) for gradient, like in zip(gradients, self._inputs, strict=True)]

    def _propagate_gradients(
        self, grad_writes: Tensor, grad_read: Tensor, grad_k: Tensor, grad_log_decay: Tensor
    ) -> Tensor:
        """Adds what comes through each chunk's last state to the gradients, in place, from the deepest level up.

        Returns the gradient of `beta * errors`.
        """
        k = self._k
        levels = self._chunks.levels
        grad_last = self._first_states[:0]
        for depth in reversed(range(len(levels))):
            level, with_children, parents = levels[depth]
            decay_to_end = self._decay_to_end[with_children]
            writes = self._writes[with_children]
            through_state = (k[with_children] @ grad_last).mul_(decay_to_end)
            grad_writes[with_children] += through_state
            grad_k[with_children] += _sum_over_value_heads((decay_to_end * writes) @ grad_last.mT)
            grad_log_decay[with_children, :, :, 1:] += _dot(through_state, writes)[..., :-1, :].cumsum(-2)
            if self._use_delta_rule:
                grad_writes[level] = self._solution[level].mT @ grad_writes[level]
            if parents is None:
                break
            grad_first = self._q[level].mT @ grad_read[level]
            if self._use_delta_rule:
                grad_first -= k[level].mT @ (grad_writes[level] * (self._beta[level] * self._decay_from_start[level]))
            grad_carried = grad_last.mul_(self._decay_from_start[with_children, :, :, -1:])
            grad_first[: len(grad_carried)] += grad_carried
            first_states = self._first_states[with_children]
            grad_log_decay[with_children] += (grad_carried * first_states).sum((-2, -1), keepdim=True)
            parent_chunks = levels[depth - 1].with_children
            grad_last = torch.zeros_like(self._first_states[parent_chunks]).index_add_(0, parents, grad_first)
        return grad_writes
