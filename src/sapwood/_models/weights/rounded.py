"""Gives the weights that a model with `qat` computes with, as plain tensors: its adapters merged, and then rounded."""

from functools import partial

from torch import Tensor

from sapwood._kernels.fake_quantize import INPUT_DTYPE
from sapwood._models.files.sources import RenamedSource, TensorSource
from sapwood._models.nn.formats import RoundedSource
from sapwood._models.nn.lora import NEW_ROWS, is_adapter
from sapwood._models.peft.adapters import MergedSource
from sapwood._models.shipped_roundings import shipped_roundings
from sapwood._models.spec import ModelSpec

_MERGED_ROLES = ("weight", "lora_A.weight", "lora_B.weight", NEW_ROWS)


def merged_and_rounded(spec: ModelSpec, weights: TensorSource, qat: str) -> TensorSource:
    """Returns a model's weights as its forward pass under `qat` has them. `weights` holds its adapters too."""
    roundings = shipped_roundings(spec.meta_model, qat)
    modules = [name.removesuffix(".weight") for name in roundings]
    cut = partial(Tensor.to, dtype=INPUT_DTYPE)
    inputs: TensorSource = RoundedSource(
        weights, {f"{module}.{role}": cut for module in modules for role in _MERGED_ROLES}
    )
    if spec.lora:
        adapters = RenamedSource(inputs, {name: name for name in weights.shapes if is_adapter(name)})
        inputs = MergedSource(inputs, adapters, spec.merge_config(spec.lora))
    return RoundedSource(inputs, {name: rounding.rounded for name, rounding in roundings.items()})
