"""Computes the targets' log-probs a chunk of rows at a time, so that a whole microbatch's logits never exist at once.

A target is a token that is trained on or scored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._kernels import cpu
from sapwood._kernels.compiling import unaliased
from sapwood._kernels.matmul import add_transposed_matmul, matmul

MAX_IMPORTANCE_RATIO = 3.0  # at which the correction for another sampler is truncated, as in TRL


class Targets(NamedTuple):
    """The tokens to be predicted."""

    rows: Tensor  # [targets] the row of `hidden` that predicts each; rows may repeat
    tokens: Tensor  # [targets]
    weights: Tensor | None = None  # [targets]
    temperature: float = 1.0
    # [targets] their log-probs under another sampler. The gradient's weights are then times `importance_ratios`.
    sampled: Tensor | None = None


class Scores(NamedTuple):
    """The log-probs and the loss that the language-model head returns."""

    log_probs: Tensor  # [targets]; carries the gradient when no weights were given
    loss: Tensor  # minus the weighted sum of the log-probs; carries the gradient when weights were given


@dataclass(frozen=True)
class HeadConfig:
    """The settings of the language-model head's kernel."""

    chunk: int = 512  # rows at a time
    cap: float = 0.0  # logits are soft-capped to plus and minus this; zero for no cap
    first_token: int = 0  # the first token of this device's shard, where the vocabulary is sharded
    all_reduce: Callable[[Tensor, str], Tensor] | None = None  # takes the "max" or "sum" over the vocabulary's shards
    compiled: Callable[..., Any] | None = None  # `score_chunk`, compiled
    instead: Callable[..., Any] | None = None  # replaces `score_chunk`, and takes the chunk's slice of the rows first

    def reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """Returns the "max" or "sum" of the tensor over the vocabulary's shards, or the tensor if there are none."""
        return tensor if self.all_reduce is None else self.all_reduce(tensor, operation)


HeadFunction = Callable[[Tensor, Tensor, Targets, HeadConfig], Scores]  # the signature of `log_probs`


def log_probs(hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig) -> Scores:
    """Returns the targets' log-probs and their loss. hidden: [rows, hidden_size]; weight: [vocab_size, hidden_size].

    Given the targets' weights, the gradient is formed here, while each chunk's logits are at hand. Without them, the
    logits are computed again in the backward pass.
    """
    if targets.temperature != 1:
        hidden = hidden / targets.temperature
        head = replace(head, cap=head.cap / targets.temperature)
    if targets.weights is not None and torch.is_grad_enabled():
        return Scores(*_Weighted.apply(hidden, weight, targets, head))
    target_log_probs = _Unweighted.apply(hidden, weight, targets, head)
    weights = 1 if targets.weights is None else targets.weights
    loss = -(target_log_probs.detach() * weights).sum()
    return Scores(target_log_probs, loss)


def importance_ratios(target_log_probs: Tensor, sampled: Tensor) -> Tensor:
    """Returns the truncated ratios of the targets' probabilities to those that they were sampled with."""
    return (target_log_probs.detach() - sampled).exp().clamp(max=MAX_IMPORTANCE_RATIO)


def score_chunk(
    hidden: Tensor,
    weight: Tensor,
    rows: Tensor,
    tokens: Tensor,
    weights: Tensor | None,
    head: HeadConfig,
    sampled: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probs of this chunk's targets, zero for the others, and the loss's gradient in the logits.

    The gradient is None without `weights`. `rows` count from the chunk's start. Masks stand in for selection, so that
    no shape depends on the data.
    """
    if cpu.takes(hidden) and not head.cap and head.all_reduce is None:
        from sapwood._kernels.cpu import softmax

        logits = matmul(hidden, weight)
        if weights is not None and sampled is not None:
            weights = weights * importance_ratios(softmax.log_probs(logits, rows, tokens, None), sampled)
        target_log_probs = softmax.log_probs(logits, rows, tokens, weights)
        if weights is None:
            return target_log_probs, None
        return target_log_probs, logits  # which the kernel has overwritten with their gradient

    in_chunk = (rows >= 0) & (rows < len(hidden))
    columns = tokens - head.first_token
    is_local = in_chunk & (columns >= 0) & (columns < len(weight))  # in this chunk and in this shard of the vocabulary
    rows = rows.clamp(0, len(hidden) - 1)
    columns = columns.clamp(0, len(weight) - 1)

    logits = matmul(hidden, weight).float()
    cap_derivative = None
    if head.cap:
        cap_derivative = logits.div_(head.cap).tanh_().square().neg_().add_(1)
        logits.mul_(head.cap)
    logits.sub_(head.reduce(logits.amax(1, keepdim=True), "max"))
    target_logits = torch.where(is_local, logits[rows, columns], 0)
    sums = head.reduce(torch.cat([logits.exp_().sum(1), target_logits]), "sum")  # one all-reduce for both
    sum_exp = sums[: len(hidden)]
    target_logits = sums[len(hidden) :]
    target_log_probs = torch.where(in_chunk, target_logits - sum_exp.log()[rows], 0)
    if weights is None:
        return target_log_probs, None

    if sampled is not None:
        weights = weights * importance_ratios(target_log_probs, sampled)
    row_weights = torch.zeros_like(sum_exp).index_add_(0, rows, weights * in_chunk)
    grad = logits.mul_((row_weights / sum_exp)[:, None])
    grad.view(-1).index_add_(0, rows * len(weight) + columns, -weights * is_local)
    if cap_derivative is not None:
        grad = grad.mul_(cap_derivative)
    return target_log_probs, grad.to(hidden.dtype)


def _score_all_chunks(
    hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig, train_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the log-probs and, given the targets' weights, the loss's gradients in `hidden` and `weight`.

    With no rows the gradients are zeros and not None, for the other ranks' sake.
    """
    target_log_probs = hidden.new_zeros(len(targets.rows), dtype=torch.float32)
    grad_hidden = None if targets.weights is None else torch.empty_like(hidden)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if train_weight else None
    hidden = hidden.detach()
    weight = weight.detach().to(hidden.dtype)
    num_chunks = max(-(-len(hidden) // head.chunk), 1)
    size = max(-(-len(hidden) // num_chunks), 1)
    for start in range(0, len(hidden), size):
        chunk = hidden[start : start + size]
        score: Callable[..., Any]
        if head.instead:
            score = partial(head.instead, slice(start, start + size))
        elif head.compiled:
            score = head.compiled
        else:
            score = score_chunk
        arguments: list[Any] = [chunk, weight, targets.rows - start, targets.tokens, targets.weights, head]
        if targets.sampled is not None:
            arguments.append(targets.sampled)
        chunk_log_probs, grad = score(*arguments)
        target_log_probs += chunk_log_probs
        if grad is not None and grad_hidden is not None:
            grad_hidden[start : start + size] = matmul(grad, weight.T)
        if grad is not None and grad_weight is not None:
            add_transposed_matmul(grad_weight, grad, chunk)
        del grad  # before the next chunk's logits are made
    return target_log_probs, grad_hidden, grad_weight


class _Weighted(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig) -> tuple[Tensor, Tensor]:
        assert targets.weights is not None
        target_log_probs, *ctx.gradients = _score_all_chunks(hidden, weight, targets, head, ctx.needs_input_grad[1])
        ctx.mark_non_differentiable(target_log_probs)
        return target_log_probs, unaliased(-(target_log_probs * targets.weights).sum())

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        ctx.gradients = None
        if grad_hidden is not None:
            grad_hidden = grad_hidden.mul_(grad)
        if grad_weight is not None:
            grad_weight = grad_weight.mul_(grad)
        return grad_hidden, grad_weight, None, None


class _Unweighted(torch.autograd.Function):
    """Computes the logits again in the backward pass, where the incoming gradient gives the targets' weights."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, head: HeadConfig) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.targets = targets
        ctx.head = head
        unweighted = targets._replace(weights=None)
        target_log_probs, _, _ = _score_all_chunks(hidden, weight, unweighted, head, train_weight=False)
        return unaliased(target_log_probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        weighted = ctx.targets._replace(weights=-grad, sampled=None)
        _, grad_hidden, grad_weight = _score_all_chunks(hidden, weight, weighted, ctx.head, ctx.needs_input_grad[1])
        return grad_hidden, grad_weight, None, None


def capped_logits(hidden: Tensor, weight: Tensor, cap: float) -> Tensor:
    """Returns the logits, [rows, vocab_size] in fp32, soft-capped unless `cap` is 0."""
    return soft_capped(matmul(hidden, weight).float(), cap)


def soft_capped(logits: Tensor, cap: float) -> Tensor:
    """Soft-caps the logits in place unless `cap` is 0, and returns them."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits
