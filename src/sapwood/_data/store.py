"""The token store: each file's examples, tokenized once and mapped from disk."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from sapwood import _files
from sapwood._config.schema import Columns
from sapwood._data import forms
from sapwood._data.encode import Encoder, Findings, Rules
from sapwood._data.examples import Example
from sapwood._data.sources import Part
from sapwood._data.template import Template
from sapwood._forest import Array
from sapwood._hashing import digest

VERSION = 1  # raise it whenever the same settings would give other bytes
INDEX = np.dtype(
    [
        ("offset", "<i8"),
        ("digest", "<u8"),  # of the tokens and targets
        ("line", "<i8"),
        ("tokens", "<i4"),
        ("targets", "<i4"),
        ("longest", "<i4"),  # the most tokens that must share a forest: a sequence's, or a pair's
        ("is_pair", "<i4"),
    ]
)
_TOKENS = np.dtype("<u4")


@dataclass(frozen=True)
class Store:
    """One file's tokens and index, in the cache."""

    folder: Path
    file: str
    examples: int
    fingerprint: str  # of the examples, whatever the file's name or container
    findings: Findings

    def index(self) -> Array:
        """Mapped anew for each use: pages once read then don't pile up in the process, nor do open files."""
        return np.memmap(self.folder / "index.bin", INDEX, mode="r") if self.examples else np.zeros(0, INDEX)

    def read(self, rows: Array) -> list[Example]:
        tokens = np.asarray(np.memmap(self.folder / "tokens.bin", _TOKENS, mode="r"))
        entries = self.index()[rows][["offset", "tokens", "is_pair", "line"]].tolist()
        return [Example(tokens[at : at + n].copy(), bool(pair), self.file, line) for at, n, pair, line in entries]


def open_store(
    cache: Path,
    part: Part,
    template: Template,
    columns: Columns,
    rules: Rules,
    limit: int | None,
    advance: Callable[[int], None],
) -> Store:
    """Builds the part's store unless it is there. Of processes that start together, one builds and the rest wait."""
    key = digest(part.identity, template.tokenizer.fingerprint, template.fingerprint, columns, rules, limit)
    folder = cache / f"tokens-v{VERSION}" / key
    if store := _read(folder, part.name):
        return store
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _read(folder, part.name):
            shutil.rmtree(folder, ignore_errors=True)
            encoder = Encoder(template, columns, rules)
            rows = part.read(partial(forms.is_header, columns=columns), advance)
            with _files.drafting(folder) as draft:
                totals = _write(draft, encoder.examples(rows, limit))
                _files.write_json(draft / "store.json", {"version": VERSION, **totals, **vars(encoder.findings)})
    store = _read(folder, part.name)
    assert store is not None
    return store


def _write(folder: Path, examples: Iterable[Example]) -> dict[str, object]:
    fingerprint, offset, count = hashlib.sha256(), 0, 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
        for example in examples:
            content = example.packed.astype(_TOKENS, copy=False).tobytes()
            name = hashlib.blake2b(content, digest_size=8).digest()
            entry = offset, int.from_bytes(name), example.line, len(example), example.targets, example.longest
            tokens.write(content)
            index.write(np.array((*entry, example.is_pair), INDEX).tobytes())
            fingerprint.update(name)
            offset, count = offset + len(example), count + 1
    return {"examples": count, "tokens": offset, "fingerprint": fingerprint.hexdigest()[:32]}


def _read(folder: Path, file: str) -> Store | None:
    """Nothing, if the store is absent or has lost part of a file, as to a clean-up of the cache."""
    try:
        facts = _files.read_json(folder / "store.json")
        sizes = [(folder / name).stat().st_size for name in ("index.bin", "tokens.bin")]
    except (FileNotFoundError, ValueError):
        return None
    if sizes != [facts["examples"] * INDEX.itemsize, facts["tokens"] * _TOKENS.itemsize]:
        return None
    findings = Findings(
        facts["rows"], facts["truncated"], Counter(facts["notes"]), Counter(facts["bad"]), facts["first_bad"]
    )
    return Store(folder, file, facts["examples"], facts["fingerprint"], findings)
