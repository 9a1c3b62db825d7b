"""The Triton kernels of generation, where there is no GPU: their values, and that they compile and fit."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import standin
import torch
import triton_checks

from sapwood._kernels import cuda, paged
from sapwood._models.config import Heads
from sapwood._verify import triton_check

KERNELS = ["pointwise", "attention", "sampling", "packed_matmuls"]


def run_checks(environment, *arguments):
    command = [sys.executable, "-m", "triton_checks", *arguments]
    folder = Path(triton_checks.__file__).parent
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton comes with PyTorch's GPU builds")
def test_the_kernels_give_the_plain_ones_values_in_the_interpreter():
    """The interpreter has to be chosen before Triton is imported, and has no arithmetic in bf16."""
    run_checks(os.environ | {"TRITON_INTERPRET": "1"}, "cpu", "float16", *KERNELS)


@pytest.mark.slow
@pytest.mark.skipif(not standin.is_possible(), reason="needs a CUDA 13 build of PyTorch, as `make test-oldest` has")
@pytest.mark.parametrize(
    ("gpu", "dtype", "kernels"),
    [("H100", "bfloat16", KERNELS), ("T4", "float32", ["attention"]), ("B200", "bfloat16", ["packed_matmuls"])],
    ids=["H100", "T4", "B200"],
)
def test_the_kernels_compile_and_fit_in_shared_memory(gpu, dtype, kernels):
    run_checks(standin.environment(gpu), "cuda", dtype, *kernels)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(None, None), ("window", "attention disagreed with plain PyTorch"), ("raises", "attention failed: no room")],
)
def test_the_start_up_check_catches_a_kernel_that_is_wrong_or_fails(monkeypatch, fault, cause):
    """The plain kernel stands in for Triton's, and the CPU's for the plain one."""
    prepare = paged.prepare

    def faulty(queries, window, dtype):
        if not cuda._is_in_use.get():
            return prepare(queries, window, dtype)
        if fault == "raises":
            raise RuntimeError("no room")
        return paged.PlainPagedAttention(queries, 150 if fault else window)

    monkeypatch.setattr(paged, "prepare", faulty)
    heads = frozenset([Heads(4, 2, 16)])
    assert triton_check._fault_at_sizes.__wrapped__(heads, 32, 300, torch.float32, torch.device("cpu")) == cause


def test_a_gpu_without_triton_is_noticed_and_said(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert cuda.lacks_triton.__wrapped__()
    assert "Triton can't run here" in capsys.readouterr().err
