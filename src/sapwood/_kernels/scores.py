"""The settings that every attention kernel takes for computing its scores."""

from typing import NamedTuple

from torch import Tensor


class Index(NamedTuple):
    """What indexed attention needs to choose the groups of keys that each query sees."""

    queries: Tensor  # [queries, index heads, dim] after their norm and RoPE
    states: Tensor  # [nodes, dim + 2 * frequencies] each key before its norm, and then RoPE's cosines and sines there
    norm_weight: Tensor  # [dim] of the RMSNorm on a group's mean key
    eps: float
    group_size: int
    max_groups: int  # that a query chooses


class ScoreConfig(NamedTuple):
    """Describes how a query and a key make an attention score."""

    scale: float
    cap: float = 0.0  # scores are soft-capped to plus and minus this; zero for no cap
    slopes: Tensor | None = None  # [heads] ALiBi's penalty for each step of distance
    sinks: Tensor | None = None  # [heads] a score that joins each query's softmax, and has no value
    key_index: Index | None = None  # under indexed attention
