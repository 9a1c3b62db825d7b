"""A guessing game as an environment. TRL's `environment_factory` takes a class of the same form."""


class Game:
    """The player has one guess at the word on a card. Only a peek tells which of the prompt's words it is."""

    def reset(self, secret: str, **_) -> None:
        self.secret = secret
        self.guesses = []

    def peek(self) -> str:
        """Reads the card."""
        return f'It says "{self.secret}".'

    def guess(self, word: str) -> str:
        """Makes your one guess.

        Args:
            word: The word.
        """
        self.guesses.append(word)
        return "Noted."

    def get_reward(self) -> float:
        return float(self.guesses == [self.secret])


def peeked(completions: list[list[dict]], **_) -> list[bool]:
    """Rewards each episode that has a peek, which pays nothing by itself until the model has learnt to read one."""
    return [any(map(_is_a_peek, messages)) for messages in completions]


def _is_a_peek(message: dict) -> bool:
    return any(call["function"]["name"] == "peek" for call in message.get("tool_calls") or [])
