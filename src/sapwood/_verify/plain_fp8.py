"""Computes FP8 matmuls from their definition, for `verify`: each side is rounded to FP8, and the rest is fp32."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from sapwood._hashing import seed_of
from sapwood._kernels import fp8
from sapwood._kernels.grouped import Runs
from sapwood._kernels.grouped_fp8 import fp8_grouped_linear
from sapwood._kernels.linear import linear
from sapwood._models.execution import Execution
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import WEIGHT_FORMATS, WeightShape
from sapwood._models.nn.layers import Projection, projections
from sapwood._models.spec import ModelSpec

_ROWS = 72  # no multiple of sixteen, so that padding is tried too
_ROWS_BY_EXPERT = (1, 0, 48, 23)
COMPARED_EXPERTS = len(_ROWS_BY_EXPERT)
_RESULTS = ("output", "input gradient", "weight gradient")


def round_to_fp8(matrix: Tensor, dtype: torch.dtype, rowwise: bool) -> Tensor:
    """Returns the matrix in fp32 after rounding to FP8, scaled so that its largest value, or each row's, is FP8's."""
    matrix = matrix.float()
    amax = matrix.abs().amax(1, keepdim=True) if rowwise else matrix.abs().max()
    limits = torch.finfo(dtype)
    scale = amax.clamp(min=1e-12) / limits.max
    return (matrix / scale).clamp(limits.min, limits.max).to(dtype).float() * scale


def plain_matmuls(x: Tensor, weight: Tensor, grad: Tensor, rowwise: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a linear layer's output, and the gradients of `x` and of `weight`, given the output's gradient `grad`.

    x: [rows, inputs]; weight: [outputs, inputs]; grad: [rows, outputs]. With one scale for a whole tensor, gradients
    take the FP8 format with the wider range.
    """
    precise, wide = fp8.formats(x.device)
    grad_dtype = precise if rowwise else wide
    output = round_to_fp8(x, precise, rowwise) @ round_to_fp8(weight, precise, rowwise).T
    grad_x = round_to_fp8(grad, grad_dtype, rowwise) @ round_to_fp8(weight.T, precise, rowwise).T
    grad_weight = round_to_fp8(grad.T, grad_dtype, rowwise) @ round_to_fp8(x.T, precise, rowwise).T
    return output, grad_x, grad_weight


def plain_expert_matmuls(
    x: Tensor, weight: Tensor, grad: Tensor, lengths: tuple[int, ...], rowwise: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `plain_matmuls` does, for experts that have runs of rows of these `lengths`.

    weight: [experts, outputs, inputs]. All is in the more precise format. `rowwise` is for the weights, and the rest
    always has a scale for each row, or for each feature in the weights' gradient.
    """
    precise, _ = fp8.formats(x.device)
    x_by_feature = round_to_fp8(x.T, precise, rowwise=True).split(lengths, dim=1)
    grad_by_feature = round_to_fp8(grad.T, precise, rowwise=True).split(lengths, dim=1)
    outputs = []
    input_gradients = []
    for matrix, expert_x, expert_grad in zip(weight.float(), x.split(lengths), grad.split(lengths), strict=True):
        rounded = round_to_fp8(matrix, precise, rowwise)
        outputs.append(round_to_fp8(expert_x, precise, rowwise=True) @ rounded.T)
        # The gradient is rounded with the sizes of the weight's rows in it.
        row_sizes = matrix.abs().amax(1).clamp(min=1e-12) if rowwise else matrix.new_ones(len(matrix))
        row_sizes = row_sizes / row_sizes.max()
        input_gradients.append(round_to_fp8(expert_grad * row_sizes, precise, rowwise=True) / row_sizes @ rounded)
    weight_gradients = [left @ right.T for left, right in zip(grad_by_feature, x_by_feature, strict=True)]
    return torch.cat(outputs), torch.cat(input_gradients), torch.stack(weight_gradients)


def compare_fp8_experts(weight: Tensor, is_frozen: bool, precision: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields a label, Sapwood's result and the plain result for each grouped FP8 matmul, on random inputs.

    weight: [experts, outputs, inputs], of at most `COMPARED_EXPERTS` experts.
    """
    device = weight.device
    num_experts, outputs, inputs = weight.shape
    lengths = _ROWS_BY_EXPERT[-num_experts:]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(lengths), inputs, generator=generator).to(device, torch.bfloat16)
    grad = torch.randn(sum(lengths), outputs, generator=generator).to(device, torch.bfloat16)
    experts = torch.arange(num_experts).repeat_interleave(torch.tensor(lengths))
    ends = torch.tensor(list(accumulate(lengths)), dtype=torch.int32)

    execution = Execution(torch.bfloat16, device=device, weight_format=precision)
    matmuls = (
        WEIGHT_FORMATS[precision].storage(WeightShape(inputs, outputs, is_stack=True), is_frozen, execution).matmuls
    )
    assert isinstance(matmuls, fp8.FP8Stack)
    stored = weight.clone().requires_grad_(not is_frozen)
    if isinstance(matmuls, fp8.FrozenFP8Stack):
        stored = matmuls.pack(weight, range(num_experts), range(outputs))
    output = fp8_grouped_linear(x.requires_grad_(), Runs(experts.to(device), ends.to(device), True), stored, matmuls)
    output.backward(grad)
    plain_results = plain_expert_matmuls(x.detach(), weight, grad, lengths, rowwise=precision == "fp8_rowwise")
    yield from _side_by_side((output.detach(), x.grad, stored.grad), plain_results)


def _side_by_side(
    results: tuple[Tensor | None, ...], plain_results: tuple[Tensor, ...]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the label of each result that there is, with it and the plain one on the CPU."""
    for label, actual, expected in zip(_RESULTS, results, plain_results, strict=True):
        if actual is not None:
            yield label, actual.cpu(), expected.cpu()


def compare_fp8_matmuls(
    spec: ModelSpec, weights: TensorSource, precision: str, device: torch.device, with_experts: bool
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields a name, Sapwood's result and the plain result for each FP8 matmul of one projection of each shape.

    Each projection has its real weight, and random inputs. Of a stack of experts, the first few are taken.
    """
    execution = Execution(torch.bfloat16, device=device, weight_format=precision)
    weight_format = WEIGHT_FORMATS[precision]
    by_shape = {}
    for name, original in projections(spec.meta_model).items():
        if with_experts or not original.stack:
            by_shape[original.stack, original.inputs, original.outputs] = (name, original)

    for name, original in by_shape.values():
        if original.stack:
            num_experts = min(original.stack[0], COMPARED_EXPERTS)
            region = (slice(0, num_experts), slice(0, original.outputs), slice(0, original.inputs))
            weight = weights.read(f"{name}.weight", region).to(device)
            for label, actual, expected in compare_fp8_experts(weight, not original.weight.requires_grad, precision):
                yield f"{name}'s {label}", actual, expected
            continue
        generator = torch.Generator().manual_seed(seed_of(name))
        x = torch.randn(_ROWS, original.inputs, generator=generator).to(device, execution.dtype)
        grad = torch.randn(_ROWS, original.outputs, generator=generator).to(device, execution.dtype)
        weight = weights.read(f"{name}.weight").to(device)
        if original.transposed:
            weight = weight.T
        storage = weight_format.storage(WeightShape.of(original), not original.weight.requires_grad, execution)
        projection = Projection(original.inputs, original.outputs, storage=storage)
        stored = weight.clone()
        if projection.is_packed:
            stored = weight_format.read_packed(projection, weights, f"{name}.weight", (), execution)
        stored.requires_grad_(original.weight.requires_grad)

        output = linear(x.requires_grad_(), stored, storage.matmuls, None)
        output.backward(grad)
        plain_results = plain_matmuls(x.detach(), weight, grad, rowwise=precision == "fp8_rowwise")
        for label, actual, expected in _side_by_side((output.detach(), x.grad, stored.grad), plain_results):
            yield f"{name}'s {label}", actual, expected
