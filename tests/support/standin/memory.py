"""The program that watches memory on the stand-in: `memory.py FOLDER` trains cases.json, and writes what it saw."""

import ctypes
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import torch

import standin
from sapwood._parallel import warm_up
from sapwood._setup import trainer
from standin import runs

COMMUNICATOR_BYTES = 3 * 2**29
DRIVER = ctypes.CDLL(standin.LIBRARY)


def take_from_the_device(size):
    """Allocates past PyTorch's allocator, as NCCL and other programs do."""
    assert DRIVER.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)) == 0


def run(settings):
    """The run's plan, its warm groups, the device's free bytes before the weights load, and all the bytes pinned."""
    gc.collect()
    torch._C._host_emptyCache()
    take_from_the_device(settings.pop("others_bytes", 0))
    groups = set()
    result = {"written_from_pinned": 0}
    run_collective = warm_up._run
    make_runner = trainer.ModelRunner
    save = torch.save

    def as_nccl_does(collective, parts, group, mesh):
        if group.group_name not in groups:
            groups.add(group.group_name)
            take_from_the_device(COMMUNICATOR_BYTES)
        run_collective(collective, parts, group, mesh)

    def loading(*arguments):
        result["free"] = torch.cuda.mem_get_info()[0]
        return make_runner(*arguments)

    def writing(tensor, file):
        result["written_from_pinned"] += tensor.untyped_storage().nbytes() * tensor.is_pinned()
        save(tensor, file)

    pinned_before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    with (
        mock.patch.object(warm_up, "_run", as_nccl_does),
        mock.patch.object(trainer, "ModelRunner", loading),
        mock.patch.object(torch, "save", writing),
    ):
        runs.run(settings)
    result["pinned"] = torch.cuda.host_memory_stats()["allocated_bytes.current"] - pinned_before
    record = json.loads(Path(settings["output"], "run.json").read_text())
    return result | {"groups": len(groups), "plan": record["plan"]}


def main(folder):
    torch.cuda.init()
    cases = json.loads((folder / "cases.json").read_text())
    places = [{"device": "cuda", "output": str(folder / f"run-{number}")} for number in range(len(cases))]
    results = [run(settings | place) for settings, place in zip(cases, places, strict=True)]
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
