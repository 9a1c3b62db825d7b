"""Writes the model card. The card is made to be published, so it names files without their folders or buckets."""

import os
import re
from pathlib import PurePath
from typing import Any

import yaml

from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._objectives.registry import method_of
from sapwood._remote import is_url
from sapwood._runs.record import RunRecord

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}
_NOT_ABOUT_THE_RESULT = {"output", "log", "checkpoint", "export", "device", "parallel", "memory"}


def model_card(
    config: Config,
    base: PretrainedModel,
    format: str,
    step: int,
    record: RunRecord,
    metrics: list[dict[str, Any]],
    call: str,
    proof: dict[str, Any] | None = None,
) -> str:
    """Returns the Markdown of the card for a run's weights at `step`.

    `record` and `metrics` are the run's, and `call` is example code, which may be empty. `proof` is what
    the export's proof found.
    """
    is_pretrained = config.init == "pretrained"
    front_matter = {"library_name": _LIBRARIES[format], "pipeline_tag": _task(base, record), "tags": ["sapwood"]}
    if is_pretrained and base.revision:
        front_matter["base_model"] = base.name

    config = anchored(config)
    sections = {"Proof": proof} if proof else {}
    sections |= {
        "Base model": _base_model_section(base, is_pretrained),
        "Training": _training_section(step, record, metrics),
        "Data": _data_section(config, record),
        "Settings": _settings_section(config),
    }
    with_lora = " with LoRA" if config.lora else ""
    text = f"---\n{_yaml(front_matter)}---\n\n"
    text += f"# Model card\n\nMade with Sapwood, by {method_of(record.identity)}{with_lora}.\n"
    if key := config.sampling.constraint_key:
        text += f"\nThe run restricts replies with `{key}`. These files don't: ask for that where you run the model.\n"
    if call:
        text += _code_section("Use", "python", call)
    for title, facts in sections.items():
        text += _code_section(title, "yaml", _yaml(_without_folders(facts)))
    return text


def _task(base: PretrainedModel, record: RunRecord) -> str:
    if base.labels:
        return "text-classification"
    return "image-text-to-text" if record.has_images else "text-generation"


def _base_model_section(base: PretrainedModel, is_pretrained: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"shape": base.name}
    if is_pretrained:
        facts = {"base_model": base.name, "revision": base.revision}
    if base.quantization:
        facts["published_as"] = base.quantized_format
        facts["this_model"] = "is trained on those values, and isn't quantized"
    return facts


def _training_section(step: int, record: RunRecord, metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the steps and the learning rate, with the last losses and rewards that were logged up to `step`."""
    latest: dict[str, Any] = {}
    for entry in metrics:
        if entry["step"] <= step:
            latest |= entry
    facts = {"step": step, "of_steps": record.steps, "peak_lr": record.identity["optimizer.lr"]}
    for key, value in latest.items():
        if re.search("loss|reward", key) and value is not None:
            facts[key] = round(value, 4)
    return facts


def _data_section(config: Config, record: RunRecord) -> dict[str, Any]:
    """Returns the run's counts. Their paths are as they were typed, so only a hub data set's name is kept whole."""
    hub_names = {source.path for source in config.data.train or () if public_name(source.path) == source.path}
    sources = []
    for source in record.data["sources"]:
        if source["path"] not in hub_names:
            source = source | {"path": _last_name(source["path"])}
        sources.append(source)
    return {**record.data, "sources": sources}


def _settings_section(config: Config) -> dict[str, Any]:
    """Returns the settings that aren't at their defaults and that bear on the result, and all of LoRA's."""
    settings = config.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=_NOT_ABOUT_THE_RESULT)
    if config.lora:
        settings["lora"] = config.lora.model_dump(mode="json")
    return settings


def _code_section(title: str, language: str, code: str) -> str:
    """Returns a heading and a code block, whose fence is longer than any run of backticks in the code."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"\n## {title}\n\n{fence}{language}\n{code}{fence}\n"


def _yaml(facts: dict[str, Any]) -> str:
    return yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)


def public_name(name: str) -> str:
    """Returns an absolute path or a store's address without its folders, and any other text as it is."""
    if is_url(name) or re.fullmatch(r"/[^/\n]+/[^\n]+", name):
        return _last_name(name)
    return name


def _last_name(place: str) -> str:
    """Returns the last part of a path or URL. A run's `model` or `adapter` folder keeps the run's name before it."""
    # The first parts are a URL's scheme and bucket, or a path's root.
    parts = PurePath(place).parts[2:] if is_url(place) else PurePath(os.path.abspath(place)).parts[1:]
    if not parts:
        return "a store"
    if parts[-1] in ("model", "adapter"):
        return "/".join(parts[-2:])
    return parts[-1]


def _without_folders(value: Any) -> Any:
    """Returns nested data with `public_name` applied to all of its text, and without keys whose value is None."""
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return public_name(value) if isinstance(value, str) else value
