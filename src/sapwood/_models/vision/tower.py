"""Gives an image's nodes their embeddings, by running the vision tower, and their positions.

A "forest" is a microbatch whose sequences are merged into prefix trees, and a "node" is one of its tokens. An image is
a run of nodes with negative tokens, each of which says which image it belongs to, and its place in that image.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._errors import SapwoodError
from sapwood._forest import Array, Forest
from sapwood._hashing import digest
from sapwood._image import Image, decode_image_tokens, images_by_key
from sapwood._models.config import VisionConfig
from sapwood._models.execution import Execution
from sapwood._models.vision.fingerprint import as_bytes, tower_fingerprint
from sapwood._models.vision.matmuls import without_mkl

DEVICE_CACHE_BYTES = 2**28  # the most that a frozen tower keeps of its latest features, on its device
MAX_PREFETCH_BYTES = 2**29  # the most bytes of pixels and cached features to prefetch, for each of two steps


@dataclass(frozen=True)
class ImageInputs:
    """The images that occur among one device's nodes of a forest."""

    images: list[Image]  # each once
    nodes: Tensor  # the indices of the device's nodes that belong to an image
    features: Tensor  # for each of those, its row among all the images' features
    decoded: dict[Image, dict[str, Tensor]] = field(default_factory=dict)  # pixels that were decoded ahead
    cached: dict[Image, Tensor] = field(default_factory=dict)  # features that were read ahead from disk


def image_nodes(tokens: Array, known: Iterable[Image]) -> tuple[list[Image], Array, Array]:
    """Finds the `known` images among some tokens.

    Returns the distinct images, the indices in `tokens` that belong to one, and for each such index its row among all
    those images' features.
    """
    node_indices = np.flatnonzero(tokens < 0)
    keys, places = decode_image_tokens(tokens[node_indices])
    distinct_keys, image_of_node = np.unique(keys, return_inverse=True)
    known_images = images_by_key(known)
    images = [known_images[key] for key in distinct_keys.tolist()]
    first_rows = np.cumsum([0, *(image.tokens for image in images)])
    return images, node_indices, first_rows[image_of_node] + places


def grid_positions(forest: Forest) -> Array:
    """Returns each node's time, row and column for multimodal RoPE, as [nodes, 3].

    The three are equal for text. What follows an image goes on from the image's largest position.
    """
    nodes_in_images = np.flatnonzero(forest.tokens < 0)
    _, places_in_images = decode_image_tokens(forest.tokens[nodes_in_images])
    image_starts = nodes_in_images[places_in_images == 0]
    shift_changes = np.zeros(len(forest) + 1, np.int64)
    offsets = np.zeros((len(forest), 3), np.int64)
    for start, image in zip(image_starts, forest.images, strict=True):
        end = start + image.tokens
        places = np.arange(image.tokens)
        rows, columns = divmod(places, image.columns)
        grid = np.stack([np.zeros_like(places), rows, columns], 1)
        offsets[start:end] = grid - places[:, None]
        # The shift holds from the end of the image to `subtree_end`, which is one past its last descendant.
        shift_changes[end] += position_shift_after(image)
        shift_changes[forest.subtree_end[start]] -= position_shift_after(image)
    shifted_positions = forest.positions + np.cumsum(shift_changes[:-1])
    return shifted_positions[:, None] + offsets


def position_shift_after(image: Image) -> int:
    """Returns what an image adds to the positions of the nodes after it, relative to their depths in the tree."""
    if not image.columns:
        return 0
    rows = image.tokens // image.columns
    return max(image.columns, rows) - image.tokens


def axes_of_frequencies(vision: VisionConfig, count: int) -> tuple[int, ...]:
    """Returns the axis that each of `count` RoPE frequencies follows: 0 for the time, 1 the row, and 2 the column.

    Interleaved axes take turns, until the rows and the columns have had their sections. The rest follow the time.
    """
    sections = vision.rope_sections
    if not vision.interleaves_sections:
        return tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    axes = []
    for frequency in range(count):
        axis = frequency % 3
        axes.append(axis if frequency < 3 * sections[axis] else 0)
    return tuple(axes)


class Tower:
    """Runs transformers' vision tower and projector, which are whole on each device that has them.

    It takes an image at a time. So an image's features never depend on what it is batched with, and a frozen tower's
    can be cached: the latest on the device, and all that fit in the execution's `feature_cache`.
    """

    def __init__(self, hf_model: Any, config: VisionConfig, trained_parts: str, execution: Execution) -> None:
        """Keeps only the tower and the projector of `hf_model`. `trained_parts` is "none", "projector" or "all"."""
        self._inner = hf_model.model
        self._config = config
        self._execution = execution
        kept_children = {name.split(".")[1] for name in (*config.tower, *config.projector)}
        all_children = {name for name, _ in self._inner.named_children()}
        for name in all_children - kept_children:
            delattr(self._inner, name)

        modules_by_setting = {
            "none": (),
            "projector": config.projector,
            "all": tuple(f"model.{name}" for name in sorted(kept_children)),
        }
        self.trained_modules = modules_by_setting[trained_parts]
        self._trains_all = trained_parts == "all"
        self._device_cache = OrderedDict[Image, Tensor]()  # the least recently used first
        self._device_cache_bytes = 0
        self._cache = None if self.trained_modules else execution.feature_cache

        trained_prefixes = tuple(f"{module}." for module in self.trained_modules)
        for name, weight in self._inner.named_parameters(prefix="model"):
            weight.requires_grad_(name.startswith(trained_prefixes))
            dtype = execution.trained_dtype if weight.requires_grad else execution.dtype
            weight.data = weight.data.to(dtype)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Returns the top-level modules of the tower and the projector, with their names."""
        return self._inner.named_children()

    def parameters(self) -> Iterator[nn.Parameter]:
        """Returns the parameters of the tower and the projector."""
        return self._inner.parameters()

    def names(self) -> set[str]:
        """Returns the names that the tower's and the projector's tensors have in the whole model."""
        return set(self._inner.state_dict(prefix="model."))

    def prefetch(self, inputs: ImageInputs, max_bytes: int) -> int:
        """Reads each image's cached features, or else decodes it, until `max_bytes` are used. Returns the bytes left.

        It is called ahead of the forward pass, in another thread.
        """
        for image in inputs.images:
            if max_bytes <= 0 or image in self._device_cache:
                continue
            features = self._read_cached(image)
            if features is None:
                inputs.decoded[image] = image.process([image])
                max_bytes -= sum(tensor.nbytes for tensor in inputs.decoded[image].values())
            else:
                inputs.cached[image] = features
                max_bytes -= features.nbytes
        return max_bytes

    def features(self, inputs: ImageInputs) -> Tensor:
        """Returns the features of the images' nodes, as [nodes, 1 + deep layers, hidden_size]."""
        by_image = [self._image_features(image, inputs) for image in inputs.images]
        return torch.cat(by_image).index_select(0, inputs.features)

    def _image_features(self, image: Image, inputs: ImageInputs) -> Tensor:
        """Returns one image's features. A frozen tower looks on the device and on disk before it computes them."""
        pixels = inputs.decoded.pop(image, None)
        features = inputs.cached.pop(image, None)
        if self.trained_modules:
            return self._compute(image, pixels)
        if image in self._device_cache:
            self._device_cache.move_to_end(image)
            return self._device_cache[image]
        if features is None:  # another rank may have written them since the prefetch
            features = self._read_cached(image)
        if features is None:
            features = self._compute(image, pixels)
            if self._cache:
                self._cache.put(self._cache_key(image), bytes(as_bytes(features)))
        features = features.to(self._execution.device, non_blocking=True)
        self._cache_on_device(image, features)
        return features

    def free_device_cache(self) -> None:
        """Frees the features that are kept on the device."""
        self._device_cache.clear()
        self._device_cache_bytes = 0

    def _cache_on_device(self, image: Image, features: Tensor) -> None:
        """Keeps an image's features on the device, and evicts the least recently used to stay within the budget."""
        self._device_cache[replace(image, source=None)] = features  # its file's bytes aren't in the budget
        self._device_cache_bytes += features.nbytes
        while self._device_cache_bytes > DEVICE_CACHE_BYTES:
            _, oldest = self._device_cache.popitem(last=False)
            self._device_cache_bytes -= oldest.nbytes

    @cached_property
    def _fingerprint(self) -> str:
        """Returns the tower's fingerprint. It is first needed for an image, by when the weights have been loaded."""
        return tower_fingerprint(self._inner, self._execution.dtype, self._execution.device)

    def _cache_key(self, image: Image) -> str:
        return digest(self._fingerprint, image.processor, image.digest)

    def _read_cached(self, image: Image) -> Tensor | None:
        """Returns the image's features on the host, if the cache on disk has them."""
        payload = self._cache.get(self._cache_key(image)) if self._cache else None
        if payload is None:
            return None
        values = torch.frombuffer(bytearray(payload), dtype=self._execution.dtype)
        return values.view(image.tokens, 1 + self._config.deep_layers, -1)

    def _compute(self, image: Image, pixels: dict[str, Tensor] | None) -> Tensor:
        """Runs the tower on the image, which it decodes unless its `pixels` are given."""
        device = self._execution.device
        if not pixels:
            pixels = image.process([image])
        pixels = {key: value.to(device, non_blocking=True) for key, value in pixels.items()}
        if self.trained_modules and self._execution.recomputes_tower:
            features = torch.utils.checkpoint.checkpoint(self._encode, pixels, use_reentrant=False)
        else:
            features = self._encode(pixels)
        if len(features) != image.tokens:
            raise SapwoodError(
                f"The vision tower gives {len(features):,} features for an image, and the processor has places for "
                f"{image.tokens:,}. If vision.processor changes the images' size, it must change their tokens too."
            )
        return features

    def _encode(self, pixels: dict[str, Tensor]) -> Tensor:
        """Returns the features for one image's pixels, as [tokens, 1 + deep layers, hidden_size]."""
        device = self._execution.device
        dtype = self._execution.dtype
        matmuls = nullcontext() if self._trains_all else without_mkl(device)  # scoring must round as training does
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False), matmuls:
            output = self._inner.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output]
        if self._config.deep_layers:
            levels.extend(output.deepstack_features)
        return torch.stack([_as_rows(level).to(dtype) for level in levels], dim=1)


def _as_rows(features: Any) -> Tensor:
    """Flattens a tensor, or nested sequences of tensors, into [tokens, hidden_size]."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([_as_rows(part) for part in features])
