"""Keeps account of a translation, so that whatever is neither carried over nor harmless is refused.

"Theirs" are the other trainer's settings and "ours" are Sapwood's, both under dotted keys.
"""

import json
import re
import textwrap
from itertools import count, takewhile
from typing import Any

import yaml

from sapwood._config.load import flattened
from sapwood._config.values import with_numbers
from sapwood._errors import Refused

_SECRET = re.compile(r"(^|[._])(key|token|password|secret)$")


def _lists_as_sections(value: Any) -> Any:
    """Turns each list of mappings into a mapping by index, so that each of their keys is accounted for."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {key: _lists_as_sections(item) for key, item in value.items()}
    return value


def _escaped(key: str) -> str:
    """Returns a key with JSON's escapes and no quotes, which keeps it on one line."""
    return json.dumps(key)[1:-1]


class Sheet:
    """The worksheet of one translation: another trainer's settings, ours so far, and notes for the user.

    It remembers which of their settings were read, so that none is dropped in silence.
    """

    def __init__(self, theirs: dict[str, Any], devices: int | None) -> None:
        self._theirs = dict(flattened(_lists_as_sections(with_numbers(theirs))))
        self._unread = dict.fromkeys(self._theirs)  # a set that keeps the file's order
        self._devices = devices
        self.ours: dict[str, Any] = {}
        self._notes: list[str] = []
        self._ignored: list[re.Pattern[str]] = []

    def take(self, key: str, default: Any = None) -> Any:
        """Marks one of their keys as read, and returns its value, or `default` if it is missing or blank."""
        self._unread.pop(key, None)
        value = self.peek(key)
        return default if value in (None, "") else value

    def peek(self, key: str, depth: int = 0) -> Any:
        """Returns the value of one of their keys, with any `${other.key}` filled in, and doesn't mark it as read."""
        value = self._theirs.get(key)
        if not isinstance(value, str) or depth > 8:
            return value
        for name in re.findall(r"\$\{([\w.]+)\}", value):
            if name not in self._theirs:
                continue
            self._unread.pop(name, None)
            replacement = self.peek(name, depth + 1)
            reference = f"${{{name}}}"
            value = replacement if value == reference else value.replace(reference, str(replacement))[:4096]
        return value

    def take_int(self, key: str, default: int | None = None) -> int:
        """Takes one of their keys, and refuses it unless it is a whole number."""
        value = self.take(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
            raise Refused(f"{key} should be a whole number, and is {value!r}.")
        return int(value)

    def take_section(self, section: str) -> dict[str, Any]:
        """Takes every key of one of their sections, and returns the values by their keys within it."""
        keys = [key for key in self._theirs if key.startswith(f"{section}.")]
        return {key.removeprefix(f"{section}."): self.take(key) for key in keys}

    def has(self, section: str) -> bool:
        """Returns whether they set this key, or any key under it."""
        return any(f"{key}.".startswith(f"{section}.") and value is not None for key, value in self._theirs.items())

    def list_sections(self, key: str) -> list[str]:
        """Returns the sections that one of their lists of mappings has become: `key.0`, `key.1` and so on."""
        sections = (f"{key}.{index}" for index in count())
        return list(takewhile(self.has, sections))

    def sections_in(self, section: str) -> list[str]:
        """Returns the sections under one of theirs that have keys of their own, in the file's order."""
        keys = (key.removeprefix(f"{section}.") for key in self._theirs if key.startswith(f"{section}."))
        return list(dict.fromkeys(f"{section}.{key.rpartition('.')[0]}" for key in keys if "." in key))

    def put(self, key: str, value: Any) -> None:
        """Sets one of our settings. None sets nothing, except in `optimizer.clip`, where it turns clipping off."""
        if value is not None or key == "optimizer.clip":
            self.ours[key] = value

    def copy(self, ours: str, theirs: str, default: Any = None) -> None:
        """Sets our key to the value of theirs. `default` is the other trainer's default."""
        self.put(ours, self.take(theirs, default))

    def convert(self, ours: str, theirs: str, meanings: dict[Any, Any], default: Any = None) -> None:
        """Sets our key to what `meanings` gives for the value of theirs. With any other value, theirs stays unread."""
        value = self.peek(theirs)
        if value is None:
            value = default
        if value in meanings:
            self.take(theirs)
            self.put(ours, meanings[value])

    def ignore(self, pattern: str) -> None:
        """Lets their keys that match stay unread: they change nothing that is trained, or a note accounts for them."""
        self._ignored.append(re.compile(pattern))

    def refuse_the_rest(self) -> None:
        """Refuses any key that is switched on and neither read nor ignored, since it might change what is trained."""
        switched_on = [key for key in list(self._unread) if self.peek(key) and not _SECRET.search(key)]
        unsupported = [key for key in switched_on if not self._is_ignored(key)]
        if not unsupported:
            return
        lines = ["These settings may change what is trained, and Sapwood has no equivalent:"]
        for key in unsupported[:12]:
            value = json.dumps(self.peek(key), default=str)
            lines.append(f"  {_escaped(key)}: {value[:100]}")
        raise Refused("\n".join(lines) + "\nTo import the rest without them, take them out.")

    def _is_ignored(self, key: str) -> bool:
        return any(pattern.fullmatch(key) for pattern in self._ignored)

    def source(self, path: Any, split: Any) -> dict[str, Any]:
        """Returns our settings for a data set and its split.

        A hub data set's split may be a slice, of which only a number of first rows has an equivalent here.
        """
        if "[" not in str(split):
            return {"path": path, "split": split} if split else {"path": path}
        first_rows = re.fullmatch(r"(\w+)\[0?:(\d+)\]", split)
        if not first_rows:
            raise Refused(
                f"The split {split} has no equivalent. Import it whole, and hold rows out with data.eval=0.05."
            )
        return {"path": path, "split": first_rows[1], "limit": int(first_rows[2])}

    def note(self, text: str) -> None:
        """Adds a note to the comments above the translation, unless it is there already."""
        if text not in self._notes:
            self._notes.append(text)

    def devices(self) -> int:
        """Returns how many devices they ran on, and notes it. They state a batch for each device, and we for a step."""
        if self._devices:
            plural = "" if self._devices == 1 else "s"
            counted = f"{self._devices} device{plural}"
        else:
            counted = "one device"
        self.note(f"The batch is a whole step's, as on {counted}; it stays so on any number. See import --devices.")
        return self._devices or 1

    def to_yaml(self, trainer: str) -> str:
        """Returns our settings as YAML, with the notes in comments above them and their unread keys below."""
        comments = [f"# {line}" for line in self._note_lines(trainer)]
        body = yaml.safe_dump(self._nested_settings(), sort_keys=False, allow_unicode=True).splitlines()
        return "\n".join([*comments, *body, *self._unread_lines()]) + "\n"

    def _nested_settings(self) -> dict[str, Any]:
        tree: dict[str, Any] = {} if "model" in self.ours else {"model": None}
        for key, value in self.ours.items():
            *section_names, name = key.split(".")
            section = tree
            for section_name in section_names:
                section = section.setdefault(section_name, {})
            section[name] = value
        return tree

    def _note_lines(self, trainer: str) -> list[str]:
        notes = self._notes
        missing = [key for key in ("model", "data.train", "output") if key not in self.ours]
        if missing:
            notes = [f"Fill in: {', '.join(missing)}.", *notes]
        lines = [f"Imported from {trainer}."]
        for note in notes:
            lines += textwrap.wrap(note, 116, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        return lines

    def _unread_lines(self) -> list[str]:
        if not self._unread:
            return []
        lines = ["", "# Not needed here, as none changes what is trained:"]
        for key in self._unread:
            value = "(left out)" if _SECRET.search(key) else json.dumps(self._theirs[key], default=str)
            lines.append(f"#   {_escaped(key)}: {value}")
        return lines
