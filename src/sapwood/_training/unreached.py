"""Reports trainable tensors that get no gradient at all in a run's first steps."""

from collections.abc import Collection

from sapwood._console import count, warn
from sapwood._models.causal_lm import CausalLM
from sapwood._models.idle import unexplained

STEPS = 3  # LoRA's A has none in the first, while B is zero


class Unreached:
    """Watches the first steps, and warns once."""

    def __init__(self, model: CausalLM) -> None:
        self._model, self._steps = model, 0
        self._names = [name for name, weight in model.named_parameters() if weight.requires_grad]

    @property
    def is_watching(self) -> bool:
        return self._steps < STEPS

    def note(self, reached: Collection[str]) -> None:
        """After a step that had targets and changed the weights."""
        self._names = [name for name in self._names if name not in reached]
        self._steps += 1
        if self._steps == STEPS and (names := unexplained(self._model, self._names)):
            warn(
                f"{count(len(names), 'trainable tensor')} got no gradient in the first {STEPS} steps: "
                f"{names[0]}{' and others' if names[1:] else ''}. `sapwood verify` shows whether that is right."
            )
