"""A transformer block: a mixer and a feed-forward sublayer, each with its norms and its residual."""

from torch import Tensor

from sapwood._models.attention import Attention
from sapwood._models.config import LayerConfig
from sapwood._models.factory import ModuleFactory, NamedModule
from sapwood._models.mlp import MLP, FeedForward
from sapwood._models.moe import MoE
from sapwood._models.sublayer import LayerContext, Mixer, Sublayer, select


class Block(NamedModule):
    """Layer `number` of the model. It is the unit that is compiled, recomputed and sharded."""

    def __init__(self, make: ModuleFactory, number: int) -> None:
        super().__init__(make.config)
        self.number, self.layer = number, make.config.layers[number]
        self._add_with_norms(make, "attention", Attention(make.within("attention"), self.layer))
        self._add_with_norms(make, "mlp", _feed_forward(make.within("mlp"), self.layer))

    def _add_with_norms(self, make: ModuleFactory, role: str, sublayer: Sublayer) -> None:
        if "before" in self.config.norm_places:
            self.add(f"{role}_norm", make.norm(self.config.hidden_size))
        self.add(role, sublayer)
        if "after" in self.config.norm_places:
            self.add(f"{role}_after", make.norm(self.config.hidden_size))

    @property
    def sublayers(self) -> tuple[Mixer, FeedForward]:
        return self.child("attention"), self.child("mlp")

    @property
    def is_sparse(self) -> bool:
        return self.layer.moe is not None

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """hidden: [nodes, hidden_size]. With `rows`, only those nodes go on after the mixer."""
        hidden = select(rows, hidden) + self._mix(hidden, context, rows)
        mlp, normed = self.child("mlp"), self.normalize("mlp_norm", hidden)
        routing = mlp.routing(normed) if context.reports_routing and self.is_sparse else None
        return hidden + self.normalize("mlp_after", mlp(normed, select(rows, context.mlp_noise))), routing

    def _mix(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        mixed = self.child("attention")(self.normalize("attention_norm", hidden), context, rows)
        return self.normalize("attention_after", mixed)


def _feed_forward(make: ModuleFactory, layer: LayerConfig) -> FeedForward:
    return MoE(make, layer.moe) if layer.moe else MLP(make, make.config.intermediate_size)
