"""Sets up a device's memory allocator for training, and measures its peak memory."""

import gc
import os
import platform
import re
import resource
from contextlib import suppress
from pathlib import Path

import torch

from sapwood import _compat
from sapwood._runtime import heap


def set_up_allocator(device: torch.device) -> None:
    """Tunes the CPU's or CUDA's allocator for microbatches that differ in size, which both take badly by default.

    CUDA's caching allocator keeps blocks that no later microbatch fits.
    """
    heap.keep_freed_blocks(device)
    is_set_by_user = any(name.endswith("ALLOC_CONF") for name in os.environ)
    if device.type == "cuda" and not torch.version.hip and not is_set_by_user:
        _compat.use_expandable_segments()


def reset_peak_memory(device: torch.device) -> None:
    """Gives back what the allocator holds unused, and starts its peak anew."""
    if device.type in ("cuda", "xpu"):
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()


def forget_earlier_runs(device: torch.device) -> None:
    """Frees unused memory and resets the peak, so that a run's peak is its own in a process that has had others."""
    gc.collect()
    reset_peak_memory(device)
    heap.give_back_free_pages(device)
    if device.type == "cpu":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # sets the peak to what is held now


def free_memory(device: torch.device) -> int | None:
    """Returns the bytes that new tensors could take on a GPU, or None for a device that can't tell.

    A GPU that shares the host's memory can't, since it counts the file cache as used.
    """
    if device.type != "cuda" or torch.cuda.get_device_properties(device).is_integrated:
        return None
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that the allocator has held; on a CPU, the most that the process has."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_reserved(device))
    if platform.system() == "Linux":  # getrusage would count the parent's peak too
        status = Path("/proc/self/status").read_text()
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
        return 1024 * peak_kib
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
