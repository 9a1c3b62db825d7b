"""The interface of a model that runs in other software than Sapwood's engine, and how a question is put to one."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood._config.sampling import Sampling
from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.chat.template import Template
from sapwood._data.images import as_png, picture_of
from sapwood._data.read.messages import TYPED_MARK
from sapwood._data.records import Message
from sapwood._evaluation.questions import Answer, Question
from sapwood._image import Image, images_in
from sapwood._inference.replies import ReplyReader


@dataclass(frozen=True)
class Prompting:
    """How questions are put to an outside model. The template is the one that made the questions' tokens."""

    template: Template
    reader: ReplyReader
    chat_format: ChatFormat
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    shares_tokens: bool = False  # whether the model has the template's tokenizer, and so can score the expected replies
    # An export carries the run's system prompt, template arguments and stop strings, so its proof doesn't send them.
    relies_on_defaults: bool = False

    def text_of(self, question: Question) -> str | None:
        """Returns a prompt that isn't a chat, as text without the tokens that a tokenizer adds. A chat gives None."""
        if self.template.source and question.original and question.original.chat:
            return None
        tokenizer = self.template.tokenizer
        tokens = question.context.tolist()
        if tokens[: len(tokenizer.begin)] == tokenizer.begin:
            tokens = tokens[len(tokenizer.begin) :]
        return tokenizer.decode(tokens)

    def messages_of(self, question: Question) -> list[Message]:
        """Returns a question's messages, ending with the start of the reply if its row gives one."""
        assert question.original
        messages = list(question.original.messages)
        has_default_system = messages[0]["role"] == "system" and messages[0]["content"] == self.chat_format.system
        if self.relies_on_defaults and has_default_system:
            del messages[0]
        if question.original.opening:
            messages.append({"role": "assistant", "content": question.original.opening})
        return messages

    def template_args_of(self, question: Question) -> dict[str, Any]:
        """Returns the variables to send for the chat template."""
        assert question.original and question.original.chat
        defaults = {} if self.relies_on_defaults else self.chat_format.template_args
        return {**defaults, **question.original.chat.template_args}


@dataclass(frozen=True)
class Response:
    """What an outside model gave for one question."""

    answer: Answer
    prompt_tokens: list[int] | None = None  # as its own template and tokenizer made them, if it tells
    loss: float | None = None  # summed over the expected reply's tokens, if it can score those


class OutsideModel(ABC):
    """A model in another engine, which renders, tokenizes, stops and parses by itself, as it would for any client."""

    engine: str  # the software that runs it, for people to read

    @abstractmethod
    def respond(
        self,
        questions: Sequence[Question],
        prompting: Prompting,
        max_new_tokens: int,
        on_progress: Callable[[int], None],
    ) -> list[Response]:
        """Returns `prompting.sampling.samples` responses to each question, in order."""

    def has_tokens_of(self, template: Template, question: Question) -> bool:
        """Returns whether the model is known to spell a question's expected reply with the same tokens."""
        return False


def answer_from(question: Question, sample: int, reply: ParsedReply, is_cut: bool, error: str | None = None) -> Answer:
    """Returns an outside model's reply as an answer that scorers can read."""
    return Answer(question, sample, reply, [], reply.text, [reply.message()], is_cut, error)


def in_openai_form(messages: Sequence[Message], question: Question) -> list[Message]:
    """Returns messages as OpenAI's API takes them: with calls' arguments as JSON text, and images as data URLs."""
    images = list(images_in(question.context, question.images))
    converted = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_json_arguments, message["tool_calls"]))}
        if images and TYPED_MARK in message["content"]:
            message = message | {"content": _parts_with_images(message["content"], images)}
        converted.append(message)
    return converted


def _with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": call["function"] | {"arguments": arguments}}


def _parts_with_images(content: str, images: list[Image]) -> list[dict[str, Any]]:
    """Returns a message's content as parts. It takes an image off the front of `images` for each mark in the text."""
    first_text, *later_texts = content.split(TYPED_MARK, len(images))
    parts: list[dict[str, Any]] = [{"type": "text", "text": first_text}]
    for text in later_texts:
        encoded = base64.b64encode(as_png(picture_of(images.pop(0)))).decode()
        parts.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}})
        parts.append({"type": "text", "text": text})
    return [part for part in parts if part.get("text") != ""]
