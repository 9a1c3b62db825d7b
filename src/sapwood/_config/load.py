"""Merges a YAML file, a run folder, overrides and Python values into a checked config, and writes one back as text.

An argument is one of a command's positional arguments. The first may be a YAML file, a run's folder or a model, and any
may be a `key=value` override or a mapping of settings. A source is one place that data comes from.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

import yaml
from pydantic import ValidationError

from sapwood import _files
from sapwood._config.earlier_runs import (
    RUN_CONFIG,
    drop_run_specific_settings,
    inherit_chat_format,
    without_unused_defaults,
)
from sapwood._config.explain import explain, is_text
from sapwood._config.given_rows import are_rows, with_rows_saved
from sapwood._config.judge import KEY_VARIABLE
from sapwood._config.methods import SERVER_KEY_VARIABLE
from sapwood._config.schema import Config
from sapwood._config.strict_yaml import StrictLoader
from sapwood._console import warn
from sapwood._errors import Refused, first_line

Argument = str | os.PathLike[str] | Mapping[str, Any]
_YAML_SUFFIXES = (".yaml", ".yml")
_LISTS_OF_TEXT = ("sampling.stop", "sampling.choices")  # in which `no` and `1.50` stay as typed
_NEVER_MERGED = (("grpo", "rewards"), ("sampling", "choices"), ("sampling", "json_schema"))
_SOURCE_KEYS = (("data", "train"), ("data", "eval"))


def load(arguments: Iterable[Argument], settings: Mapping[str, Any] | None = None, to_reply: bool = False) -> Config:
    """Returns the checked config. Later arguments win over earlier ones, and `settings` over all.

    `to_reply` is for `chat` and `predict`, which also inherit `data.prompt` from the run that made the model.
    """
    arguments = (*arguments, settings or {})
    run = run_folder(arguments)
    tree: dict[str, Any] = {}
    given: set[str] = set()  # the dotted keys that come from the user, and not from the run's stored config
    for index, argument in enumerate(arguments):
        entries = list(_entries(argument, first=index == 0))
        if index > 0 or run is None:
            _warn_of_repeats(entries)
            given |= {key for key, _ in flattened(dict(entries))}
        for key, value in entries:
            _merge_value(tree, tuple(str(key).split(".")), value)

    if run:
        drop_run_specific_settings(tree, given, run)
    inherit_chat_format(tree, read_yaml, to_reply)
    _save_given_rows(tree.get("data"))
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise Refused(explain(error)) from None


def _save_given_rows(data: Any) -> None:
    """Replaces any rows in memory in the `data` section, which isn't validated yet, with the paths of their files."""
    if not isinstance(data, dict) or not isinstance(data.get("cache"), str | os.PathLike | None):
        return
    cache = _files.cache_folder(data.get("cache"))
    for _, key in _SOURCE_KEYS:
        if key in data:
            data[key] = with_rows_saved(data[key], cache)


def given_keys(arguments: Sequence[Argument], settings: Mapping[str, Any]) -> set[str]:
    """Returns the dotted keys that the user gave, after a first argument that is a run's folder."""
    keys: set[str] = set()
    for argument in (*arguments[1:], settings):
        entries = dict(_entries(argument, first=False))
        keys |= {key for key, _ in flattened(entries)}
    return keys


def refuse_untrusted_code(
    config: Config, arguments: Sequence[Argument], settings: Mapping[str, Any], keys: Collection[str]
) -> None:
    """Refuses to run code that only a run's config names or allows, since a run's folder may be anyone's.

    `keys` are the settings whose code the command would load. A model's own code counts for every command. A
    server's URL is treated as code is, since it is sent the user's rows and key.
    """
    run = run_folder(arguments)
    if run is None:
        return
    given = given_keys(arguments, settings)
    code = {key: names for key, names in config.code.items() if key in keys}
    if config.trust_remote_code:
        code["trust_remote_code"] = [f"whatever comes with {config.model}"]
    untrusted = {key: names for key, names in code.items() if names and key not in given}
    if untrusted:
        functions = ", ".join(name for names in untrusted.values() for name in names)
        raise Refused(
            f"The config in {run} would run code: {functions}. "
            f"Allow that with --trust-code (in Python, trust_code=True), or give {' and '.join(untrusted)} yourself."
        )
    servers = [
        ("judge.url", config.uses_judge and config.judge.url, KEY_VARIABLE),
        ("grpo.server", config.grpo and config.grpo.server, SERVER_KEY_VARIABLE),
    ]
    for key, url, key_variable in servers:
        if url and key in keys and key not in given:
            raise Refused(
                f"The config in {run} would send your rows and {key_variable} to {url}. "
                f"Allow that with --trust-code (in Python, trust_code=True), or give {key} yourself."
            )


def overrides_between(before: Config, after: Config) -> list[str]:
    """Returns the `key=value` overrides that turn `before` into `after`, as they would be typed, without `output`."""
    old = before.model_dump(mode="json", by_alias=True, exclude={"output"})
    new = after.model_dump(mode="json", by_alias=True, exclude={"output"})
    return list(_differences(old, new, ""))


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    """Yields an override for each setting, at or under `key`, that differs. Sources are compared whole."""
    is_sources = tuple(key.split(".")) in _SOURCE_KEYS
    if isinstance(old, dict) and isinstance(new, dict) and not is_sources:
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        value = sources_as_typed(new) if is_sources else new
        needs_no_quotes = isinstance(value, str) and parse(key, value) == value
        text = value if needs_no_quotes else json.dumps(value, ensure_ascii=False)
        yield f"{key}={text}"


def sources_as_typed(sources: Any) -> Any:
    """Converts the stored value of `data.train` or `data.eval` to the short form in which a user would type it."""
    if isinstance(sources, dict):
        named = {name: sources_as_typed(group) for name, group in sources.items()}
        return named["eval"] if list(named) == ["eval"] else named
    if not isinstance(sources, list):
        return sources
    shortened = []
    for source in sources:
        fields = {key: value for key, value in source.items() if value is not None}
        shortened.append(fields if len(fields) > 1 else fields["path"])
    return shortened if len(shortened) > 1 else shortened[0]


def _warn_of_repeats(entries: list[tuple[str, Any]]) -> None:
    """Warns of a key that one file or mapping gives both nested and dotted, with different values."""
    seen: dict[str, Any] = {}
    for key, value in flattened(dict(entries)):
        if key in seen and (are_rows(value) or are_rows(seen[key]) or seen[key] != value):
            warn(f"{key} is given both nested and dotted. The later value, {str(value)[:80]}, is taken.")
        seen[key] = value


def dump(config: Config) -> str:
    """Returns every setting of a config as YAML."""
    return yaml.safe_dump(config.model_dump(mode="json", by_alias=True), sort_keys=False, allow_unicode=True)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each setting in nested dicts."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def run_folder(arguments: Iterable[Argument]) -> Path | None:
    """Returns the run's folder that the first argument names, or None if it names none."""
    first = next(iter(arguments), None)
    if first is None or isinstance(first, Mapping) or not os.path.isfile(Path(first) / RUN_CONFIG):
        return None
    return Path(first)


def is_outside_model(name: str) -> bool:
    """Returns whether a name is that of a GGUF file or of a server's URL, which only `eval` takes as a model."""
    return bool(re.fullmatch(r"https?://.*|[^=]*\.gguf", name, re.IGNORECASE))


def is_yaml_file(name: str) -> bool:
    """Returns whether a first argument is to be read as a file of settings."""
    if is_outside_model(name) or ("=" in name and not os.path.exists(name)):
        return False
    return os.path.isfile(name) or name.lower().endswith(_YAML_SUFFIXES)


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the settings in a YAML file. Raises `Refused` if it can't be read or holds something else."""
    try:
        tree = yaml.load(path.read_bytes(), StrictLoader)
    except OSError as error:
        raise Refused(f"Can't read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refused(f"{path}{where}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Refused(f"{path} isn't YAML saved as UTF-8: {first_line(error)}.") from None
    if not isinstance(tree, dict | None):
        raise Refused(f"{path} should hold settings, one `key: value` to a line.")
    return tree or {}


def _entries(argument: Argument, first: bool) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values that one argument sets. Only the `first` may be a file, a run's folder or a model."""
    if isinstance(argument, Mapping):
        yield from argument.items()
        return
    text = os.fspath(argument)
    if text.startswith("--"):
        raise Refused(f"{text} isn't an option. Settings are written without dashes, as in optimizer.lr=1e-4")
    if first and is_outside_model(text):
        yield "model", text
    elif "=" in text and not os.path.exists(text):
        key, _, value = text.partition("=")
        yield key.strip(), parse(key.strip(), value)
    elif not first and os.path.isfile(text):
        if text.lower().endswith(_YAML_SUFFIXES):
            advice = "A YAML file comes first"
        else:
            override = quote(f"data.train={text}")
            advice = f"Write {override}"
        raise Refused(f'"{text}" is a file, not a setting. {advice}.')
    elif not first:
        raise Refused(f'"{text}" isn\'t a setting. Write key=value with no spaces, or quote a value that has some.')
    elif run := run_folder([text]):
        yield from without_unused_defaults(read_yaml(run / RUN_CONFIG)).items()
        yield "output", text
    elif is_yaml_file(text):
        yield from read_yaml(Path(text)).items()
    else:
        yield "model", text


def parse(key: str, text: str) -> Any:
    """Parses an override's value as YAML, except where the setting is text: `{question}` and `a: b` stay as typed."""
    is_null = text in ("null", "")
    if is_text(key):
        return None if is_null else text
    is_list_of_text = key in _LISTS_OF_TEXT and not is_null
    if is_list_of_text and not text.startswith(("[", '"')):
        return text
    loader = yaml.BaseLoader if is_list_of_text else StrictLoader  # BaseLoader leaves every scalar as text
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError):
        return text


def _merge_value(tree: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    """Sets the setting at `path` in `tree`.

    Sections merge key by key. A source is replaced whole, since half of another source means nothing.
    """
    section = tree
    for depth, name in enumerate(path[:-1], 1):
        if path[:depth] in _SOURCE_KEYS and not isinstance(section.get(name), dict | None):
            if not isinstance(section[name], str | os.PathLike) and not are_rows(section[name]):
                raise Refused(f"{'.'.join(path)} can't be set alone. Give all of {'.'.join(path[:depth])} again.")
            section[name] = {"path": section[name]}
        elif not isinstance(section.get(name), dict):
            section[name] = {}
        section = section[name]
    if not isinstance(value, Mapping) or path in _NEVER_MERGED:
        section[path[-1]] = value
        return
    if path in _SOURCE_KEYS or not isinstance(section.get(path[-1]), dict):
        section[path[-1]] = {}
    for key, item in value.items():
        _merge_value(tree, (*path, str(key)), item)
