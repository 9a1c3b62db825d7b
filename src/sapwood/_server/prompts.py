"""Turns the body of a request into work for the engine.

A failure within the engine's step costs every request its reply, so all that one request can get wrong is refused here.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from sapwood._data.chat.renderer import QUESTION
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.read.messages import link_calls, read_tools
from sapwood._data.records import BadRow, Chat
from sapwood._data.store.tasks import Rendered, Task
from sapwood._errors import Refused
from sapwood._image import Image
from sapwood._inference.chats import PromptTooLong, chat_tokens, check_prompt_length, check_text_length, given_messages
from sapwood._inference.replies import Request, SamplingParams
from sapwood._kernels.sampling import Distribution
from sapwood._server.bodies import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody, function_name
from sapwood._server.errors import ApiError
from sapwood._server.served import ServedModel

_MAX_IMAGES = 64
_MAX_LOG_PROBS = 2**20  # that one response may come to hold
_MIN_TEMPERATURE = 1e-5  # a lower one is greedy, since dividing by it could overflow
_MIN_TOP_P = 1e-6  # which keeps the likeliest token alone


class Work(NamedTuple):
    """What the engine is asked for one response: `params.samples` replies to each of the `requests`."""

    requests: list[Request]
    params: SamplingParams


def chat_work(body: ChatBody, model: ServedModel) -> Work:
    """Returns the work for a chat completion. Raises `ApiError` if it can't be done."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    tools = _tools_on_offer(body, model)
    with _refusing("messages"):
        messages = given_messages(body.messages, model.system, _image_finder(model))
        chat = Chat(link_calls(messages), tools, template_args=_template_args(body, model))
        prompt = chat_tokens(model.template, chat, model.context)
    if must_call_a_tool(body):
        prompt += _start_of_a_call(body, chat, model)
    request = Request(prompt, 0, images=chat.images, tools=tools)
    max_tokens = body.max_completion_tokens or body.max_tokens
    with _refusing("messages"):
        request = _completed(request, body, model, max_tokens, is_constrained=not must_call_a_tool(body))
    return _work([request], body, model, body.top_logprobs if body.logprobs else None)


def completion_work(body: CompletionBody, model: ServedModel) -> Work:
    """Returns the work for a completion of one or more prompts. Raises `ApiError` if it can't be done."""
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"The number of prompts, times n, is over the limit of {MAX_CHOICES}.", "prompt")
    requests = []
    with _refusing("prompt"):
        for row, prompt in enumerate(body.prompt):
            tokens = _text_tokens(prompt, model) if isinstance(prompt, str) else prompt
            if min(tokens, default=0) < 0:
                raise Refused("The prompt has a negative token id.")
            requests.append(_completed(Request(tokens, 0, row, is_chat=False), body, model, body.max_tokens))
    return _work(requests, body, model, body.logprobs)


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    """Turns the refusals of the code that reads and renders prompts into errors about this field."""
    try:
        yield
    except PromptTooLong as refusal:
        raise ApiError(400, str(refusal), param, "context_length_exceeded") from None
    except Refused as refusal:
        raise ApiError(400, str(refusal), param) from None
    except BadRow as bad:
        cause = re.sub(r" \(if it means nothing here.*", "", str(bad))  # advice about a setting for files of data
        raise ApiError(400, f"The {param} can't be used: {cause}.", param) from None


def _text_tokens(text: str, model: ServedModel) -> list[int]:
    """Returns the tokens of a plain prompt. A client that renders chats itself may spell special tokens in it."""
    tokenizer = model.template.tokenizer
    check_text_length(text, model.context)
    tokenizer.escape(text)  # only to refuse the noncharacters that the tokenizer keeps for itself
    return Task().tokens(Rendered(text, is_plain=True), tokenizer.encode(text), tokenizer.begin)


def _image_finder(model: ServedModel) -> Callable[[Any], Image] | None:
    """Returns the function that decodes and measures one request's images, or None if the model takes only text."""
    if not model.template.images:
        return None
    find_image = model.template.images.finder(Path())
    images: list[Image] = []

    def find_in_data_url(reference: Any) -> Image:
        url = reference.get("url") if isinstance(reference, dict) else reference
        if not isinstance(url, str) or url[:5].lower() != "data:":
            raise BadRow("an image isn't a data: URL, and the server neither fetches URLs nor reads files")
        if len(images) == _MAX_IMAGES:
            raise BadRow(f"they have over the limit of {_MAX_IMAGES} images")
        images.append(find_image(url))
        if sum(image.tokens for image in images) >= model.context:
            raise PromptTooLong(
                f"The images alone have more than the {model.context - 1:,} tokens that the model takes."
            )
        return images[-1]

    return find_in_data_url


def _template_args(body: ChatBody, model: ServedModel) -> dict[str, Any]:
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    if "reasoning_effort" not in str(model.template.source):
        message = f"The chat template of {model.id} has no reasoning_effort. Leave it out."
        raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
    return body.chat_template_kwargs | {"reasoning_effort": body.reasoning_effort}


def must_call_a_tool(body: ChatBody) -> bool:
    """Returns whether `tool_choice` is `required`, or names a function."""
    return body.tool_choice not in ("none", "auto")


def _tools_on_offer(body: ChatBody, model: ServedModel) -> list[dict[str, Any]] | None:
    """Returns the tools that the model is shown, which are none if it mustn't call any."""
    if not body.tools or body.tool_choice == "none":
        return None
    with _refusing("tools"):
        if not model.takes_tools:
            raise BadRow(f"the chat template of {model.id} has no place for them")
        return read_tools(body.tools)


def _start_of_a_call(body: ChatBody, chat: Chat, model: ServedModel) -> list[int]:
    """Returns the tokens with which every turn starts that calls one of the tools that `tool_choice` allows."""
    names = [tool["function"]["name"] for tool in body.tools]
    if body.tool_choice != "required":
        names = [name for name in names if name == function_name(body.tool_choice)]
    if not names:
        raise ApiError(400, "tool_choice asks for a tool that isn't among the tools.", "tool_choice")
    if model.reader.parser.why_no_calls:
        message = f"The chat template of {model.id} can't force a call: {model.reader.parser.why_no_calls}."
        raise ApiError(400, message, "tool_choice", "unsupported_parameter")

    turns_in_tokens = []
    with _refusing("tool_choice"):
        for name, arguments in (min(names), {}), (max(names), {"x": 1}):
            call = ParsedReply(calls=({"name": name, "arguments": arguments},)).message()
            trial = Chat(link_calls([QUESTION, call]), from_columns=True, template_args=chat.template_args)
            (turn,), _ = model.template.turns(trial, train_on="last", max_characters=2**30)
            turns_in_tokens.append(model.template.tokenizer.encode(turn.reply, at_start=False))
    return list(commonprefix(turns_in_tokens))  # noqa: RUF071


def _completed(
    request: Request, body: GenerationBody, model: ServedModel, max_tokens: int | None, is_constrained: bool = True
) -> Request:
    """Returns a request with its limit, its adapter and any constraint, and refuses one that the model can't take."""
    length = len(request.prompt)
    check_prompt_length(length, model.context)
    if max(request.prompt) >= model.vocab_size:
        raise Refused(f"The prompt has a token id that isn't below {model.vocab_size:,}, the size of the vocabulary.")
    if is_constrained:
        request = _with_constraint(request, body, model)

    room = model.context - length
    needed = max(map(len, request.choices.values())) if request.choices else 1
    needed = max(needed, max_tokens or 0)
    if needed > room:
        raise PromptTooLong(
            f"The prompt has {length:,} tokens and the reply may have {needed:,}, but the model takes "
            f"{model.context:,} in all. Shorten the prompt, or lower max_tokens."
        )
    return request._replace(max_new_tokens=max_tokens or min(model.max_new_tokens, room), adapter=model.adapter)


def _with_constraint(request: Request, body: GenerationBody, model: ServedModel) -> Request:
    """Returns a request with the grammar of its `response_format`, or else with its run's own choices or schema."""
    wanted = body.response_format
    schema: dict[str, Any] | None = None
    if wanted is None:
        request = request._replace(choices=model.choices)
        schema = model.sampling.fixed_json_schema
    elif wanted.type == "json_object":
        schema = {"type": "object"}
    elif wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise ApiError(400, "response_format has the type json_schema, and no json_schema.", "response_format")
        schema = wanted.json_schema.definition
    if schema is None:
        return request
    if request.tools:
        message = "A reply that follows a JSON schema can't call tools. Set tool_choice to none or required."
        raise ApiError(400, message, "response_format", "unsupported_parameter")
    with _refusing("response_format"):
        return request._replace(grammar=model.grammars.compile(schema, request.prompt, request.is_chat))


def _work(requests: list[Request], body: GenerationBody, model: ServedModel, top_log_probs: int | None) -> Work:
    """Adds the sampling parameters to some requests. `top_log_probs` is None if no log-probs are wanted."""
    stop_strings = tuple(filter(None, body.stop))
    if requests[0].choices and (stop_strings or top_log_probs):
        message = (
            f"{model.id} replies with one of its run's choices, and so takes neither stop nor top_logprobs. "
            'For a free reply, set response_format to {"type": "text"}.'
        )
        raise ApiError(400, message, code="unsupported_parameter")
    max_tokens = body.n * sum(request.max_new_tokens for request in requests)
    if top_log_probs is not None and max_tokens * (1 + top_log_probs) > _MAX_LOG_PROBS:
        message = f"The response could hold over {_MAX_LOG_PROBS:,} log-probs. Lower n, max_tokens or their number."
        raise ApiError(400, message, "logprobs")

    stop_criteria = model.reader.stop_criteria
    stop_tokens = frozenset(body.stop_token_ids)
    if (stop_tokens or body.ignore_eos) and (requests[0].choices or requests[0].grammar):
        message = "A reply that is held to choices or to JSON takes neither stop_token_ids nor ignore_eos."
        raise ApiError(400, message, code="unsupported_parameter")
    if not body.ignore_eos:
        stop_tokens |= stop_criteria.tokens
    params = SamplingParams(
        replace(stop_criteria, tokens=stop_tokens, strings=(*stop_criteria.strings, *stop_strings)),
        _distribution(body, model),
        samples=body.n,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        top_log_probs=top_log_probs or 0,
    )
    return Work(requests, params)


def _distribution(body: GenerationBody, model: ServedModel) -> Distribution:
    """Returns the run's decoding with the request's fields in place, as overrides on a command line would be."""
    changes: dict[str, Any] = {}
    if body.temperature is not None:
        changes["temperature"] = body.temperature if body.temperature >= _MIN_TEMPERATURE else 0.0
    if body.top_p is not None:
        changes["top_p"] = max(body.top_p, _MIN_TOP_P)
    if body.top_k is not None:
        changes["top_k"] = min(max(body.top_k, 0), model.vocab_size)
    if body.n > 1:
        changes["samples"] = body.n
    sampling = model.sampling.model_copy(update=changes)
    return Distribution(sampling.effective_temperature, sampling.top_k, sampling.top_p)
