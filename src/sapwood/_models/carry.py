"""What goes from one layer to the next, and so from one pipeline stage to the next."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from sapwood._models.config import ModelConfig


class Carry(NamedTuple):
    """The hidden states, and whatever else the layers that are still to come will need."""

    hidden: Tensor  # [nodes, hidden_size]
    per_layer_inputs: Mapping[int, Tensor] = {}  # by layer
    keys_and_values: Mapping[int, tuple[Tensor, ...]] = {}  # by the layer that gave them
    routing: Tensor | None = None  # [nodes, 2, experts] summed over the layers so far, for the load-balancing term
    image_features: Mapping[int, Tensor] = {}  # [nodes, hidden_size] by the layer after which they are added

    @property
    def tensors(self) -> list[Tensor]:
        by_layer = [self.per_layer_inputs[number] for number in sorted(self.per_layer_inputs)]
        shared = [one for number in sorted(self.keys_and_values) for one in self.keys_and_values[number]]
        features = [self.image_features[number] for number in sorted(self.image_features)]
        return [self.hidden, *by_layer, *shared, *features, *([] if self.routing is None else [self.routing])]


def giver_for(config: ModelConfig, taker: int) -> int:
    """The layer whose keys and values this one takes."""
    window = config.layers[taker].window
    return max(number for number, one in enumerate(config.layers[:taker]) if one.gives_keys and one.window == window)


def givers_before(config: ModelConfig, start: int) -> set[int]:
    """The earlier layers whose keys and values are taken from this one on."""
    takers = (number for number in range(start, len(config.layers)) if config.layers[number].takes_keys)
    return {giver for taker in takers if (giver := giver_for(config, taker)) < start}
