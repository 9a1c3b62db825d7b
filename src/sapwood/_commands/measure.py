"""`sapwood plan --measure`: plans a run, and corrects its time by timing its parts on the hardware at hand."""

from functools import partial
from typing import Any

from sapwood._commands.plan import hardware_to_plan_for, planner_for
from sapwood._config.devices import Parallel
from sapwood._config.schema import Config
from sapwood._console import count, say, warn
from sapwood._errors import Refused
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware, present
from sapwood._process import command_settings
from sapwood._runtime.environment import size_from_environment
from sapwood._runtime.failures import is_out_of_memory
from sapwood._runtime.world import World
from sapwood._setup.measuring.at_hand import refuse_other_hardware
from sapwood._setup.measuring.measurer import Measurer
from sapwood._setup.planning import layout_for
from sapwood._setup.ranks import Result, on_every_device


@command_settings()
def measure(config: Config, gpu: str | None, parallel: dict[str, Any] | None = None) -> Result:
    """Returns what `plan` does, with measured times. `gpu` names GPUs of the kind that is at hand, as in `64xH100`.

    The ranks that it starts get a config for the devices at hand, and the run's own `parallel` settings apart.
    """
    if parallel is not None:
        config = config.model_copy(update={"parallel": Parallel.model_validate(parallel)})
    planned = hardware_to_plan_for(config, gpu)
    at_hand = present("auto" if gpu else config.device)
    if gpu:
        refuse_other_hardware(planned, at_hand)

    started = size_from_environment()
    takes_all_started = not gpu and config.parallel.devices == "auto"
    layout = layout_for(config, planned, started if takes_all_started else None)
    if started and started > layout.devices:
        raise Refused(
            f"{started} ranks were started, but the plan is for {count(layout.devices, 'device')}. Start fewer."
        )
    available = layout.devices if at_hand.kind == "cpu" else at_hand.count
    ranks = Parallel(devices=started or min(layout.devices, available), timeout=config.parallel.timeout)

    work = partial(_on_this_rank, config, planned if gpu else None, layout)
    settings = config.parallel.model_dump(mode="json", exclude_unset=True)
    return on_every_device("measure", config.model_copy(update={"parallel": ranks}), work, gpu=gpu, parallel=settings)


def _on_this_rank(
    config: Config, named: Hardware | None, layout: ParallelDims, world: World, at_hand: Hardware, _: ParallelDims
) -> Result:
    """Does one rank's part of the measuring. `layout` is the run's, which may have more devices than the world."""
    planner = world.rank0_first(lambda: planner_for(config, named or at_hand, layout))
    if not world.run_on_rank0(lambda: planner.estimate.fits):
        warn("nothing is measured, since the run doesn't fit.")
    else:
        compiles = at_hand.kind != "cpu" or planner.estimate.plan.compile
        compiling = " Compiling and the start-up check come first, and may add minutes." if compiles else ""
        say(f"Measuring on {world.size} x {at_hand.name}, for up to a minute.{compiling}")
        try:
            planner.correct_times(Measurer(planner, world, at_hand.name).measure())
        except (RuntimeError, MemoryError) as error:
            if world.size > 1 or not is_out_of_memory(error):
                raise
            raise Refused(
                f"The {at_hand.name} ran out of memory for one block of each kind with the head, so nothing could be "
                "measured. Free its memory, or measure on as many devices as divide a block in the run."
            ) from None
    return world.run_on_rank0(lambda: planner.summary() | planner.what_to_rent())
