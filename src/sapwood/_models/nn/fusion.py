"""Runs the projections of one input, such as q, k and v, as one matmul. Their parameters keep their names and shapes.

The weights are loaded side by side, so the fused weight is no copy. The LoRA adapters' A matrices are stacked, and
their B matrices become the blocks of a diagonal. The projections that are fused together are called "members".
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sapwood._kernels.linear import Adapter, linear
from sapwood._kernels.matmul import is_distributed
from sapwood._kernels.stacked import with_gradient_to_parts
from sapwood._models.nn.layers import Projection, StackedAdapters, projections, stacked_adapters


class FusedProjections(nn.Module):
    """A mixin for a sublayer whose `colwise` projections all take the same input."""

    fused_weight: Tensor | None = None  # the memory that those projections' weights are views of
    cast_adapters: StackedAdapters | None = None  # while `adapters_cast_once` lasts
    kept_rounded: Tensor | None = None  # while `rounded_once` lasts

    @property
    @abstractmethod
    def colwise(self) -> list[Projection]:
        """Returns the projections that take the same input."""

    def project(self, x: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Returns the projections' outputs: side by side in one tensor if they are fused, or else one for each."""
        members = self.colwise
        if noise is not None or not self._is_fused(members):  # dropout gives each adapter an input of its own
            return [projection(x, noise) for projection in members]
        is_rounded = any(member.rounding for member in members)
        whole = self.rounded_weight(x.dtype) if is_rounded else self.fused_weight
        assert whole is not None
        weight = with_gradient_to_parts(whole, [projection.weight for projection in members])
        y = linear(x, weight, members[0].matmuls, self._adapter(members))
        if members[0].bias is None:
            return [y]
        bias = torch.cat([projection.bias for projection in members])  # type: ignore[misc]
        return [y + bias.to(y.dtype)]

    def rounded_weight(self, dtype: torch.dtype) -> Tensor:
        """Returns the members' weights under `qat`, one below the other, with no gradient."""
        if self.kept_rounded is not None:
            return self.kept_rounded
        # A member that doesn't round its weight now did so as it loaded it.
        return torch.cat(
            [member.rounded_weight(dtype) if member.rounding else member.weight for member in self.colwise]
        )

    def _is_fused(self, members: list[Projection]) -> bool:
        """Returns whether the members' weights lie side by side in the fused weight.

        A weight that has been replaced, or copied with its module, no longer does.
        """
        if self.fused_weight is None:
            return False
        if torch.compiler.is_compiling():
            return True
        address = self.fused_weight.data_ptr()
        for projection in members:
            if projection.weight.data_ptr() != address:
                return False
            address += projection.weight.nbytes
        return True

    def _adapter(self, members: list[Projection]) -> Adapter | None:
        """Returns the members' LoRA adapters as one, or None if they have none."""
        adapted = [projection for projection in members if projection.rank]
        if not adapted:
            return None
        lora_a, lora_b = stacked_adapters(members, self.cast_adapters)
        return Adapter(lora_a, lora_b, adapted[0].scale, None, adapted[0].in_place)


def _fusable_sublayers(model: nn.Module) -> list[FusedProjections]:
    return [module for module in model.modules() if isinstance(module, FusedProjections)]


def _can_fuse(members: Sequence[Projection]) -> bool:
    """Returns whether one matmul can stand for these projections.

    It can't for sharded parameters, which are gathered apart. FP8 has a scale for each weight, and DoRA a norm.
    """
    if len(members) < 2 or any(projection.is_dora or projection.transposed for projection in members):
        return False
    if any(is_distributed(weight) for projection in members for weight in projection.parameters()):
        return False
    return all(projection.matmuls.can_fuse_weights for projection in members)


@torch.no_grad()
def fuse_weights(model: nn.Module) -> None:
    """Gives each sublayer's weights one block of memory, wherever one matmul gives the same result as several.

    It must be called before the weights have values.
    """
    for sublayer in _fusable_sublayers(model):
        members = sublayer.colwise
        if not _can_fuse(members):
            continue
        weights = [projection.weight for projection in members]
        heights = [len(weight) for weight in weights]
        sublayer.fused_weight = weights[0].new_empty(sum(heights), *weights[0].shape[1:])
        for weight, rows in zip(weights, sublayer.fused_weight.split(heights), strict=True):
            weight.data = rows


@torch.no_grad()
def move_side_by_side(model: nn.Module, may_move: Callable[[Projection], bool]) -> None:
    """Moves each sublayer's plain weights, with their values, into one block of memory if all of them may move."""
    for sublayer in _fusable_sublayers(model):
        members = sublayer.colwise
        is_plain = not any(member.is_packed or member.transposed for member in members)
        if len(members) > 1 and is_plain and all(map(may_move, members)):
            weights: list[Tensor] = [projection.weight for projection in members]
            for weight, rows in zip(weights, torch.cat(weights).split(list(map(len, weights))), strict=True):
                weight.data = rows


@contextmanager
def adapters_cast_once(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Stacks and casts the adapters once for all the microbatches of a step. They must not change meanwhile.

    Sharded adapters are left out, since FSDP casts them as it gathers them.
    """
    owners = _adapter_owners(model)
    with torch.no_grad():
        for owner, members in owners.items():
            adapted = [member for member in members if member.rank]
            is_sharded = any(is_distributed(weight) for member in adapted for weight in member.parameters())
            if adapted and not is_sharded:
                lora_a, lora_b = stacked_adapters(members, None)
                owner.cast_adapters = (lora_a.detach().to(dtype), lora_b.detach().to(dtype))
    try:
        yield
    finally:
        for owner in owners:
            owner.cast_adapters = None


def _adapter_owners(model: nn.Module) -> dict[Projection | FusedProjections, list[Projection]]:
    """Maps each module that runs a matmul, apart from the experts, to the projections whose adapters it applies."""
    owners: dict[Projection | FusedProjections, list[Projection]] = {
        projection: [projection] for projection in projections(model).values() if not projection.stack
    }
    for sublayer in _fusable_sublayers(model):
        if sublayer.fused_weight is None:
            continue
        owners[sublayer] = sublayer.colwise
        for projection in sublayer.colwise:
            if not projection.dropout:  # with dropout, each projection also runs by itself
                del owners[projection]
    return owners
