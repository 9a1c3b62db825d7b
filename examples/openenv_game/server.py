"""The guessing game as an OpenEnv server on loopback: python examples/openenv_game/server.py [PORT]."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

MAX_SESSIONS = 256  # at least the episodes of a step, times one more than grpo.staleness


class Move(Action):
    word: str | None = None  # a guess; a move without one is a peek


class Answer(Observation):
    text: str = ""


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True  # each client gets an instance of its own

    def reset(self, seed: int | None = None, episode_id: str | None = None, secret: str = "", **_) -> Answer:
        self.secret = secret
        self.guesses = []
        return Answer()

    def step(self, action: Move, timeout_s: float | None = None, **_) -> Answer:
        text = f'It says "{self.secret}".'
        if action.word is not None:
            self.guesses.append(action.word)
            text = "Noted."
        return Answer(text=text, reward=float(self.guesses == [self.secret]))

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Guessing, Move, Answer, max_concurrent_envs=MAX_SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8001, log_level="warning")
