"""Drafts each reply's next token with the model's multi-token prediction (MTP) layer.

The layer runs only when drafts would pay, and then first catches up on the tokens that it hasn't seen. It reads the
model's hidden states from the cache, where each token has a "slot", and keeps its own keys in the same slots.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sapwood._forest import Array, common_prefix
from sapwood._inference.cache import Cache
from sapwood._inference.passes import attention_kernels, rope_shift
from sapwood._inference.sequences import SampledSequence, TokenSequence
from sapwood._kernels.paged import PagedQueries
from sapwood._models.causal_lm import CausalLM, GenerationInputs

_PRIOR_CHANCE = 0.7  # that a draft is right, until that has been counted
_PRIOR_WEIGHT = 16
_MEMORY = 256  # drafts, after which the earlier ones count half


class MTPDrafter:
    """Makes drafts for the sequences of one cache, and counts how often they are right."""

    def __init__(self, cache: Cache, tokens_at_once: int) -> None:
        self._cache = cache
        self._tokens_at_once = tokens_at_once
        self._seen_slots: dict[TokenSequence, Array] = {}  # those in which the layer has stored its keys
        self._pending: dict[TokenSequence, int] = {}  # each draft that hasn't yet been compared with a token
        self._right = _PRIOR_CHANCE * _PRIOR_WEIGHT
        self._drafted = float(_PRIOR_WEIGHT)

    @property
    def chance(self) -> float:
        """The chance that a draft is right."""
        return self._right / self._drafted

    def drafts(self, model: CausalLM, sequences: Sequence[SampledSequence]) -> list[int]:
        """Returns a guess at each sequence's token after its latest, which is the only one that isn't computed yet."""
        spans = []
        for sequence in sequences:
            slots = sequence.slots[: len(sequence.tokens)]
            # The first token has no part, and the latest always runs, since a draft may have had its slot.
            start = common_prefix(self._seen_slots.get(sequence, slots[:0]), slots[:-1])
            start = max(start, 1)
            room = max(self._tokens_at_once // len(sequences), 1)
            while len(slots) - start > room:
                stop = min(start + self._tokens_at_once, len(slots) - 1)
                self._run(model, [(sequence, range(start, stop))])
                start = stop
            spans.append((sequence, range(start, len(slots))))
            self._seen_slots[sequence] = slots.copy()

        spans.sort(key=lambda span: len(span[1]) > 1)  # as the kernels take them
        tokens = self._run(model, spans).argmax(1).tolist()
        self._pending |= {sequence: token for (sequence, _), token in zip(spans, tokens, strict=True)}
        return [self._pending[sequence] for sequence in sequences]

    def _run(self, model: CausalLM, spans: list[tuple[SampledSequence, range]]) -> Tensor:
        """Runs the layer over these positions of each sequence, and returns its logits at the last of each."""
        lengths = np.array([len(positions) for _, positions in spans])
        tokens = np.concatenate([sequence.tokens[positions.start : positions.stop] for sequence, positions in spans])
        positions = np.concatenate([np.array(positions) for _, positions in spans])
        tables = [sequence.slots for sequence, _ in spans]
        table = np.concatenate(tables)
        starts = np.repeat(np.cumsum([0, *map(len, tables[:-1])]), lengths)
        shifts = np.repeat([rope_shift(sequence) for sequence, _ in spans], lengths)

        # The layer's attention counts from each sequence's second token.
        from_second = model.put(positions - 1)
        queries = PagedQueries(model.put(table), model.put(starts + 1), from_second, from_second, lengths)
        is_dense = positions.max() <= model.config.dense_length
        kernels = attention_kernels(model, self._cache, queries, queries, is_dense=is_dense)
        last_rows = model.put(np.cumsum(lengths) - 1)
        inputs = GenerationInputs(model.token_ids(tokens), model.put(positions + shifts), kernels, last_rows)
        return model.draft_logits(inputs, self._cache.outputs[model.put(table[starts + positions - 1])])

    def observe(self, sequence: SampledSequence, token: int) -> None:
        """Counts whether a sequence's draft foretold its next token."""
        if sequence not in self._pending:
            return
        if self._drafted >= _MEMORY:
            self._right /= 2
            self._drafted /= 2
        self._drafted += 1
        self._right += self._pending.pop(sequence) == token

    def keep_only(self, running: list[TokenSequence]) -> None:
        """Forgets the sequences that no longer run."""
        for sequence in self._seen_slots.keys() - running:
            del self._seen_slots[sequence]
            self._pending.pop(sequence, None)
