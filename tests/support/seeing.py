"""Tiny models that see, with their own processors, and rows with images."""

import base64
import copy
import io

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

from sapwood._compat import pixtral_processor
from sapwood._models.vision.without_torchvision import with_pillow

PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOWER = tiny.TOWER | {"patch_size": 4, "image_size": 16}
QWEN_TOWER = tiny.QWEN_TOWER | {"depth": 2, "patch_size": 4}
QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
GEMMA = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
IDEFICS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "end": "<end_of_utterance>"}
QWEN_IMAGES = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}}
IDEFICS_IMAGES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections), **more}}


def qwen(kind, text, changes, tower, processor="Qwen3VL"):
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    return kind, text, changes, {"vision_config": tower}, QWEN, mark, (processor, {}), ("Qwen2VL", QWEN_IMAGES)


def idefics(kind, images):
    settings = {"vision_config": TOWER, "scale_factor": 2, "pad_token_id": 0}
    return kind, "llama", {}, settings, IDEFICS, "<image>", ("Idefics3", {"image_seq_len": 4}), (images, IDEFICS_IMAGES)


GEMMA4_TOWER = tiny.MULTIMODAL["gemma4-vl"][1] | {"patch_size": 2, "pooling_kernel_size": 2, "standardize": True}
DEEP_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
LFM_TOWER = tiny.TOWER | {"model_type": "siglip2_vision_model", "patch_size": 2, "num_patches": 16}
LFM = {"image_token": "<image>", "start": "<|image_start|>", "end": "<|image_end|>", "thumbnail": "<|img_thumbnail|>"}
# The tall picture is split into tiles and a thumbnail, and the others are padded.
LFM_IMAGES = {"encoder_patch_size": 2, "tile_size": 8, "max_tiles": 2, "min_image_tokens": 2, "max_image_tokens": 8}
LFM_IMAGES |= {"max_pixels_tolerance": 3.5}
MUSE = {"image_token": "<|patch|>", "start": "<|image_start|>", "end": "<|image_end|>"}
# The model's type; its language model and what changes there; its own settings; its tokens; what its template writes
# for an image; and its processor and image processor, with their settings.
FAMILIES = {
    "idefics3": idefics("idefics3", "Idefics3"),
    "smolvlm": idefics("smolvlm", "SmolVLM"),
    "qwen3-vl": qwen("qwen3_vl", "qwen3-vl", rope(4, 2, 2), DEEP_TOWER),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", "qwen3-vl-moe", rope(4, 2, 2), DEEP_TOWER),
    "qwen2.5vl": qwen("qwen2_5_vl", "qwen2.5vl", {}, tiny.WINDOWED_TOWER | {"depth": 2, "patch_size": 4}, "Qwen2_5_VL"),
    "qwen3.5": qwen("qwen3_5", "qwen3.5", rope(2, 1, 1, partial_rotary_factor=0.5), QWEN_TOWER),
    "gemma3": (
        *("gemma3", "gemma3", {}, {"vision_config": TOWER | {"image_size": 32}, "mm_tokens_per_image": 16}),
        *(GEMMA, "<boi>", ("Gemma3", {"image_seq_length": 16}), ("Gemma3", {"size": {"height": 32, "width": 32}})),
    ),
    "gemma4": (
        *("gemma4", "gemma4", {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 48}),
        *({"vision_config": GEMMA4_TOWER | {"position_embedding_size": 64}}, GEMMA, "<soft>", ("Gemma4", {})),
        ("Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    ),
    "mistral3": (
        *(
            "mistral3",
            "ministral3",
            {},
            {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}},
        ),
        *({"image_token": "[IMG]", "a_token": "[IMG_BREAK]", "b_token": "[IMG_END]"}, "[IMG]"),
        *(
            ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
            ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        ),
    ),
    "qwen4": qwen("qwen4_exp", "qwen4-exp", rope(2, 1, 1, partial_rotary_factor=0.5), QWEN_TOWER),
    "gemma4-unified": (
        *("gemma4_unified", "gemma4-unified", {"sliding_window": 70}, {"vision_config": tiny.UNIFIED_TOWER}),
        *(GEMMA, "<soft>", ("Gemma4Unified", {})),
        ("Gemma4Unified", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    ),
    "muse-glimmer": (
        *("muse_glimmer", "muse-glimmer", {}, tiny.MUSE | {"vision_config": tiny.MUSE_TOWER}),
        *(MUSE, "<|patch|>", ("MuseGlimmer", {}), ("MuseGlimmer", {"patch_size": 2, "max_image_tokens": 12})),
    ),
    "lfm2-vl": (
        *("lfm2_vl", "lfm2", {}, {"vision_config": LFM_TOWER, "projector_hidden_size": 24}),
        *(LFM, "<image>", ("Lfm2Vl", {}), ("Lfm2Vl", LFM_IMAGES)),
    ),
}


def make(family, folder):
    """Saves the model there, and gives transformers' processor for it."""
    kind, text, changes, settings, tokens, mark, (own, own_settings), (of_images, image_settings) = FAMILIES[family]
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_special_tokens([*tokens.values(), "<|video|>"])
    named = {key: value for key, value in tokens.items() if key.endswith("_token")}
    for_sound = dict.fromkeys(("audio_token", "boa_token", "eoa_token") if "gemma4" in kind else (), "<|video|>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        chat_template=PARTS.replace("MARK", mark),
        extra_special_tokens=named | for_sound,
    )
    text_kind, text_settings = tiny.FAMILIES[text]
    text_settings = tiny.SIZES | text_settings | changes | {"model_type": text_kind, "vocab_size": 347}
    text_settings = {key: value for key, value in text_settings.items() if value is not ...}
    text_settings |= {"vocab_size_per_layer_input": 347} if kind == "gemma4" else {}
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()}
    if kind in ("gemma3", "mistral3"):
        ids = {"image_token_index": ids["image_token_id"]}
    config = transformers.AutoConfig.for_model(
        kind, text_config=copy.deepcopy(text_settings), **copy.deepcopy(settings), **ids
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
            if name.endswith("dt_bias"):
                weight.copy_(torch.linspace(-5, -2, len(weight)))
            if name.endswith("k_norm.weight") and "gemma4" in kind:
                weight.mul_(len(weight) ** -0.5)
        if "qwen4" in kind:
            tiny.keep_affinities_from_zero(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images_class = getattr(transformers, f"{of_images}ImageProcessorPil", None)
    images = (images_class or with_pillow(kind, f"{of_images}ImageProcessor"))(**image_settings)
    images.save_pretrained(folder)
    tiny.write_jsonl(folder / "processor_config.json", [own_settings])

    family = pixtral_processor() if own == "Pixtral" else getattr(transformers, f"{own}Processor")
    without_video = type(family.__name__, (family,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(family.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    return without_video(**parts, **own_settings, chat_template=tokenizer.chat_template)


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def data_url(image):
    image.save(saved := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(saved.getvalue()).decode()}"


def chats(folder):
    """Shared images, different ones behind the same text, two in a row, a later turn's, and none."""
    for name, image in {"a": picture(0), "b": picture(1), "tall": picture(2, (16, 32))}.items():
        image.save(folder / f"{name}.png")

    def user(*parts):
        content = [
            {"type": "image", "image": one} if one.endswith(".png") else {"type": "text", "text": one} for one in parts
        ]
        return {"role": "user", "content": content}

    def says(text):
        return {"role": "assistant", "content": text}

    return [
        [user("a.png", "oak ash"), says("elm fir")],
        [user("a.png", "the old root"), says("yew")],
        [user("b.png", "oak ash"), says("pine near")],
        [user("oak ash"), says("tall birch")],
        [user("near", "tall.png", "grows", "a.png"), says("larch")],
        [user("a.png", "oak ash"), says("elm fir"), user("tall.png", "old"), says("root grows")],
    ]
