"""Decides which of a folder's files are in which split, by the conventions of the Hugging Face hub."""

import re
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any, Literal

import yaml

from sapwood._config.data import Source
from sapwood._console import count
from sapwood._data.read.file_kinds import DOCUMENTS, Kind, kind_of
from sapwood._data.read.matches import Matches
from sapwood._data.read.notices import Notices
from sapwood._errors import Refused

Purpose = Literal["train", "eval"]
Splits = dict[str, list[PurePosixPath]]  # the paths start at the source's folder

_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")
_UNNAMED = "unnamed"  # the split of files whose paths name none


def split_of(relative: str) -> str | None:
    """Returns the split that a file's path names, if any.

    That is a shard's prefix, as in `test_sft-00000-of-00001`, or else a keyword in a folder's name or the file's.
    """
    shard = _SHARD.match(relative.rpartition("/")[2])
    if shard and shard[1] != "data":
        return _KEYWORDS.get(shard[1], shard[1])
    words = _BETWEEN_WORDS.split(relative.lower())
    return next((_KEYWORDS[word] for word in words if word in _KEYWORDS), None)


def evaluation_split(name: str, splits: list[str], notices: Notices) -> str:
    """Chooses among a hub data set's splits for a source in `data.eval` that names none."""
    for wanted in "validation", "test":
        if matching := [split for split in splits if _KEYWORDS.get(split) == wanted]:
            notices.say(f"From {name}, data.eval takes the split {matching[0]}.")
            return matching[0]
    if len(splits) > 1:
        raise Refused(
            f"{name} has no split validation or test. Choose one of {', '.join(splits)} with data.eval.split."
        )
    return splits[0]


def files_of_split(
    folder: Matches, files: list[PurePosixPath], source: Source, purpose: Purpose, is_literal: bool, notices: Notices
) -> list[PurePosixPath]:
    """Returns a folder's files for training or for evaluation, and notes which were left out."""
    splits = _splits_from_readme(folder, files, source.name)
    if not splits:
        splits = _splits_from_paths(folder, files)
        if not is_literal:  # in a run that an early release began, any word in a file's name may name its split
            splits = _without_chance_words(splits)
    if _UNNAMED in splits and "train" not in splits:
        splits["train"] = splits.pop(_UNNAMED)

    if source.split:
        wanted = [source.split, _KEYWORDS.get(source.split, "")]
    elif len(splits) == 1:
        wanted = list(splits)
    elif purpose == "train":
        wanted = ["train"]
    else:
        wanted = ["validation", "test"]
    split = next((name for name in wanted if name in splits), None)
    if not split:
        key = f"data.{purpose}.split"
        raise Refused(f"{folder.name} has no split {wanted[0]}. Choose one of {', '.join(splits)} with {key}.")

    if len(splits[split]) < len(files):
        others = set(files) - set(splits[split])
        left_out = f"{count(len(others), 'file')}, such as {min(others)}"
        notices.say(f"From {folder.name}, data.{purpose} takes the split {split}, and leaves out {left_out}.")
    return splits[split]


def _splits_from_paths(folder: Matches, files: list[PurePosixPath]) -> Splits:
    """Groups files by the split that their paths name."""
    is_saved_to_disk = folder.has(PurePosixPath("dataset_dict.json"))
    splits: Splits = {}
    for file in files:
        # `save_to_disk` names each split's folder after it.
        split = file.parts[0] if is_saved_to_disk else split_of(str(file))
        splits.setdefault(split or _UNNAMED, []).append(file)
    return splits


def _without_chance_words(splits: Splits) -> Splits:
    """Returns the splits with the unnamed files in training, if the keywords in the others' names may be by chance.

    This keeps a name such as `safety-training.md` from leaving out the files whose names say nothing.
    """
    if _UNNAMED not in splits:
        return splits
    unnamed = splits[_UNNAMED]
    training = splits.get("train", [])
    others = {name: files for name, files in splits.items() if name not in ("train", _UNNAMED)}

    if all(map(_is_document, unnamed + training)):  # whose names are titles
        trained = {*training, *unnamed}
        held_out = {}
        for name, files in others.items():
            trained.update(file for file in files if _is_document(file) and not _is_plainly_named(file))
            if rest := [file for file in files if file not in trained]:
                held_out[name] = rest
        return {"train": sorted(trained)} | held_out

    num_named = len(training) + sum(map(len, others.values()))
    if any(_is_plainly_named(file) for file in training) or (others and num_named >= len(unnamed)):
        return splits
    return {"train": sorted(training + unnamed)} | others


def _is_document(file: PurePosixPath) -> bool:
    return kind_of(file.name) in DOCUMENTS


def _is_plainly_named(file: PurePosixPath) -> bool:
    """Returns whether a file is a shard, or it or one of its folders is named by a split's keyword alone."""
    parts = str(file).lower().split("/")
    if kind_of(file.name) is Kind.SOURCE:  # `eval.py` is no split
        parts.pop()
    bare_names = (re.sub(r"[-_ 0-9]+|\..*", "", part) for part in parts)
    return bool(_SHARD.match(file.name)) or any(name in _KEYWORDS for name in bare_names)


def _splits_from_readme(folder: Matches, files: list[PurePosixPath], subset: str | None) -> Splits | None:
    """Returns the splits of a subset, or of the default one, as the folder's README lists them. None if it doesn't."""
    configs = {str(config.get("config_name", "default")): config for config in _readme_configs(folder)}
    if not configs and not subset:
        return None
    subset = subset or _default_subset(configs)
    if subset not in configs:
        raise Refused(
            f"{folder.name} has these subsets: {', '.join(configs) or 'none'}. Choose one with the source's name."
        )
    config = configs[subset]

    def files_matching(patterns: Any) -> list[PurePosixPath]:
        if isinstance(patterns, str):
            patterns = [patterns]
        return [file for file in files if any(fnmatch(str(file), pattern) for pattern in patterns)]

    data_files = config.get("data_files") or [f"{config.get('data_dir', '')}/*".lstrip("/")]
    names_its_splits = isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files)
    if not names_its_splits:
        return _splits_from_paths(folder, files_matching(data_files))
    splits = {}
    for entry in data_files:
        if split_files := files_matching(entry.get("path", ())):
            splits[str(entry.get("split"))] = split_files
    return splits


def _default_subset(configs: dict[str, dict[str, Any]]) -> str | None:
    """Returns the name of the subset that is read when a source names none."""
    for name, config in configs.items():
        if config.get("default") or name == "default" or len(configs) == 1:
            return name
    return None


def _readme_configs(folder: Matches) -> list[dict[str, Any]]:
    """Returns the `configs` in the YAML at the top of a folder's README. Each describes one subset."""
    readme = f"{folder.name.rstrip('/')}/README.md"
    front_matter = re.match(r"(?s)---\n(.*?)\n---", folder.text_of(PurePosixPath("README.md")) or "")
    if not front_matter:
        return []
    try:
        configs = yaml.safe_load(front_matter[1]).get("configs", [])
        return list(map(dict, configs))
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise Refused(f"The YAML at the top of {readme}, which says what the splits are, can't be read.") from None
