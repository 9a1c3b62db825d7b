"""Speed and memory, measured with a clock and arithmetic."""

import time
from typing import Any

import torch

from sapwood._data.steps import Step
from sapwood._forest import Forest
from sapwood._plan.flops import Flops
from sapwood._plan.plan import Plan
from sapwood._training.device import peak_memory


class Meter:
    def __init__(self, flops: Flops, plan: Plan, device: torch.device) -> None:
        self._flops, self._peak, self._device = flops, plan.hardware.peak(plan.precision), device
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def read(self, step: Step, forests: list[Forest]) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        rate = sum(map(self._flops.of_forest, forests)) / seconds
        return {
            "examples": len(step.examples),
            "tokens": step.tokens,
            "computed_tokens": sum(forest.computed for forest in forests),
            "target_tokens": step.targets,
            "seconds": seconds,
            "tokens_per_second_per_device": step.tokens / seconds,
            "tflops_per_device": rate / 1e12,
            "mfu": rate / self._peak if self._peak else None,
            "peak_memory_bytes": peak_memory(self._device),
        }
