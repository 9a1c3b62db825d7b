"""Handles runs that build on runs: which weights one starts from, what it keeps, and how to go on from one."""

import shlex
from itertools import count
from pathlib import Path

from sapwood import _files
from sapwood._config import given_rows
from sapwood._config.earlier_runs import KEPT_BASE, is_same_place, run_of
from sapwood._config.load import load, overrides_between
from sapwood._config.paths import anchored, with_sources_at
from sapwood._config.schema import Config
from sapwood._errors import Refused
from sapwood._models.files.pretrained import PretrainedModel, results_of
from sapwood._runs.record import BuiltOn, RunRecord
from sapwood._runs.run import Run, step_of


def starting_point(config: Config, record: RunRecord) -> str:
    """Returns a phrase that names the weights that a run starts from."""
    if config.init == "random":
        return f"random weights, in the shape of {config.model}"
    earlier = run_of(config.model)
    if not earlier:
        return f"the weights of {config.model}"
    description = f"the result of {earlier}"
    step = record.built_on.step if record.built_on else None
    if step:
        description += f", from its step {step}"
    return description


def keep_base(config: Config, base: PretrainedModel, run: Run) -> None:
    """Links the base model's files into the run's folder, if they are an earlier run's result.

    That result changes if the earlier run is extended.
    """
    earlier = run_of(config.model)
    if earlier is None or config.init == "random":
        return
    is_already_kept = with_kept_base(config, run) is not config
    if is_already_kept:
        return
    step = Run(earlier).record().result_step
    result = (base.adapter or base).folder
    name = f"{earlier.resolve().name}-step-{step}"
    with _files.drafting(run.folder / KEPT_BASE / name) as draft:
        for file in _files.files_in(result):
            _files.link_or_copy(result / file, draft / file)
    run.update_record(built_on=BuiltOn(anchored(config).model, step, kept=name))


def with_kept_base(config: Config, run: Run) -> Config:
    """Returns the config with `model` set to the run's kept copy of it, or the same config if there is no copy."""
    record = run.find_record()
    built_on = record.built_on if record else None
    if not built_on or not is_same_place(config.model, built_on.model):
        return config
    kept = run.folder / KEPT_BASE / Path(built_on.kept).name
    return config.model_copy(update={"model": str(kept)}) if kept.is_dir() else config


def with_rows_kept(config: Config, run: Run) -> Config:
    """Copies any rows that were given in Python into the run's folder, and returns a config that names the copies.

    Such rows lie in the cache, which may be cleared.
    """

    def keep(name: str) -> str:
        file = Path(name)
        if file.parent.name != given_rows.FOLDER or not file.is_file():
            return name
        kept = run.folder / given_rows.FOLDER / file.name
        if not kept.exists():
            _files.link_or_copy(file, kept)
        return str(kept)

    return with_sources_at(config, keep)


def refuse_changes(config: Config, run: Run, changed: list[str], steps: int, has_same_base: bool = True) -> None:
    """Refuses to resume a run if anything has `changed`, and offers whole commands that do what may have been meant.

    `steps` is the length that is now asked for.
    """
    if not changed:
        return
    stored = load([run.folder])
    overrides = overrides_between(stored, anchored(config))
    output = _unused_folder_beside(run.folder)

    def command(*extra_overrides: str) -> str:
        words = ["sapwood", "train", str(run.folder), *overrides, *extra_overrides, f"output={output}"]
        names_a_server = config.judge.url or (config.grpo and config.grpo.server)
        if any(config.code.values()) or config.trust_remote_code or names_a_server:
            words.append("--trust-code")
        return shlex.join(words)

    lines = [f"{run.folder} holds a run that differs from this one in:"]
    lines += [f"  {change}" for change in changed[:8]]
    trains_same_weights = has_same_base and stored.lora == config.lora and stored.new_tokens == config.new_tokens
    results = results_of(run.folder) if run.record().finished else {}
    has_usable_result = "model" in results or (trains_same_weights and "adapter" in results)
    if has_same_base and has_usable_result:
        lines.append("To go on from its result, with a fresh schedule:")
        lines.append(f"  {command(f'model={run.folder}')}")
    checkpoints = run.checkpoints() if trains_same_weights else []
    if checkpoints and step_of(checkpoints[0]) < steps:
        lines.append("To go on from its checkpoint, on the same schedule:")
        lines.append(f"  {command(f'resume_from={checkpoints[0]}')}")
    lines.append("To start afresh:")
    lines.append(f"  {command()}")
    raise Refused("\n".join(lines))


def _unused_folder_beside(folder: Path) -> Path:
    """Returns the first of FOLDER-2, FOLDER-3 and so on that doesn't exist."""
    if folder.name in ("", ".."):
        folder = folder.resolve()
    candidates = (Path(f"{folder}-{number}") for number in count(2))
    return next(candidate for candidate in candidates if not candidate.exists())
