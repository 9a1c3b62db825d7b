"""Loads transformers' processor for a model's images, without its parts for video and sound."""

import copy
import importlib.util
import inspect
from pathlib import Path
from typing import Any

from sapwood import _compat, _files
from sapwood._errors import Refused, did_you_mean, first_line
from sapwood._image import ImageRules
from sapwood._models.families.vision import VISION
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.vision.without_torchvision import with_pillow

_PROCESSOR_FILE = "processor_config.json"
_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_PARTS = ("image_processor", "tokenizer", "video_processor", "feature_extractor")
_OLDER_SIZE_SETTINGS = ("min_pixels", "max_pixels")  # of Qwen2.5-VL, where they override `size`


def supports_images(base: PretrainedModel) -> bool:
    """Returns whether Sapwood supports the model's vision tower, and the model comes with a processor's settings."""
    has_tower = base.config.model_type in VISION and base.config.vision_config is not None
    return has_tower and not base.uses_remote_code and bool(settings_files(base.folder))


def image_rules(base: PretrainedModel, tokenizer: Any) -> ImageRules:
    """Returns what the model asks of its images' tokens, beyond what its processor says."""
    config = base.config
    vision = VISION[config.model_type](config)
    delimiters = [tokenizer.convert_ids_to_tokens(token_id) or "" for token_id in vision.delimiter_ids]
    return ImageRules(bool(vision.rope_sections), vision.max_image_tokens, *delimiters)


def settings_files(folder: Path) -> dict[str, Any]:
    """Returns the parsed contents of the processor's settings files that the folder has, by file name."""
    names = (_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE)
    return {name: _files.read_json(folder / name) for name in names if (folder / name).exists()}


def changed_files(base: PretrainedModel, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of the processor's settings files, with each change made where transformers reads it."""
    files = settings_files(base.folder)
    arguments = inspect.signature(_processor_class(base).__init__).parameters
    processor_settings = files.setdefault(_PROCESSOR_FILE, {})
    processor_settings |= {key: value for key, value in changes.items() if key in arguments}
    for image_settings in (processor_settings.get("image_processor"), files.get(_IMAGE_PROCESSOR_FILE)):
        if not image_settings:
            continue
        if "size" in changes:
            for key in _OLDER_SIZE_SETTINGS:
                image_settings.pop(key, None)
        image_settings |= {key: value for key, value in changes.items() if key not in arguments}
    return files


def load_processor(base: PretrainedModel, tokenizer: Any, changes: dict[str, Any]) -> Any:
    """Returns the model's processor, with the `changes` from `vision.processor`. Raises `Refused` if it can't."""
    processor_class = _processor_class(base)
    arguments = inspect.signature(processor_class.__init__).parameters
    files = changed_files(base, changes)
    settings = {key: value for key, value in files[_PROCESSOR_FILE].items() if key in arguments}
    try:
        published = _image_processor_class(base).from_pretrained(base.folder)
        older_settings = published.valid_kwargs.__annotations__.keys() & _OLDER_SIZE_SETTINGS
        known = {*published.to_dict(), *older_settings, *arguments} - {"self", "kwargs", *_PARTS}
        if unknown := changes.keys() - known:
            key = next(iter(unknown))
            raise Refused(f"vision.processor sets {key}{did_you_mean(key, known)}, which the processor doesn't have.")
        image_settings = files[_PROCESSOR_FILE].get("image_processor") or files[_IMAGE_PROCESSOR_FILE]
        parts = {"image_processor": published.from_dict(image_settings)}  # as it will be read from the exported files
        parts["tokenizer"] = copy.deepcopy(tokenizer)  # to which a processor may add tokens

        class ForImages(processor_class):  # type: ignore[misc,valid-type]
            def check_argument_for_proper_class(self, *_: Any) -> None:
                """Skips transformers' check of the parts, since those for video would need torchvision."""

        settings |= {name: parts.get(name) for name in _PARTS if name in arguments}
        return ForImages(**settings)
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise Refused(f"{base.name}'s image processor can't be loaded: {first_line(error)[:200]}") from None


def _image_processor_class(base: PretrainedModel) -> Any:
    """Returns the class whose `from_pretrained` gives the model's image processor."""
    from transformers.models.auto import image_processing_auto  # whose Auto class needs no torchvision

    model_type = base.config.model_type
    names_by_backend = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {})
    if names_by_backend.keys() == {"torchvision"} and not importlib.util.find_spec("torchvision"):
        return with_pillow(model_type, names_by_backend["torchvision"])
    return image_processing_auto.AutoImageProcessor


def _processor_class(base: PretrainedModel) -> Any:
    """Returns the processor class to use for the model."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    model_type = base.config.model_type
    if model_type == "mistral3":
        return _compat.pixtral_processor()
    if model_type == "smolvlm":
        # SmolVLM's own class writes an image as Idefics3's does, and needs a further package for its videos.
        model_type = "idefics3"
    return getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])
