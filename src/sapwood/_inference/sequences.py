"""The token sequences that an engine works on: replies that it samples, and continuations that it only scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array, Forest
from sapwood._inference.prefix_tree import Prefix
from sapwood._inference.replies import Matcher, Reply, Request, SamplingParams, Watch
from sapwood._models.causal_lm import CausalLM


@dataclass(eq=False, kw_only=True)
class TokenSequence:
    """A request's prompt and the tokens after it, with their place in the cache while they run."""

    model: CausalLM  # with the request's adapter
    request: Request
    reply: Reply  # that the work is for; aborting it ends the sequence
    tokens: list[int]

    # The scheduler keeps the rest.
    computed: int = 0  # how many of the tokens are in the cache
    slots: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # of those, and of some tokens to come
    prefix: Prefix | None = None  # the cached prefix that it has locked
    state: int = 0  # the number of its recurrent state
    snapshot_lengths: list[int] = field(default_factory=list)  # ascending; where that state is to be kept for others

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed, which therefore can't come from the cache."""
        return len(self.tokens) - 1

    @cached_property
    def prompt_forest(self) -> Forest:
        """The prompt as a forest of one sequence, which knows where its images are."""
        prompt = np.array(self.request.prompt)
        return Forest.grow([(0, prompt, np.zeros(len(prompt), bool))], images=self.request.images)


class Scored(NamedTuple):
    """What the model makes of the next token, at one position."""

    log_probs: list[float]  # of the candidates
    likeliest: int  # of all tokens, or -1 if that wasn't asked for


@dataclass(eq=False, kw_only=True)
class ScoredSequence(TokenSequence):
    """A sequence that is asked how likely some candidates for the next token are, at each of its last positions."""

    candidates: list[list[int]]  # for each of those positions
    on_scored: Callable[[list[list[float]]], None]  # gets the candidates' log-probs
    log_probs: list[list[float]] = field(default_factory=list)  # so far
    likeliest: list[int] | None = None  # if it starts as a list, it gets the likeliest of all tokens at each position

    @property
    def first_output(self) -> int:
        return len(self.tokens) - len(self.candidates) + len(self.log_probs)

    def extend(self, positions: Iterable[Scored]) -> None:
        """Takes in the scores of its next positions."""
        for scored in positions:
            self.log_probs.append(scored.log_probs)
            if self.likeliest is not None:
                self.likeliest.append(scored.likeliest)


class Drawn(NamedTuple):
    """A token that was sampled."""

    token: int
    log_prob: float
    entropy: float
    top_log_probs: dict[int, float] | None = None  # the likeliest tokens in its place, if the request wants them


@dataclass(eq=False, kw_only=True)
class SampledSequence(TokenSequence):
    """A prompt and a reply to it, which grows a token at a time."""

    params: SamplingParams
    watch: Watch
    seed: int
    matcher: Matcher | None  # if the reply must follow a grammar
    group: list["SampledSequence"]  # all the samples for its request, until its reply is done
    experts: list[Array] = field(default_factory=list)  # those chosen for its tokens, in runs, if they are asked for
    recorded: int = 0  # how many tokens those runs have
    _text: str = ""

    @classmethod
    def group_of(
        cls, model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch
    ) -> list["SampledSequence"]:
        """Returns a sequence for each of a request's replies."""
        group: list[SampledSequence] = []
        for reply in replies:
            sequence = cls(
                model=model,
                request=request,
                reply=reply,
                tokens=list(request.prompt),
                params=params,
                watch=watch,
                seed=params.seed_for(request, reply.sample),
                matcher=request.grammar.start() if request.grammar else None,
                group=group,
            )
            group.append(sequence)
        return group

    @property
    def tokens_left(self) -> int:
        """How many more tokens the reply may have."""
        return self.request.max_new_tokens - len(self.reply.tokens)

    def as_text(self) -> str:
        """Returns the tokens with a character for each, which `str.rfind` searches quickly."""
        if len(self._text) < len(self.tokens):
            self._text += "".join(chr(max(token, 0)) for token in self.tokens[len(self._text) :])
        return self._text

    def append(self, drawn: Drawn) -> bool:
        """Adds a sampled token to the reply, and returns whether the reply goes on after it."""
        reply = self.reply
        params = self.params
        self.tokens.append(drawn.token)
        reply.entropy += drawn.entropy
        if params.top_log_probs and drawn.top_log_probs:
            reply.top_log_probs.append(dict(list(drawn.top_log_probs.items())[: params.top_log_probs]))
        params.stop_criteria.extend(reply, drawn.token, drawn.log_prob, self.request.max_new_tokens)
        if self.matcher:
            self.matcher.advance(reply)
        if not reply.is_done:
            return True
        self.group = []  # which would keep it alive until the garbage collector runs
        return False


class Chain(NamedTuple):
    """A sequence's part in one forward pass: a run of its tokens from `start` on, and then any drafts."""

    sequence: TokenSequence
    start: int
    end: int
    drafts: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The number of tokens, with the drafts."""
        return self.end - self.start + len(self.drafts)

    @property
    def outputs(self) -> int:
        """The number of its last tokens whose logits are needed."""
        return max(self.end - max(self.sequence.first_output, self.start), 0) + len(self.drafts)

    @property
    def prefilled(self) -> int:
        """The number of its tokens that count as prefill, which is none if it only decodes a reply's latest token."""
        is_decoding = isinstance(self.sequence, SampledSequence) and self.start == len(self.sequence.tokens) - 1
        return 0 if is_decoding else self.end - self.start
