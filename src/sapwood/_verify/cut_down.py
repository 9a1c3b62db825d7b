"""Makes a smaller model of the same architecture, for when the reference has no room for the whole one."""

import math
from typing import Any, NamedTuple

from sapwood._models.files.overrides import overridden
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import shapes_of
from sapwood._models.spec import ModelSpec

_WIDTH_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "head_dim",
    "mamba_d_head",
    "block_ff_dim",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
_MAX_DIVISOR = 16


class CutDown(NamedTuple):
    """A smaller model, and how it differs from the whole one."""

    base: PretrainedModel
    layers: int
    divisor: int  # what its widths were divided by
    keeps_weights: bool  # whether the whole model's weights fit it


def cut_down(base: PretrainedModel, max_parameters: float) -> CutDown | None:
    """Returns a smaller model that aims at `max_parameters`, or None if the whole model has no more than that.

    It keeps only the first layers, with one of each kind among them. If that isn't enough, it halves the widths too,
    down to a sixteenth.
    """

    def is_too_large(candidate: PretrainedModel) -> bool:
        shapes = shapes_of(ModelSpec(candidate).meta_model)
        return sum(math.prod(shape) for shape in shapes.values()) > max_parameters

    if not is_too_large(base):
        return None
    changes = fewer_layers(base)
    widths = _widths(base)
    keeps_layer_types = "layer_types" not in changes

    divisor = 1
    small = overridden(base, changes)
    while is_too_large(small) and divisor < _MAX_DIVISOR:
        divisor *= 2
        changes |= {name: width // divisor for name, width in widths.items()}
        small = overridden(base, changes)

    vision_config = base.settings.get("vision_config") or {}
    if "out_hidden_size" in vision_config:  # the tower's output must be as wide as the language model
        small = small.changed({"vision_config": vision_config | {"out_hidden_size": small.text_config.hidden_size}})
    return CutDown(small, changes["num_hidden_layers"], divisor, keeps_weights=keeps_layer_types and divisor == 1)


def _widths(base: PretrainedModel) -> dict[str, int]:
    """Returns the widths that the model's config.json states, or that its config class has defaults for."""
    config = base.text_config
    stated = {name: base.text_settings.get(name, getattr(type(config), name, None)) for name in _WIDTH_FIELDS}
    if hasattr(config, "qk_rope_head_dim"):  # `head_dim` is then only a copy of that
        stated["head_dim"] = None
    return {name: width for name, width in stated.items() if isinstance(width, int)}


def fewer_layers(base: PretrainedModel) -> dict[str, Any]:
    """Returns the changes to the config that leave as few layers as have one of each kind among them."""
    config = base.text_config
    tuned_config = ModelSpec(base).tuned_config  # of Sapwood's own implementation; None if that can't run the model
    layer_types = list(getattr(config, "layer_types", None) or [])
    num_kv_shared_layers: int = getattr(config, "num_kv_shared_layers", 0)
    if tuned_config and (tuned_config.per_layer_table or num_kv_shared_layers):
        # Its last layers depend on its first, so each type stands once among both.
        distinct_types = list(dict.fromkeys(layer_types))
        return {
            "num_hidden_layers": 2 * len(distinct_types),
            "layer_types": 2 * distinct_types,
            "num_kv_shared_layers": len(distinct_types) if num_kv_shared_layers else 0,
        }
    kinds = list(tuned_config.layers) if tuned_config else layer_types
    layers_to_reach = [kinds.index(kind) + 1 for kind in kinds]
    num_layers = max([2, *layers_to_reach])
    return {"num_hidden_layers": min(num_layers, config.num_hidden_layers)}
