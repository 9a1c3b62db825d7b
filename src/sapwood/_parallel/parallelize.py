"""Builds a stage of a model, and applies a plan: tensor and expert parallelism, recomputation, compilation, FSDP."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._kernels.compiling import Compiler, Function
from sapwood._kernels.logprobs import HeadConfig, score_chunk
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import DTYPES, Execution, ExpertSharding, ForestSharding, Stage, TensorShard
from sapwood._models.feature_cache import FeatureCache
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.loading import load_weights
from sapwood._parallel import recompute
from sapwood._parallel.collectives import Group
from sapwood._parallel.context import DividedForests
from sapwood._parallel.expert import DividedExperts, apply_expert_parallel
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.parts import region_of
from sapwood._parallel.shard import Sharding
from sapwood._parallel.tensor import apply_tensor_parallel
from sapwood._plan.plan import Plan

_COMPILED_ROW_MULTIPLE = 128


class ParallelModel(NamedTuple):
    """One stage of a model with its weights, and the FSDP sharding of them."""

    model: CausalLM
    sharding: Sharding


def parallelize(
    spec: ModelSpec,
    weights: TensorSource,
    plan: Plan,
    mesh: Mesh,
    compiler: Compiler,
    stage: Stage,
) -> ParallelModel:
    """Builds one pipeline stage of a model as the plan says, and loads its weights.

    Every rank calls it, and reads only its own part of the weights.
    """
    with mesh.world.sync_errors():
        model = spec.build(_execution(spec, plan, mesh, compiler, stage))
    if mesh.expert is not None:
        apply_expert_parallel(model, mesh.expert)
    _recompute_and_compile(model, plan, compiler)
    if mesh.tensor is not None:  # its collectives go around a sublayer's chunks, and around a graph of one sublayer
        apply_tensor_parallel(model, mesh.tensor, plan.overlaps_tensor)
    if plan.offloads("activations"):
        recompute.offload_block_inputs(model)
    sharding = Sharding(model, mesh, plan.keep_gathered)
    with mesh.world.sync_errors():
        load_weights(model, weights, region_of)
    if plan.gathers_fp8 and plan.precision == "fp8":
        sharding.gather_in_fp8()
    return ParallelModel(model, sharding)


def _execution(spec: ModelSpec, plan: Plan, mesh: Mesh, compiler: Compiler, stage: Stage) -> Execution:
    """Translates a plan into the argument with which the model's constructor builds this rank's stage."""
    layout = plan.layout
    divides_experts = layout.expert > 1 and spec.meta_model.config.has_experts  # a teacher may have none
    splits = spec.meta_model.splits(layout.tensor, WEIGHT_FORMATS[plan.weight_format], divides_experts)
    tensor = TensorShard(mesh.tensor_rank, layout.tensor, splits)
    head = HeadConfig(
        chunk=plan.logit_chunk,
        all_reduce=None if mesh.tensor is None else Group(mesh.tensor.get_group()).all_reduce,
        compiled=compiler(score_chunk, fixed=[1]) if plan.compile_loss else None,
    )
    cache = plan.feature_cache
    return Execution(
        dtype=DTYPES[plan.dtype],
        trained_dtype=DTYPES[plan.trained_dtype],
        device=mesh.world.device,
        weight_format=plan.weight_format,
        keeps_rounded=plan.keeps_rounded,
        gathers_frozen_weights=plan.gathers_frozen_weights,
        fused_attention=plan.attention == "flash",
        fused_recurrence=plan.fused_recurrence,
        grouped_experts=plan.grouped_experts,
        fp8_experts=plan.fp8_experts,
        lora_in_place=plan.recompute != "selective",
        row_multiple=_COMPILED_ROW_MULTIPLE if plan.compile else 1,
        recomputes_tower=plan.recompute != "none",
        feature_cache=FeatureCache(cache.folder, cache.max_bytes) if cache else None,
        head=head,
        tensor=tensor,
        forests=DividedForests(mesh, tensor) if layout.ranks_per_forest > 1 else ForestSharding(),
        experts=DividedExperts(mesh.expert, plan.overlaps_experts) if divides_experts else ExpertSharding(),
        stage=stage,
    )


def _recompute_and_compile(model: CausalLM, plan: Plan, compiler: Compiler) -> None:
    """Applies MLP chunking, activation checkpointing and compilation to the blocks.

    A whole block is one graph, its recomputation included. But a graph can't hold a varying number of MLP chunks, nor
    the wait in an exchange of tokens between experts' ranks. With those, each other sublayer is a graph of its own.
    So is each stack of experts in FP8, whose casts would otherwise take longer than its matmuls.
    """
    compile_function = partial(compiler, keeps_order=plan.overlaps_tensor)
    exchanges_tokens = model.execution.experts.ranks > 1
    whole_blocks = []
    if plan.compile:
        for block in model.blocks:
            if plan.mlp_chunk or (exchanges_tokens and block.routed_experts):
                for sublayer in block.sublayers:
                    waits_for_tokens = exchanges_tokens and block.routed_experts in sublayer.children()
                    if not waits_for_tokens:
                        _compile(sublayer, compile_function)
                    elif plan.is_fp8 and plan.fp8_experts:
                        for stack in block.routed_experts.children():
                            _compile(stack, compile_function)
            else:
                whole_blocks.append(block)

    if plan.mlp_chunk:
        recompute.chunk_mlps(model, plan.mlp_chunk, plan.mlp_pieces)
    if plan.recompute != "none":
        recompute.recompute_blocks(model, selective=plan.recompute == "selective")
    for block in whole_blocks:
        _compile(block, compile_function)


def _compile(module: nn.Module, compile_function: Callable[[Function], Function]) -> None:
    """Compiles a module's `forward`, whose first argument is the hidden states."""
    trains = any(weight.requires_grad for weight in module.parameters())

    def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = compile_function(forward)

        def call(hidden: Tensor, *rest: Any) -> Any:
            if trains and torch.is_grad_enabled() and not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_()  # the first block then shares the others' graph
            return compiled(hidden, *rest)

        return call

    recompute.wrap_forward(module, wrap)
