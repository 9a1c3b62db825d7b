"""Defines the general chats that a run's base model wrote, and the file that keeps them."""

import json
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from sapwood import _files
from sapwood._data.examples import Example
from sapwood._forest import Array


@dataclass(frozen=True)
class GeneralChat:
    """A model-written chat, and how far training has moved the model's reply to it."""

    prompt: str
    reply: str  # the base's, which may be cut short
    context: list[int]  # the prompt's tokens, through the generation prompt
    drift: float | None = None  # the mean KL from the base over the reply's tokens, at the latest measurement
    step: int | None = None  # of that measurement


@dataclass(frozen=True, eq=False)
class BaseChat:
    """A model-written chat, with as much of the base's distributions as is needed for a KL without the base."""

    prompt: str
    reply: str
    context: list[int]
    reply_tokens: list[int]
    top_tokens: Array  # [reply_tokens, k] int32; the base's likeliest tokens in each reply token's place
    top_probs: Array  # [reply_tokens, k] float32

    @property
    def example(self) -> Example:
        """The chat as an example, whose targets are the reply's tokens."""
        return Example.of_turn(self.context, self.reply_tokens)


def write_base_chats(file: Path, chats: list[BaseChat]) -> None:
    """Writes at least one chat to a file in NumPy's `.npz` format, atomically."""
    headers = [[chat.prompt, chat.reply, chat.context, chat.reply_tokens] for chat in chats]
    file.parent.mkdir(parents=True, exist_ok=True)
    with _files.drafting_file(file) as draft, draft.open("wb") as opened:
        np.savez(
            opened,
            headers=np.frombuffer(json.dumps(headers).encode(), np.uint8),
            top_tokens=np.concatenate([chat.top_tokens for chat in chats]),
            top_probs=np.concatenate([chat.top_probs for chat in chats]),
        )


def read_base_chats(file: Path) -> list[BaseChat]:
    """Returns the chats in a file, or an empty list if it is missing or damaged."""
    try:
        with file.open("rb") as opened, np.load(opened, allow_pickle=False) as arrays:
            headers = json.loads(arrays["headers"].tobytes())
            top_tokens = arrays["top_tokens"]
            top_probs = arrays["top_probs"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return []
    chats = []
    start = 0
    for prompt, reply, context, reply_tokens in headers:
        rows = slice(start, start + len(reply_tokens))
        chats.append(BaseChat(prompt, reply, context, reply_tokens, top_tokens[rows], top_probs[rows]))
        start = rows.stop
    return chats
