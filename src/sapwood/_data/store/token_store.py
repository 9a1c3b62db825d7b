"""Builds and reads token stores. A token store has one file's examples, tokenized once and mapped from disk.

A store is a folder in the cache. `tokens.bin` has every example's tokens, `index.bin` an entry for each example,
`bad-rows.bin` the digests of the rows that were left out, and `store.json` the counts, the findings and a checksum.
"""

import hashlib
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from sapwood import _files
from sapwood._config.data import Columns
from sapwood._console import warn
from sapwood._data.chat.template import Template
from sapwood._data.examples import Example
from sapwood._data.read.containers import Row
from sapwood._data.read.sources import Part
from sapwood._data.store import image_store
from sapwood._data.store.encode import Encoder, Rules, WrongTokens
from sapwood._data.store.findings import Findings
from sapwood._data.store.tasks import Task
from sapwood._errors import Refused, SapwoodError
from sapwood._forest import Array
from sapwood._hashing import digest
from sapwood._image import Image

VERSION = 3  # raise it whenever the same settings would give other bytes

# The kinds of example in the index.
PAIR = 1
LABELLED = 2

_FIELDS = [
    ("offset", "<i8"),
    ("digest", "<u8"),  # of the tokens and targets
    ("line", "<i8"),
    ("tokens", "<i4"),
    ("targets", "<i4"),
    ("longest", "<i4"),  # the most tokens that must share a forest (a microbatch): a sequence's, or a pair's
    ("kind", "<i4"),  # `PAIR`, `LABELLED` or zero
    ("row_digest", "<u8"),
    ("content_key", "<u8"),
]
_ENTRY = np.dtype(_FIELDS)
_TOKENS = np.dtype("<u4")


@dataclass(frozen=True)
class Recipe:
    """The file and all the settings that decide a store's content."""

    part: Part
    template: Template
    columns: Columns
    rules: Rules
    limit: int | None = None
    ignored: tuple[str, ...] = ()
    task: Task = field(default_factory=Task)
    is_literal: bool = False  # whether the marks in a row, such as `<image>`, are plain text

    def rows(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[Row]:
        """Returns an iterator over the file's rows, each with its line. `advance` is told of the progress."""
        is_header = partial(self.task.is_header, columns=self.columns)
        return self.part.read(is_header, advance)

    def encoder(self, find_image: Callable[[Any], Image] | None = None) -> Encoder:
        """Returns a new encoder with these settings."""
        return Encoder(self.template, self.columns, self.rules, self.ignored, self.task, find_image, self.is_literal)

    def folder(self, cache: Path) -> Path:
        """Returns the store's place in the cache, which is named by a digest of this recipe."""
        template = self.template
        reading = self.columns, self.limit, self.ignored, self.is_literal
        tokenizing = template.tokenizer.fingerprint, template.fingerprint, self.rules, self.task
        images = None
        if template.images:
            images = template.images.fingerprint, self.part.images_folder(self.columns)
        return cache / f"tokens-v{VERSION}" / digest(self.part.identity, reading, tokenizing, images)


@dataclass(frozen=True)
class Store:
    """One file's tokens and index, in the cache. What is read is checked, and a damaged store is built again."""

    folder: Path
    examples: int
    fingerprint: str  # of the examples, whatever the file's name or container
    findings: Findings
    recipe: Recipe = field(repr=False)

    @property
    def file(self) -> str:
        """The name of the file that the examples came from."""
        return self.recipe.part.name

    def index(self) -> Array:
        """Returns the index, which has an entry for each example.

        It is mapped anew for each use, so that neither pages once read nor open files pile up in the process.
        """
        if not self.examples:
            return np.zeros(0, _ENTRY)
        return np.memmap(self.folder / "index.bin", _ENTRY, mode="r")

    def bad_row_digests(self) -> Array:
        """Returns the digests of the file's rows that couldn't be trained on."""
        return np.fromfile(self.folder / "bad-rows.bin", "<u8")

    def read(self, rows: Array) -> list[Example]:
        """Returns the examples with these numbers. If any is damaged, it builds the store again first."""
        examples = self._read_if_intact(rows)
        if examples is not None:
            return examples
        with FileLock(self.folder.with_suffix(".lock")):
            if self._read_if_intact(rows) is None:  # or else another process has mended it
                self._rebuild()
            examples = self._read_if_intact(rows)
            if examples is None:
                raise SapwoodError(f"The token store {self.folder} is damaged again. Choose another data.cache.")
        return examples

    def _read_if_intact(self, rows: Array) -> list[Example] | None:
        """Returns the examples with these numbers, or None if any of them isn't as it was written."""
        try:
            tokens = np.asarray(np.memmap(self.folder / "tokens.bin", _TOKENS, mode="r"))
            index = self.index()[rows]
            images_by_row = image_store.read_images(self.folder, rows, self.recipe.template.images)
        except (OSError, ValueError):
            return None
        entries = index[["offset", "tokens", "kind", "line", "digest"]].tolist()
        row_digests = index["row_digest"].tolist()
        examples = []
        for entry, row_digest, images in zip(entries, row_digests, images_by_row, strict=True):
            offset, length, kind, line, stored_digest = entry
            packed = tokens[offset : offset + length].copy()
            example = Example(packed, kind == PAIR, self.file, line, row_digest, images)
            if _example_digest(example) != stored_digest:
                return None
            examples.append(example)
        return examples

    def _rebuild(self) -> None:
        """Builds the store again, and stops the run if that gives other examples than it had."""
        damaged = f"the token store of {self.file}, {self.folder}, is damaged"
        warn(f"{damaged}, and is being built again.")
        totals = _build(self.folder, self.recipe, lambda _: None)
        if totals["fingerprint"] == self.fingerprint:
            return
        _files.remove(self.folder)
        raise SapwoodError(f"The run has stopped: {damaged}, and has been removed. Run the same command.")


def open_store(cache: Path, recipe: Recipe, advance: Callable[[int], None]) -> Store:
    """Returns a recipe's store, which it builds if need be. Of processes that start together, only one builds.

    The rest wait for it.
    """
    folder = recipe.folder(cache)
    if store := _open(folder, recipe):
        return store
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _open(folder, recipe):
            if image_store.have_changed(folder):
                _files.remove(folder)
            elif folder.exists():
                warn(f"the token store of {recipe.part.name}, {folder}, is damaged, and is being built again.")
                shutil.rmtree(folder)
            _build(folder, recipe, advance)
        store = _open(folder, recipe)
    assert store is not None
    return store


def remove_abandoned_drafts(cache: Path) -> None:
    """Removes the half-built stores that killed commands left."""
    for draft in cache.glob(f"tokens-v{VERSION}/.*.partial"):
        key = draft.name.removeprefix(".").removesuffix(".partial")
        with suppress(OSError):  # a lock that another process holds raises this too
            if draft.is_dir():
                with FileLock(draft.with_name(f"{key}.lock"), timeout=0):
                    shutil.rmtree(draft)


def _build(folder: Path, recipe: Recipe, advance: Callable[[int], None]) -> dict[str, Any]:
    """Tokenizes a recipe's file into a store at `folder`, and returns its counts and its fingerprint."""
    with _files.drafting(folder) as draft:
        with image_store.ImageWriter(draft) as image_writer:
            image_reader = recipe.template.images
            find_image = None
            if image_reader:
                find_image = image_reader.finder(recipe.part.images_folder(recipe.columns), image_writer.note_file)
            encoder = recipe.encoder(find_image)
            examples = encoder.examples(recipe.rows(advance), recipe.limit)
            try:
                totals = _write_examples(draft, examples, image_writer)
            except WrongTokens as refusal:
                raise Refused(f"{recipe.part.name}: {refusal}") from None
        np.array(encoder.bad_row_digests, "<u8").tofile(draft / "bad-rows.bin")
        facts = {**totals, **vars(encoder.findings)}
        _files.write_json(draft / "store.json", facts | {"checksum": _checksum(draft, facts)})
    return totals


def _example_digest(example: Example) -> int:
    return int.from_bytes(hashlib.blake2b(example.content, digest_size=8).digest())


def content_key_of(example: Example) -> int:
    """Returns the key by which an example that was just tokenized is held out, as a store's index has it."""
    return example.content_key or _example_digest(example)


def _kind_of(example: Example) -> int:
    if example.is_pair:
        return PAIR
    if example.is_desirable is not None:
        return LABELLED
    return 0


def _write_examples(folder: Path, examples: Iterable[Example], image_writer: image_store.ImageWriter) -> dict[str, Any]:
    """Writes the examples' tokens, index entries and images, and returns their counts and their fingerprint."""
    fingerprint = hashlib.sha256()
    offset = 0
    count = 0
    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "index.bin").open("wb") as index_file:
        for example in examples:
            example_digest = _example_digest(example)
            entry = (  # in the order of `_FIELDS`
                offset,
                example_digest,
                example.line,
                len(example),
                example.targets,
                example.longest,
                _kind_of(example),
                # An example without the keys of a row, such as a window of a long text, goes by its own digest.
                example.row_digest or example_digest,
                example.content_key or example_digest,
            )
            tokens_file.write(example.packed.astype(_TOKENS, copy=False).tobytes())
            index_file.write(np.array(entry, _ENTRY).tobytes())
            image_writer.add(count, example.images)
            fingerprint.update(example_digest.to_bytes(8))
            offset += len(example)
            count += 1
    return {"examples": count, "tokens": offset, "fingerprint": fingerprint.hexdigest()[:32]}


def _checksum(folder: Path, facts: dict[str, Any]) -> int:
    """Returns a checksum of all of a store but its tokens, which are many, and are checked as they are read."""
    checksum = zlib.crc32(digest(facts).encode())
    image_files = [name for name in image_store.CHECKSUMMED_FILES if (folder / name).exists()]
    for name in "index.bin", "bad-rows.bin", *image_files:
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _open(folder: Path, recipe: Recipe) -> Store | None:
    """Returns the store in a folder, or None if it can't be used.

    It may be absent, or damaged, as by a clean-up of the cache, or one of its images may have changed.
    """
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        facts = _files.read_json(folder / "store.json")
        sizes = [(folder / name).stat().st_size for name in ("index.bin", "tokens.bin")]
        expected_sizes = [facts["examples"] * _ENTRY.itemsize, facts["tokens"] * _TOKENS.itemsize]
        if sizes != expected_sizes:
            return None
        stored_checksum = facts.pop("checksum")
        if stored_checksum != _checksum(folder, facts):
            return None
        if image_store.have_changed(folder):
            return None
        return Store(folder, facts["examples"], facts["fingerprint"], Findings.from_json(facts), recipe)
    return None
