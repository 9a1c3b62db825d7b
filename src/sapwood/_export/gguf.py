"""GGUF for llama.cpp and Ollama, written a tensor at a time."""

import json
import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from sapwood._errors import Refused
from sapwood._export.huggingface import Origin
from sapwood._models.config import ModelConfig
from sapwood._models.pretrained import PretrainedModel
from sapwood._models.sources import TensorSource

_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_TYPES = {"f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "f32": "ALL_F32", "q8_0": "MOSTLY_Q8_0"}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED = (r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has its ways of splitting text built in, each under a name.
_SPLITS = {
    "ByteLevel": "gpt-2",
    "Digits ByteLevel": "smollm",
    _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES: "llama-bpe",
    _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES: "qwen2",
    "*".join(_CASED) + "+|" + "+".join(_CASED) + r"*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES: "tekken",
}


def write_gguf(
    file: Path, origin: Origin, config: ModelConfig, weights: TensorSource, names: list[str], kind: str
) -> None:
    """`kind` is the dtype of the matrices."""
    family = origin.base.config.model_type
    if family not in _ARCHITECTURES or config.activation != "silu":
        raise Refused(f"GGUF is for the Llama, Mistral and Qwen families, and this is a {family}. Use --format hf.")
    architecture = _ARCHITECTURES[family]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType[_TYPES[kind]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe_architecture(writer, origin.base, config)
    _describe_tokenizer(writer, origin, config.vocab_size)
    factors = _describe_rope(writer, origin.base, config, architecture == gguf.MODEL_ARCH.LLAMA)

    sources = _renamed(names, gguf.get_tensor_name_map(architecture, len(config.layers)))
    types = {}
    for name, parts in sources.items():
        size = (*[len(parts)] * ("_exps" in name), *weights.shapes[parts[0]])
        own = "f32" if len(size) == 1 or "gate_inp" in name else "f16" if kind == "q8_0" and size[-1] % 32 else kind
        types[name] = gguf.GGMLQuantizationType[own.upper()]
        in_bytes = gguf.quant_shape_to_byte_shape(size, types[name])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[name])
    if factors is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, parts in sources.items():
        values = torch.stack([weights.read(part).float() for part in parts]).squeeze(0)
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"attn_[qk]\.", name):
            values = _in_adjacent_pairs(values, config.head_dim)
        if types[name] == gguf.GGMLQuantizationType.F16 and not values.half().isfinite().all():
            raise Refused(f"{parts[0]} is too large for f16. Export with export.dtype=bf16.")
        writer.write_tensor_data(gguf.quantize(values.numpy(), types[name]))
    if factors is not None:
        writer.write_tensor_data(factors)
    writer.close()


def _renamed(names: list[str], table: Any) -> dict[str, list[str]]:
    """By GGUF's name, the tensors that make it up: one, or a layer's experts in order."""
    found: dict[str, list[str]] = {}
    for name in names:
        theirs = re.sub(r"\.experts\.\d+", ".experts", name).replace("block_sparse_moe.experts", "feed_forward.experts")
        theirs = theirs.removeprefix("model.") if "feed_forward" in theirs else theirs
        found.setdefault(table.get_name(theirs, try_suffixes=(".weight", ".bias")), []).append(name)
    return found


def _in_adjacent_pairs(rows: Tensor, head_dim: int) -> Tensor:
    """Hugging Face's RoPE turns a head's two halves against each other, and llama.cpp's Llama turns neighbours."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _describe_architecture(writer: Any, base: PretrainedModel, config: ModelConfig) -> None:
    # llama.cpp has no sliding window for these families, so it is right only within one.
    writer.add_context_length(min(layer.window or base.context for layer in config.layers))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(len(config.layers))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm.eps)
    kinds = {layer.moe for layer in config.layers}
    if experts := next(filter(None, kinds), None):
        if len(kinds) > 1 or not experts.normalized:
            raise Refused("llama.cpp takes experts only in every layer, with normalised weights. Use --format hf.")
        writer.add_expert_count(experts.num_experts)
        writer.add_expert_used_count(experts.top_k)
        writer.add_expert_feed_forward_length(experts.intermediate_size)


def _describe_rope(writer: Any, base: PretrainedModel, config: ModelConfig, takes_factors: bool) -> Any:
    """Gives what each frequency is divided by, where that needs a tensor."""
    settings, rope = base.config.rope_parameters, config.layers[0].rope
    assert rope
    kind, pairs = settings["rope_type"], len(rope.frequencies)
    writer.add_rope_freq_base(settings["rope_theta"])
    writer.add_rope_dimension_count(2 * pairs)
    if kind == "default":
        return None
    if takes_factors and rope.scale == 1:
        return (settings["rope_theta"] ** -(np.arange(pairs) / pairs) / rope.frequencies).astype(np.float32)
    plain = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind not in ("linear", "yarn") or settings.keys() - plain:
        raise Refused(f"This model's {kind} RoPE can't be put in GGUF. Use --format hf.")
    writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
    writer.add_rope_scaling_factor(settings["factor"])
    writer.add_rope_scaling_orig_ctx_len(settings.get("original_max_position_embeddings", base.context))
    return None


def _describe_tokenizer(writer: Any, origin: Origin, rows: int) -> None:
    tokenizer, kinds = origin.template.tokenizer, gguf.TokenType
    definition = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
    model, added = definition["model"], {token["id"]: token for token in definition["added_tokens"]}
    if model["type"] != "BPE":
        raise Refused(f"A {model['type']} tokenizer can't be put in GGUF. Use --format hf.")
    spelled = {id_: token for token, id_ in tokenizer.pretrained.get_vocab().items()}
    tokens = [spelled.get(id_, f"[PAD{id_}]") for id_ in range(rows)]

    def kind_of(id_: int) -> int:
        if id_ in added:
            return kinds.CONTROL if added[id_]["special"] else kinds.USER_DEFINED
        is_byte = model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", tokens[id_])
        return kinds.BYTE if is_byte else kinds.NORMAL if id_ in spelled else kinds.UNUSED

    writer.add_token_list(tokens)
    writer.add_token_types(list(map(kind_of, range(rows))))
    if model["byte_fallback"]:  # SentencePiece joins the pair whose result scores highest
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.pretrained.tokenize("a")[0].startswith("\u2581"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_of_splitting(definition["pre_tokenizer"] or {"type": "none"}))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    _describe_chat(writer, origin)


def _name_of_splitting(splitter: dict[str, Any]) -> str:
    steps = splitter.get("pretokenizers", [splitter])
    parts = (step.get("pattern", {}).get("Regex", step["type"]) for step in steps if step.get("use_regex", True))
    if (description := " ".join(parts)) not in _SPLITS or any(step.get("add_prefix_space") for step in steps):
        raise Refused("This tokenizer splits text in a way that Sapwood can't name for llama.cpp. Use --format hf.")
    return _SPLITS[description]


def _describe_chat(writer: Any, origin: Origin) -> None:
    template, tokenizer = origin.template, origin.template.tokenizer
    writer.add_add_bos_token(bool(tokenizer.begin))
    if (begin := tokenizer.pretrained.bos_token_id) is not None:
        writer.add_bos_token_id(begin)
    if tokenizer.end is not None:
        writer.add_eos_token_id(tokenizer.end)
    if len(end := tokenizer.encode(template.end_of_turn, at_start=False)) == 1:
        writer.add_eot_token_id(end[0])
    if isinstance(template.source, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.source.items()])
    elif template.source:
        writer.add_chat_template(template.source)
