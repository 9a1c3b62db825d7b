"""The modules that own weights. Each does its work inside its own forward, where sharding's hooks see it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._hashing import seed_of
from sapwood._kernels.linear import Adapter, dropout_mask, linear
from sapwood._kernels.logprobs import Head, Scores, Targets, log_probs
from sapwood._kernels.matmul import Products, local
from sapwood._kernels.pointwise import rms_norm
from sapwood._model.shape import Experts, Norm


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def salt_of(name: str) -> Tensor:
    """What makes one projection's dropout differ from another's. As a number, it would compile each block anew."""
    return torch.tensor(seed_of(name) % 2**31)


class Holder(nn.Module):
    """Puts a weight under the name that PEFT gives it."""

    def __init__(self, name: str, *shape: int) -> None:
        super().__init__()
        self.register_parameter(name, empty(*shape))


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, transposed: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs, self.transposed = inputs, outputs, transposed
        self.weight = empty(inputs, outputs) if transposed else empty(outputs, inputs)
        self.output_dim, self.input_dim = (1, 0) if transposed else (0, 1)
        self.bias = empty(outputs) if bias else None
        self.rank, self.is_dora = 0, False
        self.in_place = True  # selective recomputation refuses a product that is changed afterwards
        self.products = Products()
        self.own = range(outputs), range(inputs)  # where they are split over devices: this one's
        self.bias_share = 1.0  # how much of the bias it adds to a sum over devices

    def adapt(self, name: str, rank: int, scale: float, dropout: float, dora: bool) -> None:
        self.lora_A: Any = Holder("weight", rank, self.inputs)
        self.lora_B: Any = Holder("weight", self.outputs, rank)
        if dora:
            self.lora_magnitude_vector = empty(self.outputs)
        self.rank, self.scale, self.dropout, self.is_dora = rank, scale, dropout, dora
        if dropout:
            self.salt: Tensor = nn.Buffer(salt_of(name), persistent=False)

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """x: [nodes, inputs]; noise: [nodes] while dropout is on."""
        y = linear(x, self._matrix(), self.products, self._adapter(x, noise) if self.rank else None)
        if self.is_dora:
            y = y * self.dora_factors().to(y.dtype)
        return y if self.bias is None else y + (local(self.bias) * self.bias_share).to(y.dtype)

    def dora_factors(self) -> Tensor:
        """[outputs] each row's trained magnitude over its norm."""
        with torch.no_grad():  # as in PEFT, no gradient goes through the norm
            change = self.scale * (local(self.lora_B.weight) @ local(self.lora_A.weight))
            norms = (self._matrix() + change).float().norm(dim=1)
        return self.lora_magnitude_vector / norms

    def _matrix(self) -> Tensor:
        return local(self.weight).T if self.transposed else local(self.weight)

    def _adapter(self, x: Tensor, noise: Tensor | None) -> Adapter:
        adapter = Adapter(local(self.lora_A.weight), local(self.lora_B.weight), self.scale, None, self.in_place)
        if noise is None:
            return adapter
        kept = dropout_mask(noise, self.salt + self.own[1].start, x.shape[1], self.dropout)
        return Adapter(adapter.down, adapter.up, self.scale / (1 - self.dropout), kept, self.in_place)


class Normalization(nn.Module):
    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.weight, self.bias, self.norm = empty(width), empty(width) if norm.bias else None, norm

    def forward(self, x: Tensor) -> Tensor:
        if self.norm.centres:
            bias = None if self.bias is None else self.bias.to(x.dtype)
            return functional.layer_norm(x, x.shape[-1:], self.weight.to(x.dtype), bias, self.norm.eps)
        return rms_norm(x, self.weight.float() + self.norm.offset if self.norm.offset else self.weight, self.norm.eps)


class Router(nn.Module):
    def __init__(self, width: int, experts: Experts) -> None:
        super().__init__()
        self.weight, self.experts = empty(experts.count, width), experts

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every expert's probability; and the chosen experts' weights and numbers."""
        probabilities = (x @ self.weight.to(x.dtype).T).float().softmax(1)
        weights, chosen = probabilities.topk(self.experts.active)
        return probabilities, weights / weights.sum(1, keepdim=True) if self.experts.normalized else weights, chosen


class Table(nn.Module):
    """A row for each token."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight, self.new_rows = empty(rows, width), range(0)
        self.first_row = 0  # where the rows are split over devices: the first that this one has

    def train_rows(self, rows: range, shared: nn.Module | None = None) -> None:
        """In a frozen table. As in PEFT, the trained rows stand in for the table's own."""
        self.new_rows = rows
        self.token_adapter: Any = shared or Holder("trainable_tokens_delta", len(rows), self.weight.shape[1])

    def rows(self) -> Tensor:
        weight = local(self.weight)
        if not self.new_rows:
            return weight
        first, stop = (
            min(max(row - self.first_row, 0), len(weight)) for row in (self.new_rows.start, self.new_rows.stop)
        )
        skipped = max(self.first_row - self.new_rows.start, 0)
        trained = self.token_adapter.trainable_tokens_delta[skipped : skipped + stop - first]
        return torch.cat([weight[:first], trained.to(weight.dtype), weight[stop:]])


class Embedding(Table):
    def __init__(self, rows: int, width: int, padding: int | None = None) -> None:
        super().__init__(rows, width)
        self.padding = padding

    def forward(self, ids: Tensor) -> Tensor:
        """[nodes, width], with zeros for rows that another device has."""
        weight = self.rows()
        is_here = self.padding is not None and 0 <= self.padding - self.first_row < len(weight)
        padding = (self.padding or 0) - self.first_row if is_here else None
        if len(weight) == len(self.weight):
            return functional.embedding(ids, weight, padding)
        rows = ids - self.first_row
        own = rows.clamp(0, len(weight) - 1)
        return functional.embedding(own, weight, padding) * (own == rows)[:, None]


class OutputHead(Table):
    def __init__(self, vocabulary: int, width: int, cap: float) -> None:
        super().__init__(vocabulary, width)
        self.settings = Head(cap=cap)

    def forward(self, hidden: Tensor, rows: Tensor | None, targets: Targets) -> Scores:
        """hidden: [nodes, width]; rows: the nodes among them that predict, unless all do."""
        return log_probs(hidden if rows is None else hidden[rows], self.rows(), targets, self.settings)
