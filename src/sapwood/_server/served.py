"""Describes a model that requests can name: how it is asked and understood, and which weights answer for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sapwood._config.sampling import Sampling
from sapwood._data.chat.template import Template
from sapwood._inference.grammars import JsonGrammars
from sapwood._inference.replies import Choices, ReplyReader
from sapwood._models.causal_lm import CausalLM
from sapwood._server.token_bytes import TokenBytes


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model's id, with its chat format and the decoding for a request that sets none."""

    id: str
    template: Template
    reader: ReplyReader
    grammars: JsonGrammars
    system: str | None  # the system prompt for a chat that has none
    sampling: Sampling
    choices: Choices | None
    max_new_tokens: int
    context: int  # the most tokens that a prompt and its reply may have together
    vocab_size: int
    adapter: str | None = None  # the name under which the engine has its weights, or None for the base
    root: str | None = None  # the name that an adapter must have for its base

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the chat template has a place for tools."""
        function = {"name": "f", "description": "F", "parameters": {"type": "object", "properties": {}}}
        return self.template.shows([{"type": "function", "function": function}])

    @cached_property
    def token_bytes(self) -> TokenBytes:
        """The function that gives the bytes of a token."""
        return TokenBytes(self.template.tokenizer)


class CheckedAdapter(NamedTuple):
    """An adapter that is known to fit the base."""

    served: ServedModel
    load: Callable[[CausalLM], CausalLM]  # takes the base, and returns the model that shares its weights


AdapterFinder = Callable[[str, str], CheckedAdapter]  # takes an id and a path that a client gave, or raises `Refused`
