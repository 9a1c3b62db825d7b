"""The routers, which choose the experts for each token, or "node". A router trains only when all weights do.

A router may be given `replayed`: [nodes, top_k], the experts that sampling chose. It then only weighs those.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._forest import NOT_RECORDED
from sapwood._kernels.pointwise import rms_norm
from sapwood._models.config import ModelConfig, MoEConfig
from sapwood._models.nn.layers import ParameterHolder, meta_parameter

BALANCING_BIAS = "e_score_correction_bias"
STORED_BALANCING_BIASES = (BALANCING_BIAS, "expert_bias")  # the endings of its names in files


class Routing(NamedTuple):
    """A router's result: each node's probability for every expert, and its chosen experts with their weights."""

    probabilities: Tensor  # [nodes, experts]
    weights: Tensor  # [nodes, top_k]
    chosen: Tensor  # [nodes, top_k]


class Router(nn.Module):
    """The usual router, which chooses the experts with the highest softmax."""

    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__()
        self.moe = moe
        self._add_weights(config)

    def _add_weights(self, config: ModelConfig) -> None:
        self.weight = meta_parameter(self.moe.num_experts, config.hidden_size)
        self.bias = meta_parameter(self.moe.num_experts) if self.moe.biased else None

    @property
    def matrix(self) -> Tensor:
        """Returns the [experts, hidden_size] weight that makes the router's logits."""
        return self.weight

    def forward(self, x: Tensor, replayed: Tensor | None = None) -> Routing:
        """Chooses the experts for x: [nodes, hidden_size]."""
        logits = x @ self.weight.to(x.dtype).T
        if self.bias is not None:
            logits = logits + self.bias.to(x.dtype)
        return self._softmax_top_k(logits, replayed)

    def _softmax_top_k(self, logits: Tensor, replayed: Tensor | None) -> Routing:
        probabilities = logits.float().softmax(1)
        chosen = self._choose(probabilities.detach(), replayed)
        weights = probabilities.gather(1, chosen)
        if self.moe.normalized:
            weights = weights / weights.sum(1, keepdim=True)
        if self.moe.scale != 1:
            weights = weights * self.moe.scale
        return Routing(probabilities, weights, chosen)

    def _choose(self, scores: Tensor, replayed: Tensor | None) -> Tensor:
        """Returns the experts with the highest scores, within the best groups if there are groups to choose from."""
        num_groups, top_groups = self.moe.groups
        if top_groups < num_groups:
            by_group = scores.unflatten(1, (num_groups, -1))
            group_scores = by_group.topk(2).values.sum(2)
            best_groups = group_scores.topk(top_groups).indices
            groups = torch.arange(num_groups, device=scores.device)
            is_best = (best_groups[:, None] == groups[:, None]).any(2, keepdim=True)
            scores = by_group.masked_fill(~is_best, -torch.inf).flatten(1)
        chosen = scores.topk(self.moe.top_k).indices
        return chosen if replayed is None else _replayed_or(chosen, replayed)


class SigmoidRouter(Router):
    """DeepSeek-V3's router. It chooses within the best groups, by sigmoid scores plus a bias that balances the load."""

    def _add_weights(self, config: ModelConfig) -> None:
        super()._add_weights(config)
        self.register_buffer(BALANCING_BIAS, torch.zeros(self.moe.num_experts))

    def forward(self, x: Tensor, replayed: Tensor | None = None) -> Routing:
        """Chooses the experts for x: [nodes, hidden_size]. The bias changes the choice, but not the weights."""
        moe = self.moe
        scores = (x.float() @ self.weight.float().T).sigmoid()
        chosen = self._choose(scores.detach() + getattr(self, BALANCING_BIAS), replayed)
        weights = scores.gather(1, chosen)
        if moe.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + moe.normalizing_eps)
        return Routing(scores, weights * moe.scale, chosen)


class ScaledRouter(Router):
    """Gemma 4's router. It has a norm of its own, and a scale for each expert."""

    def _add_weights(self, config: ModelConfig) -> None:
        self._eps = config.norm.eps
        self.proj: Any = ParameterHolder("weight", self.moe.num_experts, config.hidden_size)
        self.scale = meta_parameter(config.hidden_size)
        self.per_expert_scale = meta_parameter(self.moe.num_experts)

    @property
    def matrix(self) -> Tensor:
        """Returns the [experts, hidden_size] weight that makes the router's logits."""
        return self.proj.weight

    def forward(self, x: Tensor, replayed: Tensor | None = None) -> Routing:
        """Chooses the experts for x: [nodes, hidden_size], which hasn't been normed."""
        normed = rms_norm(x, self.scale.float() * x.shape[1] ** -0.5, self._eps)
        logits = normed @ self.matrix.to(x.dtype).T
        probabilities, weights, chosen = self._softmax_top_k(logits, replayed)
        return Routing(probabilities, weights * self.per_expert_scale[chosen], chosen)


ROUTERS = {"softmax": Router, "sigmoid": SigmoidRouter, "scaled": ScaledRouter}


def _replayed_or(chosen: Tensor, replayed: Tensor) -> Tensor:
    """Returns the replayed experts, or the router's own at a node that sampling never computed."""
    return torch.where(replayed == NOT_RECORDED, chosen, replayed)


def empty_record(config: ModelConfig, tokens: int, device: torch.device) -> Tensor:
    """Returns room for some tokens' chosen experts, as [tokens, moe_layers, top_k] in the smallest dtype that does."""
    top_k = max((layer.moe.top_k for layer in config.layers if layer.moe), default=0)
    dtype = torch.uint8 if config.num_experts <= 2**8 else torch.int16
    return torch.empty(tokens, len(config.moe_layers), top_k, dtype=dtype, device=device)
