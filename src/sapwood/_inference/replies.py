"""The types that every engine shares: requests, replies, sampling parameters, and how a reply ends and is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from sapwood._data.chat.reply_parser import Definitions, ParsedReply, ReplyParser
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._forest import Array
from sapwood._hashing import seed_of
from sapwood._image import Image
from sapwood._inference.stops import stop_settings, stop_token_ids
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.pretrained import PretrainedModel

_MAX_BYTES_PER_CHARACTER = 4

Choices = dict[str, list[int]]  # from each choice's text to its tokens as they would be trained, through the turn's end


class Matcher(Protocol):
    """Follows one reply through a grammar. Neither method raises: a failure ends that reply alone, with an `error`."""

    def allowed(self, vocab_size: int) -> Array:
        """Returns whether each token may come next, as [vocab_size] of bool. At least one may."""

    def advance(self, reply: "Reply") -> None:
        """Takes in the reply's latest token. It may mark the reply as done, or give it an error."""


class Grammar(Protocol):
    """A constraint on the tokens of replies, such as a JSON schema."""

    def start(self) -> Matcher:
        """Returns a matcher for a reply that has no tokens yet."""


class Request(NamedTuple):
    """A prompt to reply to."""

    prompt: list[int]
    max_new_tokens: int
    row: int = 0  # a number that, with the seed, decides the request's samples
    images: Sequence[Image] = ()  # the prompt's images are among these
    tools: Definitions = None  # the tools on offer, whose schemas give the types of the arguments in the reply's calls
    template_args: Mapping[str, Any] = {}  # from its row of data, for rendering what follows a tool's result
    is_chat: bool = True  # if not, the prompt is plain text, and no part of it belongs to the reply
    adapter: str | None = None  # the name under which the engine has the weights to use, or None for its base
    choices: Choices | None = None  # the only replies that may be given
    grammar: Grammar | None = None


@dataclass
class Reply:
    """One sample for one request. It grows until it is done."""

    request: int = 0  # the request's index among those that were given together
    sample: int = 0
    tokens: list[int] = field(default_factory=list)  # including the token that ended it
    log_probs: list[float] = field(default_factory=list)  # at a temperature of one, without top-k or top-p
    is_done: bool = False
    is_cut: bool = False  # whether it reached its limit, and wasn't ended by the model
    choice: str | None = None  # the text that was picked, if the reply was restricted to choices
    probabilities: dict[str, float] | None = None  # the probability of each choice, if that was asked for
    entropy: float = 0.0  # summed over the tokens that the model generated
    top_log_probs: list[dict[int, float]] = field(default_factory=list)  # the likeliest in each sampled token's place
    cached_tokens: int = 0  # how many of the prompt's tokens came from the cache
    error: str | None = None  # why it ended before it was whole
    is_aborted: bool = False
    # Once it is done, if they were asked for: [tokens, moe_layers, top_k], for the prompt and all but its last token.
    experts: Array | None = None


def finish_reason(is_cut: bool) -> str:
    """Says why a reply ended, in OpenAI's words."""
    return "length" if is_cut else "stop"


Watch = Callable[[Reply], None]  # a callback that is given a reply when it has grown, and once when it is done


@dataclass(frozen=True)
class StopCriteria:
    """The tokens and the strings that end a reply."""

    tokenizer: Tokenizer
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()

    @classmethod
    def of(cls, base: PretrainedModel, template: Template, extra_strings: Sequence[str] = ()) -> "StopCriteria":
        """Returns the stop tokens and stop strings of a model and its chat template, with `extra_strings` added."""
        settings = stop_settings(base, template)
        tokens = stop_token_ids(settings)
        strings = settings.get("stop_strings") or []
        if isinstance(strings, str):
            strings = [strings]
        return cls(template.tokenizer, frozenset(tokens), (*strings, *extra_strings))

    def extend(self, reply: Reply, token: int, log_prob: float, max_new_tokens: int) -> None:
        """Appends a sampled token to a reply, and marks the reply as done if it has stopped or reached its limit."""
        reply.tokens.append(token)
        reply.log_probs.append(log_prob)
        has_ended = token in self.tokens or self._has_stop_string(reply)
        reply.is_cut = not has_ended and len(reply.tokens) >= max_new_tokens
        reply.is_done = has_ended or reply.is_cut

    def _has_stop_string(self, reply: Reply) -> bool:
        """Returns whether a reply's latest tokens contain a stop string."""
        if not self.strings:
            return False
        # A token is at least a byte, so only the last few tokens can have completed a stop string.
        lookback = max(len(string.encode()) for string in self.strings) + _MAX_BYTES_PER_CHARACTER
        tail = self.tokenizer.decode(reply.tokens[-lookback:])
        return any(string in tail for string in self.strings)

    def text(self, tokens: Sequence[int], decode: Callable[[Sequence[int]], str] | None = None) -> str:
        """Returns the text before the first stop token or stop string. `decode` replaces the tokenizer's own."""
        if decode is None:
            decode = self.tokenizer.decode
        stop_token_indices = (index for index, token in enumerate(tokens) if token in self.tokens)
        end = next(stop_token_indices, len(tokens))
        text = decode(tokens[:end])
        stop_string_starts = [text.index(string) for string in self.strings if string in text]
        return text[: min(stop_string_starts, default=len(text))]


@dataclass(frozen=True)
class ReplyReader:
    """Turns a reply's tokens into its text, its reasoning and its tool calls."""

    stop_criteria: StopCriteria
    parser: ReplyParser

    def parsed(self, context: Sequence[int], tokens: Sequence[int], tools: Definitions = None) -> ParsedReply:
        """Parses one turn, including any start of it that `context` has already written."""
        text = self.stop_criteria.text(tokens, self.stop_criteria.tokenizer.decode_escaped)
        return self.parser.parse(self.parser.opening(context) + text, tools)

    def last_turn(self, request: Request, reply: Reply) -> ParsedReply:
        """Parses the reply to a request. One that was restricted to choices is just its choice."""
        if reply.choice is not None:
            return ParsedReply.plain(reply.choice)
        return self.parsed(request.prompt if request.is_chat else [], reply.tokens, request.tools)

    def answer(self, tokens: Sequence[int]) -> str:
        """Returns a trained reply's answer, without the white space around it."""
        return self.parsed([], tokens).text.strip()

    def completion(self, reply: Reply, earlier_tokens: Sequence[int] = ()) -> str:
        """Returns a reply, after any earlier turns, as TRL decodes it: with its white space, and no special tokens."""
        decode = partial(self.stop_criteria.tokenizer.decode, skip_special=True)
        return decode(earlier_tokens) + self.stop_criteria.text(reply.tokens, decode)


@dataclass(frozen=True)
class SamplingParams:
    """How replies are sampled, and when they stop."""

    stop_criteria: StopCriteria
    distribution: Distribution = field(default_factory=Distribution)
    samples: int = 1  # for each request
    seed: int = 0
    top_log_probs: int = 0  # how many of the likeliest tokens to report at each position
    gives_probabilities: bool = False  # of a request's choices
    tempers_log_probs: bool = False  # whether the replies' log-probs are at the temperature, as training's are
    gives_experts: bool = False  # whether the replies have their chosen experts, which the plan must record

    def seed_for(self, request: Request, sample: int) -> int:
        """Returns the seed of one sample for one request."""
        return seed_of(self.seed, request.row, sample)
