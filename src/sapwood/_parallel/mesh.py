"""A layout made real: the device mesh, and this rank's place in it."""

from typing import Any

from torch import Tensor

from sapwood._config.parallel_dims import ParallelDims
from sapwood._models.execution import chunk_of
from sapwood._models.sources import Region
from sapwood._runtime.world import World


class Mesh:
    """The process groups of a layout. A dimension of size one has none."""

    def __init__(self, world: World, layout: ParallelDims) -> None:
        self.world, self.layout = world, layout
        self.dp_rank, within = divmod(world.rank, layout.ranks_per_forest)
        self.context_rank, self.tensor_rank = divmod(within, layout.tensor)
        self.weights: Any = None  # the DeviceMesh that FSDP shards over
        self.tensor: Any = None
        self.context_group: Any = None
        if world.size == 1:
            return
        from torch.distributed.device_mesh import init_device_mesh

        def make(**sizes: int) -> Any:
            mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            for group in mesh.get_all_groups():
                world.adopt(group)
            return mesh

        mesh = make(replica=layout.replicas, shard=layout.weight_shards, tensor=layout.tensor)
        if layout.replicas * layout.weight_shards > 1:
            self.weights = mesh["replica", "shard"] if layout.replicas > 1 else mesh["shard"]
        if layout.tensor > 1:
            self.tensor = mesh["tensor"]
        if layout.context > 1:
            self.context_group = make(data=layout.dp_size, context=layout.context, part=layout.tensor).get_group(1)

    def copies(self, weight: Tensor) -> int:
        """How many ranks hold the part of this weight that this rank holds."""
        return self.layout.replicas * (1 if is_split(weight) else self.layout.tensor)


def is_split(weight: Any) -> bool:
    """Whether tensor parallelism divides it."""
    return hasattr(weight, "device_mesh") and "tensor" in weight.device_mesh.mesh_dim_names


def region_of(weight: Any) -> Region:
    """The part of the whole weight that this rank holds. Tensor parallelism cuts first, and FSDP cuts that chunk."""
    spans = [range(length) for length in weight.shape]
    for axis, placement in reversed(list(enumerate(getattr(weight, "placements", ())))):
        if (dim := getattr(placement, "dim", None)) is not None:
            own = chunk_of(len(spans[dim]), weight.device_mesh.get_local_rank(axis), weight.device_mesh.size(axis))
            spans[dim] = spans[dim][own.start : own.stop]
    return tuple(slice(span.start, span.stop) for span in spans)
