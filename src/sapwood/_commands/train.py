"""`sapwood train`: checks a config, plans the run, trains it and saves the result. Run again, it resumes."""

import math
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sapwood import _files
from sapwood._config.schema import Config
from sapwood._console import count, say
from sapwood._errors import Refused, Stopped, require_extra
from sapwood._hashing import digest
from sapwood._models.files.sources import TensorSource
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware
from sapwood._process import command_settings
from sapwood._results.finish import finish, summarize_run
from sapwood._runs.mirror import Mirror
from sapwood._runs.run import Run
from sapwood._runtime.device import forget_earlier_runs
from sapwood._runtime.out_of_memory import MemoryHistory
from sapwood._runtime.stop import StopRequest
from sapwood._runtime.watch import watched
from sapwood._runtime.world import World
from sapwood._setup.begin import begin
from sapwood._setup.disk import feature_bytes, room_needed, within_free_disk
from sapwood._setup.identity import identity_of
from sapwood._setup.lineage import with_kept_base
from sapwood._setup.ranks import Result, on_every_device
from sapwood._setup.run_setup import RunSetup, rules_of_run, set_up_run
from sapwood._setup.server_checks import check_server
from sapwood._setup.start import Start, find_start, is_complete
from sapwood._setup.trainer import load_run, open_trainer, with_checkpoint
from sapwood._setup.users_code import UsersCode, load_users_code
from sapwood._setup.warm_start import warmed_up
from sapwood._trackers.followers import check_trackers, following


@command_settings()
def train(config: Config, same_data_as: str | None = None, pause_at: float | None = None) -> Result:
    """Trains a run, or goes on with it.

    The other arguments are a sweep's. `same_data_as` is an earlier run, whose examples this one must have. With
    `pause_at`, the run goes no further than that share of its steps, and only its `output` and `step` are returned.
    """
    check_trackers(config.log)
    work = partial(_on_this_rank, config, same_data_as, pause_at)
    return on_every_device("train", config, work, same_data_as=same_data_as, pause_at=pause_at)


def _on_this_rank(
    config: Config,
    same_data_as: str | None,
    pause_at: float | None,
    world: World,
    hardware: Hardware,
    layout: ParallelDims,
) -> Result:
    """Does one rank's part of `train`. All that can be refused is refused before any weight loads."""
    run = Run(_files.path_of(config.output or ""))
    with ExitStack() as stack:
        world.run_on_rank0(lambda: stack.enter_context(run.claimed()))
        finish_mirror = _open_mirror(config, run, stack, world)
        record = world.run_on_rank0(run.find_record)
        forget_earlier_runs(world.device)
        rules = world.run_on_rank0(lambda: rules_of_run(config, record))
        setup = world.rank0_first(lambda: set_up_run(with_kept_base(config, run), hardware, layout, record, rules))
        if world.size > 1:
            run.prove_saving(world, 0)  # the ranks' watchdogs talk through the folder
        with watched(world, run.folder, setup.plan.layout.pipeline):
            setup, mesh = warmed_up(setup, world, record.plan if record else None)
        code = world.rank0_first(lambda: load_users_code(setup, run.folder, is_first_rank=world.rank == 0))
        if same_data_as:
            earlier_run = Run(_files.path_of(same_data_as))
            world.run_on_rank0(partial(_check_same_data, setup, earlier_run))
        if not is_complete(setup, record):
            world.run_on_rank0(partial(_check_that_it_can_train, setup, code))
            if code.rollouts and config.grpo and config.grpo.server:
                world.run_on_rank0(partial(check_server, setup, code.rollouts.limits.max_length, run.folder))

        weights = world.rank0_first(setup.model.initial_weights)
        # The identity is the settings and fingerprints that decide the result, which can't change on resuming.
        identity = world.run_on_rank0(lambda: identity_of(setup, code.rollouts))
        start = find_start(config, setup, identity, run, record, world)
        pause_step = math.ceil(pause_at * setup.batches().total) if pause_at else None
        if start and not _is_past_the_pause(start, pause_step):
            _train_from(start, config, setup, code, weights, run, mesh, stack, pause_step)
        elif record and not pause_step:
            say(f"{run.folder} has already finished, after {count(record.saved, 'step')}. Nothing was changed.")
        finish_mirror()
        if pause_step:
            return {"output": str(run.folder), "step": pause_step}
        return world.run_on_rank0(lambda: summarize_run(run))


def _is_past_the_pause(start: Start, pause_step: int | None) -> bool:
    """Returns whether a run has already reached its pause. One that would pause at its last step finishes instead."""
    if pause_step is None:
        return False
    return pause_step <= start.batches.done and pause_step < start.batches.total


def _train_from(
    start: Start,
    asked: Config,
    setup: RunSetup,
    code: UsersCode,
    weights: TensorSource,
    run: Run,
    mesh: Mesh,
    stack: ExitStack,
    pause_step: int | None,
) -> None:
    """Trains from `start` to the end and writes the result, or to `pause_step`, or raises `Stopped`.

    `asked` is the config as it was given. The trackers last as long as `stack`.
    """
    world = mesh.world
    history = MemoryHistory(run.folder, _memory_settings(setup, start), world)
    if start.checkpoint:
        weights = with_checkpoint(weights, start.checkpoint, setup.model.spec)
    disk_needed = room_needed(setup.model, start.batches.total)
    run.prove_saving(world, disk_needed)
    features = feature_bytes(setup.model.spec, setup.data, setup.plan)
    first_ranks_plan = world.run_on_rank0(partial(within_free_disk, setup.plan, features, run.folder, disk_needed))

    world.run_on_rank0(lambda: begin(asked, replace(setup, plan=first_ranks_plan), run, start))
    micro_tokens = history.micro_tokens(first_ranks_plan.micro_tokens)
    setup = replace(setup, plan=replace(first_ranks_plan, micro_tokens=micro_tokens))
    if world.rank == 0:
        tracker_id = run.record().tracker_id or ""
        stack.enter_context(following(asked.log, run.folder, tracker_id, start.batches.done))
    with watched(world, run.folder, setup.plan.layout.pipeline), history.adding_to_the_note():
        loaded = load_run(setup, run, start, weights, mesh)
        with StopRequest() as stop:
            with open_trainer(setup, code, run, start, loaded, stop) as trainer:
                is_finished, stopped_by = replace(trainer, pause_step=pause_step).run()
            if stopped_by:
                name = signal.Signals(stopped_by).name
                message = f"Stopped by {name}, and saved {run.checkpoints()[0]}. Run the same command to go on."
                raise Stopped(message, stopped_by)
            heap = loaded.heap
            del trainer, loaded  # the result is written from the checkpoint, and needs their memory
            heap.release()
            if is_finished:
                world.run_on_rank0(lambda: finish(asked, run))


def _memory_settings(setup: RunSetup, start: Start) -> str:
    """Returns a digest of all that decides how large a microbatch fits."""
    settings = setup.config.model_dump(mode="json", include={"batch", "memory", "precision", "attention", "compile"})
    return digest(start.identity, settings, setup.plan.layout, setup.planner.hardware.name)


def _check_that_it_can_train(setup: RunSetup, code: UsersCode) -> None:
    """Looks for the extras that it needs, tries any rewards and judge, and refuses a plan that doesn't fit."""
    config = setup.config
    if config.lora and config.lora.quantize != "none":
        require_extra("torchao", "lora.quantize")
    if config.optimizer.name == "adamw8bit" or config.optimizer.dtype == "bf16":
        require_extra("torchao", "This optimizer")
    if code.rollouts:
        code.rollouts.try_rewards()
    if code.scoring and code.scoring.scorers.judge:
        code.scoring.scorers.judge.check()
    setup.planner.refuse_unless_it_fits()


def _check_same_data(setup: RunSetup, earlier: Run) -> None:
    """Refuses data that has changed since an earlier run of the same sweep was trained on it."""
    record = earlier.record()
    if record.rules == setup.model.files.rules and record.identity["data"] != setup.data.fingerprint:
        raise Refused(
            f"The data has changed since {earlier.folder} was trained, so the two runs couldn't be compared. "
            "Put it back, or give the sweep a new output."
        )


def _open_mirror(config: Config, run: Run, stack: ExitStack, world: World) -> Callable[[], None]:
    """Starts the first rank's copying of the run to `checkpoint.mirror`, if that is set.

    Returns the function that every rank calls to wait for the last upload.
    """
    url = config.checkpoint.mirror
    if not url:
        return lambda: None
    mirrors: list[Mirror] = []  # only the first rank has one, so `start_mirror` doesn't return it to the others

    def start_mirror() -> None:
        mirror = Mirror(url, run, config.checkpoint.keep_every)
        mirrors.append(stack.enter_context(mirror))

    world.run_on_rank0(start_mirror)
    return lambda: world.run_on_rank0(lambda: mirrors[0].finish())
