"""Reads quantized checkpoints (FP8, MXFP4, bitsandbytes or compressed-tensors) as plain weights, a tensor at a time."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sapwood._errors import Refused
from sapwood._kernels.block_rounding import dequantize
from sapwood._models.files.sources import Region, TensorSource

# The value of each four-bit code.
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.bfloat16)
# What follows a weight's name in the names of bitsandbytes' tensors for it.
_BNB_STATE = ".quant_state.bitsandbytes__"
_BNB_SUFFIXES = (".absmax", ".quant_map")
_BNB_NESTED_SUFFIXES = (".nested_absmax", ".nested_quant_map")
_ACTIVATION_SCALES = ("activation_scale", "input_scale")  # left out, since activations are FP8 only in serving
# The weights of compressed-tensors that can be read, by their type, bits and strategy, and the name of each format.
_COMPRESSED_FORMATS: dict[tuple[Any, ...], str] = {
    ("int", 4, "group"): "INT4",
    ("int", 4, "channel"): "INT4",
    ("float", 8, "channel"): "FP8",
    ("float", 8, "tensor"): "FP8",
}


def format_of(name: str, quantization: dict[str, Any]) -> str:
    """Returns the name of the format that a model's quantization config describes. Refuses one that can't be read."""
    method = quantization.get("quant_method")
    if method == "bitsandbytes" and (quantization.get("load_in_4bit") or quantization.get("_load_in_4bit")):
        return f"bitsandbytes {quantization.get('bnb_4bit_quant_type', 'fp4').upper()}"
    if method in ("fp8", "mxfp4"):
        return str(method).upper()
    if method == "compressed-tensors" and (compressed_format := _compressed_format(quantization)):
        return compressed_format
    raise Refused(
        f"{name} is already quantized, and not as MXFP4, FP8, plain symmetric INT4 or bitsandbytes' four bits. "
        "Name the original, and set lora.quantize=nf4."
    )


def _compressed_format(quantization: dict[str, Any]) -> str | None:
    """Returns the name of a compressed-tensors format, or None if its weights need more than codes and scales."""
    if any(quantization.get(key) for key in ("transform_config", "sparsity_config", "kv_cache_scheme")):
        return None
    if quantization.get("quantization_status") != "compressed":
        return None
    formats = set()
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        format = _COMPRESSED_FORMATS.get((weights.get("type"), weights.get("num_bits"), weights.get("strategy")))
        reorders_inputs = weights.get("actorder") in (True, "group", "dynamic")
        if not format or reorders_inputs or not weights.get("symmetric", True):
            return None
        formats.add(format)
    return " and ".join(sorted(formats)) or None


class DequantizedSource:
    """A `TensorSource` with a plain weight in place of the codes and scales that store each quantized one.

    All other tensors are as they were.
    """

    def __init__(self, stored: TensorSource, quantization: dict[str, Any], model_name: str) -> None:
        self._stored = stored
        self._block_size = quantization.get("weight_block_size")
        self._model_name = model_name
        self.shapes = {name: shape for name, shape in stored.shapes.items() if not name.endswith(_ACTIVATION_SCALES)}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        is_compressed = quantization.get("quant_method") == "compressed-tensors"
        for key, shape in stored.shapes.items():
            if is_compressed and key.endswith(".weight_packed"):
                name = key.removesuffix("_packed")
                outputs, words = shape
                self._add_weight(name, (outputs, 8 * words), [key, f"{name}_scale", f"{name}_shape"], self._read_int4)
            elif is_compressed and key.endswith(".weight_scale") and key.removesuffix("_scale") in stored.shapes:
                name = key.removesuffix("_scale")
                self._add_weight(name, stored.shapes[name], [key], self._read_channel_fp8)
            elif key.endswith("_scale_inv") and key.removesuffix("_scale_inv") in stored.shapes:
                name = key.removesuffix("_scale_inv")
                self._add_weight(name, stored.shapes[name], [key], self._read_fp8)
            elif key.endswith("_blocks") and len(shape) == 4:
                name = key.removesuffix("_blocks")
                experts, outputs, blocks, bytes_per_block = shape
                inputs = 2 * blocks * bytes_per_block
                self._add_weight(name, (experts, inputs, outputs), [key, f"{name}_scales"], self._read_mxfp4)
            elif _BNB_STATE in key:
                name = key.partition(_BNB_STATE)[0]
                state = json.loads(stored.read(key).numpy().tobytes())
                parts = [name + suffix for suffix in _BNB_SUFFIXES]
                if "nested_offset" in state:
                    parts += [name + suffix for suffix in _BNB_NESTED_SUFFIXES]
                self._add_weight(name, tuple(state["shape"]), [key, *parts], partial(self._read_bitsandbytes, state))

    def _add_weight(self, name: str, shape: tuple[int, ...], parts: list[str], reader: Callable[[str], Tensor]) -> None:
        """Lists a plain weight in place of the stored tensors `parts`, from which `reader` computes it."""
        for part in parts:
            if self.shapes.pop(part, None) is None:
                raise Refused(f"{self._model_name}'s weights lack {part}, without which {name} can't be read.")
        self.shapes[name] = shape
        self._readers[name] = partial(reader, name)

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name in self._readers:
            return self._readers[name]()[region]
        values = self._stored.read(name, region)
        if values.dtype.itemsize == 1 and values.dtype != torch.bool:
            raise Refused(
                f"{self._model_name}'s {name} is quantized, and its scales aren't in a form that Sapwood knows."
            )
        return values

    def _read_int4(self, name: str) -> Tensor:
        """Returns a compressed-tensors INT4 weight in fp32. A byte holds two codes, the first in its low bits."""
        code_pairs = self._stored.read(f"{name}_packed").view(torch.uint8)
        unsigned_codes = torch.stack([code_pairs & 15, code_pairs >> 4], -1).flatten(1)
        return dequantize(unsigned_codes.to(torch.int8) - 8, self._stored.read(f"{name}_scale"))

    def _read_channel_fp8(self, name: str) -> Tensor:
        """Returns a compressed-tensors FP8 weight in fp32. It has a scale for each output, or one for all."""
        return dequantize(self._stored.read(name), self._stored.read(f"{name}_scale").view(-1, 1))

    def _read_fp8(self, name: str) -> Tensor:
        """Returns an FP8 weight in fp32. It has a scale for each matrix, or for each block (the last may be short)."""
        values = self._stored.read(name).float()
        scales = self._stored.read(f"{name}_scale_inv")
        are_exponents = scales.dtype == torch.uint8
        scales = scales.float()
        if are_exponents:
            scales = (scales - 127).exp2()

        if self._block_size is None or scales.ndim < 2:
            broadcast_dims = [1] * (values.ndim - scales.ndim)
            return values.mul_(scales.view(*scales.shape, *broadcast_dims))
        for dim, size in zip((-2, -1), self._block_size, strict=True):
            num_blocks = -(-values.shape[dim] // size)  # rounded up
            if scales.shape[dim] != num_blocks:
                raise Refused(f"{self._model_name}'s {name} hasn't one scale for each block of {self._block_size}.")
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
        return values.mul_(scales)

    def _read_mxfp4(self, name: str) -> Tensor:
        """Returns a stack of MXFP4 experts as [experts, inputs, outputs] in bf16, which holds the values exactly.

        A byte holds two values, the first in its low bits, and each block is scaled by a power of two.

        transformers' `convert_moe_packed_tensors` isn't called because it needs at least twice the memory (in 5.17.0
        and 5.27.1): it ends with a contiguous copy of the whole transposed stack, whatever its `rows_per_chunk`. This
        fills one stack an expert at a time, and returns a transposed view of it.
        """
        blocks = self._stored.read(f"{name}_blocks")  # [experts, outputs, blocks, bytes_per_block]
        exponents = self._stored.read(f"{name}_scales")  # [experts, outputs, blocks]
        values_of_byte = torch.cartesian_prod(_FP4, _FP4).flip(1)  # [256, 2]
        stack = values_of_byte.new_empty(*blocks.shape, 2)
        for expert_blocks, expert_exponents, expert in zip(blocks, exponents, stack, strict=True):
            scales = (expert_exponents.float() - 127).exp2().bfloat16()
            torch.mul(values_of_byte[expert_blocks.int()], scales[..., None, None], out=expert)
        return stack.flatten(2).mT

    def _read_bitsandbytes(self, state: dict[str, Any], name: str) -> Tensor:
        """Returns a weight that bitsandbytes stored in four bits, with the quantization state `state`.

        A byte holds two codes, the first in its high bits. The blocks' scales may be quantized in turn.
        """

        def read_part(suffix: str) -> Tensor:
            return self._stored.read(name + suffix)

        def scale_blocks(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
            return values * scales.repeat_interleave(block_size)[: len(values)]

        scales = read_part(".absmax")
        levels = read_part(".quant_map").float()
        if "nested_offset" in state:
            nested = read_part(".nested_quant_map")[scales.int()]
            scales = scale_blocks(nested, read_part(".nested_absmax"), state["nested_blocksize"])
            scales = scales + state["nested_offset"]
        values_of_byte = torch.cartesian_prod(levels, levels)  # [256, 2]
        values = values_of_byte[read_part("").flatten().view(torch.uint8).int()].flatten()
        shape = torch.Size(state["shape"])
        return scale_blocks(values[: shape.numel()], scales, state["blocksize"]).view(shape)
