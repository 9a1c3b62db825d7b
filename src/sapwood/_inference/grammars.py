"""Restricts replies to JSON that follows a schema, with llguidance.

A grammar describes the model's whole turn: any reasoning, the JSON, and the marks that the chat template puts around
them. Its matcher first takes in as much of that turn as the prompt has written.
"""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from sapwood._config.json_schema import MAX_SCHEMA_CHARACTERS
from sapwood._data.chat.template import Template
from sapwood._errors import Refused, first_line
from sapwood._forest import Array
from sapwood._inference.replies import Grammar, Matcher, Reply, ReplyReader, StopCriteria

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 64
_MAX_CAUSE_CHARACTERS = 200
# Compact, spaced and indented JSON all fit this, and no run of white space that fits it is endless.
_WHITE_SPACE = r"[ \t]{1,2}|[ \t]?(\r?\n){1,2}[ \t]{0,64}"
# These replace any options for llguidance in the schema itself, with which keywords could be ignored in silence.
_JSON_OPTIONS = {"whitespace_pattern": _WHITE_SPACE, "json_allow_general_unicode_escapes": True}
_KEYWORDS_OF_SHAPE = {"type", "properties", "required", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# Those of llguidance's causes that speak of its own options, by a phrase in each.
_REWORDED_CAUSES = {
    "does not fetch resources": "it has a $ref to another document, which is never fetched. Put that under $defs",
    "oneOf constraints": "it has a oneOf whose alternatives may overlap. Use anyOf",
    "regex parse error": "it has a pattern that is malformed, or that looks ahead or behind",
}


class JsonGrammars:
    """Compiles JSON schemas for one model, and keeps the latest ones. Any thread may call it."""

    def __init__(self, template: Template, reader: ReplyReader) -> None:
        self._template = template
        self._reader = reader
        self._lock = threading.Lock()
        self._vocabulary: _Vocabulary | None = None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, schema: Mapping[str, Any], prompt_tokens: Sequence[int] = (), is_chat: bool = True) -> Grammar:
        """Returns the grammar for the replies to a prompt. Raises `Refused` if the schema can't be used.

        Unless `is_chat`, the prompt is plain text, and the JSON follows it at once.
        """
        schema_text = _schema_text(schema)
        vocabulary = self._loaded_vocabulary()
        if not is_chat:
            return _JsonGrammar(self._compiled(schema_text, False), vocabulary)

        parser = self._reader.parser
        opening = parser.opening(prompt_tokens)
        matcher = self._after(opening, self._compiled(schema_text, self._may_reason(prompt_tokens)))
        if matcher.is_error():  # a prompt may close the reasoning in a way of its own
            matcher = self._after(parser.parse(opening).text.lstrip(), self._compiled(schema_text, False))
        if matcher.is_error():
            raise Refused("The prompt begins the reply with text that the JSON schema doesn't allow.")
        return _JsonGrammar(matcher, vocabulary)

    def _after(self, text: str, matcher: "LLMatcher") -> "LLMatcher":
        """Returns a matcher that has taken in a text, and is in error if it couldn't. The given one isn't changed."""
        if text:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(self._template.tokenizer.encode(text, at_start=False))
        return matcher

    def _loaded_vocabulary(self) -> "_Vocabulary":
        with self._lock:  # it takes about a second, which is to be spent once
            if self._vocabulary is None:
                self._vocabulary = _Vocabulary(self._reader.stop_criteria)
            return self._vocabulary

    def _may_reason(self, prompt_tokens: Sequence[int]) -> bool:
        """Returns whether the template, the vocabulary or the prompt shows that the model may begin with reasoning.

        Any other model would be lost in free text if it chanced on the first token of the opening mark.
        """
        tokenizer = self._template.tokenizer
        mark = self._reader.parser.marks.before_reasoning.strip()
        is_a_token = len(tokenizer.encode(mark, at_start=False)) == 1
        return self._template.invites_reasoning or is_a_token or mark in tokenizer.decode(prompt_tokens)

    def _compile(self, schema_text: str, may_reason: bool) -> "LLMatcher":
        """Returns a matcher at the start of a turn, which is only ever copied."""
        from llguidance import LLMatcher, LLParserLimits

        lark = self._turn_in_lark(schema_text, may_reason)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._loaded_vocabulary().tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise Refused(f"The JSON schema can't be used: {_cause_in(matcher.get_error())}.")
        keys = json.loads(schema_text).keys() - {"x-guidance"}
        if keys and not keys & _KEYWORDS_OF_SHAPE:  # such as an example of a reply, or a request that holds the schema
            raise Refused('The JSON schema would allow anything, since it has no keyword such as "type" at its top.')
        return matcher

    def _turn_in_lark(self, schema_text: str, may_reason: bool) -> str:
        """Returns the grammar of a turn, in llguidance's dialect of Lark."""
        marks = self._reader.parser.marks
        # Without `no_forcing`, text that the schema fixes would have one tokenization, and maybe not the model's.
        rules = ['%llguidance {"no_forcing": true}', f"SPACE: /{_WHITE_SPACE}/", f"answer: %json {schema_text}"]
        beginnings = [self._symbols_of(marks.before_answer)]
        if may_reason:
            closing_mark, *after_closing = self._symbols_of(marks.after_reasoning)
            opening_marks = self._symbols_of(marks.before_reasoning)
            if closing_mark.startswith('"'):  # free text could run past a literal, but not past a special token
                rules.append(f"reasoning[lazy]: /(?s:.*)/ {closing_mark}")
            else:
                rules.append(f"reasoning: /(?s:.*)/ {closing_mark}")
            beginnings = [[*opening_marks, "reasoning", *after_closing]]
            # A mark that closes reasoning may stand only at the end of some.
            if closing_mark not in self._symbols_of(marks.before_answer):
                beginnings.append(self._symbols_of(marks.before_answer))
        elif marks.after_reasoning.strip() in marks.before_answer:
            beginnings = []
        stop_strings = [self._symbols_of(string) for string in self._reader.stop_criteria.strings]
        after_answer = [self._symbols_of(marks.after_answer)]
        rules.append(
            f"start: SPACE? {_any_of(beginnings)} answer SPACE? {_any_of(after_answer)} {_any_of(stop_strings)}"
        )
        return "\n".join(rules)

    def _symbols_of(self, marks: str) -> list[str]:
        """Returns some marks as a grammar's symbols: special tokens by id, and the words between them as literals."""
        vocabulary = self._loaded_vocabulary().tokenizer
        symbols = []
        text = b""

        def literals() -> list[str]:
            return [json.dumps(word, ensure_ascii=False) for word in text.decode(errors="ignore").split()]

        for token in self._template.tokenizer.encode(marks, at_start=False):
            if vocabulary.is_special_token(token):
                symbols += [*literals(), f"<[{token}]>"]
                text = b""
            else:
                text += vocabulary.decode_bytes([token])
        return symbols + literals()


def _any_of(alternatives: list[list[str]]) -> str:
    """Returns an expression for at most one of some runs of symbols, with optional white space after each symbol."""
    runs = [" ".join(f"{symbol} SPACE?" for symbol in symbols) for symbols in alternatives if symbols]
    return f"({' | '.join(runs)})?" if runs else ""


def _schema_text(schema: Any) -> str:
    """Returns a schema as JSON, with its keys in their order, since a reply's properties come in that order."""
    if not isinstance(schema, Mapping):
        raise Refused('The JSON schema should be an object, such as {"type": "object"}.')
    try:
        text = json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"The JSON schema isn't JSON: {first_line(error)}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise Refused(f"The JSON schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters.")
    return text


def _cause_in(error: str) -> str:
    """Returns the cause in one of llguidance's errors, without its place in a grammar that the user never wrote."""
    for phrase, cause in _REWORDED_CAUSES.items():
        if phrase in error:
            return cause
    cause = error.strip().partition("\n")[0]
    cause = re.sub(r"^(at \d+\(\d+\): |failed to (compile|parse) JSON schema: )+", "", cause)
    return cause[:_MAX_CAUSE_CHARACTERS].rstrip(". ")


class _Vocabulary:
    """A model's tokens as llguidance reads them, and those that would end a reply."""

    def __init__(self, stop_criteria: StopCriteria) -> None:
        from llguidance import LLTokenizer

        backend = stop_criteria.tokenizer.pretrained.backend_tokenizer
        self.stop_tokens = sorted(stop_criteria.tokens)
        known_stop_tokens = [token for token in self.stop_tokens if token < backend.get_vocab_size()]
        try:
            self.tokenizer = LLTokenizer(
                backend.to_str(), eos_token=known_stop_tokens or None, slices=LLTokenizer.json_slices()
            )
        except ValueError as error:
            raise Refused(f"A JSON schema can't be used with this tokenizer: {_cause_in(str(error))}.") from None

        self.longest_stop_string = 0  # in bytes
        # For each beginning of a stop string, the tokens that would complete the string after it.
        self._completing: dict[bytes, list[int]] = {}
        if stop_criteria.strings:
            spellings = [self.tokenizer.decode_bytes([token]) for token in range(self.tokenizer.vocab_size)]
            for string in stop_criteria.strings:
                self._add_stop_string(string.encode(), spellings)

    def _add_stop_string(self, string: bytes, spellings: list[bytes]) -> None:
        self.longest_stop_string = max(self.longest_stop_string, len(string))
        containing = [token for token, spelling in enumerate(spellings) if string in spelling]
        self._completing.setdefault(b"", []).extend(containing)
        for length in range(1, len(string)):
            rest = string[length:]
            completing = [token for token, spelling in enumerate(spellings) if spelling.startswith(rest)]
            self._completing.setdefault(string[:length], []).extend(completing)

    def completing_a_stop_string(self, text: bytes) -> list[int]:
        """Returns the tokens that would complete a stop string if they came after this text."""
        return [token for beginning, tokens in self._completing.items() if text.endswith(beginning) for token in tokens]


@dataclass(frozen=True)
class _JsonGrammar:
    """A compiled schema, at the point where a prompt leaves the turn."""

    matcher: "LLMatcher"
    vocabulary: _Vocabulary

    def start(self) -> Matcher:
        return _JsonMatcher(self.matcher.deep_copy(), self.vocabulary)


class _JsonMatcher:
    """Follows one reply, and keeps it from ending until its JSON is whole."""

    def __init__(self, matcher: "LLMatcher", vocabulary: _Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._tail = b""  # as much of the reply's end as a stop string could start in
        self._has_been_whole = False
        self._error: str | None = None

    def allowed(self, vocab_size: int) -> Array:
        vocabulary = self._vocabulary
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        # The model may have more tokens than its tokenizer, which are never allowed, or fewer.
        is_allowed = np.unpackbits(bits, count=max(vocab_size, 8 * len(bits)), bitorder="little").view(bool)
        is_whole = self._matcher.is_accepting()
        self._has_been_whole |= is_whole
        if not self._has_been_whole:
            is_allowed[vocabulary.completing_a_stop_string(self._tail)] = False
        is_allowed = is_allowed[:vocab_size]
        is_allowed[[token for token in vocabulary.stop_tokens if token < vocab_size]] = is_whole

        if self._matcher.is_error():
            self._error = _cause_in(self._matcher.get_error())
        elif not is_allowed.any():
            self._error = "the model has no token with which to go on"
        if self._error:
            is_allowed[:] = True  # whichever is drawn, `advance` ends the reply
        return is_allowed

    def advance(self, reply: Reply) -> None:
        token = reply.tokens[-1]
        if not self._error and not reply.is_done and not self._matcher.consume_token(token):
            self._error = _cause_in(self._matcher.get_error())
        if self._error:
            reply.error = f"the reply couldn't follow the JSON schema: {self._error}"
            reply.is_done = True
        elif not reply.is_done and self._vocabulary.longest_stop_string:
            self._tail += self._vocabulary.tokenizer.decode_bytes([token])
            self._tail = self._tail[-self._vocabulary.longest_stop_string :]
