"""Loads the user's functions that a run calls, and tries them before any weight loads."""

from dataclasses import dataclass, replace
from pathlib import Path

from sapwood._config.scorers import JUDGE
from sapwood._errors import Refused, UsersCodeFailed
from sapwood._evaluation.scorers import Scorers
from sapwood._setup.reward_models import ScoringModels, judge_among
from sapwood._setup.rollouts import RolloutSetup
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.scoring import warn_of_idle_judge
from sapwood._training.callbacks import Callbacks
from sapwood._training.scoring import ReplyScoring
from sapwood._user_code import load_function


@dataclass(frozen=True)
class UsersCode:
    """The parts of a run that hold the user's functions. `plan` and `verify` do without them."""

    callbacks: Callbacks
    scoring: ReplyScoring | None  # if `eval.metrics` or `eval.best` scores replies
    rollouts: RolloutSetup | None  # with the rewards and tools, if the run trains on its own samples


def load_users_code(setup: RunSetup, output: Path, is_first_rank: bool) -> UsersCode:
    """Loads the functions, and refuses a `loss` that fails on the first batch. Only the first rank has callbacks."""
    names = setup.config.callbacks if is_first_rank else ()
    callbacks = Callbacks({name: load_function(name) for name in names}, output)
    _try_loss(setup)
    warn_of_idle_judge(setup.config)
    if judge := judge_among(setup.reward_models):
        models: ScoringModels = setup.reward_models | {JUDGE: judge.for_run(output)}
        setup = replace(setup, reward_models=models)
    return UsersCode(callbacks, _reply_scoring(setup), rollout_setup(setup))


def rollout_setup(setup: RunSetup) -> RolloutSetup | None:
    """Returns what samples and rewards a run's replies, if it trains on its own samples."""
    if not setup.generation or not setup.config.samples_to_train:
        return None
    datasets = [*setup.data.whole, *setup.data.evals.values()]
    return RolloutSetup(setup.model.files, setup.generation, setup.reward_models, datasets, setup.batches().total)


def _reply_scoring(setup: RunSetup) -> ReplyScoring | None:
    """Returns what generates and scores replies at each evaluation, if the run has questions to answer."""
    generation = setup.generation
    if not generation or not setup.questions:
        return None
    scorers = Scorers(setup.config.eval.scorers, judge_among(setup.reward_models))
    return ReplyScoring(setup.questions, scorers, generation.generator, generation.reader)


def _try_loss(setup: RunSetup) -> None:
    """Refuses a user's `loss` that fails to weigh the first batch's examples."""
    loss = setup.method.users_loss
    if loss is None:
        return
    try:
        first_batch = next(iter(setup.batches()))
        for example in first_batch.examples:
            loss.weight_of(example)
    except UsersCodeFailed as failure:
        raise Refused(str(failure)) from None
