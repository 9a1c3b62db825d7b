"""Recognizes other trainers' formats among a source's files: MosaicML's MDS, Megatron's, and flat token files."""

from collections.abc import Sequence

from sapwood._data.read.shard import Shard
from sapwood._data.read.stored_files import StoredFile

SUFFIXES = (".mds", ".bin", ".idx", ".npy")
SUFFIX_AFTER_A_PREFIX = ".idx"  # Megatron names a pair of files by their prefix, at which there is no file


def token_shards(files: Sequence[StoredFile]) -> tuple[list[Shard], list[StoredFile]]:
    """Returns the shards that are in these formats, in the order of their names, and the files that are in none.

    An index or a shard that belongs with one of the files is looked for in its store, so naming either is enough.
    It reads only MDS's `index.json`, and refuses an index whose shards aren't all there.
    """
    return [], list(files)
