"""Runs evaluations during training, and keeps track of which one was the best."""

import math
from dataclasses import dataclass, replace

from sapwood._config.sampling import Eval
from sapwood._config.scorers import JUDGE
from sapwood._data.batching.batches import Batch
from sapwood._data.store.dataset import TokenDataset
from sapwood._hashing import digest
from sapwood._objectives.base import Objective
from sapwood._rl.metrics import mean_metrics
from sapwood._training.runner import ModelRunner
from sapwood._training.sampled import Sampler
from sapwood._training.scoring import ReplyScoring

_EVAL_EXAMPLES_PER_RANK = 256  # in one batch


@dataclass(frozen=True)
class Best:
    """The best evaluation so far. Checkpoints store it under these field names."""

    on: str  # a digest of which examples were evaluated; results on others can't be compared
    step: int | None = None
    loss: float | None = None
    evaluations_since: int = 0
    score: float | None = None  # the reward, or the score of the scorer that `eval.best` names


class Evaluator:
    """Scores the evaluation sets with the run's objective, and keeps the best result so far."""

    def __init__(
        self,
        runner: ModelRunner,
        objective: Objective,
        datasets: dict[str, TokenDataset],
        settings: Eval,
        scoring: ReplyScoring | None = None,
        sampler: Sampler | None = None,
        best: Best | None = None,
    ) -> None:
        """`best` is the best evaluation so far, if the run is resumed. It is dropped if it was on other examples."""
        self._runner = runner
        self._objective = objective
        self._datasets = datasets
        self._settings = settings
        self._scoring = scoring
        self._sampler = sampler
        self.last_step: int | None = None

        fingerprints = [dataset.fingerprint for dataset in datasets.values()]
        scorer_titles = [] if settings.best == "loss" else [settings.best_title]
        if settings.best == JUDGE and scoring and scoring.scorers.judge:  # another judge's scores can't be compared
            scorer_titles.append(scoring.scorers.judge.fingerprint())
        evaluated_on = digest(fingerprints, settings.limit, *scorer_titles)
        if best and best.on == evaluated_on:
            self.best = best
        else:
            self.best = Best(evaluated_on)

    @property
    def has_lost_patience(self) -> bool:
        """Whether `eval.patience` evaluations in a row have failed to improve on the best one."""
        patience = self._settings.patience or math.inf
        return self.best.evaluations_since >= patience

    @property
    def has_sets(self) -> bool:
        """Whether the run has anything to evaluate on."""
        return bool(self._datasets)

    def previous_step(self, step: int) -> int:
        """Returns the step of the evaluation before the regular one at this step."""
        return step - (self._settings.every or step)

    def is_due(self, step: int, is_last: bool) -> bool:
        """Returns whether to evaluate now: at step 0, every `eval.every` steps and at the end, but once at a step."""
        if not self._datasets or step == self.last_step:
            return False
        is_regular = self._settings.every is not None and step % self._settings.every == 0
        return is_last or step == 0 or is_regular

    def run(self, step: int) -> dict[str, float]:
        """Evaluates the model at this step, updates `best`, and returns what `measure` does."""
        self.last_step = step
        metrics = self.measure()
        if step:
            self._update_best(step, metrics)
        return metrics

    def measure(self) -> dict[str, float]:
        """Returns the means over all the sets together and, if there are several, the loss or the reward on each."""
        results = {name: self._evaluate(dataset) for name, dataset in self._datasets.items()}
        metrics = _weighted_means(list(results.values()))
        if len(results) > 1:
            for name, (means, _) in results.items():
                metrics |= {f"eval_{key}/{name}": means[key] for key in ("loss", "reward") if key in means}
        if self._scoring:
            metrics |= self._scoring.run(self._runner)
        return metrics

    def _update_best(self, step: int, metrics: dict[str, float]) -> None:
        """Makes this evaluation the best one if it is better, and otherwise counts it against the patience."""
        title = "reward" if self._settings.best == "loss" else self._settings.best_title
        candidate = Best(self.best.on, step, metrics.get("eval_loss"), score=metrics.get(f"eval_{title}"))
        if _merit(candidate) > _merit(self.best):
            self.best = candidate
        else:
            self.best = replace(self.best, evaluations_since=self.best.evaluations_since + 1)

    def _evaluate(self, dataset: TokenDataset) -> tuple[dict[str, float], float]:
        """Returns the mean of each metric on one set, and the set's weight in the means over all sets."""
        groups = dataset.in_order(_EVAL_EXAMPLES_PER_RANK * self._runner.packer.ranks, self._settings.limit)
        if not self._sampler:
            return self._runner.evaluate(self._objective, (Batch.for_evaluation(examples) for examples in groups))
        batches = list(self._sampler.for_evaluation(groups))
        if self._sampler.rollouts.rewards:
            return mean_metrics(batches), sum(len(batch.examples) for batch in batches)
        return self._runner.evaluate(self._objective, batches)


def _weighted_means(results: list[tuple[dict[str, float], float]]) -> dict[str, float]:
    """Returns each metric's mean over the sets that have it, given each set's means and its weight."""
    names = dict.fromkeys(name for means, _ in results for name in means)
    metrics = {}
    for name in names:
        weighted = [(means[name], weight) for means, weight in results if name in means]
        total = sum(mean * weight for mean, weight in weighted)
        total_weight = sum(weight for _, weight in weighted)
        metrics[f"eval_{name}"] = total / total_weight
    return metrics


def _merit(evaluation: Best) -> tuple[float, float]:
    """Returns a key by which a better evaluation is larger. Between equal scores, the lower loss wins."""
    score = -math.inf if evaluation.score is None else evaluation.score
    negative_loss = -math.inf if evaluation.loss is None else -evaluation.loss
    return score, negative_loss
