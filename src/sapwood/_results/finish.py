"""Ends a training run: chooses and writes the weights that become its result, and says what `train` returns."""

import math
from itertools import takewhile
from shlex import quote
from typing import Any

from sapwood._config.schema import Config
from sapwood._console import count, say
from sapwood._errors import SapwoodError
from sapwood._models.files.pretrained import results_of
from sapwood._results.writing import write_result
from sapwood._runs.checkpoint import Checkpoint
from sapwood._runs.run import Run, step_of
from sapwood._setup.model_setup import model_of_run
from sapwood._setup.ranks import Result
from sapwood._training.evaluation import Best


def finish(config: Config, run: Run) -> None:
    """Chooses the weights that become a run's result, writes them, and records that the run has finished.

    They are the last step's, or with `eval.patience` those of the best evaluation.
    """
    _check_that_it_trained(config, run)
    patience = config.eval.patience
    newest = run.checkpoints()[0]
    last_step = step_of(newest)
    best = Best(**Checkpoint(newest).manifest["best"])

    stopped_early = last_step < run.record().steps
    lost_patience = stopped_early and best.evaluations_since >= (patience or math.inf)
    if lost_patience:
        say(f"Stopped early, after {count(best.evaluations_since, 'evaluation')} with no new best.")
    elif stopped_early:
        say(f"Stopped after step {last_step}, as a callback asked.")

    chosen = newest
    if best.step and best.step != last_step and run.checkpoint(best.step).exists():
        if patience:
            chosen = run.checkpoint(best.step)
        _announce_best(config, best)

    setup = model_of_run(config, run)  # with the chat format that the run recorded, and the base that it kept
    result_step = step_of(chosen)
    write_result(setup, Checkpoint(chosen).weights(setup.spec.trainable_shapes), run, result_step)
    run.update_record(
        finished=True,
        result_step=result_step,
        lost_patience=patience if lost_patience else None,
        stopped_by_callback=stopped_early and not lost_patience,
    )

    folder = quote(str(run.folder))
    command = f"predict {folder} --input FILE --to FILE" if setup.files.base.labels else f"chat {folder}"
    say(f"The result is in {run.folder}. Try it with: sapwood {command}")


def _check_that_it_trained(config: Config, run: Run) -> None:
    """Raises an error if no step taught the model anything, or if the last steps weren't finite."""
    newest = run.checkpoints()[0]
    manifest = Checkpoint(newest).manifest
    if not manifest["updates"]:
        raise SapwoodError("No step changed the weights, as each was skipped or wasn't finite. There is no result.")
    if not manifest["has_had_signal"]:
        cause = "every example's weight was zero"
        if config.grpo:
            cause = "in every group, the rewards were all equal or None"
        raise SapwoodError(
            f"No step taught the model anything: {cause}. There is no result. Start again in a new output."
        )

    attempted = [entry for entry in run.metrics() if "loss" in entry and not config.skips(entry["step"])]
    not_finite = list(takewhile(lambda entry: entry.get("skipped") == "not finite", reversed(attempted)))
    if not_finite:  # newest first
        steps = f"{not_finite[-1]['step']}-{not_finite[0]['step']}"
        raise SapwoodError(
            f"The loss or gradient wasn't finite in the last steps, {steps}, so the weights may have diverged before "
            f"them. To take the result all the same, run the same command with skip_steps={steps}."
        )


def _announce_best(config: Config, best: Best) -> None:
    """Tells the user which earlier step evaluated best, and either that it is the result or how to use it."""
    advice = f"--step {best.step}, or --step best, takes it"
    if config.eval.patience:
        advice = "The result is from that step"
    if best.score is None:
        finding = "loss was lowest"
        value = best.loss
    else:
        title = "reward" if config.grpo else config.eval.best_title
        finding = f"{title} was highest"
        value = best.score
    say(f"The evaluation {finding} at step {best.step}, {value:.4f}. {advice}.")


def summarize_run(run: Run) -> Result:
    """Returns what `train` returns: the metrics of the weights that were kept, the run's folders, and its history."""
    history = run.metrics()
    result_step = run.record().result_step
    checkpoints = run.checkpoints()

    latest: dict[str, Any] = {}  # each metric's last value, up to the result's step
    for entry in history:
        if entry["step"] <= result_step:
            latest |= {key: value for key, value in entry.items() if key not in ("skipped", "rows")}
    if not any("drift" in entry and entry["step"] == result_step for entry in history):
        latest.pop("drift", None)  # not every evaluation measures it, and an earlier step's would mislead
    best_step = Checkpoint(checkpoints[0]).manifest["best"]["step"] if checkpoints else None
    written = {name: str(path) for name, path in results_of(run.folder).items()}
    folders = {"model": None, "adapter": None} | written
    return latest | {"output": str(run.folder), **folders, "best_step": best_step, "history": history}
