"""Host memory carved from slabs. Nothing is pinned here: tests/cuda has PyTorch's own allocator of pinned memory."""

import io
from collections import Counter

import pytest
import torch

from sapwood._runs.checkpoint import Checkpoint, Part
from sapwood._runs.dcp_writing import write_tensors
from sapwood._runtime import pinned
from sapwood._runtime.world import World


@pytest.fixture
def allocated(monkeypatch):
    """The sizes of the slabs that have been allocated."""
    sizes = []

    def allocate(size, is_pinned):
        sizes.append(size)
        return torch.full([size], 255, dtype=torch.uint8)

    monkeypatch.setattr(pinned, "_allocate", allocate)
    return sizes


@pytest.mark.parametrize("shards", [1, 8, 64])
@pytest.mark.parametrize(
    ("layers", "hidden", "keys", "intermediate", "vocabulary"),
    [(28, 3584, 512, 18944, 152064), (80, 8192, 1024, 28672, 128256), (40, 5120, 1024, 17408, 151936)],
    ids=["qwen2.5-7b", "llama-70b", "qwen3-14b"],
)
def test_a_save_wastes_under_two_percent(layers, hidden, keys, intermediate, vocabulary, shards):
    """Each weight has two moments, and all are in fp32."""
    block = [hidden, hidden, keys, keys, intermediate, intermediate, intermediate, 1, 1]
    sizes = [4 * rows * hidden // shards for rows in [vocabulary, vocabulary, 1, *block * layers]] * 3
    one_by_one = sum(2 ** (size - 1).bit_length() for size in sizes)
    slabs = pinned.slabs_for(Counter(sizes))
    assert all(slab.size.bit_count() == 1 and sum(slab.pieces.elements()) <= slab.size for slab in slabs)
    assert sum(slab.pieces.total() for slab in slabs) == len(sizes)
    assert sum(slab.size for slab in slabs) < 1.02 * sum(sizes)
    assert one_by_one > 1.1 * sum(sizes)


def test_a_few_large_tensors_share_one_slab():
    assert [slab.size for slab in pinned.slabs_for({2**20 + 1: 3})] == [2**22]


def carved():
    generator = torch.Generator().manual_seed(0)
    kinds = [([33, 7], torch.float32), ([5], torch.uint8), ([0, 4], torch.float32), ([3, 9, 31], torch.bfloat16)] * 2
    sources = [torch.randint(100, shape, generator=generator).to(dtype) for shape, dtype in kinds]
    tensors = pinned.empty_on_host(sources, is_pinned=True)
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)
    return tensors, sources


def test_carved_tensors_dont_overlap(allocated):
    tensors, sources = carved()
    torch.testing.assert_close(tensors, sources, rtol=0, atol=0)
    assert allocated == [4096, 2048, 1024]


def test_a_checkpoint_writes_carved_tensors_as_they_lie_and_nothing_around_them(allocated, tmp_path, monkeypatch):
    tensors, sources = carved()
    parts = {}
    for number, tensor in enumerate(tensors):
        region = tuple(slice(0, length) for length in tensor.shape)
        parts[str(number)] = Part(pinned.with_exact_storage(tensor), region, tuple(tensor.shape))
    save = torch.save
    written = {}

    def spy(tensor, file: io.IOBase):
        written[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        save(tensor, file)

    monkeypatch.setattr(torch, "save", spy)
    write_tensors(tmp_path, parts, World("cpu"))
    assert written == {tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor.numel()}
    for number, source in enumerate(sources):
        assert not source.numel() or torch.equal(Checkpoint(tmp_path).read(str(number)), source)


def test_offloaded_tensors_come_back_as_they_were_and_reuse_the_slabs(allocated, monkeypatch):
    monkeypatch.setattr(pinned, "POOL_SLAB_BYTES", 256)
    pool = pinned.OffloadPool()
    values = torch.randn(40, 25, generator=torch.Generator().manual_seed(0))
    for rows in 40, 13, 0, 31:
        tensors = [values[:rows], values[1:rows].T, values[:rows, ::2].bfloat16(), values[:rows, 3:9]]
        offloaded = [pool.to_host(tensor) for tensor in tensors]
        restored = [pool.from_host(one) for one in offloaded]
        torch.testing.assert_close(restored, tensors, rtol=0, atol=0)
        assert restored[1].stride() == tensors[1].stride() or not rows
        del offloaded
    assert allocated == [256] * (16 + 16 + 5 + 4)  # for the 4000, 3900, 1040 and 960 bytes of the first round
