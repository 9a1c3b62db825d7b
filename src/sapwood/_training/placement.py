"""Everything that is done to a model written for one device, in order, and then its weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._kernels import attention
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.logprobs import score_chunk
from sapwood._model import formats
from sapwood._model.blocks import Mixture
from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.weights import Weights, fill
from sapwood._parallel import recompute
from sapwood._parallel.context import divide_nodes
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.shard import Sharding


def place(model: Model, weights: Weights, config: Config, plan: Plan, mesh: Mesh, compiler: Compiler) -> Sharding:
    """The model must still be on the meta device."""
    if isinstance(model, Decoder):
        weights = _tune(model, weights, config, plan, mesh)
        _recompute_and_compile(model, plan, compiler)
    elif plan.recompute != "none":
        recompute.recompute_blocks(model, selective=plan.recompute == "selective")
    if plan.offloads("activations"):
        recompute.wrap_blocks(model, recompute.offloading_input)
    sharding = Sharding(model, mesh, plan.keep_gathered)
    with mesh.world.together():
        fill(model, weights, mesh.world.device, region_of)
    for mixture in model.modules():
        if isinstance(mixture, Mixture) and plan.grouped_experts:
            mixture.group(can_move=lambda weight: not sharding.gathers(weight))
    return sharding


def _tune(model: Decoder, weights: Weights, config: Config, plan: Plan, mesh: Mesh) -> Weights:
    """What only our own decoder can be given."""
    layout, device = plan.layout, mesh.world.device
    splits = model.splits(layout.tensor, config.is_quantized)
    if plan.attention == "flash":
        model.prepare_attention = partial(attention.prepare, model.flash_kernel)
    with mesh.world.together():
        if config.is_quantized:
            weights = formats.use_nf4(model, weights, device)
        elif plan.is_fp8:
            weights = formats.use_fp8(model, weights, device, plan.precision == "fp8_rowwise", layout.tensor)
    model.lm_head.settings = replace(model.lm_head.settings, chunk=plan.logit_chunk)
    if mesh.tensor is not None:
        from sapwood._parallel.tensor import split_tensors

        split_tensors(model, mesh.tensor, splits)
    if layout.per_forest > 1:
        divide_nodes(model, mesh, splits)
    return weights


def _recompute_and_compile(model: Decoder, plan: Plan, compiler: Compiler) -> None:
    """A whole block is one graph, its recomputation included. A graph can't hold a varying number of MLP chunks, so
    with those each sublayer is a graph of its own."""
    blocks = [block for block in model.blocks if plan.compile and (plan.grouped_experts or not block.is_sparse)]
    if plan.mlp_chunk:
        for block in blocks:
            for sublayer in block.sublayers:
                sublayer.forward = _compiled(sublayer, compiler)
        recompute.chunk_mlps(model, plan.mlp_chunk)
    if plan.recompute != "none":
        recompute.recompute_blocks(model, selective=plan.recompute == "selective")
    if not plan.mlp_chunk:
        for block in blocks:
            block.forward = _compiled(block, compiler)
    if plan.compile:
        model.row_multiple = 128
    if plan.compile_loss:
        model.lm_head.settings = replace(model.lm_head.settings, compiled=compiler(score_chunk, fixed=[1]))


def _compiled(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    compiled, trains = compiler(module.forward), any(weight.requires_grad for weight in module.parameters())

    def forward(hidden: Tensor, *rest: Any) -> Any:
        if trains and torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # the first block then shares the others' graph
        return compiled(hidden, *rest)

    return forward
