"""Finds the checkpoint to go on from, and describes how a run differs from the one that wrote it."""

from pathlib import Path

from sapwood import _files
from sapwood._console import warn
from sapwood._errors import Refused
from sapwood._runs.checkpoint import MANIFEST, Checkpoint
from sapwood._runs.record import UNKNOWN, Identity
from sapwood._runs.run import Run
from sapwood._runtime.world import World

# A run's identity is the settings and fingerprints that decide its result.
# These are the keys of an identity whose values are digests, and what each is a digest of.
_FINGERPRINTS = {
    "data": "the training data, as tokenized",
    "base": "the base model",
    "reference": "dpo.reference or distill.teacher",
    "columns": "the answers and other columns that the rewards or the loss are given",
    "reward_models": "a reward model",
    "judge": "the judge's model or rubric",
}


def changes(before: Identity, now: Identity) -> list[str]:
    """Describes each difference between two identities, which hold all that decides a run's result.

    A setting that is absent equals one that is off.
    """
    described = []
    for key in before | now:
        old = before.get(key)
        new = now.get(key)
        is_unknown = key in _FINGERPRINTS and UNKNOWN in (old, new)
        differs = (old or None) != (new or None)
        if differs and not is_unknown:
            described.append(_FINGERPRINTS.get(key, f"{key} (was {old}, is {new})"))
    return described


def newest_undamaged_checkpoint(folders: list[Path], world: World) -> Checkpoint:
    """Returns the first undamaged checkpoint among `folders`, which are newest first, and warns of those before it.

    Every rank calls it, and checks its share of the files.
    """
    faults: list[str] = []
    for folder in folders:
        checkpoint = Checkpoint(folder)
        with world.sync_errors():
            local_damage = checkpoint.damage(world.rank, world.size)
        damage_by_rank = world.all_gather_object(local_damage)
        damage = next(filter(None, damage_by_rank), None)
        if not damage:
            for fault in faults:
                warn(f"{fault}. Going back to {folder.name}.")
            return checkpoint
        faults.append(f"{folder} is damaged: {damage}")
    raise Refused("\n".join([*faults[:8], "No checkpoint is whole. Restore one, or start afresh in another output."]))


def best_step(run: Run) -> int:
    """Returns the step of the best evaluation during training, and refuses a run that had none."""
    newest = Checkpoint(checkpoints_at(str(run.folder))[0])
    if step := newest.manifest["best"]["step"]:
        return int(step)
    raise Refused(f"{run.folder} has no best step, since it hasn't evaluated any. Train with data.eval and eval.every.")


def checkpoints_at(name: str) -> list[Path]:
    """Returns the checkpoint that `name` is the folder of, or all of a run's, newest first. Refuses if it has none."""
    path = _files.path_of(name)
    if (path / MANIFEST).exists():
        return [path]
    if checkpoints := Run(path).checkpoints():
        return checkpoints

    message = f"There is no checkpoint at {name}."
    enclosing_run = Run(path.parent.parent)
    if others := ", ".join(folder.name for folder in enclosing_run.checkpoints()):
        message += f" That run has {others}."
    raise Refused(message)
