"""Runs the image processors that transformers has only for torchvision, where that isn't installed.

Their sizes, tiles and patches stay transformers' code. Pillow resizes, as it does in transformers' other processors.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_TRANSFORMS = "torchvision.transforms.v2"


@cache
def with_pillow(model_type: str, class_name: str) -> Any:
    """Returns a subclass of a model type's torchvision image processor that needs only Pillow."""
    from transformers.image_processing_backends import TorchvisionBackend

    class PillowOperations(TorchvisionBackend):  # type: ignore[misc]
        """Replaces those of the backend's methods that call torchvision."""

        def process_image(self, image: Image.Image, *_: Any, **__: Any) -> Tensor:
            return _as_tensor(image.convert("RGB"))

        def resize(self, image: Tensor, size: Any, resample: int | None = None, **_: Any) -> Tensor:
            return resize(image, (size.height, size.width), resample)

        def normalize(self, image: Tensor, mean: Any, std: Any, **_: Any) -> Tensor:
            return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)

    module = _import_with_stand_in(f"transformers.models.{model_type}.image_processing_{model_type}")
    # The processor's own methods come first, and reach the replacements through `super()`.
    return type(class_name, (getattr(module, class_name), PillowOperations), {})


def resize(images: Tensor, size: Sequence[int], interpolation: int | None = None, antialias: bool = True) -> Tensor:
    """Resizes eight-bit `images`, [..., 3, height, width], given torchvision's arguments. Pillow always antialiases."""
    height, width = size
    resample = Image.Resampling.BILINEAR if interpolation is None else Image.Resampling(interpolation)
    resized = []
    for image in images.reshape(-1, *images.shape[-3:]):
        picture = Image.fromarray(image.permute(1, 2, 0).numpy())
        resized.append(_as_tensor(picture.resize((width, height), resample)))
    return torch.stack(resized).view(*images.shape[:-2], height, width)


def _as_tensor(picture: Image.Image) -> Tensor:
    """Returns an RGB picture as [3, height, width]."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous()


def _import_with_stand_in(name: str) -> ModuleType:
    """Imports a module that takes `functional` from torchvision's transforms. No later import finds the stand-in."""
    stand_in = ModuleType(_TRANSFORMS)
    vars(stand_in)["functional"] = SimpleNamespace(resize=resize, InterpolationMode=Image.Resampling)
    sys.modules[_TRANSFORMS] = stand_in
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[_TRANSFORMS]
