"""Refuses settings and layouts that a model can't run with."""

from sapwood._config.values import Auto
from sapwood._errors import Refused
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.param_stats import ParamStats


def refuse_unsupported_settings(
    model: CausalLM,
    layout: ParallelDims,
    *,
    compile: bool | Auto,
    precision: str,
    lora_quantize: str,
    lora_dropout: float,
    mlp_chunk: int | str,
    attention: str,
) -> None:
    """Refuses the first setting that asks for a feature which the model lacks. The values are as the user gave them."""
    requirements = [
        ("parallel.tensor or parallel.context", layout.ranks_per_forest > 1, Feature.SHARDED_FORESTS),
        ("parallel.pipeline or parallel.expert", layout.pipeline * layout.expert > 1, Feature.DIVIDED_LAYERS),
        ("compile", compile is True, Feature.COMPILATION),
        ("fp8", precision.startswith("fp8"), Feature.LOW_BIT_PROJECTIONS),
        ("lora.quantize", lora_quantize != "none", Feature.NF4),
        ("lora.dropout", bool(lora_dropout), Feature.LORA_DROPOUT),
        ("memory.mlp_chunk", isinstance(mlp_chunk, int), Feature.CHUNKED_MLP),
        ("attention", attention != "auto", Feature.ATTENTION_KERNELS),
    ]
    for name, is_asked, feature in requirements:
        if is_asked and not model.supports(feature):
            raise Refused(f"{name} can't be used: {model.why_limited()}.")


def refuse_uneven_division(layout: ParallelDims, stats: ParamStats) -> None:
    """Refuses a layout with more pipeline stages than the model can fill, or that can't divide its experts."""
    config = stats.model.config
    if layout.stages > len(config.main_layers) + 1:
        raise Refused(
            f"parallel.pipeline and parallel.interleave make {layout.stages} stages, and the model's "
            f"{len(config.main_layers)} layers and head can fill only {len(config.main_layers) + 1}."
        )
    if layout.expert == 1:
        return
    if not config.has_experts:
        raise Refused("parallel.expert divides a model's experts, and this model has none.")
    if config.num_experts % layout.expert:
        raise Refused(f"parallel.expert must divide the model's {config.num_experts} experts, and is {layout.expert}.")
    for params in stats.kinds.values():
        if any(param.is_of_experts and param.shape[0] != config.num_experts for param in params):
            raise Refused("parallel.expert needs adapters on all of a layer's experts or on none. Change lora.targets.")
