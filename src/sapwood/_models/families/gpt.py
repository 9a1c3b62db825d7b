"""Describes GPT-2, the families like it (MPT and GPT-NeoX), and gpt-oss."""

import math
from dataclasses import replace

from torch import Tensor

from sapwood._errors import Refused
from sapwood._models.config import LayerConfig, ModelConfig, MoEConfig, NormConfig
from sapwood._models.families.common import Families, Family, attention_biases, llama_like, with_experts
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import describe_rope
from sapwood._models.families.gguf.steps import (
    TANH_GELU,
    describe_decoder,
    describe_softmax_experts,
    describe_window,
    window_of,
)
from sapwood._models.families.hf_config import HFConfig

_GPT_TRUNK = {"trunk": "transformer", "embedding": "wte", "attention": "attn"}
# The only values that are implemented for these fields of MPT's `attn_config`, and of its config.
_MPT_ATTENTION_VALUES = {
    "alibi": True,
    "alibi_bias_max": 8,
    "qk_ln": False,
    "prefix_lm": False,
    "attn_type": "multihead_attention",
}
_MPT_VALUES = {"no_bias": True, "expansion_ratio": 4, "logit_scale": None, "embedding_fraction": 1.0}


def _gpt_like(config: HFConfig, intermediate_size: int | None, norm: NormConfig) -> ModelConfig:
    """Describes the older kind of decoder: one projection for q, k and v, an MLP with no gate, and no RoPE."""
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size or 4 * config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        layers=(LayerConfig(),) * config.num_hidden_layers,
        tie_word_embeddings=config.tie_word_embeddings,
        norm=norm,
        init_std=config.initializer_range,
        qkv=("qkv",),
        mlp=("up",),
    )


def _gpt2(config: HFConfig) -> ModelConfig:
    norms = {"attention_norm": "ln_1", "mlp_norm": "ln_2", "norm": "ln_f"}
    projections = {"qkv": "c_attn", "o": "c_proj", "up": "c_fc", "down": "c_proj"}
    norm = NormConfig(config.layer_norm_epsilon, centres=True, bias=True)
    return replace(
        _gpt_like(config, config.n_inner, norm),
        activation=config.activation_function,
        biased=("qkv", "o", "mlp"),
        transposed=True,
        learned_positions=config.n_positions,
        names=_GPT_TRUNK | norms | projections | {"blocks": "h", "positions": "wpe"},
    )


def _mpt(config: HFConfig) -> ModelConfig:
    attention = config.attn_config
    unsupported = [name for name, value in _MPT_ATTENTION_VALUES.items() if getattr(attention, name) != value]
    unsupported += [name for name, value in _MPT_VALUES.items() if getattr(config, name) != value]
    if unsupported:
        raise Refused(f"This MPT sets {unsupported[0]}, which neither Sapwood nor transformers implements.")
    slopes = _alibi_slopes(config.n_heads)
    norms = {"attention_norm": "norm_1", "mlp_norm": "norm_2", "norm": "norm_f"}
    return replace(
        _gpt_like(config, None, NormConfig(config.layer_norm_epsilon, centres=True)),
        activation="gelu",
        qkv_limit=attention.clip_qkv,
        score_scale=attention.softmax_scale,
        alibi_slopes=slopes,
        names=_GPT_TRUNK | norms | {"blocks": "blocks", "mlp": "ffn", "qkv": "Wqkv", "o": "out_proj"},
    )


def _alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """Returns MPT's ALiBi slope for each head. They are picked from the slopes for the next power of two."""
    power_of_two = 2 ** math.ceil(math.log2(num_heads))
    slopes = [2 ** (-8 * (head + 1) / power_of_two) for head in range(power_of_two)]
    if power_of_two != num_heads:
        slopes = (slopes[1::2] + slopes[::2])[:num_heads]
    return tuple(slopes)


def _gpt_neox(config: HFConfig) -> ModelConfig:
    trunk = {"trunk": "gpt_neox", "embedding": "embed_in", "norm": "final_layer_norm", "attention": "attention"}
    return llama_like(
        config,
        partial_rope=True,
        norm=NormConfig(config.layer_norm_eps, centres=True, bias=True),
        qkv=("qkv",),
        qkv_by_head=True,
        num_kv_heads=config.num_attention_heads,
        mlp=("up",),
        biased=(*attention_biases(config), "mlp"),
        parallel_residual=config.use_parallel_residual,
        names=trunk | {"qkv": "query_key_value", "o": "dense", "up": "dense_h_to_4h", "down": "dense_4h_to_h"},
        stored_names={"lm_head.": "embed_out."},
    )


def _gpt_oss(config: HFConfig) -> ModelConfig:
    has_swiglu_fields = hasattr(type(config.config), "swiglu_limit")  # only later releases of transformers do
    moe = MoEConfig(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        files="transposed",
        biased=True,
        clamp=(config.swiglu_limit, config.swiglu_alpha) if has_swiglu_fields else (7.0, 1.702),
    )
    model = llama_like(
        config, window=config.sliding_window, biased=attention_biases(config), sinks=True, names={"router": "router"}
    )
    return with_experts(model, moe)


# In GGUF

_SWIGLU_OF_GPT_OSS = 7.0, 1.702  # its limit and its alpha


def _gpt_neox_in_gguf(model: Conversion) -> None:
    config = model.config
    require("qkv" in config.biased, "attention_bias off")
    # llama.cpp's GELU is the tanh form in f16, whose rounding is as large as its distance from the exact one.
    describe_decoder(model, "gptneox", ("gelu", *TANH_GELU))
    describe_rope(model)
    model.metadata["use_parallel_residual"] = config.parallel_residual

    def queries_first(by_head: Tensor) -> Tensor:
        """Reorders the rows from [heads, 3, head_dim] to [3, heads, head_dim]."""
        return by_head.unflatten(0, (config.num_heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    model.transform("attn_qkv", queries_first)
    model.untie_head()


def _gpt_oss_in_gguf(model: Conversion) -> None:
    require("qkv" in model.config.biased, "attention_bias off")
    require(window_of(model), "no sliding layer")
    describe_decoder(model, "gpt-oss")
    describe_rope(model)
    describe_window(model)
    moe = describe_softmax_experts(model)
    require(moe.clamp == _SWIGLU_OF_GPT_OSS, "a SwiGLU whose limit isn't 7 or whose alpha isn't 1.702")
    # The rows of the gate and of the up projection alternate.
    model.split(
        "ffn_gate_up_exps", {"ffn_gate_exps": lambda fused: fused[:, ::2], "ffn_up_exps": lambda fused: fused[:, 1::2]}
    )
    model.rename({"ffn_norm": "post_attention_norm"})
    model.untie_head()


FAMILIES: Families = {
    "gpt2": Family(_gpt2),
    "mpt": Family(_mpt),
    "gpt_neox": Family(_gpt_neox, _gpt_neox_in_gguf),
    "gpt_oss": Family(_gpt_oss, _gpt_oss_in_gguf),
}
