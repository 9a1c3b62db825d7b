"""Trades time for memory: activation checkpointing, MLPs that run in chunks, and offloading to the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from sapwood import _compat
from sapwood._models.causal_lm import CausalLM
from sapwood._runtime.pinned import Offloaded, OffloadPool

Forward = Callable[..., Any]
# The operations whose results selective checkpointing keeps.
_SAVED_OPS = _compat.MATMUL_AND_ATTENTION_OPS | {
    "sapwood::cpu_matmul",
    "sapwood::emulated_scaled_mm",
    "sapwood::flash_attention",
    "sapwood::grouped_matmul",
    "sapwood::matmul_plus",
    "sapwood::scaled_grouped_matmul",
    "sapwood::scan",
    "sapwood::tiled_attention",
}
_checkpoint = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def wrap_forward(module: nn.Module, wrap: Callable[[Forward], Forward]) -> None:
    """Replaces a module's `forward` with `wrap(forward)`.

    The wrapper runs inside the module's call, so that parameters keep their names and FSDP's hooks stay outside.
    """
    module.forward = wrap(module.forward)


def recompute_blocks(model: CausalLM, selective: bool) -> None:
    """Applies activation checkpointing to each block. If it is `selective`, matmuls' and attention's results stay."""
    policy = _selective_policy if selective else _full_policy
    context_fn = partial(create_selective_checkpoint_contexts, policy)

    def wrap(forward: Forward) -> Forward:
        def recomputed(*arguments: Any, **keywords: Any) -> Any:
            function = (lambda *positional: forward(*positional, **keywords)) if keywords else forward
            options: dict[str, Any] = {}
            # Without a policy, PyTorch 2.11's compiler keeps all that an `autograd.Function` saves.
            if selective or torch.compiler.is_compiling():
                options = {"context_fn": context_fn}
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

        return recomputed

    for block in model.blocks:
        wrap_forward(block, wrap)


def _selective_policy(_: object, operation: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operation.name() in _SAVED_OPS else CheckpointPolicy.PREFER_RECOMPUTE


def _full_policy(*arguments: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_RECOMPUTE


def chunk_mlps(model: CausalLM, rows: int, pieces: int | None) -> None:
    """Makes each MLP run on one chunk of the tokens at a time.

    Each chunk's wide activations are computed again when its turn comes, so only one chunk's ever exist. A chunk has
    that many `rows`, unless the number of `pieces` is given.
    """

    def split(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.tensor_split(pieces) if pieces else tensor.split(rows)

    def wrap(forward: Forward) -> Forward:
        def chunked(hidden: Tensor, *per_token: Tensor | None) -> Tensor:
            chunks = split(hidden)
            others = [[None] * len(chunks) if tensor is None else split(tensor) for tensor in per_token]
            return torch.cat([_checkpoint(forward, *chunk) for chunk in zip(chunks, *others, strict=True)])

        return chunked

    for block in model.blocks:
        for feed_forward in block.feed_forwards:
            wrap_forward(feed_forward, wrap)


def offload_block_inputs(model: CausalLM) -> None:
    """Makes each block keep its input on the host until the backward pass.

    It is for blocks that are recomputed in full, whose inputs are all that they save.
    """
    pool = OffloadPool()
    for block in model.blocks:
        wrap_forward(block, partial(_offloading_input, pool))


def _offloading_input(pool: OffloadPool, forward: Forward) -> Forward:
    """Wraps a block's `forward`, so that saved tensors with the shape of its input go to the host."""

    def offloading(hidden: Tensor, *rest: Any, **keywords: Any) -> Any:
        shape = hidden.shape  # a hook that held the tensor itself would keep it on the device

        def pack(tensor: Tensor) -> Any:
            return pool.to_host(tensor) if tensor.shape == shape else tensor

        def unpack(saved: Any) -> Tensor:
            return pool.from_host(saved) if isinstance(saved, Offloaded) else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(hidden, *rest, **keywords)

    return offloading
