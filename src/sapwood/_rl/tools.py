"""Describes and runs tools, the functions and methods that a model calls, and renders their results for it."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

from sapwood._config.methods import Grpo
from sapwood._data.chat.renderer import QUESTION
from sapwood._data.chat.reply_parser import Call, ParsedReply, ReplyParser
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN
from sapwood._data.read.messages import link_calls
from sapwood._data.records import BadRow, Chat, Message
from sapwood._errors import Refused, did_you_mean, first_line
from sapwood._rl.episode_loop import Episode
from sapwood._rl.user_calls import EpisodeFailed, UsersCalls
from sapwood._user_code import USERS_ERRORS, TookTooLong, called, described, load_function

# These stand in for a call's argument and its result, so that both can be found in a rendered chat.
_ARGUMENT_MARKER = "ARGUMENTmarker"
_RESULT_MARKER = "RESULTmarker"
_NOT_TOOLS = ("reset", "get_reward")


def methods_of(environment: Any) -> dict[str, Callable[..., Any]]:
    """Returns an environment's tools by name. As in TRL, they are its public methods, but for two of its own."""
    return {name: getattr(environment, name) for name in _method_names(type(environment))}


def _method_names(kind: type) -> list[str]:
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    return [name for name in names if name not in _NOT_TOOLS and not name.startswith("_")]


def definitions_of(settings: Grpo) -> list[dict[str, Any]]:
    """Returns the definitions of a run's tools in OpenAI's form, from their type hints and docstrings."""
    from transformers.utils import get_json_schema

    functions = {name: load_function(name) for name in settings.tools}
    if settings.environment:
        kind = _environment_class(settings.environment)
        for name in _method_names(kind):
            method = getattr(kind, name)
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            functions[f"{settings.environment}.{name}"] = method if is_static else MethodType(method, kind)
    definitions = []
    for name, function in functions.items():
        try:
            definitions.append(get_json_schema(function))
        except Exception as error:  # transformers raises several kinds, with no common base
            raise Refused(f"The tool {name} can't be described to the model: {first_line(error)}") from None
    names = [definition["function"]["name"] for definition in definitions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Refused(f"Both grpo.tools and grpo.environment have a tool called {repeated[0]}. Rename one.")
    return definitions


def _environment_class(name: str) -> type:
    """Returns an environment's class. A factory that isn't a class is called once, to see what it makes."""
    factory = load_function(name)
    try:
        kind = factory if isinstance(factory, type) else type(called(factory, {}))
    except USERS_ERRORS as error:
        raise Refused(f"The environment {name} can't be made: {described(error)}") from None
    if not callable(getattr(kind, "reset", None)):
        raise Refused(f"The environment {name} has no reset method, which is given each episode's row.")
    return kind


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

    def __init__(self, settings: Grpo, template: Template, parser: ReplyParser, max_new_tokens: int) -> None:
        self._template = template
        self._max_characters = max_new_tokens * MAX_CHARACTERS_PER_TOKEN  # a longer result cuts the episode anyway
        self._functions = {function.__name__: function for function in map(load_function, settings.tools)}
        self.definitions = definitions_of(settings)
        if self.definitions and (cause := why_unusable(template, parser, self.definitions)):
            setting = "grpo.environment" if settings.environment else "grpo.tools"
            raise Refused(f"{setting} can't be used with this chat template: {cause}. Set data.chat_template.")

    def run(
        self,
        calls: Sequence[Call],
        methods: Mapping[str, Callable[..., Any]],
        template_args: Mapping[str, Any],
        users_calls: UsersCalls,
    ) -> Episode[tuple[list[Message], list[int]]]:
        """Runs a turn's calls. Returns their results as messages, and as the tokens up to the model's next turn.

        As in TRL, a result is as `str` spells it, and an error is a dict. `methods` are the environment's tools. One of
        those that is late fails the episode, since it may yet change the environment.
        """
        functions = {**self._functions, **methods}
        bound = [partial(_find_function(functions, call["name"]), **copy.deepcopy(call["arguments"])) for call in calls]
        outcomes = yield from users_calls.outcomes(bound)
        results = []
        for call, (value, error) in zip(calls, outcomes, strict=True):
            if isinstance(error, TookTooLong) and call["name"] in methods:
                raise EpisodeFailed(f"{call['name']} failed: {error}")
            text = str(value) if error is None else _format_error(str(error))
            results.append(text[: self._max_characters])

        chat = Chat([], self.definitions, template_args=template_args)
        try:
            text = _render_results(self._template, chat, calls, results)
        except BadRow as bad:  # such as bytes that aren't text, or two calls where the template takes one
            results = [_format_error(str(bad))]
            text = _render_results(self._template, chat, calls[:1], results)
        return list(map(_tool_message, calls, results)), self._template.tokenizer.encode(text, at_start=False)


def _find_function(functions: Mapping[str, Callable[..., Any]], name: str) -> Callable[..., Any]:
    """Returns the tool with this name, or else a function that raises an error to say that there is none."""

    def missing(**_: Any) -> None:
        raise LookupError(f"there is no tool {name}{did_you_mean(name, functions)}")

    return functions.get(name, missing)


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
