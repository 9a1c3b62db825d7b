"""Runs tools, the Python functions that a model calls in the middle of a reply, and gives it their results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sapwood._config.methods import Grpo
from sapwood._data.chat.renderer import QUESTION
from sapwood._data.chat.reply_parser import Call, ParsedReply, ReplyParser
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN
from sapwood._data.read.messages import link_calls
from sapwood._data.records import BadRow, Chat, Message
from sapwood._errors import Refused, did_you_mean, first_line
from sapwood._inference.replies import Reply, ReplyReader, Request
from sapwood._user_code import call_with_timeout, load_function

# These stand in for a call's argument and its result, so that both can be found in a rendered chat.
_ARGUMENT_MARKER = "ARGUMENTmarker"
_RESULT_MARKER = "RESULTmarker"


def definitions_of(names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the named functions' tool definitions in OpenAI's form, from their type hints and docstrings."""
    from transformers.utils import get_json_schema

    definitions = []
    for name in names:
        function = load_function(name)
        try:
            definitions.append(get_json_schema(function))
        except Exception as error:  # transformers raises several kinds, with no common base
            raise Refused(f"The tool {name} can't be described to the model: {first_line(error)}") from None
    return definitions


def why_unusable(template: Template, parser: ReplyParser, definitions: list[dict[str, Any]]) -> str | None:
    """Returns why a chat template can't be used with these tools, or None if it can.

    The model must be shown the tools, have its calls parsed, and be told their results.
    """
    try:
        if not template.shows(definitions):
            return "it has no place for tools"
        if parser.why_no_calls:
            return parser.why_no_calls
        call = {"name": definitions[0]["function"]["name"]}
        rendered = _render_results(template, Chat([], definitions), [call], [_RESULT_MARKER])
        if _RESULT_MARKER not in rendered:
            return "it drops their results"
    except BadRow as bad:
        return str(bad)
    return None


class Tools:
    """A run's tools. The constructor loads them, and raises `Refused` if the chat template can't carry them."""

    def __init__(self, settings: Grpo, template: Template, reader: ReplyReader, max_new_tokens: int) -> None:
        self._settings = settings
        self._template = template
        self._reader = reader
        self._max_characters = max_new_tokens * MAX_CHARACTERS_PER_TOKEN  # a longer result cuts the reply anyway
        self._functions = {function.__name__: function for function in map(load_function, settings.tools)}
        self.definitions = definitions_of(settings.tools)
        if cause := why_unusable(template, reader.parser, self.definitions):
            raise Refused(f"grpo.tools can't be used with this chat template: {cause}. Set data.chat_template.")

    def respond(self, request: Request, reply: Reply) -> None:
        """Runs the calls of the turn that has ended, and has the reply go on with their results if those fit."""
        turn = self._reader.last_turn(request, reply)
        turn_count = sum(message["role"] == "assistant" for message in reply.messages) + 1
        if not turn.calls or turn_count >= self._settings.max_turns:
            return

        results = self._run_calls(turn.calls)
        chat = Chat([], self.definitions, template_args=request.template_args)
        try:
            text = _render_results(self._template, chat, turn.calls, results)
        except BadRow as bad:  # such as bytes that aren't text, or two calls where the template takes one
            results = [_format_error(str(bad))]
            text = _render_results(self._template, chat, turn.calls[:1], results)
        result_tokens = self._template.tokenizer.encode(text, at_start=False)
        if len(reply.tokens) + len(result_tokens) >= request.max_new_tokens:
            reply.is_cut = True
            return

        reply.messages.append(turn.message(self._reader.parser.reasoning_key))
        reply.messages.extend(map(_tool_message, turn.calls, results))
        reply.resume_with(result_tokens)

    def _run_calls(self, calls: Sequence[Call]) -> list[str]:
        """Runs some calls, and returns their results as TRL does: each as `str` spells it, and an error as a dict."""
        function_calls = [(self._find_function(call["name"]), call["arguments"]) for call in calls]
        results = []
        for value, error in call_with_timeout(function_calls, self._settings.timeout_seconds):
            text = str(value) if error is None else _format_error(str(error))
            results.append(text[: self._max_characters])
        return results

    def _find_function(self, name: str) -> Callable[..., Any]:
        """Returns the tool with this name, or else a function that raises an error to say that there is none."""

        def missing(**_: Any) -> None:
            raise LookupError(f"there is no tool {name}{did_you_mean(name, self._functions)}")

        return self._functions.get(name, missing)


def _render_results(template: Template, chat: Chat, calls: Sequence[Call], results: list[str]) -> str:
    """Returns the text from the end of a turn of calls to the start of the model's next turn.

    The model's own tokens are never rendered again, so this renders a chat with stand-ins for them.
    """
    stand_in_calls = tuple({"name": call["name"], "arguments": {"x": _ARGUMENT_MARKER}} for call in calls)
    messages = [QUESTION, ParsedReply(calls=stand_in_calls).message(), *map(_tool_message, stand_in_calls, results)]
    prompt = template.prompt(replace(chat, messages=link_calls(messages)))
    _, _, after_argument = prompt.partition(_ARGUMENT_MARKER)
    rest_of_turn, end_of_calls, after_turn = after_argument.partition(template.end_of_calls)
    if not end_of_calls or _RESULT_MARKER in rest_of_turn:
        raise BadRow("it doesn't end the model's turn between a call and its result")
    return after_turn


def _format_error(cause: str) -> str:
    return str({"error": cause})


def _tool_message(call: Call, text: str) -> Message:
    return {"role": "tool", "name": call["name"], "content": text}
