"""Writes the guessing game's rows, and the chats of a player who knows how to call the tools but not why."""

import json
import random
from pathlib import Path

from agent import TOOLS

FOLDER = Path("runs/guessing")
WORDS = "cat dog fish bird horse bear tree rock star moon book door ship road ball hand fire rain snow king"
HELD_OUT_WORDS = "apple bread chair glass house key lake milk river salt table train wall wind wolf"


def random_row(generator: random.Random, words: str) -> dict:
    options = generator.sample(words.split(), 4)
    prompt = [{"role": "user", "content": f"Guess my word: {', '.join(options)}."}]
    return {"prompt": prompt, "options": options, "secret": generator.choice(options)}


def random_chat(generator: random.Random, peeks: bool) -> dict:
    """Returns a game with a random guess. A peek shows nothing here, so no chat tells what one is good for."""
    row = random_row(generator, WORDS)
    messages = row["prompt"]
    if peeks:
        messages += exchange("peek", {}, "It is too dark.")
    messages += exchange("guess", {"word": generator.choice(row["options"])}, "Noted.")
    return {"messages": [*messages, {"role": "assistant", "content": "Done"}], "tools": TOOLS}


def exchange(name: str, arguments: dict, result: str) -> list[dict]:
    """Returns the messages of one call and its result."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]


def write(name: str, rows: list[dict]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    generator = random.Random(0)
    write("chats.jsonl", [random_chat(generator, peeks=number % 3 == 0) for number in range(84)])
    write("train.jsonl", [random_row(generator, WORDS) for _ in range(200)])
    write("held_out.jsonl", [random_row(generator, HELD_OUT_WORDS) for _ in range(100)])


if __name__ == "__main__":
    main()
