"""The vision tower, and what images change in a forest: their nodes' embeddings, and their positions."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._errors import SapwoodError
from sapwood._forest import Array, Forest
from sapwood._image import Image, by_key, keys_and_places
from sapwood._models.config import VisionConfig
from sapwood._models.execution import Execution

REMEMBERED_BYTES = 2**28  # of a frozen tower's features
DECODED_AHEAD = 2**29  # bytes of pixels, for each of two steps


@dataclass(frozen=True)
class ImageInputs:
    """The images that one device's nodes of a forest are of."""

    images: list[Image]  # each once
    nodes: Tensor  # which of the device's nodes are theirs
    features: Tensor  # for each of those, its row among all the images' features
    decoded: dict[Image, dict[str, Tensor]] = field(default_factory=dict)  # those that were made ready ahead


def image_nodes(forest: Forest, nodes: Array) -> tuple[list[Image], Array, Array]:
    """The fields of `ImageInputs`, for these of the forest's nodes."""
    own = np.flatnonzero(forest.tokens[nodes] < 0)
    keys, places = keys_and_places(forest.tokens[nodes][own])
    distinct, which = np.unique(keys, return_inverse=True)
    images = list(map(by_key(forest.images).__getitem__, distinct.tolist()))
    return images, own, np.cumsum([0, *(image.tokens for image in images)])[which] + places


def grid_positions(forest: Forest) -> Array:
    """[nodes, 3] a time, a row and a column, which are one for text. What follows an image goes on from its largest."""
    image_nodes = np.flatnonzero(forest.tokens < 0)
    starts = image_nodes[keys_and_places(forest.tokens[image_nodes])[1] == 0]
    changes, offsets = np.zeros(len(forest) + 1, np.int64), np.zeros((len(forest), 3), np.int64)
    for start, image in zip(starts, forest.images, strict=True):
        places = np.arange(image.tokens)
        offsets[start : start + image.tokens] = (
            np.stack([0 * places, *divmod(places, image.columns)], 1) - places[:, None]
        )
        changes[start + image.tokens] += shift_after(image)
        changes[forest.subtree_end[start]] -= shift_after(image)
    return (forest.positions + np.cumsum(changes[:-1]))[:, None] + offsets


def shift_after(image: Image) -> int:
    """Of later positions from their nodes' depths."""
    return max(image.columns, image.tokens // image.columns) - image.tokens if image.columns else 0


def axes_of_frequencies(sections: tuple[int, ...], count: int) -> tuple[int, ...]:
    """They take turns, until the rows and the columns have had their share."""
    return tuple(number % 3 if number < 3 * sections[number % 3] else 0 for number in range(count))


class Tower:
    """transformers' vision tower and projector. It is whole on each device that has it, and takes an image at a time.

    So an image's features never depend on what it is batched with, and a frozen tower's can be remembered.
    """

    def __init__(self, whole: Any, config: VisionConfig, trains: str, execution: Execution) -> None:
        """`whole` is transformers' model, of which only the tower and the projector are kept."""
        self._inner, self._config, self._execution = whole.model, config, execution
        kept = {name.split(".")[1] for name in (*config.tower, *config.projector)}
        for name in {name for name, _ in self._inner.named_children()} - kept:
            delattr(self._inner, name)
        self.trained_modules = {
            "none": (),
            "projector": config.projector,
            "all": tuple(f"model.{one}" for one in sorted(kept)),
        }[trains]
        self._remembered, self._remembered_bytes = OrderedDict[Image, Tensor](), 0
        for name, weight in self._inner.named_parameters(prefix="model"):
            weight.requires_grad_(name.startswith(tuple(f"{module}." for module in self.trained_modules)))
            weight.data = weight.data.to(execution.trained_dtype if weight.requires_grad else execution.dtype)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return self._inner.named_children()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self._inner.parameters()

    def names(self) -> set[str]:
        """Of its tensors in the whole model."""
        return set(self._inner.state_dict(prefix="model."))

    def decode(self, inputs: ImageInputs, most_bytes: int) -> int:
        """Ahead of the step, in another thread. Gives the bytes that are left."""
        for image in inputs.images:
            if most_bytes > 0 and image not in self._remembered:
                inputs.decoded[image] = pixels = image.process([image])
                most_bytes -= sum(one.nbytes for one in pixels.values())
        return most_bytes

    def features(self, inputs: ImageInputs) -> Tensor:
        """[nodes, 1 + deep layers, hidden_size]"""
        found = [self._of_image(image, inputs.decoded.pop(image, None)) for image in inputs.images]
        return torch.cat(found).index_select(0, inputs.features)

    def _of_image(self, image: Image, pixels: dict[str, Tensor] | None) -> Tensor:
        if image in self._remembered:
            self._remembered.move_to_end(image)
            return self._remembered[image]
        device = self._execution.device
        pixels = {key: value.to(device, non_blocking=True) for key, value in (pixels or image.process([image])).items()}
        if self.trained_modules and self._execution.recomputes_tower:
            features = torch.utils.checkpoint.checkpoint(self._encode, pixels, use_reentrant=False)
        else:
            features = self._encode(pixels)
        if len(features) != image.tokens:
            raise SapwoodError(
                f"The vision tower gives {len(features):,} features for an image, and the processor has places for "
                f"{image.tokens:,}. If vision.processor changes the images' size, it must change their tokens too."
            )
        if not self.trained_modules:
            self._remembered[image], self._remembered_bytes = features, self._remembered_bytes + features.nbytes
            while self._remembered_bytes > REMEMBERED_BYTES:
                self._remembered_bytes -= self._remembered.popitem(last=False)[1].nbytes
        return features

    def _encode(self, pixels: dict[str, Tensor]) -> Tensor:
        device, dtype = self._execution.device, self._execution.dtype
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            output = self._inner.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(output.deepstack_features if self._config.deep_layers else ())]
        return torch.stack([_as_rows(level).to(dtype) for level in levels], dim=1)


def _as_rows(features: Any) -> Tensor:
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(map(_as_rows, features)))
