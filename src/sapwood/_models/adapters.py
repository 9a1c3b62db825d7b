"""Adapters as PEFT stores them: their settings, their first values, and what they make of the base's weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood import _files
from sapwood._config.schema import Lora
from sapwood._errors import Refused
from sapwood._models.pretrained import ADAPTER_CONFIG, PretrainedModel
from sapwood._models.sources import Region, TensorSource

NEW_ROWS = "token_adapter.trainable_tokens_delta"
_NOT_IMPLEMENTED = (
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "lora_bias",
    "target_parameters",
)


@dataclass(frozen=True)
class MergeConfig:
    """What it takes, besides its tensors, to add an adapter into a weight."""

    scale: float
    transposed: bool
    new_rows: list[int]


def is_adapter(name: str) -> bool:
    return ".lora_" in name or name.endswith(NEW_ROWS)


def peft_settings(adapter: PretrainedModel) -> dict[str, Any]:
    peft = _files.read_json(adapter.folder / ADAPTER_CONFIG)
    odd = [key for key in _NOT_IMPLEMENTED if peft.get(key)] + ["bias"] * (peft.get("bias", "none") != "none")
    if peft.get("peft_type") != "LORA" or odd:
        what = f"uses {odd[0]}" if odd else "isn't a LoRA adapter"
        raise Refused(f"{adapter.name} {what}. Merge it with PEFT, and name the merged model instead.")
    return peft


def trained_rows(adapter: PretrainedModel) -> list[int]:
    rows = peft_settings(adapter).get("trainable_token_indices") or []
    rows = sorted(next(iter(rows.values())) if isinstance(rows, dict) else rows)
    if rows and rows[-1] - rows[0] != len(rows) - 1:
        raise Refused(f"{adapter.name} trains scattered tokens. Merge it with PEFT, and name the merged model instead.")
    return rows


def lora_of(adapter: PretrainedModel, stored: TensorSource) -> Lora:
    """The targets are read off the tensors, since PEFT has several ways to say them."""
    peft, modules = peft_settings(adapter), {name.partition(".lora_")[0] for name in stored.shapes if ".lora_" in name}
    kinds = sorted({name.rpartition(".")[2] for name in modules})
    is_partial = (
        peft.get("layers_to_transform") or peft.get("exclude_modules") or isinstance(peft["target_modules"], str)
    )
    targets = sorted(modules) if is_partial or any("." in name for name in peft["target_modules"]) else kinds
    flags = {"dora": peft.get("use_dora", False), "rslora": peft.get("use_rslora", False)}
    return Lora(
        rank=peft["r"], alpha=peft["lora_alpha"], dropout=peft.get("lora_dropout", 0), targets=tuple(targets), **flags
    )


def adapted(name: str, weight: Tensor, adapter: Callable[[str], Tensor | None], how: MergeConfig) -> Tensor:
    """A whole weight with its adapter, if it has one, in it. Gradients go through, as PEFT's do."""
    module = name.removesuffix(".weight")
    if (rows := adapter(f"{module}.{NEW_ROWS}")) is not None:
        return weight.float().index_copy(0, torch.tensor(how.new_rows), rows)
    down, up = adapter(f"{module}.lora_A.weight"), adapter(f"{module}.lora_B.weight")
    if down is None or up is None:
        return weight
    merged = torch.addmm((weight.T if how.transposed else weight).float(), up, down, alpha=how.scale)
    if (magnitudes := adapter(f"{module}.lora_magnitude_vector")) is not None:
        merged = merged * (magnitudes / merged.detach().norm(dim=1))[:, None]
    return merged.T if how.transposed else merged


class MergedSource:
    """A base with its adapters added in, in fp32."""

    def __init__(self, base: TensorSource, adapters: TensorSource, how: MergeConfig) -> None:
        self.shapes, self._base, self._adapters, self._how = base.shapes, base, adapters, how
        owners = {name.partition(".lora_")[0].removesuffix(f".{NEW_ROWS}") + ".weight" for name in adapters.shapes}
        if strays := sorted(owners - base.shapes.keys()):
            raise Refused(f"The adapter is for another model: this one has no {strays[0]}.")

    def read(self, name: str, region: Region = ()) -> Tensor:
        def adapter(key: str) -> Tensor | None:
            return self._adapters.read(key).float() if key in self._adapters.shapes else None

        return adapted(name, self._base.read(name), adapter, self._how)[region]


class AdapterInit:
    """The adapters' tensors whose first values come from the base: DoRA's magnitudes, and the rows of new tokens."""

    def __init__(self, base: TensorSource, shapes: dict[str, tuple[int, ...]], how: MergeConfig) -> None:
        self.shapes = {name: shape for name, shape in shapes.items() if name.endswith(("magnitude_vector", NEW_ROWS))}
        self._base, self._how = base, how

    def read(self, name: str, region: Region = ()) -> Tensor:
        weight = self._base.read(name.removesuffix(NEW_ROWS).removesuffix("lora_magnitude_vector") + "weight")
        if name.endswith(NEW_ROWS):
            return weight[self._how.new_rows][region]
        return weight.float().norm(dim=0 if self._how.transposed else 1)[region]


class ResizedEmbeddings:
    """Token tables with rows for new tokens, each the mean of the rows of the pieces that used to spell it."""

    def __init__(self, base: TensorSource, tables: Sequence[str], spellings: dict[int, list[int]]) -> None:
        self._base, self._spellings = base, spellings
        self._tables = {name: base.shapes[name] for name in tables if name in base.shapes}
        rows = max(spellings) + 1
        self.shapes = base.shapes | {name: (max(shape[0], rows), *shape[1:]) for name, shape in self._tables.items()}

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name not in self._tables:
            return self._base.read(name, region)
        old = self._base.read(name)
        table = torch.cat([old, old.new_zeros(self.shapes[name][0] - len(old), *old.shape[1:])])
        for row, pieces in self._spellings.items():
            table[row] = old[pieces].float().mean(0)
        return table[region]
