"""transformers' own class for a model: making one, and naming its tensors as the published files do."""

from typing import Any

import torch
from torch import Tensor

from sapwood._errors import Refused, first_line
from sapwood._models.pretrained import PretrainedModel


def new_transformers_model(base: PretrainedModel) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_config(base.config, dtype=torch.float32, trust_remote_code=base.runs_code)
    except (ValueError, ImportError) as error:
        raise Refused(f"transformers can't make a causal model of {base.name}: {first_line(error)[:200]}") from None


def transformers_model(base: PretrainedModel, tensors: dict[str, Tensor], dtype: torch.dtype, **options: Any) -> Any:
    """transformers' own class for the base, with these weights."""
    with torch.device("meta"):
        family = type(new_transformers_model(base))
    return family.from_pretrained(None, config=base.config, state_dict=tensors, dtype=dtype, **options)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A transformers model's tensors under the names, and in the shapes, that its published files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))
