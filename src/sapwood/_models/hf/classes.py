"""Builds a model's transformers class, and converts between that class's tensor names and the published files'.

A tower is a part of a multimodal model outside its language model, such as a vision encoder.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _compat
from sapwood._errors import Refused, first_line
from sapwood._models.files.pretrained import PretrainedModel


def is_composite(base: PretrainedModel) -> bool:
    """Returns whether the model's language model stands beside other towers."""
    return base.text_config is not base.config


def auto_class(base: PretrainedModel) -> Any:
    """Returns the transformers Auto class that builds the model.

    For a composite model that is the class that it declares: `AutoModelForCausalLM` may give the language model alone.
    """
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal_classes
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as multimodal_classes

    if base.labels:
        return AutoModelForSequenceClassification
    model_type = base.config.model_type
    is_only_listed_there = model_type not in causal_classes  # as Mistral 4's text model is
    if model_type in multimodal_classes and not base.uses_remote_code and (is_composite(base) or is_only_listed_there):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def new_transformers_model(base: PretrainedModel) -> Any:
    """Returns the transformers model for the base's config, newly initialized in fp32."""
    config = copy.deepcopy(base.config)  # a copy, because transformers overwrites its dtype
    try:
        model = auto_class(base).from_config(config, dtype=torch.float32, trust_remote_code=base.runs_code)
    except (ValueError, ImportError) as error:
        raise Refused(f"transformers can't make a model of {base.name}: {first_line(error)[:200]}") from None
    _compat.use_plain_kernels_on_the_cpu(model)
    return model


def without_weights(base: PretrainedModel) -> Any:
    """Returns the transformers model with its parameters on the meta device.

    Its buffers stay real, because those such as RoPE's frequencies are in no file.
    """
    with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
        return new_transformers_model(base).eval()


def language_model_of(model: Any) -> Any:
    """Returns a multimodal class's language model, without its head. Any other class is returned as it is."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def find_blocks(model: Any) -> nn.ModuleList:
    """Returns the model's transformer blocks, which are taken to be the `ModuleList` that holds the most weights.

    A model within it that has a config of its own, such as an audio encoder, comes last.
    """
    within_other_models: set[nn.Module] = set()
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and type(module.config) is not type(model.config):
            within_other_models.update(module.modules())

    def rank(module: nn.Module) -> tuple[bool, int]:
        return module not in within_other_models, sum(weight.numel() for weight in module.parameters())

    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(module_lists, key=rank, default=nn.ModuleList())


def is_linear(module: Any) -> bool:
    """Returns whether a module is a plain linear layer, under any of the class names that transformers has for one."""
    return type(module).__name__ in ("Conv1D", "Linear", "FalconLinear")


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
    """Returns a parameter's replacement on the meta device as it is registered, or None to leave it as it is."""
    if weight is None or weight.is_meta:
        return None
    return nn.Parameter(weight.to("meta"), weight.requires_grad)


def transformers_model(base: PretrainedModel, tensors: dict[str, Tensor], dtype: torch.dtype, **options: Any) -> Any:
    """Returns the base's transformers model with these weights. `options` go to `from_pretrained`."""
    with torch.device("meta"):
        model_class = type(new_transformers_model(base))
    config = copy.deepcopy(base.config)
    return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **options)


def fixed_names(base: PretrainedModel) -> set[str]:
    """Returns the names of the parameters that the class makes frozen, such as sinusoids. Loading it forgets that."""
    with torch.device("meta"):
        model = new_transformers_model(base)
    return {name for name, weight in model.named_parameters() if not weight.requires_grad}


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a transformers model's tensors under the names, and in the shapes, that its published files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def tower_shapes(base: PretrainedModel) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a multimodal class's tensors outside its language model."""
    with torch.device("meta"):
        model = new_transformers_model(base)
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if is_in_a_tower(name)}


def tower_parameters(base: PretrainedModel) -> int:
    """Returns the number of a multimodal class's parameters outside its language model."""
    with torch.device("meta"):
        model = new_transformers_model(base)
    return sum(weight.numel() for name, weight in model.named_parameters() if is_in_a_tower(name))


def is_in_a_tower(name: str) -> bool:
    """Returns whether a multimodal class's tensor lies outside its language model and its head."""
    return not name.startswith(("model.language_model.", "model.text_model.", "lm_head.", "score."))


def loaded_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Maps each stored name to what transformers renames it to as it loads, before it joins any tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    # Some renamings apply only once another has, so they need the order in which transformers loads.
    return {name: rename_source_key(name, renamings, [])[0] for name in sorted(names)}


def transposable_names(model: Any, names: Iterable[str]) -> set[str]:
    """Returns those of the `names` whose last two dimensions transformers swaps, if they don't fit as they are."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    endings: list[str] = []
    for conversion in get_model_conversion_mapping(model):
        if any(getattr(operation, "check_dims", False) for operation in getattr(conversion, "operations", ())):
            endings += conversion.target_patterns
    return {name for name in names if name.endswith(tuple(endings))}


def stored_tower_names(base: PretrainedModel, stored: Iterable[str]) -> dict[str, str]:
    """Maps the name that transformers gives each of the `stored` tensors to its name in the files."""
    with torch.device("meta"):
        renamed = loaded_names(new_transformers_model(base), stored)
    return {loaded_name: stored_name for stored_name, loaded_name in renamed.items()}


def class_name(base: PretrainedModel) -> str:
    """Returns the name of the model's transformers class, such as `LlamaForCausalLM`."""
    with torch.device("meta"):
        return type(new_transformers_model(base)).__name__
