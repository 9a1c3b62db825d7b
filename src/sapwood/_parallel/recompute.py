"""Trades time for memory: what the backward pass computes again, and what waits for it on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.lora import projections

Forward = Callable[..., Any]
_KEPT = {
    "aten::mm",
    "aten::_scaled_mm",
    "sapwood::grouped_matmul",
    "sapwood::product_plus",
    "mkldnn::_linear_pointwise",
    "sapwood::tiled_attention",
    "torch_attn::_varlen_attn",
    "flex_attention",
}
_checkpoint = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def wrap_blocks(model: Model, wrap: Callable[[Forward], Forward]) -> None:
    """Inside the module's call, so that names stay as they are and FSDP's hooks stay outside."""
    for block in model.blocks:
        block.forward = wrap(block.forward)


def recompute_blocks(model: Model, selective: bool) -> None:
    options: dict[str, Any] = (
        {"context_fn": partial(create_selective_checkpoint_contexts, _keep_the_costly)} if selective else {}
    )
    for projection in projections(model).values():
        projection.in_place = not selective

    def wrap(forward: Forward) -> Forward:
        def recomputed(*arguments: Any, **keywords: Any) -> Any:
            call = (lambda *given: forward(*given, **keywords)) if keywords else forward
            return checkpoint(call, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

        return recomputed

    wrap_blocks(model, wrap)


def _keep_the_costly(_: object, operation: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operation.name() in _KEPT else CheckpointPolicy.PREFER_RECOMPUTE


def chunk_mlps(model: Decoder, rows: int) -> None:
    """Each chunk's wide activations are computed again when its turn comes, so only one chunk's ever exist."""

    def wrap(forward: Forward) -> Forward:
        def chunked(hidden: Tensor, noise: Tensor | None) -> Tensor:
            chunks = hidden.split(rows)
            noises = [None] * len(chunks) if noise is None else noise.split(rows)
            return torch.cat([_checkpoint(forward, *chunk) for chunk in zip(chunks, noises, strict=True)])

        return chunked

    for block in model.blocks:
        block.mlp.forward = wrap(block.mlp.forward)


def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    room = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return room.copy_(tensor, non_blocking=tensor.is_cuda), tensor.device


def from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)


def offloading_input(forward: Forward) -> Forward:
    """For a block that is recomputed in full, whose input is all that it saves."""

    def offloading(hidden: Tensor, *rest: Any, **keywords: Any) -> Any:
        shape = hidden.shape  # a hook that held the tensor itself would keep it on the device

        def pack(tensor: Tensor) -> Any:
            return to_host(tensor) if tensor.shape == shape else tensor

        def unpack(saved: Any) -> Tensor:
            return from_host(saved) if isinstance(saved, tuple) else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(hidden, *rest, **keywords)

    return offloading
