"""What the architectures' descriptions share."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from sapwood._export.gguf.conversion import Conversion, require
from sapwood._models.config import MoEConfig

Architectures = dict[str, Callable[[Conversion], None]]
Mixer = TypeVar("Mixer")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")
ATTENTION = "attn_(q|k|v|output)"
_SIGMOID_GATING = 2


def describe_decoder(model: Conversion, architecture: str, activations: Collection[str] = ("silu",)) -> None:
    """The sizes that every architecture reads. `activations` are the names of the one that it has built in."""
    config = model.config
    require(config.activation in activations, f"the activation {config.activation}")
    model.architecture = architecture
    epsilon = "attention.layer_norm_epsilon" if config.norm.centres else "attention.layer_norm_rms_epsilon"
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
        epsilon: float(config.norm.eps),
    }
    if config.norm.offset:
        model.transform("(?!ssm_).*norm", lambda weight: weight + config.norm.offset)


def window_of(model: Conversion) -> int | None:
    return next((layer.window for layer in model.config.layers if layer.window), None)


def stay_within_window(model: Conversion) -> None:
    """For an architecture without a sliding window, which is right only within one."""
    model.metadata["context_length"] = min(window_of(model) or model.context, model.context)


def describe_window(model: Conversion) -> None:
    """For an architecture in which every so many layers have no window."""
    if window := window_of(model):
        period = period_of([layer.window is None for layer in model.config.layers])
        model.metadata |= {"attention.sliding_window": window, "attention.sliding_window_pattern": period}


def period_of(is_full: Sequence[bool]) -> int:
    """How many layers go to each one of full attention, which is the last of them."""
    require(any(is_full), "no layer of full attention")
    period = is_full.index(True) + 1
    regular = [(number + 1) % period == 0 for number in range(len(is_full))]
    require(list(is_full) == regular, "full attention at uneven intervals")
    return period


def mixer_of(model: Conversion, kind: type[Mixer]) -> Mixer | None:
    return next((layer.mixer for layer in model.config.layers if isinstance(layer.mixer, kind)), None)


def experts_of(model: Conversion) -> MoEConfig | None:
    return next((layer.moe for layer in model.config.layers if layer.moe), None)


def describe_experts(model: Conversion) -> MoEConfig:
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
    moe = describe_experts(model)
    require(all(layer.moe for layer in model.config.layers), "dense layers among those of experts")
    require(moe.normalized, "norm_topk_prob off")
    return moe


def describe_sigmoid_experts(model: Conversion) -> MoEConfig:
    moe = describe_experts(model)
    require(moe.shared_size, "no shared expert")
    model.metadata |= {
        "expert_gating_func": _SIGMOID_GATING,
        "expert_weights_norm": moe.normalized,
        "expert_weights_scale": float(moe.scale),
    }
    groups, chosen = moe.groups
    if chosen < groups:
        model.metadata |= {"expert_group_count": groups, "expert_group_used_count": chosen}
    return moe


def split_gate_and_up(model: Conversion, suffix: str = "_exps") -> None:
    model.split(
        f"ffn_gate_up{suffix}",
        {
            f"ffn_gate{suffix}": lambda both: both.chunk(2, dim=-2)[0],
            f"ffn_up{suffix}": lambda both: both.chunk(2, dim=-2)[1],
        },
    )


def describe_scan(model: Conversion, *, heads: int, head_dim: int, groups: int, state_size: int, taps: int) -> None:
    """Of Mamba-2 or of gated DeltaNet."""
    model.metadata |= {
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "ssm.group_count": groups,
        "ssm.state_size": state_size,
        "ssm.conv_kernel": taps,
    }
    model.transform("ssm_a", lambda logarithm: -logarithm.exp())
    model.transform("ssm_conv1d", lambda values: values.squeeze(1) if values.dim() == 3 else values)
