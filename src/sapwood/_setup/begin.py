"""Records a run's start in its folder and announces it, once all is checked and just before the weights load."""

import os
import uuid
from typing import Any

from sapwood import _files
from sapwood._config.load import RUN_CONFIG, dump
from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._config.scorers import title_of
from sapwood._console import count, say, size, warn
from sapwood._data import summary
from sapwood._data.store.tasks import Task
from sapwood._models.weights.published import notes_on_files
from sapwood._runs.milestones import Milestones
from sapwood._runs.record import CodeChange, RunRecord
from sapwood._runs.run import TRAINED_ROWS, Run
from sapwood._setup.held_out import record_trained_rows
from sapwood._setup.idle_settings import idle_settings
from sapwood._setup.kept_listing import keep_listing
from sapwood._setup.lineage import keep_base, starting_point, with_rows_kept
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.start import Start
from sapwood._user_code import source_digest


def begin(asked: Config, setup: RunSetup, run: Run, start: Start) -> None:
    """Writes the run's record and config, forgets what came after its start, and says what it is about to do.

    Only the first rank calls it. `asked` is the config as it was given.
    """
    counts = summary.counts(setup.data, setup.batches())
    plan = setup.planner.summary()
    run.write_record(_record(setup, run, start, counts, plan))
    if not start.is_own or not (run.folder / TRAINED_ROWS).exists():
        record_trained_rows(asked, setup.data, run)
    run_config = setup.config.model_copy(update={"model": asked.model})
    run_config = with_rows_kept(run_config, run)
    _files.write_text(run.folder / RUN_CONFIG, dump(anchored(run_config)))
    if setup.data.stream:
        keep_listing(setup.data.stream, run)
    keep_base(asked, setup.model.files.base, run)
    run.rewind(start.batches.done if start.is_own else 0)

    if not start.checkpoint:
        say(f"Starting from {starting_point(asked, run.record())}.")
    _say_what_trains(setup, run, start, counts)
    _say_the_plan(plan)
    if start.checkpoint:
        say(f"Resuming from {start.checkpoint.folder}.")


def _record(setup: RunSetup, run: Run, start: Start, counts: dict[str, Any], plan: dict[str, Any]) -> RunRecord:
    """Returns the record for this start. Whatever isn't decided anew stays as an earlier start left it."""
    files = setup.model.files
    task = setup.data.task
    earlier = run.find_record()
    resumed = earlier if start.is_own else None
    code, code_changes = _users_code(setup.config, resumed, start.batches.done)
    tracker_id = resumed.tracker_id if resumed else None
    decided = {
        "identity": start.identity,
        "rules": files.rules,
        "tracker_id": tracker_id or uuid.uuid4().hex[:16],
        "revisions": files.revisions,
        "steps": start.batches.total,
        "unbroken_steps": counts["steps"],
        "data": counts,
        "plan": plan,
        "rows_evaluated": summary.rows_evaluated(setup.data, setup.config.eval.limit),
        "why_data_may_differ": None,
        "chat_format": files.format_after(setup.data.chat_format),
        "has_images": bool(setup.model.spec.vision),
        "labels": task.labels,
        "tools": None if task.tools == Task.tools else task.tools,
        "code": code,
        "code_changes": code_changes,
        "milestones": Milestones.of(run, setup.config.checkpoint.keep_every).earlier,
        "finished": False,
    }
    return RunRecord.model_validate(dict(earlier or {}) | decided)


def _users_code(config: Config, resumed: RunRecord | None, step: int) -> tuple[dict[str, str], list[CodeChange]]:
    """Returns the digests of the user's code that decides the gradient, and all the changes to it so far.

    A new change is warned of but allowed, since mending a reward that failed is how a run goes on.
    """
    names: list[str] = []
    for setting in ("grpo.rewards", "grpo.tools", "grpo.environment", "grpo.agent", "loss"):
        names.extend(config.code.get(setting, ()))
    digests = {title_of(name): source_digest(name) for name in names}
    if not resumed:
        return digests, []
    changed = [title for title, digest in digests.items() if resumed.code.get(title, digest) != digest]
    for title in changed:
        warn(f"the code of {title} has changed, so steps from {step + 1} on train by the new. run.json records that.")
    new_changes = [CodeChange(title, from_step=step + 1) for title in changed]
    return digests, [*resumed.code_changes, *new_changes]


def _say_what_trains(setup: RunSetup, run: Run, start: Start, counts: dict[str, Any]) -> None:
    """Prints any warnings and notes on the run, and then its size and its learning rate."""
    config = setup.config
    summary.warn_of_repeats(counts, 0 if config.steps else config.epochs)
    for note in idle_settings(setup, start.batches.total):
        warn(note)
    if restart := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        say(f"Restart {restart}, after the failure described in {run.folder / 'failures'}.")
    if config.init == "pretrained":
        for note in notes_on_files(setup.model.spec):
            say(note)
    about = ""
    if setup.data.stream:
        about = "About "
        say(summary.streaming_note(setup.data.stream))
    say(
        f"{about}{count(counts['examples'], 'example')}, {count(counts['tokens'], 'token')}; "
        f"{count(start.batches.total, 'step')} at a peak learning rate of {start.identity['optimizer.lr']:g}."
    )


def _say_the_plan(plan: dict[str, Any]) -> None:
    """Prints the device, the memory and the choices in a plan's summary."""
    values = {key: choice["value"] for key, choice in plan["choices"].items()}
    choices = ", ".join(f"{key}={value}" for key, value in values.items() if value not in ("none", False))
    say(f"On {plan['device']} ({plan['layout']}), in about {size(plan['peak_memory_bytes'])}: {choices}.")
    if plan["tight"]:
        warn(f"the run is a tight fit: under {plan['memory_error']:.0%} of the memory is spare, so it may run out.")
    if plan["path"] != "tuned":  # which is Sapwood's own implementation, as against a transformers class
        say(f"The model trains through {plan['path']}.")
    if plan["precision"].startswith("fp8") and plan["device"] == "CPU":
        warn("a CPU only emulates fp8, which is slow and meant for tests.")
