"""Writes files of tokens in other trainers' formats, and reads a source's shards with no model."""

import hashlib
import json
import struct
from itertools import chain
from pathlib import PurePosixPath

import numpy as np
import pyarrow
from fsspec.implementations.local import LocalFileSystem

from sapwood._data.read.shard import Packing, Place, Reading
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.read.token_shards import token_shards

END = 2  # the tiny tokenizer's
READING = Reading(lambda _: False, Packing(END, None, window=64))


def reading_with(**changes):
    return Reading(READING.is_header, READING.packing._replace(**changes))


def drawn_documents(number, lengths=(3, 60), seed=0):
    generator = np.random.default_rng(seed)
    return [[*generator.integers(10, 250, generator.integers(*lengths)).tolist(), END] for _ in range(number)]


def joined(lists):
    return list(chain.from_iterable(lists))


def write_megatron(prefix, documents, dtype="<u2", sentences=1):
    sequences = [part for ids in documents for part in np.array_split(np.array(ids, dtype), sentences)]
    lengths = np.array([len(part) for part in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(sequences) + 1, sentences, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(firsts))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes())
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).tobytes())


def write_mds(folder, encodings, samples, compression=None, is_hashed=False):
    """Writes one shard. Each sample is a list of its columns' bytes."""
    encoded = [struct.pack(f"<{len(cells)}I", *map(len, cells)) + b"".join(cells) for cells in samples]
    bounds = np.cumsum([4 * len(encoded) + 8, *map(len, encoded)])
    content = np.array([len(encoded), *bounds], "<u4").tobytes() + b"".join(encoded)
    hashes = {"sha1": hashlib.sha1(content).hexdigest()} if is_hashed else {}
    plain = {"basename": "shard.00000.mds", "bytes": len(content), "hashes": hashes}
    compressed = None
    if compression:
        content = pyarrow.compress(content, "zstd", asbytes=True)
        compressed = {"basename": "shard.00000.mds.zstd", "bytes": len(content), "hashes": {}}
    shard = {"format": "mds", "version": 2, "samples": len(encoded), "compression": compression}
    shard |= {"column_names": list(encodings), "column_encodings": list(encodings.values())}
    shard |= {"column_sizes": [None] * len(encodings), "raw_data": plain, "zip_data": compressed}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / (compressed or plain)["basename"]).write_bytes(content)
    (folder / "index.json").write_text(json.dumps({"shards": [shard], "version": 2}))
    return folder


def as_bytes(ids, dtype="<i8"):
    return np.array(ids, dtype).tobytes()


def write_tokens(folder, form, documents):
    """Writes documents into a new folder in one of `FORMS`, and returns it."""
    folder.mkdir(parents=True)
    ids = joined(documents)
    if form.startswith("mds"):
        samples = [[as_bytes(joined(documents[start : start + 3]))] for start in range(0, len(documents), 3)]
        write_mds(folder, {"tokens": "bytes"}, samples, "zstd:3" if form == "mds-zstd" else None, form == "mds-hashed")
    elif form == "megatron":
        write_megatron(folder / "data", documents)
    elif form == "megatron-sentences":
        write_megatron(folder / "data", documents, "<i4", sentences=3)
    elif form == "npy":
        np.save(folder / "data.npy", np.array(ids, ">i4"))
    elif form == "nanogpt":
        (folder / "data.bin").write_bytes(as_bytes(ids, "<u2"))
    else:  # llm.c puts the end token before each document
        magic, version, dtype = {"llm.c": (20240520, 1, "<u2"), "llm.c-32": (20240801, 7, "<u4")}[form]
        header = as_bytes([magic, version, len(ids) + 1, *[0] * 253], "<i4")
        (folder / "data.bin").write_bytes(header + as_bytes([END, *ids], dtype))
    return folder


FORMS = ["mds", "mds-zstd", "mds-hashed", "megatron", "megatron-sentences", "npy", "nanogpt", "llm.c", "llm.c-32"]


def listed(path):
    """Returns a file, or those under a folder."""
    store = LocalFileSystem()
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return [StoredFile.listed(store, store.info(file), str(file), PurePosixPath(file.name)) for file in files]


def rows_in(path, reading=READING, span_bytes=2**30):
    rows = []
    for shard in token_shards(listed(path))[0]:
        for span in spans_of(shard, span_bytes):
            rows += [row for chunk in shard.chunks(span, Place(), reading) for _, row in chunk.rows]
    return rows


def documents_in(path, reading=READING, span_bytes=2**30):
    return [document.ids.tolist() for document in rows_in(path, reading, span_bytes)]


def spans_of(shard, span_bytes):
    size = shard.file.size
    step = span_bytes if shard.is_divisible else size
    return [range(start, min(start + step, size)) for start in range(0, size, step)]
