"""Keeps what there is to say of a source's files, since they may be listed only to learn their size."""

from collections.abc import Callable

from sapwood import _console


class Notices:
    """Messages and warnings that wait to be shown."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[str], None], str]] = []

    def say(self, text: str) -> None:
        """Adds a message."""
        self._waiting.append((_console.say, text))

    def warn(self, text: str) -> None:
        """Adds a warning."""
        self._waiting.append((_console.warn, text))

    def show(self) -> None:
        """Prints those that haven't been printed."""
        for write, text in self._waiting:
            write(text)
        self._waiting.clear()
