"""Lends a model's weights, in whatever layout, to a plain one-device model that generates.

A weight that this rank has whole is the same tensor in both. So no layout needs a sampler of its own, and ranks sample
apart, each with its own prompts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._kernels.logprobs import HeadConfig
from sapwood._kernels.matmul import local
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import Execution, chunk_of
from sapwood._models.layers import Projection, TokenTable, projections
from sapwood._models.spec import ModelSpec
from sapwood._parallel.collectives import Group
from sapwood._runtime.world import World


@contextmanager
def whole_model(spec: ModelSpec, source: CausalLM, world: World, holds_weights: bool) -> Iterator[CausalLM]:
    """Every rank calls it. Unless it `holds_weights`, each block's are gathered whenever the block runs."""
    model, loan = _plain_model(spec, source), _Loan(source, casts=holds_weights)
    blocks = list(zip(model.blocks, source.blocks, strict=True))
    is_streamed = not holds_weights and any(map(_cuts, source.parameters()))
    streamed = {module for block in model.blocks for module in block.modules()} if is_streamed else set()
    loan.lend(model, source, leaving_out=streamed)
    if not is_streamed:
        yield model
        return

    def any_rank_runs(this_one: bool) -> bool:
        return any(world.all_gather_scalars(this_one)[0])

    def before(lender: nn.Module, block: nn.Module, _: Any) -> None:
        if block is model.blocks[0]:
            any_rank_runs(True)
        loan.lend(block, lender)

    for block, lender in blocks:
        block.register_forward_pre_hook(partial(before, lender))
        block.register_forward_hook(lambda block, *_: _take_back(block))
    yield model
    while any_rank_runs(False):  # the others still need this rank's shards
        for block, lender in blocks:
            loan.lend(block, lender)
            _take_back(block)


def _plain_model(spec: ModelSpec, source: CausalLM) -> CausalLM:
    """With the source's buffers and number formats, and no weights yet."""
    given = source.execution
    head = HeadConfig(given.head.chunk)
    execution = Execution(given.dtype, device=given.device, grouped_experts=given.grouped_experts, head=head)
    model = replace(spec, load_balance=0.0).build(execution)
    for name, buffer in source.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    own = projections(model)
    for name, projection in projections(source).items():
        own[name].matmuls = projection.matmuls.for_sampling()
    return model


class _Loan:
    def __init__(self, source: CausalLM, casts: bool) -> None:
        """If it `casts`, matrices are put in the compute dtype once, and not for each token."""
        owners = [module for module in source.modules() if isinstance(module, Projection | TokenTable)]
        self._dtype = source.execution.dtype
        self._cast = {weight for owner in owners for weight in owner.parameters() if casts and weight.ndim > 1}

    @torch.no_grad()
    def lend(self, to: nn.Module, lender: nn.Module, leaving_out: set[nn.Module] | None = None) -> None:
        lent: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay one
        for name, weight in lender.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            if (owner := to.get_submodule(path)) in (leaving_out or ()):
                continue
            if weight not in lent:
                own = local(weight).to(self._dtype) if weight in self._cast else local(weight)
                lent[weight] = nn.Parameter(_gathered(own, weight), requires_grad=False)
            setattr(owner, attribute, lent[weight])


def _take_back(block: nn.Module) -> None:
    for weight in block.parameters():
        weight.data = weight.new_empty(0)


def _cuts(weight: Any) -> list[tuple[int, int, int]]:
    """The mesh's axis, the weight's dimension and its length before the cut, in the order that `region_of` cuts."""
    lengths, cuts = list(weight.shape), []
    for axis, placement in reversed(list(enumerate(getattr(weight, "placements", ())))):
        if (dim := getattr(placement, "dim", None)) is not None and (ranks := weight.device_mesh.size(axis)) > 1:
            cuts.append((axis, dim, lengths[dim]))
            lengths[dim] = len(chunk_of(lengths[dim], weight.device_mesh.get_local_rank(axis), ranks))
    return cuts


def _gathered(own: Tensor, weight: Any) -> Tensor:
    for axis, dim, length in reversed(_cuts(weight)):
        group, rows = Group(weight.device_mesh.get_group(axis)), own.movedim(dim, 0)
        padding = rows.new_zeros(-(-length // group.size) - len(rows), *rows.shape[1:])
        own = group.all_gather(torch.cat([rows, padding]))[:length].movedim(0, dim).contiguous()
    return own
