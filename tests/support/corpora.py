"""Corpora whose documents can be told apart, and the batches that a run streams from them."""

import gzip
import json
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pyarrow
import pyarrow.parquet
import tiny

from sapwood._config.load import load
from sapwood._data.stream.batches import StreamedBatches
from sapwood._data.stream.windows import Exchange
from sapwood._setup.datasets import batches_of, training_data
from sapwood._setup.model_files import ModelFiles


def documents(number, topic="oak", seed=0):
    """Each starts with its topic and its number, and has 5 to 60 further words."""
    generator = random.Random(f"{topic} {seed}")
    return [
        " ".join([topic, str(index), *generator.choices(tiny.WORDS, k=generator.randint(5, 60))])
        for index in range(number)
    ]


def write(file, texts):
    """Writes texts in the format that the file's name gives."""
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"text": text} for text in texts]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=70)
    elif file.suffix == ".gz":
        file.write_bytes(gzip.compress(lines))
    elif file.suffix == ".zst":
        file.write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    elif file.suffix == ".json":
        file.write_text(json.dumps(rows, indent=1))
    elif file.suffix == ".csv":
        file.write_text("\n".join(["text", *texts]))
    else:
        file.write_bytes(lines)
    return file


def write_shards(folder, texts, shards, suffix=".jsonl"):
    size = -(-len(texts) // shards)
    for shard in range(shards):
        write(folder / f"part-{shard:03}{suffix}", texts[shard * size : (shard + 1) * size])
    return folder


class Streamed:
    """A config's data, streamed with no model."""

    def __init__(self, *settings):
        self.config = load([{"data.stream": True}, *settings])
        files = ModelFiles(self.config)
        self.tokenizer = files.training_template.tokenizer
        self.data = training_data(files)

    def steps(self, ranks=1, after=None, on_step=lambda folder: None):
        """The first rank's batches, each with the state after it, as JSON gives it back. Ranks are threads here."""
        after = after or {"step": 0, "position": 0, "stream": None}
        planned = batches_of(self.config, self.data, after["step"], after["position"])
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            sources = []
            for rank in range(ranks):
                exchange = Exchange(Path(folder), rank, ranks)
                source = StreamedBatches(self.data.stream, planned, self.config.seed, after["stream"], exchange)
                sources.append(stack.enter_context(source))
            for batch, *others in zip(*sources, strict=True):
                assert all(content(other) == content(batch) for other in others)
                on_step(Path(folder))
                yield batch, json.loads(json.dumps(sources[0].state_dict(batch)))

    def texts(self, examples):
        return [self.tokenizer.decode(example.sequences()[0][0].tolist(), skip_special=True) for example in examples]

    def texts_by_step(self, **how):
        return [self.texts(batch.examples) for batch, _ in self.steps(**how)]


def content(batch):
    return [example.content for example in batch.examples]
