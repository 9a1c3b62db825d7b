"""Turns the rows that a lane gives into examples, with the same checks as data that is tokenized beforehand."""

import threading
from collections.abc import Iterator

from sapwood._data.examples import Example
from sapwood._data.store.findings import Findings
from sapwood._data.store.token_store import content_key_of
from sapwood._data.stream.lanes import Excerpt
from sapwood._data.stream.stream import Stream
from sapwood._errors import Refused, ShardFailed


class StreamTokenizer:
    """Tokenizes for all of a stream's corpora, one excerpt at a time: a user's transform needn't be thread-safe."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        samples = [store.findings for source in stream.sources for store in source.sample.stores]
        self._said = {key for findings in samples for key, _ in _notices(findings, "")}

    def examples(self, excerpt: Excerpt, notices: dict[str, str]) -> list[Example]:
        """Returns the examples to train on, and adds to `notices` what the sample didn't already show.

        It raises `ShardFailed` for a bad row, unless those are skipped.
        """
        stream = self._stream
        title = excerpt.span.title
        encoder = stream.sources[excerpt.span.source].recipe.encoder()
        with self._lock:
            try:
                rows = stream.transform.kept_rows(excerpt.rows) if stream.transform else excerpt.rows
                examples = list(encoder.examples(rows))
            except Refused as refusal:
                raise ShardFailed(f"{title}: {refusal}") from None

        for example in examples:
            if example.is_pair or example.is_desirable is not None:
                raise ShardFailed(f"{title}, line {example.line}, is a preference, unlike the rows before it.")
        if encoder.findings.bad and not stream.skips_bad_rows:
            bad_row = _first_bad_row(encoder.findings, title, next(iter(encoder.findings.bad)))
            raise ShardFailed(f"{bad_row}\nLeave such rows out with data.bad_rows=skip.")
        for key, text in _notices(encoder.findings, title):
            if key not in self._said:
                notices.setdefault(key, text)
        if stream.held_out:
            return [example for example in examples if content_key_of(example) not in stream.held_out]
        return examples


def _first_bad_row(findings: Findings, title: str, cause: str) -> str:
    line, detail = findings.first_bad[cause][0]
    remark = f" ({detail})" if detail else ""
    return f"{title}, line {line}, can't be trained on: {cause}{remark}."


def _notices(findings: Findings, title: str) -> Iterator[tuple[str, str]]:
    """Yields what the user should hear of some rows, each with a key that is the same for other rows of the kind."""
    for cause in findings.bad:
        yield f"bad {cause}", f"{_first_bad_row(findings, title, cause)} All such rows are left out."
    if findings.truncated:
        yield "truncated", f"rows lose their end to data.max_length, first in {title}."
    for note in findings.notes:
        yield f"note {note}", f"in some chats, {note}, first in {title}."
    for name in findings.unused:
        yield f"unused {name}", f"{name} isn't used, first in {title}."
