"""A checkpoint on disk: tensors in PyTorch's distributed checkpoint (DCP), and all else in a JSON manifest."""

import hashlib
import json
import pickle
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from sapwood import _files
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._models.files.sources import Region, RenamedSource, TensorSource
from sapwood._runs.migrations import current_manifest, with_current_names

FORMAT = 1
MANIFEST = "manifest.json"
STATE_PREFIX = "optimizer/"
METADATA = ".metadata"
# All that DCP's pickled metadata may refer to, by module.
_ALLOWED_GLOBALS = {
    "torch": {"Size", "float32", "bfloat16", "float16", "uint8", "int8"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class Part:
    """A rank's shard of a tensor, with its place in the whole."""

    values: Tensor
    region: Region  # a slice of the whole tensor for each dimension
    shape: tuple[int, ...]  # of the whole tensor


class Checkpoint:
    """A checkpoint on disk, from which any region of any tensor can be read, whatever parallel layout wrote it.

    Opening one runs no code from it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """All that the checkpoint holds besides tensors. Reading it raises ValueError if its checksum is wrong."""
        manifest = _files.read_json(self.folder / MANIFEST)
        if manifest["format"] > FORMAT:
            raise Refused(f"{self.folder} has format {manifest['format']}, from a newer Sapwood. Upgrade to read it.")
        stored_digest = manifest.pop("sha256")
        if stored_digest != _digest(manifest):
            raise ValueError("its checksum differs")
        return current_manifest(manifest)

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Returns what is wrong with the files that fall to this rank, if anything.

        An error of the disk may pass, and says nothing about the files, so it is raised.
        """
        name = MANIFEST  # the file that is being checked
        try:
            files = sorted(self.manifest["files"].items())
            for name, expected in files[rank::ranks]:
                file = self.folder / Path(name).name
                if file.stat().st_size != expected["bytes"] or checksum(file) != expected["sha256"]:
                    return f"{name} isn't as it was written"
            name = METADATA
            _ = self.shapes  # reads the metadata
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return f"{name} is missing"
        except OSError as error:
            raise SapwoodError(
                f"Can't read {self.folder / name}: {error.strerror}. Nothing was changed; run the same command again."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, EOFError, pickle.PickleError) as error:
            return f"{name} can't be read: {first_line(error)}"
        return None

    @cached_property
    def _metadata(self) -> Any:
        with (self.folder / METADATA).open("rb") as file:
            return _RestrictedUnpickler(file).load()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shape of each stored tensor, by name."""
        return {name: tuple(entry.size) for name, entry in self._metadata.state_dict_metadata.items()}

    def state(self, trained: Collection[str]) -> TensorSource:
        """Returns the weights and the optimizer's state, for a model that trains the weights with these names."""
        return with_current_names(self, trained)

    def weights(self, trained: Collection[str]) -> TensorSource:
        """Returns the weights alone, for a model that trains the weights with these names."""
        names = {name: name for name in self.shapes if not name.startswith(STATE_PREFIX)}
        return with_current_names(RenamedSource(self, names), trained)

    def read(self, name: str, region: Region = ()) -> Tensor:
        """Returns a region of a tensor, on the CPU. The dimensions that `region` leaves out are read whole."""
        from sapwood._runs.dcp_reading import read_region  # slow to import, and a finished run seldom needs it

        return read_region(self.folder, self._metadata, name, region)


def write_manifest(folder: Path, state: dict[str, Any], files: dict[str, dict[str, Any]]) -> None:
    """Writes the manifest: the trainer's state, the tensor files' sizes and checksums, and a checksum of its own."""
    manifest = {"format": FORMAT, **state, "files": files}
    _files.write_json(folder / MANIFEST, manifest | {"sha256": _digest(manifest)})


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def checksum(file: Path) -> str:
    """Returns a file's SHA-256."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles DCP's metadata, and refuses any class or function that doesn't belong there."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it calls for {module}.{name}, which has no place in a checkpoint")
        return super().find_class(module, name)
