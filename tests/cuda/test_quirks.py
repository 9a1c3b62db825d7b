"""Each of CUDA's quirks, as the CPU's tests have them, catches a fault that a plain CPU would let through."""

import subprocess
import sys

import matrix
import pytest
import torch

import sapwood
from sapwood._kernels import nf4
from sapwood._runtime import pinned
from sapwood._training import moments


def test_moments_that_are_never_zeroed_spoil_the_weights(job, monkeypatch):
    monkeypatch.setattr(moments, "_zeros", lambda shape, dtype, *_: torch.empty(shape, dtype=dtype))
    session = matrix.Session(job)
    result = session.forward_backward(matrix.steps()[0])
    session.optimizer.step(matrix.LR, result.grad_norm, result.loss_scale)
    assert all(weight.isnan().all() for weight in session.runner.weights.values())


@pytest.mark.parametrize("is_masked", [True, False])
def test_packed_bytes_survive_a_fused_copy_only_if_none_is_a_nan(is_masked):
    weight = torch.randn(300, 576, generator=torch.Generator().manual_seed(0))
    packed = nf4.pack(weight, 64, torch.bfloat16, is_masked)
    copied = torch.empty_like(packed)
    torch._foreach_copy_([copied], [packed])
    assert torch.equal(copied.view(torch.uint8), packed.view(torch.uint8)) == is_masked


def test_a_saves_copy_is_carved_from_rounded_slabs(job, monkeypatch):
    """The planted fault is a slab that is planned too small for its pieces."""
    slabs_for = pinned.slabs_for
    monkeypatch.setattr(pinned, "slabs_for", lambda counts: [slab._replace(size=1) for slab in slabs_for(counts)])
    with pytest.raises(sapwood.SapwoodError, match="split"):
        sapwood.train(job, steps=1)


@pytest.mark.slow
def test_a_new_process_of_sapwoods_has_the_quirks():
    program = "import torch; assert torch.empty(9).isnan().all()"
    subprocess.run([sys.executable, "-c", program, "sapwood"], check=True)
