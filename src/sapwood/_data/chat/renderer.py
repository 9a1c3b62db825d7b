"""Runs a chat template, and finds in its text what the model must produce for one assistant turn.

Nothing here knows a particular template. What one does is found out by probing: rendering small chats whose texts are
markers, such as QUESTION and ANSWER, and looking at what stands around the markers.
"""

import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.images import ImageReader
from sapwood._data.read.messages import REASONING_KEYS, with_reasoning, without_reasoning
from sapwood._data.records import IMAGE_MARK, OPENING, BadRow, Chat, Message
from sapwood._errors import Refused, first_line

QUESTION: Message = {"role": "user", "content": "QUESTION"}
ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
_RESULT: Message = {"role": "tool", "content": "RESULT", "tool_call_id": "a" * 9, "name": "FUNCTION"}
_CONTINUATION_MARKER = "GOESONmarker"
# Used in place of a chat template where there is none.
_RAW_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'assistant': eos_token, 'system': '\n\n'}.get(message.role, '') }}{% endfor %}"
)
# Some templates insert today's date, which would change the tokens at midnight. Llama's fall back on this one.
_TODAY = datetime(2024, 7, 26)


def tool_call_message(id_: str = "a" * 9, arguments: Any = None) -> Message:
    """Returns an assistant's message for probing, which only calls a tool."""
    function = {"name": "FUNCTION", "arguments": arguments or {"x": "ARGUMENT"}}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": id_, "type": "function", "function": function}]}


@dataclass(frozen=True)
class Turn:
    """An assistant turn as the template renders it, and all that comes before it."""

    context: str
    reply: str
    trained: bool = True
    continues: bool = False  # `context` is only what follows the turn before


class _TurnEnding(NamedTuple):
    """How an assistant turn ends."""

    mark: str  # the text that ends a turn, which the model must produce
    trailer: str  # what the template writes after the mark
    is_written: bool  # whether the template writes the mark, or else it is added to the reply
    after_calls: str  # added in place of an unwritten mark, when the turn calls tools


class _ReasoningTags(NamedTuple):
    """What a model writes around its reasoning."""

    open: str
    close: str


_THINK_TAGS = _ReasoningTags("<think>\n", "\n</think>\n\n")
_CHANNEL_TAGS = _ReasoningTags("<|channel>thought\n", "\n<channel|>")


class Renderer:
    """One chat template with its variables. It renders chats, and splits an assistant turn into context and reply."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | dict[str, str] | None,
        variables: dict[str, Any],
        images: ImageReader | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self._images = images
        if not source:
            source = tokenizer.decode(tokenizer.begin) + _RAW_TEMPLATE
        self._source = source

    # Rendering

    def render(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        """Returns the text of a chat. Raises BadRow if the template refuses it."""
        adapted = [self.adapt_message(message) for message in messages]
        return self._run_template(adapted, tools, generation_prompt)

    def try_render(self, *messages: Message) -> str:
        """Returns the text of some messages, or "" if the template refuses them."""
        try:
            return self.render(list(messages))
        except BadRow:
            return ""

    def _run_template(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        """Runs the template on the messages exactly as they are given."""
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self._source
        if isinstance(source, dict):
            name = "tool_use" if tools and "tool_use" in source else "default"
            source = source[name]
        options = {
            "chat_template": _with_fixed_date(source),
            "add_generation_prompt": generation_prompt,
            **self._variables,
        }
        try:
            texts = render_jinja_template([messages], tools, **options)[0]
            return str(texts[0])
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses it ({first_line(error)[:200]})") from None

    def _writes(self, marker: str, *messages: Message) -> bool:
        """Returns whether the template accepts the messages as they are, and writes `marker`."""
        try:
            return marker in self._run_template(list(messages))
        except BadRow:
            return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template takes content only as a list of parts, as some templates for images do."""
        if self._writes("ANSWER", QUESTION, ANSWER):
            return False
        return self._writes("ANSWER", _in_parts(QUESTION), _in_parts(ANSWER))

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be JSON text, and whether empty content beside it must be null."""
        forms = (False, False), (True, False), (False, True), (True, True)
        for as_json, null_content in forms:
            message = _with_call_form(tool_call_message(), as_json, null_content)
            if self._writes("ARGUMENT", QUESTION, message):
                return as_json, null_content
        return forms[0]

    @cached_property
    def _writes_images(self) -> bool:
        """Whether the template writes the processor's mark for an image. One that doesn't is given it in the text."""
        assert self._images
        question = _in_parts(QUESTION | {"content": f"{IMAGE_MARK}QUESTION"})
        return self._writes(self._images.mark, question)

    def adapt_message(self, message: Message) -> Message:
        """Returns the message in the form that this template reads: text or parts, and calls as objects or JSON."""
        if self._images and "images" in message:
            if self._writes_images:
                return _in_parts(message)
            message = message | {"content": message["content"].replace(IMAGE_MARK, self._images.delimited_mark)}
        if self._needs_parts:
            return _in_parts(message)
        if "tool_calls" in message:
            return _with_call_form(message, *self._call_form)
        return message

    # Where a turn starts and ends

    @cached_property
    def ending(self) -> _TurnEnding:
        """How an assistant turn ends, as found from what the template writes after an answer."""
        try:
            _, marker, after_answer = self.render([QUESTION, ANSWER]).rpartition("ANSWER")
        except BadRow as bad:
            raise Refused(f"Even for a question and an answer, {bad}.") from None
        if not marker:
            raise Refused("The chat template doesn't write the assistant's content.")
        _, _, next_question = self.try_render(QUESTION, ANSWER, QUESTION).rpartition("ANSWER")
        first_word = re.match(r"\s*(\S+)", after_answer)
        if not first_word:
            return self._unwritten_ending(after_answer, next_question)

        # Where several special tokens end every turn, the model writes them all, and the last one is the mark.
        tokens = self._tokenizer.leading_special(after_answer)
        stripped = after_answer.rstrip()
        if len(tokens) > 1 and "".join(tokens) == stripped and next_question.startswith(after_answer):
            return _TurnEnding(tokens[-1], trailer=after_answer[len(stripped) :], is_written=True, after_calls="")

        # Otherwise the mark is the first word: the special token that it starts with, or else its text before any.
        special = self._tokenizer.first_special(after_answer)
        start = first_word.start(1)
        end = first_word.end()
        if special and special.start() < end:
            end = special.end() if special.start() == start else special.start()
        return _TurnEnding(after_answer[start:end], trailer=after_answer[end:], is_written=True, after_calls="")

    def _unwritten_ending(self, trailer: str, next_question: str) -> _TurnEnding:
        """Returns the ending for a template that writes no mark after an answer.

        The model ends on the token that starts the next role's turn, if there is one, or else on the EOS token.
        `next_question` is all that follows an answer when the user goes on.
        """
        if not trailer:
            user_tokens = self._tokenizer.leading_special(next_question)
            if user_tokens:
                with_result = self.try_render(QUESTION, tool_call_message(), _RESULT)
                without_result = self.try_render(QUESTION, tool_call_message())
                result_tokens = self._tokenizer.leading_special(with_result.removeprefix(without_result))
                after_calls = result_tokens[0] if result_tokens else user_tokens[0]
                return _TurnEnding(user_tokens[0], trailer="", is_written=False, after_calls=after_calls)
        if self._tokenizer.end is None:
            raise Refused("Neither the chat template nor the tokenizer has a token that ends a reply.")
        eos_token = self._tokenizer.pretrained.eos_token
        return _TurnEnding(eos_token, trailer, is_written=False, after_calls=eos_token)

    @cached_property
    def _opening(self) -> str:
        """The text that stands last in a context: the generation prompt, or else what closes the user's turn."""
        without_prompt = self.render([QUESTION])
        with_prompt = self.render([QUESTION], generation_prompt=True)
        if with_prompt.startswith(without_prompt):
            generation_prompt = with_prompt.removeprefix(without_prompt)
            if generation_prompt:
                return generation_prompt
        _, _, after_question = with_prompt.rpartition("QUESTION")
        return after_question

    @cached_property
    def end_of_calls(self) -> str:
        """The text that ends a turn that calls tools."""
        if self.ending.after_calls:
            return self.ending.after_calls
        try:
            turn = self.turn(Chat([QUESTION, tool_call_message()]), 1)
        except BadRow:
            return self.ending.mark
        # All of these texts are what follows the call's argument.
        _, _, as_last_turn = turn.reply.partition("ARGUMENT")
        rest_of_call = as_last_turn.removesuffix(self._tokenizer.last_special(as_last_turn))
        _, _, with_result = self.try_render(QUESTION, tool_call_message(), _RESULT).partition("ARGUMENT")
        tokens_before_result = []
        if with_result.startswith(rest_of_call):
            tokens_before_result = self._tokenizer.leading_special(with_result[len(rest_of_call) :])

        # A token that also stands between two calls can't be what ends the turn.
        two_calls = tool_call_message() | {"tool_calls": tool_call_message()["tool_calls"] * 2}
        between_calls = "".join(self.try_render(QUESTION, two_calls).split("ARGUMENT")[1:-1])
        if not tokens_before_result or rest_of_call == as_last_turn or tokens_before_result[0] in between_calls:
            return self.ending.mark
        return tokens_before_result[0]

    @cached_property
    def end_of_results(self) -> str:
        """The special token that closes a tool's result, or "" if there is none."""
        _, _, after_result = self.try_render(QUESTION, tool_call_message(), _RESULT).partition("RESULT")
        return self._tokenizer.last_special(after_result.rstrip())

    @cached_property
    def header(self) -> str:
        """The part of the generation prompt that every assistant turn has. The rest begins a reply for the model."""
        tags = self._reasoning_tags
        if not tags:
            return self._opening
        starts = [self._opening.find(tag.strip()) for tag in tags]
        first_tag = min((start for start in starts if start >= 0), default=None)
        return self._opening[:first_tag]

    def turn(self, chat: Chat, index: int) -> Turn:
        """Renders the assistant's message at `index` as the chat's last, and returns its context and its reply."""
        message = chat.messages[index]
        has_calls = "tool_calls" in message
        reasoning = message.get(REASONING_KEYS[0], "")
        # Reasoning that the template would drop is kept from it, and spliced into the reply afterwards.
        must_splice = bool(reasoning and self._reasoning_tags and not self.keeps_reasoning(has_calls))
        if reasoning and self.closes_reasoning:
            raise BadRow("the generation prompt leaves no room for the reasoning (see data.template_args)")
        if must_splice:
            message = without_reasoning(message)
        context, reply = self._context_and_reply(chat, index, message)
        reply = self._complete_reasoning(context, reply, reasoning if must_splice else "")

        ending = self.ending
        if not ending.is_written:
            mark = ending.after_calls if has_calls else ending.mark
            return Turn(context, reply.removesuffix(ending.trailer) + mark)
        if reply.endswith(ending.trailer):
            return Turn(context, reply.removesuffix(ending.trailer))
        trimmed = self._tokenizer.through_last_special(reply)
        return Turn(context, trimmed if trimmed else reply)

    def render_prefilled(self, chat: Chat, index: int) -> str:
        """Returns the context of a reply, and after it as much of the reply as the prompt has written."""
        prefill = chat.messages[index][OPENING]
        if prefill.lstrip().startswith("<think>") and "</think>" not in prefill:
            # No template can render reasoning that isn't closed.
            context = self.render(chat.messages[:index], chat.tools, generation_prompt=True)
            return re.sub(r"<think>\s*(</think>\s*)?\Z", "", context) + prefill
        marked_reply = {"role": "assistant", "content": prefill + _CONTINUATION_MARKER}
        turn = self.turn(replace(chat, messages=[*chat.messages[:index], marked_reply]), index)
        if _CONTINUATION_MARKER not in turn.reply:
            raise BadRow("the chat template drops the start of the reply that the prompt gives")
        rendered_prefill, _, _ = turn.reply.rpartition(_CONTINUATION_MARKER)
        return turn.context + rendered_prefill

    def _context_and_reply(self, chat: Chat, index: int, message: Message) -> tuple[str, str]:
        """Returns the context of the message at `index`, and the text that the template writes for `message` there."""
        earlier = chat.messages[:index]
        context = self.render(earlier, chat.tools, generation_prompt=True)
        whole = self.render([*earlier, message], chat.tools)
        if whole.startswith(context):
            return context, whole[len(context) :]

        # The template has rewritten something. The turn starts at the last header before the text depends on it.
        perturbed = self.render([*earlier, _perturbed(message)], chat.tools)
        unaffected = commonprefix([whole, perturbed])  # noqa: RUF071
        start = -1
        if self.header and context.endswith(self._opening):
            start = unaffected.rfind(self.header)
        if start < 0:
            raise BadRow("the chat template's generation prompt isn't how it starts this turn (see template_args)")
        turn = whole[start:]
        prefix = self._opening if turn.startswith(self._opening) else self.header
        return context, turn.removeprefix(prefix)

    # Reasoning

    @cached_property
    def _reasoning_tags(self) -> _ReasoningTags | None:
        """The tags around reasoning that the template's source mentions, if it mentions any."""
        source = str(self._source)
        for tags in _THINK_TAGS, _CHANNEL_TAGS:
            if any(tag.strip() in source for tag in tags):
                return tags
        return None

    @cached_property
    def closes_reasoning(self) -> bool:
        """Whether the generation prompt tells the model to answer at once."""
        tags = self._reasoning_tags
        if not tags:
            return False
        return self._opening.rstrip().endswith(tags.close.strip())

    @property
    def has_reasoning(self) -> bool:
        """Whether the template has any form for reasoning."""
        return bool(self._reasoning_tags) or self.keeps_reasoning(beside_calls=False)

    def keeps_reasoning(self, beside_calls: bool) -> bool:
        """Returns whether the template writes a last message's reasoning field, in an answer or beside tool calls."""
        return self._keeps_reasoning[beside_calls]

    @cached_property
    def _keeps_reasoning(self) -> list[bool]:
        messages = ANSWER, tool_call_message()  # indexed by `beside_calls`
        return ["REASON" in self.try_render(QUESTION, with_reasoning(message, "REASON")) for message in messages]

    @cached_property
    def keeps_inline_reasoning(self) -> bool:
        """Whether `<think>` in a reply is the model's own form, and the template leaves it there."""
        inline = ANSWER | {"content": self._tokenizer.escape("<think>\nREASON\n</think>\n\nANSWER")}
        _, _, text = self.try_render(QUESTION, inline).partition("QUESTION")
        return self._reasoning_tags is _THINK_TAGS and "REASON" in text and text.count("<think>") == 1

    def _complete_reasoning(self, context: str, reply: str, reasoning: str) -> str:
        """Adds to a reply the reasoning that the template left out, and closes any that the context has opened."""
        tags = self._reasoning_tags
        if not tags:
            return reply
        open_tag = tags.open.strip()
        close_tag = tags.close.strip()
        is_open = context.rstrip().endswith(open_tag)
        if is_open and reply.startswith(open_tag):
            reply = reply.removeprefix(open_tag)
            if context.endswith("\n"):
                reply = reply.removeprefix("\n")
        if reasoning:
            empty_reasoning = rf"^\s*({re.escape(open_tag)})?\s*{re.escape(close_tag)}\s*"
            reply = re.sub(empty_reasoning, "", reply)
            opening = "" if is_open else tags.open
            return f"{opening}{reasoning.strip()}{tags.close}{reply}"
        if is_open and close_tag not in reply:
            closing = tags.close if context.endswith("\n") else close_tag
            return closing + reply
        return reply


def _in_parts(message: Message) -> Message:
    """Returns a message with its content as a list of text and image parts."""
    pieces = [piece for piece in re.split(f"({IMAGE_MARK})", message["content"]) if piece]
    if not pieces:
        pieces = [""]
    parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def _with_call_form(message: Message, as_json: bool, null_content: bool) -> Message:
    """Returns a message with its calls' arguments as JSON text if `as_json`, and empty content as null if asked."""
    calls = []
    for call in message["tool_calls"]:
        if as_json:
            function = call["function"]
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            call = call | {"function": function | {"arguments": arguments}}
        calls.append(call)
    content = message["content"]
    if not content:
        content = None if null_content else ""
    return message | {"tool_calls": calls, "content": content}


def _perturbed(message: Message) -> Message:
    """Returns a message of the same structure, in which every text differs from the original's at its first letter."""
    changes: Message = {}
    for key in "content", *REASONING_KEYS:
        if key in message:
            changes[key] = _change_first_letter(message[key])
    renamed_calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"name": _change_first_letter(call["function"]["name"])}
        renamed_calls.append(call | {"function": function})
    if renamed_calls:
        changes["tool_calls"] = renamed_calls
    return message | changes


def _change_first_letter(text: str) -> str:
    """Returns a text with another first letter. A `<think>` tag before that letter is kept."""

    def replacement(start: re.Match[str]) -> str:
        think_tag = start[1] or ""
        letter = "b" if start[2] == "a" else "a"
        return think_tag + letter

    return re.sub(r"^\s*(<think>\s*)?(.)", replacement, text, count=1)


@lru_cache(maxsize=8)
def _with_fixed_date(source: str) -> str:
    """Returns a template's source with each call of `strftime_now` replaced by its result for `_TODAY`."""
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(_TODAY.strftime(call[2])), source)
