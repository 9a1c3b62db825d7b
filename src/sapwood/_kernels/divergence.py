"""Computes distillation's loss over the whole vocabulary for a chunk of rows, and its gradient in the logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.logprobs import HeadConfig, capped_logits


@dataclass(frozen=True)
class Divergence:
    """The divergence between a teacher's and a student's distributions, plus an optional SFT loss.

    It replaces `logprobs.score_chunk`, and returns minus each target's loss where that returns its log-prob.
    A `beta` of 0 gives the forward KL, 1 the reverse KL, and any other the generalized Jensen-Shannon divergence.
    """

    teacher_hidden: Tensor  # [rows, teacher's hidden_size]
    teacher_weight: Tensor  # this device's rows of the teacher's head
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
        """Returns minus the loss of each target in this chunk, zero for the others, and the logits' gradient.

        The gradient is None without `weights`. Tokens that pad one model's vocabulary beyond the other's are left out.
        """
        in_chunk = (rows >= 0) & (rows < len(hidden))
        rows = rows.clamp(0, len(hidden) - 1)
        vocab_size = min(len(weight), len(self.teacher_weight))
        logits = capped_logits(hidden, weight[:vocab_size], head.cap)
        teacher_logits = capped_logits(self.teacher_hidden[chunk], self.teacher_weight[:vocab_size], self.teacher_cap)
        student = sharded_log_softmax(logits, self.temperature, head)
        teacher = sharded_log_softmax(teacher_logits, self.temperature, head)
        row_losses, grad = self._divergence(student, teacher, head)
        del teacher  # which is as large as the logits
        losses = row_losses[rows]

        columns = tokens - head.first_token
        is_local = in_chunk & (columns >= 0) & (columns < vocab_size)
        columns = columns.clamp(0, vocab_size - 1)
        if self.sft_weight:
            sft_log_probs = student if self.temperature == 1 else sharded_log_softmax(logits, 1, head)
            target_log_probs = head.reduce(torch.where(is_local, sft_log_probs[rows, columns], 0), "sum")
            losses = losses - self.sft_weight * target_log_probs
            grad.add_(sft_log_probs.exp(), alpha=self.sft_weight)
        scores = torch.where(in_chunk, -losses, 0)
        if weights is None:
            return scores, None

        row_weights = torch.zeros_like(row_losses).index_add_(0, rows, weights * in_chunk)
        grad.mul_(row_weights[:, None])
        grad.view(-1).index_add_(0, rows * vocab_size + columns, -self.sft_weight * weights * is_local)
        if head.cap:
            grad.mul_(1 - (logits / head.cap).square())
        grad = grad.to(hidden.dtype)
        if vocab_size != len(weight):
            grad = functional.pad(grad, (0, len(weight) - vocab_size))
        return scores, grad

    def _divergence(self, student: Tensor, teacher: Tensor, head: HeadConfig) -> tuple[Tensor, Tensor]:
        """Returns each row's loss and its gradient in the student's logits, from both models' log-probs.

        It may overwrite `teacher`.
        """

        def sum_over_vocabulary(terms: Tensor) -> Tensor:
            return head.reduce(terms.sum(1), "sum")

        beta = self.beta
        student_probs = student.exp()
        if beta == 0:
            teacher_probs = teacher.exp()
            forward_kl = sum_over_vocabulary(teacher.sub_(student).mul_(teacher_probs))
            return forward_kl, student_probs.sub_(teacher_probs).div_(self.temperature)

        # Each model's KL is to a mixture of the two. For the reverse KL, that is the teacher alone.
        if beta == 1:
            mixture = teacher
            student_share = 1.0
        else:
            mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
            student_share = 1 - beta
        terms = (student - mixture).mul_(student_probs)
        student_kl = sum_over_vocabulary(terms)
        grad = terms.addcmul_(student_probs, student_kl[:, None], value=-1).mul_(student_share / self.temperature)
        if beta == 1:
            return student_kl, grad
        teacher_kl = sum_over_vocabulary((teacher - mixture).mul_(teacher.exp()))
        return student_share * student_kl + beta * teacher_kl, grad


def sharded_log_softmax(logits: Tensor, temperature: float, head: HeadConfig) -> Tensor:
    """Returns the log-softmax at this temperature, over a vocabulary that may be sharded."""
    if temperature != 1:
        logits = logits / temperature
    if head.all_reduce is None:
        return logits.log_softmax(1)
    logits = logits - head.reduce(logits.amax(1, keepdim=True), "max")
    return logits.sub_(head.reduce(logits.exp().sum(1, keepdim=True), "sum").log())
