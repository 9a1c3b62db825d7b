"""`sapwood train`: check, plan, train, save the result. Run again, it resumes."""

import math
import os
import signal
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._commands.export import write_result
from sapwood._commands.job import Job
from sapwood._commands.plan import Planning
from sapwood._commands.preference import ReferencePass, check_preferences
from sapwood._commands.ranks import Result, on_every_device
from sapwood._commands.start import Start, find_start, is_complete
from sapwood._config.layout import Layout
from sapwood._config.load import RUN_CONFIG, dump
from sapwood._config.paths import anchored
from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._config.values import step_range
from sapwood._console import count, progress, say, size, warn
from sapwood._data import summary
from sapwood._data.steps import Step
from sapwood._errors import Refused, Stopped
from sapwood._model.build import DTYPES
from sapwood._model.interface import Model
from sapwood._model.weights import Layered, Weights, shapes_of
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.stop import StopRequest
from sapwood._parallel.watch import watched
from sapwood._parallel.world import World
from sapwood._plan.hardware import Hardware
from sapwood._results.export import export_dtype
from sapwood._trackers.board import Board
from sapwood._trackers.followers import check_trackers, following
from sapwood._training.checkpoint import Checkpoint
from sapwood._training.evaluation import Best, Evaluator
from sapwood._training.log import Log, Writer
from sapwood._training.loop import Loop
from sapwood._training.meters import Meter
from sapwood._training.preference import Preference
from sapwood._training.profiling import Profiler
from sapwood._training.run import Run, step_of
from sapwood._training.saving import Saver
from sapwood._training.schedule import Rates
from sapwood._training.trainer import LossScale, Trainer


def train(config: Config) -> Result:
    check_trackers(config.log)
    return on_every_device("train", config, partial(_train, config))


def _train(config: Config, world: World, hardware: Hardware, layout: Layout) -> Result:
    run = Run(Path(config.output or "").expanduser())
    with ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(run.claimed()))
        record = world.on_first(run.record)
        job = Job(config, record.get("revisions", {}))
        world.first_then_rest(job.steps)
        planning = Planning(job, hardware, layout)
        if not is_complete(job, record):
            world.on_first(planning.refuse_unless_it_fits)
        plan = world.on_first(lambda: planning.assessment.plan)
        world.first_then_rest(lambda: check_preferences(job, plan))
        model = job.outline(plan)
        weights = world.first_then_rest(lambda: job.first_weights(model))
        start = find_start(job, run, record, world)
        if start is None:
            say(f"{run.folder} has already finished, after {count(record['saved'], 'step')}. Nothing was changed.")
            return world.on_first(lambda: _result(run))
        if start.checkpoint:
            weights = Layered(_matching(start.checkpoint, model), weights)
        run.prove_saving(world, _room_needed(job, model, start))
        world.on_first(lambda: _begin(job, run, planning.summary(), start))
        if world.rank == 0:
            stack.enter_context(following(config.log, run.folder, run.record()["tracker_id"], start.steps.done))
        with watched(world, run.folder):
            trainer = _ready(job, run, start, model, weights, plan, Mesh(world, layout))
            with StopRequest() as stop:
                if stopped := _run_loop(job, run, start, trainer, stop):
                    name, last = signal.Signals(stopped).name, run.checkpoints()[0]
                    raise Stopped(f"Stopped by {name}, and saved {last}. Run the same command to go on.", stopped)
                world.on_first(lambda: _finish(job, run))
        return world.on_first(lambda: _result(run))


def _ready(job: Job, run: Run, start: Start, model: Model, weights: Weights, plan: Plan, mesh: Mesh) -> Trainer:
    reference = ReferencePass(job, run.folder, start.identity, start.steps, mesh)
    if start.checkpoint or job.reference:
        reference.run_apart(plan)
    trainer = Trainer(model, weights, job.config, plan, mesh)
    if job.has_pairs:
        reference.run(trainer)
        if reference.seconds:
            mesh.world.on_first(lambda: run.note(reference_seconds=reference.seconds))
        trainer.objective = Preference(job.config.dpo, reference.scores, mesh, model.balance)
    if start.checkpoint:
        saved = start.checkpoint.manifest
        with mesh.world.together():
            trainer.optimizer.restore(start.checkpoint, saved["updates"])
        if trainer.loss_scale and saved["loss_scale"]:
            trainer.loss_scale = LossScale(**saved["loss_scale"])
    return trainer


def _run_loop(job: Job, run: Run, start: Start, trainer: Trainer, stop: StopRequest) -> int:
    config, world, steps = job.config, trainer.mesh.world, start.steps
    writers: list[Writer] = [run.log] if world.rank == 0 else []
    if writers and config.log.tensorboard:
        writers.append(Board(run.folder / "tensorboard", steps.done).write)

    def facts(step: Step) -> dict[str, Any]:
        return {
            "step": step.number,
            "position": step.end,
            "updates": trainer.optimizer.updates,
            "loss_scale": trainer.loss_scale and asdict(trainer.loss_scale),
            "warmup": start.warmup,
            "identity": start.identity,
        }

    saver = Saver(run, config.checkpoint, world)
    with progress("Training", steps.total, steps.done, every_update=True) as show, saver:
        rates = Rates(config.schedule, start.identity["optimizer.lr"], steps.total, start.warmup)
        log = Log(writers, config.log.every, steps.total, show)
        best = start.checkpoint.manifest.get("best") if start.checkpoint and start.is_own else None
        evaluator = Evaluator(trainer, job.data.evals, config.eval, best)
        profiler = Profiler(step_range(config.log.profile) if config.log.profile else range(0), run.folder, world)
        meter = Meter(trainer, trainer.plan)
        return Loop(trainer, rates, meter, profiler, log, evaluator, saver, stop, config.skips, facts).run(steps)


def _trainable(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in shapes_of(model).items() if model.get_parameter(name).requires_grad}


def _matching(checkpoint: Checkpoint, model: Model) -> Weights:
    saved, wanted = checkpoint.weights.shapes, _trainable(model)
    if odd := [name for name in wanted | saved if saved.get(name) != wanted.get(name)]:
        raise Refused(
            f"{checkpoint.folder} trains other weights than this config does, such as {odd[0]}. "
            "To start from its result alone, export it and name that as the model."
        )
    return checkpoint


def _room_needed(job: Job, model: Model, start: Start) -> int:
    """One checkpoint more than is kept exists while the newest is written."""
    config, steps = job.config, start.steps
    trained = sum(map(math.prod, _trainable(model).values()))
    every, milestones = config.checkpoint.every, steps.total // (config.checkpoint.keep_every or math.inf)
    saves = -(-steps.total // every) if isinstance(every, int) else steps.total
    saves += steps.total // (config.eval.every or steps.total + 1)
    checkpoints = min(min(config.checkpoint.keep + 1 + bool(config.eval.every), saves) + int(milestones), steps.total)
    merged = sum(map(math.prod, shapes_of(model).values())) * export_dtype(job.base, config.export.dtype).itemsize
    each = DTYPES[config.optimizer.dtype].itemsize * (1.6 if config.optimizer.name == "adamw8bit" else 3)
    return int(each * trained) * checkpoints + merged * config.export.merge + 4 * trained * bool(config.lora)


def _begin(job: Job, run: Run, plan: dict[str, Any], start: Start) -> None:
    config, steps = job.config, start.steps
    counts = summary.counts(job.data, job.steps())
    run.note(
        identity=start.identity,
        steps=steps.total,
        unbroken_steps=counts["steps"],
        finished=False,
        tracker_id=(start.is_own and run.record().get("tracker_id")) or uuid.uuid4().hex[:16],
        revisions=job.revisions,
        data=counts,
        plan=plan,
    )
    _files.write_text(run.folder / RUN_CONFIG, dump(anchored(config)))
    run.rewind(steps.done if start.is_own else 0)
    summary.warn_of_repeats(counts, 0 if config.steps else config.epochs)
    if restart := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        say(f"Restart {restart}, after the failure described in {run.folder / 'failures'}.")
    say(
        f"{count(counts['examples'], 'example')}, {count(counts['tokens'], 'token')}; {count(steps.total, 'step')} at "
        f"a peak rate of {start.identity['optimizer.lr']:g}."
    )
    choices = ", ".join(
        f"{key}={one['value']}" for key, one in plan["choices"].items() if one["value"] not in ("none", False)
    )
    say(f"On {plan['device']} ({plan['layout']}), in about {size(plan['peak_memory_bytes'])}: {choices}.")
    if plan["path"] != "tuned":
        say(f"The model trains through {plan['path']}.")
    if plan["precision"].startswith("fp8") and plan["device"] == "CPU":
        warn("a CPU only emulates fp8, which is slow and meant for tests.")
    if start.checkpoint:
        say(f"Resuming from {start.checkpoint.folder}.")


def _finish(job: Job, run: Run) -> None:
    patience, result = job.config.eval.patience, run.checkpoints()[0]
    last, best = step_of(result), Best(**Checkpoint(result).manifest.get("best", {"on": ""}))
    if lost := last < run.record()["steps"]:
        say(f"Stopped early, after {count(best.evaluations_since, 'evaluation')} with no new best.")
    if best.step and best.step != last and run.checkpoint(best.step).exists():
        result = run.checkpoint(best.step) if patience else result
        how = "The result is from that step" if patience else f"`sapwood export` with --step {best.step} has it"
        say(f"The evaluation loss was lowest at step {best.step}, {best.loss:.4f}. {how}.")
    write_result(job, Checkpoint(result).weights, run, step_of(result))
    run.note(finished=True, result_step=step_of(result), lost_patience=patience if lost else None)
    say(f"The result is in {run.folder}. Try it with: sapwood chat {run.folder}")


def _result(run: Run) -> Result:
    latest = {key: value for entry in run.metrics() for key, value in entry.items() if key not in ("skipped", "rows")}
    folders = {name: str(run.folder / name) if (run.folder / name).exists() else None for name in ("model", "adapter")}
    return latest | {"output": str(run.folder), **folders}
