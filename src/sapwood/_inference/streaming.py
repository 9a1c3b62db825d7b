"""Reads a reply as it grows, a piece at a time, without decoding or parsing all of it again for each token."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import regex

from sapwood._console import printable, say
from sapwood._inference.replies import Reply, ReplyReader, Request, StopCriteria

_CONTEXT_TOKENS = 4  # enough for a tokenizer to know that a word isn't the text's first, and so keep its space
_PROBE = "\ufdd3"  # a noncharacter, which stands for some text that is no part of any mark


class TextStream:
    """Turns a reply's tokens into its text, up to the first stop token or stop string.

    Until the reply is done, it holds back half of a character, and what may be the start of a stop string.
    """

    def __init__(self, stop_criteria: StopCriteria, context: Sequence[int] = ()) -> None:
        """The text is decoded as it goes on from the tokens in `context`."""
        self._stop_criteria = stop_criteria
        self._decoded = list(context[-_CONTEXT_TOKENS:])  # the latest tokens whose text is known
        self._undecoded: list[int] = []
        self._withheld = ""
        self._has_stopped = False

    def add(self, tokens: Sequence[int], is_done: bool) -> str:
        """Takes in the reply's next tokens, and returns the text that they settle."""
        if self._has_stopped:
            return ""
        stop_criteria = self._stop_criteria
        self._undecoded += [token for token in tokens if token not in stop_criteria.tokens]
        text = self._withheld + self._decode(is_done)

        stop_string_starts = [text.index(string) for string in stop_criteria.strings if string in text]
        self._has_stopped = is_done or bool(stop_string_starts)
        if self._has_stopped:
            return text[: min(stop_string_starts, default=len(text))]
        end = 0
        while end < len(text) and not any(string.startswith(text[end:]) for string in stop_criteria.strings):
            end += 1
        self._withheld = text[end:]
        return text[:end]

    def _decode(self, is_done: bool) -> str:
        """Returns the text of the tokens that have none yet, or "" if they end within a character."""
        decode = self._stop_criteria.tokenizer.decode
        text = decode(self._decoded + self._undecoded)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not is_done:
            return ""
        new_text = text[len(decode(self._decoded)) :]
        if new_text:
            self._decoded = self._undecoded
            self._undecoded = []
        return new_text


class _Mark(NamedTuple):
    """The place in a text of a mark, or of what may become one. The least of several is the one to deal with first."""

    start: int
    is_whole: bool
    is_harmless: bool  # if not, it begins a tool call
    end: int


class TurnStream:
    """Splits a growing turn into its `reasoning` and its `answer`, as far as later tokens can't change them.

    The reply parser is asked only after one of the chat template's marks, and the text between marks is just appended.
    Where tools are on offer, nothing is added from the first call on, since only the whole turn shows what a call is.
    """

    def __init__(self, reader: ReplyReader, request: Request) -> None:
        self.reasoning = ""
        self.answer = ""
        self._reader = reader
        self._patterns = reader.parser.mark_patterns
        self._may_call = bool(request.tools)
        self._text_stream = TextStream(reader.stop_criteria)
        self._tokens: list[int] = []
        self._settled = ""  # the turn's text so far, with its marks, that is accounted for
        self._unsettled = reader.parser.opening(request.prompt)
        self._is_reasoning = False
        self._waits_for_the_end = False

    def add(self, tokens: Sequence[int]) -> None:
        """Takes in the next tokens of a turn that isn't done."""
        if self._waits_for_the_end:
            return
        self._tokens += tokens
        self._unsettled += self._text_stream.add(tokens, is_done=False)
        while not self._waits_for_the_end:
            mark = self._next_mark()
            plain_text = self._settle(mark.start)
            if self._is_reasoning:
                self.reasoning += plain_text
            else:
                self.answer += plain_text
            if not mark.is_whole:
                return
            if mark.is_harmless:
                self._settle(mark.end - mark.start)
                self._parse_settled()
            else:
                self._waits_for_the_end = True

    def _settle(self, length: int) -> str:
        """Counts the first characters of the unsettled text as settled, and returns them."""
        text = self._unsettled[:length]
        self._settled += text
        self._unsettled = self._unsettled[length:]
        return text

    def _next_mark(self) -> _Mark:
        """Returns the first mark in the unsettled text. If there is none, it is the one that may follow that text."""
        patterns = self._patterns.in_reasoning if self._is_reasoning else self._patterns.in_answer
        call_patterns = self._patterns.of_calls if self._may_call and not self._is_reasoning else ()
        before = _PROBE if self.answer.strip() else ""  # some marks count only at the answer's start
        text = before + self._unsettled
        marks = [_Mark(len(self._unsettled), False, True, len(self._unsettled))]
        for pattern in (*patterns, *call_patterns):
            match: regex.Match[str] | None = pattern.search(text, len(before), partial=True)
            if match:
                is_call = pattern in call_patterns
                may_grow = match.partial or match.end() == len(text)
                is_whole = not may_grow and (is_call or match.end() > match.start())
                marks.append(_Mark(match.start() - len(before), is_whole, not is_call, match.end() - len(before)))
        return min(marks)

    def _parse_settled(self) -> None:
        """Parses the settled text, which ends with a mark, to see where the text after it will belong."""
        tokenizer = self._reader.stop_criteria.tokenizer
        is_only_spelled = tokenizer.decode_escaped(self._tokens) != tokenizer.decode(self._tokens)
        parsed = self._reader.parser.parse(self._settled + _PROBE)
        self._is_reasoning = parsed.reasoning.endswith(_PROBE)
        if is_only_spelled or not (self._is_reasoning or parsed.text.endswith(_PROBE)):
            self._waits_for_the_end = True
            return
        self.reasoning = parsed.reasoning.removesuffix(_PROBE)
        self.answer = parsed.text.removesuffix(_PROBE)


class GrowingText:
    """Remembers how much of a text has been passed on, so that each part of it is passed on once."""

    def __init__(self) -> None:
        self._passed_on = ""

    def new_part(self, text: str, is_final: bool = False) -> str:
        """Returns what `text` adds to what has been passed on.

        If the text no longer starts with that, its final form is returned whole, on a new line.
        """
        if not text.startswith(self._passed_on):
            return f"\n{text}" if is_final and text else ""
        new_text = text[len(self._passed_on) :]
        self._passed_on = text
        return new_text


class ReplyStream:
    """A callback that is given a reply as it grows. It shows its answer, and its reasoning on standard error."""

    def __init__(self, reader: ReplyReader, request: Request, stream: Callable[[str], None]) -> None:
        self._parse_whole = partial(reader.last_turn, request)
        self._stream = stream
        self._turn = TurnStream(reader, request)
        self._tokens_read = 0
        self._reasoning = GrowingText()
        self._answer = GrowingText()

    def __call__(self, reply: Reply) -> None:
        if reply.is_done:
            parsed = self._parse_whole(reply)
            self._show(parsed.reasoning, parsed.text, is_final=True)
        else:
            self._turn.add(reply.tokens[self._tokens_read :])
            self._tokens_read = len(reply.tokens)
            answer = "" if self._turn.answer.isspace() else self._turn.answer  # reasoning may yet follow
            self._show(self._turn.reasoning.strip(), answer, is_final=False)

    def _show(self, reasoning: str, answer: str, is_final: bool) -> None:
        if reasoning and (answer or is_final):  # the reasoning is over
            reasoning += "\n\n"
        say(self._reasoning.new_part(reasoning), end="")
        if new_text := self._answer.new_part(answer, is_final):
            self._stream(printable(new_text))
