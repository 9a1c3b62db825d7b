"""Converts experts' weights between the model's layout and that of files.

The model keeps each projection of a layer's experts as one tensor, a stack, of [experts, outputs, inputs]. Files have a
tensor for each expert, or one for all. A table of n-gram embeddings is one tensor too, which files hold in shards.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sapwood._models.execution import chunk_of
from sapwood._models.files.sources import Region, TensorSource
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.lora import name_for_expert
from sapwood._models.nn.ngrams import NGramTable

Shapes = dict[str, tuple[int, ...]]
_EXPERT_TENSOR = re.compile(r"(.*\.experts\.)(\d+)\.(.*)")


class StackLayout(NamedTuple):
    """How files store a stack: as one tensor, or as one or more tensors for each expert."""

    shape: tuple[int, ...]  # of the stack in the model: [experts, rows, ...]
    whole: str | None = None  # the name of the one tensor, if the stack is stored whole
    transposed: bool = False  # that tensor is [experts, inputs, outputs]
    parts: tuple[tuple[str, ...], ...] = ()  # otherwise, for each expert, the names of the tensors that hold its rows
    shards: tuple[tuple[str, range], ...] = ()  # or, for a table, each shard's name and rows

    @property
    def stored_shapes(self) -> Shapes:
        """The shape of each tensor that the files hold for this stack."""
        experts, rows, *rest = self.shape
        if self.shards:
            return {name: (len(shard_rows), *self.shape[1:]) for name, shard_rows in self.shards}
        if self.whole:
            return {self.whole: (experts, *rest, rows) if self.transposed else self.shape}
        shapes = {}
        for expert_parts in self.parts:
            for name in expert_parts:
                shapes[name] = (rows // len(expert_parts), *rest)
        return shapes


def stack_layouts(
    model: nn.Module, stored: Mapping[str, tuple[int, ...]] = {}, apart: Collection[str] = ()
) -> dict[str, StackLayout]:
    """Returns how each of the model's stacks of weights or biases is stored, by the stack's name.

    That is as in files with the `stored` shapes, or else as the family is published. The stacks in `apart` are stored
    by expert.
    """
    layouts = {}
    for path, module in model.named_modules():
        if isinstance(module, NGramTable) and f"{path}.ngram_embedding.weight" not in stored:
            layouts[f"{path}.ngram_embedding.weight"] = _in_shards(f"{path}.ngram_embedding", module)
        if not isinstance(module, StackedProjection):
            continue
        parent, _, stack_name = path.rpartition(".")
        gate_name, up_name, down_name = module.names_apart
        # An expert that is stored by itself has the two halves of a fused projection separately.
        names_apart = {"gate_up_proj": [gate_name, up_name], "down_proj": [down_name]}.get(stack_name, [stack_name])
        projection_paths = [f"{parent}.{name}" for name in names_apart]
        parts = []
        for expert in range(module.stack[0]):
            parts.append(tuple(name_for_expert(f"{projection}.weight", expert) for projection in projection_paths))

        shape = (*module.stack, module.outputs, module.inputs)
        is_stored_by_expert = path not in stored and (parts[0][0] in stored or module.files == "apart")
        if is_stored_by_expert or f"{path}.weight" in apart:
            layouts[f"{path}.weight"] = StackLayout(shape, parts=tuple(parts))
        elif module.files == "transposable":
            published_shape = (*module.stack, module.inputs, module.outputs)
            is_transposed = stored.get(path, published_shape) != shape
            layouts[f"{path}.weight"] = StackLayout(shape, whole=path, transposed=is_transposed)
        else:
            layouts[f"{path}.weight"] = StackLayout(shape, whole=path, transposed=module.files == "transposed")
        if module.bias is not None:
            layouts[f"{path}.bias"] = StackLayout(shape[:2], whole=f"{path}_bias")
    return layouts


def _in_shards(path: str, table: NGramTable) -> StackLayout:
    shape = tuple(table.ngram_embedding.weight.shape)
    count = table.settings.shards
    shards = [(f"{path}.shard_{number}.weight", chunk_of(shape[0], number, count)) for number in range(count)]
    return StackLayout(shape, shards=tuple((name, rows) for name, rows in shards if rows))


def stored_shapes(shapes: Shapes, layouts: dict[str, StackLayout]) -> Shapes:
    """Returns the shapes of the tensors that files hold for a model whose tensors have these `shapes`."""
    stored: Shapes = {}
    for name, shape in shapes.items():
        if name in layouts:
            stored |= layouts[name].stored_shapes
        else:
            stored[name] = shape
    return stored


class StackedSource:
    """A `TensorSource` that gives stored tensors with their experts stacked, as the model has them."""

    def __init__(self, stored: TensorSource, layouts: dict[str, StackLayout]) -> None:
        self._stored = stored
        self._layouts = {
            name: layout for name, layout in layouts.items() if layout.stored_shapes.keys() <= stored.shapes.keys()
        }
        in_stacks: set[str] = set()
        for layout in self._layouts.values():
            in_stacks.update(layout.stored_shapes)
        self.shapes = {name: shape for name, shape in stored.shapes.items() if name not in in_stacks}
        self.shapes |= {name: layout.shape for name, layout in self._layouts.items()}

    def read(self, name: str, region: Region = ()) -> Tensor:
        layout = self._layouts.get(name)
        if layout is None:
            return self._stored.read(name, region)
        if layout.shards:
            return self._read_shards(layout, region)
        expert_slice, *inner_slices = region or (slice(None),)
        if layout.whole:
            values = self._stored.read(layout.whole, (expert_slice,))
            if layout.transposed:
                values = values.mT
            return values[(slice(None), *inner_slices)]

        experts = []
        for expert_parts in layout.parts[expert_slice]:
            expert = torch.cat([self._stored.read(part) for part in expert_parts])
            experts.append(expert[tuple(inner_slices)])
        if not experts:
            return torch.empty(0, *layout.shape[1:])[(slice(None), *inner_slices)]
        return torch.stack(experts)

    def _read_shards(self, layout: StackLayout, region: Region) -> Tensor:
        """Returns a region of a table, of whose shards only that region is read."""
        row_slice, *inner_slices = region or (slice(None),)
        wanted = range(layout.shape[0])[row_slice]
        parts = []
        for name, rows in layout.shards:
            within_shard = slice(max(wanted.start - rows.start, 0), max(wanted.stop - rows.start, 0))
            parts.append(self._stored.read(name, (within_shard, *inner_slices)))
        return torch.cat(parts)


def with_experts_stacked(stored: TensorSource) -> TensorSource:
    """Returns the source with all tensors stacked that have an expert's number in their name, as in an adapter."""
    names_by_stack: dict[str, dict[int, str]] = {}
    for name in stored.shapes:
        if match := _EXPERT_TENSOR.fullmatch(name):
            prefix, expert, suffix = match.groups()
            names_by_stack.setdefault(prefix + suffix, {})[int(expert)] = name

    layouts = {}
    for stack_name, names_by_expert in names_by_stack.items():
        names = [names_by_expert[expert] for expert in sorted(names_by_expert)]
        shapes = {stored.shapes[name] for name in names}
        if len(shapes) == 1:
            parts = tuple((name,) for name in names)
            layouts[stack_name] = StackLayout((len(names), *shapes.pop()), parts=parts)
    return StackedSource(stored, layouts)


class UnstackedSource:
    """A `TensorSource` that gives a model's tensors with their experts laid out as files store them.

    It keeps the last stack that it split, so each stack is read once if the tensors are read in order.
    """

    def __init__(self, stacked: TensorSource, layouts: dict[str, StackLayout]) -> None:
        self._stacked = stacked
        self._layouts = layouts
        self.shapes = stored_shapes(stacked.shapes, layouts)
        self._stack_names: dict[str, str] = {}  # by the stored tensor's name
        for stack_name, layout in layouts.items():
            for stored_name in layout.stored_shapes:
                self._stack_names[stored_name] = stack_name
        self._cache: dict[str, Tensor] = {}  # the last stack that was split, and its parts

    def read(self, name: str, region: Region = ()) -> Tensor:
        stack_name = self._stack_names.get(name)
        if stack_name is None:
            return self._stacked.read(name, region)
        layout = self._layouts[stack_name]
        if layout.shards:
            rows = dict(layout.shards)[name]
            return self._stacked.read(stack_name, (slice(rows.start, rows.stop),))[region]
        if layout.whole:
            stack = self._stacked.read(stack_name)
            return stack.mT[region] if layout.transposed else stack[region]

        if stack_name not in self._cache:
            self._cache.clear()
            stack = self._stacked.read(stack_name)
            for expert_parts, expert in zip(layout.parts, stack, strict=True):
                self._cache |= zip(expert_parts, expert.chunk(len(expert_parts)), strict=True)
            self._cache[stack_name] = stack
        return self._cache[name][region]
