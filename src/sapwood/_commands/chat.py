"""`sapwood chat`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sapwood._commands.datasets import split_of_run
from sapwood._commands.model_files import ModelFiles
from sapwood._commands.replying import Inference, Replying
from sapwood._config.schema import Config
from sapwood._console import printable, say
from sapwood._data.fields import Account, structured
from sapwood._data.messages import link_calls, read_tools, with_images
from sapwood._data.records import BadRow, Chat, Message
from sapwood._data.template import Template
from sapwood._errors import Refused, first_line
from sapwood._generation.calls import calls_in
from sapwood._generation.replies import Reply, Request
from sapwood._image import Image


def chat(
    config: Config,
    run: Path | None,
    prompt: str | None,
    tools_file: Path | None,
    show_reply: Callable[[str], None] | None = None,
    images: Sequence[Any] = (),
) -> str:
    """`show_reply` is given the reply to `prompt` piece by piece, as it comes. `images` go with the first message."""
    files = ModelFiles.of_result(config, run)
    if files.base.labels:
        raise Refused("This model has a scoring head, and doesn't chat. Use `sapwood predict`.")
    template, replying, inference = files.template, Replying(files, split_of_run(run)), Inference.here(files)
    waiting = _found(images, template)
    tools = _tools(tools_file, template) if tools_file else None
    if config.sampling.samples > 1:
        say("A chat has one reply to each message, whatever sampling.samples is.")
    generator = replying.generator(inference.load(), inference.sampling())
    generator = replace(generator, draw=replace(generator.draw, samples=1))
    messages: list[Message] = [{"role": "system", "content": files.system}] if files.system else []

    def question(text: str) -> Message:
        own, waiting[:] = list(waiting), []
        try:
            return with_images([{"role": "user", "content": text}], own, Account(find_image=lambda image: image))[0]
        except BadRow as bad:
            raise Refused(f"The prompt can't be used: {bad}.") from None

    def answer(stream: Callable[[str], None]) -> str:
        try:
            context = template.prompt_tokens(so_far := Chat(link_calls(messages), tools))
        except BadRow as bad:
            raise Refused(f"The prompt can't be used: {bad}.") from None
        room = files.base.context - len(context)
        if not context or room < 1:
            raise Refused(f"The chat has {len(context):,} tokens, and the model takes 1 to {files.base.context - 1:,}.")
        request = Request(context, min(replying.most_tokens(), room), len(messages), so_far.images)
        shown = ""

        def show(reply: Reply) -> None:
            nonlocal shown
            text = generator.draw.ending.settled_text(reply)
            stream(printable(text[len(shown) :]))
            shown = max(shown, text, key=len)

        (reply,) = generator.replies([request], show)
        return generator.draw.ending.text(reply.tokens)

    if prompt is not None:
        messages.append(question(prompt))
        return answer(show_reply or (lambda _: None))
    say("Type a message. Ctrl-D ends the chat.")
    reply, calls = "", list[dict[str, Any]]()
    while True:
        try:
            results = [{"role": "tool", "content": input(f"\nResult of {call['name']}> ")} for call in calls]
            if not results and not (text := input("\n> ")).strip():
                continue
        except EOFError:
            return reply
        messages += results or [question(text)]
        reply = answer(partial(print, end="", flush=True))
        print()
        calls = calls_in(reply) if tools else []
        made = {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        messages.append({"role": "assistant", "content": reply} | (made if calls else {}))


def _found(images: Sequence[Any], template: Template) -> list[Image]:
    if not images:
        return []
    if not template.images:
        raise Refused("--image is for a model that takes images, and this one takes only text.")
    try:
        return list(map(template.images.finder(Path()), images))
    except BadRow as bad:
        raise Refused(f"--image can't be used: {bad}.") from None


def _tools(file: Path, template: Template) -> list[dict[str, Any]]:
    """From a JSON list, one tool, or a request that has `tools`."""
    try:
        given = structured(file.read_text(encoding="utf-8-sig"))
        tools = read_tools(given.get("tools", [given]) if isinstance(given, dict) else given)
        question = [{"role": "user", "content": "?"}]
        if tools and template.prompt(Chat(question, tools)) == template.prompt(Chat(question)):
            raise BadRow("the chat template has no place for tools")
    except (OSError, UnicodeError, BadRow) as error:
        raise Refused(f"The tools in {file} can't be used: {first_line(error)}.") from None
    if not tools:
        raise Refused(f"{file} holds no tools.")
    return tools
