"""Runs a projection's matmuls in FP8.

Every scale comes from the tensor at hand, so activation checkpointing has no state to disturb.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._kernels import cuda
from sapwood._kernels.matmul import LowRank, Matmuls

MULTIPLE = 16  # the hardware needs a multiple of this in every dimension but the rows of a matmul's left side
# The next value, 240, can make the bf16 word that stores it a NaN, whose bits FSDP's copies don't keep.
_LARGEST_IN_FNUZ = 224.0

Cast = tuple[Tensor, Tensor]  # values: [rows, inner], and what to multiply them by: [] or [rows, 1]


def formats(device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """Returns the device's two FP8 dtypes: the more precise one (E4M3), and the one with the wider range (E5M2)."""
    if device.type == "cuda" and torch.version.hip and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName:
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


def cast(tensor: Tensor, dtype: torch.dtype, rowwise: bool) -> Cast:
    """Quantizes a matrix to FP8, with one scale for each row or for the whole. Returns the values and the scales."""
    tensor = tensor.float()
    amax = tensor.abs().amax(1, keepdim=True) if rowwise else _amax(tensor)
    scale = scale_for(amax, dtype)
    return quantize(tensor, scale, dtype), scale


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the scale at which a magnitude of `amax` is the FP8 dtype's largest value."""
    return amax.clamp(min=1e-12) / _largest(dtype)


def quantize(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the FP8 values that stand for a tensor at this scale."""
    return (tensor.float() / scale).clamp(-_largest(dtype), _largest(dtype)).to(dtype)


def _largest(dtype: torch.dtype) -> float:
    return _LARGEST_IN_FNUZ if dtype == torch.float8_e4m3fnuz else torch.finfo(dtype).max


def _amax(matrix: Tensor) -> Tensor:
    """Returns the largest magnitude by way of each stored row's, which the compiler finds as it makes the matrix."""
    stored = matrix if matrix.stride(1) == 1 else matrix.T
    return stored.abs().amax(1).amax()


def _padded(tensor: Tensor, pads_rows: bool) -> Tensor:
    """Pads the columns, and the rows if asked, to multiples of `MULTIPLE`.

    A tensor with no rows always gets some, so that it has a largest magnitude.
    """
    rows, columns = tensor.shape
    extra_rows = _padding_for(rows)
    extra_columns = _padding_for(columns)
    if not pads_rows and rows:
        extra_rows = 0
    if extra_rows or extra_columns:
        return functional.pad(tensor, (0, extra_columns, 0, extra_rows))
    return tensor


def _padding_for(length: int) -> int:
    return -length % MULTIPLE if length else MULTIPLE


def _trimmed(result: Tensor, rows: int, columns: int) -> Tensor:
    """Removes the padding from a result. It copies what is left, since an adapter is added to that in place."""
    return result if result.shape == (rows, columns) else result[:rows, :columns].clone()


def _add_low_rank(y: Tensor, term: LowRank | None) -> Tensor:
    return y if term is None else term.added_to(y)


def _scaled_matmul(a: Cast, b: Cast, dtype: torch.dtype, is_gradient: bool) -> Tensor:
    """Returns `a @ b.T` in `dtype`.

    The forward pass keeps its sums in the tensor cores, which is faster and has fewer bits than fp32.
    """
    left, left_scale = a
    right, right_scale = b
    left = left.contiguous()
    right = right.contiguous().T
    if left_scale.ndim:  # rowwise
        right_scale = right_scale.view(1, -1)
    if left.device.type == "cpu":
        return _emulated_scaled_mm(left, right, left_scale, right_scale, dtype)
    return _compat.scaled_mm(left, right, left_scale, right_scale, dtype, fast_accumulation=not is_gradient)


@_compat.custom_op("sapwood::emulated_scaled_mm")
def _emulated_scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """Emulates `torch._scaled_mm` in fp32.

    On a CPU, PyTorch's own has no rowwise scales, and on some it takes seconds for the smallest matrices.
    """
    return (left.float() @ right.float()).mul_(left_scale * right_scale).to(dtype)


@_emulated_scaled_mm.register_fake
def _output_shape(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=dtype)


class FP8(Matmuls):
    """A projection's matmuls in FP8. It casts both sides of each, with a scale for the tensor or for each row."""

    can_fuse_weights = False

    def __init__(self, rowwise: bool, device: torch.device) -> None:
        self._rowwise = rowwise
        self._precise_dtype, wide_dtype = formats(device)
        self._gradient_dtype = self._precise_dtype if rowwise else wide_dtype

    def _cast_left(self, tensor: Tensor, is_gradient: bool) -> Cast:
        dtype = self._gradient_dtype if is_gradient else self._precise_dtype
        return cast(_padded(tensor, pads_rows=False), dtype, self._rowwise)

    def _cast_right(self, tensor: Tensor) -> Cast:
        return cast(_padded(tensor, pads_rows=True), self._precise_dtype, self._rowwise)

    def _matmul(self, left: Tensor, right: Tensor, is_gradient: bool) -> Tensor:
        result = _scaled_matmul(self._cast_left(left, is_gradient), self._cast_right(right), left.dtype, is_gradient)
        return _trimmed(result, left.shape[0], right.shape[0])

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return _add_low_rank(self._matmul(x, weight, is_gradient=False), term)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return _add_low_rank(self._matmul(grad, weight.T, is_gradient=True), term)

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        return self._matmul(grad.T, x.T, is_gradient=True)

    def for_sampling(self) -> Matmuls:
        return Matmuls()


class _WeightOnly(Matmuls):
    """A projection's matmuls for a weight that is stored in FP8. They run in the activations' dtype."""

    def __init__(self, stored_as: torch.dtype, scales: Tensor, has_casts: bool) -> None:
        self._stored_as = stored_as
        self._scales = torch.atleast_2d(scales)  # a GPU would round a scale with no dimensions to the weight's dtype
        self._has_casts = has_casts  # whether the weight has a last dimension of casts, as `FrozenFP8` packs it

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        raw = weight.view(torch.int16)[..., 0].contiguous() if self._has_casts else weight
        return raw.view(self._stored_as).to(dtype).mul_(self._scales)

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        if not self._has_casts or not cuda.reads_packed_weights(x):
            return super().forward(x, weight, term)
        from sapwood._kernels.cuda.matmul import fp8_matmul

        return _add_low_rank(fp8_matmul(x, weight, self._scales, self._stored_as), term)


class FrozenFP8(FP8):
    """FP8 matmuls for a frozen weight, which is cast once. Its dimensions on this device must be multiples of 16."""

    scales: list[Tensor]  # one for each cast, for this device's shard

    def pack(self, weight: Tensor, outputs: range, inputs: range) -> Tensor:
        """Casts the whole weight, and returns it as [outputs, inputs / 2, casts] of raw bytes in bf16.

        It keeps the scales of this device's `outputs` and `inputs`. Rowwise scales run along the dimension that isn't
        summed over, so the forward and the backward pass each need a cast of their own.
        """
        values, scale = cast(weight, self._precise_dtype, self._rowwise)
        casts = [values]
        self.scales = [scale]
        self._all_scales = scale
        if self._rowwise:
            transposed, input_scale = cast(weight.T, self._precise_dtype, rowwise=True)
            casts.append(transposed.T)
            self.scales = [
                scale[outputs.start : outputs.stop].clone(),
                input_scale[inputs.start : inputs.stop].clone(),
            ]
        words = [matrix.contiguous().view(torch.int16) for matrix in casts]
        return torch.stack(words, dim=-1).view(torch.bfloat16)

    def for_sampling(self) -> Matmuls:
        return _WeightOnly(self._precise_dtype, self._all_scales, has_casts=True)

    def _stored_values(self, weight: Tensor, cast_index: int) -> Tensor:
        return weight.view(torch.int16)[..., cast_index].contiguous().view(self._precise_dtype)

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        stored = self._stored_values(weight, 0), self.scales[0]
        y = _scaled_matmul(self._cast_left(x, is_gradient=False), stored, x.dtype, is_gradient=False)
        return _add_low_rank(_trimmed(y, x.shape[0], y.shape[1]), term)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        stored = self._stored_values(weight, -1).T, self.scales[-1]
        grad_x = _scaled_matmul(self._cast_left(grad, is_gradient=True), stored, grad.dtype, is_gradient=True)
        return _add_low_rank(_trimmed(grad_x, grad.shape[0], grad_x.shape[1]), term)


class FP8Stack(Matmuls):
    """Casts experts' weights for grouped matmuls in FP8, with a scale for each expert or for each of its rows."""

    def __init__(self, rowwise: bool, device: torch.device) -> None:
        self._rowwise = rowwise
        self.fp8_dtype, _ = formats(device)

    def cast_weight(self, weight: Tensor) -> Cast:
        """Returns the values, [experts, outputs, inputs], and their scales, [experts, outputs or 1, 1]."""
        scaled_together = weight.flatten(0, 1) if self._rowwise else weight.flatten(1)
        values, scales = cast(scaled_together, self.fp8_dtype, rowwise=True)
        return values.view(weight.shape), scales.view(weight.shape[0], -1, 1)

    def for_sampling(self) -> Matmuls:
        return Matmuls()


class FrozenFP8Stack(FP8Stack):
    """Keeps experts' frozen weights in FP8. Where their matmuls aren't in FP8, it unpacks them for each."""

    scales: Tensor  # [experts, outputs or 1, 1]

    def pack(self, weight: Tensor, experts: range, outputs: range) -> Tensor:
        """Casts the whole weight, and returns it as [experts, outputs, inputs / 2] of raw bytes in bf16.

        It keeps the scales of this device's `experts` and `outputs`.
        """
        casts = [cast(matrix, self.fp8_dtype, self._rowwise) for matrix in weight]
        values, scales = zip(*casts, strict=True)
        self._all_scales = torch.stack(scales).view(len(weight), -1, 1)
        self.scales = self._all_scales[experts.start : experts.stop]
        if self._rowwise:
            self.scales = self.scales[:, outputs.start : outputs.stop].clone()
        return torch.stack([matrix.contiguous().view(torch.bfloat16) for matrix in values])

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.view(self.fp8_dtype).to(dtype).mul_(self.scales)

    def cast_weight(self, weight: Tensor) -> Cast:
        return weight.view(self.fp8_dtype), self.scales

    def for_sampling(self) -> Matmuls:
        return _WeightOnly(self.fp8_dtype, self._all_scales, has_casts=False)
