"""Finds the reply to a request that is restricted to choices, by scoring the tree of the choices' tokens.

A greedy reply is the choice that is likeliest as a whole. No choice is likelier than its own beginning, so a best-first
search can leave out every branch that begins less likely than a choice that it has finished. If the model is sure,
that costs as much as decoding one reply. Sampling among the choices, or giving probabilities, needs the whole tree.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice

from sapwood._inference.choices import finish_with_choice, sample_choices
from sapwood._inference.replies import Reply, Request, SamplingParams, Watch
from sapwood._inference.sequences import ScoredSequence
from sapwood._models.causal_lm import CausalLM

Tokens = tuple[int, ...]
_NARROW_ROUNDS = 3  # that follow one branch each; after those, each round follows twice as many as the last
_TOKENS_OF_A_RIVAL = 2  # scored in a round, once a choice has been finished: most rivals fall behind it within those
_MAX_WIDTH = 64  # branches in a round, since each has its own copy of the prompt's tokens


@lru_cache(maxsize=8)  # thousands of requests may wait with the same thousands of choices
def _tree_of(
    choices: tuple[tuple[str, Tokens], ...],
) -> tuple[dict[str, Tokens], dict[Tokens, str], dict[Tokens, dict[int, None]]]:
    """Returns the tokens by text, the texts by tokens, and the tokens that may follow each beginning of a choice."""
    next_tokens: dict[Tokens, dict[int, None]] = {}
    for _, tokens in choices:
        for length, token in enumerate(tokens):
            next_tokens.setdefault(tokens[:length], {})[token] = None
    return dict(choices), {tokens: text for text, tokens in reversed(choices)}, next_tokens


class ChoiceSearch:
    """The search for one request. Each round scores some branches, each at most as far as its next fork."""

    def __init__(
        self,
        model: CausalLM,
        request: Request,
        params: SamplingParams,
        replies: list[Reply],
        watch: Watch,
        queue: Callable[[Sequence[ScoredSequence]], None],
    ) -> None:
        """The caller queues the first round, and `queue` is given each later one."""
        assert request.choices
        self._model = model
        self._request = request
        self._params = params
        self._replies = replies
        self._watch = watch
        self._queue = queue
        self._scores_all = params.gives_probabilities or params.distribution.temperature > 0

        # A table of learned positions may end before a choice does, and the rest of the choice then isn't scored.
        room = model.config.learned_positions - len(request.prompt) if model.config.learned_positions else None
        self._choices, self._text_of, self._next_tokens = _tree_of(
            tuple((text, tuple(tokens[:room])) for text, tokens in request.choices.items())
        )

        self._log_probs: dict[Tokens, float] = {}  # of the last token of each beginning that has been scored
        self._branches: list[tuple[float, Tokens]] = [(0.0, ())]  # a heap of those to go on from, by minus their totals
        self._best: tuple[float, Tokens] = (-math.inf, next(iter(self._choices.values())))
        self._rounds = 0
        self._unanswered = 0

    @cached_property
    def _all_starts(self) -> Iterator[Tokens]:
        """Where each branch starts. One comes after the branch that it goes on from, and shares its tokens."""
        return iter(sorted(start for start in self._next_tokens if not start or len(self._next_tokens[start[:-1]]) > 1))

    def next_round(self) -> list[ScoredSequence]:
        """Returns the sequences to score next, or none if the search is over."""
        if self._scores_all:
            starts = list(islice(self._all_starts, _MAX_WIDTH if self._rounds else 1))
        else:
            starts = []
            width = min(2 ** max(self._rounds - _NARROW_ROUNDS + 1, 0), _MAX_WIDTH)
            while self._branches and len(starts) < width and -self._branches[0][0] > self._best[0]:
                starts.append(heapq.heappop(self._branches)[1])
        self._rounds += 1
        self._unanswered = len(starts)
        return [self._sequence_from(start) for start in starts]

    def _sequence_from(self, start: Tokens) -> ScoredSequence:
        """Returns a sequence that scores what may follow a beginning, at most to the next fork or the choice's end."""
        beginnings = [start]
        max_tokens = math.inf if self._best[0] == -math.inf else _TOKENS_OF_A_RIVAL
        while len(beginnings) < max_tokens and len(self._next_tokens[beginnings[-1]]) == 1:
            longer = (*beginnings[-1], *self._next_tokens[beginnings[-1]])
            if longer not in self._next_tokens:
                break
            beginnings.append(longer)
        return ScoredSequence(
            model=self._model,
            request=self._request,
            reply=self._replies[0],
            tokens=[*self._request.prompt, *beginnings[-1]],
            candidates=[list(self._next_tokens[beginning]) for beginning in beginnings],
            on_scored=partial(self._on_scored, beginnings),
        )

    def _on_scored(self, beginnings: list[Tokens], log_probs: list[list[float]]) -> None:
        for beginning, values in zip(beginnings, log_probs, strict=True):
            for token, log_prob in zip(self._next_tokens[beginning], values, strict=True):
                self._log_probs[(*beginning, token)] = log_prob
        if not self._scores_all:
            self._note_branches(beginnings)
        self._unanswered -= 1
        if self._unanswered:
            return
        if sequences := self.next_round():
            self._queue(sequences)
        else:
            self._finish()

    def _note_branches(self, beginnings: list[Tokens]) -> None:
        """Notes the choices that these beginnings lead to in one token, and the branches after the last of them."""
        for beginning in beginnings:
            total_before = sum(self._log_probs_along(beginning))
            for token in self._next_tokens[beginning]:
                tokens = (*beginning, token)
                total = total_before + self._log_probs[tokens]
                if tokens in self._text_of and total > self._best[0]:
                    self._best = (total, tokens)
                if beginning is beginnings[-1] and tokens in self._next_tokens:
                    heapq.heappush(self._branches, (-total, tokens))

    def _log_probs_along(self, tokens: Tokens) -> list[float]:
        return [self._log_probs[tokens[:length]] for length in range(1, len(tokens) + 1)]

    def _finish(self) -> None:
        if self._scores_all:
            log_probs = [self._log_probs_along(tokens) for tokens in self._choices.values()]
            sample_choices(self._request, self._params, self._replies, log_probs)
        else:
            _, tokens = self._best
            for reply in self._replies:
                finish_with_choice(reply, self._request, self._text_of[tokens], self._log_probs_along(tokens))
        for reply in self._replies:
            self._watch(reply)
