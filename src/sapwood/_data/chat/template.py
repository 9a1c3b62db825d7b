"""Applies a chat template to chats, giving each assistant turn's context at inference and what the model must produce.

`Renderer` runs the Jinja source for one turn. `Template` works on whole chats: it adapts them to what the template
accepts, chooses the turns to train on, and refuses a chat of which the template would drop a part.
"""

import copy
import json
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sapwood import _files
from sapwood._console import say
from sapwood._data.chat.renderer import ANSWER, QUESTION, Renderer, Turn, tool_call_message
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.images import ImageReader
from sapwood._data.read.messages import REASONING_KEYS, with_reasoning
from sapwood._data.records import OPENING, BadRow, Chat, Message
from sapwood._errors import Refused, first_line
from sapwood._hashing import digest
from sapwood._image import Image, with_images

BASIC = (Path(__file__).parent / "basic.jinja").read_text(encoding="utf-8")
NO_TEMPLATE = "the model has no chat template (set data.chat_template=basic for a plain one, or name a Jinja file)"
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_RESERVED_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt", "chat_template"}
_LONG_CHAT = 12  # turns, beyond which rendering each with all before it costs more than looking for a shortcut
_SECONDS_BETWEEN_PROGRESS_LINES = 5


class Template:
    """A chat template. It finds what to train on by rendering, and needs no marks in the template."""

    def __init__(
        self, tokenizer: Tokenizer, choice: str | None, arguments: dict[str, Any], images: ImageReader | None = None
    ) -> None:
        """`choice` is the setting `data.chat_template`, and `arguments` are further variables for the template."""
        self.tokenizer = tokenizer
        self.images = images
        self.source = template_source(choice, tokenizer.pretrained.chat_template)
        self.missing = self.source is None and choice is None
        self._choice = choice
        self.arguments = arguments
        self._variables = {**tokenizer.pretrained.special_tokens_map, **arguments}
        self._renderer = Renderer(tokenizer, self.source, self._variables, images)
        self._dropped_by_structure: dict[object, str | None] = {}
        self._with_row_arguments = lru_cache(32)(self._build_with_row_arguments)
        if unread := [name for name in arguments if not self._mentions(name)]:
            raise Refused(f"data.template_args sets {unread[0]}, which the chat template never reads.")

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Template":
        """Returns the same template with further variables. Those that it has already, or never reads, are left out."""
        added = {
            name: value for name, value in arguments.items() if name not in self.arguments and self._mentions(name)
        }
        if not added:
            return self
        return Template(self.tokenizer, self._choice, added | self.arguments, self.images)

    def _mentions(self, name: str) -> bool:
        """Returns whether a variable's name stands in the template's source as a whole word."""
        source = str(self.source or "").replace("\\n", " ")
        return bool(re.search(rf"\b{re.escape(name)}\b", source))

    @property
    def fingerprint(self) -> str:
        """A digest of the template's source and its variables."""
        return digest(self.source, self.missing, self.arguments, self.tokenizer.pretrained.special_tokens_map)

    @property
    def end_of_turn(self) -> str:
        """The text that ends an assistant turn."""
        return self._renderer.ending.mark

    @property
    def end_of_calls(self) -> str:
        """The text that ends a turn that calls tools."""
        return self._renderer.end_of_calls

    @property
    def reply_header(self) -> str:
        """The text that stands before every assistant turn. Some templates have none."""
        return self._renderer.header

    @property
    def end_of_results(self) -> str:
        """The token that the model goes on from after a tool's result, where no header follows that."""
        return self._renderer.end_of_results

    @property
    def invites_reasoning(self) -> bool:
        """Whether a reply may begin with reasoning."""
        return self._renderer.has_reasoning and not self._renderer.closes_reasoning

    def adapt_message(self, message: Message) -> Message:
        """Returns the message in the form that this template reads: text or parts, and calls as objects or JSON."""
        return self._renderer.adapt_message(message)

    def arguments_for(self, chat: Chat) -> dict[str, Any]:
        """Returns the variables that a chat sets: its row's own, and any switch that its reasoning needs."""
        if chat.template_args:
            row_arguments = {name: value for name, value in chat.template_args.items() if self._mentions(name)}
            return row_arguments | self._template_for(chat).arguments_for(replace(chat, template_args={}))
        _, switch = self._renderer_for(chat)
        return {switch: True} if switch else {}

    def _template_for(self, chat: Chat) -> "Template":
        """Returns the template in which the variables of a chat's row override the others."""
        if not chat.template_args:
            return self
        return self._with_row_arguments(json.dumps(chat.template_args, default=str))

    def _build_with_row_arguments(self, as_json: str) -> "Template":
        """Builds the template for a row's variables, which come as JSON so that they can be the key of a cache."""
        row_arguments = {name: value for name, value in json.loads(as_json).items() if self._mentions(name)}
        if reserved := row_arguments.keys() & _RESERVED_VARIABLES:
            raise BadRow(f"the row's template arguments set {min(reserved)}, which isn't theirs to set")
        arguments = self.arguments | self.tokenizer.escape(row_arguments)
        return Template(self.tokenizer, self._choice, arguments, self.images)

    def prompt(self, chat: Chat) -> str:
        """Returns the context in which the model answers a chat, or goes on with a reply that the chat has begun."""
        if chat.template_args:
            return self._template_for(chat).prompt(replace(chat, template_args={}))
        chat, _ = self._adapt_chat(chat, self._renderer)
        if OPENING in chat.messages[-1]:
            text = self._renderer.render_prefilled(chat, len(chat.messages) - 1)
        else:
            text = self._renderer.render(chat.messages, chat.tools, generation_prompt=True)
        return self._expand_image_marks(text, chat)

    def shows(self, tools: list[dict[str, Any]]) -> bool:
        """Returns whether the template has a place for tools, so that offering these changes the prompt."""
        return self.prompt(Chat([QUESTION], tools)) != self.prompt(Chat([QUESTION]))

    def prompt_tokens(self, chat: Chat, check: Callable[[str], None] = lambda _: None) -> list[int]:
        """Returns the token ids of a chat's prompt, with its images' tokens in place. `check` may refuse its text."""
        text = self.prompt(chat)
        check(text)
        return self.with_image_tokens(self.tokenizer.encode(text), chat.images)

    def with_image_tokens(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """Returns the ids with each image's own tokens in place of the placeholder token."""
        if not images or not self.images:
            return ids
        tokens = np.array(ids)
        is_placeholder = tokens == self.images.token_id
        return with_images(tokens, is_placeholder, images).tolist()

    def _expand_image_marks(self, text: str, chat: Chat) -> str:
        """Replaces each image's mark by the text that the processor has for that image."""
        images = chat.images
        if not images or not self.images:
            return text
        first, *rest = text.split(self.images.mark)
        if len(rest) != len(images):
            raise BadRow("the chat template doesn't write one mark for each image", f"{len(rest)} for {len(images)}")
        return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))

    def whole(self, chat: Chat) -> str:
        """Returns the text of a whole chat, without a generation prompt, as a scoring head reads it."""
        if chat.template_args:
            return self._template_for(chat).whole(replace(chat, template_args={}))
        chat, _ = self._adapt_chat(chat, self._renderer)
        return self._renderer.render(chat.messages, chat.tools)

    def turns(self, chat: Chat, train_on: str, max_characters: int) -> tuple[list[Turn], list[str]]:
        """Returns the assistant turns that training needs, and notes on how the chat was adapted.

        `train_on` is "assistant", "last" or "all". Rendering may stop at the first turn that can't possibly fit, which
        is one whose context is longer than `max_characters`.
        """
        if chat.template_args:
            turns, notes = self._template_for(chat).turns(replace(chat, template_args={}), train_on, max_characters)
            unread = [name[:40] for name in chat.template_args if not self._mentions(name)]
            return turns, notes + [f"the row sets {name}, which the chat template never reads" for name in unread[:8]]
        if self.missing and not chat.from_columns:
            raise BadRow(NO_TEMPLATE)
        renderer, switch = self._renderer_for(chat)
        chat, notes = self._adapt_chat(chat, renderer)
        if switch:
            notes.append(f"the template was given {switch}=true, as there is reasoning")

        # `replies`, `trained` and `wanted` are indices of messages.
        messages = chat.messages
        replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        trained = _trained_replies(messages, replies, train_on)
        if messages[0]["role"] == "assistant" and messages[0].get("weight", 1):
            notes.append("an assistant's message that opens the chat is context, and isn't trained")
        if replies[-1] < len(messages) - 1:
            notes.append("the messages after the last reply were left out")

        wanted = replies if train_on == "all" else trained
        trained_set = set(trained)
        turns = []
        for index, turn in zip(wanted, self._render_turns(renderer, chat, wanted, max_characters), strict=False):
            context = self._expand_image_marks(turn.context, Chat(messages[:index]))
            turns.append(replace(turn, trained=index in trained_set, context=context))
        if any(_has_empty_reasoning(turn) for turn in turns):
            notes.append("a reply has no reasoning, where the template begins one; it is trained to end that at once")

        dropped = self._what_is_dropped(renderer, chat, trained[: len(turns)])
        keeps_replies = all(
            _is_within(messages[index]["content"], turn.reply) for index, turn in zip(wanted, turns, strict=False)
        )
        if not keeps_replies and not dropped:
            dropped = "part of a reply"
        if dropped:
            raise BadRow(f"the chat template drops {dropped} (name one that keeps it in data.chat_template, or basic)")

        for number, index in enumerate(wanted[: len(turns)]):
            if OPENING in messages[index]:
                turns[number] = _move_prefill_to_context(turns[number], renderer, chat, index)
        return turns, notes

    def _render_turns(self, renderer: Renderer, chat: Chat, wanted: list[int], max_characters: float) -> list[Turn]:
        """Renders the messages at the indices `wanted`, and may stop after one whose context is too long."""
        if len(wanted) > _LONG_CHAT and not chat.images:
            appended = self._render_turns_incrementally(renderer, chat, wanted)
            if appended:
                return appended
        turns = []
        last_report = time.monotonic()
        for index in wanted:
            turns.append(renderer.turn(chat, index))
            if len(turns[-1].context) > max_characters:
                break
            if time.monotonic() - last_report > _SECONDS_BETWEEN_PROGRESS_LINES:
                last_report = time.monotonic()
                say(f"Rendering turn {len(turns):,} of a chat's {len(wanted):,}, each with all that comes before it.")
        return turns

    def _render_turns_incrementally(self, renderer: Renderer, chat: Chat, wanted: list[int]) -> list[Turn] | None:
        """Renders turns in linear time if the template only appends. Returns None if it does anything else.

        Each turn is rendered after just the chat's opening and the turn before. What that adds, all put together, must
        be the rendering of the whole chat.
        """
        messages = chat.messages
        first_reply = next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
        try:
            turns = [renderer.turn(chat, wanted[0])]
            for previous, index in pairwise(wanted):
                short_chat = Chat(messages[:first_reply] + messages[previous : index + 1], chat.tools)
                previous_turn = renderer.turn(short_chat, first_reply)
                turn = renderer.turn(short_chat, len(short_chat.messages) - 1)
                so_far = previous_turn.context + previous_turn.reply
                if not turn.context.startswith(so_far) or not self.tokenizer.last_special(previous_turn.reply):
                    return None
                turns.append(Turn(turn.context[len(so_far) :], turn.reply, continues=True))
        except BadRow:
            return None
        last_turn = renderer.turn(chat, wanted[-1])
        put_together = "".join(turn.context + turn.reply for turn in turns)
        if put_together != last_turn.context + last_turn.reply:
            return None
        return turns

    def _renderer_for(self, chat: Chat) -> tuple[Renderer, str | None]:
        """Returns the renderer for a chat, and the variable that had to be set for the chat's reasoning, if any."""
        replies = (message for message in chat.messages if message["role"] == "assistant" and message.get("weight", 1))
        has_reasoning = any(REASONING_KEYS[0] in message or "</think>" in message["content"] for message in replies)
        if has_reasoning and self._thinking_renderer:
            return self._thinking_renderer
        return self._renderer, None

    @cached_property
    def _thinking_renderer(self) -> tuple[Renderer, str] | None:
        """A renderer with reasoning switched on, and the switch's name.

        It is None if the template needs no switch or has none, or if the template's arguments already set the switch.
        """
        usual = self._renderer
        if not usual.has_reasoning:
            return None
        if usual.keeps_reasoning(beside_calls=False) and not usual.closes_reasoning:
            return None
        for switch in _THINKING_SWITCHES:
            if switch in self.arguments:
                return None
            switched = Renderer(self.tokenizer, self.source, self._variables | {switch: True}, self.images)
            if switched.render([QUESTION], generation_prompt=True) != usual.render([QUESTION], generation_prompt=True):
                return switched, switch
        return None

    @cached_property
    def refuses_system(self) -> bool:
        """Whether the template refuses a chat that starts with a system message."""
        return not self._renderer.try_render({"role": "system", "content": "SYSTEM"}, QUESTION, ANSWER)

    @cached_property
    def _needs_nine_character_ids(self) -> bool:
        with_nine = self._renderer.try_render(QUESTION, tool_call_message("a" * 9))
        with_six = self._renderer.try_render(QUESTION, tool_call_message("a" * 6))
        return bool(with_nine and not with_six)

    def _adapt_chat(self, chat: Chat, renderer: Renderer) -> tuple[Chat, list[str]]:
        """Returns an escaped copy of a chat, and a note on each change.

        The chat is changed where the template would refuse it and no meaning is lost.
        """
        messages = self.tokenizer.escape([_extract_inline_reasoning(message, renderer) for message in chat.messages])
        notes = []
        first_roles = [message["role"] for message in messages[:2]]
        if first_roles == ["system", "user"] and self.refuses_system:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
            notes.append("the system prompt went into the first user turn, as the template has no system turn")

        # Each of these is a dict and the key under which it has a tool call's id.
        id_fields = [(call, "id") for message in messages for call in message.get("tool_calls", ())]
        id_fields += [(message, "tool_call_id") for message in messages if "tool_call_id" in message]
        of_other_lengths = [(owner, key) for owner, key in id_fields if len(owner[key]) != 9]
        if of_other_lengths and self._needs_nine_character_ids:
            for owner, key in of_other_lengths:
                owner[key] = digest(owner[key])[:9]
            notes.append("tool-call ids were replaced by ones of nine characters, as the template demands")
        return Chat(messages, self.tokenizer.escape(chat.tools)), notes

    def _what_is_dropped(self, renderer: Renderer, chat: Chat, trained: list[int]) -> str | None:
        """Returns a description of the first field of a chat that the template doesn't write, or None.

        It renders a chat of the same structure with a marker in every field, and looks for the markers.
        """
        messages = chat.messages[: max(trained) + 1]
        structure = (tuple(map(_structure_of, messages)), bool(chat.tools), tuple(trained), renderer)
        if structure not in self._dropped_by_structure:
            marked_chat, markers = _with_markers(Chat(messages, chat.tools), set(trained))
            written: set[str] = set()
            for turn in self._render_turns(renderer, marked_chat, trained, float("inf")):
                written.update(re.findall(r"marker\d+x", turn.context + turn.reply))
            dropped = (description for marker, description in markers.items() if marker not in written)
            self._dropped_by_structure[structure] = next(dropped, None)
        return self._dropped_by_structure[structure]


def _trained_replies(messages: list[Message], replies: list[int], train_on: str) -> list[int]:
    """Returns the indices among `replies` that are trained on. Raises BadRow if there is none, or one is empty."""
    trained = [index for index in replies if messages[index].get("weight", 1)]
    if train_on == "last":
        trained = trained[-1:]
    if not trained:
        raise BadRow("no assistant turn to train on")
    for index in trained:
        if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
            raise BadRow("an assistant turn is empty")
    return trained


def _structure_of(message: Message) -> tuple[object, ...]:
    """Returns a message's role, whether it has text, its number of tool calls, and its keys."""
    return message["role"], bool(message["content"].strip()), len(message.get("tool_calls", ())), *message


def _extract_inline_reasoning(message: Message, renderer: Renderer) -> Message:
    """Moves reasoning in `<think>` tags to the message's field, unless the template takes it as it stands."""
    content = message["content"]
    if message["role"] != "assistant" or REASONING_KEYS[0] in message or "</think>" not in content:
        return message
    if not renderer.has_reasoning or (renderer.keeps_inline_reasoning and content.startswith("<think>")):
        return message
    reasoning, answer = _INLINE_REASONING.fullmatch(content).groups()  # type: ignore[union-attr]
    return with_reasoning(message | {"content": answer}, reasoning.strip())


def _move_prefill_to_context(turn: Turn, renderer: Renderer, chat: Chat, index: int) -> Turn:
    """Moves into a turn's context as much of its reply as the prompt has written."""
    full_turn = renderer.turn(chat, index)
    prefill = renderer.render_prefilled(chat, index).removeprefix(full_turn.context)
    if not full_turn.reply.startswith(prefill):
        raise BadRow("the chat template rewrites the start of the reply that the prompt gives")
    return replace(turn, context=turn.context + prefill, reply=turn.reply.removeprefix(prefill))


def _has_empty_reasoning(turn: Turn) -> bool:
    return turn.context.rstrip().endswith("<think>") and turn.reply.lstrip().startswith("</think>")


def _is_within(content: str, reply: str) -> bool:
    """Returns whether a reply contains a message's content, but for the spacing and tags that templates tidy."""
    if content.strip() in reply:
        return True
    spaces_and_tags = r"\s|</?think>"
    return re.sub(spaces_and_tags, "", content) in re.sub(spaces_and_tags, "", reply)


def _with_markers(chat: Chat, trained: Collection[int]) -> tuple[Chat, dict[str, str]]:
    """Returns a copy of a chat with a different marker in each field, and a description of each marker's field."""
    chat = copy.deepcopy(chat)
    markers: dict[str, str] = {}

    def new_marker(description: str) -> str:
        marker = f"marker{len(markers)}x"
        markers[marker] = description
        return marker

    for index, message in enumerate(chat.messages):
        for call in message.get("tool_calls", ()):
            call["function"] = {
                "name": new_marker("tool calls"),
                "arguments": {"x": new_marker("a tool call's arguments")},
            }
        if message["content"].strip():
            by_role = {"system": "the system prompt", "tool": "tool results"}
            description = by_role.get(message["role"], "a message's text")
            if "tool_calls" in message:
                description = "text beside a tool call"
            message["content"] = new_marker(description)
        if index in trained and REASONING_KEYS[0] in message:
            message |= dict.fromkeys(REASONING_KEYS, new_marker("reasoning"))
    for tool in chat.tools or ():
        tool["function"]["name"] = new_marker("the tools' definitions")
    return chat, markers


def template_source(choice: str | None, model_template: str | dict[str, str] | None) -> str | dict[str, str] | None:
    """Returns the Jinja source that `data.chat_template` chooses: the model's own, none, the basic one, or a file's."""
    if choice is None:
        return model_template or None
    if choice == "none":
        return None
    if choice == "basic":
        return BASIC
    try:
        return _files.path_of(choice).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refused(f"data.chat_template should be a Jinja file, basic or none: {first_line(error)}") from None
