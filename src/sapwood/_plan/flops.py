"""Useful FLOPs, by arithmetic: no weight gradient for frozen weights, no recomputation, a shared node once."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from sapwood._forest import Forest
from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.layers import Projection


@dataclass(frozen=True)
class Flops:
    """Forward and backward together."""

    per_node: int
    per_predicting_node: int  # the last block after attention, and the head
    per_key: dict[float, int]  # for each key that a query sees, by the layers' window

    @classmethod
    def of(cls, model: Model) -> "Flops":
        shape, trains_all = model.shape, model.trains_all
        head = 2 * shape.vocabulary * shape.width * (2 + trains_all)
        per_key, attention = Counter[float](), shape.heads * shape.head_width
        if not isinstance(model, Decoder):  # all that is known of it is its matrices
            matrices = [weight for block in model.blocks for weight in block.parameters() if weight.ndim > 1]
            per_node = sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in matrices)
            return cls(per_node, head, {math.inf: 12 * attention * len(shape.layers)})
        per_node = per_predicting_node = 0
        flows = model.embeddings[0].weight.requires_grad or bool(model.embeddings[0].new_rows)  # a gradient is needed
        for block, layer in zip(model.blocks, shape.layers, strict=True):
            (qkv, out, _), (widening, narrowing, copies) = (sublayer.used for sublayer in block.sublayers)
            for index, (stage, times) in enumerate([(qkv, 1), ([out], 1), (widening, copies), ([narrowing], copies)]):
                flops = times * sum(_projection(projection, flows) for projection in stage)
                if index == 2 and layer.experts:
                    flops += 2 * layer.experts.count * shape.width * (1 + flows + trains_all)
                flows = flows or any(projection.rank for projection in stage)
                if index and block is model.blocks[-1]:
                    per_predicting_node += flops
                else:
                    per_node += flops
                if not index:
                    per_key[layer.window or math.inf] += (12 if flows else 4) * attention
        return cls(per_node, per_predicting_node + head, dict(per_key))

    def of_forest(self, forest: Forest) -> int:
        depths = forest.positions[: forest.computed] + 1
        attention = sum(cost * int(depths.clip(max=window).sum()) for window, cost in self.per_key.items())
        predicting = len(np.unique(forest.target_nodes[forest.target_weights != 0]))
        return forest.computed * self.per_node + predicting * self.per_predicting_node + attention

    def per_token(self, length: int) -> float:
        """In sequences of this length that share nothing and are trained throughout."""
        depths = np.arange(1, length + 1)
        attention = sum(cost * float(depths.clip(max=window).mean()) for window, cost in self.per_key.items())
        return self.per_node + self.per_predicting_node + attention

    @property
    def key_cost(self) -> float:
        """Of one more key for a query, relative to the rest of a node's work."""
        return self.per_key.get(math.inf, 0) / (self.per_node + self.per_predicting_node)


def _projection(projection: Projection, flows: bool) -> int:
    base = projection.inputs * projection.outputs * (1 + flows + projection.weight.requires_grad)
    return 2 * (base + projection.rank * (projection.inputs * (2 + flows) + 3 * projection.outputs))
