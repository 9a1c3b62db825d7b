"""Guesses a reply's next tokens, by finding its latest ones in its prompt, in itself or in its group's other samples.

Where that finds nothing, a model's multi-token prediction (MTP) layer guesses one token, if it has such a layer.

A sampled token is a function of the seed, its position and the logits. So one forward pass over the drafts shows which
of them would have been drawn, and drafting changes no sample. How much is drafted depends on counts of tokens and never
on a clock, so a round of sampling makes the same passes every time.
"""

from dataclasses import dataclass
from typing import cast

from sapwood._inference.mtp_drafts import MTPDrafter
from sapwood._inference.sequences import Chain, SampledSequence, TokenSequence
from sapwood._plan.plan import SamplingPlan

_MAX_DRAFTS = 15
_SEARCHED_LENGTHS = (2, 4, 8)
# The chance that a match goes on for one more token, by the bit length of its length, until it has been counted.
_PRIOR_CHANCES = (0.0, 0.2, 0.35, 0.55, 0.75, 0.85)
_PRIOR_WEIGHT = 8
_MEMORY = 256  # guesses, after which the earlier ones count half
_MAX_MATCH = 2 ** (len(_PRIOR_CHANCES) - 2)
# Drafts make the host wait after every pass. Where it otherwise wouldn't, they must add this share to the tokens.
_MIN_GAIN_FOR_WAITING = 0.2
_MAX_SHARE_OF_COST_FOR_SEARCHING = 0.9  # if a pass's tokens are more of its cost than this, hardly a draft would pay


@dataclass
class _Match:
    """A place where a reply's latest tokens have occurred before."""

    source: SampledSequence
    next_index: int  # of the source's token that came after them
    length: int


class Drafter:
    """Adds drafts to a step's chains, and learns from every token how often its guesses are right."""

    def __init__(self, plan: SamplingPlan, mtp: MTPDrafter | None = None) -> None:
        self._plan = plan
        self._mtp = mtp
        self.max_rows = max(plan.rows, _MAX_DRAFTS + 1)  # of logits in one pass, with those after drafts
        self._right = [chance * _PRIOR_WEIGHT for chance in _PRIOR_CHANCES]
        self._guessed = [float(_PRIOR_WEIGHT)] * len(_PRIOR_CHANCES)
        self._matches: dict[SampledSequence, _Match] = {}

    def with_drafts(self, chains: list[Chain]) -> list[Chain]:
        """Returns chains that each decode one token, with the drafts that are likely to pay after them."""
        # In units of one more token's cost, what a row pays for its token without drafts.
        row_cost = 1 + self._plan.pass_overhead / len(chains)
        if 1 / row_cost > _MAX_SHARE_OF_COST_FOR_SEARCHING:
            return chains
        drafted = []
        gain = 0.0
        room = self.max_rows - len(chains)
        for chain in chains:
            sequence = chain.sequence
            assert isinstance(sequence, SampledSequence)
            drafts, expected_tokens = self._draft(sequence, row_cost, min(room, sequence.tokens_left - 1, _MAX_DRAFTS))
            drafted.append(chain._replace(drafts=drafts) if drafts else chain)
            room -= len(drafts)
            gain += expected_tokens - 1
        guessing = self._rows_for_mtp(drafted, row_cost)[:room]
        if self._mtp:
            gain += self._mtp.chance * len(guessing)
        if self._plan.steps_at_once > 1 and gain < _MIN_GAIN_FOR_WAITING * len(chains):
            return chains
        if self._mtp and guessing:
            tokens = self._mtp.drafts(
                chains[0].sequence.model, [cast(SampledSequence, chains[row].sequence) for row in guessing]
            )
            for row, token in zip(guessing, tokens, strict=True):
                drafted[row] = drafted[row]._replace(drafts=(token,))
        return drafted

    def _rows_for_mtp(self, chains: list[Chain], row_cost: float) -> list[int]:
        """Returns the indices of the chains that are to get a draft from the MTP layer, if its drafts pay."""
        rows = []
        for row, chain in enumerate(chains):
            sequence = chain.sequence
            assert isinstance(sequence, SampledSequence)
            has_room = sequence.tokens_left > 1 and len(sequence.tokens) > 1
            if has_room and not chain.drafts and not sequence.matcher:
                rows.append(row)
        if not self._mtp or not rows:
            return []
        # The layer's own pass costs its share of one with these rows, and each draft then costs a token.
        cost = self._plan.mtp_cost * (self._plan.pass_overhead + len(rows)) + len(rows)
        return rows if self._mtp.chance * len(rows) * row_cost > cost else []

    def _draft(self, sequence: SampledSequence, row_cost: float, limit: int) -> tuple[tuple[int, ...], float]:
        """Returns a sequence's drafts, and how many tokens it can then expect from the pass.

        A draft is added while its chance of being kept is above the tokens that the row gets for each unit of cost.
        """
        if sequence.matcher:  # a grammar allows other tokens after each draft
            return (), 1.0
        match = self._matches.get(sequence)
        if match is None or match.length < _SEARCHED_LENGTHS[-1]:
            match = _longest_match(sequence)
        if match is None:
            self._matches.pop(sequence, None)
            return (), 1.0
        self._matches[sequence] = match

        drafts: list[int] = []
        expected_tokens = chance = 1.0
        for token in match.source.tokens[match.next_index : match.next_index + max(limit, 0)]:
            level = min(match.length + len(drafts), _MAX_MATCH).bit_length()
            chance *= self._right[level] / self._guessed[level]
            if token < 0 or chance <= expected_tokens / (row_cost + len(drafts)):  # an image's tokens are negative
                break
            drafts.append(token)
            expected_tokens += chance
        return tuple(drafts), expected_tokens

    def observe(self, sequence: SampledSequence, token: int) -> None:
        """Counts whether a sequence's match foretold its next token, whether or not that was drafted."""
        if self._mtp:
            self._mtp.observe(sequence, token)
        match = self._matches.get(sequence)
        if match is None:
            return
        if match.next_index >= len(match.source.tokens):
            del self._matches[sequence]
            return
        level = min(match.length, _MAX_MATCH).bit_length()
        if self._guessed[level] >= _MEMORY:
            self._right[level] /= 2
            self._guessed[level] /= 2
        self._guessed[level] += 1
        if match.source.tokens[match.next_index] == token:
            self._right[level] += 1
            match.next_index += 1
            match.length += 1
        else:
            del self._matches[sequence]

    def keep_only(self, running: list[TokenSequence]) -> None:
        """Forgets the matches of the sequences that no longer run."""
        if self._mtp:
            self._mtp.keep_only(running)
        for sequence in self._matches.keys() - running:
            del self._matches[sequence]


def _longest_match(sequence: SampledSequence) -> _Match | None:
    """Returns the latest place where a long run of the sequence's last tokens has occurred, with a token after it."""
    text = sequence.as_text()
    prompt_length = len(sequence.request.prompt)
    best: _Match | None = None
    for source in sequence.group:
        source_text = source.as_text()
        for length in _SEARCHED_LENGTHS:
            if best and length <= best.length:
                continue
            first = 0 if source is sequence else max(prompt_length - length, 0)  # the prompt is searched only once
            index = source_text.rfind(text[-length:], first, len(source_text) - 1)
            if index < 0 or length > len(text):
                break
            end = index + length
            while length < min(end, len(text), _MAX_MATCH) and source_text[end - length - 1] == text[-length - 1]:
                length += 1
            best = _Match(source, end, length)
    return best
