"""`sapwood chat`."""

from functools import partial
from pathlib import Path
from typing import Any

from sapwood._commands.model_files import ModelFiles, inference_dtype_and_device
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.fields import structured
from sapwood._data.messages import link_calls, read_tools
from sapwood._data.records import BadRow, Chat, Message
from sapwood._data.template import Template
from sapwood._errors import Refused, first_line
from sapwood._generation.calls import calls_in
from sapwood._generation.generator import Generator

_LONGEST_REPLY = 512


def chat(config: Config, run: Path | None, prompt: str | None, tools_file: Path | None) -> str:
    files = ModelFiles.of_result(config, run)
    template, most = files.template, config.eval.max_new_tokens
    tools = _tools(tools_file, template) if tools_file else None
    generator = Generator(files.base, template, *inference_dtype_and_device(files))
    messages: list[Message] = [{"role": "system", "content": files.system}] if files.system else []

    def answer(streaming: bool) -> str:
        try:
            context = template.tokenizer.encode(template.prompt(Chat(link_calls(messages), tools)))
        except BadRow as bad:
            raise Refused(f"The prompt can't be used: {bad}.") from None
        room = files.base.context - len(context)
        if not context or room < 1:
            raise Refused(f"The chat has {len(context):,} tokens, and the model takes 1 to {files.base.context - 1:,}.")
        show = partial(print, end="", flush=True) if streaming else None
        return generator.reply(context, min(_LONGEST_REPLY if most == "auto" else most, room), show)

    if prompt is not None:
        messages.append({"role": "user", "content": prompt})
        return answer(streaming=False)
    say("Type a message. Ctrl-D ends the chat.")
    reply, calls = "", list[dict[str, Any]]()
    while True:
        try:
            results = [{"role": "tool", "content": input(f"\nResult of {call['name']}> ")} for call in calls]
            if not results and not (text := input("\n> ")).strip():
                continue
        except EOFError:
            return reply
        messages += results or [{"role": "user", "content": text}]
        reply = answer(streaming=True)
        print()
        calls = calls_in(reply) if tools else []
        made = {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        messages.append({"role": "assistant", "content": reply} | (made if calls else {}))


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
