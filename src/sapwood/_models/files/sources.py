"""Defines `TensorSource`, through which all weights come in, and the basic sources.

A source is like a lazy state dict. It reads or draws one tensor at a time, and of that tensor only the region that this
device holds. Sources wrap each other to rename, combine or convert tensors.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sapwood._errors import Refused, first_line
from sapwood._hashing import seed_of

Region = tuple[slice, ...]  # a slice for each leading dimension, so it is empty for the whole tensor
PEFT_PREFIX = "base_model.model."
_ROWS_DRAWN_TOGETHER = 256


class TensorSource(Protocol):
    """A set of named tensors, of which any region can be read without the rest."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by name."""

    def read(self, name: str, region: Region = ()) -> Tensor:
        """Returns `tensor[region]` for the tensor of that name."""


class SafetensorsSource:
    """The tensors in some safetensors files. PEFT's prefix is removed from their names."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its key there
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    for key in tensors.keys():  # noqa: SIM118
                        name = key.removeprefix(PEFT_PREFIX)
                        self.shapes[name] = tuple(tensors.get_slice(key).get_shape())
                        self._locations[name] = (file, key)
            except (SafetensorError, OSError) as error:
                raise Refused(f"{file} is damaged ({first_line(error)}). Fetch it again.") from None

    def read(self, name: str, region: Region = ()) -> Tensor:
        file, key = self._locations[name]
        with safe_open(file, "pt") as tensors:  # closed each time, or every page read would stay in the process
            return tensors.get_tensor(key)[region]


class InMemorySource:
    """The tensors of a state dict that is already in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._tensors[name][region]


class RenamedSource:
    """Some or all of a source's tensors under new names. `old_names` maps each new name to the source's."""

    def __init__(self, weights: TensorSource, old_names: dict[str, str]) -> None:
        self._weights = weights
        self._old_names = old_names
        self.shapes = {name: weights.shapes[old_name] for name, old_name in old_names.items()}

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._weights.read(self._old_names[name], region)


class RandomInit:
    """Newly initialized weights, each of which depends only on the seed and its name.

    Biases and LoRA's B are zeros, other vectors are ones, LoRA's A is uniform, and the rest are normal with the
    standard deviation `std`. `factors` multiply the usual values of the weights that they name.
    """

    def __init__(
        self, shapes: dict[str, tuple[int, ...]], seed: int, std: float, factors: Mapping[str, float] = {}
    ) -> None:
        self.shapes = shapes
        self._seed = seed
        self._std = std
        self._factors = factors

    def read(self, name: str, region: Region = ()) -> Tensor:
        shape = self.shapes[name]
        if name.endswith(("bias", "lora_B.weight")):
            return torch.zeros(()).expand(shape)[region]
        if len(shape) == 3 and ".experts." in name:
            return self._read_experts(name, region)
        if len(shape) <= 1:
            return torch.full(shape, self._factors.get(name, 1.0))[region]

        # Each block of rows has its own seed, so only the blocks that the region touches are drawn.
        row_slice = region[0] if region else slice(None)
        rows = range(shape[0])[row_slice]
        first_row = rows.start - rows.start % _ROWS_DRAWN_TOGETHER
        block_starts = range(first_row, max(rows.stop, first_row + 1), _ROWS_DRAWN_TOGETHER)
        block_region = (slice(None), *region[1:])
        drawn = torch.cat([self._draw_block(name, start)[block_region] for start in block_starts])
        return drawn[rows.start - first_row : rows.stop - first_row]

    def _read_experts(self, name: str, region: Region) -> Tensor:
        """Returns a region of a stack of experts, in which each expert is drawn as if it were a tensor by itself."""
        shape = self.shapes[name]
        expert_slice, *inner_slices = region or (slice(None),)
        numbers = range(shape[0])[expert_slice]
        expert_names = [name.replace(".experts.", f".experts.{number}.") for number in numbers]
        expert_shapes = dict.fromkeys(expert_names, shape[1:])
        expert_factors = dict.fromkeys(expert_names, self._factors.get(name, 1))
        unstacked = RandomInit(expert_shapes, self._seed, self._std, expert_factors)
        experts = [unstacked.read(expert_name, tuple(inner_slices)) for expert_name in expert_names]
        if not experts:
            return torch.empty(0, *shape[1:])[(slice(None), *inner_slices)]
        return torch.stack(experts)

    def _draw_block(self, name: str, start: int) -> Tensor:
        """Draws the block of a weight's rows that begins at the row `start`."""
        generator = torch.Generator().manual_seed(seed_of(self._seed, name, start))
        num_rows, *row_shape = self.shapes[name]
        rows_left = max(num_rows - start, 0)
        block = torch.empty(min(_ROWS_DRAWN_TOGETHER, rows_left), *row_shape)
        if name.endswith("lora_A.weight"):  # as PEFT does
            bound = 1 / math.sqrt(row_shape[-1])
            return block.uniform_(-bound, bound, generator=generator)
        return block.normal_(0, self._std * self._factors.get(name, 1), generator=generator)


class ChainedSource:
    """The tensors of several sources. Each is read from the first source that has it."""

    def __init__(self, *sources: TensorSource) -> None:
        self._source_of: dict[str, TensorSource] = {}
        for source in reversed(sources):
            for name in source.shapes:
                self._source_of[name] = source
        self.shapes = {name: source.shapes[name] for name, source in self._source_of.items()}

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._source_of[name].read(name, region)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a stored tensor in a floating-point `dtype`, unless it holds integers, such as a hash's constants."""
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of a model's parameters, by name."""
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def check_shapes(
    expected: dict[str, tuple[int, ...]], weights: TensorSource, model_name: str, ignored_suffixes: Collection[str]
) -> None:
    """Refuses weights that lack an expected tensor, have it in another shape, or hold one that isn't expected.

    `ignored_suffixes` are the endings of names that the files may hold although the model has no use for them.
    """
    for name, shape in expected.items():
        if name not in weights.shapes:
            raise Refused(f"{model_name}'s weights lack {name}, which its config.json calls for.")
        if weights.shapes[name] != shape:
            raise Refused(
                f"{model_name}'s {name} is {list(weights.shapes[name])}, but its config.json says {list(shape)}."
            )
    unused = [name for name in weights.shapes if name not in expected and not name.endswith(tuple(ignored_suffixes))]
    if unused:
        raise Refused(f"{model_name}'s weights hold {unused[0]}, for which its config.json has no place.")
