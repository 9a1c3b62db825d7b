"""The CPU's replacements for the operations whose result for a row depends on the other rows."""

import pytest
import torch
from torch.nn import functional

from sapwood._kernels import matmul
from sapwood._kernels.grouped import grouped_matmul
from sapwood._kernels.invariant import InvariantOperations

WIDTH = 51  # so that no row fills whole vectors
WEIGHTS = torch.randn(3, 37, WIDTH, generator=torch.Generator().manual_seed(0)) / 7


def with_adapter(x):
    down, up = WEIGHTS[1, :4].to(x.dtype), WEIGHTS[2, :, :4].to(x.dtype)
    return matmul.matmul_plus(x, WEIGHTS[0], matmul.LowRank(matmul.matmul(x, down), up.T))


def second_expert(x):
    ends = torch.tensor([0, len(x), len(x)], dtype=torch.int32)
    return grouped_matmul(x, WEIGHTS.to(x.dtype), ends, True, False)


OPERATIONS = {
    "linear": lambda x: functional.linear(x, WEIGHTS[0].to(x.dtype), WEIGHTS[1, :, 0].to(x.dtype)),
    "with an adapter": with_adapter,
    "experts": second_expert,
    "scaled sum": lambda x: x.add(x.flip(1), alpha=0.22),
    "addcmul": lambda x: x.addcmul(x.flip(1), x[:, :1]),
    "sum": lambda x: x.view(-1, 17, 3).sum(1),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "silu in place": lambda x: functional.silu(x.clone(), inplace=True),
    "gelu": functional.gelu,
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_has_the_bits_that_it_has_alone(name, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "MKL_IS_SLOW", True)  # so that many rows take another path than one does
    operation = OPERATIONS[name]
    x = torch.randn(45, WIDTH, generator=torch.Generator().manual_seed(1)).to(dtype)
    with InvariantOperations() as operations:
        together = operation(x)
        alone = torch.cat([operation(row) for row in x.split(1)])
    assert operations.has_replaced
    assert torch.equal(together, alone)
    tolerance = 1e-5 if dtype == torch.float32 else 2**-6
    torch.testing.assert_close(together, operation(x), atol=tolerance, rtol=tolerance)


def test_operations_that_treat_all_elements_alike_are_left_to_pytorch():
    """The decoder and the replacements rely on these."""

    def operation(x):
        return torch.cat([x.exp(), x.tanh(), x.erf(), (x * 99).cos(), (x * 99).sin(), x.log_softmax(1), x + x / 3], 1)

    x = torch.randn(700, WIDTH, generator=torch.Generator().manual_seed(1))
    with InvariantOperations() as operations:
        together = operation(x)
    assert not operations.has_replaced
    assert torch.equal(together, torch.cat([operation(row) for row in x.split(1)]))
