"""Converts an adapter's tensors between PEFT's files and the model's names and shapes.

The model keeps each projection of a layer's experts as one tensor, a stack. Where a family's gate and up projections
are separate, so are the adapters of its experts in the files. Otherwise PEFT puts one adapter on the whole stack, a
parameter that `target_parameters` names, by wrapping the module that owns it.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from sapwood._models.files.sources import InMemorySource, TensorSource
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.lora import name_for_expert
from sapwood._models.peft.stacking import with_experts_stacked

# PEFT and vLLM have no place for an MTP layer's adapters, so those have a file of their own, under the model's names.
MTP_ADAPTER = "mtp_adapter.safetensors"
# The name of a wrapper's tensor: the experts' module, a `.base_layer` for each wrapper outside this one, and its role.
_WRAPPER_TENSOR = re.compile(r"(.*\.experts)((?:\.base_layer)*)\.(lora_.*)")
_STACKS = ("down_proj", "up_proj", "gate_up_proj")  # as their wrappers nest, from the outermost
_TRUNK = re.compile(
    r"^(model\.language_model|model\.text_model|language_model\.model|model|backbone)\.(?=layers\.|embed|per_layer_|hyper_)"
)


def within_trunk(name: str) -> str:
    """Returns a name without its leading trunk, the module that holds the language model's embedding and layers.

    The trunk's name depends on the class that was trained, and on the release of transformers.
    """
    return _TRUNK.sub("", name)


def is_on_a_tower(name: str) -> bool:
    """Returns whether an adapter's tensor lies outside the language model, as on a vision tower."""
    return within_trunk(name) == name and "lm_head" not in name


def unwrapped_names(stored_names: Collection[str], peft: dict[str, Any]) -> dict[str, str]:
    """Maps each stored name to one that says which stack of experts its wrapper is on. Other names map to themselves.

    For example, `experts.base_layer.lora_A.weight` may become `experts.gate_up_proj.lora_A.weight`.
    """
    targets = tuple(f".{name}" for name in peft.get("target_parameters") or ())
    names = {}
    for name in stored_names:
        names[name] = name
        match = _WRAPPER_TENSOR.fullmatch(name)
        if not match:
            continue
        experts, base_layers, role = match.groups()
        wrapped = [f"{experts}.{stack}" for stack in _STACKS if f".{experts}.{stack}".endswith(targets)]
        depth = base_layers.count(".")
        if depth < len(wrapped):
            names[name] = f"{wrapped[depth]}.{role}"
    return names


def from_peft(stored: TensorSource, peft: dict[str, Any], trunk: str | None, has_stacks: bool) -> TensorSource:
    """Returns an adapter's tensors under the model's names, and in its shapes. `peft` is the adapter's config.

    `trunk` is the model's name for its trunk, if that may differ. `has_stacks` says whether it has stacked experts.
    """
    tensors = {}
    for stored_name, name in unwrapped_names(stored.shapes, peft).items():
        values = stored.read(stored_name)
        is_from_wrapper = name != stored_name
        if is_from_wrapper and name.endswith("lora_A.weight"):
            values = values.unflatten(0, (-1, peft["r"]))  # [experts, rank, inputs]
        elif is_from_wrapper and name.endswith("lora_B.weight"):
            values = values.unflatten(1, (peft["r"], -1)).permute(2, 0, 1)  # [experts, outputs, rank]
        if trunk:
            name = _TRUNK.sub(f"{trunk}.", name)
        tensors[name] = values
    source = InMemorySource(tensors)
    return with_experts_stacked(source) if has_stacks else source


def to_peft(trained: TensorSource, model: Any) -> tuple[dict[str, Tensor], list[str]]:
    """Returns an adapter's tensors as PEFT stores them, and the names of the stacks for `target_parameters`."""
    tensors = {name: trained.read(name).float() for name in trained.shapes}
    modules = {name: module for name, module in model.named_modules() if not model.config.is_of_mtp(name)}
    adapted_stacks = {
        name: module for name, module in modules.items() if isinstance(module, StackedProjection) and module.rank
    }
    target_parameters = []
    for path, stack in adapted_stacks.items():
        roles = [role for role, _ in stack.named_parameters() if role.startswith("lora_")]
        stacked_tensors = {role: tensors.pop(f"{path}.{role}") for role in roles}
        if not stack.is_a_parameter_in_peft or stack.is_dora:  # a wrapper has no form for DoRA
            for role, values in stacked_tensors.items():
                for expert, expert_values in zip(stack.adapted, values, strict=True):
                    tensors[name_for_expert(f"{path}.{role}", expert)] = expert_values
            continue

        parent, _, stack_name = path.rpartition(".")
        outer_stacks = _STACKS[: _STACKS.index(stack_name)]
        depth = sum(f"{parent}.{outer}" in adapted_stacks for outer in outer_stacks)
        wrapper = parent + ".base_layer" * depth
        for role, values in stacked_tensors.items():
            tensors[f"{wrapper}.{role}"] = _to_wrapper_layout(role, values, stack)
        target_parameters.append(path)
    contiguous = {name: values.clone(memory_format=torch.contiguous_format) for name, values in tensors.items()}
    return contiguous, target_parameters


def _to_wrapper_layout(role: str, values: Tensor, stack: StackedProjection) -> Tensor:
    """Returns a stack's A as [experts * rank, inputs], or its B as [outputs, rank * experts].

    A wrapper has an adapter for every expert, so those without one get zeros.
    """
    all_experts = values.new_zeros(*stack.stack, *values.shape[1:])
    all_experts.index_copy_(0, torch.tensor(stack.adapted), values)
    if role == "lora_A.weight":
        return all_experts.flatten(0, 1)
    return all_experts.permute(1, 2, 0).flatten(1)
