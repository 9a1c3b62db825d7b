"""Chooses the kernels of recurrent layers: `fla-core`'s where they work, and plain PyTorch elsewhere."""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from sapwood._planner.hardware import Hardware

# With an older Triton, fla-core 0.6 raises in its backward pass on Hopper, where the gradients would be wrong. On
# Blackwell it warns of illegal memory accesses, which a process can't survive, so the start-up check is no help there.
_ARCHITECTURES_WITH_A_MIN_TRITON = ("Hopper", "Blackwell")
_MIN_TRITON = "3.7.1"
_FIRST_TORCH_WITH_MIN_TRITON = "2.12.1"


class RecurrenceChoice(NamedTuple):
    """Whether recurrent layers run on `fla-core`'s kernels, and why."""

    uses_fla: bool
    reason: str


def choose_recurrence(hardware: Hardware, precision: str) -> RecurrenceChoice:
    """Returns the choice for this hardware, which need not be at hand, with the packages that are installed here."""
    if not hardware.flash or precision == "fp32":
        return RecurrenceChoice(False, f"fla-core's kernels don't run on the {hardware.name} in {precision}")
    if hardware.architecture in _ARCHITECTURES_WITH_A_MIN_TRITON and not _has_min_triton():
        versions = f"Triton {_MIN_TRITON} or later, which PyTorch has from {_FIRST_TORCH_WITH_MIN_TRITON}"
        return RecurrenceChoice(False, f"on the {hardware.name}, fla-core's kernels need {versions}")
    if not find_spec("fla"):
        return RecurrenceChoice(False, "fla-core isn't installed; sapwood[fla] brings it")
    return RecurrenceChoice(True, "its kernels are checked at the start")


def _has_min_triton() -> bool:
    """Returns whether Triton is new enough. Where there is none, this PyTorch's GPU build is taken to bring its own."""
    try:
        import triton
    except ImportError:
        return TorchVersion(torch.__version__) >= _FIRST_TORCH_WITH_MIN_TRITON
    return TorchVersion(triton.__version__) >= _MIN_TRITON
