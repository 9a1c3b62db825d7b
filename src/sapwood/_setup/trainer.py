"""Loads a run's models onto its devices, and puts the `Trainer` together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from sapwood._config.values import step_range
from sapwood._console import progress
from sapwood._data.batching.batches import BatchSource
from sapwood._errors import Refused
from sapwood._models.files.sources import ChainedSource, TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._objectives.base import AddedTerm, Context, Objective
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._parallel.mesh import Mesh
from sapwood._planner.cpu_memory import library_bytes
from sapwood._runs.checkpoint import Checkpoint
from sapwood._runs.checkpointer import Checkpointer
from sapwood._runs.general_chats import BaseChat, GeneralChat
from sapwood._runs.run import Run
from sapwood._runtime.heap import HeapLimit
from sapwood._runtime.stop import StopRequest
from sapwood._setup.general_chats import GeneralChats
from sapwood._setup.reference_pass import ReferencePass
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.sampler import open_sampled_batches, sampler_for
from sapwood._setup.start import Start
from sapwood._setup.streaming import open_streamed_batches
from sapwood._setup.users_code import UsersCode
from sapwood._trackers.board import TensorBoardWriter
from sapwood._training.drift import DriftMeter, as_general_chat
from sapwood._training.evaluation import Best, Evaluator
from sapwood._training.logger import Logger, Writer
from sapwood._training.meters import Meter
from sapwood._training.optimizer import Optimizer
from sapwood._training.profiling import Profiler
from sapwood._training.runner import LossScale, ModelRunner
from sapwood._training.schedule import LRSchedule
from sapwood._training.trainer import Trainer
from sapwood._training.unreached import Unreached


@dataclass(frozen=True)
class LoadedRun:
    """The model on its devices, with its objective and its optimizer as they are at the run's start."""

    runner: ModelRunner
    objective: Objective
    optimizer: Optimizer
    drift_chats: list[BaseChat]
    heap: HeapLimit


def with_checkpoint(weights: TensorSource, checkpoint: Checkpoint, spec: ModelSpec) -> TensorSource:
    """Returns a checkpoint's weights over the initial ones, and refuses one that trains other weights."""
    trained = spec.trainable_shapes
    saved = checkpoint.weights(trained)
    # Without an adapter, a checkpoint may hold more than trains, such as the biases that balance experts.
    expected = trained if spec.lora else spec.base_shapes | spec.vision_shapes
    differing = [name for name in trained | saved.shapes if saved.shapes.get(name) != expected.get(name)]
    if differing:
        raise Refused(
            f"{checkpoint.folder} trains other weights than this config does, such as {differing[0]}. "
            "To start from its result alone, export it and name that as the model."
        )
    return ChainedSource(saved, weights)


def load_run(setup: RunSetup, run: Run, start: Start, weights: TensorSource, mesh: Mesh) -> LoadedRun:
    """Loads the models, any reference scores and general chats, and the optimizer. Every rank calls it."""
    world = mesh.world
    heap = HeapLimit(world.device, setup.planner.estimate.peak - library_bytes(setup.model.spec.meta_model.config))
    reference = None
    if setup.method.needs.reference_scores:
        reference = ReferencePass(setup, run.folder, start.identity, start.batches, mesh)
        if start.checkpoint or setup.reference:
            reference.load_and_run()  # the policy's weights aren't the reference's
    chats = GeneralChats(setup, run.folder, start, mesh)
    if start.checkpoint:
        chats.load_base_and_write_missing()

    runner = ModelRunner(setup.model.spec, weights, setup.plan, mesh, setup.config.seed)
    if not start.checkpoint:
        chats.write_missing(runner)
    if reference:
        reference.run(runner)
        if seconds := reference.seconds:
            world.run_on_rank0(lambda: run.update_record(reference_seconds=seconds))
    objective = objective_for(setup, runner, reference.scores if reference else None, chats.retain())
    return LoadedRun(runner, objective, _optimizer(setup, start, runner), chats.for_drift, heap)


def objective_for(
    setup: RunSetup,
    policy: ModelRunner,
    reference_scores: ReferenceScores | None = None,
    added_term: AddedTerm | None = None,
) -> Objective:
    """Returns a run's objective, having loaded its frozen model if it has one. Every rank calls it."""
    frozen = setup.frozen.load(policy.plan, policy.mesh) if setup.frozen else None
    context = Context(policy, frozen, reference_scores, setup.config.training_max_new_tokens, added_term)
    return setup.method.objective(context)


def _optimizer(setup: RunSetup, start: Start, runner: ModelRunner) -> Optimizer:
    """Returns the optimizer with a checkpoint's state, whose loss scale it gives to the runner."""
    optimizer = Optimizer(runner.weights, setup.config.optimizer, runner.mesh, runner.plan.offloads("optimizer"))
    if start.checkpoint:
        saved = start.checkpoint.manifest
        with runner.mesh.world.sync_errors():
            optimizer.restore(start.checkpoint.state(runner.weights), saved["updates"])
        optimizer.has_had_signal = saved["has_had_signal"]
        if runner.loss_scale and saved["loss_scale"]:
            runner.loss_scale = LossScale(**saved["loss_scale"])
    return optimizer


@contextmanager
def open_trainer(
    setup: RunSetup, code: UsersCode, run: Run, start: Start, loaded: LoadedRun, stop: StopRequest
) -> Iterator[Trainer]:
    """Yields the trainer, whose progress bar and checkpoint writer last for the block."""
    config = setup.config
    runner = loaded.runner
    world = runner.mesh.world
    total = start.batches.total
    sampler = sampler_for(setup, code.rollouts, runner) if code.rollouts else None
    best = None
    if start.checkpoint and start.is_own:
        best = Best(**start.checkpoint.manifest["best"])
    profiled_steps = step_range(config.log.profile) if config.log.profile else range(0)
    writers = _writers(run, config.log.tensorboard, start.batches.done) if world.rank == 0 else []

    def on_saved(step: int) -> None:
        code.callbacks.after("save", {"step": step, "checkpoint": str(run.checkpoint(step))})

    def open_batches() -> AbstractContextManager[BatchSource]:
        if sampler:
            return open_sampled_batches(setup, sampler, run, start)
        if setup.data.stream:
            return open_streamed_batches(setup.data.stream, config, run, start, world)
        return nullcontext(start.batches)

    with (
        progress("Training", total, start.batches.done, every_update=True) as show,
        Checkpointer(run, config.checkpoint, world, on_saved) as checkpointer,
        open_batches() as batches,
    ):
        yield Trainer(
            batches=batches,
            objective=loaded.objective,
            runner=runner,
            optimizer=loaded.optimizer,
            schedule=LRSchedule(config.schedule, start.identity["optimizer.lr"], total, start.warmup),
            meter=Meter(runner),
            profiler=Profiler(profiled_steps, run.folder, world),
            logger=Logger(writers, config.log.every, total, show, code.callbacks),
            unreached=Unreached(setup.model.spec.meta_model),
            evaluator=Evaluator(runner, loaded.objective, setup.data.evals, config.eval, code.scoring, sampler, best),
            drift=_drift_meter(setup, run, start, loaded),
            checkpointer=checkpointer,
            heap=loaded.heap,
            callbacks=code.callbacks,
            stop=stop,
            is_skipped=config.skips,
            identity=start.identity,
        )


def _drift_meter(setup: RunSetup, run: Run, start: Start, loaded: LoadedRun) -> DriftMeter:
    """Returns the meter of drift. The run's folder gets its chats, without any measurement from after the start."""
    is_first_rank = loaded.runner.mesh.world.rank == 0

    def record(chats: list[GeneralChat]) -> None:
        if is_first_rank:
            run.write_general_chats(chats)

    if is_first_rank:
        recorded = run.general_chats()
        is_current = start.is_own and recorded and all((chat.step or 0) <= start.batches.done for chat in recorded)
        if not is_current and (recorded or loaded.drift_chats):
            record([as_general_chat(chat) for chat in loaded.drift_chats])
    work = setup.planner.work
    max_nodes = work.largest_forests(setup.plan).nodes
    return DriftMeter(loaded.runner, loaded.drift_chats, work.usual_tokens * work.computed, max_nodes, record)


def _writers(run: Run, has_tensorboard: bool, done: int) -> list[Writer]:
    """Returns the functions that write the metrics of a run that starts after `done` steps."""
    if has_tensorboard:
        return [run.log, TensorBoardWriter(run.folder / "tensorboard", done).write]
    return [run.log]
