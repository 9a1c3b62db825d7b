"""The preference objectives DPO, IPO and SimPO.

Each example is a pair. A batch's sequence 2n is the chosen reply of its nth pair, and 2n + 1 is the rejected one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._config.methods import Dpo
from sapwood._data.batching.batches import Batch
from sapwood._objectives.base import PREFERENCE_LR, ForestScores, LogProbObjective, Needs
from sapwood._verify.plain import PlainModel


class DPO(LogProbObjective):
    """Trains on preference pairs, with the loss that `dpo.loss` names.

    The reference model scores each pair once, before training, so only one model is ever in memory.
    """

    settings: Dpo
    takes_pairs = True
    default_lr = PREFERENCE_LR

    @classmethod
    def needs(cls, settings: Dpo) -> Needs:
        return Needs(reference_scores=settings.loss != "simpo", reference=settings.reference)

    @classmethod
    def identity(cls, settings: Dpo) -> dict[str, Any]:
        return {"dpo": settings.model_dump(exclude={"reference"})}

    def prepare(self, batch: Batch) -> Batch:
        """Adds the reference model's log-prob of each sequence, if the loss has a reference."""
        reference_scores = self.context.reference_scores
        if reference_scores is None:
            return batch
        shifts = batch.extras.get("reference_shifts", 0)  # only `move_off_start` adds any
        return batch.with_extras(reference=reference_scores.of(batch.examples) + shifts)

    def normalizer(self, batch: Batch) -> int:
        return len(batch.examples)

    def sums(self, scores: ForestScores, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss, the reward margin and the accuracy, each summed over a microbatch's pairs."""
        settings = self.settings
        log_probs = scores.sequence_log_probs
        log_ratios = log_probs
        if "reference" in batch.extras:
            log_ratios = log_probs - scores.select(batch.extras["reference"])
        margins = _chosen_minus_rejected(log_ratios)
        margins_per_token = _chosen_minus_rejected(log_ratios / scores.select(batch.sequence_targets))

        if settings.loss == "simpo":
            reward_margins = settings.beta * margins_per_token
            loss = -functional.logsigmoid(reward_margins - settings.target_margin).sum()
        elif settings.loss == "ipo":
            reward_margins = settings.beta * margins
            loss = (margins_per_token - 0.5 / settings.beta).square().sum()
        else:
            reward_margins = settings.beta * margins
            loss = -functional.logsigmoid(reward_margins).sum()

        if settings.sft_weight:  # this term is a mean over the chosen replies' tokens, and not over the pairs
            chosen_targets = int(batch.sequence_targets[::2].sum())
            loss = loss - settings.sft_weight * log_probs[::2].sum() * len(batch.examples) / chosen_targets
        return {"loss": loss, "reward_margin": reward_margins.sum(), "reward_accuracy": (reward_margins > 0).sum()}

    def move_off_start(self, batch: Batch) -> Batch:
        """Adds shifts to the reference's scores for `verify`, which give reward margins of up to 1.5.

        Without them, a model that is its own reference has reward margins of zero.
        """
        generator = np.random.default_rng(0)
        pairs = len(batch.examples)
        sizes = generator.uniform(0.5, 1.5, pairs)
        signs = generator.choice([-1, 1], pairs)
        gaps = sizes * signs / self.settings.beta
        shifts = np.outer(gaps, [0.5, -0.5])  # [pairs, 2]
        return batch.with_extras(reference_shifts=shifts.astype(np.float32).ravel())

    def plain_losses(self, model: PlainModel, batch: Batch) -> Iterator[Tensor]:
        """Yields each pair's share of the loss as the papers write it. The reference is the model itself, shifted."""
        settings = self.settings
        chosen_targets = 0
        for pair in batch.examples:
            _, is_target = pair.sequences()[0]
            chosen_targets += int(is_target.sum())

        for number, pair in enumerate(batch.examples):
            chosen, rejected = (model.log_probs(*sequence) for sequence in pair.sequences())
            if settings.loss == "simpo":
                log_odds = settings.beta * chosen.mean() - settings.beta * rejected.mean() - settings.target_margin
                loss = functional.softplus(-log_odds)
            else:
                with torch.no_grad():
                    reference = [model.log_probs(*sequence).sum() for sequence in pair.sequences()]
                shifts = batch.extras["reference_shifts"]
                chosen_ratio = chosen.sum() - reference[0] - shifts[2 * number]
                rejected_ratio = rejected.sum() - reference[1] - shifts[2 * number + 1]
                if settings.loss == "ipo":
                    margin = chosen_ratio / len(chosen) - rejected_ratio / len(rejected)
                    loss = (margin - 1 / (2 * settings.beta)) ** 2
                else:
                    loss = functional.softplus(settings.beta * rejected_ratio - settings.beta * chosen_ratio)
            yield loss / len(batch.examples) - settings.sft_weight * chosen.sum() / chosen_targets


def _chosen_minus_rejected(values: Tensor) -> Tensor:
    """Takes `values` as [sequences], and returns the difference within each pair as [pairs]."""
    return values[::2] - values[1::2]
