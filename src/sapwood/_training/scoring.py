"""Generates and scores the model's replies to the evaluation sets during a run, with its current weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

from sapwood._console import progress
from sapwood._evaluation.questions import Answer, Question, QuestionSet, generate_answers
from sapwood._evaluation.scorers import Scorers, mean_of
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._inference.replies import ReplyReader
from sapwood._training.runner import ModelRunner


@dataclass(frozen=True)
class ReplyScoring:
    """Evaluates a model by its replies. Each rank answers its share of the questions, and rank 0 scores them all."""

    sets: dict[str, QuestionSet]
    scorers: Scorers
    generator_for: Callable[[Engine], Generator]
    reader: ReplyReader

    def run(self, runner: ModelRunner) -> dict[str, float]:
        """Returns each scorer's mean over all the sets together and, if there are several sets, on each."""
        world = runner.mesh.world
        answers_by_rank = world.all_gather_object(self._local_answers(runner))
        return world.run_on_rank0(lambda: self._mean_scores(answers_by_rank))

    def _local_answers(self, runner: ModelRunner) -> dict[str, list[Answer]]:
        """Returns the answers to this rank's share of each set's questions, ready to be sent to the other ranks."""
        world = runner.mesh.world
        answers_by_set = {}
        with runner.sampling() as engine:
            generator = self.generator_for(engine)
            for name, question_set in self.sets.items():
                questions = question_set.questions[world.rank :: world.size]
                with progress("Answering", len(questions) * generator.params.samples) as show:
                    answers = generate_answers(questions, generator, self.reader, question_set.max_new_tokens, show)
                    answers_by_set[name] = list(map(_strip_question, answers))
        return answers_by_set

    def _mean_scores(self, answers_by_rank: list[dict[str, list[Answer]]]) -> dict[str, float]:
        """Scores all ranks' answers, and returns the means by the names of their metrics."""
        scores_by_set = {}
        for name, question_set in self.sets.items():
            gathered = chain.from_iterable(rank_answers[name] for rank_answers in answers_by_rank)
            in_order = sorted(gathered, key=lambda answer: (answer.question.number, answer.sample))
            answers = [_restore_question(answer, question_set.questions) for answer in in_order]
            scores_by_set[name] = self.scorers.scores(answers)

        means = {}
        titles = next(iter(scores_by_set.values()))  # every set has the same scorers
        for title in titles:
            all_scores = chain.from_iterable(scores[title] for scores in scores_by_set.values())
            means[f"eval_{title}"] = mean_of(list(all_scores))
        if len(scores_by_set) > 1:
            for name, scores in scores_by_set.items():
                for title in scores:
                    means[f"eval_{title}/{name}"] = mean_of(scores[title])
        return {key: mean for key, mean in means.items() if mean is not None}


def _strip_question(answer: Answer) -> Answer:
    """Returns an answer without its question's content. Every rank has the questions, so the number is enough."""
    question = answer.question
    stripped = Question(question.number, question.file, question.line, question.context[:0], "", 0)
    return replace(answer, question=stripped)


def _restore_question(answer: Answer, questions: list[Question]) -> Answer:
    """Returns an answer with its whole question again."""
    return replace(answer, question=questions[answer.question.number])
