"""Trains on real ranks, and lists the collectives that each process group carries while it is warmed up and later."""

import json
import os
import re

import torch
import torch.distributed as dist
from disturbed import CONTEXT
from torch.utils._python_dispatch import TorchDispatchMode

import sapwood
from sapwood._setup import warm_start

KINDS = re.compile("allgather|reducescatter|allreduce|alltoall|broadcast|send|recv")


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()  # of a group's name, the kind of collective, and any peer

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor then calls again with its parts
        kind = "c10d" in operation.namespace and KINDS.search(operation.name().replace("_", ""))
        if kind and "functional" in operation.namespace:
            self.seen.add((arguments[-1], kind[0], None))
        elif kind:
            group = dist.ProcessGroup.unbox(next(item for item in arguments if isinstance(item, torch.ScriptObject)))
            self.seen.add((group.group_name, kind[0], arguments[2] if kind[0] in ("send", "recv") else None))
        return operation(*arguments, **keywords or {})


def _train(settings):
    result = {}
    warm_up = warm_start.warm_up

    def listing(mesh, communicators):
        warm_up(mesh, communicators)
        groups = [group for group in mesh.groups.values() if group is not None]
        result["ranks"] = {group.group_name: dist.get_process_group_ranks(group) for group in groups}
        result["on_the_host"] = [mesh.world.saving.group_name, mesh.world._untimed_group.group_name]
        result["warm"] = list(collectives.seen)
        collectives.seen.clear()

    warm_start.warm_up = listing
    with Collectives() as collectives:
        sapwood.train(settings)
    warm_start.warm_up = warm_up
    return result | {"later": list(collectives.seen)}


def _rank(rank, ranks, cases, folder):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    results = [_train(settings | {"output": str(folder / f"run-{number}")}) for number, settings in enumerate(cases)]
    (folder / f"seen-{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)


def on_ranks(ranks, cases, folder):
    """For each rank, the result of each case."""
    processes = [CONTEXT.Process(target=_rank, args=(rank, ranks, cases, folder)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(ranks)]
