"""Warms up a run's communicators before its weights load, and plans it again from the memory that is then free."""

from dataclasses import replace
from typing import Any

from sapwood._parallel.mesh import Mesh
from sapwood._parallel.warm_up import warm_up
from sapwood._planner.hardware import Warmed
from sapwood._runtime.device import free_memory
from sapwood._runtime.world import World
from sapwood._setup.run_setup import RunSetup

_NOISE_BYTES = 2**28  # by which the free memory may differ between two starts, and still count as the same


def warmed_up(setup: RunSetup, world: World, earlier_plan: dict[str, Any] | None = None) -> tuple[RunSetup, Mesh]:
    """Returns the setup with its final plan, and the mesh of its layout. Every rank calls it.

    `earlier_plan` is the summary in the run's record, if the run has begun.
    """
    layout = world.run_on_rank0(lambda: setup.plan.layout)
    free_before = free_memory(world.device)
    mesh = Mesh(world, layout)
    warm_up(mesh, setup.planner.communicators(layout))
    free_after = free_memory(world.device)
    if free_before is None or free_after is None:
        return setup, mesh

    free_by_rank, used_by_rank = zip(*world.all_gather_object((free_after, free_before - free_after)), strict=True)
    warmed = Warmed(layout, free_bytes=min(free_by_rank), communicator_bytes=max(0, *used_by_rank))
    planner = setup.planner.after_warming(_as_before_if_close(warmed, earlier_plan or {}))
    return replace(setup, planner=planner, plan=planner.estimate.plan), mesh


def _as_before_if_close(warmed: Warmed, earlier_plan: dict[str, Any]) -> Warmed:
    """Returns an earlier start's figures if these are close to them, so that a run resumes with the plan that it had.

    With other microbatches, its result would differ in the last bits.
    """
    figures = earlier_plan.get("measured_memory")
    if figures and all(abs(getattr(warmed, name) - value) <= _NOISE_BYTES for name, value in figures.items()):
        return warmed._replace(**figures)
    return warmed
