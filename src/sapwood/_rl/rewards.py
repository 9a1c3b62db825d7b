"""GRPO's rewards: scorers and reward models, weighted and added up. A failure names the row that caused it.

A reward's title is the name under which it is reported.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sapwood._config.methods import Grpo
from sapwood._config.scorers import JUDGE
from sapwood._errors import Refused, UsersCodeFailed
from sapwood._evaluation.questions import Answer, Question
from sapwood._evaluation.scorers import Scorer, ScorerFailed, Scores, UsersScorer, load_scorer, mean_of, score
from sapwood._forest import Array
from sapwood._rl.episodes import MAX_REWARD

_ROWS_TRIED_FIRST = 4
_LOGGED = "logged/"  # before the names of the metrics that an episode keeps among its rewards


class StepRewards(NamedTuple):
    """The rewards of one step's answers."""

    totals: Array  # [answers] the weighted sums, with NaN where every reward gave `None` or the judge did
    metrics: dict[str, float]  # each reward's mean, and what the functions logged


class Rewards:
    """A run's rewards.

    `models` has the scorer for each reward that is a model, which loads only when it is first called. `steps` is the
    run's length, which reward functions can read.
    """

    def __init__(self, settings: Grpo, models: Mapping[str, Scorer], steps: int) -> None:
        self._settings = settings
        self._models = models
        self._steps = steps
        self._scorers = {title: models.get(title) or load_scorer(name) for title, name in settings.scorers.items()}
        # These are called for each episode, where its environment is. The others get a whole step's, on the first rank.
        self._episode_titles = [
            title for title, scorer in self._scorers.items() if settings.environment and _takes_environments(scorer)
        ]
        self._step_titles = [title for title in self._scorers if title not in self._episode_titles]

    @property
    def reads_environments(self) -> bool:
        """Whether any reward has to be called through `of_episode`."""
        return bool(self._episode_titles)

    def of_episode(self, answer: Answer, environment: Any, step: int) -> dict[str, float | None]:
        """Returns the scores of the rewards that take `environments`, and what they logged, for one episode."""
        logged: dict[str, list[float]] = {}
        scores_by_title = self._scores(self._episode_titles, [answer], step, logged, [environment])
        metrics = {f"{_LOGGED}{name}": values[-1] for name, values in logged.items()}
        return metrics | {title: scores[0] for title, scores in scores_by_title.items()}

    def try_on(self, questions: Sequence[Question], answer_with: Callable[[Question, int, str], Answer]) -> None:
        """Tries the rewards that aren't models before any weights load, and raises `Refused` if one is unusable.

        Each of the first rows is tried with its expected answer, if it has one, and with a reply that is no answer.
        `answer_with` makes an answer from a question, a sample's index and a text.
        """
        answers = []
        for question in questions[:_ROWS_TRIED_FIRST]:
            answers.append(answer_with(question, 0, question.expected or "1"))
            answers.append(answer_with(question, 1, "I don't know."))
        titles = self._step_titles - self._models.keys()
        try:
            scores_by_title = self._scores(titles, answers, step=0, logged={})
        except UsersCodeFailed as failure:
            raise Refused(str(failure)) from None

        has_answers = any(question.expected or question.expected_calls for question in questions)
        for title, scores in scores_by_title.items():
            is_built_in = title == self._settings.scorers[title]
            if is_built_in and title != "valid_json" and not has_answers:
                raise Refused(f"The reward {title} needs each row's answer. Name its column with data.response=COLUMN.")
            if (
                is_built_in
                and len(self._scorers) == 1
                and not self._settings.has_own_episodes
                and mean_of(scores) is None
            ):
                raise Refused(f"The reward {title} applies to none of the first rows' answers.")

    def of(self, answers: Sequence[Answer], step: int, given: Sequence[Mapping[str, float | None]] = ()) -> StepRewards:
        """Returns each answer's total reward, and the metrics to log for the step.

        `given` has the rewards that each answer's episode has already given. An environment's or an agent's weighs one.
        """
        logged: dict[str, list[float]] = {}
        scores_by_title = self._scores(self._step_titles, answers, step, logged)
        weights = self._settings.weights
        for title in dict.fromkeys(chain.from_iterable(given)):
            values = [rewards.get(title) for rewards in given]
            if title.startswith(_LOGGED):
                logged[title.removeprefix(_LOGGED)] = [value for value in values if value is not None]
            else:
                scores_by_title[title] = values
                weights.setdefault(title, 1.0)
        # [rewards, answers], in which a score of None has become NaN.
        weighted = np.array([np.array(scores_by_title[title], float) * weight for title, weight in weights.items()])
        is_unscored = np.isnan(weighted).all(0)
        metrics = {}
        if self._settings.uses_judge:
            lacks_verdict = np.array([value is None for value in scores_by_title[JUDGE]])
            metrics["judge_unscored"] = float(lacks_verdict.mean())
            if weights[JUDGE]:  # the other rewards' sum would count the missing score as zero
                is_unscored |= lacks_verdict
        totals = np.where(is_unscored, np.nan, np.nansum(weighted, 0))

        for title, scores in (logged | scores_by_title).items():
            mean = mean_of(scores)
            if mean is not None:
                metrics[f"reward/{title}"] = mean
        return StepRewards(totals, metrics)

    def _scores(
        self,
        titles: Collection[str],
        answers: Sequence[Answer],
        step: int,
        logged: dict[str, list[float]],
        environments: list[Any] | None = None,
    ) -> dict[str, Scores]:
        """Returns the scores of the rewards in `titles`. What the functions pass to `log_metric` goes in `logged`."""
        trl_keywords: dict[str, Any] = {
            "trainer_state": SimpleNamespace(global_step=max(step - 1, 0), max_steps=self._steps),
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda *_, **__: None,
        }
        if environments:
            trl_keywords["environments"] = environments
        run_scorers = partial(score, keywords=trl_keywords, seconds=self._settings.timeout_seconds)
        scorers = {title: scorer for title, scorer in self._scorers.items() if title in titles}
        try:
            scores_by_title = run_scorers(scorers, answers)
        except ScorerFailed as failure:
            score_again = partial(run_scorers, {failure.title: self._scorers[failure.title]})
            where_and_why = _locate_failure(score_again, answers, failure)
            raise UsersCodeFailed(f"The reward {failure.title} failed{where_and_why}") from None

        for title, scores in scores_by_title.items():
            for answer, value in zip(answers, scores, strict=True):
                if value is not None and not abs(value) <= MAX_REWARD:  # written so that NaN is caught too
                    where = _describe_row(answer)
                    raise UsersCodeFailed(f"The reward {title} gave {value} {where}. To skip one, give None.")
        return scores_by_title


def _takes_environments(scorer: Scorer) -> bool:
    """Returns whether a user's function has the parameter `environments`, or looks that up among its `**kwargs`."""
    if not isinstance(scorer, UsersScorer):
        return False
    constants = getattr(getattr(inspect.unwrap(scorer.function), "__code__", None), "co_consts", ())
    return "environments" in (*inspect.signature(scorer.function).parameters, *constants)


def _locate_failure(
    score_again: Callable[[list[Answer]], object], answers: Sequence[Answer], failure: ScorerFailed
) -> str:
    """Calls a failed reward again with each row's answers alone. Returns the end of a message: which row, and why."""
    for _, group in groupby(answers, key=lambda answer: answer.question.number):
        row_answers = list(group)
        try:
            score_again(row_answers)
        except ScorerFailed as row_failure:
            return f" {_describe_row(row_answers[0])}: {row_failure}"
    return f" on a step's rows together, and on none alone: {failure}"


def _describe_row(answer: Answer) -> str:
    return f"for {answer.question.file}, line {answer.question.line}"
