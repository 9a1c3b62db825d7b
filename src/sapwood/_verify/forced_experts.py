"""Makes a transformers model's routers choose given experts, as the reference for `grpo.replay_experts`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sapwood._forest import Array


class ForcedExperts(TorchFunctionMode):
    """While one sequence runs forward in this context, each `topk` over the experts returns the given ones.

    Every family's router calls that once in each layer, and so does transformers' load-balancing loss after them.
    """

    def __init__(self, experts: Array, num_experts: int) -> None:
        """experts: [tokens, moe_layers, top_k], for the sequence's first tokens. The others keep their own choice."""
        super().__init__()
        self._by_layer = torch.from_numpy(experts).long().unbind(1)
        self._num_experts = num_experts
        self._calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._num_experts,):
            return result
        forced = self._by_layer[self._calls % len(self._by_layer)]
        self._calls += 1
        chosen = torch.cat([forced, result.indices[len(forced) :]])
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
