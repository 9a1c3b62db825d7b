"""Holds a chat with a model, for `sapwood chat` and `LoadedModel.chat`, and generates the model's next reply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood._console import count, say, warn
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.chat.template import Template
from sapwood._data.read.fields import Account, structured
from sapwood._data.read.messages import link_calls, read_tools, with_images
from sapwood._data.read.patterns import fields_in, in_pattern
from sapwood._data.records import BadRow, Chat, Message
from sapwood._errors import Refused, first_line
from sapwood._image import Image
from sapwood._inference.chats import chat_tokens, given_messages
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Request
from sapwood._inference.streaming import ReplyStream
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles


class Conversation:
    """The messages of a chat so far, with the tools on offer. It starts with the run's system prompt, if any.

    Making one checks the images and the tools, so that they can be refused before any weights load. The `images` go
    with the first message.
    """

    def __init__(
        self, files: ModelFiles, generation: GenerationSetup, images: Sequence[Any], tools_file: Path | None
    ) -> None:
        if files.base.labels:
            raise Refused("This model has a scoring head, and doesn't chat. Use `sapwood predict`.")
        generation.refuse_constraints_from_rows("a chat")
        self._files = files
        self._generation = generation
        self._pending_images = _find_images(images, files.template)
        self.tools = _read_tools_file(tools_file, files.template) if tools_file else None
        self.messages: list[Message] = []
        if system := files.chat_format.system:
            self.messages.append({"role": "system", "content": system})
        if len(fields_in(files.columns.prompt)) > 1:
            say(f"Training filled several columns into its prompts, so type them as: {files.columns.prompt}")

    def ask(self, text: str) -> None:
        """Adds a user's message. The text is filled into the run's prompt template, if it has one."""
        images = self._take_pending_images()
        message = {"role": "user", "content": in_pattern(self._files.columns.prompt, text)}
        with _refusing_bad_prompts():
            # An `Account` holds the settings for reading a row of data. These images need no more finding.
            account = Account(find_image=lambda image: image)
            self.messages += with_images([message], images, account)

    def start_from(self, messages: Any) -> None:
        """Starts the chat from a list of messages, as they are. They get the run's system prompt if they have none."""
        images = self._take_pending_images()
        with _refusing_bad_prompts():
            self.messages = given_messages(messages, self._files.chat_format.system, self._find_image, images)

    def reply(self, generator: Generator, stream: Callable[[str], None] | None) -> ParsedReply:
        """Generates the model's reply to the messages so far, and returns it without adding it to them.

        `stream` is called with each piece of the answer as it comes.
        """
        generator = replace(generator, params=replace(generator.params, samples=1, gives_probabilities=False))
        context = self._files.base.context
        chat = Chat(link_calls(self.messages), self.tools)  # each tool result gets the id of the call that it answers
        with _refusing_bad_prompts():
            prompt = chat_tokens(self._files.template, chat, context)
        max_new_tokens = min(self._generation.max_new_tokens(), context - len(prompt))
        # The number of messages is the request's `row`, which seeds its sampling, so each turn is seeded anew.
        request = Request(prompt, max_new_tokens, len(self.messages), chat.images, self.tools)
        if self._generation.json_schema is not None:
            request = request._replace(grammar=self._generation.grammars.compile(self._generation.json_schema, prompt))

        reader = self._generation.reader
        on_progress = ReplyStream(reader, request, stream) if stream else lambda _: None
        (reply,) = generator.replies([request], on_progress)
        if reply.error:
            warn(f"{reply.error}.")
        if reply.is_cut:
            length = count(len(reply.tokens), "token")
            warn(f"the reply was cut after {length}. sampling.max_new_tokens sets the limit.")
        return reader.last_turn(request, reply)

    def _take_pending_images(self) -> list[Image]:
        """Returns the images that no message has been given yet, and forgets them."""
        images = self._pending_images
        self._pending_images = []
        return images

    def _find_image(self, image: Any) -> Image:
        if isinstance(image, Image):
            return image
        return _find_images([image], self._files.template)[0]


@contextmanager
def _refusing_bad_prompts() -> Iterator[None]:
    """Turns the data readers' `BadRow` into a refusal of the prompt."""
    try:
        yield
    except BadRow as bad:
        raise Refused(f"The prompt can't be used: {bad}.") from None


def _find_images(images: Sequence[Any], template: Template) -> list[Image]:
    """Returns an `Image` for each that the user gave. Paths are relative to the working folder."""
    if not images:
        return []
    if not template.images:
        raise Refused("--image is for a model that takes images, and this one takes only text.")
    try:
        find_image = template.images.finder(Path())
        return [find_image(image) for image in images]
    except BadRow as bad:
        raise Refused(f"--image can't be used: {bad}.") from None


def _read_tools_file(file: Path, template: Template) -> list[dict[str, Any]]:
    """Returns the tools in a JSON file, which holds a list of them, a single one, or a request that has `tools`."""
    try:
        content = structured(file.read_text(encoding="utf-8-sig"))
        if isinstance(content, dict):
            content = content.get("tools", [content])
        tools = read_tools(content)
        if tools and not template.shows(tools):
            raise BadRow("the chat template has no place for tools")
    except (OSError, UnicodeError, BadRow) as error:
        raise Refused(f"The tools in {file} can't be used: {first_line(error)}.") from None
    if not tools:
        raise Refused(f"{file} holds no tools.")
    return tools
