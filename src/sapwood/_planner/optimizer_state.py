"""The size of an optimizer's state, for the memory model and for the disk that checkpoints need."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

MAX_COPY_TO_SAVE_ON_A_CPU = 2**27  # bytes of weights and state; more are saved from where they lie
_FP32 = 4
_EIGHT_BIT_MOMENT = 1 + _FP32 / 64  # a byte for each value, and a scale for each block of 64


def is_in_a_block(name: str) -> bool:
    """Whether a weight belongs to a block. Those have a number in their name, as n-gram tables do."""
    return bool(re.search(r"(?<!ngram_tables)\.\d+\.", name))


class TrainedCounts(NamedTuple):
    """The numbers of parameters that train."""

    total: float
    in_matrices: float
    outside_blocks: float

    @classmethod
    def of(cls, shapes: Mapping[str, tuple[int, ...]]) -> "TrainedCounts":
        """Counts the parameters of whole tensors, given by name."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        return cls(
            total=sum(sizes.values()),
            in_matrices=sum(size for name, size in sizes.items() if len(shapes[name]) > 1),
            outside_blocks=sum(size for name, size in sizes.items() if not is_in_a_block(name)),
        )


def optimizer_state_bytes(optimizer: str, trained_itemsize: int, trained: TrainedCounts) -> float:
    """Returns the bytes of the moments that `optimizer.name` keeps for these parameters."""
    if optimizer == "muon":  # one moment, and AdamW's second for what lies outside the blocks
        return _FP32 * (trained.total + trained.outside_blocks)
    matrix_itemsize = _EIGHT_BIT_MOMENT if optimizer == "adamw8bit" else trained_itemsize
    in_vectors = trained.total - trained.in_matrices
    return 2 * (trained.in_matrices * matrix_itemsize + in_vectors * trained_itemsize)
