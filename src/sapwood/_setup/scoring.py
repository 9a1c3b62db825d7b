"""Builds the scorers of an evaluation, with the judge if the config names one."""

from sapwood import _files
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._evaluation.judge.rubric import Rubric
from sapwood._evaluation.judge.scorer import Judge, JudgeModel
from sapwood._evaluation.judge.served import ServedJudge
from sapwood._evaluation.judge.verdicts import VerdictLog
from sapwood._evaluation.scorers import Scorers
from sapwood._hashing import digest
from sapwood._setup.local_judge import LocalJudge
from sapwood._setup.model_files import ModelFiles

_SECONDS_FOR_A_VERDICT = 300


def scorers_for(files: ModelFiles) -> Scorers:
    """Returns the scorers that `eval.metrics` and `eval.best` name. It refuses one that can't work."""
    config = files.config
    if not config.eval.uses_judge:
        warn_of_idle_judge(config)
        return Scorers(config.eval.scorers)
    judge = judge_for(config)
    judge.check()
    return Scorers(config.eval.scorers, judge)


def judge_for(config: Config) -> Judge:
    """Returns the judge of a config that uses one. It loads no weights, and opens no connection."""
    settings = config.judge
    assert settings.model and settings.rubric
    rubric = Rubric(settings.rubric)
    model: JudgeModel
    if settings.url:
        timeout = config.grpo.timeout_seconds if config.grpo else _SECONDS_FOR_A_VERDICT
        model = ServedJudge(settings.url, settings.model, rubric, timeout)
    else:
        model = LocalJudge(settings.model, rubric, config.device, config.trust_remote_code)
    # Each URL has a file of its own, since two servers may give one id to different models.
    cache = _files.cache_folder(config.data.cache) / "verdicts" / f"{digest(settings.url, settings.rubric)}.jsonl"
    return Judge(model, rubric, VerdictLog(cache))


def warn_of_idle_judge(config: Config) -> None:
    """Warns if the config describes a judge that none of its scorers or rewards is."""
    if any(config.judge.model_dump().values()) and not config.uses_judge:
        warn("the judge's settings do nothing, since neither eval.metrics nor grpo.rewards has judge in it.")
