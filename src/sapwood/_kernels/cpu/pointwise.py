"""RMSNorm, RoPE and gated activations for the CPU, each as one pass over memory. The arithmetic is fp32.

The Numba kernels work on SIMD vectors of `LANES` values, and each worker thread takes a share of the rows.
"""

import math

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.cpu.functions import sigmoid
from sapwood._kernels.cpu.jit import Kernel, by_rows, inlined, share_of, workers_for
from sapwood._kernels.cpu.vectors import LANES, Buffer, Pointer, Vector, at, full, load, store, sum_of_lanes


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the normalized x, and the reciprocal of its root mean square: [..., 1] in fp32."""
    out = x.new_empty(x.shape)
    scale = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    x = _by_groups(x)
    _rms_norm(workers_for(x), out.view(x.shape), scale.view(x.shape[:2]), x, _for_each_group(weight, x), float(eps))
    return out, scale


def rms_norm_forward(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """Returns the normalized x alone. The usual case, a matrix with a vector of weights, makes no views."""
    if x.ndim != 2 or not isinstance(weight, Tensor) or weight.stride() != (1,) or weight.dtype == torch.float16:
        return rms_norm(x, weight, eps)[0]
    out = x.new_empty(x.shape)
    _rms_norm_rows(workers_for(x), out, by_rows(x), weight, float(eps))
    return out


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | float, scale: Tensor, needs_weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of x, and that of the weight if it is needed."""
    grad_x = x.new_empty(x.shape)
    x = _by_groups(x)
    workers = workers_for(x)
    num_partial_sums = workers if needs_weight_grad else 0
    sums = torch.zeros(num_partial_sums, *x.shape[1:], dtype=torch.float32)
    weights = _for_each_group(weight, x)
    _rms_norm_backward(workers, grad_x.view(x.shape), sums, _by_groups(grad), x, weights, scale.view(x.shape[:2]))
    if not needs_weight_grad:
        return grad_x, None
    assert isinstance(weight, Tensor)
    return grad_x, sums.view(-1, *weight.shape).sum(0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Applies RoPE to x: [nodes, heads, head_dim], forward if `direction` is 1, and back if it is -1."""
    out = x.new_empty(x.shape)
    assert x.shape[0] == cos.shape[0] == sin.shape[0] and cos.shape[2] == x.shape[2] >= 2 * sin.shape[2]
    _rotate(workers_for(x), out, by_rows(x), by_rows(cos), by_rows(sin), float(direction))
    return out


def gate(gates: Tensor, values: Tensor, polynomial: tuple[float, float]) -> Tensor:
    """Returns `gates * sigmoid(a * gates + b * gates**3) * values`, where `polynomial` is (a, b).

    gates, values: [rows, width].
    """
    assert gates.shape == values.shape
    out = gates.new_empty(gates.shape)
    _gate(workers_for(out), out, by_rows(gates), by_rows(values), 0, *polynomial)
    return out


def gate_halves(both: Tensor, polynomial: tuple[float, float]) -> Tensor:
    """Returns what `gate` does, from both: [rows, 2 * width], which holds the gates and then the values."""
    rows, width = both.shape
    out = both.new_empty((rows, width // 2))
    both = by_rows(both)
    _gate(workers_for(out), out, both, both, width // 2, *polynomial)
    return out


def gate_backward(grad: Tensor, gates: Tensor, values: Tensor, polynomial: tuple[float, float]) -> Tensor:
    """Returns the gradients of the gates and of the values, side by side: [rows, 2 * width]."""
    grad_both = grad.new_empty(len(grad), 2 * grad.shape[1])
    _gate_backward(workers_for(grad), grad_both, by_rows(grad), by_rows(gates), by_rows(values), *polynomial)
    return grad_both


def _by_groups(x: Tensor) -> Tensor:
    """Returns x as [rows, groups, width], where each group is normalized alone."""
    return by_rows(x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1]))


def _for_each_group(weight: Tensor | float, x: Tensor) -> Tensor:
    """Returns the weight as [groups, width] in fp32."""
    if isinstance(weight, Tensor):
        return by_rows(weight.float()).expand(x.shape[1:])
    return torch.full(x.shape[1:], weight, dtype=torch.float32)


@inlined
def _normalize(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> np.float32:
    """Normalizes `width` values, and returns the reciprocal of their root mean square."""
    squares = full(0.0)
    for start in range(0, width, LANES):
        values = load(x + start, width - start)
        squares += values * values
    scale = np.float32(1 / math.sqrt(sum_of_lanes(squares) / width + eps))
    for start in range(0, width, LANES):
        normed = load(x + start, width - start) * scale
        store(out + start, normed * load(weight + start, width - start), width - start)
    return scale


@Kernel
def _rms_norm(worker: int, workers: int, out: Buffer, scales: Buffer, x: Buffer, weight: Buffer, eps: float) -> None:
    rows, groups, width = x.shape
    first, last = share_of(worker, workers, rows)
    for row in range(first, last):
        for group in range(groups):
            scales[row, group] = _normalize(at(out, row, group), at(x, row, group), at(weight, group), width, eps)


@Kernel
def _rms_norm_rows(worker: int, workers: int, out: Buffer, x: Buffer, weight: Buffer, eps: float) -> None:
    first, last = share_of(worker, workers, len(x))
    for row in range(first, last):
        _normalize(at(out, row), at(x, row), at(weight, 0), x.shape[1], eps)


@Kernel
def _rms_norm_backward(
    worker: int, workers: int, grad_x: Buffer, sums: Buffer, grad: Buffer, x: Buffer, weight: Buffer, scales: Buffer
) -> None:
    """Writes the gradient of x. Each worker adds its part of the weight's gradient to `sums`, unless that is empty."""
    rows, groups, width = x.shape
    first, last = share_of(worker, workers, rows)
    for row in range(first, last):
        for group in range(groups):
            scale = scales[row, group]
            products = full(0.0)
            for start in range(0, width, LANES):
                count = width - start
                product = load(at(grad, row, group, start), count) * load(at(x, row, group, start), count)
                products += product * load(at(weight, group, start), count)
                if len(sums):
                    total = at(sums, worker, group, start)
                    store(total, load(total, count) + product * scale, count)
            projection = sum_of_lanes(products) / width * scale * scale
            for start in range(0, width, LANES):
                count = width - start
                weighted = load(at(grad, row, group, start), count) * load(at(weight, group, start), count)
                orthogonal = weighted - load(at(x, row, group, start), count) * projection
                store(at(grad_x, row, group, start), orthogonal * scale, count)


@Kernel
def _rotate(worker: int, workers: int, out: Buffer, x: Buffer, cos: Buffer, sin: Buffer, direction: float) -> None:
    nodes, heads, head_dim = x.shape
    half = sin.shape[2]
    first, last = share_of(worker, workers, nodes)
    for node in range(first, last):
        for start in range(0, half, LANES):
            count = half - start
            first_cosines = load(at(cos, node, 0, start), count)
            second_cosines = load(at(cos, node, 0, half + start), count)
            sines = load(at(sin, node, 0, start), count) * direction
            for head in range(heads):
                real = load(at(x, node, head, start), count)
                imaginary = load(at(x, node, head, half + start), count)
                store(at(out, node, head, start), real * first_cosines - imaginary * sines, count)
                store(at(out, node, head, half + start), imaginary * second_cosines + real * sines, count)
        for start in range(2 * half, head_dim, LANES):  # features that aren't rotated
            for head in range(heads):
                store(at(out, node, head, start), load(at(x, node, head, start), head_dim - start), head_dim - start)


@inlined
def _gate_sigmoid(gates: Vector, linear: float, cubic: float) -> Vector:
    return sigmoid(gates * (linear + gates * gates * cubic))


@Kernel
def _gate(
    worker: int, workers: int, out: Buffer, gates: Buffer, values: Buffer, offset: int, linear: float, cubic: float
) -> None:
    """Writes the gated values, which start at column `offset` of `values`."""
    rows, width = out.shape
    first, last = share_of(worker, workers, rows)
    for row in range(first, last):
        for start in range(0, width, LANES):
            count = width - start
            inputs = load(at(gates, row, start), count)
            activated = inputs * _gate_sigmoid(inputs, linear, cubic)
            store(at(out, row, start), activated * load(at(values, row, offset + start), count), count)


@Kernel
def _gate_backward(
    worker: int,
    workers: int,
    grad_both: Buffer,
    grad: Buffer,
    gates: Buffer,
    values: Buffer,
    linear: float,
    cubic: float,
) -> None:
    rows, width = grad.shape
    first, last = share_of(worker, workers, rows)
    for row in range(first, last):
        for start in range(0, width, LANES):
            count = width - start
            inputs = load(at(gates, row, start), count)
            grad_out = load(at(grad, row, start), count)
            sigmoids = _gate_sigmoid(inputs, linear, cubic)
            derivative = sigmoids + inputs * sigmoids * (1.0 - sigmoids) * (linear + inputs * inputs * (3 * cubic))
            store(at(grad_both, row, start), grad_out * load(at(values, row, start), count) * derivative, count)
            store(at(grad_both, row, width + start), grad_out * inputs * sigmoids, count)
