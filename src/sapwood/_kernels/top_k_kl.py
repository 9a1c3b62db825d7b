"""Computes the KL from a distribution of which only the likeliest tokens were kept, and its gradient in the logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sapwood._kernels.divergence import sharded_log_softmax
from sapwood._kernels.logprobs import HeadConfig, Scores, Targets, capped_logits, log_probs

_MIN_PROBABILITY = 1e-30
_CHUNK_DIVISOR = 4  # a chunk's logits exist several times over in fp32, and must take no more room than cross-entropy's


@dataclass(frozen=True)
class TopKDivergence:
    """KL(base || model) at each target, over the base's top k tokens and one bucket for all the others.

    Its methods return minus each target's KL where the head's own return its log-prob.
    """

    top_tokens: Tensor  # [targets, k]
    top_probs: Tensor  # [targets, k] the base's

    def from_hidden(self, hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig) -> Scores:
        """Takes the place of `logprobs.log_probs`, and works through the targets in chunks as that does."""
        hidden = hidden.index_select(0, targets.rows)
        targets = targets._replace(rows=torch.arange(len(hidden), device=hidden.device))
        head = replace(head, instead=self._score_chunk, chunk=max(head.chunk // _CHUNK_DIVISOR, 1))
        return log_probs(hidden, weight, targets, head)

    def from_logits(self, logits: Tensor, weights: Tensor) -> Scores:
        """Returns the scores and their weighted loss, given whole `logits`, [targets, vocab_size], in fp32."""
        kl, grad = self._kl_and_gradient(slice(None), logits.detach(), HeadConfig())
        carrier = (logits * grad).sum(1)  # which has the KL's gradient, though not its value
        return Scores(-kl, (weights * (kl + (carrier - carrier.detach()))).sum())

    def _score_chunk(
        self,
        chunk: slice,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        weights: Tensor | None,
        head: HeadConfig,
    ) -> tuple[Tensor, Tensor | None]:
        """Takes the place of `logprobs.score_chunk`, where each target has a row of its own."""
        logits = capped_logits(hidden, weight, head.cap)
        kl, grad = self._kl_and_gradient(chunk, logits, head)
        scores = kl.new_zeros(len(rows))
        scores[chunk] = -kl
        if weights is None:
            return scores, None
        grad.mul_(weights[chunk, None])
        if head.cap:
            grad.mul_(1 - (logits / head.cap).square())
        return scores, grad.to(hidden.dtype)

    def _kl_and_gradient(self, chunk: slice, logits: Tensor, head: HeadConfig) -> tuple[Tensor, Tensor]:
        """Returns the KL of a chunk of the targets, and its gradient in this device's shard of their logits."""
        base_probs = self.top_probs[chunk]
        base_rest = (1 - base_probs.sum(1)).clamp(min=0)
        shard_size = logits.shape[1]
        columns = self.top_tokens[chunk] - head.first_token
        is_local = (columns >= 0) & (columns < shard_size)
        columns = columns.clamp(0, shard_size - 1)

        all_log_probs = sharded_log_softmax(logits, 1, head)
        top_log_probs = head.reduce(torch.where(is_local, all_log_probs.gather(1, columns), 0), "sum")
        probs = all_log_probs.exp_()
        local_top_probs = probs.gather(1, columns) * is_local
        # The rest is summed, since one minus the top's sum loses all its digits where the model is sure of itself.
        rest_probs = probs.scatter_add_(1, columns, -local_top_probs)
        rest = head.reduce(rest_probs.sum(1), "sum").clamp(min=_MIN_PROBABILITY)

        top_kl = (torch.xlogy(base_probs, base_probs) - base_probs * top_log_probs).sum(1)
        rest_kl = torch.xlogy(base_rest, base_rest / rest)
        grad = rest_probs.mul_((1 - base_rest / rest)[:, None])
        grad.scatter_add_(1, columns, local_top_probs - base_probs * is_local)
        return top_kl + rest_kl, grad
