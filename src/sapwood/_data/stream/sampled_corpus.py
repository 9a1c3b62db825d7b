"""Makes a `Stream` of listed sources, by way of their samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sapwood import _files
from sapwood._config.data import Data
from sapwood._console import size
from sapwood._data.read.shard import Packing, Reading, Shard
from sapwood._data.read.sources import Part
from sapwood._data.read.transform import Transform
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.tasks import Task
from sapwood._data.store.token_store import Store
from sapwood._data.stream.choice import cache_bytes
from sapwood._data.stream.sample import sample_of
from sapwood._data.stream.stream import Stream, StreamedSource
from sapwood._errors import Refused, ShardFailed

_MAX_SHARE_HELD_OUT = 0.5  # of the sample


class SampledCorpus:
    """The training sources' shards, with a sample of each that is yet to be tokenized."""

    def __init__(self, data: Data, shards_by_source: list[list[Shard]], task: Task, packing: Packing) -> None:
        self._data = data
        self._shards_by_source = shards_by_source
        self._readings = []
        self._samples = []
        cache = _files.cache_folder(data.cache)
        for source, shards in zip(data.train or (), shards_by_source, strict=True):
            reading = Reading(partial(task.is_header, columns=data.columns_of(source)), packing)
            if data.transform:  # only the function knows the columns
                reading = replace(reading, is_header=lambda _: False)
            try:
                self._samples.append(sample_of(shards, reading, len(shards_by_source), cache))
            except ShardFailed as failure:
                raise Refused(str(failure)) from None
            except OSError as error:
                raise Refused(f"Can't store tokens in {cache}: {error.strerror}. Choose another data.cache.") from None
            self._readings.append(reading)

    @property
    def parts_by_source(self) -> list[list[Part]]:
        """Each source's sample."""
        return [sample.parts for sample in self._samples]

    def share_held_out(self, fraction: float, stores_by_source: Sequence[Sequence[Store]]) -> float:
        """Returns the share of the sample to evaluate on, when `data.eval` asks for this fraction of the corpus."""
        sampled = [sum(store.examples for store in stores) for stores in stores_by_source]
        in_all = sum(
            examples / sample.share for examples, sample in zip(sampled, self._samples, strict=True) if examples
        )
        return min(fraction * in_all / max(sum(sampled), 1), max(fraction, _MAX_SHARE_HELD_OUT))

    def stream(self, train_sets: Sequence[TokenDataset], held_out: TokenDataset | None) -> Stream:
        """Returns the stream, given the tokenized samples without what is `held_out` of them."""
        data = self._data
        sources = []
        sample_bytes = 0
        for index, (settings, dataset) in enumerate(zip(data.train or (), train_sets, strict=True)):
            sampled_tokens = TokenDataset(dataset.stores).totals.tokens
            held_out_tokens = sampled_tokens - dataset.totals.tokens
            scale = (sampled_tokens / self._samples[index].share - held_out_tokens) / dataset.totals.tokens
            shards = self._shards_by_source[index]
            sources.append(StreamedSource(settings, shards, self._readings[index], dataset, max(scale, 1)))
            sample_bytes += sum(_files.bytes_in(store.folder) for store in dataset.stores)

        keys: list[int] = []
        for _, entries in held_out.entries() if held_out else ():
            keys += entries["content_key"].tolist()
        stream = Stream(
            sources=sources,
            held_out=frozenset(keys),
            transform=Transform(data.transform) if data.transform else None,
            shuffle=data.shuffle,
            skips_bad_rows=data.bad_rows == "skip",
            cache_bytes=cache_bytes(data) - sample_bytes,
        )
        needed = sample_bytes + 2 * sum(corpus.window_bytes for corpus in stream.corpora)
        if cache_bytes(data) < needed:
            raise Refused(f"data.cache_limit is too small for this corpus, which needs {size(needed)}. Raise it.")
        return stream
