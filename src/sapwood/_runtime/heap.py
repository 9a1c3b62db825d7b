"""Tunes glibc's heap, in which a CPU's tensors lie. With another C library, nothing here has any effect."""

import ctypes
import gc
import platform

import torch

# These are parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_MAX_MAPPED_BLOCKS = 2**16  # glibc's default
_MIN_MAPPED_BYTES = 2**20
_SHARE_BEFORE_MAPPING = 0.95  # of the planned heap; the rest is for the blocks that are then mapped
_MIN_BYTES_WORTH_COLLECTING = 2**28  # a full collection takes a few tenths of a second


def _glibc(device: torch.device) -> ctypes.CDLL | None:
    """Returns the C library if it is glibc, and holds this device's tensors."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    return libc


def keep_freed_blocks(device: torch.device) -> None:
    """Has large blocks come from the heap and stay in it.

    By default glibc gives each back to the system, and the next microbatch pays a fault for every page of it.
    """
    if libc := _glibc(device):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def give_back_free_pages(device: torch.device) -> None:
    """Returns the heap's unused pages to the system."""
    if libc := _glibc(device):
        libc.malloc_trim(0)


class HeapLimit:
    """Keeps a run's heap from growing much beyond its plan.

    The libraries' caches leave small blocks all over the heap. They split its free space, so that every few steps a
    large tensor fits nowhere, and the heap grows without end.
    """

    def __init__(self, device: torch.device, planned_bytes: float) -> None:
        """The heap may grow by `planned_bytes` from now on."""
        self._device = device
        self._planned_bytes = planned_bytes
        self._libc = _glibc(device)
        self._start = self._libc.sbrk(0) if self._libc else 0

    def enforce(self) -> None:
        """Once the heap is nearly as large as planned, has large blocks that fit nowhere in it mapped while in use."""
        libc = self._libc
        if libc and libc.sbrk(0) - self._start > _SHARE_BEFORE_MAPPING * self._planned_bytes:
            libc.mallopt(_M_MMAP_THRESHOLD, _MIN_MAPPED_BYTES)
            libc.mallopt(_M_MMAP_MAX, _MAX_MAPPED_BLOCKS)

    def release(self) -> None:
        """Frees the tensors that are no longer referred to, and gives their pages back, if the run is large."""
        if self._libc and self._planned_bytes > _MIN_BYTES_WORTH_COLLECTING:
            gc.collect()
            give_back_free_pages(self._device)
