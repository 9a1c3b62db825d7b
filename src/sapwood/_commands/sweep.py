"""`sapwood sweep`: trains a run for each combination of some settings, and ranks the runs. Run again, it goes on.

A point is one such combination: the value of each swept setting, by its dotted key.
"""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._commands.report import report
from sapwood._commands.train import train
from sapwood._config.schema import Config
from sapwood._console import say, warn
from sapwood._errors import Refused, SapwoodError, Stopped, first_line
from sapwood._hashing import digest
from sapwood._process import command_settings
from sapwood._report import PAGE_NAME
from sapwood._report.ranking import ranking
from sapwood._report.seen import ReportedRun
from sapwood._results.reporting import read_run

Point = Mapping[str, Any]
_MAX_NAME_LENGTH = 100
_MAX_HALVINGS = 3  # so the first comes after an eighth of the steps; earlier scores say little of the last
# The settings that have no effect on a run's examples.
_NON_DATA_SETTINGS = re.compile(r"seed|steps|epochs|precision|(batch|dpo|kto|lora|memory|optimizer|schedule)\b.*")


def folder_name(point: Point) -> str:
    """Returns the name of a point's run. It depends on that point alone, so a wider grid finds the runs that it has."""
    full_name = "_".join(f"{key}-{value}" for key, value in sorted(point.items()))
    safe_name = re.sub(r"[^a-z0-9_.+-]+", "-", full_name.lower())[:_MAX_NAME_LENGTH]
    if safe_name == full_name:
        return safe_name
    return f"{safe_name.strip('-')}-{digest(full_name)[:6]}"  # the digest keeps altered names apart


@command_settings()
def sweep(runs: Sequence[tuple[Point, Config]], output: Path, halve: bool = False) -> dict[str, Any]:
    """Trains each point's config in turn, writes a report in `output`, and returns the ranking and the failures.

    With `halve`, the runs pause a few times on the way, and each time only the better half go on.
    """
    if halve and not all(config.data.eval for _, config in runs):
        raise Refused("Halving compares the runs on held-out rows. Name some with data.eval, as in data.eval=0.1.")
    contest = _Contest({str(_files.path_of(config.output or "")): (point, config) for point, config in runs})
    halvings = min(math.ceil(math.log2(len(runs))), _MAX_HALVINGS) if halve else 0
    for remaining in range(halvings, 0, -1):
        contest.drop_the_worse_half(contest.train(pause_at=0.5**remaining))
    contest.train()

    ranked = ranking(contest.read_running())
    for caution in (*ranked.cautions, *ranked.obstacles):
        warn(caution)
    table = [contest.row(run.name, ranked.key, value) for run, value in ranked.order]
    folders = [Path(row["output"]) for row in table + contest.dropped]
    return {
        "best": table[0]["output"],
        "ranked_by": ranked.key,
        "runs": table,
        "dropped": contest.dropped,
        "failed": [{"settings": point, "error": first_line(error)} for point, error in contest.failed],
        "report": str(report(folders, output / PAGE_NAME, answers=0)),
    }


class _Contest:
    """A sweep's runs: those that are still in it, those that were dropped, and those that failed."""

    def __init__(self, runs: dict[str, tuple[Point, Config]]) -> None:
        """`runs` has each run's point and config, by its folder."""
        self._running = runs
        self._first_run_by_data: dict[str, str] = {}  # by a digest of the settings that may decide a run's examples
        self.dropped: list[dict[str, Any]] = []  # rows of the table, with the last to be dropped first
        self.failed: list[tuple[Point, SapwoodError]] = []

    def train(self, pause_at: float | None = None) -> dict[str, int]:
        """Trains each run to its end, or to that share of its steps, and returns that step by the run's folder.

        A run that fails doesn't stop the others. Runs share a token store wherever their settings allow.
        """
        steps = {}
        runs = list(self._running.items())
        for number, (folder, (point, config)) in enumerate(runs, 1):
            data_settings = {key: str(value) for key, value in point.items() if not _NON_DATA_SETTINGS.fullmatch(key)}
            data_digest = digest(data_settings)
            overrides = " ".join(f"{key}={value}" for key, value in point.items())
            how_far = f", to {Fraction(pause_at)} of its steps" if pause_at else ""
            say(f"Run {number} of {len(runs)}{how_far}: {overrides}")
            try:
                steps[folder] = train(config, self._first_run_by_data.get(data_digest), pause_at)["step"]
                self._first_run_by_data.setdefault(data_digest, folder)
            except Stopped:
                raise
            except SapwoodError as error:
                warn(f"{config.output} failed: {error}")
                self.failed.append((point, error))
                del self._running[folder]
        if not self._running:
            _, first_error = self.failed[0]
            raise first_error
        return steps

    def drop_the_worse_half(self, steps: dict[str, int]) -> None:
        """Drops the runs that evaluated worst at these steps. One that has no evaluation there stays.

        That is a run which ended sooner, or which an earlier sweep took further without halving.
        """
        contenders = [run for run in self.read_running() if _was_evaluated(run, steps[run.name])]
        if not contenders:
            return
        ranked = ranking(contenders, steps)
        if ranked.obstacles:
            raise Refused(f"No run can be dropped: {ranked.obstacles[0]} Or sweep without halving.")
        worse_half = ranked.order[math.ceil(len(contenders) / 2) :]
        rows = [self.row(run.name, ranked.key, value) | {"step": steps[run.name]} for run, value in worse_half]
        self.dropped = rows + self.dropped
        for run, _ in worse_half:
            del self._running[run.name]

    def read_running(self) -> list[ReportedRun]:
        """Reads the runs that are still in the sweep. Each is named by its folder."""
        return [read_run(Path(folder), name=folder) for folder in self._running]

    def row(self, folder: str, metric: str, value: float | None) -> dict[str, Any]:
        """Returns a run's row in the table."""
        point, _ = self._running[folder]
        return {"output": folder, "settings": point, metric: value}


def _was_evaluated(run: ReportedRun, step: int) -> bool:
    return any(entry["step"] == step and entry.keys() & {"eval_loss", "eval_reward"} for entry in run.metrics)
