"""What training needs of a model, whether it is our decoder or a transformers class."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._forest import Array, Forest
from sapwood._kernels.attention import Attend
from sapwood._kernels.logprobs import Targets
from sapwood._kernels.transfer import to_device
from sapwood._model.shape import Shape


@dataclass(frozen=True)
class Staged:
    """A forest as one device needs it, already there."""

    forest: Forest
    tokens: Tensor
    positions: Tensor
    rows: Tensor  # which of `tokens` predict
    targets: Targets
    places: Tensor  # of this device's targets among the forest's
    attends: dict[int | None, Attend] = field(default_factory=dict)  # by window
    attention_positions: Tensor | None = None
    noises: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)  # for attention's nodes and the MLP's
    paths: tuple[Tensor, Tensor] | None = None  # [sequences, nodes] over their lengths, and [sequences] their weights


class Scored(NamedTuple):
    log_probs: Tensor  # [targets] zero for another device's; carries the gradient when no scale was given
    loss: Tensor  # the targets' weighted sum, times the scale
    balance: Tensor | None = None  # this device's part of the experts' load-balancing term, times the scale


class Model(nn.Module):
    """Built on the meta device. Its attributes say how it runs, and never change what it gives."""

    shape: Shape
    blocks: list[Any]
    embeddings: list[Any]

    def __init__(self) -> None:
        super().__init__()
        self.dtype, self.device = torch.float32, torch.device("cpu")
        self.balance = 0.0  # the weight of the experts' load-balancing term

    @property
    def trains_all(self) -> bool:
        return bool(self.embeddings[0].weight.requires_grad)

    def stage(self, forest: Forest, dropout_seed: int | None = None) -> Staged:
        raise NotImplementedError

    def forward(self, staged: Staged, scale: float | None = None) -> Scored:
        raise NotImplementedError

    def splits(self, ranks: int, quantized: bool) -> tuple[bool, bool]:
        """Whether tensor parallelism can divide the attention, and the MLP."""
        return ranks == 1, ranks == 1

    def put(self, array: Array) -> Tensor:
        return to_device(array, self.device)
