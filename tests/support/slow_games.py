"""The guessing game with a tool that takes random times, so that no two runs have the same batches."""

import asyncio
import random
import time

import games

ENVIRONMENT = f"{__file__}:Game"
AGENT = f"{__file__}:agent"
SETTINGS = {"grpo.staleness": 1, "steps": 5, "checkpoint.every": 1, "export.dtype": "fp32"}


def _seconds():
    """Some are longer than the episode loop's patience. No seed reaches this generator."""
    return random.SystemRandom().choice([0, 0.002, 0.01, 0.03, 0.06])


class Game(games.Game):
    def ask(self, tree: str) -> str:
        """Asks.

        Args:
            tree: Which.
        """
        time.sleep(_seconds())
        return super().ask(tree)


async def agent(client, row):
    create = client.chat.completions.create

    async def create_late(**request):
        await asyncio.sleep(_seconds())
        return await create(**request)

    client.chat.completions.create = create_late
    return await games.agent(client, row)
