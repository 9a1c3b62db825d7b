"""Describes the families that mix attention with Mamba-2: Nemotron-H and Granite 4.

`names` gives a module's name in transformers by its role, such as "q", where that differs from Llama's. `stored_names`
maps parts of those names to what the checkpoint's files have instead.
"""

import math
from dataclasses import replace

from sapwood._models.config import LayerConfig, MambaConfig, ModelConfig, MoEConfig, MTPConfig, NormConfig
from sapwood._models.families.common import Families, Family, attention_biases, llama_like, mlp_biases
from sapwood._models.families.deepseek import experts_balanced_by_bias
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import describe_rope, interleave_queries_and_keys
from sapwood._models.families.gguf.steps import (
    ATTENTION,
    describe_decoder,
    describe_scaled_experts,
    describe_scan,
    describe_softmax_experts,
    mark_attention_layers,
    mixer_of,
    split_gate_and_up,
)
from sapwood._models.families.hf_config import HFConfig, Unsupported
from sapwood._models.families.llama import describe_granite_scales, with_granite_scales
from sapwood._models.nn.lora import unadapted_in

_MTP_LAYERS = r"mtp\..*"  # the tensors of the multi-token prediction (MTP) layers
# Nemotron-H's MTP layer is two of its blocks, attention and then experts, which run as one block here.
_MTP_ROLES = {"attention": "self_attn", "moe": "mlp", "attention_norm": "input_norm", "mlp_norm": "mlp_norm"}
_MTP_NAMES = {
    "input_norm.": "mtp.layers.0.norm.",
    "self_attn.": "mtp.layers.0.mixer.",
    "mlp_norm.": "mtp.layers.1.norm.",
    "mlp.": "mtp.layers.1.mixer.",
    "post_norm.": "mtp.layers.1.final_layernorm.",
    "": "mtp.layers.0.",
}


def _nemotron_h(config: HFConfig) -> ModelConfig:
    """Describes Nemotron-H, in which each block is a single sublayer: attention, Mamba-2, an MLP or experts."""
    if config.mamba_hidden_act != "silu":
        raise Unsupported("mamba_hidden_act")
    mamba = MambaConfig(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        step_limits=tuple(config.time_step_limit),
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
    )
    moe = experts_balanced_by_bias(config, shared_size=config.moe_shared_expert_intermediate_size)
    moe = replace(moe, projections=("up",), latent_size=config.moe_latent_size)
    names = dict.fromkeys(("attention", "recurrent", "mlp", "moe"), "mixer")
    names |= {"attention_norm": "norm", "mlp_norm": "norm", "norm": "norm_f", "embedding": "embeddings"}
    names |= {"to_latent": "fc1_latent_proj", "from_latent": "fc2_latent_proj"}
    model = llama_like(
        config,
        has_rope=False,
        other_layers={"linear_attention": mamba, "mlp": None, "moe": None},
        norm=NormConfig(config.layer_norm_epsilon),
        activation=config.mlp_hidden_act,
        mlp=("up",),
        biased=mlp_biases(config),
        names=names,
        stored_names={"model.": "backbone."},
        carried=(_MTP_LAYERS,),  # not trained, and exported as they came
        unadapted=unadapted_in("nemotron_h"),  # the projections on which PEFT refuses an adapter
    )
    layers = []
    for layer, layer_type in zip(model.layers, config.layer_types, strict=True):
        layer_moe = moe if layer_type == "moe" else None
        mlp_size = None if layer_type == "mlp" else 0  # None stands for the model's size, and zero for no MLP
        layers.append(replace(layer, moe=layer_moe, mlp_size=mlp_size))
    has_usual_mtp = getattr(config, "mtp_layers_block_type", None) in (None, ["full_attention", "moe"])
    mtp = MTPConfig(LayerConfig(moe=moe), _MTP_NAMES, _MTP_ROLES) if has_usual_mtp else None
    return replace(model, layers=tuple(layers), mtp=mtp)


def _granite4(config: HFConfig) -> ModelConfig:
    """Describes Granite 4, in which every layer has a dense MLP, beside its experts if the model has any."""
    if config.hidden_act != "silu":
        raise Unsupported("hidden_act")
    if not config.shared_intermediate_size:
        raise Unsupported("shared_intermediate_size")
    mamba = MambaConfig(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_expand * config.hidden_size // config.mamba_n_heads,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        step_limits=config.time_step_limit or (0, math.inf),
        conv_bias=config.mamba_conv_bias,
        bias=config.mamba_proj_bias,
    )
    moe = MoEConfig(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        files="stacked",  # the checkpoint has one tensor for all of a layer's experts, not one for each
    )
    stored_in_moe = {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    }
    stored_names = {f"block_sparse_moe.{name}": f"block_sparse_moe.{stored}" for name, stored in stored_in_moe.items()}
    names = {"recurrent": "mamba", "moe": "block_sparse_moe", "router": "router", "mlp": "shared_mlp"}
    names |= {"gate_up": "input_linear", "down": "output_linear"}
    model = llama_like(
        config,
        has_rope=config.position_embedding_type == "rope",
        other_layers={"linear_attention": mamba},
        biased=attention_biases(config),
        mlp=("gate_up",),
        names=names,
        stored_names=stored_names,
    )
    layer_moe = moe if moe.num_experts else None
    layers = tuple(replace(layer, moe=layer_moe, mlp_size=config.shared_intermediate_size) for layer in model.layers)
    return with_granite_scales(replace(model, layers=layers), config)


# In GGUF

_MAMBA_BIASES = "ssm_conv1d|ssm_dt"


def _describe_mamba(model: Conversion) -> MambaConfig:
    """Describes the Mamba-2 layers, and returns their config."""
    mark_attention_layers(model)
    mamba = mixer_of(model, MambaConfig)
    assert mamba
    require(tuple(mamba.step_limits) == (0, math.inf), "a time_step_limit")
    require(mamba.conv_bias, "no bias in its convolutions")
    describe_scan(
        model,
        heads=mamba.heads,
        head_dim=mamba.head_dim,
        groups=mamba.groups,
        state_size=mamba.state_size,
        taps=mamba.taps,
    )
    model.transform("ssm_[ad]", lambda values: values[:, None])
    model.transform("ssm_norm", lambda weight: weight.unflatten(0, (mamba.groups, -1)))
    return mamba


def _nemotron_h_in_gguf(model: Conversion) -> None:
    config = model.config

    def feed_forward_size(layer: LayerConfig) -> int:
        if layer.mixer:
            return 0
        return layer.moe.intermediate_size if layer.moe else config.intermediate_size

    architecture = "nemotron_h_moe" if config.has_experts else "nemotron_h"
    describe_decoder(model, architecture, ("relu2",))
    _describe_mamba(model)
    model.metadata["feed_forward_length"] = list(map(feed_forward_size, config.layers))
    if config.has_experts:
        moe = describe_scaled_experts(model)
        require(all(layer.mixer or layer.moe for layer in config.layers), "dense layers among those of experts")
        model.metadata |= {"expert_shared_count": 1, "moe_latent_size": moe.latent_size or 0}
    model.rename({"ffn_norm": "attn_norm"})
    model.allow_biases(f"{_MAMBA_BIASES}|ffn_(up|down)|exp_probs_b")


def _granite4_in_gguf(model: Conversion) -> None:
    config = model.config
    if config.has_scans:
        describe_decoder(model, "granitehybrid")
        mamba = _describe_mamba(model)
        require(mamba.heads * mamba.head_dim == 2 * config.hidden_size, "mamba_expand other than 2")
    else:
        describe_decoder(model, "granitemoe" if config.has_experts else "granite")
    describe_granite_scales(model)
    has_rope = any(layer.rope for layer in config.layers)
    model.metadata["rope.scaling.finetuned"] = has_rope  # Granite's switch for RoPE
    if has_rope:
        describe_rope(model)
        interleave_queries_and_keys(model)
    _describe_granite4_mlps(model)
    model.allow_biases(f"{_MAMBA_BIASES}|{ATTENTION}")


def _describe_granite4_mlps(model: Conversion) -> None:
    """Describes Granite 4's MLPs. In a model with experts, llama.cpp takes the dense MLP as a shared expert."""
    dense_size = model.config.layers[0].mlp_size or 0
    split_gate_and_up(model, suffix="")
    if not model.config.has_experts:
        model.metadata["feed_forward_length"] = dense_size
        return
    describe_softmax_experts(model)
    split_gate_and_up(model)
    model.metadata["expert_shared_feed_forward_length"] = dense_size
    model.rename({f"ffn_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")})


FAMILIES: Families = {
    "nemotron_h": Family(_nemotron_h, _nemotron_h_in_gguf),
    "granitemoehybrid": Family(_granite4, _granite4_in_gguf),
}
