"""Where a reply ends."""

from typing import Any

from sapwood import _files
from sapwood._data.template import Template
from sapwood._models.pretrained import PretrainedModel


def stop_settings(base: PretrainedModel, template: Template) -> dict[str, Any]:
    """The base's generation settings, with whatever ends a trained turn among the stop tokens."""
    path = (base.adapter or base).folder / "generation_config.json"
    path = path if path.exists() else base.folder / path.name
    ids: dict[str, Any] = {
        key: base.settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in base.settings
    }
    settings: dict[str, Any] = _files.read_json(path) if path.exists() else ids
    known = settings.get("eos_token_id")
    stops = known if isinstance(known, list) else [] if known is None else [known]
    end = template.tokenizer.encode(template.end_of_turn, at_start=False)
    if len(end) > 1:
        settings["stop_strings"] = [template.end_of_turn]
    after_calls = template.tokenizer.encode(template.end_of_calls, at_start=False)
    needed = [template.tokenizer.end, *(tokens[0] for tokens in (end, after_calls) if len(tokens) == 1)]
    if added := [token for token in dict.fromkeys(needed) if token is not None and token not in stops]:
        settings["eos_token_id"] = stops + added
        settings.pop("_from_model_config", None)  # or transformers may take config.json's stop token again
    return settings
