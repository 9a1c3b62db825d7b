"""Turns a batch of prompts into a batch of the model's own samples, with their rewards."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from sapwood._data.batching.batches import Batch
from sapwood._data.chat.reply_parser import Definitions, ParsedReply
from sapwood._data.examples import TARGET, Example
from sapwood._data.records import Chat
from sapwood._data.store.originals import Original, Place
from sapwood._evaluation.questions import Answer, Question
from sapwood._forest import Array
from sapwood._inference.constraints import Constraints
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Reply, ReplyReader, Request
from sapwood._rl.rewards import Rewards
from sapwood._runtime.world import World

_TRAINING_ONLY_METRICS = ("reward_std", "flat_groups", "entropy")


class Sampled(NamedTuple):
    """The samples for a batch of prompts, which are the same on every rank. A prompt's samples are consecutive."""

    batch: Batch  # with `rewards` and `is_cut` among its extras
    answers: list[Answer]


@dataclass(frozen=True)
class Rollouts:
    """Samples replies to prompts and rewards them. The ranks divide the prompts, and rank 0 calls the rewards."""

    rows: dict[Place, Original]  # every prompt's row of data, if there are rewards or constraints to read it
    rewards: Rewards | None
    max_new_tokens: int
    max_length: int
    reader: ReplyReader
    constraints: Constraints  # which only `sapwood eval` can have any of
    tools: Definitions = None  # the tools that the run calls

    def questions(self, prompts: Sequence[Example], first: int = 0) -> list[Question]:
        """Returns a question for each prompt, numbered from `first`."""
        questions = (self._question(number, prompt) for number, prompt in enumerate(prompts, first))
        return [question.constrained(self.constraints) for question in questions]

    def _question(self, number: int, prompt: Example) -> Question:
        """Returns a prompt as a question, with the answer and the tool calls that its row expects if it has a row."""
        context = prompt.sequences()[0][0]
        question = Question(
            number, prompt.file, prompt.line, context, expected="", expected_length=0, images=prompt.images
        )
        row = self.rows.get((prompt.file, prompt.line, prompt.row_digest))
        if not row:
            return question
        chat = row.chat or Chat([])
        if self.tools:
            row = row._replace(chat=replace(chat, tools=list(self.tools)))

        expected = self.reader.parser.parse(row.expected, chat.tools)
        if row.expected_calls:
            calls = row.expected_calls
        elif expected.calls:
            calls = expected.calls
        else:
            calls = self.reader.parser.calls_in_text(expected.text, chat.tools)[0]
        return replace(question, expected=expected.text.strip(), original=row, expected_calls=calls)

    def answer_with(self, question: Question, sample: int, text: str) -> Answer:
        """Returns the answer of a model that wrote this text."""
        reply = Reply(0, sample, self.reader.stop_criteria.tokenizer.encode(text))
        return replace(Answer.of(question, reply, self.reader), reply=ParsedReply.plain(text))

    def sample(
        self, prompts: Batch, sampling: Callable[[], AbstractContextManager[Generator]], world: World, first: int = 0
    ) -> Sampled:
        """Samples replies to a batch of prompts, and returns them as a batch to train on. Every rank calls it.

        `sampling` opens the context in which the model can generate. A sample's seed depends on the step and on its
        prompt's number, which counts from `first`.
        """
        questions = self.questions(prompts.examples, first)
        local_questions = questions[world.rank :: world.size]
        with sampling() as generator:
            requests = [self._request(question, prompts.step) for question in local_questions]
            local_replies = generator.replies(requests)

        # Each reply's request index is changed from this rank's to the whole batch's before the ranks exchange them.
        renumbered = [replace(reply, request=local_questions[reply.request].number - first) for reply in local_replies]
        replies_by_rank = world.all_gather_object(renumbered)
        replies = sorted(chain(*replies_by_rank), key=lambda reply: (reply.request, reply.sample))
        answers = [Answer.of(questions[reply.request], reply, self.reader, bool(self.tools)) for reply in replies]

        examples = [_append_reply(prompts.examples[reply.request], reply) for reply in replies]
        temperature = generator.params.distribution.temperature or 1.0
        batch = replace(prompts, examples=examples, temperature=temperature)
        batch = batch.with_extras(is_cut=np.array([reply.is_cut for reply in replies]))
        metrics = _reply_metrics(replies, has_tools=generator.params.respond is not None)
        if rewards := self.rewards:
            totals, means_by_reward = world.run_on_rank0(lambda: rewards.of(answers, prompts.step))
            batch = batch.with_extras(rewards=totals)
            metrics = _reward_metrics(totals.reshape(len(questions), -1)) | means_by_reward | metrics
        return Sampled(replace(batch, metrics=metrics), answers)

    def _request(self, question: Question, step: int) -> Request:
        max_new_tokens = min(self.max_new_tokens, self.max_length - len(question.context))
        # `row` seeds the samples, so it has both the step and the question's number in it.
        return question.request(max_new_tokens, row=(step << 32) | question.number)


def _append_reply(prompt: Example, reply: Reply) -> Example:
    """Returns a prompt followed by a reply's tokens, exactly as they were sampled. A tool's tokens aren't targets."""
    tokens = np.array(reply.tokens, np.uint32) | TARGET
    tokens[reply.given] &= ~TARGET
    return replace(prompt, packed=np.concatenate([prompt.packed, tokens]))


def _reply_metrics(replies: list[Reply], has_tools: bool) -> dict[str, float]:
    """Returns the replies' mean entropy and length, and the shares of them that were cut and that used a tool."""
    generated_tokens = sum(len(reply.tokens) - len(reply.given) for reply in replies)
    metrics = {
        "entropy": sum(reply.entropy for reply in replies) / max(generated_tokens, 1),
        "completion_length": generated_tokens / len(replies),
        "truncated": sum(reply.is_cut for reply in replies) / len(replies),
    }
    if has_tools:
        metrics["tool_use"] = sum(bool(reply.messages) for reply in replies) / len(replies)
    return metrics


def _reward_metrics(rewards: Array) -> dict[str, float]:
    """Returns the rewards' mean and standard deviation, and the share of groups in which no two rewards differ.

    rewards: [prompts, samples], with NaN for a sample that has no reward. A group is one prompt's samples.
    """
    groups = [group[~np.isnan(group)] for group in rewards]
    all_rewards = np.concatenate(groups)
    if not len(all_rewards):
        return {"flat_groups": 1.0}
    flat_groups = sum(len(set(group.tolist())) < 2 for group in groups)
    return {
        "reward": float(all_rewards.mean()),
        "reward_std": float(all_rewards.std(ddof=1)) if len(all_rewards) > 1 else 0.0,
        "flat_groups": flat_groups / len(groups),
    }


def mean_metrics(batches: Sequence[Batch]) -> dict[str, float]:
    """Returns the mean of each metric over the evaluation batches that have it, weighted by their sizes."""
    names = dict.fromkeys(name for batch in batches for name in batch.metrics)
    means = {}
    for name in names:
        if name in _TRAINING_ONLY_METRICS:
            continue
        measured = [batch for batch in batches if name in batch.metrics]
        values = [batch.metrics[name] for batch in measured]
        sizes = [len(batch.examples) for batch in measured]
        means[name] = float(np.average(values, weights=sizes))
    return means
