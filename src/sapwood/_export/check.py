"""Checks an exported folder against the class that its config declares, before the folder is published."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from sapwood._errors import SapwoodError
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.quantized import DequantizedSource
from sapwood._models.files.sources import SafetensorsSource
from sapwood._models.hf.classes import (
    as_stored,
    is_in_a_tower,
    loaded_names,
    new_transformers_model,
    transposable_names,
)
from sapwood._models.nn.routers import STORED_BALANCING_BIASES

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class _Header(NamedTuple):
    """What a safetensors file's header says about one tensor."""

    shape: tuple[int, ...]
    dtype: str


def check_model(folder: Path, runs_code: bool, carried: Collection[str] = (), carries_towers: bool = False) -> None:
    """Raises an error unless the folder's tensors have the names, shapes and dtype that transformers expects.

    Only the files' headers are read. The `carried` tensors were copied from the base model and load as they did there,
    so they aren't checked. With `carries_towers`, neither are the parts of a multimodal model outside its decoder.
    """
    exported = PretrainedModel(str(folder), folder, runs_code=runs_code)
    headers = _read_headers(exported)
    with torch.device("meta"):
        model = new_transformers_model(exported)
    expected = _expected_tensors(model, carries_towers)

    # transformers loads its own names as well as the published ones.
    renames = loaded_names(model, headers.keys() - set(carried))
    stored = {loaded_name: headers[name] for name, loaded_name in renames.items()}
    if expected.keys() != stored.keys():
        expected = _as_in_the_files(model, expected, stored)
    for name in transposable_names(model, expected.keys() & stored.keys()):
        if stored[name].shape != expected[name].shape:
            expected[name] = expected[name].mT

    dtype = _DTYPE_NAMES[exported.config.dtype or torch.float32]
    if faults := _find_faults(stored, expected, dtype):
        raise SapwoodError(
            f"The export was abandoned: {type(model).__name__} {faults[0]}. That is a fault in Sapwood, "
            "and the run's checkpoints still hold the trained weights."
        )


def _read_headers(exported: PretrainedModel) -> dict[str, _Header]:
    """Returns each tensor's header. A quantized weight gets its plain shape, and the dtype of its scales."""
    headers = {}
    for file in exported.weight_files():
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                view = tensors.get_slice(name)
                headers[name] = _Header(tuple(view.get_shape()), view.get_dtype())
    if not exported.quantization:
        return headers
    plain = DequantizedSource(SafetensorsSource(exported.weight_files()), exported.quantization, exported.name)
    dtypes = {name: (headers.get(f"{name}_scale") or headers[name]).dtype for name in plain.shapes}
    return {name: _Header(shape, dtypes[name]) for name, shape in plain.shapes.items()}


def _expected_tensors(model: Any, carries_towers: bool) -> dict[str, Tensor]:
    """Returns the model's state dict, without the second names of tied weights and without carried towers."""
    all_names = dict(model.named_parameters(remove_duplicate=False)).keys()
    tied_names = all_names - dict(model.named_parameters()).keys()
    expected = {name: tensor for name, tensor in model.state_dict().items() if name not in tied_names}
    if carries_towers:
        return {name: tensor for name, tensor in expected.items() if not is_in_a_tower(name)}
    return expected


def _as_in_the_files(model: Any, expected: dict[str, Tensor], stored: dict[str, _Header]) -> dict[str, Tensor]:
    """Returns the expected tensors in their published form. Files may also hold just some of them in that form."""

    def as_published(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        published = as_stored(model, tensors)
        return {loaded_name: published[name] for name, loaded_name in loaded_names(model, published).items()}

    wholly_published = as_published(expected)
    if wholly_published.keys() == stored.keys():
        return wholly_published
    as_held = {name: tensor for name, tensor in expected.items() if name in stored}
    return as_held | as_published({name: tensor for name, tensor in expected.items() if name not in as_held})


def _find_faults(stored: dict[str, _Header], expected: dict[str, Tensor], dtype: str) -> list[str]:
    """Returns a phrase for each mismatch, worded to follow the name of the model's class."""
    faults = [f"has no place for {name}" for name in stored if name not in expected]
    for name, tensor in expected.items():
        if name not in stored:
            faults.append(f"would lack {name}")
            continue
        header = stored[name]
        if header.shape != tensor.shape:
            faults.append(f"takes {name} as {list(tensor.shape)}, not {list(header.shape)}")
        elif tensor.is_floating_point() and header.dtype != dtype and not name.endswith(STORED_BALANCING_BIASES):
            faults.append(f"is declared as {dtype}, and {name} is {header.dtype}")
    return faults
