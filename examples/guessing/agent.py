"""The guessing game, played by an ordinary loop around OpenAI's client."""

import json

from game import Game
from openai import AsyncOpenAI
from transformers.utils import get_json_schema

TOOLS = [get_json_schema(Game().guess), get_json_schema(Game().peek)]


async def play(client: AsyncOpenAI, row: dict) -> float:
    game = Game()
    game.reset(row["secret"])
    messages = list(row["prompt"])
    for _ in range(2):
        response = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = response.choices[0].message
        messages.append(message)
        for call in message.tool_calls or []:
            result = run_tool(game, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if game.guesses or not message.tool_calls:
            break
    return game.get_reward()


def run_tool(game: Game, name: str, arguments: str) -> str:
    """Returns a call's result. A bad call mustn't raise, or its episode would be left out, and never discouraged."""
    tools = {"guess": game.guess, "peek": game.peek}
    try:
        return tools[name](**json.loads(arguments))
    except (KeyError, TypeError, ValueError):
        return "That call is not valid."
