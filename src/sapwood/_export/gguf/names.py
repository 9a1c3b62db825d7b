"""GGUF's usual name for each of the decoder's tensors. An architecture renames those of its own that differ."""

import re
from collections.abc import Iterable

from sapwood._errors import Refused
from sapwood._models.config import ModelConfig

_PROJECTIONS = ("gate", "up", "gate_up", "down")
# The keys are paths of roles, as `ModelConfig.name_of` takes them. Where two come to the same name, the later holds.
_OUTSIDE_BLOCKS = {
    "trunk.embedding": "token_embd",
    "trunk.norm": "output_norm",
    "trunk.embed_tokens_per_layer": "per_layer_token_embd",
    "trunk.per_layer_model_projection": "per_layer_model_proj",
    "trunk.per_layer_projection_norm": "per_layer_proj_norm",
    "lm_head": "output",
}
_NORMS = {
    "attention_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "attention_after": "post_attention_norm",
    "mlp_after": "post_ffw_norm",
    "mlp_alone_after": "post_ffw_norm_1",
    "moe_alone_after": "post_ffw_norm_2",
    "moe.experts_norm": "pre_ffw_norm_2",
}
_ATTENTION = {
    **{f"attention.{role}": f"attn_{role}" for role in ("q", "k", "v", "qkv", "q_norm", "k_norm")},
    **{f"attention.{role}_proj": f"attn_{role}" for role in ("q_a", "q_b", "kv_b")},
    **{f"attention.{role}_layernorm": f"attn_{role}_norm" for role in ("q_a", "kv_a")},
    "attention.kv_a": "attn_kv_a_mqa",
    "attention.o": "attn_output",
    "attention.sinks": "attn_sinks.weight",
}
_RECURRENT = {
    "recurrent.in": "ssm_in",
    "recurrent.in_proj_qkvz": "ssm_in",
    "recurrent.in_proj_qkv": "attn_qkv",
    "recurrent.in_proj_z": "attn_gate",
    "recurrent.in_proj_ba": "ssm_ba",
    "recurrent.in_proj_b": "ssm_beta",
    "recurrent.in_proj_a": "ssm_alpha",
    "recurrent.convolution": "ssm_conv1d",
    "recurrent.dt_bias": "ssm_dt.bias",
    "recurrent.A_log": "ssm_a",
    "recurrent.D": "ssm_d",
    "recurrent.mixer_norm": "ssm_norm",
    "recurrent.out": "ssm_out",
}
_FEED_FORWARD = {
    **{f"mlp.{role}": f"ffn_{role}" for role in _PROJECTIONS},
    **{f"moe.experts.expert_{role}": f"ffn_{role}_exps" for role in _PROJECTIONS},
    **{f"moe.shared_experts.{role}": f"ffn_{role}_shexp" for role in _PROJECTIONS},
    "moe.shared_expert_gate": "ffn_gate_inp_shexp",
    "moe.router": "ffn_gate_inp",
    "moe.router.proj": "ffn_gate_inp",
    "moe.router.scale": "ffn_gate_inp.scale",
    "moe.router.per_expert_scale": "ffn_down_exps.scale",
    "moe.router.e_score_correction_bias": "exp_probs_b.bias",
    "moe.to_latent": "ffn_latent_down",
    "moe.from_latent": "ffn_latent_up",
}
_PER_LAYER = {
    "per_layer.per_layer_input_gate": "inp_gate",
    "per_layer.per_layer_projection": "proj",
    "per_layer.post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_IN_BLOCKS = _NORMS | _ATTENTION | _RECURRENT | _FEED_FORWARD | _PER_LAYER


def gguf_names(config: ModelConfig, names: Iterable[str]) -> dict[str, str]:
    """By our name."""
    modules = {_path(config, roles): theirs for roles, theirs in _OUTSIDE_BLOCKS.items()}
    for number in range(len(config.layers)):
        for roles, theirs in _IN_BLOCKS.items():
            modules[_path(config, f"trunk.blocks.{number}.{roles}")] = f"blk.{number}.{theirs}"
    found = {}
    for name in names:
        module = re.sub(r"\.(weight|bias)$", "", name)
        if module not in modules:
            raise Refused(f"GGUF has no place for {name}. Use --format hf.")
        found[name] = modules[module] + name.removeprefix(module)
    return found


def _path(config: ModelConfig, roles: str) -> str:
    return ".".join(filter(None, map(config.name_of, roles.split("."))))
