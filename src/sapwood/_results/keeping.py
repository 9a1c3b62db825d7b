"""Keeps what `sapwood eval` found: its predictions in a new file, and its scores in the run's folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sapwood import _files, _locks
from sapwood._config.load import load, overrides_between
from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._errors import Refused, SapwoodError
from sapwood._results.weights import Step, resolve_step
from sapwood._runs.run import Run


@contextmanager
def predictions_file(path: Path) -> Iterator[Callable[[Iterable[object], str], None]]:
    """Locks the path of a file that must not exist yet, and yields a function that writes it as JSONL.

    The function takes the lines, and the scores as text, which its error gives so that a failure doesn't lose them.
    """
    refusal = Refused(f"--predictions takes a new file in a folder that exists, which {path} isn't.")
    if not path.absolute().parent.is_dir() or path.is_dir():
        raise refusal
    with _locks.claimed(path) as draft:
        if path.exists():
            raise refusal

        def write(lines: Iterable[object], scores: str) -> None:
            try:
                _files.write_json_lines(draft, lines)
                _locks.publish_new(draft, path)
            except (OSError, Refused) as error:
                cause = f"Can't write {path}: {error.strerror}." if isinstance(error, OSError) else error
                raise SapwoodError(f"{cause}\nThe scores are: {scores}") from None

        yield write


def log_in_run(scores: dict[str, Any], config: Config, run: Run, step: Step) -> None:
    """Adds the scores to a run's log of evaluations, with their step and the settings that differ from the run's."""
    record = run.find_record()
    if not record:
        return
    run_config = load([run.folder])
    eval_config = anchored(config).model_copy(update={"model": run_config.model})
    changes = overrides_between(run_config, eval_config)
    try:
        evaluated_step = resolve_step(step, run) or record.result_step
        run.log_evaluation({"step": evaluated_step, "settings": changes} | scores)
    except OSError as error:
        warn(f"the evaluation can't be kept in {run.folder}: {error.strerror}.")
