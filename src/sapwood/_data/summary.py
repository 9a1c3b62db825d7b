"""Describes the data that a run will train on, in numbers and as text."""

from collections.abc import Sequence
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from sapwood._console import count, size, warn
from sapwood._data.batching.batches import StoredBatches
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.examples import Example
from sapwood._data.prepare import Datasets, unused_fields
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.tasks import Task
from sapwood._data.stream.stream import Stream
from sapwood._forest import Array
from sapwood._hashing import digest

_MANY_PASSES = 4
_MAX_DIGESTS_IN_MEMORY = 2**23
_TOKENS_SAMPLED = 2**21


def counts(data: Datasets, batches: StoredBatches) -> dict[str, Any]:
    """Returns the counts of examples, tokens and steps, in all and for each source. No store's index is read."""
    sources: list[dict[str, Any]] = []
    for (source, dataset), scale, passes in zip(data.train, data.scales, _passes_by_source(data, batches), strict=True):
        counted = {
            "examples": len(dataset),
            "tokens": dataset.totals.tokens,
            "target_tokens": dataset.totals.targets,
            "truncated": sum(store.findings.truncated for store in dataset.stores),
            "skipped": sum(store.findings.bad.total() for store in dataset.stores),
        }
        scaled = {key: round(scale * value) for key, value in counted.items()}
        sources.append({"path": source.path, **scaled, "passes": round(passes, 4)})
    summed_keys = [key for key in sources[0] if key not in ("path", "passes")]
    sums = {key: sum(source[key] for source in sources) for key in summed_keys}
    evals = {name: len(dataset) for name, dataset in data.evals.items()}
    return sums | {"steps": batches.total, "sources": sources, "eval_examples": evals, "streamed": bool(data.stream)}


def streaming_note(stream: Stream) -> str:
    """Returns the sentence that says that a corpus is streamed, and what its counts rest on."""
    shards = [shard for source in stream.sources for shard in source.shards]
    listed = f"{count(len(shards), 'shard')} of {size(sum(shard.file.size for shard in shards))} in all"
    sampled = count(sum(len(source.sample) for source in stream.sources), "example")
    return f"The data is streamed from {listed}. Its counts are estimates, from a sample of {sampled}."


def warn_of_repeats(summary: dict[str, Any], epochs_asked: float) -> None:
    """Warns of each source that the run goes over many more times than was asked. `summary` comes from `counts`."""
    for source in summary["sources"]:
        if source["passes"] > max(_MANY_PASSES, 2 * epochs_asked):
            warn(f"the run makes {source['passes']:,.1f} passes over {source['path']}, and may learn it by heart.")


def details(data: Datasets, batches: StoredBatches, share: bool) -> dict[str, Any]:
    """Returns the statistics that take a pass over the stores' indexes, such as lengths and duplicates.

    `share` says whether the run computes the prefixes that sequences share only once.
    """
    datasets = [dataset for _, dataset in data.train]
    # In a large corpus, only the examples whose digest is a multiple of `one_in` are compared. Duplicates have the
    # same digest, so they fall together.
    num_examples = sum(map(len, datasets))
    one_in = -(-num_examples // _MAX_DIGESTS_IN_MEMORY)  # rounded up
    field = "row_digest" if data.task.reads_whole_rows else "digest"
    digests = _sample_digests(datasets, field, one_in)
    distinct = np.unique(digests)
    eval_digests = _sample_digests(list(data.evals.values()), field, one_in)
    return {
        "longest": max(dataset.totals.longest for dataset in datasets),
        "histogram": _length_histogram(datasets),
        "sharing_saves": _prefix_sharing_savings(batches) if share else 0.0,
        "duplicates": (len(digests) - len(distinct)) * one_in,
        "eval_overlap": int(np.isin(eval_digests, distinct).sum()) * one_in,
        "examples_with_images": sum(dataset.images.examples for dataset in datasets),
        "image_tokens": sum(dataset.images.tokens for dataset in datasets),
        "estimated": one_in > 1 or bool(data.stream),
        "unused": unused_fields([store for dataset in datasets for store in dataset.stores], data.used_later),
    }


def rows_evaluated(data: Datasets, limit: int | None) -> str | None:
    """Returns a digest that is equal for runs that are scored on the same rows, however they tokenize them.

    Returns None for a run without evaluation data.
    """
    digests = []
    for dataset in data.evals.values():
        for _, entries in dataset.entries():
            has_row_digests = "row_digest" in (entries.dtype.names or ())
            digests.append(entries["row_digest" if has_row_digests else "digest"])
    if not digests:
        return None
    return digest(np.sort(np.concatenate(digests)).tobytes(), limit)


def first_examples(data: Datasets, count: int) -> list[Example]:
    """Returns the first `count` training examples, in the order of their files."""
    batches = (batch for _, dataset in data.train for batch in dataset.in_order(count, count, spread=False))
    return list(islice(chain.from_iterable(batches), count))


def spans(tokens: Array, is_target: Array, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Decodes a sequence as runs of text, each with whether its tokens are targets."""
    boundaries = (np.flatnonzero(np.diff(is_target)) + 1).tolist()
    runs = []
    for start, end in pairwise([0, *boundaries, len(tokens)]):
        # A run is decoded after the token before it, since a tokenizer may drop a space at the start of a text.
        previous = max(start - 1, 0)
        prefix = tokenizer.decode(tokens[previous:start].tolist())
        prefixed_text = tokenizer.decode(tokens[previous:end].tolist())
        if prefixed_text.startswith(prefix):
            text = prefixed_text[len(prefix) :]
        else:
            text = tokenizer.decode(tokens[start:end].tolist())
        runs.append((tokenizer.abridged(text), bool(is_target[start])))
    return runs


def as_text(example: Example, tokenizer: Tokenizer, task: Task) -> dict[str, Any]:
    """Returns an example decoded for display: its sequences, its targets, and its runs of targets and other text."""
    sequences = example.sequences()
    if task.has_head:  # the last token is for the head, and is no part of the text
        sequences = [(tokens[:-1], is_target[:-1]) for tokens, is_target in sequences]
    runs = [spans(tokens, is_target, tokenizer) for tokens, is_target in sequences]
    if task.kind == "classify":
        tokens_with_label, _ = example.sequences()[0]
        runs[0].append((task.labels[tokens_with_label[-1]], True))
    return {
        "file": example.file,
        "line": example.line,
        "sequences": [tokenizer.decode(tokens.tolist()) for tokens, _ in sequences],
        "targets": [text for sequence in runs for text, is_target in sequence if is_target],
        "runs": [[{"text": text, "target": is_target} for text, is_target in sequence] for sequence in runs],
    }


def _passes_by_source(data: Datasets, batches: StoredBatches) -> list[float]:
    """Returns how many times the run goes over each training source."""
    datasets = batches.sampler.datasets
    if len(datasets) == 1:  # sources without weights are sampled as one
        examples = sum(scale * len(dataset) for scale, (_, dataset) in zip(data.scales, data.train, strict=True))
        return [batches.end / examples] * len(data.train)
    trained_tokens = batches.sampler.tokens_by_dataset(batches.end)
    sizes = [scale * dataset.totals.tokens for scale, dataset in zip(data.scales, datasets, strict=True)]
    return [tokens / source_tokens for tokens, source_tokens in zip(trained_tokens, sizes, strict=True)]


def _sample_digests(datasets: Sequence[TokenDataset], field: str, one_in: int) -> Array:
    """Returns those of the examples' digests that are multiples of `one_in`. `field` names the kind of digest."""
    samples = [np.zeros(0, np.uint64)]
    for dataset in datasets:
        for _, entries in dataset.chunks():
            digests = entries[field]
            samples.append(digests[digests % np.uint64(one_in) == 0])
    return np.concatenate(samples)


def _length_histogram(datasets: Sequence[TokenDataset]) -> list[dict[str, int]]:
    """Counts the examples by their length, rounded up to a power of two."""
    bins = np.zeros(32, np.int64)
    for dataset in datasets:
        for _, entries in dataset.chunks():
            powers = np.ceil(np.log2(entries["longest"])).astype(np.int64)
            bins += np.bincount(powers, minlength=len(bins))
    used = np.flatnonzero(bins)
    return [{"up_to": 2**power, "examples": int(bins[power])} for power in range(used[0], used[-1] + 1)]


def _prefix_sharing_savings(batches: StoredBatches) -> float:
    """Returns the fraction of tokens that needn't be computed in the run's first steps, since they share a prefix."""
    tokens = 0
    nodes = 0  # the tokens that are left once equal prefixes are merged
    for batch in islice(batches, 50):
        forests = ForestPacker(batch.tokens).forests(batch.examples)
        tokens += batch.tokens
        nodes += sum(map(len, forests))
        if tokens > _TOKENS_SAMPLED:
            break
    return 1 - nodes / tokens
