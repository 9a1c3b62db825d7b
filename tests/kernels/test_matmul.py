"""The weight gradient's matmuls against fp64, in both libraries, whichever this CPU would choose."""

import pytest
import torch

from sapwood._kernels import matmul

SHAPES = [(200, 96, 16), (200, 96, 80), (129, 2500, 72), (129, 1025, 1), (3, 96, 80)]  # rows, outputs, inputs


@pytest.fixture(params=["mkl", "onednn"], autouse=True)
def library(request, monkeypatch):
    if request.param == "onednn" and not matmul._HAS_ONEDNN:
        pytest.skip("oneDNN isn't used on this CPU")
    monkeypatch.setattr(matmul, "MKL_IS_SLOW", request.param == "onednn")
    torch.manual_seed(0)


def whole_numbers(*shape):
    """Whose products and sums are exact, in any order."""
    return torch.randint(-8, 9, shape).float()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_a_weights_gradient_is_formed_or_added(rows, outputs, inputs, step):
    a, b = (whole_numbers(rows, step * width)[:, ::step] for width in (outputs, inputs))
    expected = (a.double().T @ b.double()).float()
    assert torch.equal(matmul.transposed_matmul(a, b), expected)

    total = (before := whole_numbers(outputs, inputs)).clone()
    matmul.add_transposed_matmul(total, a, b)
    assert torch.equal(total, before + expected)
