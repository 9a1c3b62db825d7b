"""Checks the Triton kernels of generation against the plain ones, which run on the CPU.

The same checks run on a GPU, in Triton's interpreter, and on the stand-in driver, where they only compile and launch:

    python -m triton_checks DEVICE DTYPES NAME...
"""

import sys
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from sapwood._kernels import cpu, fp8, nf4, pointwise, sampling
from sapwood._kernels.paged import PagedKV, PagedQueries, PlainPagedAttention
from sapwood._kernels.sampling import Distribution, RowDistributions
from sapwood._kernels.scores import ScoreConfig

CPU = torch.device("cpu")


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_close(actual, expected, what, atol=0.0, rtol=0.0):
    torch.testing.assert_close(actual.cpu(), expected, atol=atol, rtol=rtol, msg=lambda text: f"{what}: {text}")


def assert_rounded_alike(actual, expected, what):
    """In half precision all but a few values must be equal, since both sides round at the same steps."""
    epsilon = torch.finfo(expected.dtype).eps
    assert_close(actual, expected, what, atol=2e-6, rtol=max(3 * epsilon, 1e-5))
    if expected.dtype != torch.float32:
        assert_close((actual.cpu() != expected).float().mean(), torch.zeros(()), f"{what}, share unequal", atol=0.02)


def check_pointwise(device, dtype):
    from sapwood._kernels.cuda import pointwise as kernels

    def compare(name, *arguments):
        with mock.patch.object(cpu, "takes", return_value=False):
            expected = getattr(pointwise, name)(*arguments)
        actual = getattr(kernels, name)(*(strided(argument, device) for argument in arguments))
        shapes = [getattr(argument, "shape", argument) for argument in arguments]
        assert_rounded_alike(actual, expected, f"{name} of {shapes}")

    compare("rms_norm", randn(3, 4096, dtype=dtype), randn(4096, seed=1, dtype=dtype), 1e-5)
    compare("rms_norm", randn(2, 19, 80, dtype=dtype), randn(80, seed=1), 1e-2)
    compare("rms_norm", randn(5, 3, 22, dtype=dtype), randn(3, 22, seed=1), 1e-5)
    compare("rms_norm", randn(5, 3, 22, dtype=dtype), 0.7, 1e-5)
    for heads, head_dim, half in (9, 128, 64), (3, 22, 5):
        angles = randn(4, 1, head_dim, seed=1)
        x = randn(4, heads, head_dim, dtype=dtype)
        compare("rotate", x, angles.cos().to(dtype), angles[..., :half].sin().to(dtype))
    for activation in pointwise.ACTIVATIONS:
        compare("gate", randn(3, 1100, dtype=dtype), randn(3, 1100, seed=1, dtype=dtype), activation)


def strided(value, device):
    """Returns a tensor on the device as part of a wider one, as a fused projection gives it. The rest is NaN."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value.to(device) if isinstance(value, torch.Tensor) else value
    wider = torch.cat([torch.full_like(value, torch.nan), value], dim=min(value.ndim - 1, 1))
    return wider.to(device).chunk(2, dim=min(value.ndim - 1, 1))[1]


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    chains: tuple = ((150, 1), (0, 1), (64, 1), (70, 3), (0, 37))  # the tokens that are cached, and the new ones
    window: int | None = None
    cap: float = 0.0
    has_slopes: bool = False
    has_sinks: bool = False
    has_image: bool = False


ATTENTION = {
    "llama": Attention(8, 2, 128),
    "window-and-sinks": Attention(6, 2, 64, window=20, has_sinks=True),
    "alibi": Attention(3, 3, 6, has_slopes=True),
    "image-and-cap": Attention(2, 1, 80, window=9, cap=1.5, has_image=True),
    "large-group": Attention(19, 1, 16, chains=((70, 1), (3, 1), (5, 9))),
    "wide": Attention(2, 1, 256, chains=((40, 1), (20, 35))),
    "widest": Attention(4, 1, 512, chains=((40, 1), (20, 11))),
    "many-rows": Attention(2, 1, 16, chains=tuple((length, 1) for length in range(0, 100, 5)), has_sinks=True),
}


def check_attention(device, dtype):
    for case in ATTENTION.values():
        compare_attention(case, device, dtype)


def compare_attention(case, device, dtype):
    """Slots are shuffled, and those that were never written hold NaNs. The cache moves after the kernel is prepared."""
    from sapwood._kernels.cuda.paged import TritonPagedAttention

    cached, lengths = np.array(case.chains).T
    ends = np.cumsum(cached + lengths)
    starts = ends - cached - lengths
    table = torch.from_numpy(np.random.default_rng(0).permutation(ends[-1] + 8)[: ends[-1]] + 1)
    positions = torch.cat([torch.arange(before, before + length) for before, length in case.chains])
    last_seen = positions.clone()
    if case.has_image:
        last_seen[-35:-2] = positions[-3]
    tables = table, torch.from_numpy(np.repeat(starts, lengths)), positions, last_seen

    stored = torch.full((ends[-1] + 9, 2, case.kv_heads, case.head_dim), torch.nan, dtype=dtype)
    for start, count in zip(starts, cached, strict=True):
        stored[table[start : start + count]] = randn(count, *stored.shape[1:], seed=int(start), dtype=dtype)
    q = randn(len(positions), case.heads, case.head_dim, seed=1, dtype=dtype)
    k, v = randn(2, len(positions), case.kv_heads, case.head_dim, seed=2, dtype=dtype)
    slopes = 0.5 ** torch.arange(2.0, case.heads + 2) if case.has_slopes else None
    sinks = 2 + randn(case.heads, seed=3) if case.has_sinks else None
    scoring = ScoreConfig(2 * case.head_dim**-0.5, case.cap, slopes, sinks)

    plain_kv = PagedKV(case.kv_heads, case.head_dim, torch.float32, CPU)
    plain_kv.tensor = stored.float().clone()
    plain = PlainPagedAttention(PagedQueries(*tables, lengths), case.window)
    expected = plain(plain_kv, q.float(), k.float(), v.float(), scoring)

    kernel = TritonPagedAttention(PagedQueries(*(tensor.to(device) for tensor in tables), lengths), case.window)
    kv = PagedKV(case.kv_heads, case.head_dim, dtype, device)
    kv.resize(len(stored))
    kv.tensor.copy_(stored)
    q, k, v = (strided(tensor, device) for tensor in (q, k, v))
    scoring = ScoreConfig(*(strided(value, device) for value in scoring))
    actual = kernel(kv, q, k, v, scoring)
    assert_close(actual.float(), expected, case, atol=max(4 * torch.finfo(dtype).eps, 2e-5))
    assert_close(kv.tensor.float().nan_to_num(9), plain_kv.tensor.nan_to_num(9), f"the cache of {case}")

    old_tensor = kv.tensor
    kv.resize(len(stored) + 5)
    old_tensor.fill_(torch.nan)
    assert_close(kernel(kv, q, None, None, scoring), actual.cpu(), f"{case}, read again from a cache that has moved")


DISTRIBUTIONS = [
    Distribution(),
    Distribution(1.0),
    Distribution(0.0, top_k=3, top_p=0.5),
    Distribution(0.6, top_k=4),
    Distribution(2.0, top_k=300),
    Distribution(1.5, top_p=0.9),
    Distribution(1.0, top_p=0.3),
    Distribution(3.0, top_k=20, top_p=0.6),
    Distribution(1.0, top_k=10**6, top_p=1e-6),
]


def check_sampling(device, dtype, vocab_size=9001, repeats=1):
    """The logits are rounded to `dtype`, which makes ties. A quarter of the rows allow only a few tokens."""
    flat = randn(len(DISTRIBUTIONS) * repeats, vocab_size)
    peaked = flat.roll(1, 0) ** 3
    few = flat.where(flat.roll(1, 1) > flat.topk(9).values[:, -1:], -torch.inf)
    logits = torch.cat([flat, peaked, (2 * flat).round(), few]).to(dtype).float()
    compare_sampling(logits, DISTRIBUTIONS * 4 * repeats, device)
    compare_sampling(logits[:3, :100], [Distribution(), Distribution(0.7), Distribution(1e-6)], device)

    broken = logits[:12, :700].clone()
    broken[:3] = torch.nan
    broken[3:6, 300] = torch.nan
    broken[6:9] = -torch.inf
    broken[9:, 699] = torch.inf
    distributions = [Distribution(), Distribution(1.0), Distribution(1.0, 5, 0.9)] * 4
    tokens, log_probs, _ = triton_sample(broken, torch.arange(12), torch.arange(12), distributions, device)
    assert_close(tokens, tokens.cpu().clamp(0, 699), "tokens from logits that aren't finite")
    assert_close(log_probs.isnan(), torch.ones(12, dtype=torch.bool), "log-probs of logits that aren't finite")


def triton_sample(logits, seeds, positions, distributions, device):
    from sapwood._kernels import cuda

    with mock.patch.object(cuda, "takes", return_value=True), mock.patch.object(cpu, "takes", return_value=False):
        rows = RowDistributions.of(distributions, device)
        return sampling.sample(strided(logits, device), seeds.to(device), positions.to(device), rows)


def compare_sampling(logits, distributions, device):
    seeds = torch.randint(-(2**63), 2**63 - 1, [len(logits)], generator=torch.Generator().manual_seed(0))
    positions = 3 * torch.arange(len(logits))
    # In fp32 the plain kernel's sums over a large vocabulary are the less exact ones.
    expected = sampling.plain_sample(logits.double(), seeds, positions, RowDistributions.of(distributions, CPU))
    actual = triton_sample(logits, seeds, positions, distributions, device)
    assert_close(actual.tokens, expected.tokens, "tokens")
    assert_close(actual.log_probs.double(), expected.log_probs, "log-probs", atol=2e-5)
    assert_close(actual.entropies.double(), expected.entropies, "entropies", atol=2e-5)


def check_packed_matmuls(device, dtype):
    from sapwood._kernels import cuda

    weight = randn(48, 576) * randn(48, 1, seed=1)
    formats = {}
    for inputs, is_masked in (576, False), (576, True), (40, False):
        block = nf4.block_size(inputs)
        packed = nf4.pack(weight[:37, :inputs], block, dtype, is_masked)
        formats[f"NF4 of {inputs} inputs, {is_masked=}"] = nf4.NF4(block, device, is_masked), packed.to(device)
    for rowwise in False, True:
        frozen = fp8.FrozenFP8(rowwise, device)
        formats[f"FP8, {rowwise=}"] = frozen, frozen.pack(weight.to(device), range(48), range(576))

    for (name, (matmuls, packed)), rows in product(formats.items(), (3, 70)):
        matmuls = matmuls.for_sampling()
        unpacked = matmuls.unpack(packed, dtype).cpu()
        inputs = unpacked.shape[1]
        picked = torch.arange(rows) * 37 % inputs
        with mock.patch.object(cuda, "takes", return_value=True), mock.patch.object(type(matmuls), "unpack", None):
            columns = matmuls.forward(torch.eye(inputs, dtype=dtype)[picked].to(device), packed, None)
            x = randn(rows, inputs, seed=2, dtype=dtype) / 32
            actual = matmuls.forward(strided(x, device), packed, None)
        assert_close(columns, unpacked[:, picked].T, f"the values of {name}")
        expected = x.float() @ unpacked.float().T
        assert_close(actual.float(), expected, f"{rows} rows by {name}", atol=2e-5, rtol=torch.finfo(dtype).eps)


def main(device, dtypes, *names):
    """On the CPU this needs TRITON_INTERPRET=1. On "cuda" it needs the stand-in driver, and compares nothing."""
    from sapwood._kernels.cuda import launching, matmul, paged

    with ExitStack() as stack:
        if device == "cuda":
            stack.enter_context(mock.patch.object(torch.testing, "assert_close"))
        else:
            gpu = launching.Gpu(processors=4, shared_bytes=2**18, has_tensor_cores=True)
            for module in matmul, paged:
                stack.enter_context(mock.patch.object(module, "gpu_of", return_value=gpu))
        for name, dtype in product(names, dtypes.split(",")):
            globals()[f"check_{name}"](torch.device(device), getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
