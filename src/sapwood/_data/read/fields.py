"""Reads the named values of a row, a message or a content part, and keeps an account of those that nothing read.

An unread field is reported as unused. If its name suggests that it should change what is trained on, as `loss_mask`
or `image` does, the row is refused, so that it isn't trained wrongly in silence.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from sapwood._data.records import BadRow, Pickled, parse_json

_MEDIA = r"images?|imgs?|pixel|pixels|photos?|pictures?|videos?|audios?|inlinedata|filedata"
_MASKS = r"masks?|masked|weights?|loss|train|trainable|training"
_LABELS = r"labels?|chosen|rejected|preferred|kto|tools?|toolconfig"


def _any_word_of(words: str) -> re.Pattern[str]:
    """Returns a pattern that finds any of the `|`-separated words in a name, but not within a longer word."""
    return re.compile(rf"(?<![a-z])({words})(?![a-z])")


_CHANGES_THE_INPUT = _any_word_of(f"{_MEDIA}|{_MASKS}")
_MIGHT_CHOOSE_TARGETS = _any_word_of(f"{_MEDIA}|{_MASKS}|{_LABELS}")
_METADATA = re.compile(r"(^|_)(id|ids|score|scores|rating|model|count|num|n|source)(_|$)")  # as in score_chosen


def structured(value: Any) -> Any:
    """Returns a value, parsed as JSON if it is text, since that is how a table's cell holds a list or an object."""
    return parse_json(value) if isinstance(value, str) else value


def is_empty(value: Any) -> bool:
    """Returns whether a value is None, an empty list or object, or blank text. 0 and False aren't empty."""
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def _is_media(name: str) -> bool:
    """Returns whether a field's name suggests that it holds images, video or sound."""
    return bool(_any_word_of(_MEDIA).search(name)) and not _METADATA.search(name)


class Account:
    """The settings for reading one row, and the account of that reading: the unused fields, and notes for the user."""

    def __init__(
        self, ignored: Collection[str] = (), find_image: Callable[[Any], Any] | None = None, is_literal: bool = False
    ) -> None:
        self.is_literal = is_literal  # whether the marks in a row, such as `<image>`, are plain text
        self.find_image = find_image  # gives the image that a row refers to; None if the model takes only text
        self.ignored = ignored  # `data.ignore`, in lower case
        self.unused: set[str] = set()  # names such as `id` and `messages.timestamp`
        self.notes: set[str] = set()

    @property
    def accepted_inputs(self) -> str:
        """The clause of an error message that says what the model takes."""
        if self.find_image:
            return "the model takes only text, and images in a chat's parts or in the column that data.image names"
        return "the model takes only text"

    def refuse_unless_ignored(self, name: str, why: str) -> None:
        """Raises `BadRow` for a field or a mark, unless `data.ignore` names it."""
        if name not in self.ignored:
            raise BadRow(f'"{name[:60]}" {why} (if it means nothing here, set data.ignore={name[:60]})')


class Fields:
    """An object's values by their names in lower case, which remembers the ones that were read.

    `take` reads a value, `peek` looks at one without counting it as read, and `close` accounts for all the rest.
    """

    def __init__(self, value: Any, what: str, account: Account, prefix: str = "") -> None:
        """`what` names the object in errors. `prefix`, such as `message.`, goes before its names in the account."""
        if not isinstance(value, dict):
            raise BadRow(f"{what} isn't an object with named fields")
        self.account = account
        self._prefix = prefix
        self._values = {str(key).strip().casefold(): item for key, item in value.items()}
        if len(self._values) < len(value):
            raise BadRow(f"{what} has two fields whose names differ only in letter case or spacing")
        if account.ignored:
            self._values = {name: item for name, item in self._values.items() if prefix + name not in account.ignored}
        self._read_names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def peek(self, name: str) -> Any:
        """Returns a field's value, or None, without counting it as read."""
        return self._values.get(name)

    def take(self, *names: str) -> Any:
        """Returns the value of the first of these fields that isn't empty, or else of the first that isn't None.

        Every one of them that has an equal value counts as read.
        """
        present = [name for name in names if self._values.get(name) is not None]
        if not present:
            return None
        value = self._values[present[0]]
        for name in present:
            if not is_empty(self._values[name]):
                value = self._values[name]
                break
        if isinstance(value, Pickled):
            raise BadRow(f'"{present[0][:60]}" is a pickle, which is never loaded, since it could run code')
        self._read_names.update(name for name in present if self._values[name] == value)
        return value

    def nested(self, value: Any, what: str, name: str) -> "Fields":
        """Returns the fields of an object that this one holds under `name`."""
        return Fields(value, what, self.account, f"{self._prefix}{name}.")

    def unread(self) -> list[str]:
        """Returns the names of the fields that hold something and haven't been read."""
        return [name for name, value in self._values.items() if name not in self._read_names and not is_empty(value)]

    def refuse_unread_media(self) -> None:
        """Raises `BadRow` for an unread field that may hold images or sound."""
        for name in self.unread():
            if _is_media(name):
                self._refuse_media(name)

    def close(self, rivals: Collection[str] = (), targets_are_named: bool = False) -> None:
        """Notes the unread fields as unused, and raises `BadRow` for one that might say what to train on.

        `rivals` are other names for something that was read, so an unread one contradicts it. With
        `targets_are_named`, the settings say which column is trained on, and a field such as `label` is no concern.
        """
        suspect = _CHANGES_THE_INPUT if targets_are_named else _MIGHT_CHOOSE_TARGETS
        for name in self.unread():
            if name in rivals:
                self._refuse(name, "holds something else than the field that is trained on")
            elif _is_media(name):
                self._refuse_media(name)
            elif suspect.search(name) and not _METADATA.search(name):
                self._refuse(name, "might say what to train on, and isn't understood")
            self.account.unused.add(self._prefix + name[:60])

    def _refuse_media(self, name: str) -> None:
        self._refuse(name, f"may hold images or sound, and {self.account.accepted_inputs}")

    def _refuse(self, name: str, why: str) -> None:
        self.account.refuse_unless_ignored(self._prefix + name, why)
