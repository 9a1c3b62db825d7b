"""The GRPO objective and its variants.

A batch's examples are a step's episodes, with their rewards. Those of one prompt are called a group. An episode is
several sequences if its history was rewritten. A target is a token that the model wrote, and that is trained on.
A forest is a microbatch whose equal prefixes are merged into trees.
"""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood._config.methods import Grpo
from sapwood._config.scorers import title_of
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._forest import Array
from sapwood._kernels.logprobs import importance_ratios
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._objectives.base import (
    PREFERENCE_LR,
    ForestLoss,
    ForestScores,
    LogProbObjective,
    Needs,
    target_indices_in_batch,
)
from sapwood._verify.plain import PlainModel

_STD_EPSILON = 1e-4  # is added to the rewards' standard deviation, as in TRL
_CISPO_MAX_RATIO = 5.0
# A run that leaves one of these at its default has the identity of one from before they existed.
_ONLY_IF_SET = ("environment", "agent", "staleness", "refill", "server", "replay_experts")


class GRPO(LogProbObjective):
    """Trains on the model's own samples by their advantages, with the loss that `grpo.loss` names.

    Each target's weight already holds the whole step's normalizer, so leaving sequences out changes no other's weight.
    """

    settings: Grpo
    loss_offset = 1.0  # the terms may cancel to zero, so the gradient check adds this before it compares losses
    default_lr = PREFERENCE_LR

    @classmethod
    def needs(cls, settings: Grpo) -> Needs:
        return Needs(frozen_copy=bool(settings.beta))

    @classmethod
    def identity(cls, settings: Grpo) -> dict[str, Any]:
        """Returns the settings that decide the run's result, and so can't change on resuming."""
        decisive = settings.model_dump(mode="json", exclude={"rewards", "tools", "timeout"})
        for key in "environment", "agent":
            decisive[key] = title_of(decisive[key] or "")
        decisive["server"] = bool(settings.server)  # which may move
        decisive = {key: value for key, value in decisive.items() if value or key not in _ONLY_IF_SET}
        decisive["rewards"] = [[title, weight] for title, weight in sorted(settings.weights.items())]
        return {"grpo": decisive}

    @property
    def updates(self) -> int:
        return self.settings.iterations

    @property
    def _corrects_samples(self) -> bool:
        """Whether the samples come from other weights than those that train, or from ones that round otherwise."""
        if self.settings.staleness or self.settings.server:
            return True
        return self.context.policy.model.execution.weight_format.startswith("fp8")

    @property
    def _clip_range(self) -> tuple[float, float]:
        """The lowest and the highest ratio of new to old probabilities that still gets a gradient."""
        settings = self.settings
        low = 1 - settings.epsilon
        if settings.loss == "cispo":
            return low, settings.epsilon_high or _CISPO_MAX_RATIO
        epsilon_high = settings.epsilon_high or settings.epsilon
        return low, 1 + epsilon_high

    def prepare(self, batch: Batch) -> Batch:
        """Adds the sequences' advantages and weights, and the old and the reference log-probs if the loss reads them.

        An episode with no advantage is dropped, unless the KL term or the experts' load balancing needs it.
        """
        example_targets = np.array([example.targets for example in batch.examples], int)
        advantages = self._advantages(batch.extras["rewards"], self._groups(batch))
        weights = self._weights(example_targets, batch.extras["is_cut"])
        has_other_terms = bool(self.settings.beta or self.context.policy.model.load_balance)
        is_needed = (weights > 0) & ((advantages != 0) | has_other_terms)
        kept = replace(batch, examples=list(compress(batch.examples, is_needed)), extras={})
        sequence_counts = np.array([len(example.sequences()) for example in kept.examples], int)
        kept = kept.with_extras(
            advantages=np.repeat(advantages[is_needed], sequence_counts),
            weights=np.repeat(weights[is_needed], sequence_counts),
        )

        is_target_needed = np.repeat(is_needed, example_targets)
        if "sampled" in batch.extras and is_needed.any():  # or else there is no mismatch to measure
            kept = kept.with_extras(sampled=batch.extras["sampled"][is_target_needed])
        # Shifts are made-up offsets to the old and the reference log-probs. Only `move_off_start` adds any.
        shifts = batch.extras.get("shifts", np.zeros((2, batch.targets)))
        old_shifts, reference_shifts = shifts[:, is_target_needed]
        if self.updates > 1:
            kept = kept.with_extras(old=self.context.policy.target_log_probs(kept) + old_shifts)
        if self.settings.beta:
            assert self.context.frozen
            freely_routed = [replace(example, experts=()) for example in kept.examples]
            reference = self.context.frozen.target_log_probs(replace(kept, examples=freely_routed, is_training=False))
            kept = kept.with_extras(reference=reference + reference_shifts)
        return kept

    def has_signal(self, batch: Batch) -> bool:
        return bool(batch.extras["advantages"].any())

    def _groups(self, batch: Batch) -> Array:
        """Returns each episode's group, as [examples]. A batch that doesn't say has whole groups, one after another."""
        return batch.extras.get("groups", np.arange(len(batch.examples)) // self.settings.group_size)

    def _advantages(self, rewards: Array, groups: Array) -> Array:
        """Returns each episode's advantage within its group, as [examples]. One with no reward gets zero."""
        has_reward = ~np.isnan(rewards)
        advantages = np.zeros(len(rewards))
        for group in np.unique(groups[has_reward]):
            is_member = has_reward & (groups == group)
            members = rewards[is_member]
            if members.max() == members.min():
                continue
            advantages[is_member] = members - members.mean()
            if self.settings.scale_rewards != "none":
                scaled_by = members if self.settings.scale_rewards == "group" else rewards[has_reward]
                advantages[is_member] /= scaled_by.std(ddof=1) + _STD_EPSILON
        return advantages

    def _weights(self, targets: Array, is_cut: Array) -> Array:
        """Returns the weight in the loss of each episode's targets, given how many it has. All are [examples]."""
        is_masked = is_cut & self.settings.mask_truncated
        target_counts = ~is_masked * targets
        is_counted = target_counts > 0
        if self.settings.loss in ("dapo", "cispo"):  # a mean over the step's targets
            return is_counted / max(target_counts.sum(), 1)
        lengths = self.context.max_new_tokens if self.settings.loss == "dr_grpo" else target_counts.clip(1)
        return is_counted / (len(target_counts) * lengths)

    def normalizer(self, batch: Batch) -> int:
        return 1

    def loss(self, model: CausalLM, inputs: ModelInputs, batch: Batch, scale: float) -> ForestLoss:
        """Returns a microbatch's scaled loss: from `sums`, or by a faster way if it has one update and no other term.

        With one update on a batch, every ratio is one. So each target's weight is known before the forward pass, but
        for the correction that the head makes itself, and the logits are computed only once.
        """
        if self.updates > 1 or self.settings.beta or model.load_balance:
            return super().loss(model, inputs, batch, scale)
        sequence_weights = (batch.extras["advantages"] * batch.extras["weights"]).astype(np.float32)
        # Each of the forest's targets gets its sequence's weight, and `target_places` picks those on this device.
        weights = model.put(sequence_weights[inputs.forest.target_sequences])[inputs.target_places]
        sampled = None
        if self._corrects_samples and "sampled" in batch.extras:
            in_forest = batch.extras["sampled"][target_indices_in_batch(inputs.forest, batch)]
            sampled = model.put(in_forest.astype(np.float32))[inputs.target_places]
        weighted_inputs = replace(inputs, targets=inputs.targets._replace(weights=weights, sampled=sampled))
        log_probs, loss, _ = model(weighted_inputs, scale)
        # That loss has the right gradient. The value that is logged is the one that `sums` gives at ratios of one.
        local_log_probs = log_probs.detach()[inputs.target_places]
        if sampled is not None:
            weights = weights * importance_ratios(local_log_probs, sampled)
        if self.settings.loss == "cispo":
            weights = weights * local_log_probs
        logged_loss = -weights.sum() * scale
        # Metrics are summed over all ranks, and every tensor-parallel rank has this same value.
        metrics = {"loss": logged_loss / model.execution.tensor.size}
        if "sampled" in batch.extras:
            mismatch = _mismatch(ForestScores(model, inputs.forest, log_probs.detach(), batch), batch)
            metrics["sampler_mismatch"] = mismatch * scale / model.execution.forests.ranks
        return ForestLoss(loss, metrics)

    def sums(self, scores: ForestScores, batch: Batch) -> dict[str, Tensor]:
        """Returns a microbatch's weighted loss, and its shares of the clipped targets and the KL where those apply."""
        settings = self.settings
        log_probs = scores.log_probs
        low, high = self._clip_range
        advantages = scores.for_targets(batch.extras["advantages"])
        weights = scores.for_targets(batch.extras["weights"])

        old_log_probs = scores.select_targets(batch.extras["old"]) if self.updates > 1 else log_probs.detach()
        log_ratios = log_probs - old_log_probs
        ratios = scores.sequence_means(log_ratios).exp() if settings.loss == "gspo" else log_ratios.exp()
        if settings.loss == "cispo":
            losses = -ratios.detach().clamp(max=high) * advantages * log_probs
            is_clipped = ratios > high
        else:
            losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
            is_clipped = torch.where(advantages > 0, ratios > high, ratios < low)

        metrics = {}
        if "sampled" in batch.extras:
            metrics["sampler_mismatch"] = _mismatch(scores, batch)
            if self._corrects_samples:  # truncated importance sampling, token by token
                losses = losses * importance_ratios(old_log_probs, scores.select_targets(batch.extras["sampled"]))
        if self.updates > 1:
            metrics["clipped"] = is_clipped.sum() / max(batch.targets, 1)
        if settings.beta:
            reference_log_ratios = scores.select_targets(batch.extras["reference"]) - log_probs
            # The ratio to the old policy makes this estimate's gradient that of the KL.
            kl = (reference_log_ratios.exp() - reference_log_ratios - 1) * log_ratios.exp()
            losses = losses + settings.beta * kl
            metrics["kl"] = kl.sum() / max(batch.targets, 1)
        return {"loss": (losses * weights).sum()} | metrics

    def move_off_start(self, batch: Batch) -> Batch:
        """Adds made-up rewards for `verify`, which are never all equal, and shifts that make the model seem moved.

        `verify` checks a step's gradient against that of `plain_losses`. At step 0 the model equals the old policy and
        the reference, so without the shifts it would test neither the clipping, the KL term nor the correction.
        Some tokens also get other experts to replay than those that the routers would choose again.
        """
        batch = replace(batch, examples=list(map(_with_other_experts, batch.examples)))
        generator = np.random.default_rng(0)
        return batch.with_extras(
            shifts=generator.choice([-0.5, -0.1, 0.1, 0.4], (2, batch.targets)),  # of the old and reference log-probs
            rewards=generator.normal(size=len(batch.examples)),
            sampled=batch.extras["sampled"] + generator.choice([-1.5, -0.2, 0.3], batch.targets),
            is_cut=np.arange(len(batch.examples)) % 5 == 1,
        )

    def plain_losses(self, model: PlainModel, batch: Batch) -> Iterator[Tensor]:
        """Yields each sample's share of the loss as the papers write it.

        The old policy and the reference are both the model itself, shifted.
        """
        settings = self.settings
        rewards = batch.extras["rewards"].tolist()
        counted = [
            number for number, is_cut in enumerate(batch.extras["is_cut"]) if not (is_cut and settings.mask_truncated)
        ]
        targets = [example.targets for example in batch.examples]
        counted_targets = sum(targets[number] for number in counted)
        groups = self._groups(batch).tolist()
        shifts = torch.from_numpy(batch.extras["shifts"]).float().split(targets, dim=1)
        sampled = torch.from_numpy(batch.extras["sampled"]).float().split(targets)
        for number in counted:
            group = [reward for reward, its_group in zip(rewards, groups, strict=True) if its_group == groups[number]]
            advantage = rewards[number] - statistics.mean(group)  # zero in a group of one, which still has its KL
            if advantage and settings.scale_rewards == "group":
                advantage /= statistics.stdev(group) + 1e-4
            elif advantage and settings.scale_rewards == "batch":
                advantage /= statistics.stdev(rewards) + 1e-4

            sequences = batch.examples[number].sequences()
            old_shift, reference_shift = shifts[number]
            by_sequence = [
                model.log_probs(tokens, is_target, batch.temperature, experts)
                for (tokens, is_target), experts in zip_longest(sequences, batch.examples[number].experts)
            ]
            log_probs = torch.cat(by_sequence)
            has_old_policy = settings.iterations > 1
            token_ratios = (log_probs - log_probs.detach() - old_shift * has_old_policy).exp()
            ratio = token_ratios
            if settings.loss == "gspo":
                parts = token_ratios.split(list(map(len, by_sequence)))
                ratio = torch.cat([part.prod() ** (1 / len(part)) * torch.ones_like(part) for part in parts])

            if settings.loss == "cispo":
                gain = ratio.detach().clamp(max=settings.epsilon_high or 5) * advantage * log_probs
            elif advantage > 0:
                gain = ratio.clamp(max=1 + (settings.epsilon_high or settings.epsilon)) * advantage
            else:
                gain = ratio.clamp(min=1 - settings.epsilon) * advantage
            if self._corrects_samples:
                old_probs = (log_probs.detach() + old_shift * has_old_policy).exp()
                gain = gain * (old_probs / sampled[number].exp()).clamp(max=3)

            reference = log_probs
            if settings.beta:
                with torch.no_grad():
                    unshifted = [model.log_probs(*sequence, batch.temperature) for sequence in sequences]
                    reference = torch.cat(unshifted) + reference_shift
            reference_ratios = (reference - log_probs).exp()
            kl_penalty = settings.beta * token_ratios * (reference_ratios - reference_ratios.log() - 1)
            total = (kl_penalty - gain).sum()

            if settings.loss in ("dapo", "cispo"):
                yield total / counted_targets
            elif settings.loss == "dr_grpo":
                yield total / (len(rewards) * self.context.max_new_tokens)
            else:
                yield total / (len(rewards) * len(log_probs))


def _with_other_experts(example: Example) -> Example:
    """Returns an example in which every fourth token has the recorded experts of the token before it."""
    changed = tuple(experts.copy() for experts in example.experts)
    for experts in changed:
        experts[1::4] = experts[:-1:4]
    return replace(example, experts=changed)


def _mismatch(scores: ForestScores, batch: Batch) -> Tensor:
    """Returns a forest's share of the mean distance between the targets' log-probs now and when they were sampled."""
    now = scores.select_targets(batch.extras["old"]) if "old" in batch.extras else scores.log_probs.detach()
    return (now - scores.select_targets(batch.extras["sampled"])).abs().sum() / max(batch.targets, 1)
