"""Writes the GGUF file, a tensor at a time."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from sapwood._data.chat.chat_format import ChatFormat
from sapwood._errors import Refused
from sapwood._export.gguf.convert import convert
from sapwood._export.gguf.tokenizer import describe_tokenizer
from sapwood._export.origin import Origin
from sapwood._models.causal_lm import CausalLM
from sapwood._models.families.gguf.conversion import Conversion
from sapwood._models.files.sources import TensorSource
from sapwood._models.shipped_roundings import GGUF_ROUNDINGS, shipped_roundings

_FILE_TYPES = {
    "f32": "ALL_F32",
    "f16": "MOSTLY_F16",
    "bf16": "MOSTLY_BF16",
    "q8_0": "MOSTLY_Q8_0",
    "q4_0": "MOSTLY_Q4_0",
}
# Routers are sensitive to rounding, and llama.cpp takes norms and convolutions only in fp32.
_KEPT_IN_FP32 = re.compile(r"gate_inp|norm|conv1d|shortconv\.conv")


class _Layout(NamedTuple):
    """How the file stores one tensor."""

    type: gguf.GGMLQuantizationType
    byte_shape: tuple[int, ...]


class GGUFModel:
    """A model as llama.cpp takes it. Making one reads no weights, and refuses a model that llama.cpp can't run.

    A `kind` of file is `f32`, `f16`, `bf16`, `q8_0` or `q4_0`.
    """

    def __init__(self, origin: Origin, model: CausalLM, names: Iterable[str]) -> None:
        """`names` are those of the model's tensors that the file is to hold."""
        self._origin = origin
        self._model = model
        self._conversion = convert(origin.base, model.config, names)

    def write(self, file: Path, weights: TensorSource, kind: str) -> None:
        """Writes the model's metadata, its tokenizer and its tensors."""
        architecture = self._conversion.architecture
        writer = gguf.GGUFWriter(file, architecture)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[kind]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._conversion.metadata.items():
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, value_type)
        describe_tokenizer(writer, self._origin, self._model.config.vocab_size, architecture)
        _describe_decoding(writer, self._origin.chat_format)
        try:
            _write_with_tensors(writer, self._conversion, weights, self._layouts(weights, kind))
        finally:
            writer.close()

    def size(self, weights: TensorSource, kind: str) -> int:
        """Returns the bytes that the weights take in a kind of file."""
        return sum(math.prod(layout.byte_shape) for layout in self._layouts(weights, kind).values())

    def _layouts(self, weights: TensorSource, kind: str) -> dict[str, _Layout]:
        """Returns how each tensor is stored, by its GGUF name."""
        is_quantized = kind in GGUF_ROUNDINGS
        roundings = shipped_roundings(self._model, kind) if is_quantized else {}
        layouts = {}
        for name, recipe in self._conversion.tensors.items():
            placeholder = torch.empty(weights.shapes[recipe.source], device="meta")
            shape = tuple(recipe.apply(placeholder).shape)
            if recipe.source in roundings:
                type_name = roundings[recipe.source].name
            elif len(shape) == 1 or not name.endswith(".weight") or _KEPT_IN_FP32.search(name):
                type_name = "f32"
            else:
                type_name = "f16" if is_quantized else kind
            tensor_type = gguf.GGMLQuantizationType[type_name.upper()]
            layouts[name] = _Layout(tensor_type, gguf.quant_shape_to_byte_shape(shape, tensor_type))
        return layouts


def _describe_decoding(writer: Any, chat_format: ChatFormat) -> None:
    """Sets each sampler that llama.cpp has on by default."""
    writer.add_sampling_temp(chat_format.temperature)
    writer.add_sampling_top_k(chat_format.top_k)
    writer.add_sampling_top_p(chat_format.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(1.0)


def _write_with_tensors(writer: Any, model: Conversion, weights: TensorSource, layouts: dict[str, _Layout]) -> None:
    """Writes the header, which needs every tensor's shape and type, and then reads and writes the tensors in turn."""
    for name, layout in layouts.items():
        writer.add_tensor_info(name, layout.byte_shape, np.dtype(np.uint8), math.prod(layout.byte_shape), layout.type)
    for name, values in model.constants.items():
        writer.add_tensor_info(name, values.shape, np.dtype(np.float32), values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    for name, recipe in model.tensors.items():
        values = recipe.apply(weights.read(recipe.source).float()).contiguous()
        if layouts[name].type == gguf.GGMLQuantizationType.F16 and not values.half().isfinite().all():
            raise Refused(f"{recipe.source} is too large for f16. Export with export.dtype=bf16.")
        writer.write_tensor_data(gguf.quantize(values.numpy(), layouts[name].type))
    for values in model.constants.values():
        writer.write_tensor_data(values.numpy())
