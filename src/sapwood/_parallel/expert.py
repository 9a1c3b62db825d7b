"""Expert parallelism. A rank has some of each layer's experts; tokens go to theirs and come back by all-to-all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood._kernels.grouped import Runs
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import ExpertSharding, OtherWork, RunExperts
from sapwood._parallel.collectives import Group
from sapwood._parallel.parts import distribute


class DividedExperts(ExpertSharding):
    """Dispatches tokens to the ranks that have their experts, and brings the results back.

    There is no capacity, so no token is dropped or padded. The host waits once a layer, to learn how many come.
    """

    def __init__(self, mesh: Any, overlaps: bool) -> None:
        self.overlaps = overlaps
        self._group = Group(mesh.get_group())
        self.rank = self._group.rank
        self.ranks = self._group.size

    def run(
        self, experts: RunExperts, rows: Tensor, runs: Runs, noise: Tensor | None, other_work: OtherWork | None
    ) -> Tensor:
        """Returns each row's result from its expert, on whichever rank that is.

        `rows` are sorted by expert, and `runs` says where each expert's rows end. `noise` is dropout's, for each row.
        `experts` runs this rank's experts, which it numbers from zero. `other_work` runs while the rows travel.
        """
        during_dispatch, during_combine = other_work or (None, None)

        # Both are [ranks, local experts]: how many rows go to each expert, and how many come from each rank.
        send_counts = runs.ends.diff(prepend=runs.ends.new_zeros(1)).view(self.ranks, -1)
        receive_counts = self._group.all_to_all(send_counts)
        num_local_experts = send_counts.shape[1]
        sent, received = rows_by_rank(send_counts, receive_counts)

        # Rows arrive by sender, and are needed by expert.
        expert_ids = torch.arange(num_local_experts, device=rows.device).repeat(self.ranks)
        expert_ids = expert_ids.repeat_interleave(receive_counts.flatten(), output_size=sum(received))
        expert_ids, order = expert_ids.sort(stable=True)
        if noise is not None:
            noise = self._group.all_to_all_unevenly(noise, sent, received).index_select(0, order)
        rows = self._exchange(rows, sent, received, during_dispatch).index_select(0, order)

        results = experts(rows, Runs.of(expert_ids, num_local_experts, runs.is_fused), noise)
        results = results.index_select(0, order.argsort())
        return self._exchange(results, received, sent, during_combine)

    def _exchange(
        self, rows: Tensor, sent: list[int], received: list[int], meanwhile: Callable[[], None] | None
    ) -> Tensor:
        """Returns the rows that an uneven all-to-all brings, and calls `meanwhile` between its launch and its wait."""
        if meanwhile is None:
            return self._group.all_to_all_unevenly(rows, sent, received)
        transfer = self._group.start_all_to_all_unevenly(rows, sent, received)
        try:
            meanwhile()
        finally:
            rows = transfer.wait()
        return rows


def rows_by_rank(send_counts: Tensor, receive_counts: Tensor) -> list[list[int]]:
    """Returns how many rows go to each rank, and how many come from each. This is where the host waits."""
    return torch.stack([send_counts, receive_counts]).sum(2).tolist()


def apply_expert_parallel(model: CausalLM, mesh: Any) -> None:
    """Turns the experts' weights and adapters into DTensors that are sharded by expert."""
    for block in model.blocks:
        if not block.routed_experts:
            continue
        for module in block.routed_experts.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                distribute(module, name, 0, mesh)
