"""Expert parallelism. A rank has some of each layer's experts; tokens go to theirs and come back by all-to-all."""

from typing import Any

import torch
from torch import Tensor

from sapwood._kernels.grouped import Runs
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import ExpertSharding, RunExperts
from sapwood._parallel.collectives import Group
from sapwood._parallel.parts import distribute


class DividedExperts(ExpertSharding):
    """There is no capacity, so no token is dropped or padded. The host waits once a layer, to learn how many come."""

    def __init__(self, mesh: Any) -> None:
        self._group = Group(mesh.get_group())
        self.rank, self.ranks = self._group.rank, self._group.size

    def run(self, experts: RunExperts, rows: Tensor, runs: Runs, noise: Tensor | None) -> Tensor:
        leaving = runs.ends.diff(prepend=runs.ends.new_zeros(1)).view(self.ranks, -1)  # [ranks, each one's experts]
        arriving, own_experts = self._group.all_to_all(leaving), leaving.shape[1]
        sent, received = rows_by_rank(leaving, arriving)

        # Rows arrive by sender, and are needed by expert.
        numbers = torch.arange(own_experts, device=rows.device).repeat(self.ranks)
        wanted, order = numbers.repeat_interleave(arriving.flatten(), output_size=sum(received)).sort(stable=True)
        rows = self._group.all_to_all_unevenly(rows, sent, received).index_select(0, order)
        if noise is not None:
            noise = self._group.all_to_all_unevenly(noise, sent, received).index_select(0, order)

        results = experts(rows, Runs.of(wanted, own_experts, runs.is_fused), noise).index_select(0, order.argsort())
        return self._group.all_to_all_unevenly(results, received, sent)


def rows_by_rank(leaving: Tensor, arriving: Tensor) -> list[list[int]]:
    return torch.stack([leaving, arriving]).sum(2).tolist()


def apply_expert_parallel(model: CausalLM, mesh: Any) -> None:
    """Makes the experts' weights and adapters DTensors."""
    for module in (
        module for block in model.blocks if block.routed_experts for module in block.routed_experts.modules()
    ):
        for name, _ in list(module.named_parameters(recurse=False)):
            distribute(module, name, 0, mesh)
