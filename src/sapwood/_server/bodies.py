"""Parses and checks the bodies of requests. Each field is used, known to be harmless, or refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from sapwood._config.values import listed
from sapwood._data.records import MAX_MESSAGES, BadRow, check_nesting
from sapwood._errors import did_you_mean
from sapwood._server.errors import ApiError

MAX_CHOICES = 128  # in one response, which has `n` for each prompt
_MAX_TOP_LOGPROBS = 20
_MAX_TOOLS = 128
_MAX_STOP_STRINGS = 16
_MAX_STOP_CHARACTERS = 256
_MAX_STOP_TOKENS = 64
# These say who is asking, or how OpenAI should bill or speed up the request. None of them changes a reply.
_HARMLESS_FIELDS = {
    *("user", "metadata", "safety_identifier", "service_tier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
}
# OpenAI's and vLLM's other fields aren't implemented, and are accepted only with the value that asks for nothing.
_NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "priority"), 0),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of"), 1),
    **dict.fromkeys(("store", "echo", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("continue_final_message", "skip_special_tokens"), False),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), True),
    **{name: [] for name in ("bad_words", "functions")},
    "logit_bias": {},
    "modalities": ["text"],
    "suffix": "",
    "verbosity": "medium",
}

TopLogprobs = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]


class Body(BaseModel):
    """A JSON object, whose values must be of their own types, and not merely convertible to them."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool | None = False
    include_obfuscation: bool | None = None  # OpenAI's padding of chunks, which no client reads


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a reply always follows its schema


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    """The fields that chat completions and completions share. Those left out are as the model's run has them."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], BeforeValidator(listed), Field(max_length=_MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=_MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False  # whether the model's own stop tokens are left out
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChatBody(GenerationBody):
    """A request to /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=_MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @field_validator("messages")
    @classmethod
    def _check_contents(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, message in enumerate(messages):
            content = message.get("content")
            is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
            if not is_parts and not isinstance(content, str | None):
                raise ValueError(f"the content of message {index} should be a string or a list of parts")
        return messages

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            if not function_name(tool) or not isinstance(tool["function"].get("parameters"), dict | None):
                raise ValueError(f'tool {index} should be {{"type": "function", "function": {{"name": ...}}}}')
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _check_tool_choice(cls, choice: Any) -> Any:
        if choice not in ("none", "auto", "required") and not function_name(choice):
            raise ValueError('it should be none, auto, required or {"type": "function", "function": {"name": ...}}')
        return choice


class CompletionBody(GenerationBody):
    """A request to /v1/completions. Its `prompt` becomes a list of prompts, each a text or a list of token ids."""

    prompt: list[Any]
    logprobs: TopLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, given: Any) -> Any:
        if isinstance(given, str) or _are_token_ids(given):
            return [given]
        if not isinstance(given, list) or not all(isinstance(item, str) or _are_token_ids(item) for item in given):
            raise ValueError("it should be a string, a list of token ids, or a list of either")
        return given


class LoadAdapterBody(Body):
    """A request to /v1/load_lora_adapter."""

    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    """A request to /v1/unload_lora_adapter."""

    lora_name: Annotated[str, Field(max_length=256)]


def function_name(tool: Any) -> str | None:
    """Returns the name in a tool or a `tool_choice` that is a function in OpenAI's form, and otherwise None."""
    if not isinstance(tool, dict) or tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
        return None
    name = tool["function"].get("name")
    return name if isinstance(name, str) else None


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(kind: type[AnyBody], content: bytes) -> AnyBody:
    """Returns a request's body, checked. Raises `ApiError` with the first thing that is wrong with it."""
    try:
        fields = from_json(content, allow_inf_nan=False)  # which also refuses lone surrogates
        check_nesting(fields)
    except (ValueError, BadRow) as error:
        raise ApiError(400, f"The body can't be read as JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body should be a JSON object.")

    given = {name: value for name, value in fields.items() if value is not None and name not in _HARMLESS_FIELDS}
    known = set(kind.model_fields)
    for name, value in given.items():
        if name not in known and value != _NEUTRAL_VALUES.get(name):
            message = f'"{name[:60]}" isn\'t supported{did_you_mean(name[:60], known)}. Leave it out.'
            raise ApiError(400, message, name[:60], "unsupported_parameter")
    try:
        return kind.model_validate({name: value for name, value in given.items() if name in known})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = ".".join(map(str, problem["loc"]))[:120]
        cause = problem["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place} is wrong: {cause[0].lower()}{cause[1:]}.", place) from None
