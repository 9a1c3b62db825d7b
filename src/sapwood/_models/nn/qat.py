"""Makes a model train through the rounding of a shipped format, which is quantization-aware training (QAT).

A weight that training changes, itself or through its adapter, is rounded as it is used. Any other is rounded once, as
it loads. A "stack" is one projection of all of a layer's experts.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from sapwood._kernels.block_rounding import Rounding
from sapwood._kernels.fake_quantize import MergedMatmuls, fake_quantize
from sapwood._models.execution import Execution
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import RoundedSource
from sapwood._models.nn.fusion import FusedProjections
from sapwood._models.nn.layers import OutputHead, Projection, TokenTable

Roundable = Projection | TokenTable
_Keeper = Projection | FusedProjections | OutputHead  # a module that can keep a rounded weight between microbatches
_keeping_models = WeakSet[nn.Module]()  # those within `rounded_once`


def _roundable_modules(model: nn.Module) -> dict[str, Roundable]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Roundable)}


def changes_in_training(module: Roundable) -> bool:
    """Returns whether a module's weight trains, or has an adapter or new tokens' rows that are merged into it."""
    is_adapted = module.rank if isinstance(module, Projection) else module.new_rows
    return module.weight.requires_grad or bool(is_adapted)


def apply_roundings(model: nn.Module, roundings: Mapping[str, Rounding]) -> None:
    """Tells the modules of a model that has no values yet how they are rounded. `roundings` goes by weights' names."""
    for name, module in _roundable_modules(model).items():
        rounding = roundings.get(f"{name}.weight")
        if rounding is None:
            continue
        if isinstance(module, Projection):
            module.matmuls = MergedMatmuls()
        if changes_in_training(module):
            module.rounding = rounding
        else:
            module.rounding_on_load = rounding


def roundings_in_use(model: nn.Module) -> dict[str, Rounding]:
    """Returns the rounding of each module that rounds its weight as it uses it, by the module's name."""
    return {name: module.rounding for name, module in _roundable_modules(model).items() if module.rounding}


def with_constants_rounded(model: nn.Module, weights: TensorSource) -> TensorSource:
    """Returns the weights to load into a model, with those rounded that it rounds as it loads them."""
    functions = {
        f"{name}.weight": partial(fake_quantize, rounding=module.rounding_on_load, dtype=torch.float32)
        for name, module in _roundable_modules(model).items()
        if module.rounding_on_load
    }
    return RoundedSource(weights, functions) if functions else weights


@contextmanager
def rounded_once(model: nn.Module, blocks: Iterable[nn.Module], execution: Execution) -> Iterator[None]:
    """Keeps each rounded weight from its first use until the context ends. The weights must not change meanwhile.

    A weight is rounded as its transformer block is first called, which is after FSDP has gathered it and outside
    any compiled graph. It does nothing unless `execution.keeps_rounded`, nor within itself.
    """
    if not execution.keeps_rounded or model in _keeping_models:
        yield
        return

    def keep(keepers: list[_Keeper], *_: Any) -> None:
        for keeper in keepers:
            if keeper.kept_rounded is None:
                keeper.kept_rounded = keeper.rounded_weight(execution.dtype)

    heads = [module for module in model.children() if isinstance(module, OutputHead)]
    keepers_by_caller: dict[nn.Module, list[_Keeper]] = {}
    for caller in (*blocks, *heads):
        for keeper in _keepers_in(caller):
            # Under expert parallelism the experts are gathered within their block, and are never compiled.
            is_gathered_apart = execution.experts.ranks > 1 and isinstance(keeper, Projection) and keeper.stack
            keepers_by_caller.setdefault(keeper if is_gathered_apart else caller, []).append(keeper)
    with ExitStack() as stack:
        _keeping_models.add(model)
        stack.callback(_keeping_models.discard, model)
        for caller, keepers in keepers_by_caller.items():
            stack.enter_context(caller.register_forward_pre_hook(partial(keep, keepers)))
            for keeper in keepers:
                stack.callback(setattr, keeper, "kept_rounded", None)
        yield


def _keepers_in(root: nn.Module) -> Iterator[_Keeper]:
    """Yields the modules that multiply by a rounded weight. A sublayer stands for the projections that it fuses."""
    fused: set[nn.Module] = set()
    for module in root.modules():  # a sublayer comes before its projections
        if isinstance(module, FusedProjections) and module.fused_weight is not None:
            fused.update(module.colwise)
            if any(member.rounding for member in module.colwise):
                yield module
        elif isinstance(module, Projection | OutputHead) and module.rounding and module not in fused:
            yield module


def replace_with_rounded(roundings: Mapping[Roundable, Rounding], dtype: torch.dtype) -> None:
    """Gives these modules of a model that only generates their rounded weights, and turns their adapters off."""
    rounded: dict[Tensor, nn.Parameter] = {}  # by the original, so that tied weights stay one
    for module, rounding in roundings.items():
        if module.weight not in rounded:
            rounded[module.weight] = nn.Parameter(module.fake_quantized(rounding, dtype), requires_grad=False)
        module.weight = rounded[module.weight]
        if isinstance(module, Projection):
            module.rank = 0
        else:
            module.new_rows = range(0)
