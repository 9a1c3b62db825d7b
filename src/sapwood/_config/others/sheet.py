"""Keeps account of a translation, so that whatever is neither carried over nor explained gets listed."""

import json
import re
import textwrap
from typing import Any

import yaml

from sapwood._config.load import flattened
from sapwood._config.values import with_numbers
from sapwood._errors import Refused

_SECRET = re.compile(r"(^|[._])(key|token|password|secret)$")


class Sheet:
    """Another trainer's settings as they are translated. It remembers which were read, so none is dropped unsaid."""

    def __init__(self, theirs: dict[str, Any], devices: int | None) -> None:
        self._theirs = dict(flattened(with_numbers(theirs)))
        self._left, self._devices = dict.fromkeys(self._theirs), devices
        self.ours: dict[str, Any] = {}
        self._notes: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        """Their value, or else their default. A blank counts as not given."""
        self._left.pop(key, None)
        value = self.peek(key)
        return default if value in (None, "") else value

    def peek(self, key: str, depth: int = 0) -> Any:
        """With `${other.key}` filled in."""
        value = self._theirs.get(key)
        if not isinstance(value, str) or depth > 8:
            return value
        for name in re.findall(r"\$\{([\w.]+)\}", value):
            if name in self._theirs:
                self._left.pop(name, None)
                other = self.peek(name, depth + 1)
                value = other if value == f"${{{name}}}" else value.replace(f"${{{name}}}", str(other))[:4096]
        return value

    def whole(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
            raise Refused(f"{key} should be a whole number, and is {value!r}.")
        return int(value)

    def has(self, section: str) -> bool:
        return any(f"{key}.".startswith(f"{section}.") and value is not None for key, value in self._theirs.items())

    def put(self, key: str, value: Any) -> None:
        if value is not None or key == "optimizer.clip":
            self.ours[key] = value

    def copy(self, ours: str, theirs: str, default: Any = None) -> None:
        self.put(ours, self.take(theirs, default))

    def choose(self, ours: str, theirs: str, meanings: dict[Any, Any], default: Any = None) -> None:
        """A value with no meaning here stays among those that are listed."""
        value = self.peek(theirs)
        if (value := default if value is None else value) in meanings:
            self.take(theirs)
            self.put(ours, meanings[value])

    def note(self, text: str) -> None:
        self._notes.append(text)

    def devices(self) -> int:
        """For a batch that they state for each device, and we for the whole step."""
        counted = f"{self._devices} device{'s' * (self._devices != 1)}" if self._devices else "one device"
        self.note(f"The batch is a whole step's, as on {counted}; it stays so on any number. See import --devices.")
        return self._devices or 1

    def text(self, trainer: str) -> str:
        tree: dict[str, Any] = {} if "model" in self.ours else {"model": None}
        for key, value in self.ours.items():
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        missing = [key for key in ("model", "data.train", "output") if key not in self.ours]
        notes = ([f"Fill in: {', '.join(missing)}."] if missing else []) + self._notes
        lines = [f"Imported from {trainer}."]
        for note in notes:
            lines += textwrap.wrap(note, 116, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        left = list(self._left)
        rest = ["", "# With no equivalent, or not needed here:"] * bool(left)
        for key in left:
            value = "(left out)" if _SECRET.search(key) else json.dumps(self._theirs[key], default=str)
            rest.append(f"#   {json.dumps(key)[1:-1]}: {value}")
        body = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).splitlines()
        return "\n".join([*(f"# {line}" for line in lines), *body, *rest]) + "\n"
