"""A run proves its own fast path before any weight loads: outputs and every gradient, against the plain path."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._forest import Array, Forest
from sapwood._kernels import attention
from sapwood._models.attention import fused_kernel, score_config
from sapwood._models.config import ModelConfig
from sapwood._models.execution import DTYPES
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._runtime.device import forget_memory
from sapwood._runtime.failures import is_out_of_memory
from sapwood._training.probe import OUTPUT, run_probe


class _Tolerance(NamedTuple):
    """Each is a share of a tensor's norm."""

    error: float
    along: float  # the error along the tensor: rounding scatters, while a lost term or a wrong factor doesn't
    floor: float  # of the typical gradient's. One that is smaller, as terms cancel, has the noise of a larger one.


# Rounding alone uses up a third to a half of each, and more in tiny models with adapters of rank one.
_TOLERANCES = {
    "fp32": _Tolerance(1e-3, 1e-3, 0.01),
    "fp16": _Tolerance(0.05, 0.025, 0.3),
    "bf16": _Tolerance(0.2, 0.1, 0.3),
    "fp8": _Tolerance(0.75, 0.35, 1.0),
}
_ATTENTION_TOLERANCE = 5e-2  # a wrong mask is wrong by far more than half precision is


@dataclass(frozen=True)
class _Part:
    name: str
    field: str  # of the plan
    plain: Any  # that field's value without this part
    asked: str | None  # if the user asked for the part: the setting to use instead


class _Fault(NamedTuple):
    cause: str
    is_compilers: bool = False  # the compiler gave up, so nothing wrong was computed


def proven(spec: ModelSpec, config: Config, plan: Plan, mesh: Mesh) -> Plan:
    """The plan without whichever parts are wrong here. Every rank calls it."""
    if not (parts := _parts(config, plan)):
        return plan
    faults = _Check(replace(spec, vision=None), plan, mesh, parts).faults()
    gc.collect()
    forget_memory(mesh.world.device)
    for part, fault in faults.items():
        if part.asked and not fault.is_compilers:
            raise Refused(f"The start-up check of {part.name} failed: {fault.cause}. Use {part.asked}.")
    for fault in dict.fromkeys(faults.values()):
        names = " and ".join(part.name for part in faults if faults[part] == fault)
        warn(f"the run goes on without {names}, and so is slower. In the start-up check, {fault.cause}.")
    return _without(plan, *faults)


def _parts(config: Config, plan: Plan) -> list[_Part]:
    """What the plan turned on. A part may rest on those before it."""
    compile_asked = "compile=auto" if config.compile is True else None
    plain_attention = "tiled" if plan.attention == "flash" else plan.attention
    parts = [
        _Part(
            "fused attention", "attention", plain_attention, "attention=tiled" if config.attention == "flash" else None
        ),
        _Part("grouped experts", "grouped_experts", False, compile_asked),
        _Part("fla's kernels", "fused_recurrence", False, None),
        _Part("FP8", "precision", plan.dtype, "precision=bf16"),
        _Part("compiled blocks", "compile", False, compile_asked),
        _Part("the compiled loss", "compile_loss", False, compile_asked),
    ]
    return [part for part in parts if getattr(plan, part.field) != part.plain]


def _without(plan: Plan, *parts: _Part) -> Plan:
    return replace(plan, **{part.field: part.plain for part in parts})


class _Check:
    def __init__(self, spec: ModelSpec, plan: Plan, mesh: Mesh, parts: list[_Part]) -> None:
        self._spec, self._plan, self._mesh, self._parts = spec, plan, mesh, parts
        self._expected = run_probe(spec, _without(plan, *parts), mesh, warn)

    def faults(self) -> dict[_Part, _Fault]:
        """All the parts are tried together. Only if that fails are they turned on one by one, to find which."""
        faults: dict[_Part, _Fault] = {}
        if self._plan.attention == "flash":
            cause = fault_in_flash(self._spec.meta_model.config, DTYPES[self._plan.dtype], self._mesh.world.device)
            if fault := self._on_any_rank(_Fault(cause) if cause else None):
                faults[self._parts[0]] = fault
        suspects = [part for part in self._parts if part not in faults]
        if suspects and self._fault_without(*faults):
            for number, part in enumerate(suspects):
                if fault := self._fault_without(*faults, *suspects[number + 1 :]):
                    faults[part] = fault
        return faults

    def _fault_without(self, *parts: _Part) -> _Fault | None:
        plan, faults, found = _without(self._plan, *parts), list[_Fault](), {}

        def on_compiler_failure(cause: str) -> None:
            faults.append(_Fault(f"torch.compile failed: {cause}", is_compilers=True))

        gc.collect()  # the last probe
        try:
            found = run_probe(self._spec, plan, self._mesh, on_compiler_failure)
        except Exception as error:  # a kernel or a driver can raise anything
            if isinstance(error, SapwoodError) or is_out_of_memory(error):
                raise
            faults.append(_Fault(first_line(error)[:200]))
        return self._on_any_rank(faults[0] if faults else None) or self._difference(found, plan.precision)

    def _on_any_rank(self, own: _Fault | None) -> _Fault | None:
        return next(filter(None, self._mesh.world.all_gather_object(own)), None)

    def _difference(self, found: Mapping[str, Tensor], precision: str) -> _Fault | None:
        own = torch.stack([_inner_products(found[name], plain) for name, plain in self._expected.items()]).cpu()
        plain, error, along = np.sum(self._mesh.world.all_gather_object(own.double().numpy()), axis=0).T
        is_wrong = _is_wrong(plain, error, along, _TOLERANCES[precision.removesuffix("_rowwise")])
        if not is_wrong.any():
            return None
        first, others = int(np.argmax(is_wrong)), int(is_wrong.sum()) - 1
        name = list(self._expected)[first]
        what = f"{name} were" if name == OUTPUT else f"the gradient of {name} was"
        also = f", and {others} more of the {len(plain) - 1} gradients differed" if others else ""
        return _Fault(f"{what} {np.sqrt(error[first] / max(plain[first], 1e-30)):.1%} off the plain path's{also}")


def _is_wrong(plain: Array, error: Array, along: Array, tolerance: _Tolerance) -> Array:
    """From the inner products of the output, which is first, and of each gradient."""
    typical = np.r_[0, np.full(len(plain) - 1, plain[1:].sum() / max(len(plain) - 1, 1))]
    sizes = np.maximum(plain, tolerance.floor**2 * typical)
    is_near = (error <= tolerance.error**2 * sizes) & (np.abs(along) <= tolerance.along * sizes)
    found = plain + 2 * along + error
    has_vanished = (found < 1e-4 * plain) & (plain > 1e-6 * typical)  # which the floor must never excuse
    return ~is_near | has_vanished


def _inner_products(found: Tensor, plain: Tensor) -> Tensor:
    """The plain tensor's with itself, the error's with itself, and the one's with the other."""
    plain = plain.float()
    error = found.float() - plain
    return torch.stack([plain.square().sum(), error.square().sum(), error.mul_(plain).sum()])


def fault_in_flash(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> str | None:
    """What is wrong, if anything, with the output or a gradient, for the model's own heads, windows and scores."""
    generator = torch.Generator().manual_seed(0)
    kinds = {
        (fused_kernel(config, layer), layer.window and min(layer.window, 100), config.heads_of(layer))
        for layer in config.layers
        if layer.attends
    }
    scoring = score_config(config, partial(torch.tensor, device=device))
    for shared, (fused, window, (heads, kv_heads, head_dim)) in product((0, 150), kinds):
        sequences = [np.r_[np.arange(shared), np.full(length, length)] for length in (7, 130, 170)]
        forest = Forest.grow([(n, tokens, tokens > 0) for n, tokens in enumerate(sequences)]).padded(512)
        q, k, v, grad = (
            torch.randn(len(forest), count, head_dim, generator=generator).to(device, dtype)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        grad[forest.computed :] = 0
        inputs, results = [tensor.requires_grad_() for tensor in (q, k, v)], []
        try:
            for kernel in "tiled", fused:
                out = attention.prepare(kernel, forest, np.arange(len(forest)), window, device)(q, k, v, scoring)
                results.append((out[: forest.computed], *torch.autograd.grad(out, inputs, grad)))
        except Exception as error:  # a compiler or a driver can raise anything
            return first_line(error)[:200]
        for plain, fast in zip(*results, strict=True):
            size, distance, _ = _inner_products(fast.detach(), plain.detach()).tolist()
            if not distance <= _ATTENTION_TOLERANCE**2 * size:
                return "the kernels disagreed with tiled attention"
    return None
