"""Writes the model card. The card is made to be published, so it names files without their folders or buckets."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._export.origin import Origin
from sapwood._export.public_names import last_name, public_name
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._objectives.registry import method_of
from sapwood._runs.record import RunRecord

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}
_NOT_ABOUT_THE_RESULT = {"output", "log", "checkpoint", "export", "device", "parallel", "memory"}


@dataclass(frozen=True)
class ExportFacts:
    """What a card says of the exported files, as against the run. A section that is empty is left out."""

    format: str
    serving_commands: str
    example_call: str
    quantization: dict[str, Any] | None
    proof: dict[str, Any] | None


def model_card(
    config: Config, origin: Origin, step: int, record: RunRecord, metrics: list[dict[str, Any]], export: ExportFacts
) -> str:
    """Returns the Markdown of the card for a run's weights at `step`. `record` and `metrics` are the run's."""
    config = anchored(config)
    sections = {
        "Quantization": export.quantization,
        "Proof": export.proof,
        "Base model": _base_model_section(origin),
        "Training": _training_section(step, record, metrics),
        "Data": _data_section(config, record),
        "Settings": _settings_section(config),
    }
    with_lora = " with LoRA" if config.lora else ""
    text = f"---\n{_yaml(_front_matter(origin, export.format, record))}---\n\n"
    text += f"# Model card\n\nMade with Sapwood, by {method_of(record.identity)}{with_lora}.\n"
    if key := config.sampling.constraint_key:
        text += f"\nThe run restricts replies with `{key}`. These files don't: ask for that where you run the model.\n"
    if config.uses_judge:
        text += "\nScores named `judge` are model-judged, as is their part in any reward.\n"
    if export.serving_commands:
        text += _code_section("Serve", "sh", export.serving_commands)
    if export.example_call:
        text += _code_section("Use", "python", export.example_call)
    for title, facts in sections.items():
        if facts:
            text += _code_section(title, "yaml", _yaml(_without_folders(facts)))
    return text


def _front_matter(origin: Origin, format: str, record: RunRecord) -> dict[str, Any]:
    """Returns the metadata that the hub reads. Its `base_model` must be a model that is on the hub."""
    front_matter = {"library_name": _LIBRARIES[format], "pipeline_tag": _task(origin.base, record), "tags": ["sapwood"]}
    first_base = origin.first_base
    if first_base and "revision" in first_base:
        # To the hub, "quantized" would mean the base's own weights, and it would guess that for a quantized fine-tune.
        is_adapter_on_it = format == "peft" and first_base["name"] == origin.base.name
        front_matter["base_model"] = first_base["name"]
        front_matter["base_model_relation"] = "adapter" if is_adapter_on_it else "finetune"
    return front_matter


def _task(base: PretrainedModel, record: RunRecord) -> str:
    if base.labels:
        return "text-classification"
    return "image-text-to-text" if record.has_images else "text-generation"


def _base_model_section(origin: Origin) -> dict[str, Any]:
    base = origin.base
    facts: dict[str, Any] = {"shape": base.name}
    if first_base := origin.first_base:
        facts = {"base_model": first_base["name"], "revision": first_base.get("revision")}
        if first_base["name"] != public_name(base.name):
            facts["trained_from"] = base.name
    if base.quantization:
        facts["published_as"] = base.quantized_format
        facts["this_model"] = "is trained on those values, dequantized"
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
            source = source | {"path": last_name(source["path"])}
        sources.append(source)
    return {**record.data, "sources": sources}


def _settings_section(config: Config) -> dict[str, Any]:
    """Returns the settings that aren't at their defaults and that bear on the result, and all of LoRA's."""
    settings = config.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=_NOT_ABOUT_THE_RESULT)
    if config.lora:
        settings["lora"] = config.lora.model_dump(mode="json")
    settings.get("judge", {}).pop("url", None)  # which may name a private host
    settings.get("grpo", {}).pop("server", None)
    return settings


def _code_section(title: str, language: str, code: str) -> str:
    """Returns a heading and a code block, whose fence is longer than any run of backticks in the code."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"\n## {title}\n\n{fence}{language}\n{code}{fence}\n"


def _yaml(facts: dict[str, Any]) -> str:
    return yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)


def _without_folders(value: Any) -> Any:
    """Returns nested data with `public_name` applied to all of its text, and without keys whose value is None."""
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return public_name(value) if isinstance(value, str) else value
