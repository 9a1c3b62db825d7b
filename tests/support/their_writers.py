"""Writes drawn documents with MosaicML's and Megatron's writers, and saves what their readers give as `read.json`.

It runs in build/writers, and takes the folder to write to and the end token.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

sys.modules["streaming.vision"] = ModuleType("streaming.vision")  # which needs torchvision

from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder  # noqa: E402
from streaming import LocalDataset, MDSWriter  # noqa: E402
from streaming.base.compression import decompress  # noqa: E402
from streaming.base.util import merge_index  # noqa: E402

folder = Path(sys.argv[1])
end_token = int(sys.argv[2])
generator = np.random.default_rng(0)
documents = [np.append(generator.integers(10, 250, generator.integers(4, 90)), end_token) for _ in range(200)]
packed = np.concatenate(documents)
rows = packed[: len(packed) // 128 * 128].reshape(-1, 128)
read = {}


def write_mds(name, columns, samples, **options):
    with MDSWriter(out=str(folder / name), columns=columns, size_limit=2**14, **options) as writer:
        for sample in samples:
            writer.write(sample)


def read_mds(name):
    """LocalDataset reads only plain files, so their library decompresses each for as long as it is read."""
    plain_files = []
    for shard in json.loads((folder / name / "index.json").read_text())["shards"]:
        if shard["compression"]:
            compressed = (folder / name / shard["zip_data"]["basename"]).read_bytes()
            plain_files.append(folder / name / shard["raw_data"]["basename"])
            plain_files[-1].write_bytes(decompress(shard["compression"], compressed))
    dataset = LocalDataset(str(folder / name))
    samples = [dataset[index] for index in range(len(dataset))]
    for file in plain_files:
        file.unlink()
    return samples


for name, encoding, dtype, options in [
    ("bytes", "bytes", np.int64, {}),
    ("zstd", "ndarray:int32", np.int32, {"compression": "zstd"}),
    ("zstd-7", "ndarray", np.uint16, {"compression": "zstd:7", "hashes": ["sha1", "xxh64"]}),
    ("hashed", "ndarray:uint32:128", np.uint32, {"hashes": ["sha256"]}),
    ("gzip", "ndarray", np.int64, {"compression": "gz"}),
    ("bzip2", "ndarray", np.uint8, {"compression": "bz2"}),
    ("brotli", "ndarray", np.int16, {"compression": "br:3"}),
]:
    cells = [row.tobytes() if encoding == "bytes" else row.astype(dtype) for row in rows]
    write_mds(name, {"tokens": encoding}, [{"tokens": cell} for cell in cells], **options)
    cells = [sample["tokens"] for sample in read_mds(name)]
    read[name] = [(np.frombuffer(cell, dtype) if encoding == "bytes" else cell).tolist() for cell in cells]

for part, part_rows in enumerate(np.array_split(rows, 3)):
    write_mds(f"nested/{part}", {"tokens": "ndarray:int64"}, [{"tokens": row} for row in part_rows])
merge_index([str(folder / f"nested/{part}/index.json") for part in range(3)], str(folder / "nested"))
read["nested"] = [sample["tokens"].tolist() for sample in read_mds("nested")]

columns = {"text": "str", "id": "int", "score": "float32", "meta": "json", "year": "str_int", "rank": "uint8"}
samples = [
    {"text": f"é {ids}", "id": -index, "score": index / 4, "meta": {"n": [index]}, "year": 1900 + index, "rank": index}
    for index, ids in enumerate(documents)
]
write_mds("text", columns, samples, compression="zstd")
read["text"] = read_mds("text")

for name, dtype, num_sentences in [("uint16", np.uint16, 1), ("int32", np.int32, 1), ("sentences", np.uint16, 3)]:
    builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), dtype)
    for ids in documents:
        unended = ids if name == "uint16" else ids[:-1]
        for sentence in np.array_split(unended, num_sentences):
            builder.add_item(torch.from_numpy(sentence))
        builder.end_document()
    builder.finalize(str(folder / f"{name}.idx"))
    dataset = IndexedDataset(str(folder / name))
    bounds = dataset.document_indices.tolist()
    read[f"{name}.bin"] = [np.concatenate(dataset[start:end]).tolist() for start, end in pairwise(bounds)]

(folder / "read.json").write_text(json.dumps(read, default=lambda number: number.item()))
