"""Defines what the trainer asks of an objective, and the base classes from which objectives are written.

A batch is split into microbatches called forests, in which sequences are packed with their equal prefixes merged.
A target is a token whose log-prob the model computes. A batch's loss is a sum over its forests, divided once by the
whole batch's normalizer, so it doesn't depend on the split.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from sapwood._data.batching.batches import Batch
from sapwood._forest import Array, Forest
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._parallel.pipeline import Pipeline
from sapwood._verify.plain import PlainModel


class ForestLoss(NamedTuple):
    """The loss and the metrics of one forest, both already multiplied by the `scale` that `Loss.loss` is given."""

    loss: Tensor  # from which the backward pass starts
    metrics: dict[str, Tensor]  # summed over all forests and ranks, each is the batch's mean; "loss" is among them


class DefaultLR(NamedTuple):
    """The learning rates of `optimizer.lr=auto` for a pretrained model, before division by its `hidden_size`."""

    lora: float
    all_weights: float


PREFERENCE_LR = DefaultLR(lora=0.15, all_weights=0.01)


class Runner(Protocol):
    """What an objective may ask of a model in its layout, outside a training pass. Every rank makes the same calls."""

    model: CausalLM
    pipeline: Pipeline

    def score(self, batch: Batch) -> Array:
        """Returns the summed log-prob of each sequence's targets, as [sequences]."""

    def target_log_probs(self, batch: Batch) -> Array:
        """Returns the log-prob of each target, as [targets] in the batch's order."""


class Needs(NamedTuple):
    """The models that an objective needs besides the one that trains."""

    frozen_copy: bool = False  # the model as the run started, in memory throughout
    teacher: str | None = None  # another model, in memory throughout, which runs every forest too
    reference_scores: bool = False  # a reference model's log-probs, which are found once before training
    reference: str | None = None  # that reference, if it isn't the model as the run started


@dataclass(frozen=True)
class Context:
    """The models and scores that an objective works with. It has whatever the objective's `Needs` ask for."""

    policy: Runner  # the model that trains
    frozen: Runner | None = None  # the frozen copy, or the teacher
    reference_scores: ReferenceScores | None = None
    max_new_tokens: int = 0  # the limit of a reply that is sampled in training
    added_term: "AddedTerm | None" = None  # which any objective's steps have besides its own loss


class Loss(ABC):
    """A loss that a `ModelRunner` can compute on a batch, for a gradient or for an evaluation."""

    @property
    def teacher(self) -> Pipeline | None:
        """A second model that runs every forest too, and gets it as `inputs.for_teacher`."""
        return None

    @property
    def added_term(self) -> "AddedTerm | None":
        """A second loss, whose gradient each step adds to this one's. Evaluations leave it out."""
        return None

    def prepare(self, batch: Batch) -> Batch:
        """Adds the extras that `loss` reads. It is called once for each batch, before any of its forests runs."""
        return batch

    @abstractmethod
    def normalizer(self, batch: Batch) -> float:
        """Returns what the batch's summed loss is divided by, such as its targets or its examples."""

    @abstractmethod
    def loss(self, model: CausalLM, inputs: ModelInputs, batch: Batch, scale: float) -> ForestLoss:
        """Runs one of the batch's forests forward, and returns its loss. `scale` is loss scale / normalizer."""


class AddedTerm(Loss):
    """A loss that has examples and a normalizer of its own, and that joins any objective's steps."""

    @abstractmethod
    def batch_for(self, step: int) -> Batch:
        """Returns the term's examples for a step."""


class Objective(Loss):
    """A training method. Most are easiest to write as a `LogProbObjective`.

    Its class attributes and class methods are read before any model is loaded, to check and plan the run.
    """

    takes_pairs: ClassVar[bool] = False  # whether its examples are preference pairs
    takes_labels: ClassVar[bool] = False  # whether its examples are each desirable or not
    default_lr: ClassVar[DefaultLR] = DefaultLR(lora=0.6, all_weights=0.06)
    logit_copies: ClassVar[int] = 1  # that it holds of each chunk of logits, for planning memory
    loss_offset: ClassVar[float] = 0.0  # the size of its terms, if they cancel and leave no loss to compare with

    def __init__(self, context: Context, settings: Any = None) -> None:
        """`settings` is the objective's own section of the config, if it has one."""
        self.context = context
        self.settings = settings

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        """Returns the other models that the objective needs under these settings."""
        return Needs()

    @classmethod
    def identity(cls, settings: Any) -> dict[str, Any] | None:
        """Returns the settings that decide the result, and that can't change on resuming. None leaves just its name."""
        return None

    @property
    def added_term(self) -> AddedTerm | None:
        return self.context.added_term

    @property
    def updates(self) -> int:
        """How many times the weights are updated on each batch."""
        return 1

    def has_signal(self, batch: Batch) -> bool:
        """Returns whether a prepared batch has anything to teach."""
        return True

    def move_off_start(self, batch: Batch) -> Batch:
        """Returns a batch for `verify`, with extras that take it away from any special case at a run's start."""
        return batch

    @abstractmethod
    def plain_losses(self, model: PlainModel, batch: Batch) -> Iterator[Tensor]:
        """Yields terms that add up to the batch's mean loss, for `verify`. They share no code with `loss`."""


class ForestScores:
    """One forest's log-probs, whole on every rank that works on it. Its sequences are in the batch's order.

    In the shapes below, [targets] and [sequences] count those of the forest, unless they are said to be the batch's.
    """

    def __init__(self, model: CausalLM, forest: Forest, local_log_probs: Tensor, batch: Batch) -> None:
        self._model = model
        self._forest = forest
        self._local_log_probs = local_log_probs
        self._batch = batch
        self.sequences: Array = np.sort(forest.sequence_ids)  # [sequences] their numbers in the batch

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-prob of each target, as [targets]."""
        return self._sum_over_ranks(self._local_log_probs)

    @cached_property
    def sequence_log_probs(self) -> Tensor:
        """The summed log-prob of each sequence's targets, as [sequences]."""
        local_sums = sum_by_sequence(self._model, self._forest, self._local_log_probs)
        return self._sum_over_ranks(local_sums)

    def in_batch_order(self) -> Tensor:
        """Returns the log-probs as [targets], ordered sequence by sequence as they are in the batch."""
        log_probs = self.log_probs
        order = np.argsort(target_indices_in_batch(self._forest, self._batch))
        return log_probs[self._model.put(order)]

    def select(self, values: Array) -> Tensor:
        """Takes a value for each of the batch's sequences, and returns this forest's, as [sequences].

        The result is in fp32 on the device, as are those of `for_targets` and `select_targets`.
        """
        return self._model.put(values[self.sequences].astype(np.float32))

    def for_targets(self, values: Array) -> Tensor:
        """Takes a value for each of the batch's sequences, and returns that of each target's sequence, as [targets]."""
        return self._model.put(values[self._forest.target_sequences].astype(np.float32))

    def select_targets(self, values: Array) -> Tensor:
        """Takes a value for each of the batch's targets, and returns this forest's, as [targets]."""
        indices = target_indices_in_batch(self._forest, self._batch)
        return self._model.put(values[indices].astype(np.float32))

    def by_sequence(self, values: Tensor) -> Tensor:
        """Sums `values`, [targets], over each sequence, and returns [sequences]."""
        return sum_by_sequence(self._model, self._forest, values)

    def sequence_means(self, values: Tensor) -> Tensor:
        """Returns `values`, [targets], with each one replaced by the mean over its sequence."""
        sequence_indices = self._model.put(np.searchsorted(self.sequences, self._forest.target_sequences))
        sums = self.by_sequence(values)[sequence_indices]
        return sums / self.for_targets(self._batch.sequence_targets)

    def _sum_over_ranks(self, local_values: Tensor) -> Tensor:
        """Returns the sum over the ranks that share the forest. Its gradient goes to this rank's part."""
        total = self._model.execution.forests.sum_over_targets(local_values)
        return local_values + (total - local_values.detach())


class LogProbObjective(Objective):
    """An objective whose loss is a function of the targets' log-probs.

    A subclass writes that function as `sums`. Scaling, parallel layouts and load balancing are handled here.
    """

    @abstractmethod
    def sums(self, scores: ForestScores, batch: Batch) -> dict[str, Tensor]:
        """Returns the forest's summed "loss", and the sum of any other metric. The forest may be empty."""

    def loss(self, model: CausalLM, inputs: ModelInputs, batch: Batch, scale: float) -> ForestLoss:
        """Runs a forest forward, and returns its scaled `sums`, with the experts' load-balancing loss if it has one."""
        output = model(inputs)
        scores = ForestScores(model, inputs.forest, output.log_probs, batch)
        sums = self.sums(scores, batch)
        loss = sums["loss"]
        ranks = model.execution.forests.ranks  # that share the forest, and each have its whole sums
        metrics = {name: total.detach().float() / ranks for name, total in sums.items()}
        if output.load_balance is not None:  # a mean over targets, whatever the objective's normalizer
            balance = output.load_balance * self.normalizer(batch) / max(batch.targets, 1)
            loss = loss + model.load_balance * balance
            metrics["load_balance"] = balance.detach()
        return ForestLoss(loss * scale, {name: value * scale for name, value in metrics.items()})


def sum_by_sequence(model: CausalLM, forest: Forest, values: Tensor) -> Tensor:
    """Sums a forest's `values`, [targets], over each sequence, and returns [sequences] in the batch's order."""
    sequence_indices = np.searchsorted(np.sort(forest.sequence_ids), forest.target_sequences)
    zeros = values.new_zeros(len(forest.sequence_ids))
    return zeros.index_add(0, model.put(sequence_indices), values)


def target_indices_in_batch(forest: Forest, batch: Batch) -> Array:
    """Returns the index of each of a forest's targets among the batch's targets, as [targets]."""
    sequences = forest.target_sequences
    _, starts_in_forest, sequence_indices = np.unique(sequences, return_index=True, return_inverse=True)
    starts_in_batch = np.cumsum(batch.sequence_targets) - batch.sequence_targets
    return starts_in_batch[sequences] + np.arange(len(sequences)) - starts_in_forest[sequence_indices]
