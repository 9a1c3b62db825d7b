"""The program that two ranks run to watch their collectives, and to put planted faults to the start-up check."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import matrix
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood._config.load import load
from sapwood._errors import Refused
from sapwood._parallel import collectives, fp8_gather
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import present
from sapwood._process import spare_the_collector
from sapwood._runtime.world import World
from sapwood._setup.planning import planner_without_data
from sapwood._verify import selfcheck

MATMULS = ("aten::mm", "sapwood::cpu_matmul")
LAUNCHES = {"all_gather_into_tensor": "gather", "reduce_scatter_tensor": "scatter", "all_to_all_single": "exchange"}


class Collectives(TorchDispatchMode):
    """Lists the collectives as they are launched, each with the number of matmuls before its wait, or None."""

    def __init__(self):
        super().__init__()
        self.launched = []
        self._matmuls = 0
        self._pending = {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor then calls again with its parts
        result = operation(*arguments, **keywords or {})
        name = operation.name().removeprefix("_c10d_functional::")
        if name in MATMULS:
            self._matmuls += 1
        elif name in LAUNCHES:
            self.launched.append([LAUNCHES[name], None])
            self._pending[id(result.untyped_storage())] = (self.launched[-1], self._matmuls, result)
        elif name == "wait_tensor" and id(result.untyped_storage()) in self._pending:
            entry, matmuls_at_launch, _ = self._pending.pop(id(result.untyped_storage()))
            entry[1] = self._matmuls - matmuls_at_launch
        return result


def watched_passes(mesh, settings):
    with mock.patch.object(matrix.runner, "proven", lambda spec, plan, mesh: plan):
        runner = matrix.Session(settings, mesh=mesh).runner
    (inputs,) = runner.prepare_inputs(matrix.steps()[2])
    with Collectives() as forward:
        loss = runner.model(inputs, 1.0).loss
    with Collectives() as backward:
        loss.backward()
    return {"forward": forward.launched, "backward": backward.launched}


def losing_half_the_gradient(kind):
    right = collectives.Transfer.wait

    def wait(transfer):
        result = right(transfer)
        return (result + result.detach()) / 2 if transfer._collective.kind == kind else result

    return mock.patch.object(collectives.Transfer, "wait", wait)


def scales_not_agreed():
    """Each shard is cast by its own scale. That is well within the rounding that the probe allows FP8."""
    group = mock.Mock(all_reduce=lambda amax, _: amax)
    return mock.patch.object(fp8_gather, "Group", lambda _: group)


def checked(mesh, settings, fault=None, **changes):
    """The fields of the plan that the start-up check turns off with its warnings, or its refusal."""
    warnings = []
    planner = planner_without_data(load([settings]), present("cpu"), mesh.layout)
    plan = replace(planner.estimate.plan, **changes)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(selfcheck, "warn", warnings.append))
        if fault:
            stack.enter_context(fault)
        try:
            kept = selfcheck.proven(planner.model.spec, plan, mesh)
        except Refused as refusal:
            return str(refusal)
    return [[key for key, value in vars(kept).items() if value != vars(plan)[key]], warnings]


def main(folder, model):
    world = World("cpu")
    divided = Mesh(world, ParallelDims(tensor=2, expert=2))
    sharded = Mesh(world, ParallelDims(shards=2))
    usual = {"model": model, "precision": "fp32", "data.max_length": 64, "memory.recompute": "none"}
    overlapping = usual | {"parallel.overlap": True}
    shared_expert_alone = {"lora": {"rank": 2, "targets": ["shared_experts.up_proj"]}}
    under_auto = partial(checked, divided, overlapping, is_overlap_required=False)
    results = {
        "overlapping": watched_passes(divided, overlapping),
        "not overlapping": watched_passes(divided, usual),
        "recomputed": watched_passes(divided, overlapping | {"memory.recompute": "full"}),
        "recomputed adapter": watched_passes(divided, overlapping | {"memory.recompute": "full"} | shared_expert_alone),
        "wrong tensor overlap": under_auto(losing_half_the_gradient("reduce_scatter")),
        "wrong experts overlap": under_auto(losing_half_the_gradient("all_to_all")),
        "wrong overlap as asked": checked(divided, overlapping, losing_half_the_gradient("all_gather")),
        "right gathering": checked(sharded, usual | {"precision": "fp8"}),
        "wrong gathering": checked(sharded, usual | {"precision": "fp8"}, scales_not_agreed()),
    }
    (folder / f"rank-{world.rank}.json").write_text(json.dumps(results))
    world.close()


if __name__ == "__main__":
    spare_the_collector()
    main(Path(sys.argv[1]), sys.argv[2])
