"""Decides where `train` starts, and refuses to resume a run whose identity has changed.

A run's identity is the settings and fingerprints that decide its result. A branch is a new run that starts from another
run's checkpoint.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from sapwood._config.load import RUN_CONFIG, read_yaml
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.batching.batches import StoredBatches
from sapwood._errors import Refused
from sapwood._models.files.pretrained import results_of
from sapwood._runs import resume
from sapwood._runs.checkpoint import Checkpoint
from sapwood._runs.record import Identity, RunRecord
from sapwood._runs.run import Run
from sapwood._runtime.world import World
from sapwood._setup.kept_listing import changed_shards
from sapwood._setup.lineage import refuse_changes
from sapwood._setup.run_setup import RunSetup
from sapwood._training.schedule import in_steps


@dataclass(frozen=True)
class Start:
    """Where a run begins: the batches that are left, and the checkpoint if there is one, its own or another run's."""

    batches: StoredBatches
    warmup: int
    identity: Identity
    checkpoint: Checkpoint | None = None
    is_own: bool = False  # whether the checkpoint is this run's


def find_start(
    asked: Config, setup: RunSetup, identity: Identity, run: Run, record: RunRecord | None, world: World
) -> Start | None:
    """Returns where a run starts, or None if it has finished and no more is asked of it. Every rank calls it.

    `asked` is the config as it was given, and `record` is the run's own if it has begun.
    """
    config = setup.config
    if len(set(world.all_gather_object(setup.data.fingerprint))) > 1:
        raise Refused("The machines hold different data under the same names. Give them the same files.")
    checkpoints = world.run_on_rank0(run.checkpoints)
    if record and (checkpoints or record.saved):
        identity = _with_lr_kept(identity, config, run.folder, record.identity)
        world.run_on_rank0(lambda: _refuse_another_run(asked, setup, identity, run, record))
        if is_complete(setup, record) and _has_result(config, run):
            return None
        checkpoint = resume.newest_undamaged_checkpoint(checkpoints, world)
        saved = checkpoint.manifest
        batches = setup.batches(saved["step"], saved["position"])
        return Start(batches, saved["warmup"], identity, checkpoint, is_own=True)

    if record:
        say(f"{run.folder} stopped before its first checkpoint, so it starts again.")
    batches = setup.batches()
    afresh = Start(batches, in_steps(config.schedule.warmup, batches.total), identity)
    return _branch(config.resume_from, setup, afresh, world) if config.resume_from else afresh


def _refuse_another_run(asked: Config, setup: RunSetup, identity: Identity, run: Run, record: RunRecord) -> None:
    """Refuses to resume a run with another identity than it has, or with fewer steps."""
    steps = setup.batches().total
    changed = resume.changes(record.identity, identity)
    if setup.data.stream:
        changed = changed_shards(setup.data.stream, run) + changed
    if record.why_data_may_differ and record.identity["data"] != identity["data"]:
        changed.append(f"({record.why_data_may_differ})")
    refuse_changes(asked, run, changed, steps, has_same_base=record.identity["base"] == identity["base"])
    if steps < record.unbroken_steps:
        refuse_changes(asked, run, [f"its length (was {record.unbroken_steps} steps, is {steps})"], steps)


def _branch(resume_from: str, setup: RunSetup, afresh: Start, world: World) -> Start:
    """Returns the start of a new run from another run's checkpoint. `afresh` is how it would start without one."""
    checkpoints = world.run_on_rank0(lambda: resume.checkpoints_at(resume_from))
    checkpoint = resume.newest_undamaged_checkpoint(checkpoints, world)
    saved = checkpoint.manifest
    parent = checkpoint.folder.parent.parent
    identity = _with_lr_kept(afresh.identity, setup.config, parent, saved["identity"])
    if changed := resume.changes(saved["identity"], identity):
        say(f"This branch differs from {checkpoint.folder} in {'; '.join(changed)}.")

    has_same_data = saved["identity"]["data"] == identity["data"]
    batches = setup.batches(saved["step"], saved["position"] if has_same_data else 0)
    advice = f"For a fresh schedule, set model={parent} in place of resume_from."
    if batches.total == batches.done:
        raise Refused(f"{checkpoint.folder} is already at the end of this run. Raise steps or epochs. {advice}")
    if not has_same_data:
        say(f"The new data takes up the schedule at step {saved['step'] + 1}. {advice}")
    has_same_warmup = saved["identity"]["schedule.warmup"] == identity["schedule.warmup"]
    warmup = saved["warmup"] if has_same_warmup else afresh.warmup
    return Start(batches, warmup, identity, checkpoint)


def _with_lr_kept(identity: Identity, config: Config, run: Path, stored: Identity) -> Identity:
    """Returns the identity with the `stored` learning rate, if `optimizer.lr` was `auto` and still is.

    What `auto` gives may differ between releases, and a run keeps the value that it began with.
    """
    if config.optimizer.lr != "auto" or not (run / RUN_CONFIG).exists():
        return identity
    was_auto = read_yaml(run / RUN_CONFIG).get("optimizer", {}).get("lr", "auto") == "auto"
    return identity | {"optimizer.lr": stored["optimizer.lr"]} if was_auto else identity


def is_complete(setup: RunSetup, record: RunRecord | None) -> bool:
    """Returns whether a run has done all that is asked of it.

    A run that stopped early goes on if it is given more patience, or if the callbacks that stopped it are removed.
    """
    if not record or not record.finished:
        return False
    config = setup.config
    has_more_patience = record.lost_patience and (config.eval.patience or math.inf) > record.lost_patience
    callbacks_were_removed = record.stopped_by_callback and not config.callbacks
    return setup.batches().total == record.unbroken_steps and not has_more_patience and not callbacks_were_removed


def _has_result(config: Config, run: Run) -> bool:
    expected = "model" if config.export.merge else "adapter"
    return expected in results_of(run.folder)
