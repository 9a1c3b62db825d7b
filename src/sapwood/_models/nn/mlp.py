"""The dense MLP, with a gate or without, and the memory estimate that it shares with mixtures of experts."""

from torch import Tensor

from sapwood._kernels.pointwise import ACTIVATIONS, gate, gate_halves
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.fusion import FusedProjections
from sapwood._models.nn.layers import Projection
from sapwood._models.nn.sublayer import MLPS, ActivePath, Sublayer


class FeedForward(Sublayer):
    """A sublayer that works on each token alone, and so can take a microbatch in chunks."""

    def _routing_memory(self, input_bytes: float) -> tuple[float, float]:
        """Returns the bytes that routing adds to what is saved for the backward pass, and to the working memory."""
        return 0, 0

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        rows, _ = sizes.within(self.is_split_by(sizes.splits))
        input_bytes = rows * sizes.hidden_size * sizes.itemsize
        paths = [self._path_memory(sizes, path) for path in self.active_paths]
        routing_saved, routing_working = self._routing_memory(input_bytes)
        saved = self._norm_input_bytes(sizes) + sum(path.saved for path in paths) + routing_saved
        working = max(path.working for path in paths) + sizes.gathered_hidden + routing_working
        matmul_results = sum(path.kept for path in paths)
        if sizes.mlp_chunk is None:
            return SublayerMemory(saved, matmul_results, working)
        chunk_fraction = min(sizes.mlp_chunk / rows, 1)
        chunk_bytes = chunk_fraction * (saved - sizes.hidden + working)
        return SublayerMemory(sizes.hidden + input_bytes, matmul_results, chunk_bytes + 2 * sizes.hidden)

    def _path_memory(self, sizes: ActivationSizes, path: ActivePath) -> SublayerMemory:
        """Returns the bytes that one path's projections and activation function need."""
        rows, ranks = sizes.within(self.is_split_by(sizes.splits))
        inner_size = path.out_projection.inputs
        input_bytes = rows * sizes.hidden_size * sizes.itemsize
        inner_bytes = rows * path.copies * inner_size / ranks * sizes.itemsize
        for_projections, matmul_results = self._projection_memory(sizes, path, saves_inner=True)
        for_activation = inner_bytes * sum(projection.outputs for projection in path.in_projections) / inner_size
        # Three inner gradients exist at once, unless the projections' saved inputs have made room for one.
        net_of_freed = 3 * inner_bytes - for_projections - self._norm_input_bytes(sizes) + sizes.hidden + input_bytes
        gradients = max(net_of_freed, 2 * inner_bytes)
        return SublayerMemory(for_projections + for_activation, matmul_results, gradients)


def activate(parts: list[Tensor], roles: tuple[str, ...], activation: str) -> Tensor:
    """Returns an MLP's inner activations, given the outputs of its input projections, whose roles are `roles`."""
    if roles == ("up",):
        function, _ = ACTIVATIONS[activation]
        return function(parts[0])
    if len(parts) == 1:  # the gate's and the up projection's outputs lie side by side
        return gate_halves(parts[0], activation)
    return gate(parts[0], parts[1], activation)


class MLP(FeedForward, FusedProjections):
    """A dense block's MLP, or a shared expert."""

    def __init__(self, factory: ModuleFactory, intermediate_size: int, splits_with: int | None = MLPS) -> None:
        super().__init__(factory, splits_with)
        config = factory.config
        hidden_size = config.hidden_size
        bias = "mlp" in config.biased
        for role in config.mlp:
            outputs = 2 * intermediate_size if role == "gate_up" else intermediate_size
            self.add(role, factory.projection(role, hidden_size, outputs, bias, "colwise", self.is_split))
        self.add("down", factory.projection("down", intermediate_size, hidden_size, bias, "rowwise", self.is_split))

    @property
    def colwise(self) -> list[Projection]:
        """Returns the gate and up projections, or whichever input projections the family has in their place."""
        return [self.child(role) for role in self.config.mlp]

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the down projection."""
        return [self.child("down")]

    def can_split(self, ranks: int) -> bool:
        """Returns whether tensor parallelism can divide the MLP. Its chunks may be uneven, but none may be empty."""
        return self.config.mlp != ("gate_up",) and self.child("down").inputs >= ranks**2

    def forward(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        """Returns the MLP's output for hidden: [nodes, hidden_size]. noise: [nodes], while LoRA dropout is on."""
        return self.child("down")(self.inner_activations(hidden, noise), noise)

    def inner_activations(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        """Returns the down projection's input."""
        return activate(self.project(hidden, noise), self.config.mlp, self.config.activation)
