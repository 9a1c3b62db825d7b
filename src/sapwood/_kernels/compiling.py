"""`torch.compile`, with a way back."""

from collections.abc import Callable
from typing import Any

import torch

from sapwood._console import warn
from sapwood._errors import first_line


class Compiler:
    """Compiles whole graphs only, so that a failure comes before anything has run and eager code can take over."""

    def __init__(self) -> None:
        from torch._functorch import config

        self.has_failed = False
        config.force_non_lazy_backward_lowering = True  # or the backward pass would fail later, with no way back
        # Graphs differ by the kind of layer and of forest, and between training and evaluation.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)

    def __call__(self, function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
        failures = torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit

        def call(*arguments: Any) -> Any:
            if not self.has_failed:
                try:
                    return compiled(*arguments)
                except failures as error:
                    self.has_failed = True
                    warn(f"torch.compile failed, so the run goes on without it: {first_line(error)[:200]}")
            return function(*arguments)

        return call
