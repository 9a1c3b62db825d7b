"""Gives a model's weights, and their description for `config.json`, in the compressed-tensors format.

Only weights are quantized. Activations aren't, so an engine computes with the very values that Sapwood scores.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._errors import Refused
from sapwood._kernels.block_rounding import Int4, Rounding
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import Region, TensorSource
from sapwood._models.hf.classes import loaded_names, new_transformers_model

_EXPERTS = r"re:.*\.experts\..*"


class CompressedSource:
    """A `TensorSource` with codes and scales in place of the `rounded` weights, each of which is [outputs, inputs].

    It keeps the last weight that it quantized, so each is quantized once if the tensors are read in order.
    """

    def __init__(self, weights: TensorSource, rounded: Collection[str], rounding: Rounding) -> None:
        self._weights = weights
        self._rounded = rounded
        self._rounding = rounding
        self._weight_names: dict[str, str] = {}  # by the stored tensor's name
        self._last_parts: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.code_dtypes: dict[str, torch.dtype] = {}  # of the tensors that aren't stored in the model's dtype
        for name, shape in weights.shapes.items():
            if name not in rounded:
                self.shapes[name] = shape
                continue
            for part_name, part in self._parts(name, torch.empty(shape, device="meta")).items():
                self.shapes[part_name] = tuple(part.shape)
                self._weight_names[part_name] = name
                if part.dtype != torch.float32:
                    self.code_dtypes[part_name] = part.dtype

    def read(self, name: str, region: Region = ()) -> Tensor:
        weight_name = self._weight_names.get(name)
        if weight_name is None:
            return self._weights.read(name, region)
        if name not in self._last_parts:
            self._last_parts = self._parts(weight_name, self._weights.read(weight_name))
        return self._last_parts[name][region]

    def _parts(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Returns the tensors that store a weight, by name."""
        codes, scales = self._rounding.quantize(weight)
        if not isinstance(self._rounding, Int4):
            return {name: codes, f"{name}_scale": scales}
        # Eight unsigned codes share an int32, with the first in its lowest bits.
        unsigned_codes = (codes + 8).to(torch.uint8)
        code_pairs = unsigned_codes[:, 0::2] | (unsigned_codes[:, 1::2] << 4)
        packed = code_pairs.contiguous().view(torch.int32)
        return {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}

    def quantization_config(self, base: PretrainedModel) -> dict[str, Any]:
        """Returns the `quantization_config` with which transformers and vLLM load these tensors."""
        if isinstance(self._rounding, Int4):
            format = "pack-quantized"
            weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": self._rounding.block_size}
        else:
            format = "float-quantized"
            weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
        scheme = {
            "targets": ["Linear"],
            "format": format,
            "weights": weights | {"symmetric": True, "dynamic": False},
            "input_activations": None,
        }
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": format,
            "config_groups": {"group_0": scheme},
            "ignore": self._unrounded_layers(base),
        }

    def _unrounded_layers(self, base: PretrainedModel) -> list[str]:
        """Returns the layers that an engine may take for linear ones, and that aren't rounded.

        transformers knows them by its own names and vLLM by those in the files, so both are listed. Routers are
        among them, since they are linear layers in vLLM.
        """
        with torch.device("meta"):
            model = new_transformers_model(base)
        loaded = loaded_names(model, self._weights.shapes)
        linear_weights = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
        for name in self._rounded:
            if loaded[name] not in linear_weights and ".experts." not in name:
                raise Refused(f"{self._rounding.name} can't be loaded: in transformers, {name} isn't a linear layer's.")

        unrounded = linear_weights - {loaded[name] for name in self._rounded}
        for name, shape in self._weights.shapes.items():
            is_matrix = len(shape) == 2 and name.endswith(".weight")
            if is_matrix and name not in self._rounded and loaded[name] not in tables:
                unrounded.add(name)
        layers = sorted(name.removesuffix(".weight") for name in unrounded)
        has_experts = any(".experts." in name for name in loaded.values())
        if has_experts and not any(".experts." in name for name in self._rounded):
            layers.append(_EXPERTS)
        return layers
