"""Builds the device meshes and process groups of a layout, and finds this rank's place in them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood._plan.communicators import Grouping, grouping_of
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._runtime.world import World


class Mesh:
    """The device meshes and process groups of a layout. Those of a dimension of size one are None."""

    def __init__(self, world: World, layout: ParallelDims) -> None:
        self.world = world
        self.layout = layout
        self.pipeline_rank, rank_in_stage = divmod(world.rank, layout.ranks_per_stage)
        # A forest is a microbatch, on which the context- and tensor-parallel ranks work together.
        self.dp_rank, rank_in_forest = divmod(rank_in_stage, layout.ranks_per_forest)
        self.context_rank, self.tensor_rank = divmod(rank_in_forest, layout.tensor)

        self.weights: Any = None  # the DeviceMesh that FSDP shards over
        self.tensor: Any = None  # the DeviceMesh of tensor parallelism
        self.expert: Any = None  # the DeviceMesh of expert parallelism
        self.expert_weights: Any = None  # FSDP's DeviceMesh for the experts that `expert` leaves to this rank
        self.context_group: Any = None
        self.pipeline_group: Any = None
        self.messages_group: Any = None  # the pipeline's ranks again, for sends and receives alone
        self.ends_group: Any = None  # the pipeline's first and last ranks, if this is one of them
        self.stage_group: Any = None  # the ranks that have the same layers
        self.groups: dict[Grouping, Any] = {}  # all of this rank's process groups
        if world.size == 1:
            return

        dense = self._make_device_mesh(replica="replicas", shard="shards", tensor="tensor")
        self.weights = _fsdp_mesh(dense, "replica", "shard")
        if layout.tensor > 1:
            self.tensor = dense["tensor"]
        if layout.context > 1:
            self.context_group = self._group_of("context")
        if layout.expert > 1:
            sparse = self._make_device_mesh(expert_replica="replicas", expert_shard="expert_shards", expert="expert")
            self.expert = sparse["expert"]
            self.expert_weights = _fsdp_mesh(sparse, "expert_replica", "expert_shard")
        self._group_of("world")
        self.stage_group = self._group_of("stage")
        if layout.pipeline > 1:
            self.pipeline_group = self._group_of("pipeline")
            self.messages_group = self._group_of("messages")
            self.ends_group = self._group_of("ends")
            dist.all_reduce(torch.zeros(1, device=world.device), group=self.messages_group)  # NCCL connects all at once

    def _make_device_mesh(self, **dimensions: str) -> Any:
        """Returns a DeviceMesh of all ranks, with these dimensions in each stage. A pipeline's dimension is first.

        The keys are the mesh's names for the layout's dimensions.
        """
        from torch.distributed.device_mesh import DeviceMesh

        if self.layout.pipeline > 1:
            dimensions = {"pipeline": "pipeline"} | dimensions
        groups = [self._group_of(dimension) for dimension in dimensions.values()]
        ranks = torch.arange(self.world.size, device="cpu").view([group.size() for group in groups])
        return DeviceMesh.from_group(groups, self.world.device.type, ranks, mesh_dim_names=tuple(dimensions))

    def _group_of(self, dimension: str) -> Any:
        """Returns this rank's process group in one of the layout's dimensions, or None if it is in none.

        Dimensions that group the same ranks share their groups. Every rank must ask for them in the same order.
        """
        grouping = grouping_of(self.layout, dimension)
        if grouping not in self.groups:
            if grouping == grouping_of(self.layout, "world"):
                group = dist.group.WORLD
            else:
                group, _ = dist.new_subgroups_by_enumeration(_ranks_by_group(grouping, self.world.size))
            if group is not None:
                self.world.adopt(group, not grouping.is_for_messages)
            self.groups[grouping] = group
        return self.groups[grouping]

    @property
    def local_stages(self) -> range:
        """The numbers of the pipeline stages that this rank runs."""
        return range(self.pipeline_rank, self.layout.stages, self.layout.pipeline)

    def rank_of_stage(self, stage: int) -> int:
        """Returns the global rank that works on this rank's tokens in that stage."""
        pipeline_distance = stage % self.layout.pipeline - self.pipeline_rank
        return self.world.rank + pipeline_distance * self.layout.ranks_per_stage

    def copies(self, weight: Tensor) -> int:
        """Returns how many ranks of this stage hold the same part of a weight as this rank does."""
        if is_split(weight):
            return self.layout.replicas
        return self.layout.replicas * self.layout.tensor


def _ranks_by_group(grouping: Grouping, world_size: int) -> list[list[int]]:
    """Returns the ranks in each of a grouping's process groups. Those in the middle of a pipeline may be in none."""
    groups: list[list[int]] = []
    grouped: set[int] = set()
    for first in range(world_size):
        ranks = range(first, first + grouping.size * grouping.stride, grouping.stride)
        if first not in grouped and ranks[-1] < world_size:
            groups.append(list(ranks))
            grouped.update(ranks)
    return groups


def _fsdp_mesh(mesh: Any, replica_dim: str, shard_dim: str) -> Any:
    """Returns the submesh for FSDP: with replicas for HSDP, or of the shards alone, or None if there is one rank."""
    if mesh[replica_dim].size() > 1:
        return mesh[replica_dim, shard_dim]
    return mesh[shard_dim] if mesh[shard_dim].size() > 1 else None


def is_split(weight: Any) -> bool:
    """Returns whether tensor or expert parallelism divides a weight.

    Either way, no two tensor-parallel ranks hold the same part of it.
    """
    if not hasattr(weight, "device_mesh"):
        return False
    dim_names = weight.device_mesh.mesh_dim_names
    return "tensor" in dim_names or "expert" in dim_names
