"""`sapwood eval`: scores a model or a run on the evaluation sets, alone or against another."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sapwood._config.earlier_runs import is_same_place
from sapwood._config.schema import Config
from sapwood._console import say, warn
from sapwood._evaluation.comparison import kept_results, main_scores, predictions_side_by_side, with_comparison
from sapwood._process import command_settings
from sapwood._results.contenders import Contenders
from sapwood._results.keeping import log_in_run, predictions_file
from sapwood._results.weights import Step
from sapwood._runs.run import Run


@command_settings()
def evaluate(
    config: Config, run: Path | None, predictions: Path | None, step: Step = None, against: str | None = None
) -> dict[str, Any]:
    """Returns the scores, and writes the predictions as JSONL at `predictions`. A run keeps its main scores."""
    with ExitStack() as stack:
        write_predictions = stack.enter_context(predictions_file(predictions)) if predictions else None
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
            log_in_run(kept_results(scores), config, Run(run), step)
        if write_predictions:
            write_predictions(lines, ", ".join(f"{key} {value:.6g}" for key, value in main_scores(scores).items()))
    return scores
