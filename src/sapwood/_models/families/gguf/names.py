"""Gives each of the decoder's tensors its usual name in GGUF. An architecture then renames those that differ in it.

The tables are keyed by role: a part's name in Sapwood's decoder, such as `mlp_norm`, which `ModelConfig.name_of` turns
into the family's name for that module. So one entry serves every family.

`gguf.get_tensor_name_map` can't take their place. As of gguf 0.19:
- It has no name for some tensors as transformers names them: `dt_bias`, `e_score_correction_bias`, Gemma 4's
  `router.scale` and `router.per_expert_scale`, Granite 4's `shared_mlp.input_linear`, and the experts' `gate_up_proj`
  in DeepSeek-V3, GLM-4 MoE and gpt-oss.
- It knows Nemotron-H's mixers under `backbone.`, and not under `model.`, where ours are.
- It gives `sinks` and `layer_scalar` names without the `.weight` that they have in GGUF.
"""

import re
from collections.abc import Iterable

from sapwood._errors import Refused
from sapwood._models.config import ModelConfig

_PROJECTIONS = ("gate", "up", "gate_up", "down")
# Each key is a dotted path of roles. Where two keys come to the same module name, the later one holds.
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
    """Returns a map from each of our tensor `names` to its GGUF name. Refuses a tensor that has none."""
    modules = {_module_path(config, roles): gguf_name for roles, gguf_name in _OUTSIDE_BLOCKS.items()}
    for layer_index in range(len(config.layers)):
        for roles, gguf_name in _IN_BLOCKS.items():
            module = _module_path(config, f"trunk.blocks.{layer_index}.{roles}")
            modules[module] = f"blk.{layer_index}.{gguf_name}"

    renames = {}
    for name in names:
        module = re.sub(r"\.(weight|bias)$", "", name)
        if module not in modules:
            raise Refused(f"GGUF has no place for {name}. Use --format hf.")
        suffix = name.removeprefix(module)
        renames[name] = modules[module] + suffix
    return renames


def _module_path(config: ModelConfig, roles: str) -> str:
    """Returns the family's module path for a dotted path of roles. A role whose name is empty adds no level."""
    names = [config.name_of(role) for role in roles.split(".")]
    return ".".join(name for name in names if name)
