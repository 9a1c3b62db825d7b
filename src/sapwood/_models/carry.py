"""Defines the "carry": the tensors that go from one layer to the next, and so from one pipeline stage to the next."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from sapwood._models.config import ModelConfig


class Carry(NamedTuple):
    """The hidden states, and whatever else the layers that are still to come will need."""

    hidden: Tensor  # [nodes, hidden_size], or all the residual streams side by side
    per_layer_inputs: Mapping[int, Tensor] = {}  # Gemma 4's per-layer embeddings or Qwen4's n-gram ones, by layer
    keys_and_values: Mapping[int, tuple[Tensor, ...]] = {}  # those that later layers reuse, by the layer that made them
    routing: Tensor | None = None  # [nodes, 2, experts] summed over the layers so far, for the load-balancing term
    image_features: Mapping[int, Tensor] = {}  # [nodes, hidden_size] by the layer after which they are added

    @property
    def tensors(self) -> list[Tensor]:
        """Returns all of the carry's tensors, in a fixed order."""
        tensors = [self.hidden]
        for layer in sorted(self.per_layer_inputs):
            tensors.append(self.per_layer_inputs[layer])
        for layer in sorted(self.keys_and_values):
            tensors.extend(self.keys_and_values[layer])
        for layer in sorted(self.image_features):
            tensors.append(self.image_features[layer])
        if self.routing is not None:
            tensors.append(self.routing)
        return tensors


def kv_source_layer(config: ModelConfig, layer_number: int) -> int:
    """Returns the number of the earlier layer whose keys and values the given layer reuses."""
    window = config.layers[layer_number].window
    earlier_layers = enumerate(config.layers[:layer_number])
    return max(number for number, layer in earlier_layers if layer.gives_keys and layer.window == window)


def kv_sources_before(config: ModelConfig, start: int) -> set[int]:
    """Returns the layers before `start` whose keys and values are reused by layer `start` or by a later one."""
    sources = set()
    for number in range(start, len(config.layers)):
        if config.layers[number].takes_keys:
            source = kv_source_layer(config, number)
            if source < start:
                sources.add(source)
    return sources
