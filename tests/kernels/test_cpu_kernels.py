"""The CPU's passes between matmuls, against autograd through their definitions in fp64."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from sapwood._kernels import pointwise
from sapwood._kernels.logprobs import HeadConfig, score_chunk

TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 2**-8}  # bf16's is the most that one rounding changes a number


@pytest.fixture(params=TOLERANCES, ids=["fp32", "bf16"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    return request.param


def assert_near(ours, expected, dtype):
    assert (ours - expected).norm() <= TOLERANCES[dtype] * expected.norm()


def assert_matches_definition(kernel, definition, *inputs):
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    out = kernel(*(tensor.requires_grad_() for tensor in inputs))
    expected = definition(*exact)
    grad = torch.randn_like(out)
    gradients = zip(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, exact, grad), strict=True)
    for ours, theirs in (out, expected), *gradients:
        assert_near(ours, theirs, out.dtype)


@pytest.mark.parametrize(("shape", "weight_dims"), [((900, 129), 1), ((5, 3), 1), ((400, 4, 70), 1), ((9, 3, 64), 2)])
def test_the_norm(dtype, shape, weight_dims):
    x = torch.randn(*shape[:-1], shape[-1] + 5).to(dtype)[..., 5:]
    assert_matches_definition(
        lambda x, weight: pointwise.rms_norm(x, weight, 0.1),
        lambda x, weight: functional.rms_norm(x, x.shape[-1:], eps=0.1) * weight,
        x,
        torch.randn(shape[-weight_dims:]),
    )


@pytest.mark.parametrize(("head_dim", "half"), [(64, 32), (10, 3), (300, 70)])
def test_the_rotation(dtype, head_dim, half):
    angles = 9 * torch.rand(200, 1, half)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    padded = torch.cat([cos, cos, cos.new_ones(200, 1, head_dim - 2 * half)], -1)

    def definition(x):
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.complex(cos.double(), sin.double())
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    x = torch.randn(200, 5, head_dim).to(dtype)[:, 1:4]
    assert_matches_definition(lambda x: pointwise.rotate(x, padded, sin), definition, x)


@pytest.mark.parametrize("spread", [0.01, 3, 300])
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_the_gate(dtype, activation, spread):
    def definition(both):
        gates, values = both.chunk(2, 1)
        return (functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")) * values

    both = (spread * torch.randn(500, 2 * 150)).to(dtype)
    assert_matches_definition(lambda both: pointwise.gate_halves(both, activation), definition, both.clone())
    assert_matches_definition(lambda both: pointwise.gate(*both.chunk(2, 1), activation), definition, both)


@pytest.mark.parametrize("lead", [0, 9], ids=["unsure", "nearly sure"])
def test_cross_entropy_with_rows_that_have_no_target_or_several(dtype, lead):
    """Where the model is nearly sure, a target's probability and its weight almost cancel."""
    rows, tokens = torch.tensor([5, 0, 5, 5, -1, 8, 2]), torch.tensor([1, 9000, 1, 1, 3, 3, 0])
    if not lead:
        tokens[2] = 77
    weights, is_here = torch.rand(7), (rows >= 0) & (rows < 8)
    logits = torch.randn(8, 9001) - 20
    logits[rows[is_here], tokens[is_here]] += lead * 1.5
    logits = logits.to(dtype)

    exact = logits.double().requires_grad_()
    expected = exact.log_softmax(1)[rows.clamp(0, 7), tokens] * is_here
    (expected_grad,) = torch.autograd.grad(expected, exact, -weights.double())
    log_probs, grad = score_chunk(torch.eye(8, dtype=dtype), logits.T, rows, tokens, weights, HeadConfig())
    torch.testing.assert_close(log_probs, expected.float(), atol=2e-6, rtol=2e-6)
    assert (grad - expected_grad).norm() <= max(TOLERANCES[dtype], 1e-4 * bool(lead)) * expected_grad.norm()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_the_kernels_as_compiled_for_a_processor_without_avx512():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    names = ["test_cpu_kernels.py", "test_tiled.py", "test_cpu_paged.py", "test_cpu_sampling.py"]
    files = [Path(__file__).with_name(name) for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not other", *files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
