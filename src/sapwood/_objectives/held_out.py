"""Keeps the logits of a scoring head for `sapwood eval`, as its loss runs through `ModelRunner.evaluate`.

A forest is a microbatch whose equal prefixes are merged into trees.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sapwood._data.batching.batches import Batch
from sapwood._forest import Array
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._models.nn.score_head import recording_logits
from sapwood._objectives.base import ForestLoss, Loss


class WithLogits(Loss):
    """Wraps a scoring head's loss, and keeps each sequence's logits as it goes. It works on one device only."""

    def __init__(self, inner: Loss) -> None:
        self._inner = inner
        self._logits_by_batch: list[dict[int, Array]] = []  # for each batch, by the sequence's number

    @property
    def logits(self) -> Array:
        """The logits of all the batches so far, in their order, as [sequences, labels]."""
        rows: list[Array] = []
        for batch_logits in self._logits_by_batch:
            rows.extend(batch_logits[number] for number in sorted(batch_logits))
        return np.stack(rows)

    def prepare(self, batch: Batch) -> Batch:
        self._logits_by_batch.append({})
        return self._inner.prepare(batch)

    def normalizer(self, batch: Batch) -> float:
        return self._inner.normalizer(batch)

    def loss(self, model: CausalLM, inputs: ModelInputs, batch: Batch, scale: float) -> ForestLoss:
        """Returns the wrapped loss of a microbatch, and records the logits that the head gives."""

        def record(logits: Tensor) -> None:
            rows = logits.to("cpu", torch.float64).numpy()
            self._logits_by_batch[-1].update(zip(inputs.forest.target_sequences.tolist(), rows, strict=True))

        return self._inner.loss(model, replace(inputs, head_function=recording_logits(record)), batch, scale)
