"""Defines a trajectory: all that sampling gives for one episode, whether that is one reply or an agent's many turns."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.examples import Example
from sapwood._data.records import Message
from sapwood._evaluation.questions import Answer, Question
from sapwood._forest import Array
from sapwood._inference.replies import Reply


class Turn(NamedTuple):
    """One reply of the model's, with the very tokens that it was given."""

    context: list[int]
    reply: Reply


@dataclass
class SampledTokens:
    """A sequence of tokens, of which the model wrote some. It holds as many turns as each went on from the last."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # the indices of those that the model wrote
    log_probs: list[float] = field(default_factory=list)  # of those, when they were sampled
    experts: Array | None = None  # [tokens, moe_layers, top_k] chosen for all but the last, for `grpo.replay_experts`

    def append(self, turn: Turn) -> None:
        """Adds a turn whose context starts with all the tokens so far."""
        self.tokens = turn.context + turn.reply.tokens
        self.sampled += range(len(turn.context), len(self.tokens))
        self.log_probs += turn.reply.log_probs
        if self.experts is None:
            self.experts = turn.reply.experts
        elif turn.reply.experts is not None:  # the earlier turns keep their own, even if they were computed again
            self.experts = np.concatenate([self.experts, turn.reply.experts[len(self.experts) :]])

    def as_json(self) -> dict[str, Any]:
        """Returns the sequence as a checkpoint keeps it, with any experts as an `.npy` file in base64."""
        stored = dict(vars(self))
        experts = stored.pop("experts")
        if experts is not None:
            file = io.BytesIO()
            np.save(file, experts)
            stored["experts"] = base64.b64encode(file.getvalue()).decode()
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "SampledTokens":
        """Returns the sequence that `as_json` described."""
        if "experts" not in stored:
            return cls(**stored)
        return cls(**{**stored, "experts": np.load(io.BytesIO(base64.b64decode(stored["experts"])))})


def sequences_of(turns: Iterable[Turn]) -> list[SampledTokens]:
    """Joins turns into as few sequences as keep each in the context that it had. The turns' order doesn't matter.

    A turn whose history was rewritten starts a sequence, in which the history that it kept is only context.
    """
    sequences: list[SampledTokens] = []
    for turn in sorted(turns, key=lambda turn: (len(turn.context), turn.context, turn.reply.tokens)):
        continued = [sequence for sequence in sequences if turn.context[: len(sequence.tokens)] == sequence.tokens]
        if not continued:
            sequences.append(SampledTokens())
        max(continued or sequences[-1:], key=lambda sequence: len(sequence.tokens)).append(turn)
    return sequences


@dataclass(frozen=True)
class Trajectory:
    """One episode. One that failed at every attempt has an `error`, and no tokens."""

    group: int  # its prompt's number in the step; the episodes of one prompt are compared with each other
    sample: int
    version: int = 0  # how many steps had trained the weights that sampled it
    sequences: Sequence[SampledTokens] = ()
    turns: int = 0
    entropy: float = 0.0  # summed over the tokens that the model wrote
    is_cut: bool = False  # whether it reached its limit of tokens

    # The episode as text, for rewards and for people.
    prompt: Sequence[Message] | None = None  # where the episode made its own, in place of the row's
    messages: Sequence[Message] = ()  # all that followed the prompt
    completion: str = ""
    last_reply: ParsedReply = field(default_factory=ParsedReply)

    rewards: Mapping[str, float | None] = field(default_factory=dict)  # those that the episode itself gave, by title
    reward: float | None = None  # the weighted sum of all its rewards, once they have been called
    failures: int = 0  # the attempts that raised or timed out
    error: str | None = None  # the cause of the last of those, if no attempt succeeded

    @property
    def sampled_count(self) -> int:
        """How many tokens the model wrote."""
        return sum(len(sequence.sampled) for sequence in self.sequences)

    @property
    def log_probs(self) -> list[float]:
        """The log-prob of each target of its `example`, when it was sampled."""
        return [log_prob for sequence in self.sequences for log_prob in sequence.log_probs]

    @property
    def prompt_and_completion(self) -> tuple[list[int], list[int]]:
        """The tokens of its last sequence, before and from the first one that the model wrote."""
        sequence = self.sequences[-1] if self.sequences else SampledTokens()
        start = sequence.sampled[0] if sequence.sampled else len(sequence.tokens)
        return sequence.tokens[:start], sequence.tokens[start:]

    def example(self, prompt: Example) -> Example:
        """Returns the example to train on, whose targets are the model's own tokens. `prompt` is its row's."""
        sequences = [(np.array(sequence.tokens), sequence.sampled) for sequence in self.sequences]
        trained = Example.of_sequences(sequences, prompt.images)
        return replace(prompt, packed=trained.packed, images=trained.images)

    def answer(self, question: Question) -> Answer:
        """Returns the episode in the form that scorers read. `question` is its row's."""
        if self.prompt is not None and question.original:
            messages = list(self.prompt)
            is_text = isinstance(question.original.prompt, str) and question.original.prompt
            prompt = messages[-1]["content"] if is_text else messages
            question = replace(question, original=question.original._replace(prompt=prompt, messages=messages))
        _, tokens = self.prompt_and_completion
        return Answer(
            question, self.sample, self.last_reply, tokens, self.completion, self.messages, self.is_cut, self.error
        )

    def as_json(self) -> dict[str, Any]:
        """Returns the trajectory as a checkpoint keeps it."""
        sequences = [sequence.as_json() for sequence in self.sequences]
        return vars(self) | {"sequences": sequences, "last_reply": asdict(self.last_reply)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Trajectory":
        """Returns the trajectory that `as_json` described."""
        sequences = [SampledTokens.from_json(sequence) for sequence in stored["sequences"]]
        last_reply = ParsedReply(**stored["last_reply"] | {"calls": tuple(stored["last_reply"]["calls"])})
        return cls(**{**stored, "sequences": sequences, "last_reply": last_reply})


def trajectory_of(turns: Sequence[Turn], answer: Answer) -> Trajectory:
    """Returns the trajectory of some turns. `answer` has their text, and its question's number is the group."""
    return Trajectory(
        group=answer.question.number,
        sample=answer.sample,
        sequences=sequences_of(turns),
        turns=len(turns),
        entropy=sum(sorted(turn.reply.entropy for turn in turns)),
        is_cut=answer.is_cut,
        messages=list(answer.messages),
        completion=answer.completion,
        last_reply=answer.reply,
    )
