"""Reads any region of a tensor from PyTorch's distributed checkpoint (DCP), whatever shards it was written in."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from sapwood._models.files.sources import Region


def read_region(folder: Path, stored: Any, name: str, region: Region) -> Tensor:
    """Returns a region of a tensor, given the checkpoint's `stored` metadata."""
    entry = stored.state_dict_metadata[name]
    missing_dims = len(entry.size) - len(region)
    region = (*region, *[slice(None)] * missing_dims)
    spans = [range(length)[part] for length, part in zip(entry.size, region, strict=True)]
    values = torch.empty([len(span) for span in spans], dtype=entry.properties.dtype)
    offsets = torch.Size(span.start for span in spans)
    chunk = metadata.ChunkStorageMetadata(offsets, values.shape)
    items = create_read_items_for_chunk_list(name, entry, [chunk]) if values.numel() else []
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(stored, True)
    reader.read_data(planner.LoadPlan(items), _LoadPlanner(values)).wait()
    return values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Tells DCP to read into one given tensor."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self._values = values

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self._values
