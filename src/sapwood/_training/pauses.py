"""Lets other work run on the training thread between a model's blocks, in the forward and the backward pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sapwood._models.causal_lm import CausalLM


def pause_between_blocks(model: CausalLM, other_work: Callable[[], None]) -> None:
    """Has each pass that computes a gradient call `other_work` after every block, and before its backward pass."""

    def after_block(_: nn.Module, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            other_work()
            hidden.register_hook(lambda _: other_work())

    for block in model.blocks:
        block.register_forward_hook(after_block)
