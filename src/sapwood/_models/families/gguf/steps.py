"""Holds the steps that several architectures share in describing a model to llama.cpp.

Each `describe_` function adds to the GGUF metadata and tensor recipes in a `Conversion`, and refuses a model that
llama.cpp would compute differently.
"""

from collections.abc import Collection, Sequence
from typing import TypeVar

from sapwood._models.config import MoEConfig
from sapwood._models.families.gguf.conversion import Conversion, require

Mixer = TypeVar("Mixer")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")
ATTENTION = "attn_(q|k|v|output)"
_GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}


def describe_decoder(model: Conversion, architecture: str, activations: Collection[str] = ("silu",)) -> None:
    """Sets the architecture's name, and the sizes that every architecture reads.

    `activations` are transformers' names for the one activation that llama.cpp has built in for it.
    """
    config = model.config
    require(config.activation in activations, f"the activation {config.activation}")
    model.architecture = architecture
    epsilon_key = "attention.layer_norm_epsilon" if config.norm.centres else "attention.layer_norm_rms_epsilon"
    model.metadata |= {
        "context_length": model.context,
        "vocab_size": config.vocab_size,
        "block_count": len(config.layers),
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        epsilon_key: float(config.norm.eps),
    }
    if config.norm.offset:
        model.transform("(?!ssm_).*norm", lambda weight: weight + config.norm.offset)


def window_of(model: Conversion) -> int | None:
    """Returns the size of the first sliding window in the model, or None if no layer has one."""
    return next((layer.window for layer in model.config.layers if layer.window), None)


def stay_within_window(model: Conversion) -> None:
    """Limits the context to the sliding window, for an architecture that has none and so is right only within it."""
    window = window_of(model)
    model.metadata["context_length"] = min(window, model.context) if window else model.context


def describe_window(model: Conversion) -> None:
    """Adds the sliding window, for an architecture in which every so many layers have none."""
    if window := window_of(model):
        period = period_of([layer.window is None for layer in model.config.layers])
        model.metadata |= {"attention.sliding_window": window, "attention.sliding_window_pattern": period}


def period_of(is_full: Sequence[bool]) -> int:
    """Returns n if every nth layer, and no other, has full attention. Refuses any other pattern."""
    require(any(is_full), "no layer of full attention")
    period = is_full.index(True) + 1
    regular = [(layer_index + 1) % period == 0 for layer_index in range(len(is_full))]
    require(list(is_full) == regular, "full attention at uneven intervals")
    return period


def mixer_of(model: Conversion, kind: type[Mixer]) -> Mixer | None:
    """Returns the config of the first token mixer (attention, recurrence or convolution) of this kind, if any."""
    return next((layer.mixer for layer in model.config.layers if isinstance(layer.mixer, kind)), None)


def experts_of(model: Conversion) -> MoEConfig | None:
    """Returns the config of the first mixture-of-experts layer, or None if the model is dense."""
    return next((layer.moe for layer in model.config.layers if layer.moe), None)


def describe_experts(model: Conversion) -> MoEConfig:
    """Adds the number and the sizes of the experts, and returns their config."""
    moe = experts_of(model)
    require(moe, "no layer of experts")
    assert moe
    model.metadata |= {
        "expert_count": moe.num_experts,
        "expert_used_count": moe.top_k,
        "expert_feed_forward_length": moe.intermediate_size,
    }
    if moe.shared_size:
        model.metadata["expert_shared_feed_forward_length"] = moe.shared_size
    return moe


def describe_softmax_experts(model: Conversion) -> MoEConfig:
    """Describes experts with a softmax router, which every layer must have, and returns their config."""
    moe = describe_experts(model)
    require(all(layer.moe for layer in model.config.layers), "dense layers among those of experts")
    require(moe.normalized, "norm_topk_prob off")
    return moe


def describe_scaled_experts(model: Conversion, has_shared: bool = True) -> MoEConfig:
    """Describes experts whose router's function, scale and groups are in the metadata, and returns their config."""
    moe = describe_experts(model)
    require(moe.shared_size or not has_shared, "no shared expert")
    model.metadata |= {
        "expert_gating_func": _GATING_FUNCTIONS[moe.router],
        "expert_weights_norm": moe.normalized,
        "expert_weights_scale": float(moe.scale),
    }
    groups, groups_used = moe.groups
    if groups_used < groups:
        model.metadata |= {"expert_group_count": groups, "expert_group_used_count": groups_used}
    return moe


def split_gate_and_up(model: Conversion, suffix: str = "_exps") -> None:
    """Splits a fused gate and up projection into its halves: the experts', or with no `suffix` the dense MLP's."""
    model.split(
        f"ffn_gate_up{suffix}",
        {
            f"ffn_gate{suffix}": lambda fused: fused.chunk(2, dim=-2)[0],
            f"ffn_up{suffix}": lambda fused: fused.chunk(2, dim=-2)[1],
        },
    )


def describe_scan(model: Conversion, *, heads: int, head_dim: int, groups: int, state_size: int, taps: int) -> None:
    """Describes the recurrent layers of Mamba-2 or of gated DeltaNet. `taps` is the convolution's kernel size."""
    model.metadata |= {
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "ssm.group_count": groups,
        "ssm.state_size": state_size,
        "ssm.conv_kernel": taps,
    }
    model.transform("ssm_a", lambda a_log: -a_log.exp())
    model.transform("ssm_conv1d", lambda values: values.squeeze(1) if values.dim() == 3 else values)


def mark_attention_layers(model: Conversion) -> None:
    """Lists each layer's number of key heads. llama.cpp knows a layer without attention by its having none."""
    config = model.config
    require(any(layer.attends for layer in config.layers), "no layer of attention")
    require(any(layer.is_recurrent for layer in config.layers), "no recurrent layer")
    kv_heads = [config.num_kv_heads if layer.attends else 0 for layer in config.layers]
    model.metadata["attention.head_count_kv"] = kv_heads
