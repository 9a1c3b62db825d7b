"""An environment that an OpenEnv server runs. It plays the game of docs/guides/agents.md, after its warm start.

    pip install openenv
    python examples/openenv_game/server.py &
    sapwood train examples/guessing/grpo.yaml grpo.environment=examples/openenv_game/environment.py:Game

Each episode has a session of its own on the server. Its calls block only that episode's thread.
"""

import os

from openenv import GenericEnvClient

URL = os.environ.get("OPENENV_URL", "http://127.0.0.1:8001")


class Game:
    def __init__(self) -> None:
        self.client = GenericEnvClient(base_url=URL).sync()  # which connects when it is first used

    def reset(self, secret: str, **_) -> None:
        self.client.reset(secret=secret)
        self.reward = 0.0

    def peek(self) -> str:
        """Reads the card."""
        return self._step({})

    def guess(self, word: str) -> str:
        """Makes your one guess.

        Args:
            word: The word.
        """
        return self._step({"word": word})

    def _step(self, action: dict) -> str:
        result = self.client.step(action)
        self.reward = result.reward
        return result.observation["text"]

    def get_reward(self) -> float:
        self.client.state()  # raises if the server has gone, so that the episode fails and isn't scored as a loss
        return self.reward

    def __exit__(self, *_) -> None:
        self.client.close()
