"""Gives the CPU those of CUDA's habits that a CPU would otherwise hide, so that code which trips on them fails here.

- `torch.empty` and its like are full of NaNs, or of the largest integer. A CPU's fresh memory is often zero, while
  CUDA's allocator hands back whatever the last tensor left.
- `torch._foreach_copy_`, with which FSDP gathers weights, goes through fp32, so every NaN comes out as the same one.
  Bytes that are stored in a float tensor don't survive that.
- Pinned memory is rounded up to a power of two. What a GPU would pin is carved from such slabs here too, so a save's
  copy and offloaded moments are views of larger storages that they share.

conftest.py lists the tests that run so. The processes that they start do too, through `planted/sitecustomize.py`.
"""

from contextlib import ExitStack
from unittest import mock

import torch

from sapwood._runs import checkpointer
from sapwood._runtime import pinned
from sapwood._training import moments

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_exact_copy = torch._foreach_copy_


def copy_through_float(targets, sources, *arguments, **keywords):
    result = _exact_copy(targets, sources, *arguments, **keywords)
    for target in targets:
        if target.is_floating_point():
            bits = target.data.view(_INTEGERS[target.element_size()])
            bits.masked_fill_(target.isnan(), torch.iinfo(bits.dtype).max)  # CUDA's NaN has all bits but the sign set
    return result


def allocate_rounded(size, is_pinned):
    return torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8)[:size]


def empty_as_if_pinned(likes, is_pinned):
    return pinned.empty_on_host(likes, is_pinned=True)


def turn_on():
    """Turns the quirks on, and returns a context whose end turns them off."""
    stack = ExitStack()
    # PyTorch poisons new tensors in its deterministic mode. The public switch would import the compiler, too.
    stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    stack.enter_context(mock.patch.object(torch, "_foreach_copy_", copy_through_float))
    stack.enter_context(mock.patch.object(pinned, "_allocate", allocate_rounded))
    for module in checkpointer, moments:
        stack.enter_context(mock.patch.object(module, "empty_on_host", empty_as_if_pinned))
    return stack
