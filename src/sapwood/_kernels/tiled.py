"""Runs attention over a forest by tiles of queries, each against only the keys that it can see.

A forest is a microbatch whose sequences share equal prefixes, laid flat in depth-first order with one node for each
token. Query `q` sees key `k` exactly when `k <= q < subtree_end[k]`, and `k` is within the sliding window.
`subtree_end[k]` is one past the last descendant of node `k`.

This runs on any device, in memory linear in the length: scores are recomputed in the backward pass, a tile at a time.
The CPU has a kernel for it. Other devices run each tile as PyTorch's operations.
"""

from typing import Any

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.matmul import fp32_bmm
from sapwood._kernels.tiling import Tile, Tiling, is_in_chosen_groups, tiling_of


def _grouped(tensor: Tensor, kv_heads: int) -> Tensor:
    """Reshapes [queries, heads, head_dim] to [kv_heads, queries of all the heads that share it, head_dim]."""
    return tensor.transpose(0, 1).reshape(kv_heads, -1, tensor.shape[-1])


def _ungrouped(tensor: Tensor, heads: int) -> Tensor:
    """Undoes `_grouped`."""
    return tensor.reshape(heads, -1, tensor.shape[-1]).transpose(0, 1)


def _scores(
    q: Tensor,
    k: Tensor,
    tiling: Tiling,
    tile: Tile,
    cap: float,
    slopes: Tensor | None,
    chosen: Tensor | None,
    group_size: int,
) -> tuple[Tensor, Tensor | None]:
    """Returns a tile's masked scores, [heads, queries, keys] in fp32, and the soft cap's derivative at each.

    `q` is scaled already. The derivative is None if there is no cap.
    """
    scores = fp32_bmm(_grouped(q, k.shape[1]), k.permute(1, 2, 0)).view(q.shape[1], len(q), len(k))
    cap_derivative = None
    if cap:
        cap_derivative = 1 - scores.div_(cap).tanh_().square()
        scores.mul_(cap)
    if slopes is not None:
        scores.addcmul_(slopes[:, None, None], tiling.distances(tile).float(), value=-1)
    if chosen is not None:
        key_groups = tiling.key_positions(tile) // group_size
        scores.masked_fill_(
            ~is_in_chosen_groups(chosen[tile.rows], key_groups, tiling.longest // group_size), -torch.inf
        )
    return scores.add_(tiling.mask(tile)), cap_derivative


def _has_cpu_kernel(q: Tensor) -> bool:
    return q.is_cpu


@_compat.custom_op("sapwood::tiled_attention")
def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tensor,
    queries: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    window: int,
    scale: float,
    cap: float,
    chosen: Tensor | None = None,
    group_size: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns the output, [queries, heads, head_dim], and each query's log-sum-exp, [queries, heads].

    q: [queries, heads, head_dim]; k, v: [nodes, kv_heads, head_dim].
    tree: [3, nodes], on the host, holds each node's `subtree_end`, its position and the last node that it sees.
    queries: [queries], on the host, holds the nodes that q is for, ascending.
    slopes, sinks: [heads] are ALiBi's slopes and the attention sinks. A `window` or `cap` of zero is none.
    chosen: [queries, choices] limits each query to those groups of `group_size` positions, as in indexed attention.
    """
    if _has_cpu_kernel(q) and chosen is None:
        from sapwood._kernels.cpu.attention import forward

        out, lse = forward(q, k, v, tree, queries, slopes, window, scale, cap)
    else:
        out, lse = _forward_by_tiles(q, k, v, tree, queries, slopes, window, scale, cap, chosen, group_size)
    if sinks is not None:  # with the sink in both results, the backward pass needs no change
        out.mul_(torch.sigmoid(lse - sinks)[..., None])
        torch.logaddexp(lse, sinks, out=lse)
    return out, lse


def _forward_by_tiles(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tensor,
    queries: Tensor,
    slopes: Tensor | None,
    window: int,
    scale: float,
    cap: float,
    chosen: Tensor | None,
    group_size: int,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, computed with PyTorch's operations."""
    heads = q.shape[1]
    kv_heads = k.shape[1]
    tiling = tiling_of(tree, queries, window, q.device)
    out, lse = _empty_outputs(q)
    for tile in tiling.tiles:
        keys = tile.gather(k)
        values = tile.gather(v)
        scores, _ = _scores(q[tile.rows] * scale, keys, tiling, tile, cap, slopes, chosen, group_size)
        max_score = scores.amax(-1, keepdim=True)
        sum_exp = scores.sub_(max_score).exp_().sum(-1, keepdim=True)
        weights = scores.div_(sum_exp).to(q.dtype).view(kv_heads, -1, len(keys))
        out[tile.rows] = _ungrouped(weights @ values.transpose(0, 1), heads)
        lse[tile.rows] = (max_score + sum_exp.log())[..., 0].T
    return out, lse


@_compat.custom_op("sapwood::tiled_attention_backward")
def _tiled_attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tensor,
    queries: Tensor,
    slopes: Tensor | None,
    window: int,
    scale: float,
    cap: float,
    chosen: Tensor | None,
    group_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, recomputing each tile's scores."""
    if _has_cpu_kernel(q) and chosen is None:
        from sapwood._kernels.cpu import attention

        return attention.backward(grad, out, lse, q, k, v, tree, queries, slopes, window, scale, cap)
    heads = q.shape[1]
    kv_heads = k.shape[1]
    tiling = tiling_of(tree, queries, window, q.device)
    grad_q = q.new_empty(q.shape)
    grad_k = k.new_zeros(k.shape, dtype=torch.float32)
    grad_v = v.new_zeros(v.shape, dtype=torch.float32)
    for tile in tiling.tiles:
        rows = tile.rows
        keys = tile.gather(k)
        values = tile.gather(v)
        scaled_q = q[rows] * scale
        grad_out = _grouped(grad[rows], kv_heads)
        scores, cap_derivative = _scores(scaled_q, keys, tiling, tile, cap, slopes, chosen, group_size)
        weights = scores.sub_(lse[rows].T[..., None]).exp_()
        grad_values = weights.to(q.dtype).view(kv_heads, -1, len(keys)).mT @ grad_out

        grad_scores = fp32_bmm(grad_out, values.permute(1, 2, 0)).view_as(weights)
        grad_dot_out = (grad[rows].float() * out[rows]).sum(-1)
        grad_scores.sub_(grad_dot_out.T[..., None]).mul_(weights)
        if cap_derivative is not None:
            grad_scores.mul_(cap_derivative)
        grad_scores = grad_scores.to(q.dtype).view(kv_heads, -1, len(keys))

        grad_q[rows] = _ungrouped(grad_scores @ keys.transpose(0, 1), heads) * scale
        grad_keys = grad_scores.mT @ _grouped(scaled_q, kv_heads)
        tile.add(grad_k, grad_keys.transpose(0, 1))
        tile.add(grad_v, grad_values.transpose(0, 1))
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


@tiled_attention.register_fake
def _output_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_outputs(q)


def _empty_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@_tiled_attention_backward.register_fake
def _gradient_shapes(grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *settings, chosen, ctx.group_size = inputs[7:]
    ctx.save_for_backward(*output, *inputs[:7], chosen)
    ctx.settings = settings


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *inputs, sinks, chosen = ctx.saved_tensors
    gradients = _tiled_attention_backward(grad.contiguous(), out, lse, *inputs, *ctx.settings, chosen, ctx.group_size)
    grad_sinks = None
    if ctx.needs_input_grad[6]:
        grad_sinks = -((grad.float() * out).sum(-1) * (sinks - lse).exp()).sum(0)
    return *gradients, None, None, None, grad_sinks, None, None, None, None, None


tiled_attention.register_autograd(_backward, setup_context=_save_for_backward)
