"""Runs the routed experts of a mixture as grouped matmuls.

A "stack" is one projection of all the experts, held as one weight whose first dimension is the expert. A "node" is a
token of the microbatch, and becomes one row for each expert that it is routed to.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sapwood._kernels.fake_quantize import Update
from sapwood._kernels.grouped import Runs, grouped_linear
from sapwood._kernels.grouped_fp8 import fp8_grouped_linear
from sapwood._kernels.linear import dropout_mask
from sapwood._kernels.matmul import Matmuls, local
from sapwood._kernels.permute import permute_rows
from sapwood._models.config import ExpertFiles, MoEConfig
from sapwood._models.execution import Execution, OtherWork
from sapwood._models.nn.layers import AdapterConfig, Projection, ProjectionShard, Storage, salt_of
from sapwood._models.nn.lora import name_for_expert

_PLAIN_MATMULS = Matmuls()


class StackedProjection(Projection):
    """The same projection of every expert. Its LoRA adapters are stacked too, for those experts that have one."""

    def __init__(
        self,
        experts: int,
        inputs: int,
        outputs: int,
        bias: bool,
        files: ExpertFiles,
        adapter: AdapterConfig | None,
        storage: Storage | None = None,
        shard: ProjectionShard | None = None,
        is_a_parameter_in_peft: bool = True,
        names_apart: tuple[str, str, str] = MoEConfig.names_apart,
    ) -> None:
        super().__init__(inputs, outputs, bias, False, adapter, storage, shard, stack=(experts,))
        self.is_grouped_in_fp8 = storage is not None and storage.is_grouped_in_fp8
        self.files = files
        self.names_apart = names_apart
        self.adapted = adapter.experts if adapter else ()  # the numbers of the experts that have an adapter
        self.is_a_parameter_in_peft = is_a_parameter_in_peft
        self.is_partly_adapted = 0 < len(self.adapted) < experts
        if self.is_partly_adapted:
            self.adapted_places: Tensor = nn.Buffer(torch.tensor(self.adapted), persistent=False)
        if adapter and adapter.dropout:
            salts = [salt_of(name_for_expert(adapter.name, number)) for number in range(experts)]
            self.salt = torch.stack(salts)

    def forward(self, x: Tensor, runs: Runs, noise: Tensor | None) -> Tensor:  # type: ignore[override]
        """Applies each row's expert to x: [rows, inputs], which is sorted by expert as `runs` describes.

        noise: [rows], while LoRA dropout is on.
        """
        linear: Callable[..., Tensor] = fp8_grouped_linear if self.is_grouped_in_fp8 else grouped_linear
        y = linear(x, runs, self._in_use(local(self.weight), x.dtype), self.matmuls)
        if self.rank and self.rounding:
            if torch.is_grad_enabled():  # the rounded weight holds the adapters' update, so they only take a gradient
                lora_output = self._lora_output(x.detach(), runs, noise)
                y = y + (lora_output - lora_output.detach())
        elif self.rank:
            y = y + self._lora_output(x, runs, noise)
        if self.is_dora:
            factors = self._expand_to_all_experts(self.dora_factors(), fill_value=1)
            y = y * factors.index_select(0, runs.experts).to(y.dtype)
        if self.bias is None:
            return y
        bias = (local(self.bias) * self.shard.bias_share).to(y.dtype)
        return y + bias.index_select(0, runs.experts)

    def _lora_output(self, x: Tensor, runs: Runs, noise: Tensor | None) -> Tensor:
        """Returns what the adapters add to the output."""
        lora_a, lora_b, scale = self._update()
        if noise is not None:
            salts = self.salt[self.shard.experts.start + runs.experts, None] + self.shard.inputs.start
            x = x * dropout_mask(noise, salts, x.shape[1], self.dropout)
            scale = scale / (1 - self.dropout)
        low_rank = grouped_linear(x, runs, lora_a, _PLAIN_MATMULS) * scale
        return grouped_linear(low_rank, runs, lora_b, _PLAIN_MATMULS)

    def _update(self) -> Update:
        """Returns what the adapters add to the weight, which is zero for the experts that have none."""
        lora_a, lora_b, scale = super()._update()
        return Update(self._expand_to_all_experts(lora_a), self._expand_to_all_experts(lora_b), scale)

    def _expand_to_all_experts(self, adapted: Tensor, fill_value: int = 0) -> Tensor:
        """Expands [adapted experts, ...] to [experts, ...], with `fill_value` for the experts that have no adapter."""
        if not self.is_partly_adapted:
            return adapted
        filled = adapted.new_full((*self.stack, *adapted.shape[1:]), fill_value)
        return filled.index_copy(0, self.adapted_places, adapted)

    def matrix(self) -> Tensor:
        """Returns the base weights of the experts that have an adapter."""
        weight = local(self.weight)
        return weight[self.adapted_places] if self.is_partly_adapted else weight


def run_experts(
    hidden: Tensor,
    weights: Tensor,
    chosen: Tensor,
    projections: Sequence[StackedProjection],
    activate: Callable[[list[Tensor]], Tensor],
    noise: Tensor | None,
    execution: Execution,
    other_work: OtherWork | None = None,
) -> Tensor:
    """Returns the weighted sum of the outputs of each node's chosen experts. No node is ever dropped.

    hidden: [nodes, features]; weights and chosen: [nodes, top_k]. The last of `projections` is the down projection, and
    `activate` makes its input from the outputs of the others. `other_work` is for an exchange of tokens that overlaps.
    """
    *in_projections, out_projection = projections
    top_k = chosen.shape[1]

    def local_experts(rows: Tensor, runs: Runs, noise: Tensor | None) -> Tensor:
        activations = activate([projection(rows, runs, noise) for projection in in_projections])
        return out_projection(activations, runs, noise)

    sorted_experts, order = chosen.flatten().sort(stable=True)
    inverse_order = order.argsort()
    runs = Runs.of(sorted_experts, out_projection.stack[0], execution.grouped_experts)
    if noise is not None:
        noise = noise.index_select(0, order // top_k)
    outputs = execution.experts.run(
        local_experts, permute_rows(hidden, order, inverse_order, top_k), runs, noise, other_work
    )
    outputs_by_node = permute_rows(outputs, inverse_order, order).view(len(hidden), top_k, hidden.shape[1])
    return (outputs_by_node * weights[..., None].to(hidden.dtype)).sum(1)
