"""Lists the families that the tuned decoder knows, and the multimodal models that have one of them inside.

The tuned decoder is Sapwood's own implementation of these architectures. A model's trunk is the module that holds its
embedding and its layers, such as `model` in Llama.
"""

from dataclasses import replace
from typing import Any

from sapwood._errors import Refused
from sapwood._kernels.pointwise import ACTIVATIONS
from sapwood._models.config import ModelConfig
from sapwood._models.families import deepseek, gemma, gpt, hybrid, lfm, llama, muse, qwen, qwen4
from sapwood._models.families.hf_config import HFConfig, Unsupported

FAMILIES = {
    model_type: family
    for module in (llama, qwen, qwen4, gemma, gpt, deepseek, hybrid, lfm, muse)
    for model_type, family in module.FAMILIES.items()
}
TRUNK_OF_MULTIMODAL = "model.language_model"
_OLDER_FILES = {f"{TRUNK_OF_MULTIMODAL}.": "language_model.model.", "lm_head.": "language_model.lm_head."}
_QWEN2_VL_FILES = {f"{TRUNK_OF_MULTIMODAL}.{part}.": f"model.{part}." for part in ("embed_tokens", "layers", "norm")}
# For each multimodal model type, the parts of the language model's tensor names that differ in its published files.
MULTIMODAL: dict[str, dict[str, str]] = {
    "gemma3": _OLDER_FILES,
    "gemma4": {},
    "gemma4_unified": {},
    "idefics3": {},
    "lfm2_vl": {},
    "mistral3": _OLDER_FILES,
    "muse_glimmer": {},
    "qwen2_5_vl": _QWEN2_VL_FILES,
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen4": {},
    "qwen4_exp": {},
    "qwen4_moe": {},
    "smolvlm": {},
}
_OTHER_TRUNKS = dict.fromkeys(("idefics3", "smolvlm"), "model.text_model")
# The model types whose adapters are continued under short `lora.targets`, such as `q_proj`. Others name each layer's.
WITH_SHORT_TARGETS = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "olmo2", "gemma2", "gemma3_text"),
    *("mixtral", "qwen3_moe", "gpt2", "mpt"),
)


def model_config_of(config: Any, length: int) -> ModelConfig:
    """Returns the `ModelConfig` for a transformers config. `length` is that of the run's longest sequence.

    Raises `Unsupported` if the decoder wouldn't compute what transformers does.
    """
    if config.model_type not in MULTIMODAL:
        return _language_model(config, length)
    model = _language_model(config.get_text_config(), length)
    if config.model_type == "gemma3" and model.logit_cap:  # which its multimodal class leaves out
        raise Unsupported("final_logit_softcapping")
    trunk = _OTHER_TRUNKS.get(config.model_type, TRUNK_OF_MULTIMODAL)
    tower_pattern = rf"(?!(?:{trunk}|lm_head|score)\.).*"  # every tensor outside the language model
    return replace(
        model,
        ngrams=model.ngrams and replace(model.ngrams, image_token=config.image_token_id),
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
        names={**model.names, "trunk": trunk},
        stored_names={**model.stored_names, **MULTIMODAL[config.model_type]},
        carried=(*model.carried, tower_pattern),  # stored tensors that are exported with the language model
    )


def _language_model(config: Any, length: int) -> ModelConfig:
    """Returns the `ModelConfig` for a text-only config, once it is sure that no field has been overlooked."""
    if config.model_type not in FAMILIES:
        raise Unsupported(f"the model type {config.model_type}")
    tracked_config = HFConfig(config, length)
    model = FAMILIES[config.model_type].describe(tracked_config)
    if model.activation not in ACTIVATIONS:
        raise Unsupported(f"the activation {model.activation}")
    tracked_config.refuse_unread()
    head_layouts = {model.heads_of(layer) for layer in model.layers if layer.attends}
    for heads, kv_heads, _ in head_layouts:
        if heads % kv_heads:
            raise Refused(f"The model's {heads} heads can't be grouped under {kv_heads} key and value heads.")
    return model
