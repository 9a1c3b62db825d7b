"""Translates llm-foundry's streaming data sets: a folder of MDS shards, or several `streams` of them."""

import math
import posixpath
from fractions import Fraction
from typing import Any, NamedTuple

from sapwood._errors import Refused
from sapwood._importers.sheet import Sheet

# These say how shards are fetched and shuffled, and not what is in them.
_HARMLESS = (
    r"download_(retry|timeout)|validate_hash|keep_zip|predownload|cache_limit|partition_algo|num_canonical_nodes"
    r"|shuffle_(algo|block_size)|sampling_granularity|batching_method|allow_unsafe_types"
)
_MAX_COPIES = 64


class Streams(NamedTuple):
    """Our sources for their streams, and the length of their epoch."""

    sources: list[dict[str, Any]]
    epoch_samples: int = 0  # if they state it
    epochs_in_a_pass: int = 1  # how many of their epochs one pass over our sources is


def take_folders(sheet: Sheet, section: str) -> dict[str, str]:
    """Returns the folder of each stream in a data set's section, by the stream's own section."""
    sheet.ignore(rf"{section}\.(streams\..*\.)?({_HARMLESS})")
    folders = {}
    for stream in sheet.sections_in(f"{section}.streams") or [section]:
        local = sheet.take(f"{stream}.local")
        root = sheet.take(f"{stream}.remote", local)  # beside a remote folder, the local one is a cache
        split = sheet.take(f"{stream}.split", sheet.take(f"{section}.split"))
        if root:
            folders[stream] = posixpath.join(root, split) if split else root
    return folders


def take_streams(sheet: Sheet, section: str) -> Streams:
    """Returns the streams of a training data set, each with its share."""
    folders = take_folders(sheet, section)
    sheet.convert("data.train", f"{section}.token_encoding_type", {"int64": None})
    sheet.convert("data.train", f"{section}.sampling_method", {"balanced": None})
    for name, place in ("eos", "end"), ("bos", "begin"):
        token = sheet.take(f"{section}.{name}_token_id")
        if token is not None:
            sheet.note(f"Documents are kept apart at the tokenizer's {place} token, which should be the id {token}.")
    epoch_samples = sheet.take_int(f"{section}.epoch_size", 0)

    def amounts(key: str) -> list[Any]:
        return [sheet.take(f"{stream}.{key}") for stream in folders]

    proportions = amounts("proportion")
    chosen = amounts("choose")
    for weights in proportions, chosen:
        if weights and None not in weights:
            sheet.note("A stream's weight is its share of the tokens here, and was its share of the samples.")
            pairs = zip(folders.values(), weights, strict=True)
            sources = [{"path": path, "weight": weight} for path, weight in pairs if weight]
            return Streams(sources, sum(chosen) if weights is chosen else epoch_samples)
    if any(amount is not None for amount in proportions + chosen):
        raise _needs_proportions(section, "some streams have a proportion or choose, and others don't")

    repeats = [Fraction(str(1 if repeat is None else repeat)) for repeat in amounts("repeat")]
    num_epochs = math.lcm(*(repeat.denominator for repeat in repeats))
    if sum(repeat for repeat in repeats if repeat != 1) * num_epochs > _MAX_COPIES or num_epochs > _MAX_COPIES:
        raise _needs_proportions(section, "the streams' repeats aren't in a simple ratio")
    if any(repeat != 1 for repeat in repeats):
        sheet.note("A stream that repeats is listed as many times as it is read in a pass.")
    pairs = zip(folders.values(), repeats, strict=True)
    sources = [{"path": path} for path, repeat in pairs for _ in range(int(repeat * num_epochs))]
    return Streams(sources, epoch_samples, num_epochs)


def _needs_proportions(section: str, cause: str) -> Refused:
    return Refused(
        f"In {section}, {cause}, so their shares depend on their sizes, which aren't in the file. "
        "Give each stream a proportion instead."
    )
