"""Which of a folder's files are in which split, by the conventions of the Hugging Face hub."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

import yaml

from sapwood._config.data import Source
from sapwood._console import count, say
from sapwood._errors import Refused

Purpose = Literal["train", "eval"]
Splits = dict[str, list[Path]]

_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_UNNAMED = "unnamed"


def split_of(relative: Path) -> str | None:
    """By a shard's name, as in `test_sft-00000-of-00001`, or else by a keyword in a folder's name or the file's."""
    if (shard := _SHARD.match(relative.name)) and shard[1] != "data":
        return _KEYWORDS.get(shard[1], shard[1])
    words = re.split(r"[-._ 0-9/]+", relative.as_posix().lower())
    return next((_KEYWORDS[word] for word in words if word in _KEYWORDS), None)


def files_of_split(folder: Path, files: list[Path], source: Source, purpose: Purpose) -> list[Path]:
    """Says which were left out."""
    splits = _as_the_readme_says(folder, files, source.name) or _by_name(folder, files)
    if _UNNAMED in splits and "train" not in splits:
        splits["train"] = splits.pop(_UNNAMED)
    if source.split:
        wanted = [source.split, _KEYWORDS.get(source.split, "")]
    else:
        wanted = list(splits) if len(splits) == 1 else ["train"] if purpose == "train" else ["validation", "test"]
    if not (split := next((name for name in wanted if name in splits), None)):
        key = f"data.{purpose}.split"
        raise Refused(f"{folder} has no split {wanted[0]}. Choose one of {', '.join(splits)} with {key}.")
    if others := sorted(set(files) - set(splits[split])):
        left_out = f"{count(len(others), 'file')}, such as {others[0].relative_to(folder)}"
        say(f"From {folder}, data.{purpose} takes the split {split}, and leaves out {left_out}.")
    return splits[split]


def _by_name(folder: Path, files: list[Path]) -> Splits:
    """`save_to_disk` names each split's folder after it."""
    is_saved, splits = (folder / "dataset_dict.json").exists(), Splits()
    for file in files:
        relative = file.relative_to(folder)
        splits.setdefault(relative.parts[0] if is_saved else split_of(relative) or _UNNAMED, []).append(file)
    return splits


def _as_the_readme_says(folder: Path, files: list[Path], subset: str | None) -> Splits | None:
    subsets = {str(one.get("config_name", "default")): one for one in _readme_configs(folder)}
    if not subsets and not subset:
        return None
    defaults = [name for name, one in subsets.items() if one.get("default") or name == "default" or len(subsets) == 1]
    if (name := subset or next(iter(defaults), None)) not in subsets:
        raise Refused(f"{folder} has these subsets: {', '.join(subsets) or 'none'}. Choose one with the source's name.")

    def matching(patterns: Any) -> list[Path]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return [file for file in files if any(fnmatch(file.relative_to(folder).as_posix(), one) for one in patterns)]

    listed = subsets[name].get("data_files") or [f"{subsets[name].get('data_dir', '')}/*".lstrip("/")]
    if isinstance(listed, list) and all(isinstance(one, dict) for one in listed):
        return {str(one.get("split")): own for one in listed if (own := matching(one.get("path", ())))}
    return _by_name(folder, matching(listed))


def _readme_configs(folder: Path) -> list[dict[str, Any]]:
    readme = folder / "README.md"
    head = re.match(r"(?s)---\n(.*?)\n---", readme.read_text("utf-8-sig", "replace")) if readme.exists() else None
    try:
        configs = yaml.safe_load(head[1]).get("configs", []) if head else []
        return list(map(dict, configs))
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise Refused(f"The YAML at the top of {readme}, which says what the splits are, can't be read.") from None
