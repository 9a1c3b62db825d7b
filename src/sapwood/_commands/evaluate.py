"""`sapwood eval`: scores a model or a run on the evaluation sets, alone or against another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sapwood import _files, _locks
from sapwood._config.earlier_runs import is_same_place
from sapwood._config.load import load, overrides_between
from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._console import say, warn
from sapwood._errors import Refused, SapwoodError
from sapwood._evaluation.comparison import kept_results, main_scores, predictions_side_by_side, with_comparison
from sapwood._process import command_settings
from sapwood._results.contenders import Contenders
from sapwood._results.weights import Step, resolve_step
from sapwood._runs.run import Run


@command_settings()
def evaluate(
    config: Config, run: Path | None, predictions: Path | None, step: Step = None, against: str | None = None
) -> dict[str, Any]:
    """Returns the scores, and writes the predictions as JSONL at `predictions`. A run keeps its main scores."""
    with ExitStack() as stack:
        draft = stack.enter_context(_claim_new_file(predictions)) if predictions else None
        contenders = Contenders(config, run, stack, keeps_replies=bool(predictions))
        first = contenders.first(step)
        second = contenders.against(against, first) if against else None

        evaluation = first.evaluate()
        scores = evaluation.scores
        lines = evaluation.predictions()
        if second:
            say(f"Now the same rows for {second.name}.")
            other = second.evaluate()
            scores = with_comparison(evaluation, other, second.name)
            if other.scores["examples"] != scores["examples"]:
                counts = f"{other.scores['examples']:,} of the {scores['examples']:,} examples"
                warn(f"{second.name} was scored on only {counts}. The differences are on those.")
            lines = predictions_side_by_side(evaluation, other)

        if run and is_same_place(config.model, run):
            _log_in_run(kept_results(scores), config, Run(run), step)
        if predictions and draft:
            try:
                _files.write_json_lines(draft, lines)
                _locks.publish_new(draft, predictions)
            except (OSError, Refused) as error:
                cause = f"Can't write {predictions}: {error.strerror}." if isinstance(error, OSError) else error
                listed = ", ".join(f"{key} {value:.6g}" for key, value in main_scores(scores).items())
                raise SapwoodError(f"{cause}\nThe scores are: {listed}") from None
    return scores


@contextmanager
def _claim_new_file(predictions: Path) -> Iterator[Path]:
    """Locks the path of a file that must not exist yet, and yields the temporary path at which to draft it."""
    refusal = Refused(f"--predictions takes a new file in a folder that exists, which {predictions} isn't.")
    if not predictions.absolute().parent.is_dir() or predictions.is_dir():
        raise refusal
    with _locks.claimed(predictions) as draft:
        if predictions.exists():
            raise refusal
        yield draft


def _log_in_run(scores: dict[str, Any], config: Config, run: Run, step: Step) -> None:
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
