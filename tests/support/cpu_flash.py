"""Plain CPU kernels for variable-length flash attention and for cuDNN's, which PyTorch has only for GPUs.

They follow the kernel's documented contract and share no code with Sapwood. Like the real backward pass, this one
takes the probabilities from the log-sum-exp and the output that it is given, and recomputes neither.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


@contextmanager
def registered(forward_kernel=None, backward_kernel=None):
    """Gives the operations their CPU kernels, or flash attention's two others with a planted fault."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward_kernel or forward, "CPU")
    library.impl("_flash_attention_backward", backward_kernel or backward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
    try:
        yield
    finally:
        library._destroy()


def sequences(q, k, query_bounds, key_bounds, max_queries, max_keys):
    """Yields each sequence's rows among the queries and the keys, and refuses what a GPU would get wrong."""
    assert q.stride(2) == k.stride(2) == 1 and q.shape[1] % k.shape[1] == 0
    assert max_queries > 1, "the kernel would take its path for decoding"
    for bounds, rows, longest in (query_bounds, len(q), max_queries), (key_bounds, len(k), max_keys):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert bounds[0] == 0 and bounds[-1] == rows and bounds.diff().min() > 0
        assert longest == max(bounds.diff().max(), 2), "too short loses rows, and too long launches idle blocks"
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def for_each_head(keys_or_values, q):
    return keys_or_values.float().repeat_interleave(q.shape[1] // keys_or_values.shape[1], dim=1)


def scores(q, k, is_causal, scale, window_size_left=-1, window_size_right=-1):
    """[heads, queries, keys] for one sequence. The mask lines the last query up with the last key."""
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    is_hidden = torch.zeros_like(behind, dtype=torch.bool)
    if is_causal:
        is_hidden |= behind < 0
    if window_size_left >= 0:
        is_hidden |= behind > window_size_left
    if window_size_right >= 0:
        is_hidden |= -behind > window_size_right
    return torch.einsum("qhd,khd->hqk", q.float(), for_each_head(k, q)).mul(scale).masked_fill(is_hidden, -torch.inf)


def forward(q, k, v, query_bounds, key_bounds, max_queries, max_keys, dropout, is_causal, debug, **options):
    assert not dropout and not debug
    out = torch.empty_like(q)
    lse = torch.empty(q.shape[1], len(q))
    for queries, keys in sequences(q, k, query_bounds, key_bounds, max_queries, max_keys):
        logits = scores(q[queries], k[keys], is_causal, **options)
        out[queries] = torch.einsum("hqk,khd->qhd", logits.softmax(2), for_each_head(v[keys], q))
        lse[:, queries] = logits.logsumexp(2)
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def backward(grad, q, k, v, out, lse, query_bounds, key_bounds, max_queries, max_keys, _, is_causal, *__, **options):
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))

    def summed_over_groups(by_head):
        return by_head.unflatten(1, (k.shape[1], -1)).sum(2)

    for queries, keys in sequences(q, k, query_bounds, key_bounds, max_queries, max_keys):
        grad_out = grad[queries].float()
        probabilities = (scores(q[queries], k[keys], is_causal, **options) - lse[:, queries, None]).exp()
        grad_probabilities = torch.einsum("qhd,khd->hqk", grad_out, for_each_head(v[keys], q))
        mean = torch.einsum("qhd,qhd->hq", grad_out, out[queries].float())
        grad_scores = probabilities * (grad_probabilities - mean[..., None]) * options["scale"]
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_scores, for_each_head(k[keys], q))
        grad_k[keys] = summed_over_groups(torch.einsum("hqk,qhd->khd", grad_scores, q[queries].float()))
        grad_v[keys] = summed_over_groups(torch.einsum("hqk,qhd->khd", probabilities, grad_out))
    return grad_q, grad_k, grad_v


def as_one_sequence(*tensors):
    """Returns cuDNN's [1, heads, rows, head_dim] as flash attention's rows, and the arguments that bound them."""
    rows = [tensor[0].transpose(0, 1) for tensor in tensors]
    (length,) = set(map(len, rows))
    assert all(tensor.is_contiguous() for tensor in rows), "a kernel built for other strides would be reused"
    bounds = torch.tensor([0, length], dtype=torch.int32)
    return rows, (bounds, bounds, length, length)


def cudnn_forward(q, k, v, bias, computes_lse, dropout, is_causal, *, scale):
    rows, bounds = as_one_sequence(q, k, v)
    out, lse, seed, offset, debug = forward(*rows, *bounds, dropout, is_causal, False, scale=scale)
    return out.transpose(0, 1)[None], lse[None, ..., None], *bounds, seed, offset, debug


def cudnn_backward(grad, q, k, v, out, lse, *arguments, scale):
    rows, bounds = as_one_sequence(grad, q, k, v, out)
    gradients = backward(*rows, lse[0, ..., 0], *bounds, *arguments[-2:], scale=scale)
    return tuple(gradient.transpose(0, 1)[None] for gradient in gradients)
