"""The `retain` term: the KL from the base model on general chats, which is added to any objective's loss."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sapwood._data.batching.batches import Batch
from sapwood._forest import Array
from sapwood._hashing import seed_of
from sapwood._kernels.top_k_kl import TopKDivergence
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._objectives.base import AddedTerm, ForestLoss, target_indices_in_batch
from sapwood._runs.general_chats import BaseChat
from sapwood._verify.plain import PlainModel

CHATS_PER_STEP = 2
METRIC = "retain_kl"


def batch_of(chats: Sequence[BaseChat], step: int = 0) -> Batch:
    """Returns a batch of chats, with the base's distribution at each target. It trains if it is given a step."""
    extras = {
        "top_tokens": np.concatenate([chat.top_tokens for chat in chats]),
        "top_probs": np.concatenate([chat.top_probs for chat in chats]),
    }
    return Batch(step, [chat.example for chat in chats], extras=extras, is_training=step > 0)


def with_kl_head(batch: Batch, model: CausalLM, inputs: ModelInputs) -> ModelInputs:
    """Returns a microbatch's inputs, changed so that the model gives minus each target's KL as its log-prob."""
    indices = target_indices_in_batch(inputs.forest, batch)

    def of_local_targets(values: Array) -> Tensor:
        return model.put(values[indices]).index_select(0, inputs.target_places)

    top_tokens = of_local_targets(batch.extras["top_tokens"]).long()
    divergence = TopKDivergence(top_tokens, of_local_targets(batch.extras["top_probs"]))
    return replace(inputs, head_function=divergence.from_hidden, logits_function=divergence.from_logits)


class Retain(AddedTerm):
    """The mean KL over the reply tokens of a step's chats, times a weight. The KL is logged without the weight."""

    def __init__(self, chats: Sequence[BaseChat], weight: float, seed: int) -> None:
        self.weight = weight
        self._chats = chats
        self._seed = seed

    def batch_for(self, step: int) -> Batch:
        """Returns a step's chats. Steps go through all the chats in passes, each of which has an order of its own."""
        first = (step - 1) * CHATS_PER_STEP
        return batch_of([self._chat_at(first + offset) for offset in range(CHATS_PER_STEP)], step)

    def _chat_at(self, position: int) -> BaseChat:
        epoch, place = divmod(position, len(self._chats))
        order = sorted(range(len(self._chats)), key=lambda number: seed_of(self._seed, epoch, number))
        return self._chats[order[place]]

    def normalizer(self, batch: Batch) -> int:
        return batch.targets

    def loss(self, model: CausalLM, inputs: ModelInputs, batch: Batch, scale: float) -> ForestLoss:
        """Runs a microbatch of chats forward, and returns its scaled and weighted KL."""
        output = model(with_kl_head(batch, model, inputs), scale * self.weight)
        kl = output.loss.detach() / self.weight / model.execution.tensor.size  # tensor ranks score the same targets
        return ForestLoss(output.loss, {METRIC: kl})

    def plain_losses(self, model: PlainModel, step: int) -> Iterator[Tensor]:
        """Yields each chat's share of a step's weighted term, from whole logits, for `verify`."""
        batch = self.batch_for(step)
        top_tokens = torch.from_numpy(batch.extras["top_tokens"]).long().split(batch.sequence_targets.tolist())
        top_probs = torch.from_numpy(batch.extras["top_probs"]).double().split(batch.sequence_targets.tolist())
        for example, tokens, base_probs in zip(batch.examples, top_tokens, top_probs, strict=True):
            ((sequence, is_target),) = example.sequences()
            probs = model.logits_without_balancing(sequence, is_target).double().softmax(1)
            rest = probs.scatter(1, tokens, 0.0).sum(1, keepdim=True).clamp(min=1e-30)
            base_rest = (1 - base_probs.sum(1, keepdim=True)).clamp(min=0)
            buckets = torch.cat([probs.gather(1, tokens), rest], 1)
            base_buckets = torch.cat([base_probs, base_rest], 1)
            kl = torch.nn.functional.kl_div(buckets.log(), base_buckets, reduction="sum")
            yield self.weight * kl.float() / batch.targets
