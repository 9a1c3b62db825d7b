"""Estimates what a process that trains on a CPU holds besides its tensors. Sizes are in bytes.

The constants were measured on Linux with glibc, and `make bench-memory` checks them.
"""

import torch

from sapwood._models.config import ModelConfig
from sapwood._models.costs import FP32
from sapwood._planner.param_stats import ParamStats

MAX_SHARD_BYTES = 2 * 10**9  # in one file of a run's `model/`, which is whole in memory before it is written
_MIB = 2**20
_LIBRARIES = 570 * _MIB  # Python, PyTorch, transformers, Numba with the kernels, and MKL's buffers
_CUDA_LIBRARIES = 255 * _MIB  # which PyTorch's CUDA build loads even if there is no GPU
_BYTES_PER_VOCABULARY_ENTRY = 1024  # in the tokenizer
_FRAGMENTATION = 0.25  # the heap's holes, as a share of a forward pass's tensors


def library_bytes(config: ModelConfig) -> int:
    """Returns the memory of the interpreter, the libraries and the tokenizer."""
    tokenizer = _BYTES_PER_VOCABULARY_ENTRY * config.vocab_size
    if torch.version.cuda:
        return _LIBRARIES + _CUDA_LIBRARIES + tokenizer
    return _LIBRARIES + tokenizer


def unused_in_heap(at_peak: float, forward: float, gradients: float) -> float:
    """Returns the bytes of the heap that no tensor is in at a step's fullest moment.

    Of the tensors that come and go within a step, `at_peak` are there at that moment. The forward pass makes `forward`
    of them, and the backward pass `gradients`. Few of the holes that activations leave are large enough for a
    weight's gradient, so the heap needs room for both, though they never all exist at once.
    """
    return max(_FRAGMENTATION * forward, forward + gradients - at_peak)


def bytes_while_exporting(stats: ParamStats) -> float:
    """Returns the most that the process holds as it writes `model/`, by when the run's own tensors are gone."""
    config = stats.model.config
    shard = min(FP32 * stats.parameters, MAX_SHARD_BYTES)
    embedding = FP32 * config.vocab_size * config.hidden_size  # the largest tensor, which is read and then copied
    return library_bytes(config) + shard + 2 * embedding
