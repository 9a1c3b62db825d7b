"""`sapwood verify`: checks a config's loss and gradient, on the user's own data, against a plain reference."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware
from sapwood._process import command_settings
from sapwood._runtime.watch import watched
from sapwood._runtime.world import World
from sapwood._setup.gradient_check import GradientCheck, in_fp32
from sapwood._setup.ranks import Result, on_every_device
from sapwood._setup.run_setup import set_up_run
from sapwood._setup.warm_start import warmed_up


@command_settings()
def verify(config: Config) -> Result:
    """Returns how well a training step agrees with the reference, and under `ok` whether every check passed."""
    if config.grpo and config.grpo.server:
        say("The samples are drawn here, and not on grpo.server, whose log-probs `sapwood train` checks as it starts.")
        # Stale samples get the same correction as a server's.
        grpo = config.grpo.model_copy(update={"server": None, "staleness": config.grpo.staleness or 1})
        config = config.model_copy(update={"grpo": grpo})
    return on_every_device("verify", config, partial(_on_this_rank, config))


def _on_this_rank(config: Config, world: World, hardware: Hardware, layout: ParallelDims) -> Result:
    """Does one rank's part of `verify`."""
    setup = world.rank0_first(lambda: set_up_run(config, hardware, layout))
    if setup.reference:
        say("Both sides take the model itself as the reference, since dpo.reference only supplies constants.")

    with _folder_for_traces(world) as folder, watched(world, folder, setup.plan.layout.pipeline):
        setup, mesh = warmed_up(setup, world)
        plan = world.run_on_rank0(lambda: setup.plan)
        check = GradientCheck(setup, mesh)
        if config.samples_to_train:
            check.take_samples(plan)
        if config.retain:
            check.write_general_chats(plan)
        checks = {"the step": check.step(plan)}
        # Rounding can hide a small fault, so the same step is also taken in each wider dtype.
        if plan.is_fp8:
            checks["the FP8 matmuls"] = check.fp8_matmuls(plan)
            checks["the step in bf16"] = check.step(replace(plan, precision="bf16"))
        if plan.precision != "fp32":
            checks["the step in fp32"] = check.step(in_fp32(plan))
        sampling = check.sampling(in_fp32(plan)) if plan.sampling else None

    checks_ok = all(agreement.ok for agreement in checks.values())
    sampling_ok = sampling["ok"] if sampling else True
    return asdict(checks["the step"]) | {
        "ok": checks_ok and sampling_ok,
        "sampling": sampling,
        "checks": {name: asdict(agreement) for name, agreement in checks.items()},
        "examples": len(check.batch.examples),
        "precision": plan.precision,
        "layout": str(plan.layout),
        "cut_down": check.is_cut_down,
    }


@contextmanager
def _folder_for_traces(world: World) -> Iterator[Path]:
    """Yields a new folder for the traces of a failure, and removes it afterwards if it is empty.

    With several ranks it is in the working folder, where all machines are likeliest to see it.
    """
    parent = "." if world.size > 1 else None
    folder = Path(world.run_on_rank0(lambda: tempfile.mkdtemp(prefix="sapwood-verify-", dir=parent)))
    try:
        yield folder.absolute()
    finally:
        if world.rank == 0 and not any(folder.iterdir()):
            folder.rmdir()
