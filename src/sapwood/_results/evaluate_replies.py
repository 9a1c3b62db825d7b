"""Evaluates a language model on data that has expected replies, for `sapwood eval` and the report.

It measures the loss of the expected replies, and then gets the model's own replies and scores those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from sapwood._console import progress, warn
from sapwood._data.batching.batches import Batch
from sapwood._data.read.constraints import constraint_columns
from sapwood._data.store.dataset import TokenDataset
from sapwood._errors import Refused
from sapwood._evaluation.labels import are_labels, label_results
from sapwood._evaluation.outcomes import Evaluation, RowLoss, SetResult, summarize
from sapwood._evaluation.outside import OutsideModel
from sapwood._evaluation.questions import Answer, Question, Row, RowNamer, generate_answers
from sapwood._evaluation.reply_outcomes import losses_by_row, outcomes_of
from sapwood._evaluation.scorers import Scorers
from sapwood._inference.generator import Generator
from sapwood._results.asking_outside import ask_outside
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._training.runner import ModelRunner

_EXAMPLES_PER_BATCH = 1024


class ReplyEvaluation:
    """The questions of some evaluation sets, ready to be put to a model. Making it loads no weights."""

    def __init__(
        self,
        files: ModelFiles,
        datasets: Mapping[str, TokenDataset],
        scorers: Scorers,
        keeps_replies: bool = False,
        with_rows: bool = False,
    ) -> None:
        """With `keeps_replies`, a reply isn't stopped early once it is too long to match the expected one.

        `with_rows` reads each question's messages too, which an outside model needs.
        """
        self._files = files
        self._config = files.config
        self._datasets = datasets
        self._scorers = scorers
        self._keeps_replies = keeps_replies
        self._generation = GenerationSetup(files)
        self.questions = {name: self._generation.questions(dataset, with_rows) for name, dataset in datasets.items()}
        if (keeps_replies or self._config.eval.scorers) and not any(self.questions.values()):
            raise Refused("Plain text has no answers, so there are no predictions to write or to score.")

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and its reply."""
        questions = [question for questions in self.questions.values() for question in questions]
        longest_prompt = max(len(question.context) for question in questions)
        return longest_prompt + self._generation.max_new_tokens_for(questions, only_matches=False)

    def run(self) -> Evaluation:
        """Loads the model, and evaluates it."""
        inference = InferenceSetup.here(self._files)
        runner = inference.runner()
        likelihoods = self.likelihoods(runner)
        with runner.sampling(inference.sampling()) as engine:
            return self.with_replies(likelihoods, self._generation.generator(engine))

    def likelihoods(self, runner: ModelRunner) -> dict[str, SetResult]:
        """Returns each set's result before any reply is generated: its rows' losses, and its pairs' preferences."""
        limit = self._config.eval.limit
        return {name: _likelihoods(runner, dataset, limit) for name, dataset in self._datasets.items()}

    def with_replies(self, likelihoods: Mapping[str, SetResult], generator: Generator) -> Evaluation:
        """Generates and scores the replies, and returns the whole evaluation."""
        answers_by_set = {}
        for name, questions in self.questions.items():
            max_new_tokens = self._generation.max_new_tokens_for(questions, self._stops_early(questions))
            with progress("Answering", len(questions) * generator.params.samples) as show:
                answers = generate_answers(questions, generator, self._generation.reader, max_new_tokens, show)
                answers_by_set[name] = list(answers)
        return self._evaluation(likelihoods, answers_by_set, stops_early=True)

    def ask(self, model: OutsideModel) -> Evaluation:
        """Evaluates a model in another engine. It has a loss only if it has these tokens, and can score a reply."""
        first_question = next(question for questions in self.questions.values() for question in questions)
        shares_tokens = model.has_tokens_of(self._files.template, first_question)
        likelihoods = {}
        answers_by_set = {}
        for name, questions in self.questions.items():
            stops_early = shares_tokens and self._stops_early(questions)
            max_new_tokens = self._generation.max_new_tokens_for(questions, stops_early)
            responses = ask_outside(model, questions, self._files, self._generation, max_new_tokens, shares_tokens)
            answers_by_set[name] = [response.answer for response in responses]
            losses = [response.loss for response in responses if not response.answer.sample]
            examples = len({question.row for question in questions})
            likelihoods[name] = SetResult(examples, losses=losses_by_row(questions, losses))
        return self._evaluation(likelihoods, answers_by_set, stops_early=shares_tokens)

    def _stops_early(self, questions: list[Question]) -> bool:
        """Returns whether a reply may be stopped once it is longer than any that is expected."""
        return self._generation.only_matches(questions) and not self._keeps_replies

    def _evaluation(
        self, likelihoods: Mapping[str, SetResult], answers_by_set: Mapping[str, list[Answer]], stops_early: bool
    ) -> Evaluation:
        """Scores the answers, and sums up each set and all together. `stops_early` is whether replies could do so."""
        tokenizer = self._files.template.tokenizer
        sets = {}
        scores_by_set = {}
        for name, answers in answers_by_set.items():
            outcomes = outcomes_of(answers, self._scorers.scores(answers), tokenizer, self._config.sampling.samples)
            sets[name] = replace(likelihoods[name], outcomes=outcomes)
            scores_by_set[name] = self._scores({name: sets[name]}, answers)
            scores_by_set[name]["cut_replies"] = self._count_cut_replies(self.questions[name], answers, stops_early)

        scores = self._scores(sets, [answer for answers in answers_by_set.values() for answer in answers])
        scores["cut_replies"] = sum(set_scores["cut_replies"] for set_scores in scores_by_set.values())
        if scores["cut_replies"]:
            warn(f"{scores['cut_replies']:,} of the replies were cut at their limit. eval.max_new_tokens sets it.")
        return Evaluation(scores | {"sets": scores_by_set}, sets)

    def _scores(self, sets: Mapping[str, SetResult], answers: Sequence[Answer]) -> dict[str, Any]:
        scores = summarize(sets, list(self._config.eval.scorers))
        scores["failed_replies"] = sum(answer.error is not None for answer in answers)
        if self._has_labels(answers):
            scores["labels"] = label_results(answers, self._files.template.tokenizer.decode)
        return scores

    def _count_cut_replies(self, questions: list[Question], answers: list[Answer], could_stop_early: bool) -> int:
        """Returns how many replies were cut at their limit, and might have scored otherwise had they gone on."""
        cut = [answer for answer in answers if answer.is_cut]
        if not could_stop_early or not self._stops_early(questions):
            return len(cut)
        max_new_tokens = self._generation.max_new_tokens_for(questions, only_matches=True)
        return sum(max_new_tokens < answer.question.expected_length for answer in cut)

    def _has_labels(self, answers: Sequence[Answer]) -> bool:
        """Returns whether the task is to pick a label: the choices are fixed, or the expected replies are labels."""
        sampling = self._config.sampling
        if answers and sampling.choices and not constraint_columns(sampling):
            return True
        return are_labels([answer.question.expected for answer in answers if not answer.sample])


def _likelihoods(runner: ModelRunner, dataset: TokenDataset, limit: int | None) -> SetResult:
    """Returns the loss of each row's expected replies, and for each pair whether the chosen side is likelier per token.

    A pair's rejected side has no part in the loss, and nor has a reply that is labelled undesirable.
    """
    losses: dict[Row, RowLoss] = {}
    preferred: dict[Row, bool] = {}
    row_of = RowNamer()
    for examples in dataset.in_order(_EXAMPLES_PER_BATCH, limit):
        named = [(row_of(example), example) for example in examples]
        desirable = [(row, example) for row, example in named if example.is_desirable is not False]
        if not desirable:
            continue
        batch = Batch.for_evaluation([example for _, example in desirable])
        batch_log_probs = iter(runner.score(batch).tolist())
        for row, example in desirable:
            targets = [tokens[is_target].tolist() for tokens, is_target in example.sequences()]
            log_probs = list(islice(batch_log_probs, len(targets)))
            if example.is_pair:
                chosen, rejected = (total / max(len(side), 1) for total, side in zip(log_probs, targets, strict=True))
                preferred[row] = chosen > rejected
                losses[row] = RowLoss.of(-log_probs[0], targets[0])
            else:
                losses[row] = RowLoss.of(-sum(log_probs), list(chain.from_iterable(targets)))
    return SetResult(min(limit or len(dataset), len(dataset)), losses=losses, preferred=preferred)
