"""Runs a command on every device: in this process if it is the only rank or already one of them, else in new ones."""

import sys
from collections.abc import Callable
from typing import Any

from sapwood._config.schema import Config
from sapwood._config.scorers import is_importable
from sapwood._errors import Refused, SapwoodError
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware, present
from sapwood._runtime.environment import launcher_folder, size_from_environment
from sapwood._runtime.launch import launch
from sapwood._runtime.world import World
from sapwood._setup.planning import layout_for

Result = dict[str, Any]


def on_every_device(
    command: str, config: Config, work: Callable[[World, Hardware, ParallelDims], Result], **arguments: Any
) -> Result:
    """Runs a command on every device, and returns its result.

    If this process is a rank, it calls `work`. Otherwise it launches the ranks, and each of them calls the function
    named `command` with the config and `arguments`.
    """
    started_ranks = size_from_environment()
    hardware = present(config.device)
    layout = layout_for(config, hardware, started_ranks)
    devices = layout.devices
    restarts = config.parallel.restarts
    if config.parallel.devices not in ("auto", devices):
        raise Refused(f"parallel.devices is {config.parallel.devices}, but {devices} ranks were started.")
    if started_ranks and restarts and not launcher_folder():
        raise Refused("parallel.restarts is for ranks that Sapwood starts. Give torchrun --max-restarts instead.")
    if not started_ranks and hardware.kind != "cpu" and devices > hardware.count:
        raise Refused(
            f"parallel.devices is {devices}, and this machine has {hardware.count}. Use torchrun for several."
        )

    if not started_ranks and (devices > 1 or restarts):
        _check_importable(command, config, arguments.get("plays_episodes", False))
        settings = config.model_dump(mode="json", by_alias=True, exclude_unset=True)
        request = {"command": command, "config": settings, "arguments": arguments, "path": sys.path}
        return launch("sapwood._commands.rank", request, devices, restarts)

    world = World(hardware.kind, config.parallel.timeout_seconds)
    try:
        with world.explaining_errors():
            # Every rank takes the first rank's view of the hardware, so that their plans agree.
            rank0_hardware = world.all_gather_object(hardware)[0]
            result = work(world, rank0_hardware, layout)
    except SapwoodError:
        world.close()
        raise
    world.close()
    return result


def _check_importable(command: str, config: Config, plays_episodes: bool) -> None:
    """Refuses a function of the user's that the command needs and that a new process couldn't import."""
    needed: list[str] = []
    for setting, names in config.code.items():
        if command != "predict" or setting == "data.transform" or (plays_episodes and setting.startswith("grpo.")):
            needed.extend(names)
    missing = [name for name in needed if not is_importable(name)]
    if missing:
        raise Refused(
            f"Other processes can't find the function {missing[0]}. Put it in a file, and name it as FILE.py:FUNCTION."
        )
