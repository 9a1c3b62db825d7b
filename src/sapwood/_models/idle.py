"""The reasons for which a trainable weight may rightly get no gradient in a few steps."""

import re
from collections.abc import Iterable

from sapwood._models.causal_lm import CausalLM
from sapwood._models.moe import MoE

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(.*)")


def unexplained(model: CausalLM, names: Iterable[str]) -> list[str]:
    """Of the named weights, which have had no gradient, those for which no reason is known."""
    idle = dict.fromkeys(names)

    def has_a_reason(name: str) -> bool:
        if "trainable_tokens_delta" in name:  # an embedding has a gradient only for the tokens that it has met
            return not name.startswith("lm_head") and not model.config.tie_word_embeddings
        if expert := _EXPERT.fullmatch(name):  # the router may have passed this one over, but not all of them
            experts = range(len(list(model.get_submodule(expert[1]).children())))
            return not all(f"{expert[1]}.{number}.{expert[2]}" in idle for number in experts)
        owner = model.get_submodule(name.rpartition(".")[0].rpartition(".")[0])
        if isinstance(owner, MoE):  # a lone expert's normalized weight is always one
            return owner.moe.top_k == 1 and owner.moe.normalized and not model.load_balance
        return False

    return [name for name in idle if not has_a_reason(name)]
