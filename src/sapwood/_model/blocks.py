"""A block and its sublayers. Each module is an attribute by its role, and is registered under its family's name."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._kernels.attention import Attend, Scoring
from sapwood._kernels.pointwise import ACTIVATIONS, gate, rotate
from sapwood._model.experts import GroupedProjection
from sapwood._model.layers import Normalization, Projection, Router
from sapwood._model.shape import Experts, Layer, Shape

M = TypeVar("M", bound=nn.Module)


class Surroundings(NamedTuple):
    """What a block needs to know about the forest."""

    attend: Attend
    scoring: Scoring
    rotation: tuple[Tensor, Tensor] | None
    attention_noise: Tensor | None
    mlp_noise: Tensor | None
    balances: bool = False  # whether the block also gives what its router chose


class Named(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def add(self, role: str, module: M) -> M:
        self.add_module(self.shape.name_of(role), module)
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        """Only `add` registers a module."""
        object.__setattr__(self, name, value) if isinstance(value, nn.Module) else super().__setattr__(name, value)

    def projection(self, role: str, inputs: int, outputs: int, kind: str) -> Projection:
        return self.add(role, Projection(inputs, outputs, kind in self.shape.biased, self.shape.transposed))

    def normalization(self, role: str, width: int, wanted: object = True) -> nn.Module:
        return self.add(role, Normalization(width, self.shape.norm) if wanted else nn.Identity())


class Attention(Named):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        queries, keys = shape.heads * shape.head_width, shape.groups * shape.head_width
        widths = {"q": queries, "k": keys, "v": keys, "qkv": queries + 2 * keys}
        self.widening = tuple(self.projection(role, shape.width, widths[role], "qkv") for role in shape.qkv)
        self.narrowing = (self.projection("o", queries, shape.width, "o"),)
        self.q_norm = self.normalization(
            "q_norm", queries if shape.qk_norm == "all" else shape.head_width, shape.qk_norm
        )
        self.k_norm = self.normalization("k_norm", keys if shape.qk_norm == "all" else shape.head_width, shape.qk_norm)
        self._widths = queries, keys, keys

    @property
    def used(self) -> tuple[tuple[Projection, ...], Projection, int]:
        """What a node goes through on the way in and on the way out, and how many times."""
        return self.widening, self.narrowing[0], 1

    def can_split(self, ranks: int) -> bool:
        return self.shape.groups % ranks == 0 and len(self.widening) == 3 and self.shape.qk_norm != "all"

    def forward(self, hidden: Tensor, around: Surroundings, rows: Tensor | None) -> Tensor:
        shape, noise = self.shape, around.attention_noise
        parts = [projection(hidden, noise) for projection in self.widening]
        if shape.qkv_limit:
            parts = [part.clamp(-shape.qkv_limit, shape.qkv_limit) for part in parts]
        q, k, v = parts if len(parts) == 3 else parts[0].split(self._widths, dim=1)
        span = (lambda x: x) if shape.qk_norm == "all" else self._by_head
        q, k, v = self._by_head(self.q_norm(span(q))), self._by_head(self.k_norm(span(k))), self._by_head(v)
        if around.rotation is not None:
            q, k = rotate(q, *around.rotation), rotate(k, *around.rotation)
        mixed = around.attend(q, k, v, around.scoring).flatten(1)
        return self.narrowing[0](only(rows, mixed), only(rows, noise))

    def _by_head(self, x: Tensor) -> Tensor:
        return x if x.ndim == 3 else x.unflatten(1, (-1, self.shape.head_width))


class MLP(Named):
    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__(shape)
        widths = {"gate": width, "up": width, "gate_up": 2 * width}
        self.widening = tuple(self.projection(role, shape.width, widths[role], "mlp") for role in shape.mlp)
        self.narrowing = (self.projection("down", width, shape.width, "mlp"),)

    @property
    def used(self) -> tuple[tuple[Projection, ...], Projection, int]:
        return self.widening, self.narrowing[0], 1

    def can_split(self, ranks: int) -> bool:
        """Pieces may be uneven, but none may be empty."""
        return self.shape.mlp != ("gate_up",) and self.narrowing[0].inputs >= ranks**2

    def activate(self, parts: list[Tensor]) -> Tensor:
        if self.shape.mlp == ("up",):
            return ACTIVATIONS[self.shape.activation][0](parts[0])
        gates, values = parts if len(parts) == 2 else parts[0].chunk(2, dim=1)
        return gate(gates, values, self.shape.activation)

    def forward(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        return self.narrowing[0](self.activate([projection(hidden, noise) for projection in self.widening]), noise)


class Mixture(Named):
    """Experts keep their own weights, as the published files have them."""

    def __init__(self, shape: Shape, experts: Experts) -> None:
        super().__init__(shape)
        self.active = experts.active
        self.router = self.add("router", Router(shape.width, experts))
        self.members = tuple(MLP(shape, experts.width) for _ in range(experts.count))
        self.add("experts", nn.ModuleList(self.members))
        self.widening = tuple(projection for member in self.members for projection in member.widening)
        self.narrowing = tuple(member.narrowing[0] for member in self.members)
        by_expert = ((*member.widening, *member.narrowing) for member in self.members)
        self._grouped = tuple(map(GroupedProjection, zip(*by_expert, strict=True)))
        self._is_grouped = False

    def group(self, can_move: Callable[[Tensor], bool]) -> None:
        """Once the weights are loaded: from now on the experts run together, as grouped matmuls."""
        self._is_grouped = True
        for projection in self._grouped:
            projection.stack_weights(can_move)

    @property
    def used(self) -> tuple[tuple[Projection, ...], Projection, int]:
        return self.members[0].widening, self.narrowing[0], self.active

    def can_split(self, ranks: int) -> bool:
        return self.members[0].can_split(ranks)

    def forward(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        _, weights, chosen = self.router(hidden)
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.members), device=hidden.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        nodes = order // self.active
        inputs, noise = only(nodes, hidden), only(nodes, noise)
        outputs = (
            self._together(inputs, ends, experts, noise) if self._is_grouped else self._in_turn(inputs, ends, noise)
        )
        by_node = outputs.index_select(0, order.argsort()).view(len(hidden), self.active, hidden.shape[1])
        return (by_node * weights[..., None].to(hidden.dtype)).sum(1)

    def _together(self, inputs: Tensor, ends: Tensor, experts: Tensor, noise: Tensor | None) -> Tensor:
        *widening, narrowing = self._grouped
        parts = [projection(inputs, ends, experts, noise) for projection in widening]
        return narrowing(self.members[0].activate(parts), ends, experts, noise)

    def _in_turn(self, inputs: Tensor, ends: Tensor, noise: Tensor | None) -> Tensor:
        """An expert that got no node runs too, since every weight must have a gradient."""
        cuts = ends[:-1].tolist()
        noises = [None] * len(self.members) if noise is None else noise.tensor_split(cuts)
        runs = zip(self.members, inputs.tensor_split(cuts), noises, strict=True)
        return torch.cat([member(rows, own_noise) for member, rows, own_noise in runs])

    def choices(self, hidden: Tensor) -> Tensor:
        """[nodes, 2, experts] each expert's probability, and whether it was chosen."""
        probabilities, _, chosen = self.router(hidden)
        return torch.stack([probabilities, functional.one_hot(chosen, len(self.members)).sum(1).float()], dim=1)


class Block(Named):
    def __init__(self, shape: Shape, layer: Layer) -> None:
        super().__init__(shape)
        before, after = ("before" in shape.norm_places), ("after" in shape.norm_places)
        self.attention_norm = self.normalization("attention_norm", shape.width) if before else _nothing()
        self.attention = self.add("attention", Attention(shape))
        self.attention_after = self.normalization("attention_after", shape.width) if after else _nothing()
        self.mlp_norm = self.normalization("mlp_norm", shape.width) if before else _nothing()
        self.mlp: Any = self.add("mlp", Mixture(shape, layer.experts) if layer.experts else MLP(shape, shape.mlp_width))
        self.mlp_after = self.normalization("mlp_after", shape.width) if after else _nothing()
        self.is_sparse = layer.experts is not None

    @property
    def sublayers(self) -> tuple[Any, Any]:
        return self.attention, self.mlp

    def forward(self, hidden: Tensor, around: Surroundings, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """hidden: [nodes, width]. With `rows`, only those nodes go on after attention."""
        hidden = only(rows, hidden) + self.attention_after(self.attention(self.attention_norm(hidden), around, rows))
        normed = self.mlp_norm(hidden)
        choices = self.mlp.choices(normed) if around.balances and self.is_sparse else None
        return hidden + self.mlp_after(self.mlp(normed, only(rows, around.mlp_noise))), choices


@cache
def _nothing() -> nn.Module:
    return nn.Identity()


def only(rows: Tensor | None, tensor: Tensor | None) -> Any:
    return tensor if rows is None or tensor is None else tensor.index_select(0, rows)
