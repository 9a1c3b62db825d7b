"""How each multimodal model takes images. The tower itself is transformers' own."""

from collections.abc import Callable
from typing import Any

from sapwood._models.config import VisionConfig


def _size(config: Any) -> tuple[int, int]:
    tower = config.vision_config
    return getattr(tower, "depth", None) or tower.num_hidden_layers, tower.hidden_size


def _idefics3(config: Any) -> VisionConfig:
    return VisionConfig(("model.vision_model",), ("model.connector",), config.scale_factor**2, _size(config))


def _qwen(config: Any) -> VisionConfig:
    tower, is_deep = config.vision_config, config.model_type == "qwen3_vl"
    projector = ("model.visual.merger", *["model.visual.deepstack_merger_list"] * is_deep)
    sections = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20) if is_deep else (11, 11, 10))
    deep_layers = sum(index < tower.depth for index in tower.deepstack_visual_indexes) if is_deep else 0
    return VisionConfig(
        ("model.visual",), projector, tower.spatial_merge_size**2, _size(config), "none", tuple(sections), deep_layers
    )


def _gemma3(config: Any) -> VisionConfig:
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    per_token = max(patches // config.mm_tokens_per_image, 1)
    return VisionConfig(("model.vision_tower",), ("model.multi_modal_projector",), per_token, _size(config), "all")


def _gemma4(config: Any) -> VisionConfig:
    per_token, is_two_way = config.vision_config.pooling_kernel_size**2, config.text_config.use_bidirectional_attention
    return VisionConfig(
        ("model.vision_tower",), ("model.embed_vision",), per_token, _size(config), "sliding" if is_two_way else "none"
    )


def _mistral3(config: Any) -> VisionConfig:
    per_token = config.spatial_merge_size**2
    return VisionConfig(("model.vision_tower",), ("model.multi_modal_projector",), per_token, _size(config))


VISION: dict[str, Callable[[Any], VisionConfig]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "qwen3_vl": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}
