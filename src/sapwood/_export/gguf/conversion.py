"""A model as llama.cpp takes it: its metadata, and how each of its tensors comes from one of ours."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from sapwood._errors import Refused
from sapwood._models.config import ModelConfig

Transform = Callable[[Tensor], Tensor]
Metadata = dict[str, bool | int | float | str | list[int] | list[bool]]
_NAME = re.compile(r"(?P<block>blk\.\d+\.)?(?P<module>.+?)(?P<suffix>\.weight|\.bias|\.scale)?")


def require(condition: object, lack: str) -> None:
    """`lack` names what the model has if the condition fails."""
    if not condition:
        raise Refused(f"llama.cpp can't run this model with {lack}. Use --format hf.")


@dataclass(frozen=True)
class Recipe:
    """One of our tensors, and what is done to it. The steps also run on the meta device, to give the shape."""

    source: str
    steps: tuple[Transform, ...] = ()

    def then(self, step: Transform) -> "Recipe":
        return replace(self, steps=(*self.steps, step))

    def apply(self, values: Tensor) -> Tensor:
        for step in self.steps:
            values = step(values)
        return values


@dataclass
class Conversion:
    """What an architecture's description fills in. A module is named as in GGUF, and stands for that of every block."""

    config: ModelConfig
    rope_parameters: Mapping[str, Any]  # as in transformers
    context: int
    tensors: dict[str, Recipe]
    architecture: str = ""
    metadata: Metadata = field(default_factory=dict)  # the keys lack the architecture's prefix
    constants: dict[str, Tensor] = field(default_factory=dict)  # tensors that come from the config

    def rename(self, modules: Mapping[str, str]) -> None:
        self.tensors = {_renamed(name, modules): recipe for name, recipe in self.tensors.items()}

    def transform(self, modules: str, step: Transform) -> None:
        """Of weights and biases alike. `modules` is a pattern."""
        for name in self._names_in(modules):
            self.tensors[name] = self.tensors[name].then(step)

    def split(self, module: str, parts: Mapping[str, Transform]) -> None:
        """Puts `parts` in the module's place, each taken from the whole by its transform."""
        for name in self._names_in(module):
            whole = self.tensors.pop(name)
            for part, step in parts.items():
                self.tensors[_renamed(name, {module: part})] = whole.then(step)

    def allow_biases(self, modules: str = "") -> None:
        """Refuses a bias that llama.cpp wouldn't add. `modules` is a pattern for those that it would."""
        allowed = set(self._names_in(modules))
        for name, recipe in self.tensors.items():
            require(name in allowed or not name.endswith(".bias"), f"the bias {recipe.source}")

    def untie_head(self) -> None:
        """For an architecture that has no tied head."""
        self.tensors.setdefault("output.weight", self.tensors["token_embd.weight"])

    def _names_in(self, modules: str) -> list[str]:
        return [name for name in self.tensors if re.fullmatch(modules, _parts(name)[1])]


def _parts(name: str) -> tuple[str, ...]:
    found = _NAME.fullmatch(name)
    assert found
    return found.groups("")


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    block, module, suffix = _parts(name)
    return block + modules.get(module, module) + suffix
