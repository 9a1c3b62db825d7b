"""The program that trains on the stand-in: `runs.py FOLDER` works through cases.json, and writes what it counted."""

import gc
import json
import os
import sys
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.testing._internal.distributed.fake_pg import FakeStore

import sapwood
import standin
from sapwood._errors import SapwoodError
from sapwood._inference import graphs
from sapwood._inference.paged_engine import PagedEngine
from sapwood._parallel import expert
from sapwood._process import spare_the_collector
from sapwood._runs.checkpointer import Checkpointer
from sapwood._runs.run import Run
from sapwood._runtime.world import World
from sapwood._training import runner
from sapwood._training.meters import Meter
from sapwood._verify import selfcheck, triton_check


class Enough(SapwoodError):
    """Fake ranks write no checkpoint, which would lack the other ranks' parts."""


@contextmanager
def fake_ranks(ranks):
    """This process is the first of them. Collectives check their arguments, and send nothing."""
    new_group, rows_by_rank = dist.new_group, expert.rows_by_rank
    run_experts = expert.DividedExperts.run

    def evenly(self, experts, rows, *rest):
        """The counts that are read back are all zero."""
        counts = [len(rows) // 2, len(rows) - len(rows) // 2]
        with mock.patch.object(expert, "rows_by_rank", lambda *both: rows_by_rank(*both) and [counts, counts]):
            return run_experts(self, experts, rows, *rest)

    def gathered(_, value, saving=False):
        """A pipeline's first stage asks the last for the names of the metrics."""
        asks_for_names = sys._getframe(1).f_code.co_name == "_losses"
        return [["loss"] if asks_for_names else value] * ranks

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.dict(os.environ, WORLD_SIZE=str(ranks), RANK="0", LOCAL_RANK="0"),
            mock.patch.object(dist, "new_group", lambda **_: new_group(backend="fake")),
            mock.patch.object(dist, "batch_isend_irecv", lambda _: []),
            mock.patch.object(expert.DividedExperts, "run", evenly),
            mock.patch.multiple(World, adopt=lambda *_: None, all_gather_object=gathered),
            mock.patch.object(Run, "prove_saving"),
            mock.patch.object(Checkpointer, "save", side_effect=Enough("")),
            suppress(Enough),
        ):
            yield
    finally:
        dist.destroy_process_group()


def counted(*names):
    return {name: standin.counter(name) for name in names}


def run(settings):
    """The counts at the start of each step and in each burst of decoding, each graph's kernels, and any fallback."""
    counts, bursts, warnings, start, decode = [], [], [], Meter.start, PagedEngine._decode

    def counting(meter):
        counts.append(counted("waits", "captures") | {"graphs": counters["stats"]["unique_graphs"]})
        start(meter)

    def decoding(*arguments):
        before = counted("waits", "replays", "captures")
        decode(*arguments)
        bursts.append({name: standin.counter(name) - count for name, count in before.items()})

    kernels, capture = [], graphs._GraphCapture.__call__

    def capturing(self, function):
        before = standin.counter("launches")
        replay = capture(self, function)
        kernels.append(standin.counter("launches") - before)
        return replay

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs._GraphCapture, "__call__", capturing))
        stack.enter_context(mock.patch.object(PagedEngine, "_decode", decoding))
        stack.enter_context(mock.patch.object(Meter, "start", counting))
        for module in selfcheck, triton_check, runner, graphs:
            stack.enter_context(mock.patch.object(module, "warn", warnings.append))
        if settings.get("parallel.devices", 1) > 1:
            stack.enter_context(fake_ranks(settings["parallel.devices"]))
        sapwood.train(settings)
    counts = counts[1:]  # a meter starts when it is made, too
    return {"counts": counts, "bursts": bursts, "kernels": kernels, "warnings": warnings}


def main(folder):
    inductor_config.triton.autotune_pointwise = False  # nothing can be timed, so one form of each kernel is enough
    results = []
    for number, settings in enumerate(json.loads((folder / "cases.json").read_text())):
        gc.freeze()  # the libraries, and what the compiler keeps, which each collection would walk
        try:
            results.append(run(settings | {"device": "cuda", "output": str(folder / f"run-{number}")}))
        except Exception:
            results.append({"error": traceback.format_exc()[-3000:]})
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    spare_the_collector()
    main(Path(sys.argv[1]))
