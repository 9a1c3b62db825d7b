"""One tile's attention on the CPU, in fp32.

q and its like: [kv_heads, rows, head_dim], with a group's heads stacked as rows. k, v: [kv_heads, keys, head_dim].
lse: [kv_heads, rows]. mask: [rows, keys], or None if every row sees every key.

PyTorch's flash kernel multiplies with MKL. Where oneDNN is the faster, a large tile is worth its separate operations.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._kernels import matmul

_LEAST_ROWS_FOR_A_THREAD = 32
_LEAST_SCORES_FOR_ONEDNN = 160_000  # for one key head
_MOST_ROWS_AT_ONCE = 768  # so that the scores in memory grow only with the keys
_LOG2_E = math.log2(math.e)  # `exp` is MKL's too, and takes twice as long as `exp2`


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float

    @property
    def suits_onednn(self) -> bool:
        return matmul.MKL_IS_SLOW and self.q.shape[1] * self.k.shape[1] >= _LEAST_SCORES_FOR_ONEDNN


def forward(tile: Inputs) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    if tile.suits_onednn:
        return _onednn_forward(tile)
    out, lse = _compat.cpu_flash_attention(tile.q[None], tile.k[None], tile.v[None], tile.mask, tile.scale)
    return out[0], lse[0]


def backward(tile: Inputs, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    return (_onednn_backward if tile.suits_onednn else _flash_backward)(tile, grad, out, lse)


def _flash_backward(tile: Inputs, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel gives each thread whole key heads, so a head's rows are cut until the threads come out even.

    Rows of zeros, which add nothing, make the pieces equal.
    """
    kv_heads, rows, _ = tile.q.shape
    threads = torch.get_num_threads()
    pieces = min(threads // math.gcd(threads, kv_heads), -(-rows // _LEAST_ROWS_FOR_A_THREAD))

    def cut(tensor: Tensor) -> Tensor:
        tensor = functional.pad(tensor, (0, 0, 0, -rows % pieces)) if rows % pieces else tensor
        return tensor.unflatten(1, (pieces, -1)).transpose(0, 1)

    k, v = (tensor.expand(pieces, -1, -1, -1) for tensor in (tile.k, tile.v))
    mask = None if tile.mask is None else cut(tile.mask[None])
    grad_q, grad_k, grad_v = _compat.cpu_flash_attention_backward(
        cut(grad), cut(tile.q), k, v, (cut(out), cut(lse[..., None])[..., 0]), mask, tile.scale
    )
    return grad_q.transpose(0, 1).flatten(1, 2)[:, :rows], reduce(torch.add, grad_k), reduce(torch.add, grad_v)


def _scores(tile: Inputs) -> Iterator[tuple[int, slice, Tensor]]:
    """A key head, some of its rows, and their scores in base 2."""
    kv_heads, rows, _ = tile.q.shape
    size = math.ceil(rows / math.ceil(rows / _MOST_ROWS_AT_ONCE))
    scaled = tile.q * (tile.scale * _LOG2_E)
    for head in range(kv_heads):
        for piece in (slice(start, start + size) for start in range(0, rows, size)):
            scores = _compat.onednn_linear(scaled[head, piece], tile.k[head].contiguous())
            yield head, piece, scores if tile.mask is None else scores.add_(tile.mask[piece])


def _onednn_forward(tile: Inputs) -> tuple[Tensor, Tensor]:
    out, lse, v = tile.q.new_empty(tile.q.shape), tile.q.new_empty(tile.q.shape[:2]), tile.v.contiguous()
    for head, rows, scores in _scores(tile):
        top = scores.amax(1, keepdim=True)
        weights = scores.sub_(top).exp2_()
        total = weights.sum(1, keepdim=True)
        torch.div(_compat.onednn_linear(weights, v[head].T), total, out=out[head, rows])
        lse[head, rows] = total.log2_().add_(top)[:, 0]
    return out, lse.div_(_LOG2_E)


def _onednn_backward(tile: Inputs, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = tile.q, tile.k.contiguous(), tile.v.contiguous()
    lse, along_out = lse[..., None] * _LOG2_E, (grad * out).sum(-1, keepdim=True)
    grad_q = q.new_empty(q.shape)
    grad_k, grad_v = k.new_zeros(k.mT.shape), v.new_zeros(v.mT.shape)  # transposed, so that no scores need to be
    for head, rows, scores in _scores(tile._replace(k=k)):
        weights = scores.sub_(lse[head, rows]).exp2_()
        grad_scores = _compat.onednn_linear(grad[head, rows], v[head]).sub_(along_out[head, rows]).mul_(weights)
        grad_q[head, rows] = _compat.onednn_linear(grad_scores, k[head].T)
        grad_k[head] += _compat.onednn_linear(q[head, rows].T, grad_scores.T)
        grad_v[head] += _compat.onednn_linear(grad[head, rows].T, weights.T)
    return grad_q.mul_(tile.scale), grad_k.mul_(tile.scale).mT, grad_v.mT
