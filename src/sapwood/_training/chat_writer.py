"""Has a model write general chats: first the user's turn, from its template's opening of one, and then the reply.

This is the method of Magpie (Xu et al., 2024). A model without a chat template goes on with plain text instead.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood._data.chat.renderer import QUESTION
from sapwood._data.chat.template import Template
from sapwood._data.records import BadRow, Chat
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Reply, Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._runs.general_chats import BaseChat

VERSION = 1  # raise it if the same model would now write other chats, so that no cached ones are used
TOP_K = 128  # tokens whose probabilities are kept, in each reply token's place
_MAX_PROMPT_TOKENS = 32
_MAX_REPLY_TOKENS = 48
_RETOKENIZING_MARGIN = 8  # a prompt's text may come to more tokens than it was sampled as
_PROMPT_DISTRIBUTION = Distribution(temperature=1.0, top_p=0.9)
_REPLY_DISTRIBUTION = Distribution(temperature=0.7, top_p=0.9)
_THROUGH_LAST_SENTENCE = re.compile(r".*[.?!](?=\s|\Z)", re.DOTALL)


class ChatWriter:
    """Writes chats that depend on the model and its template alone: on no setting of the run, not even its seed."""

    def __init__(self, base: PretrainedModel, template: Template) -> None:
        """Raises BadRow if the template takes no question, or if the model's context has no room for a chat."""
        tokenizer = template.tokenizer
        self._template = template
        self._context = base.context
        self._vocab_size = base.text_config.vocab_size
        self._reply_stop = StopCriteria.of(base, template)
        self.opening: list[int] = []  # the tokens before the user's first word
        self.closing = ""  # the text after the user's last word, through the generation prompt
        if template.source:
            opening, _, self.closing = template.prompt(Chat([QUESTION])).partition(QUESTION["content"])
            self.opening = tokenizer.encode(opening.rstrip(" "))  # a space belongs to the token after it
        if not self.opening:
            self.opening = tokenizer.begin or sorted(self._reply_stop.tokens)[:1]

        frame_length = len(self.opening) + len(tokenizer.encode(self.closing, at_start=False))
        room = base.context - frame_length - _RETOKENIZING_MARGIN
        self._max_prompt_tokens = min(_MAX_PROMPT_TOKENS, room // 2)
        self.max_reply_tokens = min(_MAX_REPLY_TOKENS, room - self._max_prompt_tokens)
        self.max_context_tokens = frame_length + self._max_prompt_tokens + _RETOKENIZING_MARGIN
        if self._max_prompt_tokens < 1:
            raise BadRow(f"its context of {base.context} tokens has no room for a chat")
        if not self.opening or max(self.opening) >= self._vocab_size:
            raise BadRow("it has no token to start a text from")

    @property
    def longest(self) -> int:
        """The most tokens that a chat may have."""
        return self.max_context_tokens + self.max_reply_tokens

    def write(self, engine: Engine, numbers: Sequence[int]) -> list[BaseChat]:
        """Returns a chat for each number, which decides it, apart from those whose prompt is unusable or a repeat."""
        prompts = []
        requests = []
        for number, prompt in zip(numbers, self._write_prompts(engine, numbers), strict=True):
            context = self._context_of(prompt)
            if context and prompt not in prompts:
                prompts.append(prompt)
                requests.append(Request(context, self.max_reply_tokens, number))
        params = SamplingParams(self._reply_stop, _REPLY_DISTRIBUTION, seed=1, top_log_probs=TOP_K)
        replies = Generator(engine, params, self._context).replies(requests)
        return [self._chat(*parts) for parts in zip(prompts, requests, replies, strict=True)]

    def _write_prompts(self, engine: Engine, numbers: Sequence[int]) -> list[str]:
        """Returns the user's turn for each number. One that is cut short ends with its last whole sentence, if any."""
        special_tokens = frozenset(self._template.tokenizer.special.values())
        stop = replace(self._reply_stop, tokens=self._reply_stop.tokens | special_tokens)
        if closing_words := self.closing.split():  # such as [/INST], where that isn't a special token
            stop = replace(stop, strings=(*stop.strings, closing_words[0]))
        requests = [Request(self.opening, self._max_prompt_tokens, number) for number in numbers]
        prompts = []
        for reply in Generator(engine, SamplingParams(stop, _PROMPT_DISTRIBUTION), self._context).replies(requests):
            text = stop.text(reply.tokens).replace("\ufffd", "")  # which stands for a part of a character
            sentences = _THROUGH_LAST_SENTENCE.match(text)
            if reply.is_cut and sentences:
                text = sentences[0]
            prompts.append(text.strip())
        return prompts

    def _context_of(self, prompt: str) -> list[int]:
        """Returns a prompt's tokens through the generation prompt, or an empty list if the prompt can't be used."""
        tokenizer = self._template.tokenizer
        try:
            text = tokenizer.escape(prompt)
            if self._template.source:
                context = self._template.prompt_tokens(Chat([QUESTION | {"content": text}]))
            else:
                context = self.opening + tokenizer.encode(text)
        except BadRow:
            return []
        is_usable = prompt and len(context) <= self.max_context_tokens and max(context) < self._vocab_size
        return context if is_usable else []

    def _chat(self, prompt: str, request: Request, reply: Reply) -> BaseChat:
        top_tokens = np.array([list(top) for top in reply.top_log_probs], np.int32)
        top_probs = np.exp([list(top.values()) for top in reply.top_log_probs]).astype(np.float32)
        text = self._reply_stop.text(reply.tokens)
        return BaseChat(prompt, text, request.prompt, reply.tokens, top_tokens, top_probs)
