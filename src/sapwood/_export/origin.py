"""Holds what an export is made from besides its weights, and derives its chat template and generation config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood._config.values import listed
from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.chat.template import Template
from sapwood._data.chat.template_defaults import Source, with_defaults
from sapwood._export.first_base import first_base
from sapwood._inference.stops import SAPWOOD_SECTION, stop_settings
from sapwood._models.files.pretrained import PretrainedModel

_NOT_ABOUT_DECODING = ("stop_strings", "cache_implementation", "use_cache", "max_length", "transformers_version")


@dataclass(frozen=True)
class Origin:
    """The base model's files, and what the run changed in them."""

    base: PretrainedModel
    template: Template
    chat_format: ChatFormat  # how the run asked the model: system prompt, template arguments and decoding
    tokenizer_place: Path
    has_new_tokens: bool
    processor_changes: dict[str, Any]
    is_pretrained: bool = True  # the run started from the base's weights, and not from random ones

    @property
    def first_base(self) -> dict[str, str] | None:
        """Returns the name and revision of the model that the chain of runs began with, unless that was random."""
        return first_base(self.base) if self.is_pretrained else None

    @property
    def template_source(self) -> Source:
        """Returns the chat template to export, which has the run's chat format as its defaults."""
        return with_defaults(self.template, self.chat_format)

    def generation_config(self, needs_fp32: bool = False) -> dict[str, Any]:
        """Returns the contents of `generation_config.json`.

        It has the base model's special tokens. Its decoding settings are those that Sapwood evaluates with, and none of
        the base model's.
        """
        chat_format = self.chat_format
        base_settings = stop_settings(self.base, self.template)
        settings = {
            key: value
            for key, value in base_settings.items()
            if key.endswith("_token_id") or key in _NOT_ABOUT_DECODING
        }
        settings["do_sample"] = chat_format.temperature > 0
        settings["temperature"] = chat_format.temperature  # servers such as vLLM read this, and not `do_sample`
        if chat_format.temperature:
            settings["top_p"] = chat_format.top_p
            settings["top_k"] = chat_format.top_k
        if base_limit := base_settings.get("max_new_tokens"):
            settings["max_new_tokens"] = max(base_limit, 2 * chat_format.longest_reply)

        base_stops = listed(settings.pop("stop_strings", None) or ())
        added_stops = [text for text in chat_format.stop if text not in base_stops]
        if base_stops or added_stops:
            settings["stop_strings"] = [*base_stops, *added_stops]

        # Only Sapwood reads this section.
        notes = {
            "longest_reply": chat_format.longest_reply,
            "stop": added_stops,
            "needs_fp32": needs_fp32,
            "template_has_defaults": self.template_source != self.template.source,
            "first_base": self.first_base,
        }
        settings[SAPWOOD_SECTION] = {key: value for key, value in notes.items() if value}
        return settings
