"""The CPU's matmul by a packed weight, against fp64."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from sapwood._kernels.cpu import packed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def adapter_of(blocks, inputs):
    """Returns a packed adapter with these outputs and ranks on its diagonal, and the matrix that it adds."""
    up = torch.block_diag(*(torch.randn(block) for block in blocks))
    down = torch.randn(up.shape[1], inputs) / 4
    panels = [packed.pack(matrix, may_narrow=False) for matrix in (down, up)]
    return packed.PackedAdapter(*panels, packed.rank_spans(blocks)), up.double() @ down.double()


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("blocks", "inputs"), [([(1, 1)], 1), ([(70, 3), (5, 0), (130, 70)], 33), ([(256, 0), (259, 2)], 1401)], ids=str
)
def test_a_rows_result_is_right_and_the_same_among_any_number_of_rows(monkeypatch, blocks, inputs, stored, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    outputs = sum(size for size, _ in blocks)
    weight = torch.randn(outputs, inputs).to(stored).float()
    panels = packed.pack(weight)
    assert panels.dtype == stored
    assert torch.equal(packed.pack(weight.T.contiguous().T), panels)

    x = torch.randn(101, inputs + 3)[:, 3:] / inputs**0.5
    for adapter, update in (None, 0), adapter_of(blocks, inputs):
        together = packed.linear(x, panels, outputs, adapter)
        expected = x.double() @ (weight.double() + update).T
        torch.testing.assert_close(together, expected.float(), atol=2e-5, rtol=1e-5)
        for rows in range(14):
            assert torch.equal(packed.linear(x[:rows], panels, outputs, adapter), together[:rows])


def test_one_value_that_bf16_would_round_keeps_the_whole_weight_in_fp32():
    for row in 0, 8, 63, 299:
        weight = torch.ones(300, 200)
        weight[row, -1] += 2**-23
        assert torch.equal(packed.linear(torch.eye(200), packed.pack(weight), 300), weight.T)


def test_in_bf16_only_the_result_is_rounded():
    x = torch.randint(-9, 10, (7, 300)).bfloat16()
    weight = torch.randint(-9, 10, (50, 300)).bfloat16()
    assert torch.equal(packed.linear(x, packed.pack(weight), 50), (x.double() @ weight.double().T).bfloat16())


_COMPILE_ONLY = """
import torch
from sapwood._kernels.cpu import packed, vectors

assert vectors.LANES == 64
def tensor(ndim, dtype=torch.float32):
    return dtype, ndim, True
panels = tensor(3, torch.bfloat16)
packed._pack._compile((panels, tensor(1, torch.int64), tensor(2)))
packed._linear._compile((tensor(2), tensor(2), panels, int, tensor(3), tensor(3), tensor(2, torch.int64), tensor(3)))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_the_kernels_compile_for_avx512():
    features = {"NUMBA_CPU_NAME": "x86-64-v4", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw,+avx512vl,+fma"}
    command = [sys.executable, "-c", _COMPILE_ONLY]
    done = subprocess.run(command, env=os.environ | features, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
