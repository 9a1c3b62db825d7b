"""Gives adapters to the experts of a transformers class, and finds what share of them a token goes through."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from sapwood._models.config import ExpertFiles
from sapwood._models.nn.experts import StackedProjection, run_experts
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.formats import WeightShape
from sapwood._models.nn.lora import adapter_for

# The families' names for the number of a layer's experts, and for the number that each token goes through.
_NUM_EXPERTS_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_top_k", "moe_topk", "top_k")
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class AdaptedExperts(nn.Module):
    """Experts that can have LoRA adapters, in place of a module with transformers' usual interface for experts."""

    def __init__(self, hf_experts: Any, path: str, factory: ModuleFactory) -> None:
        super().__init__()
        execution = factory.execution
        activation = hf_experts._apply_gate if hf_experts.has_gate else hf_experts.act_fn  # noqa: SLF001
        self._activate = partial(activation)  # wrapped, so that a module isn't registered as a child
        self._execution = execution
        files: ExpertFiles = "transposed" if hf_experts.is_transposed else "stacked"
        up_name = "gate_up_proj" if hf_experts.has_gate else "up_proj"
        for name in (up_name, "down_proj"):
            weight = getattr(hf_experts, name)
            if hf_experts.is_transposed:
                weight = weight.mT
            num_experts, outputs, inputs = weight.shape
            adapter = adapter_for(f"{path}.{name}", factory.lora, execution.lora_in_place, num_experts)
            storage = factory.storage(WeightShape(inputs, outputs, is_stack=True))
            stack = StackedProjection(num_experts, inputs, outputs, hf_experts.has_bias, files, adapter, storage)
            self.add_module(name, stack)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns the weighted sum of each token's experts' outputs.

        hidden_states: [tokens, hidden_size]; top_k_index, top_k_weights: [tokens, top_k].
        """
        stacks: Any = list(self.children())
        return run_experts(
            hidden_states,
            top_k_weights,
            top_k_index,
            stacks,
            lambda parts: self._activate(*parts),
            None,
            self._execution,
        )


def modules_in(blocks: list[Any]) -> set[nn.Module]:
    """Returns the blocks and all their submodules."""
    modules: set[nn.Module] = set()
    for block in blocks:
        modules.update(block.modules())
    return modules


def has_usual_experts_interface(path: str, module: nn.Module) -> bool:
    """Returns whether the module is a layer's experts, called with the hidden states and each token's routing."""
    return path.rpartition(".")[2] == "experts" and hasattr(module, "has_gate")


def _is_only_projections(hf_experts: nn.Module) -> bool:
    """Returns whether the experts have no norm, nor any other weight, that `AdaptedExperts` would leave out."""
    has_other_weights = any(name.removesuffix("_bias") not in _PROJECTIONS for name, _ in hf_experts.named_parameters())
    return not has_other_weights and not getattr(hf_experts, "has_post_expert_norm", False)


def adapt_experts(hf_model: nn.Module, blocks: list[Any], factory: ModuleFactory) -> None:
    """Replaces each of the blocks' modules of experts that LoRA targets with `AdaptedExperts`."""
    in_blocks = modules_in(blocks)
    for path, module in list(hf_model.named_modules()):
        if module in in_blocks and has_usual_experts_interface(path, module) and _is_only_projections(module):
            replacement = AdaptedExperts(module, path, factory)
            if any(stack.rank for stack in replacement.children()):
                hf_model.set_submodule(path, replacement)


def active_share(config: Any) -> float:
    """Returns the share of a layer's experts that one token goes through, which is 1 for a dense model."""
    num_experts = _first_int_field(config, _NUM_EXPERTS_FIELDS)
    top_k = _first_int_field(config, _TOP_K_FIELDS)
    return top_k / num_experts if num_experts and top_k else 1.0


def _first_int_field(config: Any, names: tuple[str, ...]) -> int | None:
    """Returns the first of these fields that is a nonzero integer, in the config or else in its `ffn_config`."""
    for section in (config, getattr(config, "ffn_config", None)):
        for name in names:
            value = getattr(section, name, None)
            if isinstance(value, int) and value:
                return value
    return None


def is_of_experts(name: str, weight: Tensor) -> bool:
    """Returns whether a block's weight belongs to its routed experts, going by its name and its shape."""
    return ".experts." in name or (weight.ndim == 3 and "conv" not in name)
