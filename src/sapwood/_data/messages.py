"""OpenAI's and ShareGPT's messages, in the one form that chat templates expect."""

from typing import Any

from sapwood._data.records import MAX_MESSAGES, BadRow, Message, as_text, parse_json
from sapwood._errors import did_you_mean

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read


def structured(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    return parse_json(value) if isinstance(value, str) else value


def lower_keys(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} isn't an object with named fields")
    return {str(key).strip().casefold(): item for key, item in value.items()}


def read_messages(value: Any) -> list[Message]:
    value = structured(value)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise BadRow("the messages aren't a list with something in it")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"over the limit of {MAX_MESSAGES:,} messages in a chat")
    return [_message(lower_keys(item, "a message")) for item in value]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = structured(value) if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("the tools aren't a list of objects")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
        raise BadRow("a tool has no name")
    return tools


def link_calls(messages: list[Message]) -> list[Message]:
    """Gives an id to each call that has none, and to each result the id of the oldest call that awaits one."""
    waiting: list[str] = []
    calls = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = []
            for call in message["tool_calls"]:
                calls += 1
                waiting.append(call.setdefault("id", f"call{calls:05d}"))
        elif message["role"] == "tool" and waiting:
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting = [call for call in waiting if call != answered]
    return messages


def _message(fields: dict[str, Any]) -> Message:
    speaker = as_text(fields.get("role", fields.get("from"))).strip().casefold()
    if speaker not in _ROLES:
        cause = f'unknown role "{speaker[:40]}"{did_you_mean(speaker[:40], _ROLES)}'
        raise BadRow(cause if speaker else "a message has no role")
    role, content = _ROLES[speaker], fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":
        calls, content = content, None
    text, reasoning = _content(content, role)
    message: Message = {"role": role, "content": text}
    if reasoning := reasoning or next((as_text(fields[key]) for key in REASONING_KEYS if fields.get(key)), ""):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls:
        calls = structured(calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"a {role} message has tool calls or reasoning")
    if content is None and not (calls or reasoning):
        raise BadRow(f"a message from the {role} has no content")
    message |= {key: as_text(fields[key]) for key in ("name", "tool_call_id") if fields.get(key)}
    weight = fields.get("weight")
    if weight not in (None, 0, 1) or (weight == 1 and role != "assistant"):
        raise BadRow("a weight isn't 0 or 1 on an assistant's message")
    return message | {"weight": 0} if weight == 0 else message


def _content(content: Any, role: str) -> tuple[str, str]:
    """The text and the reasoning."""
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return as_text(content), ""
    text, reasoning = "", ""
    for part in content:
        kind = as_text(part["type"])
        if kind in ("text", "input_text", "output_text"):
            text += as_text(part.get("text", part.get("content")))
        elif kind in REASONING_KEYS:
            reasoning += as_text(part.get(kind, part.get("text")))
        elif role == "tool":
            return as_text(content), ""
        else:
            raise BadRow(f'content of type "{kind[:40]}", and only text can be trained on')
    return text, reasoning


def _call(value: Any) -> dict[str, Any]:
    call = lower_keys(value, "a tool call")
    function = lower_keys(call.get("function", call), "a tool call")
    if not function.get("name"):
        raise BadRow("a tool call has no name")
    try:  # templates encode the arguments, so a string of JSON would be encoded twice
        arguments = structured(function.get("arguments", function.get("parameters")) or {})
    except BadRow as bad:
        raise BadRow(f"a tool call's arguments are {bad.cause}", bad.detail) from None
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
