"""Describes how each multimodal model takes images. The vision tower itself is transformers' module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sapwood._models.config import VisionConfig


def _tower_size(config: Any) -> tuple[int, int]:
    """Returns the vision tower's number of layers and hidden size."""
    tower = config.vision_config
    num_layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    return num_layers, tower.hidden_size


def _idefics3(config: Any) -> VisionConfig:
    return VisionConfig(
        tower=("model.vision_model",),
        projector=("model.connector",),
        patches_per_token=config.scale_factor**2,
        tower_size=_tower_size(config),
    )


def _qwen(config: Any, default_sections: tuple[int, ...] = (11, 11, 10)) -> VisionConfig:
    """Describes what the Qwens share. The default sections of RoPE are those of Qwen3.5 and later."""
    return VisionConfig(
        tower=("model.visual",),
        projector=("model.visual.merger",),
        patches_per_token=config.vision_config.spatial_merge_size**2,
        tower_size=_tower_size(config),
        rope_sections=tuple(config.text_config.rope_parameters.get("mrope_section", default_sections)),
    )


def _qwen2_5_vl(config: Any) -> VisionConfig:
    return replace(
        _qwen(config, default_sections=(16, 24, 24)),
        interleaves_sections=False,
        # Some releases' tokenizers have Qwen2.5's template, and only their processors have the one for images.
        delimiter_ids=(config.vision_start_token_id, config.vision_end_token_id),
    )


def _qwen3_vl(config: Any) -> VisionConfig:
    """Describes Qwen3-VL, whose DeepStack adds image features after the first layers too."""
    vision = _qwen(config, default_sections=(24, 20, 20))
    tower = config.vision_config
    return replace(
        vision,
        projector=(*vision.projector, "model.visual.deepstack_merger_list"),
        deep_layers=sum(index < tower.depth for index in tower.deepstack_visual_indexes),
    )


def _gemma3(config: Any) -> VisionConfig:
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return VisionConfig(
        tower=("model.vision_tower",),
        projector=("model.multi_modal_projector",),
        patches_per_token=max(patches // config.mm_tokens_per_image, 1),
        tower_size=_tower_size(config),
        two_way="all",
    )


def _gemma4(config: Any) -> VisionConfig:
    return VisionConfig(
        tower=("model.vision_tower",),
        projector=("model.embed_vision",),
        patches_per_token=config.vision_config.pooling_kernel_size**2,
        tower_size=_tower_size(config),
        two_way="sliding" if config.text_config.use_bidirectional_attention else "none",
    )


def _gemma4_unified(config: Any) -> VisionConfig:
    """Describes Gemma 4 Unified, which has no tower, and embeds an image's patches directly."""
    is_two_way = config.text_config.use_bidirectional_attention == "vision"
    return VisionConfig(
        tower=("model.embed_vision",),
        projector=("model.embed_vision.multimodal_embedder",),
        patches_per_token=1,
        tower_size=(1, config.vision_config.mm_embed_dim),
        two_way="all" if is_two_way else "none",
        max_image_tokens=config.text_config.sliding_window if is_two_way else None,  # its images outreach the window
    )


def _muse_glimmer(config: Any) -> VisionConfig:
    return VisionConfig(
        tower=("model.vision_tower", "model.perception_emb_norm"),
        projector=("model.vision_adapter", "model.vision_projection"),
        patches_per_token=config.vision_config.merge_size**2,
        tower_size=_tower_size(config),
    )


def _llava_like(config: Any, merge_size: int) -> VisionConfig:
    """Describes a tower whose projector makes a token of each square of patches that has `merge_size` on a side."""
    return VisionConfig(
        tower=("model.vision_tower",),
        projector=("model.multi_modal_projector",),
        patches_per_token=merge_size**2,
        tower_size=_tower_size(config),
    )


def _mistral3(config: Any) -> VisionConfig:
    return _llava_like(config, config.spatial_merge_size)


def _lfm2_vl(config: Any) -> VisionConfig:
    return _llava_like(config, config.downsample_factor)


# For each model type, the function from its transformers config to its `VisionConfig`.
VISION: dict[str, Callable[[Any], VisionConfig]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen4": _qwen,
    "qwen4_moe": _qwen,
    "qwen4_exp": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "muse_glimmer": _muse_glimmer,
    "mistral3": _mistral3,
    "lfm2_vl": _lfm2_vl,
}
