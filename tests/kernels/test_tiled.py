"""Tiled attention against one dense softmax under the forest's rule."""

import numpy as np
import pytest
import torch

from sapwood._kernels import cpu_attention, matmul, tiling
from sapwood._kernels.tiled import tiled_attention


def branching(generator, start, position, depth):
    """The subtree ends and positions of a random tree whose first node is `start`."""
    length = int(generator.integers(1, 12))
    ends, positions = [], list(range(position, position + length))
    for _ in range(generator.integers(2, 4) if depth else 0):
        below = branching(generator, start + length + len(ends), position + length, depth - 1)
        ends, positions = ends + below[0], positions + below[1]
    return [start + len(positions)] * length + ends, positions


@pytest.fixture(params=["flash", "onednn"])
def kernel(request, monkeypatch):
    """Each of the CPU's two, for every tile, whichever this CPU would choose."""
    if request.param == "onednn" and not matmul._HAS_ONEDNN:
        pytest.skip("oneDNN isn't used on this CPU")
    monkeypatch.setattr(matmul, "MKL_IS_SLOW", request.param == "onednn")
    monkeypatch.setattr(cpu_attention, "_LEAST_SCORES_FOR_ONEDNN", 0)
    monkeypatch.setattr(cpu_attention, "_MOST_ROWS_AT_ONCE", 7)


@pytest.mark.parametrize("seed", range(12))
def test_shared_prefixes_merged_by_log_sum_exp_give_the_dense_result(monkeypatch, kernel, seed):
    monkeypatch.setattr(tiling, "TILE", 4)
    generator, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    ends, positions = branching(generator, 0, 0, 3)
    more = branching(generator, len(ends), 0, 2)
    ends, positions = torch.tensor(ends + more[0]), torch.tensor(positions + more[1])
    nodes = torch.arange(len(ends))
    # Some seeds take a range of the queries, as under context parallelism, and some let neighbours see ahead.
    queries = nodes[len(nodes) // 3 : -5] if seed % 2 else nodes
    sees_next = (nodes % 2 == 0) & (ends == ends.roll(-1)) & (positions.roll(-1) == positions + 1) & (seed % 3 == 0)
    tree = torch.stack([ends, positions, last_seen := nodes + sees_next])
    assert any(tile.is_dense for tile in tiling.tiling_of(tree, queries, 0, True, torch.device("cpu")).tiles)

    kv_heads = (3, 6, 1)[seed // 4]
    shapes = (len(queries), 6, 8), (len(nodes), kv_heads, 8), (len(nodes), kv_heads, 8), (6,)
    q, k, v, sinks = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, _ = tiled_attention(q, k, v, tree, queries, None, sinks, 0, 0.3, 0.0)

    own = last_seen[queries, None]
    scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(6 // kv_heads, 1))
    scores = scores.masked_fill((nodes > own) | (own >= ends), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], 2).softmax(2)[..., :-1]
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(6 // kv_heads, 1))

    grad = torch.randn_like(expected)
    ours, theirs = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
