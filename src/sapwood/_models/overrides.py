"""`model_config`: changes to config.json, each of which must reach the model."""

import dataclasses
from typing import Any

from sapwood._errors import Refused, did_you_mean
from sapwood._models.pretrained import PretrainedModel

_OLDER_NAMES = ("model_type", "architectures", "rope_theta", "rope_scaling", "torch_dtype", "head_dim")
_PER_LAYER = ("layer_types", "no_rope_layers")


def overridden(base: PretrainedModel, overrides: dict[str, Any]) -> PretrainedModel:
    if not overrides:
        return base
    config, changes = base.config, dict(overrides)
    aliases = config.attribute_map | ({"max_position_embeddings": "max_seq_len"} if config.model_type == "mpt" else {})
    known = {
        *(field.name for field in dataclasses.fields(config)),
        *base.settings,
        *aliases,
        *_OLDER_NAMES,
    }
    for key in overrides:
        if key not in known:
            raise Refused(
                f"model_config sets {key}{did_you_mean(key, known)}, which a {config.model_type} doesn't have."
            )
        if key in aliases:
            changes[aliases[key]] = changes.pop(key)
    if {"rope_theta", "rope_scaling"} & changes.keys() and "rope_parameters" in base.settings:
        if "rope_type" not in config.rope_parameters:
            raise Refused("This model has a RoPE for each kind of layer. Set model_config.rope_parameters.")
        theta = {"rope_theta": changes.pop("rope_theta", config.rope_parameters["rope_theta"])}
        changes["rope_parameters"] = (
            changes.pop("rope_scaling", config.rope_parameters) or {"rope_type": "default"}
        ) | theta
    if layers := changes.get("num_hidden_layers"):
        changes = {
            key: (base.settings[key] * layers)[:layers] for key in _PER_LAYER if base.settings.get(key)
        } | changes
    return base.changed(changes)
