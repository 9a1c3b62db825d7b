"""Reports trainable tensors that get no gradient at all in a run's first steps."""

import re
from collections.abc import Collection, Iterable

from sapwood._console import count, warn
from sapwood._model.blocks import Mixture
from sapwood._model.interface import Model

STEPS = 3  # LoRA's A has none in the first, while B is zero
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(.*)")


class Unreached:
    def __init__(self, model: Model) -> None:
        self._model, self._steps = model, 0
        self._names = [name for name, weight in model.named_parameters() if weight.requires_grad]

    @property
    def is_watching(self) -> bool:
        return self._steps < STEPS

    def note(self, reached: Collection[str]) -> None:
        """After a step that had targets and changed the weights."""
        self._names = [name for name in self._names if name not in reached]
        self._steps += 1
        if self._steps == STEPS and (names := _unexplained(self._model, self._names)):
            warn(
                f"{count(len(names), 'trainable tensor')} got no gradient in the first {STEPS} steps: "
                f"{names[0]}{' and others' if names[1:] else ''}. `sapwood verify` shows whether that is right."
            )


def _unexplained(model: Model, names: Iterable[str]) -> list[str]:
    idle = dict.fromkeys(names)

    def has_a_reason(name: str) -> bool:
        if "trainable_tokens_delta" in name:  # an embedding has a gradient only for the tokens that it has met
            return not name.startswith("lm_head") and not model.shape.tied
        if expert := _EXPERT.fullmatch(name):  # the router may have passed this one over, but not all of them
            experts = range(len(list(model.get_submodule(expert[1]).children())))
            return not all(f"{expert[1]}.{number}.{expert[2]}" in idle for number in experts)
        owner = model.get_submodule(name.rpartition(".")[0].rpartition(".")[0])
        if isinstance(owner, Mixture):  # a lone expert's normalized weight is always one
            return owner.active == 1 and owner.router.experts.normalized and not model.balance
        return False

    return [name for name in idle if not has_a_reason(name)]
