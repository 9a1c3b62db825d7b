"""The modules that own weights. Each does its work inside its own forward, where sharding's hooks see it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._hashing import seed_of
from sapwood._kernels.linear import Adapter, dropout_mask, linear
from sapwood._kernels.logprobs import Head, Scores, Targets, log_probs
from sapwood._kernels.matmul import Products, local
from sapwood._kernels.pointwise import rms_norm


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def salt_of(name: str) -> Tensor:
    """What makes one projection's dropout differ from another's. As a number, it would compile each block anew."""
    return torch.tensor(seed_of(name) % 2**31)


class Matrix(nn.Module):
    """A weight under the name that PEFT gives it."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = empty(rows, columns)


class Projection(nn.Module):
    output_dim, input_dim = -2, -1  # of the weight
    is_plain = True  # one matrix as [outputs, inputs], which other number formats can take

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight = empty(outputs, inputs)
        self.bias = empty(outputs) if bias else None
        self.rank = 0
        self.in_place = True  # selective recomputation refuses a product that is changed afterwards
        self.products = Products()
        self.own = range(outputs), range(inputs)  # where they are split over devices: this one's
        self.bias_share = 1.0  # how much of the bias it adds to a sum over devices

    def adapt(self, name: str, rank: int, scale: float, dropout: float) -> None:
        self.lora_A, self.lora_B = Matrix(rank, self.inputs), Matrix(self.outputs, rank)
        self.rank, self.scale, self.dropout = rank, scale, dropout
        self.salt = salt_of(name)

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """x: [nodes, inputs]; noise: [nodes] while dropout is on."""
        bias = None if self.bias is None else local(self.bias) * self.bias_share
        return linear(x, local(self.weight), self.products, bias, self._adapter(x, noise) if self.rank else None)

    def _adapter(self, x: Tensor, noise: Tensor | None) -> Adapter:
        adapter = Adapter(local(self.lora_A.weight), local(self.lora_B.weight), self.scale, None, self.in_place)
        if noise is None:
            return adapter
        kept = dropout_mask(noise, self.salt + self.own[1].start, x.shape[1], self.dropout)
        return Adapter(adapter.down, adapter.up, self.scale / (1 - self.dropout), kept, self.in_place)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = empty(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, local(self.weight), self.eps)


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int, padding: int | None = None) -> None:
        super().__init__()
        self.weight, self.padding = empty(rows, width), padding
        self.first_row = 0  # where the rows are split over devices: the first that this one has

    def forward(self, ids: Tensor) -> Tensor:
        """[nodes, width], with zeros for rows that another device has."""
        weight = local(self.weight)
        is_here = self.padding is not None and 0 <= self.padding - self.first_row < len(weight)
        padding = (self.padding or 0) - self.first_row if is_here else None
        if len(weight) == len(self.weight):
            return functional.embedding(ids, weight, padding)
        rows = ids - self.first_row
        own = rows.clamp(0, len(weight) - 1)
        return functional.embedding(own, weight, padding) * (own == rows)[:, None]


class OutputHead(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.weight = empty(vocabulary, width)
        self.settings = Head()

    def forward(self, hidden: Tensor, rows: Tensor | None, targets: Targets) -> Scores:
        """hidden: [nodes, width]; rows: the nodes among them that predict, unless all do."""
        return log_probs(hidden if rows is None else hidden[rows], local(self.weight), targets, self.settings)
