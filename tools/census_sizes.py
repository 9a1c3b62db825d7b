"""Shrinks any of transformers' default configs to a tiny model that transformers itself can train."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 384
MAX_LAYERS = 6
# The value for each integer field whose name matches. The first match holds.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r"pad_token_id": 1,
    r"(.*_)?token_(id|index)|(pad|bos|eos|unk|mask)_index": None,  # each gets an id of its own
    r"hidden_size|d_model|n_embd|(word_)?embed(ding)?_(dim|size|proj_dim)|emb_dim|(out|text)_hidden_size": 64,
    r"codebook_dim": 64,
    r"projection_dim|attention_hidden_size|lru_width|mm_embed_dim|output_proj_dims|d_embed|ple_embed_dim": 64,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|n_inner|d_inner|d_ff|dff|mlp_dim|projector_hidden_size": 32,
    r"index_num_heads|.*(key_value|kv)_heads": 2,
    r"base_channels": 32,
    r".*(num|n)_(attention_|key_|value_)?heads?|.*attention_heads": 4,
    r"qk_(rope|nope)_head_dim": 8,
    r".*head_(dim|size)|mamba_d_head|d_head|d_kv|kv_channels": 16,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|.*state_size|mamba_d_state": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num|split_ngram_parts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(mamba_)?chunk_size|rotary_dim|sliding_window(_size)?": 8,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions": 512,
}
LAYER_COUNT = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth|num_blocks")
# Further changes to try in turn, for the fields that a config has.
VARIANTS: list[dict[str, Any]] = [
    {},
    {"num_key_value_heads": 4, "swa_num_key_value_heads": 4},
    {"num_experts_per_tok": 1, "sliding_window": 8, "attention_types": [[["global", "local"], 1]], "head_dim": 16},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}, "head_dim": 16},
    {"vision_feature_layer": [0, 1], "axial_pos_embds": False},
    {"mamba_n_heads": 8, "mamba_num_heads": 8, "num_heads": 8, "mamba_d_ssm": 128},
    {"head_dim": 128, "hidden_size": 512, "out_hidden_size": 512},  # for RoPE's default sections
    {"num_key_value_heads": 4, "head_dim": 8},
    {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8},
    {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_key_value_heads": 4,
    },
    {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
]


def tiny_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """Yields small configs of this type to try, the plainest first."""
    tried = []
    for variant in VARIANTS:
        with contextlib.suppress(Exception):  # each type validates in its own way
            config_class = CONFIG_MAPPING[model_type]
            settings = _shrunk(config_class(), variant, iter(range(VOCABULARY - 1, 0, -1)))
            if repr(settings) not in tried:
                tried.append(repr(settings))
                yield config_class(**settings)


def _shrunk(config: PreTrainedConfig, variant: dict[str, Any], free_ids: Iterator[int]) -> dict[str, Any]:
    """Returns the arguments that make a config small, with those of the configs within it."""
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    values = {name: value for name, value in vars(config).items() if name in fields}
    layers = next((value for name, value in values.items() if LAYER_COUNT.fullmatch(name) and value), 0)
    by_layer = {
        name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == layers
    }
    kinds = [repr(kind) for kind in zip(*by_layer.values(), strict=True)]
    kept_layers = min(max([2, *(kinds.index(kind) + 1 for kind in kinds)]), MAX_LAYERS)

    settings: dict[str, Any] = {"is_decoder": True} if "is_decoder" in fields else {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, variant, free_ids)
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name in by_layer:
            settings[name] = [_shrunk_size(name, entry, free_ids) for entry in value[:kept_layers]]
        elif type(value) is int and LAYER_COUNT.fullmatch(name):
            settings[name] = kept_layers
        elif name == "eos_token_id":
            settings[name] = 2
        elif type(value) is int and (size := _shrunk_size(name, value, free_ids)) != value:
            settings[name] = size
    return settings | {name: copy.deepcopy(value) for name, value in variant.items() if name in fields}


def _shrunk_size(name: str, value: Any, free_ids: Iterator[int]) -> Any:
    """Returns the small value for an integer field that has one, and otherwise the value as it is."""
    sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
    if type(value) is not int or not value or not sizes:
        return value
    return next(free_ids) if sizes[0] is None else sizes[0]
