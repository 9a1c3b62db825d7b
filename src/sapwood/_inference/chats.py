"""Turns the messages that a program or a person gives into a prompt, for `sapwood chat` and the server."""

from collections.abc import Callable, Sequence
from typing import Any

from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN
from sapwood._data.read.fields import Account
from sapwood._data.read.messages import read_messages, with_images
from sapwood._data.records import Chat, Message
from sapwood._errors import Refused
from sapwood._image import Image


class PromptTooLong(Refused):
    """A prompt leaves the model no room to reply."""


def given_messages(
    messages: Any, system: str | None, find_image: Callable[[Any], Image] | None, images: Sequence[Image] = ()
) -> list[Message]:
    """Returns some messages as templates take them, after the `system` prompt unless they have one. Raises `BadRow`.

    `find_image` is None for a model that takes only text. `images` go where the messages mark places for them.
    """
    account = Account(find_image=find_image)
    given = with_images(read_messages(messages, account), list(images), account)
    if not system or given[0]["role"] == "system":
        return given
    return [{"role": "system", "content": system}, *given]


def chat_tokens(template: Template, chat: Chat, context: int) -> list[int]:
    """Returns the tokens of a chat's prompt, which are fewer than `context`. Raises `BadRow` or `Refused`."""
    tokens = template.prompt_tokens(chat, lambda text: check_text_length(text, context))
    check_prompt_length(len(tokens), context, "chat")
    return tokens


def check_text_length(text: str, context: int) -> None:
    """Refuses a text that can't possibly fit in the context, so that no time is spent on tokenizing it."""
    if len(text) > context * MAX_CHARACTERS_PER_TOKEN:
        raise PromptTooLong(f"The prompt has {len(text):,} characters, and the model takes {context - 1:,} tokens.")


def check_prompt_length(length: int, context: int, noun: str = "prompt") -> None:
    """Refuses a prompt of `length` tokens if it is empty, or leaves no room in the context for a reply."""
    if not 0 < length < context:
        kind = PromptTooLong if length else Refused
        raise kind(f"The {noun} has {length:,} tokens, and the model takes 1 to {context - 1:,}.")
