"""The scorer named `judge`, which asks a model about each reply that it has no verdict for yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from sapwood._console import progress, say, warn
from sapwood._evaluation.judge.rubric import Rubric
from sapwood._evaluation.judge.verdicts import Verdict, VerdictLog
from sapwood._evaluation.questions import Answer
from sapwood._hashing import digest

_FILE_IN_A_RUN = "verdicts.jsonl"
Keep = Callable[[dict[str, Verdict]], None]


class JudgeModel(Protocol):
    """The model behind a judge, which runs here or on a server."""

    name: str

    @property
    def weight_bytes(self) -> int:
        """The memory that it takes on the device."""

    @property
    def fingerprint(self) -> str:
        """A digest of which model it is, wherever it lies."""

    def check(self) -> None:
        """Raises `Refused` if the model can't be asked. It loads no weights."""

    def judge(self, requests: Mapping[str, str], keep: Keep, on_progress: Callable[[int], None]) -> None:
        """Gives `keep` a verdict for each request, by its key. Raises `UsersCodeFailed` if it fails for good."""


@dataclass(frozen=True)
class Judge:
    """Scores replies from 0 to 1, with None for one that gets no score.

    The `cache` is shared by all commands, and may be deleted. So a run also keeps each verdict that it uses in its own
    folder, which is read first.
    """

    model: JudgeModel
    rubric: Rubric
    cache: VerdictLog
    run_log: VerdictLog | None = None

    @property
    def weight_bytes(self) -> int:
        """The memory that the judge takes on the device."""
        return self.model.weight_bytes

    def for_run(self, folder: Path) -> "Judge":
        """Returns the judge that keeps its verdicts in a run's folder too."""
        return replace(self, run_log=VerdictLog(folder / _FILE_IN_A_RUN))

    def fingerprint(self) -> str:
        """Returns a digest of the model and the rubric."""
        return digest(self.model.fingerprint, self.rubric.text)

    def check(self) -> None:
        """Refuses a judge that can't be asked, and says how its verdicts will be read."""
        self.model.check()
        say(f"Scores named judge are model-judged, from 0 to 1: {self.model.name} answers {self.rubric.scale.wording}.")

    def __call__(self, answers: Sequence[Answer]) -> list[float | None]:
        """Returns each answer's score, and warns of those that have none."""
        requests = [self.rubric.request_for(answer) for answer in answers]
        keys = [digest(self.model.fingerprint, request) for request in requests]
        verdicts_by_key = self._verdicts_for(dict(zip(keys, requests, strict=True)))
        verdicts = [verdicts_by_key[key] for key in keys]
        _warn_of_unscored(answers, verdicts)
        return [verdict.score for verdict in verdicts]

    def _verdicts_for(self, requests: dict[str, str]) -> dict[str, Verdict]:
        """Returns each request's verdict by its key, once all of them are on the disk."""
        in_run = self.run_log.verdicts if self.run_log else {}
        verdicts = {key: in_run[key] for key in requests if key in in_run}

        def use(new_verdicts: dict[str, Verdict]) -> None:
            verdicts.update(new_verdicts)
            if self.run_log:
                self.run_log.add(new_verdicts)

        def keep(new_verdicts: dict[str, Verdict]) -> None:
            # The cache comes first: after a kill between the two, the run reads the verdict from there.
            self.cache.add({key: verdict for key, verdict in new_verdicts.items() if not verdict.is_refusal})
            use(new_verdicts)

        cached = self.cache.verdicts
        use({key: cached[key] for key in requests if key in cached and key not in verdicts})
        missing = {key: request for key, request in requests.items() if key not in verdicts}
        if missing:
            with progress("Judging", len(missing)) as show:
                self.model.judge(missing, keep, show)
        if self.run_log:
            self.run_log.sync()
        return verdicts


def _warn_of_unscored(answers: Sequence[Answer], verdicts: Sequence[Verdict]) -> None:
    unscored = [index for index, verdict in enumerate(verdicts) if verdict.score is None]
    if not unscored:
        return
    question = answers[unscored[0]].question
    warn(
        f"the judge gave no score to {len(unscored):,} of {len(answers):,} replies, which are left out. "
        f"For {question.file}, line {question.line}, {verdicts[unscored[0]].why_none}"
    )
