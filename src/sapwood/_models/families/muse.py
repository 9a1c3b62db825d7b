"""Describes Muse Glimmer's language model."""

from dataclasses import replace

from sapwood._models.config import ModelConfig, NormConfig
from sapwood._models.families.common import POST_NORM_NAMES, Families, Family, llama_like
from sapwood._models.families.hf_config import HFConfig


def _muse_glimmer(config: HFConfig) -> ModelConfig:
    model = llama_like(
        config,
        window=config.sliding_window,
        activation=config.hidden_activation,
        norm=NormConfig(config.rms_norm_eps, offset=1.0),
        norm_places=("before", "after"),
        norm_after=NormConfig(config.post_norm_eps, offset=1.0),
        final_norm=NormConfig(config.rms_norm_eps),
        norms_embeddings=True,
        qk_norm="unweighted",
        attention_gate="feature",
        score_scale=config.qk_scale_factor * config.head_dim**-0.5,
        logit_scale=config.output_multiplier,
        logit_cap=config.final_logit_softcapping,
        names=POST_NORM_NAMES | {"mlp_norm": "pre_feedforward_layernorm", "attention_gate": "gate_proj"},
    )
    # transformers takes from `layer_rope_theta` only whether a layer has RoPE.
    thetas = zip(model.layers, config.layer_rope_theta, strict=False)
    return replace(model, layers=tuple(layer if theta else replace(layer, rope=None) for layer, theta in thetas))


FAMILIES: Families = {"muse_glimmer_text": Family(_muse_glimmer)}
