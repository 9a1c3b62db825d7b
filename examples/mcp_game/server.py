"""The guessing game as an MCP server on stdio. It holds many games at once, each under an id."""

from dataclasses import dataclass, field
from uuid import uuid4

from mcp.server import MCPServer


@dataclass
class Game:
    secret: str
    guesses: list[str] = field(default_factory=list)


server = MCPServer("guessing", log_level="WARNING")
games: dict[str, Game] = {}


@server.tool()
def start(secret: str) -> str:
    """Starts a game, and returns its id."""
    game_id = uuid4().hex
    games[game_id] = Game(secret)
    return game_id


@server.tool()
def peek(game_id: str) -> str:
    """Reads the card."""
    return f'It says "{games[game_id].secret}".'


@server.tool()
def guess(game_id: str, word: str) -> str:
    """Makes the one guess."""
    games[game_id].guesses.append(word)
    return "Noted."


@server.tool()
def score(game_id: str) -> float:
    """Returns 1 if the one guess was right, and otherwise 0."""
    game = games[game_id]
    return float(game.guesses == [game.secret])


@server.tool()
def end(game_id: str) -> str:
    """Forgets a game."""
    del games[game_id]
    return "Ended."


if __name__ == "__main__":
    server.run("stdio")
