"""Runs causal attention for one long sequence on cuDNN, which on Hopper is far ahead of FlashAttention 2.

cuDNN takes only as many queries as keys, and builds a kernel for each length that it meets. So a sequence is given to
it as a frame: consecutive nodes of the forest, rounded up to one of a few lengths. A frame starts with a row for each
of the sequence's ancestors. Those rows, and the ones past its end, hold other queries, whose results are dropped.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn import functional

from sapwood import _compat

# A sequence costs the host about a millisecond in each layer. With fewer keys than this, or fewer elements in its
# queries, the device saves too little and has too little else to do meanwhile.
MIN_LENGTH = 2048
_MIN_ELEMENTS = 2048 * 2560
_HEAD_DIMS = (64, 128)
_LENGTHS_PER_DOUBLING = 8
_HOPPER = 9
_UNREACHABLE_LSE = 1e30  # a row with this log-sum-exp has probabilities of zero, and so adds to no gradient


def is_faster_on(device: torch.device) -> bool:
    """Returns whether cuDNN's attention is enabled, and is ahead of the flash kernel that this device would run."""
    if device.type != "cuda" or torch.version.hip or torch_attention.current_flash_attention_impl():
        return False
    is_enabled = torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()
    return is_enabled and torch.cuda.get_device_capability(device)[0] == _HOPPER


def min_length(num_heads: int, head_dim: int, device: torch.device) -> int | None:
    """Returns how many keys a sequence with these query heads needs to run on cuDNN, or None if none is to."""
    if head_dim not in _HEAD_DIMS or not is_faster_on(device):
        return None
    return max(MIN_LENGTH, _MIN_ELEMENTS // (num_heads * head_dim))


def suits(num_queries: int, num_keys: int, window: int | None) -> bool:
    """Returns whether a causal sequence is mostly queries, and has no key that the sliding window hides."""
    num_ancestors = num_keys - num_queries
    return num_keys <= (window or num_keys) and 3 * num_ancestors <= num_keys


def frame_length(num_keys: int) -> int:
    """Returns the least length that holds this many keys, of the few that cuDNN is given."""
    power_of_two_below = 2 ** (num_keys.bit_length() - 1)
    step = max(power_of_two_below // _LENGTHS_PER_DOUBLING, 1)
    return num_keys + -num_keys % step


class Frame(NamedTuple):
    """One causal sequence, as cuDNN is given it. Tensors have a row for each node of the forest."""

    nodes: slice  # the sequence's queries, which are also its last keys
    num_ancestors: int  # how many keys come before those
    ancestors: Tensor | None  # [num_ancestors] their nodes, unless they stand right before the queries

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output, [queries, heads, head_dim], and the log-sum-exp, [queries, heads]."""
        out, lse = _compat.cudnn_attention(self._framed(q), self._keys(k), self._keys(v), scale)
        return out[self._query_rows], lse[self._query_rows]

    def gradients(
        self, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the sequence's queries, and of its keys and values with the ancestors' first."""
        rows = self._query_rows
        framed_lse = lse.new_full((frame_length(rows.stop), lse.shape[1]), _UNREACHABLE_LSE)
        framed_lse[rows] = lse[self.nodes]
        grad_q, grad_k, grad_v = _compat.cudnn_attention_backward(
            self._framed(grad), self._framed(q), self._keys(k), self._keys(v), self._framed(out), framed_lse, scale
        )
        return grad_q[rows], grad_k[: rows.stop], grad_v[: rows.stop]

    def add_to_keys(self, total: Tensor, grad: Tensor) -> None:
        """Adds the keys' or the values' gradient, as `gradients` returns it, to that of all the nodes."""
        if self.ancestors is None:
            total[self.nodes.start - self.num_ancestors : self.nodes.stop].add_(grad)
        else:
            total[self.nodes].add_(grad[self._query_rows])
            total.index_add_(0, self.ancestors, grad[: self.num_ancestors])  # no node twice, so in any order

    @property
    def _query_rows(self) -> slice:
        """The rows of the frame that hold the sequence's queries."""
        num_queries = self.nodes.stop - self.nodes.start
        return slice(self.num_ancestors, self.num_ancestors + num_queries)

    def _framed(self, x: Tensor) -> Tensor:
        """Returns the frame's rows of x, contiguous. They are a view of it unless they run past the forest's end."""
        start = self.nodes.start - self.num_ancestors
        length = frame_length(self._query_rows.stop)
        rows = x[start : start + length]
        if rows.shape[0] < length:
            rows = functional.pad(rows, (0, 0, 0, 0, 0, length - rows.shape[0]))
        return rows.contiguous()

    def _keys(self, x: Tensor) -> Tensor:
        """Returns the frame's rows of the keys or the values, with the ancestors' in front."""
        framed = self._framed(x)
        if self.ancestors is None:
            return framed
        framed = framed.clone()
        torch.index_select(x, 0, self.ancestors, out=framed[: self.num_ancestors])
        return framed
