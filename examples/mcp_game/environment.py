"""An environment whose tools are an MCP server's. It plays the game of docs/guides/agents.md, after its warm start.

    pip install 'mcp>=2'
    sapwood train examples/guessing/grpo.yaml grpo.environment=examples/mcp_game/environment.py:Game

A server is slow to start, so all episodes share one, and each has a game of its own in it.
"""

import asyncio
import sys
from functools import cache
from pathlib import Path

from mcp import Client, StdioServerParameters

SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("server.py"))])


class Connection:
    """MCP's client must be entered and left in one task, so a task of its own keeps it open until Python ends."""

    def __init__(self) -> None:
        self._client = asyncio.Future[Client]()
        self._task = asyncio.create_task(self._keep_open())

    async def _keep_open(self) -> None:
        async with Client(SERVER) as client:
            self._client.set_result(client)
            await asyncio.Event().wait()

    async def call(self, tool: str, **arguments: str) -> str:
        """Returns the text of a tool's result. Raises if the tool has failed, or if the server couldn't start."""
        await asyncio.wait([self._client, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            raise ConnectionError(f"the MCP server isn't running: {self._task.exception()!r}")
        result = await self._client.result().call_tool(tool, arguments)
        text = result.content[0].text
        if result.is_error:
            raise RuntimeError(text)
        return text


connection = cache(Connection)  # Sapwood runs all async methods on one event loop, so they can share it


class Game:
    """The model is offered only `peek` and `guess`, and so can neither see the score nor reach another game."""

    game_id = None

    async def reset(self, secret: str, **_) -> None:
        self.game_id = await connection().call("start", secret=secret)

    async def peek(self) -> str:
        """Reads the card."""
        return await connection().call("peek", game_id=self.game_id)

    async def guess(self, word: str) -> str:
        """Makes your one guess.

        Args:
            word: The word.
        """
        return await connection().call("guess", game_id=self.game_id, word=word)

    async def get_reward(self) -> float:
        return float(await connection().call("score", game_id=self.game_id))

    async def __aexit__(self, *_) -> None:
        if self.game_id:
            await connection().call("end", game_id=self.game_id)
