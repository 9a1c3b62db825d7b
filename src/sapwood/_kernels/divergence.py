"""Distillation's loss over the whole vocabulary, for one chunk of rows, with its gradient in the student's logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.logprobs import HeadConfig, capped_logits


@dataclass(frozen=True)
class Divergence:
    """It stands in for `score_chunk`, and gives minus each target's loss where that gives its log-prob."""

    teacher_hidden: Tensor  # [rows, teacher's hidden_size]
    teacher_weight: Tensor  # this device's rows of it
    teacher_cap: float
    beta: float
    temperature: float
    sft_weight: float

    def __call__(
        self,
        chunk: slice,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        weights: Tensor | None,
        head: HeadConfig,
    ) -> tuple[Tensor, Tensor | None]:
        """Rows that pad one model's table beyond the other's are left out."""
        in_chunk, rows = (rows >= 0) & (rows < len(hidden)), rows.clamp(0, len(hidden) - 1)
        shared = min(len(weight), len(self.teacher_weight))
        logits = capped_logits(hidden, weight[:shared], head.cap)
        teacher = capped_logits(self.teacher_hidden[chunk], self.teacher_weight[:shared], self.teacher_cap)
        student = _log_softmax(logits, self.temperature, head)
        by_row, grad = self._divergence(student, _log_softmax(teacher, self.temperature, head), head)
        losses = by_row[rows]

        columns = tokens - head.first_token
        here, columns = in_chunk & (columns >= 0) & (columns < shared), columns.clamp(0, shared - 1)
        if self.sft_weight:
            plain = student if self.temperature == 1 else _log_softmax(logits, 1, head)
            losses = losses - self.sft_weight * head.reduce(torch.where(here, plain[rows, columns], 0), "sum")
            grad.add_(plain.exp(), alpha=self.sft_weight)
        found = torch.where(in_chunk, -losses, 0)
        if weights is None:
            return found, None

        grad.mul_(torch.zeros_like(by_row).index_add_(0, rows, weights * in_chunk)[:, None])
        grad.view(-1).index_add_(0, rows * shared + columns, -self.sft_weight * weights * here)
        if head.cap:
            grad.mul_(1 - (logits / head.cap).square())
        grad = grad.to(hidden.dtype)
        return found, grad if shared == len(weight) else functional.pad(grad, (0, len(weight) - shared))

    def _divergence(self, student: Tensor, teacher: Tensor, head: HeadConfig) -> tuple[Tensor, Tensor]:
        """From both models' log-probs: each row's loss, and its gradient in the student's logits."""

        def summed(terms: Tensor) -> Tensor:
            return head.reduce(terms.sum(1), "sum")

        beta, probabilities = self.beta, student.exp()
        if beta == 0:
            wanted = teacher.exp()
            return summed(teacher.sub_(student).mul_(wanted)), probabilities.sub_(wanted).div_(self.temperature)
        mixture = teacher if beta == 1 else torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        terms = (student - mixture).mul_(probabilities)
        loss, share = summed(terms), 1 if beta == 1 else 1 - beta
        grad = terms.addcmul_(probabilities, loss[:, None], value=-1).mul_(share / self.temperature)
        return (loss if beta == 1 else share * loss + beta * summed((teacher - mixture).mul_(teacher.exp()))), grad


def _log_softmax(logits: Tensor, temperature: float, head: HeadConfig) -> Tensor:
    logits = logits if temperature == 1 else logits / temperature
    if head.all_reduce is None:
        return logits.log_softmax(1)
    logits = logits - head.reduce(logits.amax(1, keepdim=True), "max")
    return logits.sub_(head.reduce(logits.exp().sum(1, keepdim=True), "sum").log())
