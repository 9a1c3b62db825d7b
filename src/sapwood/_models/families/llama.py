"""Describes Llama and the families that differ from it in little: Mistral, SmolLM3, Phi-3, OLMo and Granite."""

from dataclasses import replace

from sapwood._models.config import ModelConfig, MoEConfig
from sapwood._models.families.common import (
    POST_NORM_NAMES,
    Families,
    Family,
    attention_biases,
    llama_like,
    mlp_biases,
    with_experts,
)
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import (
    describe_plain_sliding_rope,
    describe_rope,
    interleave_queries_and_keys,
    rope_settings,
)
from sapwood._models.families.gguf.steps import (
    ATTENTION,
    describe_decoder,
    describe_softmax_experts,
    describe_window,
    stay_within_window,
    window_of,
)
from sapwood._models.families.hf_config import HFConfig


def _llama(config: HFConfig) -> ModelConfig:
    return llama_like(config, biased=attention_biases(config) + mlp_biases(config))


def _mistral(config: HFConfig) -> ModelConfig:
    return llama_like(config, window=config.sliding_window)


def query_growth_of(config: HFConfig) -> tuple[float, int]:
    """Returns `ModelConfig.query_growth` for Mistral's later models, whose queries grow with their position."""
    rope = config.rope_parameters
    return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]


def _ministral3(config: HFConfig) -> ModelConfig:
    return replace(_mistral(config), query_growth=query_growth_of(config))


def _mixtral(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        projections=("gate", "up"),
    )
    names = {"moe": "block_sparse_moe", "expert_gate": "w1", "expert_up": "w3", "expert_down": "w2"}
    return with_experts(replace(_mistral(config), names=names), moe)


def _smollm3(config: HFConfig) -> ModelConfig:
    model = llama_like(config, window=config.sliding_window, biased=attention_biases(config) + mlp_biases(config))
    layers = []
    # Despite its name, `no_rope_layers` is true for the layers that do have RoPE.
    for layer, has_rope in zip(model.layers, config.no_rope_layers, strict=False):
        layers.append(layer if has_rope else replace(layer, rope=None))
    return replace(model, layers=tuple(layers))


def _phi3(config: HFConfig) -> ModelConfig:
    return llama_like(config, window=config.sliding_window, partial_rope=True, qkv=("qkv",), mlp=("gate_up",))


def _olmo2(config: HFConfig, window: int | None = None) -> ModelConfig:
    return llama_like(
        config,
        window=window,
        biased=attention_biases(config),
        qk_norm="all",
        norm_places=("after",),
        names=POST_NORM_NAMES,
    )


def _olmo3(config: HFConfig) -> ModelConfig:
    return _olmo2(config, window=config.sliding_window)


def with_granite_scales(model: ModelConfig, config: HFConfig) -> ModelConfig:
    """Returns the model with Granite's multipliers for the embedding, attention scores, residuals and logits."""
    return replace(
        model,
        embedding_scale=config.embedding_multiplier,
        score_scale=config.attention_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite(config: HFConfig) -> ModelConfig:
    return with_granite_scales(_llama(config), config)


# In GGUF


def _llama_in_gguf(model: Conversion, architecture: str = "llama", factors: bool = True) -> None:
    """Describes a model like Llama. `factors` says that the architecture takes RoPE's frequency factors as a tensor."""
    describe_decoder(model, architecture)
    describe_rope(model, factors=factors)
    interleave_queries_and_keys(model)
    stay_within_window(model)
    model.allow_biases(f"{ATTENTION}|ffn_(gate|up|down)")


def _mixtral_in_gguf(model: Conversion) -> None:
    _llama_in_gguf(model)
    describe_softmax_experts(model)


def _ministral3_in_gguf(model: Conversion) -> None:
    _llama_in_gguf(model, "mistral3", factors=False)
    describe_query_growth(model)


def describe_query_growth(model: Conversion) -> None:
    """Adds the rate at which queries grow with their position, and the stride in which they do."""
    assert model.config.query_growth
    rate, stride = model.config.query_growth
    model.metadata |= {"attention.temperature_scale": float(rate), "rope.scaling.original_context_length": stride}


def describe_granite_scales(model: Conversion) -> None:
    """Adds Granite's multipliers for the embedding, the attention scores, the residuals and the logits."""
    config = model.config
    assert config.score_scale is not None
    model.metadata |= {
        "embedding_scale": float(config.embedding_scale),
        "attention.scale": float(config.score_scale),
        "residual_scale": float(config.residual_scale),
        "logit_scale": 1 / config.logit_scale,
    }


def _granite_in_gguf(model: Conversion) -> None:
    _llama_in_gguf(model, "granite")
    describe_granite_scales(model)


def _olmo2_in_gguf(model: Conversion) -> None:
    describe_decoder(model, "olmo2")
    describe_rope(model)
    describe_window(model)
    if window_of(model):
        describe_plain_sliding_rope(model)
        sliding_theta = rope_settings(model, "sliding_attention")["rope_theta"]
        require(sliding_theta == rope_settings(model)["rope_theta"], "another rope_theta in its sliding layers")
    model.allow_biases()
    model.untie_head()


FAMILIES: Families = {
    "llama": Family(_llama, _llama_in_gguf),
    "mistral": Family(_mistral, _llama_in_gguf),
    "ministral3": Family(_ministral3, _ministral3_in_gguf),
    "mixtral": Family(_mixtral, _mixtral_in_gguf),
    "smollm3": Family(_smollm3),
    "phi3": Family(_phi3),
    "olmo2": Family(_olmo2, _olmo2_in_gguf),
    "olmo3": Family(_olmo3, _olmo2_in_gguf),
    "granite": Family(_granite, _granite_in_gguf),
}
