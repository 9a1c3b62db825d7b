"""Evaluates a model with a scoring head, for `sapwood eval`: a classifier, or a reward model, which has one label."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sapwood._console import progress
from sapwood._data.batching.batches import Batch
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.examples import Example
from sapwood._data.store.dataset import TokenDataset
from sapwood._evaluation.labels import label_results
from sapwood._evaluation.outcomes import Evaluation, Outcome, SetResult, summarize
from sapwood._evaluation.questions import Answer, Question, RowNamer
from sapwood._forest import Array
from sapwood._objectives.base import Context, Objective
from sapwood._objectives.held_out import WithLogits
from sapwood._objectives.registry import objective_class
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._training.runner import ModelRunner

_EXAMPLES_PER_BATCH = 512


class _HeadOutput(NamedTuple):
    """What a scoring head gave for one example."""

    example: Example
    logits: Array  # [labels], or [2] for the rewards of the chosen and the rejected reply
    mean_loss: float  # over the example's evaluation set


def evaluate_head(files: ModelFiles, datasets: Mapping[str, TokenDataset]) -> Evaluation:
    """Loads the model, and evaluates it."""
    runner = InferenceSetup.here(files).runner()
    objective = objective_class(files.task.kind)(Context(runner))
    limit = files.config.eval.limit
    outputs_by_set = {name: _run_head(runner, objective, dataset, limit) for name, dataset in datasets.items()}

    labels = files.base.labels
    sets = {name: SetResult(len(outputs), _outcomes(outputs, labels)) for name, outputs in outputs_by_set.items()}
    scores_by_set = {name: _scores({name: sets[name]}, outputs, files) for name, outputs in outputs_by_set.items()}
    all_outputs = [output for outputs in outputs_by_set.values() for output in outputs]
    return Evaluation(_scores(sets, all_outputs, files) | {"sets": scores_by_set}, sets)


def _run_head(runner: ModelRunner, objective: Objective, dataset: TokenDataset, limit: int | None) -> list[_HeadOutput]:
    """Runs the model on up to `limit` examples of a set, and returns the head's output for each."""
    examples: list[Example] = []

    def batches(show: Callable[[int], None]) -> Iterator[Batch]:
        for group in dataset.in_order(_EXAMPLES_PER_BATCH, limit):
            yield Batch.for_evaluation(group)
            examples.extend(group)
            show(len(examples))

    recorder = WithLogits(objective)
    num_examples = min(limit or len(dataset), len(dataset))
    with progress("Scoring", num_examples) as show:
        means, _ = runner.evaluate(recorder, batches(show))
    all_logits = recorder.logits.reshape(len(examples), -1)
    return [_HeadOutput(example, logits, means["loss"]) for example, logits in zip(examples, all_logits, strict=True)]


def _scores(sets: Mapping[str, SetResult], outputs: Sequence[_HeadOutput], files: ModelFiles) -> dict[str, Any]:
    """Returns the loss and the accuracy of some sets' outputs, and a classifier's results by label."""
    scores = summarize(sets)
    scores["loss"] = float(np.mean([output.mean_loss for output in outputs]))
    labels = files.base.labels
    if len(labels) > 1:
        scores["labels"] = label_results(_as_answers(outputs, labels), files.template.tokenizer.decode)
    return scores


def _outcomes(outputs: Sequence[_HeadOutput], labels: Sequence[str]) -> list[Outcome]:
    """Returns what the head said of each example, and whether it was right."""
    row_of = RowNamer()
    outcomes = []
    for example, logits, _ in outputs:
        line: dict[str, Any] = {"file": example.file, "line": example.line}
        if len(labels) == 1:
            chosen, rejected = logits.tolist()
            said = "chosen" if chosen > rejected else "rejected"
            line |= {"chosen": chosen, "rejected": rejected, "match": chosen > rejected}
            scores = {"chosen_preferred": line["match"]}
        else:
            expected = labels[example.sequences()[0][0][-1]]  # an example's last token is the index of its label
            said = labels[int(logits.argmax())]
            line |= {"expected": expected, "prediction": said, "match": expected == said}
            scores = {"exact_match": line["match"]}
        outcomes.append(Outcome(row_of(example), 0, 0, ParsedReply.plain(said), scores, line.copy))
    return outcomes


def _as_answers(outputs: Sequence[_HeadOutput], labels: Sequence[str]) -> list[Answer]:
    """Returns a classifier's outputs as though a language model had replied with the likeliest label's name."""
    answers = []
    for number, output in enumerate(outputs):
        example = output.example
        tokens, _ = example.sequences()[0]
        expected = labels[tokens[-1]]  # an example's last token is the index of its label
        question = Question(number, example.file, example.line, tokens[:-1], expected, expected_length=1)
        reply = ParsedReply.plain(labels[int(output.logits.argmax())])
        answers.append(Answer(question, sample=0, reply=reply))
    return answers
