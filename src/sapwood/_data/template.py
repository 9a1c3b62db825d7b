"""Chat templates: for each assistant turn, the context that it has at inference and what the model must produce.

Nothing here knows a particular template. What one does is found out by rendering small chats of markers.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from sapwood._data.messages import REASONING_KEYS
from sapwood._data.records import BadRow, Chat, Message
from sapwood._data.tokenizer import Tokenizer
from sapwood._errors import Refused, first_line
from sapwood._hashing import digest

BASIC = (Path(__file__).parent / "basic.jinja").read_text(encoding="utf-8")
_RAW = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'assistant': eos_token, 'system': '\n\n'}.get(message.role, '') }}{% endfor %}"
)
# Some templates insert today's date, which would change the tokens at midnight. Llama's fall back on this one.
_TODAY = datetime(2024, 7, 26)
_QUESTION, _ANSWER = {"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}
NO_TEMPLATE = "the model has no chat template (set data.chat_template=basic for a plain one, or name a Jinja file)"


@dataclass(frozen=True)
class Turn:
    """An assistant turn as the template renders it, and all that comes before it."""

    context: str
    reply: str
    trained: bool


class Template:
    """A chat template. It finds what to train on by rendering, and needs no marks in the template."""

    def __init__(self, tokenizer: Tokenizer, choice: str | None, arguments: dict[str, Any]) -> None:
        """`choice` is `data.chat_template`."""
        self.tokenizer = tokenizer
        self.source = template_source(choice, tokenizer.pretrained.chat_template)
        self.missing = self.source is None and choice is None
        self.arguments = arguments
        self._variables = {**tokenizer.pretrained.special_tokens_map, **arguments}
        self._dropped: dict[object, str | None] = {}
        texts = self.source.values() if isinstance(self.source, dict) else [self.source or ""]
        for name in arguments:
            if not any(re.search(rf"\b{re.escape(name)}\b", text) for text in texts):
                raise Refused(f"data.template_args sets {name}, which the chat template never reads.")

    @property
    def fingerprint(self) -> str:
        return digest(self.source, self.missing, self.arguments, self.tokenizer.pretrained.special_tokens_map)

    @property
    def end_of_turn(self) -> str:
        return self._ending[0]

    def prompt(self, chat: Chat) -> str:
        """The context in which the model answers the chat."""
        chat, _ = self._accepted(chat)
        return self._render(chat.messages, chat.tools, generation_prompt=True)

    def turns(self, chat: Chat, train_on: str, most_characters: int) -> tuple[list[Turn], list[str]]:
        """The turns that matter, up to the first that can't possibly fit, and notes on what was adapted."""
        if self.missing and not chat.from_columns:
            raise BadRow(NO_TEMPLATE)
        chat, notes = self._accepted(chat)
        messages = chat.messages
        replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        trained = [index for index in replies if messages[index].get("weight", 1)]
        trained = trained[-1:] if train_on == "last" else trained
        if not trained:
            raise BadRow("no assistant turn to train on")
        if any(not messages[index]["content"].strip() and "tool_calls" not in messages[index] for index in trained):
            raise BadRow("an assistant turn is empty")
        turns = []
        for index in replies if train_on == "all" else trained:
            turns.append(self._turn(chat, index, index in trained))
            if len(turns[-1].context) > most_characters:
                break
        if dropped := self._what_is_dropped(chat, trained[: len(turns)]):
            raise BadRow(f"the chat template drops {dropped} (name one that keeps it in data.chat_template, or basic)")
        return turns, notes

    def _render(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.source or self.tokenizer.decode(self.tokenizer.begin) + _RAW
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        try:
            texts, _ = render_jinja_template(
                [messages],
                tools,
                chat_template=_undated(source),
                add_generation_prompt=generation_prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses it ({first_line(error)[:200]})") from None
        return str(texts[0])

    def _renders(self, messages: list[Message]) -> bool:
        try:
            return bool(self._render(messages))
        except BadRow:
            return False

    @cached_property
    def _ending(self) -> tuple[str, str, bool]:
        """The mark that ends a turn, what the template writes after it, and whether the template writes the mark."""
        try:
            _, found, after = self._render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])
        except BadRow as bad:
            raise Refused(f"Even for a question and an answer, {bad}.") from None
        if not found:
            raise Refused("The chat template doesn't write the assistant's content.")
        if mark := re.match(r"\s*(\S+)", after):
            special = self.tokenizer.first_special(after)
            end = special.end() if special and special.start() == mark.start(1) else mark.end()
            if special and mark.start(1) < special.start() < mark.end():
                end = special.start()
            return after[mark.start(1) : end], after[end:], True
        if self.tokenizer.end is None:
            raise Refused("Neither the chat template nor the tokenizer has a token that ends a reply.")
        return self.tokenizer.pretrained.eos_token, after, False

    @cached_property
    def _opening(self) -> str:
        """What stands last in a context: the generation prompt, or else what closes the user's turn."""
        closed, opened = self._render([_QUESTION]), self._render([_QUESTION], generation_prompt=True)
        added = opened.removeprefix(closed) if opened.startswith(closed) else ""
        return added or opened.rpartition(_QUESTION["content"])[2]

    def _turn(self, chat: Chat, index: int, trained: bool) -> Turn:
        context = self._render(chat.messages[:index], chat.tools, generation_prompt=True)
        whole = self._render(chat.messages[: index + 1], chat.tools)
        if whole.startswith(context):
            reply = whole[len(context) :]
        else:  # the template has rewritten something earlier, so count openings to find this turn's
            openings = context.count(self._opening) if self._opening and context.endswith(self._opening) else 0
            *before, reply = whole.split(self._opening, openings) if openings else [""]
            if not openings or len(before) < openings:
                raise BadRow("the chat template's generation prompt isn't how it starts this turn (see template_args)")
        mark, trailer, written = self._ending
        if not written:
            return Turn(context, reply.removesuffix(trailer) + mark, trained)
        if reply.endswith(trailer):
            return Turn(context, reply.removesuffix(trailer), trained)
        return Turn(context, self.tokenizer.through_last_special(reply) or reply, trained)

    @cached_property
    def _refuses_system(self) -> bool:
        return not self._renders([{"role": "system", "content": "SYSTEM"}, _QUESTION, _ANSWER])

    @cached_property
    def _needs_nine_character_ids(self) -> bool:
        def accepts(id_: str) -> bool:
            call = {"id": id_, "type": "function", "function": {"name": "f", "arguments": {}}}
            return self._renders([_QUESTION, _ANSWER | {"tool_calls": [call]}])

        return accepts("a" * 9) and not accepts("a" * 6)

    def _accepted(self, chat: Chat) -> tuple[Chat, list[str]]:
        """An escaped copy of the chat, adapted where the template would refuse it and no meaning is lost."""
        messages, notes = self.tokenizer.escape(chat.messages), []
        if [message["role"] for message in messages[:2]] == ["system", "user"] and self._refuses_system:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
            notes.append("the system prompt went into the first user turn, as the template has no system turn")
        ids = [(call, "id") for message in messages for call in message.get("tool_calls", ())]
        ids += [(message, "tool_call_id") for message in messages if "tool_call_id" in message]
        if (unfit := [(owner, key) for owner, key in ids if len(owner[key]) != 9]) and self._needs_nine_character_ids:
            for owner, key in unfit:
                owner[key] = digest(owner[key])[:9]
            notes.append("tool-call ids were replaced by ones of nine characters, as the template demands")
        return Chat(messages, self.tokenizer.escape(chat.tools)), notes

    def _what_is_dropped(self, chat: Chat, trained: Collection[int]) -> str | None:
        """Renders a chat of the same structure with a marker in every field, and looks for the markers."""
        messages = chat.messages[: max(trained) + 1]
        structure = (
            tuple((m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ())), *m) for m in messages),
            bool(chat.tools),
            tuple(trained),
        )
        if structure not in self._dropped:
            marked, markers = _with_markers(Chat(messages, chat.tools), trained)
            text = "".join(turn.context + turn.reply for turn in (self._turn(marked, i, True) for i in trained))
            self._dropped[structure] = next((what for marker, what in markers.items() if marker not in text), None)
        return self._dropped[structure]


def _with_markers(chat: Chat, trained: Collection[int]) -> tuple[Chat, dict[str, str]]:
    chat = copy.deepcopy(chat)
    markers: dict[str, str] = {}

    def marker(what: str) -> str:
        markers[text := f"marker{len(markers)}x"] = what
        return text

    for index, message in enumerate(chat.messages):
        for call in message.get("tool_calls", ()):
            call["function"]["name"] = marker("tool calls")
        if message["content"].strip():
            what = {"system": "the system prompt", "tool": "tool results"}.get(message["role"], "a message's text")
            message["content"] = marker("text beside a tool call" if "tool_calls" in message else what)
        if index in trained and REASONING_KEYS[0] in message:
            message |= dict.fromkeys(REASONING_KEYS, marker("reasoning"))
    for tool in chat.tools or ():
        tool["function"]["name"] = marker("the tools' definitions")
    return chat, markers


@lru_cache(maxsize=8)
def _undated(source: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(_TODAY.strftime(call[2])), source)


def template_source(choice: str | None, models_own: str | dict[str, str] | None) -> str | dict[str, str] | None:
    if choice is None:
        return models_own or None
    if choice in ("none", "basic"):
        return BASIC if choice == "basic" else None
    try:
        return Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refused(f"data.chat_template should be a Jinja file, basic or none: {first_line(error)}") from None
