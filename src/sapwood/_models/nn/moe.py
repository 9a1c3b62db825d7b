"""The mixture-of-experts sublayer: a router, the routed experts, and perhaps a shared expert.

A "stack" is one projection of all the routed experts, held as one weight. A "node" is a token of the microbatch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood._kernels.pointwise import clamped_gate
from sapwood._models.config import MoEConfig
from sapwood._models.nn.experts import StackedProjection, run_experts
from sapwood._models.nn.factory import ModuleFactory, NamedModule
from sapwood._models.nn.layers import ParameterHolder, Projection
from sapwood._models.nn.mlp import MLP, FeedForward, activate
from sapwood._models.nn.routers import ROUTERS
from sapwood._models.nn.sublayer import MIXTURES, ActivePath


class Experts(NamedModule):
    """Holds the routed experts' stacked projections, with the down projection last."""

    def __init__(self, factory: ModuleFactory, moe: MoEConfig, is_split: bool) -> None:
        super().__init__(factory.config)
        input_size = moe.latent_size or factory.config.hidden_size
        inner_size = moe.intermediate_size
        for role in moe.projections:
            outputs = 2 * inner_size if role == "gate_up" else inner_size
            self.add(f"expert_{role}", factory.stack(f"expert_{role}", moe, input_size, outputs, "colwise", is_split))
        self.add("expert_down", factory.stack("expert_down", moe, inner_size, input_size, "rowwise", is_split))

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function that needs the stacks, between this module's hooks: FSDP's, if they are sharded apart."""
        return function(*arguments)


class _SharedExpertInSteps:
    """Runs the shared expert in two steps, one beside each direction of the routed experts' exchange."""

    output: Tensor

    def __init__(self, mlp: MLP, hidden: Tensor, noise: Tensor | None) -> None:
        self._mlp = mlp
        self._activations = hidden
        self._noise = noise

    def project_up(self) -> None:
        """Runs the input projections and the activation function."""
        self._activations = self._mlp.inner_activations(self._activations, self._noise)

    def project_down(self) -> None:
        """Runs the down projection, which gives `output`."""
        self.output = self._mlp.child("down")(self._activations, self._noise)


class MoE(FeedForward):
    """A mixture of experts. Tensor parallelism splits the experts only if their gate and up projections are apart."""

    def __init__(self, factory: ModuleFactory, moe: MoEConfig) -> None:
        is_splittable = moe.projections != ("gate_up",) and not moe.latent_size
        super().__init__(factory, MIXTURES if is_splittable else None)
        config = factory.config
        self.moe = moe
        self._execution = factory.execution
        self.add("router", ROUTERS[moe.router](config, moe))
        if self.takes_unnormed_input:
            self.add("experts_norm", factory.norm(config.hidden_size))
        self.add("experts", Experts(factory.within("experts"), moe, self.is_split))
        if moe.latent_size:
            bias = "mlp" in config.biased
            self.add("to_latent", factory.projection("to_latent", config.hidden_size, moe.latent_size, bias))
            self.add("from_latent", factory.projection("from_latent", moe.latent_size, config.hidden_size, bias))
        if moe.shared_size:
            self.add("shared_experts", MLP(factory.within("shared_experts"), moe.shared_size, self.splits_with))
        if moe.gates_shared:
            self.add("shared_expert_gate", ParameterHolder("weight", 1, config.hidden_size))

    @property
    def takes_unnormed_input(self) -> bool:
        """Returns whether the input is the residual itself, because the router and the experts each have a norm."""
        return self.moe.router == "scaled"

    @property
    def stacks(self) -> list[StackedProjection]:
        """Returns the routed experts' stacked projections, with the down projection last."""
        return list(self.child("experts").children())

    @property
    def _shared_expert(self) -> MLP | None:
        return self.child("shared_experts") if self.moe.shared_size else None

    @property
    def colwise(self) -> list[Projection]:
        """Returns the input projections of the routed experts and of the shared expert."""
        projections: list[Projection] = list(self.stacks[:-1])
        if self._shared_expert is not None:
            projections.extend(self._shared_expert.colwise)
        return projections

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the last projection on the routed experts' path, and the shared expert's."""
        last = self.child("from_latent") if self.moe.latent_size else self.stacks[-1]
        projections = [last]
        if self._shared_expert is not None:
            projections.append(self._shared_expert.rowwise[0])
        return projections

    @property
    def active_paths(self) -> list[ActivePath]:
        """Returns the projections that one node goes through: its experts', the latent ones, and the shared ones."""
        paths = [ActivePath(self.stacks[:-1], self.stacks[-1], self.moe.top_k)]
        if self.moe.latent_size:
            paths.append(ActivePath([self.child("to_latent")], self.child("from_latent")))
        if self._shared_expert is not None:
            paths.append(self._shared_expert.active_paths[0])
        return paths

    def can_split(self, ranks: int) -> bool:
        """Returns whether tensor parallelism can divide every expert among this many ranks."""
        if self.moe.intermediate_size < ranks**2:
            return False
        return self._shared_expert is None or self._shared_expert.can_split(ranks)

    def forward(
        self, hidden: Tensor, noise: Tensor | None, replayed: Tensor | None = None, record: Tensor | None = None
    ) -> Tensor:
        """Returns the mixture's output for hidden: [nodes, hidden_size]. noise: [nodes], while LoRA dropout is on.

        The nodes go to the `replayed` experts if those are given. Their experts are written to `record` if that is.
        Both are [nodes, top_k].
        """
        moe = self.moe
        _, weights, chosen = self.child("router")(hidden, replayed)
        if record is not None:
            record.copy_(chosen)
        if moe.latent_size:
            expert_inputs = self.child("to_latent")(hidden, noise)
        else:
            expert_inputs = self.normalize("experts_norm", hidden)
        shared_steps = None
        other_work = None
        if moe.shared_size and self._execution.experts.overlaps:
            shared_steps = _SharedExpertInSteps(self.child("shared_experts"), hidden, noise)
            other_work = (shared_steps.project_up, shared_steps.project_down)
        output = run_experts(
            expert_inputs, weights, chosen, self.stacks, self._activate, noise, self._execution, other_work
        )
        if moe.latent_size:
            output = self.child("from_latent")(output, noise)
        if not moe.shared_size:
            return output

        shared_output = shared_steps.output if shared_steps else self.child("shared_experts")(hidden, noise)
        if moe.gates_shared:
            gate_weight = self.child("shared_expert_gate").weight.to(hidden.dtype)
            shared_gate = (hidden @ gate_weight.T).sigmoid()
            return output.addcmul(shared_output, shared_gate)
        return output + shared_output

    def _activate(self, parts: list[Tensor]) -> Tensor:
        """Returns the routed experts' inner activations, given the outputs of their input projections."""
        if self.moe.clamp:
            gates, values = parts[0].unflatten(1, (-1, 2)).unbind(2)
            return clamped_gate(gates, values, *self.moe.clamp)
        return activate(parts, self.moe.projections, self.config.activation)

    def routing(self, hidden: Tensor, replayed: Tensor | None) -> Tensor:
        """Runs the router, and returns [nodes, 2, experts]: each expert's probability, and whether it was chosen."""
        probabilities, _, chosen = self.child("router")(hidden, replayed)
        is_chosen = torch.zeros_like(probabilities).scatter(1, chosen, 1.0)
        return torch.stack([probabilities, is_chosen], dim=1)

    def flops_in(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs in the input projections, the router and the shared expert's gate."""
        router_weight = self.child("router").matrix
        outputs = self.moe.num_experts + int(self.moe.gates_shared)
        matmuls = 1 + int(needs_grad) + int(router_weight.requires_grad)
        return super().flops_in(needs_grad) + 2 * outputs * router_weight.shape[1] * matmuls

    def _routing_memory(self, input_bytes: float) -> tuple[float, float]:
        """Returns the saved and working bytes for the router's input, and the experts' outputs before their sum."""
        saved = input_bytes * (1 + self.moe.top_k)
        working = 2 * input_bytes * self.moe.top_k
        return saved, working
