"""The basic modules that own weights: linear layers with their LoRA adapters, norms, embeddings and the output head.

Each does its work inside its own forward, where sharding's hooks see it. A "node" is a token of the microbatch, and a
"stack" is one projection of all of a layer's experts, held as one weight.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._hashing import seed_of
from sapwood._kernels.block_rounding import Rounding
from sapwood._kernels.fake_quantize import Update, fake_quantize, straight_through
from sapwood._kernels.linear import Adapter, dropout_mask, linear
from sapwood._kernels.logprobs import HeadConfig, HeadFunction, Scores, Targets, capped_logits, log_probs
from sapwood._kernels.matmul import Matmuls, local
from sapwood._kernels.pointwise import rms_norm
from sapwood._kernels.stacked import with_gradient_to_parts
from sapwood._models.config import NormConfig

StackedAdapters = tuple[Tensor, Tensor]  # A: [ranks, inputs], and B: [outputs, ranks]


def meta_parameter(*shape: int) -> nn.Parameter:
    """Returns a parameter of this shape on the meta device."""
    return nn.Parameter(torch.empty(shape, device="meta"))


def salt_of(name: str) -> Tensor:
    """Returns the salt that makes the named projection's dropout differ from every other's.

    It is a tensor because a Python number would make each block compile anew.
    """
    return torch.tensor(seed_of(name) % 2**31)


class ParameterHolder(nn.Module):
    """A module with a single parameter, which puts a weight under the name that PEFT gives it."""

    def __init__(self, name: str, *shape: int) -> None:
        super().__init__()
        self.register_parameter(name, meta_parameter(*shape))


@dataclass(frozen=True)
class AdapterConfig:
    """The settings of one projection's LoRA adapter."""

    name: str  # the projection's full name, which seeds its dropout
    rank: int
    scale: float
    dropout: float = 0.0
    dora: bool = False
    in_place: bool = True
    experts: tuple[int, ...] = ()  # in a stack, the experts that have an adapter


@dataclass(frozen=True)
class Storage:
    """Says how a projection keeps its weight and multiplies by it."""

    matmuls: Matmuls = field(default_factory=Matmuls)
    packed_shape: tuple[int, ...] | None = None  # of a weight that is kept as raw bytes
    is_grouped_in_fp8: bool = False  # whether a stack's matmuls run in FP8


@dataclass(frozen=True)
class ProjectionShard:
    """The part of a projection that this device has."""

    outputs: range
    inputs: range
    bias_share: float = 1.0  # how much of the bias it adds to a sum over devices
    experts: range = range(0)  # in a stack, the experts that it has


class RoundableModule(nn.Module):
    """A module whose weight is rounded under `qat`. Without that, it computes with the weight as it is."""

    rounding: Rounding | None = None  # of a weight that training changes, and that is rounded as it is used
    rounding_on_load: Rounding | None = None  # of any other
    kept_rounded: Tensor | None = None  # while `rounded_once` lasts

    @abstractmethod
    def fake_quantized(self, rounding: Rounding, dtype: torch.dtype) -> Tensor:
        """Returns this device's part of the weight, merged with all that trains on it and rounded, with no gradient."""

    def rounded_weight(self, dtype: torch.dtype) -> Tensor:
        """Returns the rounded weight that the module computes with, with no gradient."""
        if self.kept_rounded is not None:
            return self.kept_rounded
        assert self.rounding is not None
        return self.fake_quantized(self.rounding, dtype)

    def _in_use(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the module's `weight`, or under `qat` its rounded form, whose gradient goes to it."""
        if self.rounding is None:
            return weight
        return straight_through(self.rounded_weight(dtype), weight)


class Projection(RoundableModule):
    """A linear layer with its adapter, if it has one. Its parameters have the names and shapes that PEFT stores."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
        adapter: AdapterConfig | None = None,
        storage: Storage | None = None,
        shard: ProjectionShard | None = None,
        stack: tuple[int, ...] = (),
    ) -> None:
        """`stack` is empty, or holds the number of experts, which is then the first dimension of every parameter."""
        super().__init__()
        storage = storage or Storage()
        self.inputs = inputs
        self.outputs = outputs
        self.transposed = transposed
        self.stack = stack
        # The dimensions of the weight along which the outputs and the inputs lie.
        self.output_dim = 1 if transposed else len(stack)
        self.input_dim = 0 if transposed else len(stack) + 1
        self.matmuls = storage.matmuls
        self.shard = shard or ProjectionShard(range(outputs), range(inputs))
        self.is_packed = storage.packed_shape is not None
        if storage.packed_shape:
            shape = storage.packed_shape
        elif transposed:
            shape = (inputs, outputs)
        else:
            shape = (outputs, inputs)
        self.weight = meta_parameter(*stack, *shape)
        self.bias = meta_parameter(*stack, outputs) if bias else None
        self.rank = 0  # LoRA's rank, which is zero without an adapter
        self.dropout = 0.0
        self.is_dora = False
        self.cast_adapters: StackedAdapters | None = None  # while `adapters_cast_once` lasts
        if adapter:
            self._add_adapter(adapter)

    def _add_adapter(self, adapter: AdapterConfig) -> None:
        self.rank = adapter.rank
        self.dropout = adapter.dropout
        self.is_dora = adapter.dora
        self.scale = adapter.scale
        self.in_place = adapter.in_place
        stack = (len(adapter.experts),) if self.stack else ()
        self.lora_A: Any = ParameterHolder("weight", *stack, adapter.rank, self.inputs)
        self.lora_B: Any = ParameterHolder("weight", *stack, self.outputs, adapter.rank)
        if adapter.dora:
            self.lora_magnitude_vector = meta_parameter(*stack, self.outputs)
        if adapter.dropout:
            self.salt: Tensor = nn.Buffer(salt_of(adapter.name), persistent=False)

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """Applies the layer and its adapter to x: [nodes, inputs]. noise: [nodes], while LoRA dropout is on."""
        weight = self._in_use(self.matrix(), x.dtype)
        y = linear(x, weight, self.matmuls, self._adapter(x, noise) if self.rank else None)
        if self.is_dora:
            y = y * self.dora_factors().to(y.dtype)
        if self.bias is None:
            return y
        bias = local(self.bias) * self.shard.bias_share
        return y + bias.to(y.dtype)

    def dora_factors(self) -> Tensor:
        """Returns DoRA's [outputs] factors: each row's trained magnitude, over the norm of the adapted row."""
        with torch.no_grad():  # as in PEFT, no gradient goes through the norm
            delta_weight = self.scale * (local(self.lora_B.weight) @ local(self.lora_A.weight))
            norms = (self.matrix() + delta_weight).float().norm(dim=-1)
        return local(self.lora_magnitude_vector) / norms

    def matrix(self) -> Tensor:
        """Returns this device's part of the weight, as [outputs, inputs] unless it is packed."""
        return local(self.weight).T if self.transposed else local(self.weight)

    def fake_quantized(self, rounding: Rounding, dtype: torch.dtype) -> Tensor:
        update = self._update() if hasattr(self, "lora_A") else None  # even if the adapter has been turned off
        return fake_quantize(local(self.weight), rounding, dtype, update)

    def _update(self) -> Update:
        """Returns what the adapter adds to this device's part of the weight."""
        return Update(local(self.lora_A.weight), local(self.lora_B.weight), self.scale)

    def _adapter(self, x: Tensor, noise: Tensor | None) -> Adapter:
        """Returns the adapter's tensors for one call, with a dropout mask if `noise` is given."""
        lora_a, lora_b = stacked_adapters([self], self.cast_adapters)
        if noise is None:
            return Adapter(lora_a, lora_b, self.scale, None, self.in_place)
        keep_mask = dropout_mask(noise, self.salt + self.shard.inputs.start, x.shape[1], self.dropout)
        return Adapter(lora_a, lora_b, self.scale / (1 - self.dropout), keep_mask, self.in_place)

    @property
    def saves_input(self) -> bool:
        """Returns whether the layer saves its input for the backward pass."""
        return bool(self.rank) or self.weight.requires_grad

    def flops(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs, forward and backward. `needs_grad` says whether the input needs a gradient."""
        base_matmuls = 1 + int(needs_grad) + int(self.weight.requires_grad)
        lora_a_matmuls = 2 + int(needs_grad)
        lora_b_matmuls = 3
        base = self.inputs * self.outputs * base_matmuls
        adapter = self.rank * (self.inputs * lora_a_matmuls + self.outputs * lora_b_matmuls)
        return 2 * (base + adapter)


def stacked_adapters(members: list[Projection], cast: StackedAdapters | None) -> StackedAdapters:
    """Returns the projections' LoRA A matrices one below the other, and their B matrices along a diagonal.

    If `cast` holds that result already, it is only tied to the parameters, so that they get its gradients.
    """
    a_matrices = [local(projection.lora_A.weight) for projection in members if projection.rank]
    b_matrices = []
    for projection in members:
        if projection.rank:
            b_matrices.append(local(projection.lora_B.weight))
        else:
            b_matrices.append(a_matrices[0].new_empty(projection.outputs, 0))
    if cast is not None:
        cast_a, cast_b = cast
        return with_gradient_to_parts(cast_a, a_matrices), with_gradient_to_parts(cast_b, b_matrices, is_diagonal=True)
    if len(members) == 1:
        return a_matrices[0], b_matrices[0]
    return torch.cat(a_matrices), torch.block_diag(*b_matrices)


def projections(model: nn.Module) -> dict[str, Projection]:
    """Returns all of a model's projections, by their full names."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Projection)}


class Norm(nn.Module):
    """An RMSNorm or a LayerNorm, as its config says."""

    def __init__(self, size: int, norm: NormConfig, groups: int = 1) -> None:
        """Each of the `groups` of features is normed alone."""
        super().__init__()
        self.norm = norm
        self._groups = groups
        self.weight = meta_parameter(size)
        self.bias = meta_parameter(size) if norm.bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Normalizes the last dimension of x."""
        if self.norm.centres:
            bias = None if self.bias is None else self.bias.to(x.dtype)
            return functional.layer_norm(x, x.shape[-1:], self.weight.to(x.dtype), bias, self.norm.eps)
        weight = self.weight.float() + self.norm.offset if self.norm.offset else self.weight
        if self._groups == 1:
            return rms_norm(x, weight, self.norm.eps)
        grouped = x.unflatten(1, (self._groups, -1))
        return rms_norm(grouped, weight.view(self._groups, -1), self.norm.eps).flatten(1)


@dataclass(frozen=True)
class TrainedRows:
    """The trainable rows of new tokens in a frozen table. As in PEFT, they replace the table's own rows."""

    rows: range
    holder: ParameterHolder  # tied tables share it

    @classmethod
    def of(cls, rows: range, hidden_size: int) -> "TrainedRows":
        """Makes a new parameter for these rows."""
        return cls(rows, ParameterHolder("trainable_tokens_delta", len(rows), hidden_size))


class TokenTable(RoundableModule):
    """A weight with a row for each token. Under tensor parallelism this device has the rows from `first_row` on."""

    def __init__(self, rows: int, hidden_size: int, first_row: int = 0, trained: TrainedRows | None = None) -> None:
        super().__init__()
        self.weight = meta_parameter(rows, hidden_size)
        self.first_row = first_row
        self.new_rows = trained.rows if trained else range(0)
        if trained:
            self.token_adapter: Any = trained.holder

    def rows(self) -> Tensor:
        """Returns this device's rows of the table, with the new tokens' trained rows in place."""
        weight = local(self.weight)
        if not self.new_rows:
            return weight
        # The new rows that this device has, as indices into its part of the weight.
        start = min(max(self.new_rows.start - self.first_row, 0), len(weight))
        stop = min(max(self.new_rows.stop - self.first_row, 0), len(weight))
        skipped = max(self.first_row - self.new_rows.start, 0)  # the new rows that earlier ranks have
        trained = self.token_adapter.trainable_tokens_delta[skipped : skipped + stop - start]
        return torch.cat([weight[:start], trained.to(weight.dtype), weight[stop:]])

    def fake_quantized(self, rounding: Rounding, dtype: torch.dtype) -> Tensor:
        return fake_quantize(self.rows(), rounding, dtype)


class Embedding(TokenTable):
    """An embedding of tokens or of positions. Looking up the row `padding` gives that row no gradient."""

    def __init__(
        self,
        rows: int,
        hidden_size: int,
        first_row: int,
        trained: TrainedRows | None = None,
        padding: int | None = None,
    ) -> None:
        super().__init__(rows, hidden_size, first_row, trained)
        self.padding = padding

    def forward(self, ids: Tensor) -> Tensor:
        """Returns the embeddings, [nodes, hidden_size], with zeros for the ids whose rows another device has."""
        embeddings = self._look_up(ids)
        if self.rounding is None:
            return embeddings
        # Each row is rounded by itself, so only those in use need to be.
        return straight_through(fake_quantize(embeddings, self.rounding, embeddings.dtype), embeddings)

    def _look_up(self, ids: Tensor) -> Tensor:
        weight = self.rows()
        padding_idx = None
        if self.padding is not None and 0 <= self.padding - self.first_row < len(weight):
            padding_idx = self.padding - self.first_row
        if len(weight) == len(self.weight):  # this device has the whole table
            return functional.embedding(ids, weight, padding_idx)
        local_ids = ids - self.first_row
        clamped_ids = local_ids.clamp(0, len(weight) - 1)
        embeddings = functional.embedding(clamped_ids, weight, padding_idx)
        is_local = clamped_ids == local_ids
        return embeddings * is_local[:, None]


class OutputHead(TokenTable):
    """The language-model head. It computes the loss too, so that a whole microbatch's logits never exist at once."""

    def __init__(self, vocab_size: int, hidden_size: int, settings: HeadConfig, trained: TrainedRows | None) -> None:
        super().__init__(vocab_size, hidden_size, settings.first_token, trained)
        self.settings = settings

    def forward(self, hidden: Tensor, rows: Tensor | None, targets: Targets, function: HeadFunction | None) -> Scores:
        """Returns the targets' log-probs and the loss, from `function` if it is given.

        hidden: [nodes, hidden_size]; rows: the nodes among them that predict a target, or None if all do.
        """
        if rows is not None:
            hidden = hidden[rows]
        head_function = function or log_probs
        return head_function(hidden, self._in_use(self.rows(), hidden.dtype), targets, self.settings)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits, [rows, vocab_size] in fp32. The device must have the whole vocabulary."""
        weight = self._in_use(self.rows(), hidden.dtype)
        return capped_logits(hidden, weight.to(hidden.dtype), self.settings.cap)
