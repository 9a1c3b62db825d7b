"""The model card. It is made to be published, so it names files without their folders."""

import re
from pathlib import PurePath
from typing import Any

import yaml

from sapwood._config.schema import Config
from sapwood._models.pretrained import PretrainedModel
from sapwood._objectives.registry import method_of

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}
_NOT_ABOUT_THE_RESULT = {"output", "log", "checkpoint", "export", "device", "parallel", "memory"}


def model_card(
    config: Config,
    base: PretrainedModel,
    format: str,
    step: int,
    record: dict[str, Any],
    metrics: list[dict[str, Any]],
    call: str,
) -> str:
    """`record` and `metrics` are the run's."""
    is_pretrained, identity = config.init == "pretrained", record["identity"]
    task = (
        "text-classification"
        if base.labels
        else "image-text-to-text"
        if record.get("has_images")
        else "text-generation"
    )
    head = {"library_name": _LIBRARIES[format], "pipeline_tag": task, "tags": ["sapwood"]}
    origin = {"base_model": base.name, "revision": base.revision} if is_pretrained else {"shape": base.name}
    origin |= (
        {"published_as": base.quantized_format, "this_model": "is trained on those values, and isn't quantized"}
        if base.quantization
        else {}
    )
    latest = {key: value for entry in metrics if entry["step"] <= step for key, value in entry.items()}
    training = {"step": step, "of_steps": record["steps"], "peak_lr": identity["optimizer.lr"]} | {
        key: round(value, 4) for key, value in latest.items() if re.search("loss|reward", key) and value is not None
    }
    settings = config.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=_NOT_ABOUT_THE_RESULT)
    settings |= {"lora": config.lora.model_dump(mode="json")} if config.lora else {}
    sections = {"Base model": origin, "Training": training, "Data": record["data"], "Settings": settings}
    text = f"---\n{_yaml(head | ({'base_model': base.name} if is_pretrained and base.revision else {}))}---\n\n"
    text += f"# Model card\n\nMade with Sapwood, by {method_of(identity)}{' with LoRA' if config.lora else ''}.\n"
    blocks = [("Use", "python", call)] * bool(call)
    for title, language, block in blocks + [
        (title, "yaml", _yaml(_without_folders(one))) for title, one in sections.items()
    ]:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
        text += f"\n## {title}\n\n{fence}{language}\n{block}{fence}\n"
    return text


def _yaml(facts: dict[str, Any]) -> str:
    return yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, str) and re.fullmatch(r"/[^/\n]+/[^\n]+", value):
        path = PurePath(value)
        return f"{path.parent.name}/{path.name}" if path.name in ("model", "adapter") else path.name
    return value
