"""Draws tokens from a forward pass's logits, each row under its own request's settings, or scores given tokens."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sapwood._inference.replies import SamplingParams
from sapwood._inference.sequences import Drawn, SampledSequence, Scored
from sapwood._kernels.sampling import RowDistributions, sample
from sapwood._kernels.transfer import to_device


class TokenSampler:
    """Samples for some rows, one step after another. The host waits for the device only in `results`."""

    def __init__(self, sequences: Sequence[SampledSequence], lengths: Sequence[int], device: torch.device) -> None:
        """Each sequence has `length` rows in turn: one for its next token, and one after each of its drafts."""
        self._sequences = [sequence for sequence, length in zip(sequences, lengths, strict=True) for _ in range(length)]
        seeds = [sequence.seed for sequence in self._sequences]
        positions = [
            len(sequence.reply.tokens) + offset
            for sequence, length in zip(sequences, lengths, strict=True)
            for offset in range(length)
        ]
        self._seeds, self._positions = to_device(np.array([seeds, positions]), device)
        self._distributions = RowDistributions.of(
            [sequence.params.distribution for sequence in self._sequences], device
        )
        temperatures = [_temperature_of_log_probs(sequence.params) for sequence in self._sequences]
        self._temperatures = None
        if any(temperature != 1 for temperature in temperatures):
            self._temperatures = to_device(np.array(temperatures, np.float32)[:, None], device)
        self._top_count = max(sequence.params.top_log_probs for sequence in sequences)
        self._steps: list[Tensor] = []  # each [rows, 3 + 2 * top_count]; any token's id is exact in fp32

    def draw(self, logits: Tensor) -> Tensor:
        """Samples one step's tokens from logits: [rows, vocab_size], and returns them on the device.

        A row with a grammar needs its reply to be up to date, and so can take only one step.
        """
        positions = self._positions + len(self._steps) if self._steps else self._positions
        tokens, log_probs, entropies = sample(logits, self._seeds, positions, self._distributions)
        constrained = [row for row, sequence in enumerate(self._sequences) if sequence.matcher]
        if constrained:
            rows = to_device(np.array(constrained), logits.device)
            tokens[rows] = self._draw_allowed(logits[rows], constrained, rows)
            log_probs[rows] = logits[rows].log_softmax(1).gather(1, tokens[rows, None])[:, 0]
        if self._temperatures is not None:
            tempered = (logits / self._temperatures).log_softmax(1).gather(1, tokens[:, None])[:, 0]
            log_probs = tempered.where(self._temperatures[:, 0] != 1, log_probs)  # as it would be without the others

        columns = [tokens[:, None].float(), log_probs[:, None], entropies[:, None]]
        if self._top_count:
            top = logits.log_softmax(1).topk(min(self._top_count, logits.shape[1]))
            columns += [top.indices.float(), top.values]
        self._steps.append(torch.cat(columns, dim=1))
        return tokens

    def _draw_allowed(self, logits: Tensor, constrained: list[int], rows: Tensor) -> Tensor:
        """Returns tokens for the `constrained` rows, from among those that their grammars allow."""
        sequences = [self._sequences[row] for row in constrained]
        is_allowed = np.stack([sequence.matcher.allowed(logits.shape[1]) for sequence in sequences if sequence.matcher])
        allowed_logits = logits.where(to_device(is_allowed, logits.device), -torch.inf)
        distributions = RowDistributions.of([sequence.params.distribution for sequence in sequences], logits.device)
        return sample(allowed_logits, self._seeds[rows], self._positions[rows], distributions).tokens

    def results(self) -> list[Drawn]:
        """Returns all that was drawn: each row's steps in turn."""
        results = []
        for token, log_prob, entropy, *top in torch.stack(self._steps, dim=1).flatten(0, 1).tolist():
            top_log_probs = None
            if top:
                count = len(top) // 2
                top_log_probs = dict(zip(map(int, top[:count]), top[count:], strict=True))
            results.append(Drawn(int(token), log_prob, entropy, top_log_probs))
        return results


def _temperature_of_log_probs(params: SamplingParams) -> float:
    return (params.distribution.temperature or 1.0) if params.tempers_log_probs else 1.0


def score_candidates(logits: Tensor, candidates: list[list[int]], finds_likeliest: bool) -> list[Scored]:
    """Returns the log-probs of each row's candidates for the next token. logits: [rows, vocab_size] in fp32."""
    pairs = np.array([(row, token) for row, tokens in enumerate(candidates) for token in tokens])
    rows, tokens = to_device(pairs.T, logits.device)
    log_probs = iter(logits.log_softmax(1)[rows, tokens].tolist())
    likeliest = logits.argmax(1).tolist() if finds_likeliest else [-1] * len(candidates)
    return [Scored(list(islice(log_probs, len(row))), token) for row, token in zip(candidates, likeliest, strict=True)]
