"""A guessing game as an environment and as an agent, and a tiny model that can play it."""

import json
import random

import tiny
from transformers.utils import get_json_schema

import sapwood

TREES = tiny.WORDS[:3]
GUESSES = 2
ROWS = [{"prompt": "guess the ", "secret": tree, "id": number} for number, tree in enumerate(TREES * 4)]
ENVIRONMENT = f"{__file__}:Game"
AGENT = f"{__file__}:agent"


class Game:
    def reset(self, secret, **_):
        self.secret = secret
        self.guesses = []
        return "tree"

    def ask(self, tree: str) -> str:
        """Asks.

        Args:
            tree: Which.
        """
        self.guesses.append(tree)
        return "tall" if tree == self.secret else "old"

    def get_reward(self):
        return self.guesses.count(self.secret) / GUESSES


TOOLS = [get_json_schema(Game().ask)]


async def agent(client, row):
    game = Game()
    messages = [{"role": "user", "content": row["prompt"] + game.reset(**row)}]
    for _ in range(GUESSES + 1):
        response = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        message = response.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = game.ask(json.loads(call.function.arguments).get("tree"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return game.get_reward()


def _random_game(generator):
    game = Game()
    messages = [{"role": "user", "content": "guess the " + game.reset(generator.choice(TREES))}]
    for tree in generator.choices(TREES, k=GUESSES):
        call = {"type": "function", "function": {"name": "ask", "arguments": {"tree": tree}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": game.ask(tree)}]
    return {"messages": [*messages, {"role": "assistant", "content": "root"}], "tools": TOOLS}


def teach(models, folder, family="llama", template="basic"):
    """Returns the folder of a model that asks about two trees at random, and then says "root"."""
    generator = random.Random(0)
    rows = [_random_game(generator) for _ in range(64)]
    data = {"train": str(tiny.write_jsonl(folder / "games.jsonl", rows)), "chat_template": template}
    how = {"steps": 150, "batch.examples": 2, "optimizer.lr": 2e-2, "schedule.floor": 0.1, "log.every": 150}
    model = str(models(family, max_position_embeddings=2048))
    return sapwood.train(how, model=model, data=data, device="cpu", precision="fp32", output=str(folder / "run"))[
        "model"
    ]


def settings(player, folder):
    return {
        "model": player,
        "data.train": str(tiny.write_jsonl(folder / "rows.jsonl", ROWS)),
        "grpo.group_size": 4,
        "grpo.max_turns": GUESSES + 1,
        "sampling.max_new_tokens": 300,
        "sampling.temperature": 0.7,
        "batch.examples": 2,
        "lora.rank": 4,
        "steps": 2,
        "optimizer.lr": 2e-3,
        "log.samples": "all",
        "precision": "fp32",
        "device": "cpu",
        "output": str(folder / "run"),
    }
