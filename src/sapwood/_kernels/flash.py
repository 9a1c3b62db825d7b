"""Forest attention on PyTorch's fused GPU kernels: variable-length flash without branches, FlexAttention with them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from sapwood._forest import Array, Forest
from sapwood._kernels.attention import Scoring
from sapwood._kernels.transfer import to_device

BLOCK = 128
_VARLEN_HAS_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in PyTorch 2.11


@dataclass(frozen=True)
class Varlen:
    bounds: Tensor  # [sequences + 1] int32
    window: int | None

    @staticmethod
    def fits(forest: Forest, queries: Array) -> bool:
        """Every tree is a chain, and this device has every query."""
        depths = forest.positions
        return len(queries) == len(forest) and bool(np.all((np.diff(depths) == 1) | (depths[1:] == 0)))

    @classmethod
    def of(cls, forest: Forest, window: int | None, device: torch.device) -> "Varlen":
        """The filler is one sequence, which nothing else sees."""
        starts = np.flatnonzero(forest.positions[: forest.computed + 1] == 0)
        bounds = to_device(np.append(starts, len(forest)).astype(np.int32), device)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        return cls(bounds, window)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_HAS_GROUPS else {}
        if not _VARLEN_HAS_GROUPS:
            k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
        reach = (self.window - 1 if self.window else -1, 0)  # without the zero it isn't causal
        # The forest's size stands in for the longest sequence's, which would be one more thing to compile for.
        out: Any = varlen.varlen_attn(
            q, k, v, self.bounds, self.bounds, len(q), len(q), scale=scoring.scale, window_size=reach, **options
        )
        return out


def block_tables(forest: Forest, queries: Array, window: int | None) -> tuple[Array, Array]:
    """[query blocks, key blocks] where some query may see some key, and where every query sees every key."""

    def extremes(values: Array) -> tuple[Array, Array]:
        starts = np.arange(0, len(values), BLOCK)
        return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)

    first_query, last_query, least_depth, most_depth = (
        column[:, None] for column in (*extremes(queries), *extremes(forest.positions[queries]))
    )
    (first_key, last_key), (least_end, most_end) = extremes(np.arange(len(forest))), extremes(forest.subtree_end)
    some = (first_key <= last_query) & (most_end > first_query)
    every = (last_key <= first_query) & (least_end > last_query)
    if window:
        shallowest, deepest = extremes(forest.positions)
        some &= least_depth - deepest < window
        every &= most_depth - shallowest < window
    return some, every


@dataclass(frozen=True)
class Flex:
    mask: BlockMask
    query_depths: Tensor
    key_depths: Tensor

    @classmethod
    def of(cls, forest: Forest, queries: Array, window: int | None, device: torch.device) -> "Flex":
        def table(values: Array) -> Tensor:
            """Padded, since the kernel looks at the whole of the last block."""
            return to_device(np.pad(values, (0, -len(values) % BLOCK)).astype(np.int32), device)

        def listed(blocks: Array) -> tuple[Tensor, Tensor]:
            counts, order = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
            return to_device(counts.astype(np.int32)[None, None], device), to_device(
                order.astype(np.int32)[None, None], device
            )

        nodes, ends, query_depths, key_depths = map(
            table, (queries, forest.subtree_end, forest.positions[queries], forest.positions)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= nodes[query]) & (nodes[query] < ends[key])
            return is_ancestor & (query_depths[query] - key_depths[key] < window) if window else is_ancestor

        some, every = block_tables(forest, queries, window)
        lengths = len(queries), len(forest)
        mask = BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK, sees, lengths)
        return cls(mask, query_depths, key_depths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        def change(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if scoring.cap:
                score = scoring.cap * torch.tanh(score / scoring.cap)
            if scoring.slopes is not None:
                score = score - scoring.slopes[head] * (self.query_depths[query] - self.key_depths[key])
            return score

        kernel: Any = flex_attention if torch.compiler.is_compiling() or not q.is_cuda else _compiled_flex()
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        out = kernel(q, k, v, change, self.mask, scoring.scale, enable_gqa=True)
        return out[0].transpose(0, 1)


@cache
def _compiled_flex() -> Callable[..., Any]:
    """Uncompiled, FlexAttention holds every score."""
    return torch.compile(flex_attention, fullgraph=True)
