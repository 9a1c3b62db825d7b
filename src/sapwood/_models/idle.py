"""Knows the reasons for which a trainable weight may rightly get no gradient in a few steps."""

from collections.abc import Iterable

from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.factory import NamedModule
from sapwood._models.nn.routers import Router


def unexplained(model: CausalLM, names: Iterable[str]) -> list[str]:
    """Takes the names of weights that have had no gradient, and returns those for which no reason is known."""
    excused_prefixes = tuple(f"{name}." for name in _excused_modules(model))

    def has_a_reason(name: str) -> bool:
        if "trainable_tokens_delta" in name:  # an embedding has a gradient only for the tokens that it has met
            return not name.startswith("lm_head") and not model.config.tie_word_embeddings
        return name.startswith(excused_prefixes)

    return [name for name in names if not has_a_reason(name)]


def _excused_modules(model: CausalLM) -> list[str]:
    """Returns the names of the modules whose weights may rightly have had no gradient."""
    has_balancing_term = model.load_balance and not model.config.balances_by_bias
    excused = []
    for name, module in model.named_modules():
        if isinstance(module, StackedProjection) and module.is_partly_adapted:
            excused.append(name)  # the router may never have chosen the experts that have an adapter
        if isinstance(module, Router) and module.moe.top_k == 1 and module.moe.normalized and not has_balancing_term:
            excused.append(name)  # a lone expert's normalized weight is always one
        if isinstance(module, NamedModule) and module.gets_no_gradient:
            excused.append(name)
    if model.tower:
        # The first steps may have had no image, and a tower may have a last norm or a pooling head that nothing uses.
        excused.extend(model.tower.trained_modules)
    return excused
