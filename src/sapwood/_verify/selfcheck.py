"""The start-up check, with which a run proves its fast paths before any weight loads.

The fast paths are the optimizations that the plan turns on, such as fused attention, FP8 and compilation. A probe, a
few of the model's blocks with random weights, runs with them and without them (the plain path), and its output and
every gradient are compared.
"""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._console import warn
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._models.execution import DTYPES
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._plan.plan import Plan
from sapwood._runtime.device import reset_peak_memory
from sapwood._runtime.failures import is_out_of_memory
from sapwood._runtime.world import World
from sapwood._verify.agreement import InnerProducts, Tolerance, errors_by_tensor, inner_products
from sapwood._verify.flash_check import choose_flash_version, fault_in_flash, first_fault
from sapwood._verify.fp8_check import fault_in_fp8_experts, fault_in_fp8_gathering
from sapwood._verify.probe import OUTPUT, run_probe


class _Limits(NamedTuple):
    """The errors that a fast path may have against the plain path in the same dtype, as shares of a tensor's norm."""

    total: float
    scale: float  # rounding scatters, while a lost term or a wrong factor lengthens or shortens
    floor: float  # of the typical gradient's norm. One that is smaller, as terms cancel, has the noise of a larger one.

    def for_tensors(self, count: int) -> Tolerance:
        """Returns the limits as a `Tolerance` for a gradient of `count` tensors."""
        return Tolerance(
            loss=0,
            direction=math.inf,  # which `total` bounds
            min_scale=self.scale,
            max_scale=self.scale,
            floor=self.floor / math.sqrt(count),
            vector_slack=1,
            total=self.total,
            floor_covers_scale=True,
        )


# Rounding alone uses up a third to a half of each, and more in tiny models with adapters of rank one.
_LIMITS = {
    "fp32": _Limits(1e-3, 1e-3, 0.01),
    "fp16": _Limits(0.05, 0.025, 0.3),
    "bf16": _Limits(0.2, 0.1, 0.3),
    "fp8": _Limits(0.75, 0.35, 1.0),
}


@dataclass(frozen=True)
class _FastPath:
    """An optimization that a plan may turn on."""

    name: str
    field: str  # the field of the plan that turns it on
    plain: Any  # that field's value without it
    alternative: str | None  # if the user asked for it: the setting to use instead


class _Fault(NamedTuple):
    """Why a fast path failed the check."""

    cause: str
    is_compiler_failure: bool = False  # the compiler gave up, so nothing wrong was computed


def proven(spec: ModelSpec, plan: Plan, mesh: Mesh) -> Plan:
    """Returns the plan without whichever fast paths are wrong on this machine. Every rank calls it.

    A wrong one that the user asked for is refused instead.
    """
    fast_paths = _fast_paths(plan)
    if not fast_paths:
        return plan
    known_faults = _faults_found_alone(spec, plan, mesh, fast_paths)
    # The check has no name, so that its tensors are gone before the memory is freed.
    faults = _Check(replace(spec, vision=None), plan, mesh, fast_paths).find_faults(known_faults)
    gc.collect()
    reset_peak_memory(mesh.world.device)

    for path, fault in faults.items():
        if path.alternative and not fault.is_compiler_failure:
            raise Refused(f"The start-up check of {path.name} failed: {fault.cause}. Use {path.alternative}.")
    for fault in dict.fromkeys(faults.values()):  # one warning for each distinct fault
        names = " and ".join(path.name for path in faults if faults[path] == fault)
        warn(f"the run goes on without {names}, and so is slower. In the start-up check, {fault.cause}.")
    return _without(plan, *faults)


def _faults_found_alone(spec: ModelSpec, plan: Plan, mesh: Mesh, paths: list[_FastPath]) -> dict[_FastPath, _Fault]:
    """Returns the faults of those fast paths that have a check of their own, which is stricter than the probe."""
    world = mesh.world
    checks: dict[str, Callable[[], str | None]] = {
        "attention": lambda: _check_fused_attention(spec, plan, mesh),
        "fp8_experts": lambda: _on_any_rank(world, fault_in_fp8_experts, spec.meta_model, plan.precision, world.device),
        "gathers_fp8": lambda: _on_any_rank(world, fault_in_fp8_gathering, mesh),
    }
    causes = {path: checks[path.field]() for path in paths if path.field in checks}
    return {path: _Fault(cause) for path, cause in causes.items() if cause}


def _on_any_rank(world: World, find_fault: Callable[..., str | None], *arguments: Any) -> str | None:
    """Returns the first fault that a rank finds, or that it raises."""
    try:
        cause = find_fault(*arguments)
    except Exception as error:
        cause = _cause_of(error)
    return first_fault(world, cause)


def _cause_of(error: Exception) -> str:
    """Describes what a kernel or a driver raised, which can be anything. Any other error is raised again."""
    if isinstance(error, SapwoodError) or is_out_of_memory(error):
        raise error
    return first_line(error)[:200]


def _check_fused_attention(spec: ModelSpec, plan: Plan, mesh: Mesh) -> str | None:
    """Returns what is wrong with the fused attention kernels on any rank, once their version has been chosen."""

    def find_fault() -> str | None:
        return fault_in_flash(spec.meta_model.config, DTYPES[plan.dtype], mesh.world.device)

    if spec.is_frozen:  # the version holds for the whole process, and the model that trains has been proven on it
        return first_fault(mesh.world, find_fault())
    return choose_flash_version(mesh.world, find_fault)


def _fast_paths(plan: Plan) -> list[_FastPath]:
    """Returns the fast paths that the plan turns on. Each may rest on those before it."""
    compile_alternative = "compile=auto" if plan.is_compile_required else None
    attention_alternative = "attention=tiled" if plan.is_flash_required else None
    overlap_alternative = "parallel.overlap=false" if plan.is_overlap_required else None
    plain_attention = "tiled" if plan.attention == "flash" else plan.attention
    paths = [
        _FastPath("fused attention", "attention", plain_attention, attention_alternative),
        _FastPath("grouped experts", "grouped_experts", False, compile_alternative),
        _FastPath("fla's kernels", "fused_recurrence", False, None),
        _FastPath("the tensor-parallel overlap", "overlaps_tensor", False, overlap_alternative),
        _FastPath("the experts' overlap", "overlaps_experts", False, overlap_alternative),
    ]
    if plan.is_fp8:
        paths += [
            _FastPath("FP8", "precision", plan.dtype, "precision=bf16"),
            _FastPath("experts in FP8", "fp8_experts", False, None),
            _FastPath("gathering in FP8", "gathers_fp8", False, None),
        ]
    paths += [
        _FastPath("compiled blocks", "compile", False, compile_alternative),
        _FastPath("the compiled loss", "compile_loss", False, compile_alternative),
    ]
    return [path for path in paths if getattr(plan, path.field) != path.plain]


def _without(plan: Plan, *paths: _FastPath) -> Plan:
    """Returns the plan with those fast paths turned off."""
    return replace(plan, **{path.field: path.plain for path in paths})


class _Check:
    """Runs the probe once with no fast paths, and compares further runs with that one."""

    def __init__(self, spec: ModelSpec, plan: Plan, mesh: Mesh, fast_paths: list[_FastPath]) -> None:
        self._spec = spec
        self._plan = plan
        self._mesh = mesh
        self._fast_paths = fast_paths
        self._expected = run_probe(spec, _without(plan, *fast_paths), mesh, warn)

    def find_faults(self, known_faults: dict[_FastPath, _Fault]) -> dict[_FastPath, _Fault]:
        """Returns the fault of each fast path that has one, with those that are already known.

        All the paths are tried together. Only if that fails are they turned on one by one, to find which is wrong.
        """
        faults = dict(known_faults)
        suspects = [path for path in self._fast_paths if path not in faults]
        if suspects and self._fault_without(*faults):
            for number, path in enumerate(suspects):
                later_paths = suspects[number + 1 :]
                if fault := self._fault_without(*faults, *later_paths):
                    faults[path] = fault
        return faults

    def _fault_without(self, *paths: _FastPath) -> _Fault | None:
        """Runs the probe with those fast paths turned off, and returns what goes wrong on any rank."""
        plan = _without(self._plan, *paths)
        faults: list[_Fault] = []
        actual = {}

        def on_compiler_failure(cause: str) -> None:
            faults.append(_Fault(f"torch.compile failed: {cause}", is_compiler_failure=True))

        gc.collect()  # frees the last probe
        try:
            actual = run_probe(self._spec, plan, self._mesh, on_compiler_failure)
        except Exception as error:
            faults.append(_Fault(_cause_of(error)))
        local_fault = faults[0] if faults else None
        if fault := first_fault(self._mesh.world, local_fault):
            return fault
        return self._difference(actual, plan.precision)

    def _difference(self, actual: Mapping[str, Tensor], precision: str) -> _Fault | None:
        """Compares a probe's output and gradients with the plain path's, over all ranks' shards of them."""
        by_tensor = [inner_products(actual[name], plain, torch.float32) for name, plain in self._expected.items()]
        local_sums = torch.stack(by_tensor).cpu().double().numpy()  # [tensors, 3]
        sums = np.sum(self._mesh.world.all_gather_object(local_sums), axis=0)
        gradients = {name: InnerProducts(*row) for name, row in zip(self._expected, sums.tolist(), strict=True)}
        output = {OUTPUT: gradients.pop(OUTPUT)}

        limits = _LIMITS[precision.removesuffix("_rowwise")]
        errors = errors_by_tensor(output, limits.for_tensors(1))
        if gradients:
            errors |= errors_by_tensor(gradients, limits.for_tensors(len(gradients)))
        wrong = [name for name, error in errors.items() if not error.ok]
        if not wrong:
            return None

        first, *others = wrong
        products = (output | gradients)[first]
        relative_error = math.sqrt(products.error / max(products.expected, 1e-30))
        subject = f"{first} were" if first == OUTPUT else f"the gradient of {first} was"
        also = f", and {len(others)} more of the {len(gradients)} gradients differed" if others else ""
        return _Fault(f"{subject} {relative_error:.1%} off the plain path's{also}")
