"""Allocates the host memory that a GPU copies to and from, without the waste of pinning each tensor on its own.

PyTorch rounds every pinned allocation up to a power of two, which can nearly double it. A slab is one allocation whose
size is a power of two already. Tensors that last are carved from slabs, and those that come and go span several.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

POOL_SLAB_BYTES = 2**22
_ALIGNMENT = 512  # as in PyTorch's device allocator


class Slab(NamedTuple):
    """The size of one allocation, and how many pieces of each size are carved from it. Sizes are in bytes."""

    size: int
    pieces: Counter[int]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _allocate(size: int, is_pinned: bool) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


# Tensors that last


def slabs_for(counts: Mapping[int, int]) -> list[Slab]:
    """Returns slabs that hold some tensors with little to spare. `counts` has the number of tensors of each size."""
    pieces = Counter[int]()
    for size, count in counts.items():
        if size and count:
            pieces[_round_up(size, _ALIGNMENT)] += count
    return _pack(pieces)


def _pack(pieces: Counter[int]) -> list[Slab]:
    """Puts all the pieces in one slab, or fills one of half that size and packs the rest, whichever takes less."""
    if not pieces:
        return []
    total = sum(size * count for size, count in pieces.items())
    single = Slab(1 << (total - 1).bit_length(), pieces)
    half_size = single.size // 2
    if half_size < max(pieces):
        return [single]

    in_half = Counter[int]()
    room = half_size
    for size in sorted(pieces, reverse=True):
        in_half[size] = min(pieces[size], room // size)
        room -= size * in_half[size]
    several = [Slab(half_size, in_half), *_pack(pieces - in_half)]
    if sum(slab.size for slab in several) < single.size:
        return several
    return [single]


def empty_on_host(likes: Sequence[Tensor], is_pinned: bool) -> list[Tensor]:
    """Returns an empty, contiguous tensor on the host with the shape and dtype of each of `likes`.

    Those that are pinned are views of slabs. So PyTorch reuses a slab only once every copy to or from it has ended.
    """
    if not is_pinned:
        return [torch.empty(like.shape, dtype=like.dtype, device="cpu") for like in likes]
    unused_pieces: dict[int, list[Tensor]] = defaultdict(list)  # by size
    for slab in slabs_for(Counter(like.nbytes for like in likes)):
        sizes = list(slab.pieces.elements())
        for piece in _allocate(slab.size, is_pinned)[: sum(sizes)].split(sizes):
            unused_pieces[len(piece)].append(piece)

    tensors = []
    for like in likes:
        if like.nbytes:
            piece = unused_pieces[_round_up(like.nbytes, _ALIGNMENT)].pop()
            tensors.append(piece[: like.nbytes].view(like.dtype).view(like.shape))
        else:
            tensors.append(torch.empty(like.shape, dtype=like.dtype, device="cpu"))
    return tensors


def with_exact_storage(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor on the same memory, whose storage is its own bytes and not the slab around them.

    `torch.save` writes a view's whole storage. To avoid that, a distributed checkpoint clones each view, and it keeps
    all the clones until its file is written.
    """
    start = tensor.storage_offset() * tensor.itemsize
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, tensor.stride())


# Tensors that come and go


class Offloaded:
    """A tensor that is on the host, in pieces. Its slabs go back to the pool when this object is dropped."""

    def __init__(self, tensor: Tensor, slabs: list[Tensor]) -> None:
        self.like = torch.empty_like(tensor, device="meta")
        self.device = tensor.device
        self.slabs = slabs


class OffloadPool:
    """Keeps one device's tensors on the host for a while, in slabs of one size that tensors of any size can reuse.

    The host never reads or writes a slab, and the copies run in order. So a slab is reused without waiting for the
    device, and a host that runs ahead of the device needs no more of them.
    """

    def __init__(self) -> None:
        self._unused_slabs: list[Tensor] = []
        self._last_stream: torch.cuda.Stream | None = None

    def to_host(self, tensor: Tensor) -> Offloaded:
        """Starts to copy a tensor to the host."""
        tensor = tensor.detach()
        count = offloaded_bytes(tensor.nbytes) // POOL_SLAB_BYTES
        offloaded = Offloaded(tensor, [self._take_slab(tensor.is_cuda) for _ in range(count)])
        weakref.finalize(offloaded, self._unused_slabs.extend, offloaded.slabs)
        if tensor.stride() != offloaded.like.stride():  # its elements have gaps between them, or overlap
            tensor = tensor.clone()
        self._follow_earlier_copies(tensor.device)
        for piece, slab in zip(_pieces_of(tensor), offloaded.slabs, strict=False):
            slab[: len(piece)].copy_(piece, non_blocking=tensor.is_cuda)
        return offloaded

    def from_host(self, offloaded: Offloaded) -> Tensor:
        """Starts to copy a tensor back to its device, and returns the copy."""
        tensor = torch.empty_like(offloaded.like, device=offloaded.device)
        self._follow_earlier_copies(tensor.device)
        for piece, slab in zip(_pieces_of(tensor), offloaded.slabs, strict=False):
            piece.copy_(slab[: len(piece)], non_blocking=tensor.is_cuda)
        return tensor

    def _take_slab(self, is_pinned: bool) -> Tensor:
        if self._unused_slabs:
            return self._unused_slabs.pop()
        return _allocate(POOL_SLAB_BYTES, is_pinned)

    def _follow_earlier_copies(self, device: torch.device) -> None:
        """Has the current stream wait for the pool's earlier copies, if they were on another."""
        if device.type != "cuda":
            return
        stream = torch.cuda.current_stream(device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream


def offloaded_bytes(size: int) -> int:
    """Returns the host memory that a tensor of this many bytes takes in an `OffloadPool`."""
    return _round_up(size, POOL_SLAB_BYTES)


def _pieces_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """Returns views of a dense tensor's bytes as they lie in memory, one for each slab."""
    in_memory_order = tensor.as_strided([tensor.numel()], [1])
    return in_memory_order.view(torch.uint8).split(POOL_SLAB_BYTES)
