"""Parses what a model wrote into a message, with its reasoning, its content and its typed tool calls.

This is the only parser of replies. It finds a model's formats by rendering trial messages with the chat template, and
keeping the first known format that parses them back.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import regex

from sapwood._data.chat.renderer import ANSWER, QUESTION
from sapwood._data.chat.reply_formats import (
    CALL_FORMATS,
    FORMATS_IN_TEXT,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
    ResponseField,
    parse_literal,
)
from sapwood._data.chat.template import Template
from sapwood._data.read.messages import link_calls, with_reasoning
from sapwood._data.records import BadRow, Chat, Message

Call = dict[str, Any]  # a tool call's name and arguments
Definitions = Sequence[dict[str, Any]] | None  # the definitions of the tools on offer, in OpenAI's form

_MAX_OPENING_TOKENS = 32  # that a prompt writes of the model's turn, unless a row has begun the reply
# An argument of each JSON type, named for its type.
_TRIAL_ARGUMENTS = {
    "string": 'it\'s "a"\n\\b, c',
    "integer": -3,
    "number": 1.5,
    "boolean": False,
    "array": [1, "it's", None],
    "object": {"key": True},
}


@dataclass(frozen=True)
class ParsedReply:
    """One assistant turn, split into its reasoning, its content and its tool calls."""

    text: str = ""  # all that follows the reasoning, with any calls as they were written
    content: str = ""  # the text without the calls
    reasoning: str = ""
    calls: tuple[Call, ...] = ()

    @classmethod
    def plain(cls, text: str) -> "ParsedReply":
        """Returns a reply that has neither reasoning nor tool calls."""
        return cls(text, text)

    def message(self, reasoning_key: str = "reasoning_content") -> Message:
        """Returns the reply as a message in OpenAI's form, with the calls' arguments as objects."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message[reasoning_key] = self.reasoning
        if self.calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in self.calls]
        return message


class _Splitter:
    """Splits a text into the regions that one field of a response template describes, and the rest."""

    def __init__(self, field: ResponseField) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        rest = {"repeats": True, "join": "", "content_args": {"strip": False}}
        regions = {key: value for key, value in field.items() if key != "join"}
        regions |= {"repeats": True, "optional": True}
        self._template = load_response_template(
            {"start_anchor_pattern": r"\A", "fields": {"regions": regions, "rest": rest}}
        )

    def __call__(self, text: str, tools: Definitions = None) -> tuple[list[Any], str]:
        """Returns each region's value, and the text around them."""
        from transformers.utils.chat_parsing import parse_response

        parsed = parse_response(text, self._template, prefix="", tools=list(tools or ()))
        return parsed.get("regions", []), parsed.get("rest", "")


class CallReader:
    """Finds the tool calls of one format in a text."""

    def __init__(self, format: CallFormat) -> None:
        self.format = format
        self._split = _Splitter(format.field)

    def __call__(self, text: str, tools: Definitions = None) -> tuple[tuple[Call, ...], str]:
        """Returns the calls, and the text around them. If one is malformed there are none, and the text is whole."""
        try:
            regions, rest = self._split(text, tools)
            if self.format.read:
                regions = list(map(self.format.read, regions))
            written_calls = []
            for region in regions:
                if isinstance(region, list):
                    written_calls.extend(region)
                else:
                    written_calls.append(region)
            calls = tuple(map(_as_call, written_calls))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return (), text
        if not calls:
            return (), text
        if not self.format.has_types:
            calls = tuple(_with_types(call, tools) for call in calls)
        return calls, re.sub(self.format.framing, "", rest)


def _as_call(written: dict[str, Any]) -> Call:
    """Returns the name and arguments of a call, under whichever of the usual keys they stand. Raises if malformed."""
    function = written.get("function", written)
    (arguments,) = (function[key] for key in ("arguments", "parameters", "args") if key in function)
    if isinstance(arguments, str):
        arguments = parse_literal(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError(written)
    return {"name": function["name"], "arguments": arguments}


def _with_types(call: Call, tools: Definitions) -> Call:
    """Reads as values the arguments that transformers left as text, unless the tool's schema allows text there."""
    parameters = None
    for tool in tools or ():
        if tool["function"]["name"] == call["name"]:
            parameters = tool["function"].get("parameters")
            break
    schemas = _subschema(parameters, "properties")
    arguments = dict(call["arguments"])
    for name, value in arguments.items():
        if isinstance(value, str) and not _allows_text(_subschema(schemas, name), value):
            with suppress(ValueError, RecursionError):
                arguments[name] = parse_literal(value)
    return call | {"arguments": arguments}


def _subschema(schema: Any, key: str) -> dict[str, Any]:
    """Returns the object under a key, or an empty one, since rows' schemas are often not quite JSON schemas."""
    inner = schema.get(key) if isinstance(schema, dict) else None
    return inner if isinstance(inner, dict) else {}


def _allows_text(schema: dict[str, Any], text: str) -> bool:
    """Returns whether a schema, or one of its alternatives, takes any string or lists this one."""
    alternatives = []
    for key in "anyOf", "oneOf", "enum":
        if isinstance(schema.get(key), list):
            alternatives += schema[key]
    if text in alternatives or "str" in str(schema.get("type")):
        return True
    return any(_allows_text(alternative, text) for alternative in alternatives if isinstance(alternative, dict))


class _CallSupport(NamedTuple):
    """How far the tool calls that a template writes can be read back."""

    reader: CallReader | None
    fault: str | None  # why not every call that the template writes can be read back


class TurnMarks(NamedTuple):
    """What a model writes around its reasoning and its answer, apart from the end of its turn."""

    before_reasoning: str = "<think>"
    after_reasoning: str = "</think>"  # as far as the answer
    before_answer: str = ""  # in a turn that has no reasoning
    after_answer: str = ""


class MarkPatterns(NamedTuple):
    """Patterns for the marks that may come next in a turn. Unlike `re`'s, they can match the start of a mark."""

    in_reasoning: list[regex.Pattern[str]]
    in_answer: list[regex.Pattern[str]]
    of_calls: list[regex.Pattern[str]]


def _compiled(field: ResponseField, side: str, *others: str) -> list[regex.Pattern[str]]:
    """Returns patterns for what a field has on one `side`, which is "open" or "close", and then the `others`."""
    literals = field.get(side) or []
    patterns = list(map(re.escape, [literals] if isinstance(literals, str) else literals))
    patterns += [field.get(f"{side}_pattern"), *others]
    return [regex.compile(pattern, regex.DOTALL) for pattern in patterns if pattern and pattern != "(?!)"]


class ReplyParser:
    """Parses the replies of one chat template. It finds their formats by parsing back what the template writes."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        response_template = getattr(template.tokenizer.pretrained, "response_template", None) or {}
        self._published_fields = response_template.get("fields", {})

    @property
    def is_published(self) -> bool:
        """Whether the model's tokenizer comes with a response template, so that TRL parses its replies too."""
        return bool(self._published_fields)

    @property
    def reasoning_key(self) -> str:
        """The key under which a message has its reasoning."""
        format, _ = self._reasoning
        return format.key

    @property
    def why_no_calls(self) -> str | None:
        """The reason why the template can't carry tool calls, or None if it can."""
        return self._call_support.fault

    @cached_property
    def marks(self) -> TurnMarks:
        """The marks in a turn, as the template writes them. One with no form for reasoning gets `<think>` tags."""
        marks = TurnMarks()
        with suppress(BadRow):
            before_answer, _, after_answer = self._render_reply(ANSWER).partition("ANSWER")
            marks = marks._replace(before_answer=before_answer, after_answer=after_answer)
            with_reason = self._render_reply(with_reasoning(ANSWER, "REASON"))
            if match := re.match(r"(?s)(\s*\S.*)REASON(\s*\S.*)ANSWER", with_reason):
                marks = marks._replace(before_reasoning=match[1], after_reasoning=match[2])
        return marks

    @cached_property
    def mark_patterns(self) -> MarkPatterns:
        """The patterns by which a turn that is still growing is seen to go on from one of its parts to another."""
        format, _ = self._reasoning
        header = (
            self._template.reply_header if self._tokenizer.through_last_special(self._template.reply_header) else ""
        )
        # The field's own pattern may look ahead for the reasoning's end, and so could never be ruled out.
        opening = {"open": format.field.get("open") or self.marks.before_reasoning.strip()}
        closings = _compiled(format.field, "close")  # with which some turns begin, to say that they have no reasoning
        in_answer = _compiled(opening, "open", format.framing, re.escape(header)) + closings
        reader = self._call_support.reader
        of_calls = _compiled(reader.format.field, "open", reader.format.framing) if reader else []
        return MarkPatterns(closings, in_answer, of_calls)

    def opening(self, context: Sequence[int]) -> str:
        """Returns as much of the model's turn as a prompt has written, such as the start of its reasoning."""
        for tokens in context[-_MAX_OPENING_TOKENS:], context:
            opening = self._opening_in(self._tokenizer.decode_escaped(tokens))
            if opening is not None:
                return opening
        return ""

    def _opening_in(self, context: str) -> str | None:
        """Returns what follows the last reply header or tool result in a context, or None if it has neither."""
        marks = self._template.reply_header, self._template.end_of_results
        tails = [context.rpartition(mark)[2] for mark in marks if mark.strip() and mark in context]
        return min(tails, key=len, default=None)

    def parse(self, text: str, tools: Definitions = None) -> ParsedReply:
        """Parses a whole turn without its stop token, as `Tokenizer.decode_escaped` gives it."""
        header = self._template.reply_header
        if self._tokenizer.through_last_special(header):  # which some templates leave to the model after a tool result
            text = text.removeprefix(header)
        format, split = self._reasoning
        reader = self._call_support.reader
        reply = self._parse(text, format, split, reader, tools)
        if reader:
            return reply
        # Where the template's calls can't be read, calls are spelled out in the text, and train as part of the content.
        calls, _ = self.calls_in_text(reply.content, tools)
        return replace(reply, calls=calls)

    def calls_in_text(self, text: str, tools: Definitions = None) -> tuple[tuple[Call, ...], str]:
        """Returns the calls that a row spells out in one of the usual ways, and the text around them."""
        if '"name"' in text or "<function=" in text:
            for reader in self._readers_of_text:
                calls, rest = reader(text, tools)
                if calls:
                    return calls, rest
        return (), text

    @cached_property
    def _readers_of_text(self) -> list[CallReader]:
        return [CallReader(CALL_FORMATS[name]) for name in FORMATS_IN_TEXT]

    def _parse(
        self, text: str, format: ReasoningFormat, split: _Splitter, reader: CallReader | None, tools: Definitions
    ) -> ParsedReply:
        """Parses a turn in the given formats: `split` takes out the reasoning, and then `reader` the calls."""
        thoughts, answer = split(text)
        calls: tuple[Call, ...] = ()
        content = answer
        if reader:
            calls, content = reader(answer, tools)
        content = re.sub(format.framing, "", content)
        unescape = self._tokenizer.unescape
        return ParsedReply(
            text=unescape(answer if calls else content),
            content=unescape(content),
            reasoning=unescape("\n".join(filter(None, thoughts))),
            calls=tuple(map(unescape, calls)),
        )

    # Finding the formats

    def _render_reply(self, message: Message, tools: Definitions = None) -> str:
        """Returns the turn that the model has to write for a message, as `parse` takes it."""
        template = self._template
        chat = Chat(link_calls([QUESTION, message]), list(tools) if tools else None)
        (turn,), _ = template.turns(replace(chat, from_columns=True), train_on="last", max_characters=2**30)
        opening = self._opening_in(turn.context) or ""
        end = template.end_of_calls if "tool_calls" in message else template.end_of_turn
        return opening + turn.reply.removesuffix(end).removesuffix(template.end_of_turn)

    @cached_property
    def _reasoning(self) -> tuple[ReasoningFormat, _Splitter]:
        """The format of the template's reasoning, and its splitter.

        A template with no form for reasoning gets `<think>` tags, which models learn to write all the same.
        """
        trial_texts = {}
        for reasoning in "", "REASON":
            with suppress(BadRow):
                trial_texts[reasoning] = self._render_reply(with_reasoning(ANSWER, reasoning))

        def parses_back(format: ReasoningFormat, split: _Splitter) -> bool:
            replies = [self._parse(text, format, split, reader=None, tools=None) for text in trial_texts.values()]
            return all(
                reply.reasoning == reasoning and reply.content.strip() == "ANSWER"
                for reasoning, reply in zip(trial_texts, replies, strict=True)
            )

        published = [
            ReasoningFormat(self._published_fields[key], key=key)
            for key in ("reasoning_content", "thinking")
            if key in self._published_fields
        ]
        for format in (*REASONING_FORMATS.values(), *published):
            with suppress(ValueError):  # a published field that this transformers doesn't know
                split = _Splitter(format.field)
                if parses_back(format, split):
                    if published:
                        format = format._replace(key=published[0].key)
                    return format, split
        return REASONING_FORMATS["think"], _Splitter(REASONING_FORMATS["think"].field)

    def _call_readers(self) -> Iterator[CallReader]:
        """Yields a reader for each known format of calls, and last one for the tokenizer's own, if it has one."""
        yield from map(CallReader, CALL_FORMATS.values())
        with suppress(KeyError, ValueError):
            yield CallReader(CallFormat(self._published_fields["tool_calls"]))

    @cached_property
    def _call_support(self) -> _CallSupport:
        """The reader for the template's calls, found with an easy call and one whose arguments need escaping."""
        properties = {kind: {"type": kind} for kind in _TRIAL_ARGUMENTS} | {"digits": {"type": "string"}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
        easy_call: Call = {"name": "f", "arguments": {"digits": "7"}}
        hard_call: Call = {"name": "f", "arguments": _TRIAL_ARGUMENTS}
        try:
            easy_text = self._render_reply(ParsedReply(calls=(dict(easy_call),)).message())
            hard_text = self._render_reply(ParsedReply(calls=(dict(hard_call),)).message())
        except BadRow:
            return _CallSupport(None, "it doesn't write tool calls")

        support = _CallSupport(None, "it writes tool calls in a form that Sapwood can't read")
        for reader in self._call_readers():
            format, split = self._reasoning
            easy_reply = self._parse(easy_text, format, split, reader, tools)
            hard_reply = self._parse(hard_text, format, split, reader, tools)
            if easy_reply.calls == (easy_call,) and not easy_reply.content.strip():
                if hard_reply.calls == (hard_call,):
                    return _CallSupport(reader, None)
                support = _CallSupport(reader, "it doesn't escape a call's arguments, so not all can be read back")
        return support
