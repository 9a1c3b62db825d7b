"""The CPU's paged attention, against the plain kernel in fp32."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from sapwood._kernels.cpu.paged import CpuPagedAttention
from sapwood._kernels.cpu.paged_spans import Span, share_out, spans_by_prefix
from sapwood._kernels.paged import PagedKV, PagedQueries, PlainPagedAttention, prepare
from sapwood._kernels.scores import ScoreConfig

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-8}  # bf16's is the most that one rounding changes a number
# A chain is (the earlier chain whose first slots it has, how many of them, its cached tokens, its new tokens).
PASSES = {
    "one token": [(0, 0, 0, 1)],
    "one long row": [(0, 0, 700, 1)],
    "rows": [(0, 0, cached, 1) for cached in (0, 1, 15, 63, 64, 65, 200)],
    "nested prefixes": [(0, 0, 150, 1), *[(0, 70 + 50 * (row < 5), 120 + 7 * row, 1) for row in range(40)]],
    "drafts": [(0, 0, 90, 1), (0, 80, 80, 2), (0, 80, 99, 5), (0, 0, 130, 16), (3, 100, 100, 3)],
    "prefill": [(0, 0, 40, 1), (0, 0, 0, 210), (0, 0, 77, 67)],
    "a prefix from the same pass": [(0, 0, 60, 20), (0, 75, 75, 9), (0, 80, 80, 40)],
}


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("sapwood._kernels.cpu.paged._MULTIPLICATIONS_PER_THREAD", 1)
    torch.manual_seed(0)


def queries_of(chains):
    """Gives the chains scattered slots, and each sequence a few more that are reserved and never written."""
    free_slots = iter(torch.randperm(sum(cached + new + 3 for _, _, cached, new in chains)).tolist())
    sequences = []
    for parent, shared, cached, new in chains:
        prefix = sequences[parent][:shared] if shared else []
        sequences.append(prefix + [next(free_slots) for _ in range(cached + new + 3 - shared)])
    lengths = np.array([new for *_, new in chains])
    starts = np.cumsum([0, *map(len, sequences[:-1])]).repeat(lengths)
    positions = torch.cat([torch.arange(cached, cached + new) for _, _, cached, new in chains])
    table = torch.tensor([slot for slots in sequences for slot in slots])
    return PagedQueries(table, torch.from_numpy(starts), positions, positions, lengths)


def cache_for(queries, window, kv_heads, head_dim, dtype):
    """Returns a cache with NaNs in every slot but those of earlier tokens that a query sees."""
    kv = PagedKV(kv_heads, head_dim, dtype, torch.device("cpu"))
    kv.resize(int(queries.table.max()) + 1)
    kv.tensor.normal_()
    is_cached = torch.zeros(len(kv.tensor), dtype=torch.bool)
    for start, position in zip(queries.starts.tolist(), queries.positions.tolist(), strict=True):
        first_seen = max(position - window + 1, 0) if window else 0
        is_cached[queries.table[start + first_seen : start + position]] = True
    is_cached[queries.table[queries.starts + queries.positions]] = False
    kv.tensor[~is_cached] = torch.nan
    return kv


def assert_matches_plain(queries, shape, dtype=torch.float32, window=None, scoring=None):
    heads, kv_heads, head_dim = shape
    scoring = scoring or ScoreConfig(2 * head_dim**-0.5)
    kv = cache_for(queries, window, kv_heads, head_dim, dtype)
    plain_kv = PagedKV(kv_heads, head_dim, torch.float32, torch.device("cpu"))
    plain_kv.tensor = kv.tensor.float().nan_to_num()
    projections = torch.randn(len(queries.positions), heads + 2 * kv_heads, head_dim + 1).to(dtype)[..., 1:]
    q, k, v = projections.split([heads, kv_heads, kv_heads], dim=1)
    expected = PlainPagedAttention(queries, window)(plain_kv, q.float(), k.float(), v.float(), scoring)

    kernel = prepare(queries, window, dtype)
    assert isinstance(kernel, CpuPagedAttention)
    out = kernel(kv, q, k, v, scoring)
    assert out.dtype == dtype
    torch.testing.assert_close(out.float(), expected, atol=1e-5, rtol=TOLERANCES[dtype])
    assert torch.equal(kv.tensor.float().nan_to_num(), plain_kv.tensor)
    assert torch.equal(kernel(kv, q.mT.contiguous().mT, None, None, scoring), out)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 6), (7, 1, 83)], ids=str)
@pytest.mark.parametrize("name", PASSES)
def test_attention_is_the_plain_kernels(name, shape, dtype):
    assert_matches_plain(queries_of(PASSES[name]), shape, dtype)


def test_more_heads_share_a_key_than_a_span_has_rows():
    assert_matches_plain(queries_of(PASSES["drafts"]), (200, 1, 8))


@pytest.mark.parametrize("window", [None, 1, 10, 100])
@pytest.mark.parametrize("name", PASSES)
def test_windows_with_a_soft_cap_alibi_and_sinks(name, window):
    scoring = ScoreConfig(0.7, cap=3.0, slopes=torch.rand(4) / 8, sinks=2 * torch.randn(4))
    assert_matches_plain(queries_of(PASSES[name]), (4, 2, 24), window=window, scoring=scoring)


@pytest.mark.parametrize("window", [None, 10])
def test_an_images_tokens_see_each_other(window):
    queries = queries_of([(0, 0, 62, 4), (0, 0, 30, 250)])
    last_seen = queries.last_seen.clone()
    for first, last in (0, 2), (20, 150), (240, 253):
        last_seen[first:last] = last_seen[last]
    assert_matches_plain(queries._replace(last_seen=last_seen), (4, 2, 16), window=window)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("window", [None, 10, 100])
@pytest.mark.parametrize("name", PASSES)
def test_an_invariant_query_has_the_bits_that_it_has_alone(name, window, dtype):
    queries = queries_of(PASSES[name])
    kv = cache_for(queries, window, 2, 21, dtype)
    q, k, v = torch.randn(len(queries.positions), 10, 21).to(dtype).split([6, 2, 2], dim=1)
    slopes = torch.rand(6) / 8
    for scoring in ScoreConfig(0.7), ScoreConfig(0.7, slopes=slopes), ScoreConfig(0.7, 3.0, slopes, torch.randn(6)):
        out = prepare(queries, window, dtype, is_invariant=True)(kv, q, k, v, scoring)
        usual = prepare(queries, window, dtype)(kv, q, k, v, scoring)
        torch.testing.assert_close(out, usual, atol=1e-5, rtol=2 * TOLERANCES[dtype])
        for row in range(0, len(q), 1 + len(q) // 12):
            fields = [field[row : row + 1] for field in queries[1:4]]
            alone = prepare(PagedQueries(queries.table, *fields, np.ones(1, int)), window, dtype, is_invariant=True)
            assert torch.equal(alone(kv, q[row : row + 1], None, None, scoring)[0], out[row]), (scoring, row)


def test_a_shared_prefix_is_read_once_for_all_its_rows():
    queries = queries_of([(0, 0, 300, 1), (0, 200, 210, 1), (0, 100, 120, 1), (0, 0, 50, 1)])
    spans = spans_by_prefix(queries.table.numpy(), queries.starts.numpy(), queries.last_seen.numpy(), np.ones(4, int))
    shared = [(0, 2, 100, 200), (0, 3, 0, 100)]
    unshared = [(0, 1, 200, 301), (1, 2, 200, 211), (2, 3, 100, 121), (3, 4, 0, 51)]
    assert {span[:4] for span in spans} == {*shared, *unshared}


def test_threads_get_equal_shares_even_of_one_long_row():
    pieces, bounds = share_out([Span(0, 1, 0, 100, 0), Span(1, 2, 0, 3900, 100)], [1, 1], threads=4)
    shares = [sum(piece.keys for piece in pieces[start:stop]) for start, stop in pairwise(bounds)]
    assert shares == pytest.approx([1000] * 4, rel=0.03)
