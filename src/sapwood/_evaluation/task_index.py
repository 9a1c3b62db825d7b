"""Finds lm-evaluation-harness's tasks by name, without parsing all of the thousands of files that define them.

A name is a task, a group or a tag. The user's own folder is looked in first. For any other name, lm-eval's files are
searched as text, and it indexes only those of its folders that mention the name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
import yaml

from sapwood._errors import Refused, did_you_mean

_BUILT_IN = Path(lm_eval.tasks.__file__).parent
# The value of a top-level key that has names, with any lines that go on from it.
_NAMING_ENTRY = re.compile(r"""^["']?(?:task|group|tag)["']? *:(.*(?:\n(?:[ \t#-].*)?)*)""", re.MULTILINE)
# A name in such a value: after its start, a list's dash or comma, or a member's key. It isn't itself a key.
_NAME = re.compile(r"""(?:\A|^ *-|[\[,]|\b(?:task|group):)[ "']*+([^\n"'#\[\],:]++)(?!["']?:)""", re.MULTILINE)
_INCLUDE = re.compile(r"""^["']?include["']? *: *["']?([^\s"']+)""", re.MULTILINE)


def index_tasks(names: Sequence[str], folder: Path | None, metadata: dict[str, Any]) -> Any:
    """Returns a `TaskManager` that knows these names and their members. It refuses a name that doesn't exist.

    A definition in `folder` takes the place of lm-eval's own. `metadata` goes to the tasks that make their own data.
    """
    built_in: set[Path] = set()
    while True:
        # Of two paths that define a name, the later wins. Within lm-eval's own tasks, the earlier does.
        paths = sorted(built_in, key=lambda path: f"{path}/", reverse=True)
        if folder:
            paths.append(folder)
        manager = lm_eval.tasks.TaskManager(include_path=paths, include_defaults=False, metadata=metadata)
        unknown = [name for name in with_members(names, manager.task_index) if name not in manager.task_index]
        mentioning = {path for name in unknown for path in folders_by_name().get(name, ())}
        if mentioning <= built_in:
            break
        built_in |= mentioning

    for name in names:
        if name not in manager.task_index:
            raise _no_such_task(name, folder, manager.all_tasks)
    return manager


def with_members(names: Sequence[str], index: Mapping[str, Any]) -> list[str]:
    """Returns the names, and those of all the members of the groups and tags among them that the index has."""
    all_names = dict.fromkeys(names)
    pending = list(all_names)
    while pending:
        entry = index.get(pending.pop())
        if entry is None:
            continue
        members = _listed_members(entry.cfg.get("task")) if entry.cfg else sorted(entry.tags)  # a tag has no config
        for member in members:
            if member not in all_names:
                all_names[member] = None
                pending.append(member)
    return list(all_names)


def _listed_members(members: Any) -> Iterator[str]:
    """Yields the names in a group's `task` list, whose items are names, tasks with overrides, or groups."""
    if not isinstance(members, list):
        return
    for member in members:
        if not isinstance(member, dict):
            yield str(member)
        elif "group" in member:
            yield member["group"]
            yield from _listed_members(member.get("task"))
        else:
            yield str(member.get("task"))


@cache
def folders_by_name() -> dict[str, set[Path]]:
    """Returns the top-level folders of lm-eval's own tasks that define each name, or list it as a member."""

    @cache
    def names_in(file: str) -> set[str]:
        """Returns the names in a file and in the one that it includes, from which it may have its tags."""
        if not os.path.isfile(file):
            return set()
        text = Path(file).read_text(encoding="utf-8", errors="replace")
        names = {name.strip() for entry in _NAMING_ENTRY.findall(text) for name in _NAME.findall(entry)}
        for included in _INCLUDE.findall(text):
            names |= names_in(os.path.normpath(os.path.join(os.path.dirname(file), included)))
        return names

    folders = defaultdict[str, set[Path]](set)
    for folder in _BUILT_IN.iterdir():
        for file in folder.rglob("*.yaml"):
            for name in names_in(str(file)):
                folders[name].add(folder)
    return dict(folders)


def _no_such_task(name: str, folder: Path | None, indexed_names: list[str]) -> Refused:
    """Returns the refusal of a name. lm-eval skips a file that it can't parse, so that may be the cause."""
    for file in sorted(folder.rglob("*.yaml")) if folder else ():
        try:
            yaml.compose(file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f", at line {mark.line + 1}" if mark else ""
            return Refused(f'There is no task "{name}", and {file} can\'t be read as YAML{place}.')
    near = did_you_mean(name, [*indexed_names, *folders_by_name()])
    where = f"in {folder} or in lm-eval" if folder else "in lm-eval"
    return Refused(f'There is no task "{name}" {where}{near}. `lm-eval ls tasks` lists its own.')
