"""Spells out a chat's messages for people to read, on the terminal or in a report."""

import json

from sapwood._data.records import Message

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def speaker_of(message: Message) -> str:
    """Returns a message's role as a heading, with the name of the tool that it comes from, if it has that."""
    role = str(message["role"]).capitalize()
    if message["role"] == "tool" and message.get("name"):
        return f"{role} {message['name']}"
    return role


def text_of(message: Message) -> str:
    """Returns all that a message says: its reasoning, its text, and a line for each tool that it calls."""
    lines = [f"(Reasoning: {message[key].strip()})" for key in _REASONING_KEYS if message.get(key)]
    if content := str(message.get("content") or "").strip():
        lines.append(content)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        lines.append(f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False, default=str)})")
    return "\n".join(lines)
