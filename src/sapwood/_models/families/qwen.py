"""Describes the Qwen families, from Qwen2 to Qwen3.5."""

from collections.abc import Callable
from dataclasses import replace

from sapwood._models.config import DeltaNetConfig, ExpertFiles, ModelConfig, MoEConfig, NormConfig
from sapwood._models.families.common import Families, attention_biases, llama_like, with_experts
from sapwood._models.families.hf_config import HFConfig, Unsupported

_MTP_LAYERS = r"mtp\..*"  # the tensors of the multi-token prediction (MTP) layers


def _qwen2(config: HFConfig) -> ModelConfig:
    return llama_like(config, window=config.sliding_window, biased=("qkv",))


def _qwen3(config: HFConfig) -> ModelConfig:
    """Describes Qwen3, and the language model of Qwen3-VL, whose three RoPE positions are all the same for text."""
    window = getattr(config, "sliding_window", None)
    return llama_like(config, window=window, biased=attention_biases(config), qk_norm="head")


def _sparse_layers(config: HFConfig) -> Callable[[int], bool]:
    """Returns a function that says whether the layer of a given number has experts."""
    dense_layers = config.mlp_only_layers or ()
    sparse_step = config.decoder_sparse_step

    def is_sparse(number: int) -> bool:
        return bool(config.num_experts) and number not in dense_layers and (number + 1) % sparse_step == 0

    return is_sparse


def _qwen3_moe(config: HFConfig) -> ModelConfig:
    moe = MoEConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=config.norm_topk_prob,
        projections=("gate", "up"),
    )
    return with_experts(_qwen3(config), moe, _sparse_layers(config))


def _qwen3_5(config: HFConfig, fused: bool = False) -> ModelConfig:
    """Describes Qwen3.5, which mixes gated attention with Gated DeltaNet. Qwen3-Next has `fused` projections there."""
    if config.hidden_act != "silu":
        raise Unsupported("hidden_act")
    delta_net = DeltaNetConfig(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        fused=fused,
    )
    return llama_like(
        config,
        partial_rope=True,
        other_layers={"linear_attention": delta_net},
        intermediate_size=getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        norm=NormConfig(config.rms_norm_eps, offset=1.0),
        biased=attention_biases(config),
        qk_norm="head",
        gated_attention=True,
        names={"recurrent": "linear_attn", "shared_experts": "shared_expert"},
        carried=(_MTP_LAYERS, r"model\.visual\..*"),  # not trained, and exported as they came
    )


def _moe_with_shared_expert(config: HFConfig, normalized: bool, files: ExpertFiles) -> MoEConfig:
    return MoEConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalized=normalized,
        files=files,
        shared_size=config.shared_expert_intermediate_size,
        gates_shared=True,
    )


def _qwen3_5_moe(config: HFConfig) -> ModelConfig:
    model = _qwen3_5(config)
    moe = _moe_with_shared_expert(config, normalized=True, files="either")
    return with_experts(model, moe)


def _qwen3_next(config: HFConfig) -> ModelConfig:
    model = replace(_qwen3_5(config, fused=True), carried=(_MTP_LAYERS,))
    moe = _moe_with_shared_expert(config, normalized=config.norm_topk_prob, files="apart")
    return with_experts(model, moe, _sparse_layers(config))


FAMILIES: Families = {
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_vl_text": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe,
}
