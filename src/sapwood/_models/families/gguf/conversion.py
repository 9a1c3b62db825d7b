"""Holds a model as llama.cpp takes it: its metadata, and how each of its tensors comes from one of ours.

No weights are read here. Each GGUF tensor has a recipe, which the writer applies when it comes to that tensor.
"""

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


def require(condition: object, feature: str) -> None:
    """Refuses the export unless the condition holds. `feature` names what the model then has, and llama.cpp lacks."""
    if not condition:
        raise Refused(f"llama.cpp can't run this model with {feature}. Use --format hf.")


@dataclass(frozen=True)
class Recipe:
    """How to make a GGUF tensor: the name of one of our tensors, and the steps to apply to it.

    The steps also run on the meta device, to give the shape.
    """

    source: str
    steps: tuple[Transform, ...] = ()

    def then(self, step: Transform) -> "Recipe":
        """Returns this recipe with one more step at its end."""
        return replace(self, steps=(*self.steps, step))

    def apply(self, values: Tensor) -> Tensor:
        """Returns the GGUF tensor, given the values of the source tensor."""
        for step in self.steps:
            values = step(values)
        return values


@dataclass
class Conversion:
    """The metadata and tensor recipes of one GGUF file, which the function for the model's family fills in.

    The methods name a module as GGUF does, without its `blk.N.` prefix, and act on that module in every block.
    """

    config: ModelConfig
    rope_parameters: Mapping[str, Any]  # as in transformers
    context: int  # the context length, in tokens
    tensors: dict[str, Recipe]  # by GGUF name
    architecture: str = ""
    metadata: Metadata = field(default_factory=dict)  # the keys lack the architecture's prefix
    constants: dict[str, Tensor] = field(default_factory=dict)  # tensors that come from the config

    def rename(self, modules: Mapping[str, str]) -> None:
        """Renames modules. `modules` maps each old name to its new one."""
        self.tensors = {_renamed(name, modules): recipe for name, recipe in self.tensors.items()}

    def transform(self, modules: str, step: Transform) -> None:
        """Adds a step to the weights and the biases of the modules that match the regular expression `modules`."""
        for name in self._names_in(modules):
            self.tensors[name] = self.tensors[name].then(step)

    def split(self, module: str, parts: Mapping[str, Transform]) -> None:
        """Replaces a module with the modules in `parts`, each of which its transform takes from the whole tensor."""
        for name in self._names_in(module):
            whole = self.tensors.pop(name)
            for part, step in parts.items():
                self.tensors[_renamed(name, {module: part})] = whole.then(step)

    def allow_biases(self, modules: str = "") -> None:
        """Refuses a bias that llama.cpp wouldn't add. `modules` is a regular expression for those that it would."""
        allowed = set(self._names_in(modules))
        for name, recipe in self.tensors.items():
            require(name in allowed or not name.endswith(".bias"), f"the bias {recipe.source}")

    def untie_head(self) -> None:
        """Stores a tied head as a copy of the embedding, for an architecture that has no tied head in llama.cpp."""
        self.tensors.setdefault("output.weight", self.tensors["token_embd.weight"])

    def _names_in(self, modules: str) -> list[str]:
        """Returns the names of the tensors whose module matches the regular expression `modules`."""
        names = []
        for name in self.tensors:
            _, module, _ = _split_name(name)
            if re.fullmatch(modules, module):
                names.append(name)
        return names


def _split_name(name: str) -> tuple[str, ...]:
    """Splits a GGUF name such as `blk.0.attn_q.weight` into its block, its module and its suffix."""
    match = _NAME.fullmatch(name)
    assert match
    return match.groups("")


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    block, module, suffix = _split_name(name)
    return block + modules.get(module, module) + suffix
