"""`sapwood sweep`: trains a run for each combination of some settings, and ranks the runs. Run again, it goes on.

A point is one such combination: the value of each swept setting, by its dotted key.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood._commands.report import report
from sapwood._commands.train import train
from sapwood._config.schema import Config
from sapwood._console import say, warn
from sapwood._errors import SapwoodError, Stopped, first_line
from sapwood._hashing import digest
from sapwood._process import command_settings
from sapwood._report import PAGE_NAME
from sapwood._report.ranking import ranking
from sapwood._results.reporting import read_run

_MAX_NAME_LENGTH = 100
# The settings that have no effect on a run's examples.
_NON_DATA_SETTINGS = re.compile(r"seed|steps|epochs|precision|(batch|dpo|kto|lora|memory|optimizer|schedule)\b.*")


def folder_name(point: Mapping[str, Any]) -> str:
    """Returns the name of a point's run. It depends on that point alone, so a wider grid finds the runs that it has."""
    full_name = "_".join(f"{key}-{value}" for key, value in sorted(point.items()))
    safe_name = re.sub(r"[^a-z0-9_.+-]+", "-", full_name.lower())[:_MAX_NAME_LENGTH]
    if safe_name == full_name:
        return safe_name
    return f"{safe_name.strip('-')}-{digest(full_name)[:6]}"  # the digest keeps altered names apart


@command_settings()
def sweep(runs: Sequence[tuple[Mapping[str, Any], Config]], output: Path) -> dict[str, Any]:
    """Trains each point's config in turn, writes a report in `output`, and returns the ranking and the failures.

    A run that fails doesn't stop the others. Runs share a token store wherever their settings allow.
    """
    finished: dict[str, Mapping[str, Any]] = {}  # each run's point, by its folder
    failed: list[tuple[Mapping[str, Any], SapwoodError]] = []
    first_run_by_data: dict[str, str] = {}  # by a digest of the settings that may decide the run's examples
    for number, (point, config) in enumerate(runs, 1):
        data_settings = {key: str(value) for key, value in point.items() if not _NON_DATA_SETTINGS.fullmatch(key)}
        data_digest = digest(data_settings)
        overrides = " ".join(f"{key}={value}" for key, value in point.items())
        say(f"Run {number} of {len(runs)}: {overrides}")
        try:
            folder = train(config, same_data_as=first_run_by_data.get(data_digest))["output"]
            finished[folder] = point
            first_run_by_data.setdefault(data_digest, folder)
        except Stopped:
            raise
        except SapwoodError as error:
            warn(f"{config.output} failed: {error}")
            failed.append((point, error))
    if not finished:
        _, first_error = failed[0]
        raise first_error

    ranked = ranking([read_run(Path(folder), name=folder) for folder in finished])
    for caution in (*ranked.cautions, *ranked.obstacles):
        warn(caution)
    table = [{"output": run.name, "settings": finished[run.name], ranked.key: value} for run, value in ranked.order]
    page = report([Path(run.name) for run, _ in ranked.order], output / PAGE_NAME, answers=0)
    return {
        "best": table[0]["output"],
        "ranked_by": ranked.key,
        "runs": table,
        "failed": [{"settings": point, "error": first_line(error)} for point, error in failed],
        "report": str(page),
    }
