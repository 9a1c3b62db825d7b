"""Merges PEFT's adapter tensors into a base model's weights, and gives the initial values that come from the base."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood._errors import Refused
from sapwood._models.files.sources import Region, TensorSource
from sapwood._models.nn.lora import NEW_ROWS, adapted_experts
from sapwood._models.peft.config import MERGE_IT

# A stored tensor's name: its module's name, then its role. PEFT also stores a table's weight, in case it was resized.
_STORED_NAME = re.compile(
    rf"(.*?)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector|{NEW_ROWS}|(?:base_layer\.)?weight)"
)
# For a tensor of each role, the role of another that must be stored with it.
_PARTNER_ROLES = {
    "lora_A.weight": "lora_B.weight",
    "lora_B.weight": "lora_A.weight",
    "lora_magnitude_vector": "lora_A.weight",
    "lora_embedding_B": "lora_embedding_A",
}


@dataclass(frozen=True)
class MergeConfig:
    """What it takes, besides its tensors, to merge an adapter into a weight."""

    scale: float
    transposed: bool  # the base's weights are [inputs, outputs], as in GPT-2
    new_rows: list[int]  # the ids of the new tokens, whose rows the adapter holds
    targets: tuple[str, ...] = ("all",)
    is_of_mtp: Callable[[str], bool] = lambda _: False  # a multi-token prediction layer has adapters on everything

    def expert_indices(self, module: str, stack: Tensor) -> Tensor:
        """Returns the indices of the experts in a stack that have an adapter."""
        targets = ("all",) if self.is_of_mtp(module) else self.targets
        return torch.tensor(adapted_experts(module, len(stack), targets))


def merge_adapter(name: str, weight: Tensor, get_tensor: Callable[[str], Tensor | None], config: MergeConfig) -> Tensor:
    """Returns a whole weight with its adapter merged in, or the weight itself if it has no adapter.

    `get_tensor` gives the adapter's tensor of a name, or None. A weight of three dimensions is a stack of experts.
    Gradients go through, as PEFT's do.
    """
    module = name.removesuffix(".weight")
    new_rows = get_tensor(f"{module}.{NEW_ROWS}")
    if new_rows is not None:
        return weight.float().index_copy(0, torch.tensor(config.new_rows), new_rows)

    embedding_a = get_tensor(f"{module}.lora_embedding_A")
    if embedding_a is not None:
        embedding_b = _require_tensor(get_tensor, f"{module}.lora_embedding_B")
        return torch.addmm(weight.float(), embedding_a.T, embedding_b.T, alpha=config.scale)

    lora_a = get_tensor(f"{module}.lora_A.weight")
    lora_b = get_tensor(f"{module}.lora_B.weight")
    if lora_a is None or lora_b is None:
        return weight
    transposed = config.transposed and module != "lm_head"
    is_stack = weight.ndim == 3
    if is_stack:
        experts = config.expert_indices(module, weight)
        merged = torch.baddbmm(weight[experts].float(), lora_b, lora_a, alpha=config.scale)
    else:
        matrix = weight.T if transposed else weight
        merged = torch.addmm(matrix.float(), lora_b, lora_a, alpha=config.scale)

    magnitudes = get_tensor(f"{module}.lora_magnitude_vector")
    if magnitudes is not None:  # DoRA
        row_scales = magnitudes / merged.detach().norm(dim=-1)
        merged = merged * row_scales[..., None]
    if is_stack and len(merged) < len(weight):  # only some of the experts have adapters
        return weight.float().index_copy(0, experts, merged)
    return merged.T if transposed else merged


def _require_tensor(get_tensor: Callable[[str], Tensor | None], name: str) -> Tensor:
    tensor = get_tensor(name)
    if tensor is None:
        raise Refused(f"The adapter is damaged: it has no {name}.")
    return tensor


class MergedSource:
    """A base model's weights with its adapters merged in, in fp32."""

    def __init__(self, base: TensorSource, adapters: TensorSource, config: MergeConfig) -> None:
        self.shapes = base.shapes
        self._base = base
        self._adapters = adapters
        self._config = config
        for name, shape in adapters.shapes.items():
            self._check(name, shape)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a tensor of the adapter's that is of an unknown kind, doesn't fit the base, or lacks its partner."""
        match = _STORED_NAME.fullmatch(name)
        if not match:
            raise Refused(f"The adapter holds {name}, which Sapwood has no use for. {MERGE_IT}")
        module, role = match.groups()
        base_name = f"{module}.weight"
        if base_name not in self.shapes:
            raise Refused(f"The adapter is for another model: this one has no {base_name}.")
        if role in ("weight", "base_layer.weight") and shape != self.shapes[base_name]:
            raise Refused(f"The adapter is for another model: its {base_name} is {list(shape)}. {MERGE_IT}")
        partner = _PARTNER_ROLES.get(role, role)
        if f"{module}.{partner}" not in self._adapters.shapes:
            raise Refused(f"The adapter holds {name} without {module}.{partner}. {MERGE_IT}")

    def read(self, name: str, region: Region = ()) -> Tensor:
        weight = self._read_unmerged(name)
        return merge_adapter(name, weight, self._adapter_tensor, self._config)[region]

    def _read_unmerged(self, name: str) -> Tensor:
        """Returns the adapter's copy of a weight if it stores one, and otherwise the base's."""
        for key in (name, name.replace(".weight", ".base_layer.weight")):
            if key in self._adapters.shapes:
                return self._adapters.read(key)
        return self._base.read(name)

    def _adapter_tensor(self, name: str) -> Tensor | None:
        return self._adapters.read(name).float() if name in self._adapters.shapes else None


class AdapterInit:
    """The adapters' tensors whose initial values come from the base: DoRA's magnitudes, and the rows of new tokens."""

    def __init__(self, base: TensorSource, shapes: dict[str, tuple[int, ...]], config: MergeConfig) -> None:
        self.shapes = {name: shape for name, shape in shapes.items() if name.endswith(("magnitude_vector", NEW_ROWS))}
        self._base = base
        self._config = config

    def read(self, name: str, region: Region = ()) -> Tensor:
        base_name = name.removesuffix(NEW_ROWS).removesuffix("lora_magnitude_vector") + "weight"
        weight = self._base.read(base_name)
        if name.endswith(NEW_ROWS):
            return weight[self._config.new_rows][region]
        if weight.ndim == 3:
            module = name.rpartition(".")[0]
            weight = weight[self._config.expert_indices(module, weight)]
        input_dim = 0 if self._config.transposed else -1
        return weight.float().norm(dim=input_dim)[region]


class ResizedEmbeddings:
    """A base model's weights with rows for new tokens in its `tables`, such as the embedding and the head.

    `spellings` has each new token's id, with the ids that used to spell it. Its row is the mean of their rows.
    """

    def __init__(self, base: TensorSource, tables: Sequence[str], spellings: dict[int, list[int]]) -> None:
        self._base = base
        self._spellings = spellings
        self._tables = {name: base.shapes[name] for name in tables if name in base.shapes}
        min_rows = max(spellings) + 1
        resized = {name: (max(shape[0], min_rows), *shape[1:]) for name, shape in self._tables.items()}
        self.shapes = base.shapes | resized

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name not in self._tables:
            return self._base.read(name, region)
        old_table = self._base.read(name)
        added_rows = self.shapes[name][0] - len(old_table)
        table = torch.cat([old_table, old_table.new_zeros(added_rows, *old_table.shape[1:])])
        for row, pieces in self._spellings.items():
            table[row] = old_table[pieces].float().mean(0)
        return table[region]
