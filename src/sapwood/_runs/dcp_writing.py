"""Writes each rank's shards of a checkpoint's tensors, in PyTorch's distributed checkpoint (DCP)."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner

from sapwood._runs.checkpoint import METADATA, Part, checksum
from sapwood._runtime.world import World


def write_tensors(folder: Path, parts: dict[str, Part], world: World) -> dict[str, dict[str, Any]]:
    """Writes this rank's shards, and returns the size and checksum of each file that it wrote. Every rank calls it."""
    writer = _Writer(folder, per_thread_copy_ahead=0)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(
            {}, storage_writer=writer, planner=_SavePlanner(parts), process_group=world.saving, no_dist=world.size == 1
        )
    written = list(folder.glob(f"__{world.rank}_*.distcp"))
    if world.rank == 0:
        written.append(folder / METADATA)
    return {file.name: {"bytes": file.stat().st_size, "sha256": checksum(file)} for file in written}


class _Writer(dcp.FileSystemWriter):
    """DCP's writer of files, without the metadata about where they were stored."""

    def storage_meta(self) -> None:
        """Returns nothing. DCP would store a path and an id here, which say nothing about the tensors."""


class _SavePlanner(dcp.DefaultSavePlanner):
    """Tells DCP to write this rank's shards. A shard that several ranks hold is written once."""

    def __init__(self, parts: dict[str, Part]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = parts

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for name, part in self._parts.items():
            offsets = torch.Size(span.start for span in part.region)
            chunk = metadata.ChunkStorageMetadata(offsets, part.values.shape)
            properties = metadata.TensorProperties(part.values.dtype)
            data = planner.TensorWriteData(chunk, properties, torch.Size(part.shape))
            if part.values.numel():
                index = metadata.MetadataIndex(name, offsets)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        self.plan = planner.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        return self._parts[write_item.index.fqn].values
