"""Evaluates a language model on data that has expected replies, for `sapwood eval`.

It measures the loss of the expected replies, and then generates the model's own replies and scores those.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sapwood._config.schema import Config
from sapwood._console import progress, warn
from sapwood._data.batching.batches import Batch
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.read.constraints import constraint_columns
from sapwood._data.store.dataset import TokenDataset
from sapwood._errors import Refused
from sapwood._evaluation.labels import are_labels, label_results
from sapwood._evaluation.questions import Answer, generate_answers
from sapwood._evaluation.scorers import Scorers, Scores, exact_match, mean_of, tool_call
from sapwood._inference.replies import finish_reason
from sapwood._objectives.held_out import ReplyLikelihood
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._training.runner import ModelRunner

_EXAMPLES_PER_BATCH = 1024


@dataclass
class _Tally:
    """All that was measured on one evaluation set, as sums and lists so that sets can be combined."""

    examples: int = 0
    loss: float = 0.0  # summed over the targets
    targets: int = 0
    pairs: int = 0
    preferred: int = 0  # the pairs whose chosen reply is likelier, per token, than the rejected one
    answers: list[Answer] = field(default_factory=list)
    scores: dict[str, Scores] = field(default_factory=dict)  # of each answer, by the scorer's title
    cut_replies: int = 0  # those that might have scored otherwise, had they gone on


def evaluate_replies(
    files: ModelFiles, datasets: dict[str, TokenDataset], scorers: Scorers, keeps_replies: bool
) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """Returns the scores, over all sets and for each, and the rows for `--predictions`.

    With `keeps_replies`, a reply isn't stopped early once it is too long to match the expected one.
    """
    config = files.config
    tokenizer = files.template.tokenizer
    generation = GenerationSetup(files)
    inference = InferenceSetup.here(files)
    questions_by_set = {name: generation.questions(dataset) for name, dataset in datasets.items()}
    if (keeps_replies or config.eval.scorers) and not any(questions_by_set.values()):
        raise Refused("Plain text has no answers, so there are no predictions to write or to score.")

    runner = inference.runner()
    tallies = {name: _tally_loss(runner, dataset, config.eval.limit) for name, dataset in datasets.items()}
    with runner.sampling(inference.sampling()) as engine:
        generator = generation.generator(engine)
        for name, tally in tallies.items():
            questions = questions_by_set[name]
            only_matches = generation.only_matches(questions) and not keeps_replies
            max_new_tokens = generation.max_new_tokens_for(questions, only_matches)
            with progress("Answering", len(questions) * config.sampling.samples) as show:
                tally.answers = list(generate_answers(questions, generator, generation.reader, max_new_tokens, show))
            tally.scores = scorers.scores(tally.answers)
            tally.cut_replies = _count_cut_replies(tally.answers, max_new_tokens, only_matches)

    scores = _metrics(config, tokenizer, *tallies.values())
    if scores["cut_replies"]:
        warn(f"{scores['cut_replies']:,} of the replies were cut at their limit. eval.max_new_tokens sets it.")
    by_set = {name: _metrics(config, tokenizer, tally) for name, tally in tallies.items()}
    return scores | {"sets": by_set}, _prediction_rows(tallies, config, tokenizer)


def _tally_loss(runner: ModelRunner, dataset: TokenDataset, limit: int | None) -> _Tally:
    """Returns a tally that has the loss of the expected replies, and no answers yet."""
    batches = map(Batch.for_evaluation, dataset.in_order(_EXAMPLES_PER_BATCH, limit))
    means, normalizer = runner.evaluate(ReplyLikelihood(), batches)
    return _Tally(
        examples=min(limit or len(dataset), len(dataset)),
        loss=means["loss"] * normalizer,
        targets=round(means["targets"] * normalizer),
        pairs=round(means["pairs"] * normalizer),
        preferred=round(means["preferred"] * normalizer),
    )


def _count_cut_replies(answers: list[Answer], max_new_tokens: int, only_matches: bool) -> int:
    """Returns how many replies were cut at their limit, and might have scored otherwise had they gone on."""
    cut = [answer for answer in answers if answer.is_cut]
    if not only_matches:
        return len(cut)
    return sum(max_new_tokens < answer.question.expected_length for answer in cut)


def _prediction_rows(tallies: dict[str, _Tally], config: Config, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Yields a row for each answer: where its question is, what was expected, what was said, and its scores."""
    for name, tally in tallies.items():
        for index, answer in enumerate(tally.answers):
            question = answer.question
            row: dict[str, Any] = {"set": name, "file": question.file, "line": question.line}
            if config.sampling.samples > 1:
                row["sample"] = answer.sample
            row["prompt"] = tokenizer.decode(question.context.tolist())
            row["expected"] = question.expected
            row["prediction"] = answer.text
            row["finish_reason"] = finish_reason(answer.is_cut)
            row["match"] = exact_match(answer)
            if answer.reply.reasoning:
                row["reasoning"] = answer.reply.reasoning
            if question.expected_calls:
                row["expected_calls"] = question.expected_calls
                row["predicted_calls"] = answer.reply.calls
            for title, scores in tally.scores.items():
                row[title] = scores[index]
            yield row


def _metrics(config: Config, tokenizer: Tokenizer, *tallies: _Tally) -> dict[str, Any]:
    """Returns the scores of one or more evaluation sets, taken together."""
    total_loss = sum(tally.loss for tally in tallies)
    targets = sum(tally.targets for tally in tallies)
    loss = total_loss / max(targets, 1)
    pairs = sum(tally.pairs for tally in tallies)
    preferred = sum(tally.preferred for tally in tallies)
    answers = [answer for tally in tallies for answer in tally.answers]

    scorer_means = {}
    for title in config.eval.scorers:
        scores = [score for tally in tallies for score in tally.scores[title]]
        scorer_means[title] = mean_of(scores)
    has_labels = _has_labels(config, answers)
    return {
        "examples": sum(tally.examples for tally in tallies),
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),  # much more would overflow
        "exact_match": mean_of([exact_match(answer) for answer in answers]),
        "tool_call_match": mean_of([tool_call(answer) for answer in answers]),
        "chosen_preferred": preferred / pairs if pairs else None,
        **scorer_means,
        "metrics": list(scorer_means),
        "cut_replies": sum(tally.cut_replies for tally in tallies),
        "labels": label_results(answers, tokenizer.decode) if has_labels else None,
    }


def _has_labels(config: Config, answers: list[Answer]) -> bool:
    """Returns whether the task is to pick a label: the choices are fixed, or the expected replies are labels."""
    if not answers:
        return False
    if config.sampling.choices and not constraint_columns(config.sampling):
        return True
    first_samples = [answer for answer in answers if not answer.sample]
    return are_labels([answer.question.expected for answer in first_samples])
