"""Builds a model for a plan, and applies the layout to it: tensor parallelism, recomputation, compilation, sharding."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._config.plan import Plan
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.logprobs import HeadConfig, score_chunk
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import DTYPES, Execution, ForestSharding, TensorShard
from sapwood._models.loading import load_weights
from sapwood._models.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._parallel import recompute
from sapwood._parallel.collectives import Group
from sapwood._parallel.context import DividedForests
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.shard import Sharding

_COMPILED_ROW_MULTIPLE = 128


class ParallelModel(NamedTuple):
    """A model with its weights, on its devices."""

    model: CausalLM
    sharding: Sharding


def parallelize(
    spec: ModelSpec,
    weights: TensorSource,
    plan: Plan,
    mesh: Mesh,
    compiler: Compiler,
    layers: Iterable[int] | None = None,
) -> ParallelModel:
    """Every rank calls it, and reads only its own part of the weights. With `layers`, the model has only those."""
    with mesh.world.sync_errors():
        model = spec.build(_execution(spec, plan, mesh, compiler), layers)
    if mesh.tensor is not None:
        from sapwood._parallel.tensor import apply_tensor_parallel  # importing DTensor takes a second

        apply_tensor_parallel(model, mesh.tensor)
    _recompute_and_compile(model, plan, compiler)
    if plan.offloads("activations"):
        recompute.offload_block_inputs(model)
    sharding = Sharding(model, mesh, plan.keep_gathered)
    with mesh.world.sync_errors():
        load_weights(model, weights, region_of)
    return ParallelModel(model, sharding)


def _execution(spec: ModelSpec, plan: Plan, mesh: Mesh, compiler: Compiler) -> Execution:
    layout = plan.layout
    tensor = TensorShard(mesh.tensor_rank, layout.tensor, *spec.meta_model.splits(layout.tensor, plan.is_nf4))
    head = HeadConfig(
        chunk=plan.logit_chunk,
        all_reduce=None if mesh.tensor is None else Group(mesh.tensor.get_group()).all_reduce,
        compiled=compiler(score_chunk, fixed=[1]) if plan.compile_loss else None,
    )
    return Execution(
        dtype=DTYPES[plan.dtype],
        trained_dtype=DTYPES[plan.trained_dtype],
        device=mesh.world.device,
        projection_format="nf4" if plan.is_nf4 else plan.precision if plan.is_fp8 else None,
        fused_attention=plan.attention == "flash",
        fused_recurrence=plan.fused_recurrence,
        grouped_experts=plan.grouped_experts,
        lora_in_place=plan.recompute != "selective",
        prunes_last_block=layout.tensor == 1,  # the nodes that predict aren't spread evenly over tensor ranks
        row_multiple=_COMPILED_ROW_MULTIPLE if plan.compile else 1,
        head=head,
        tensor=tensor,
        forests=DividedForests(mesh, tensor) if layout.ranks_per_forest > 1 else ForestSharding(),
    )


def _recompute_and_compile(model: CausalLM, plan: Plan, compiler: Compiler) -> None:
    """A whole block is one graph, its recomputation included.

    A graph can't hold a varying number of MLP chunks, so with those each sublayer is a graph of its own.
    """
    compiled = model.blocks if plan.compile else []
    if plan.mlp_chunk:
        for sublayer in (sublayer for block in compiled for sublayer in block.sublayers):
            _compile(sublayer, compiler)
        recompute.chunk_mlps(model, plan.mlp_chunk)
    if plan.recompute != "none":
        recompute.recompute_blocks(model, selective=plan.recompute == "selective")
    if not plan.mlp_chunk:
        for block in compiled:
            _compile(block, compiler)


def _compile(module: nn.Module, compiler: Compiler) -> None:
    trains = any(weight.requires_grad for weight in module.parameters())

    def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = compiler(forward)

        def call(hidden: Tensor, *rest: Any) -> Any:
            if trains and torch.is_grad_enabled() and not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_()  # the first block then shares the others' graph
            return compiled(hidden, *rest)

        return call

    recompute.wrap_forward(module, wrap)
