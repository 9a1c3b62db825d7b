"""Trains on the stand-in under PyTorch's stream sanitizer: `sanitizer.py FOLDER` writes the races of each case.

The sanitizer needs no values: it follows which stream has waited for which, and finds accesses that nothing orders. It
watches only the device's memory, while most of Sapwood's asynchronous work is copies to and from the host. So this one
also follows those copies, and finds a host that touches their memory before it has waited for them.

It sees what goes through PyTorch's dispatcher, which leaves out compiled blocks, Triton's kernels and graph replays.
"""

import json
import sys
import threading
import traceback
from concurrent import futures
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.cuda import _sanitizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop

import sapwood
from sapwood._process import spare_the_collector
from sapwood._runs.checkpointer import Checkpointer
from standin import runs


class HostCopy(NamedTuple):
    """A copy to or from pinned memory that the host hasn't waited for."""

    tensor: torch.Tensor  # kept, since on the stand-in PyTorch would hand its memory out again at once
    addresses: range
    writes: bool  # to the host
    stream: int
    number: int  # the sanitizer's, for the kernel
    place: str


def addresses_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def place_in(frames):
    """Returns the innermost line that is Sapwood's."""
    ours = [frame for frame in frames if frame.filename.startswith(sapwood.__path__[0])]
    return f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "PyTorch"


def current_place():
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    return place_in(reversed(frames))


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.numel()]


class Sanitizer(_sanitizer.CUDASanitizerDispatchMode):
    """Collects the races in `races`, where PyTorch's class raises at the first."""

    def __init__(self):
        super().__init__()
        self.races = set()
        self.streams = set()
        self.host_copies = 0
        self._unfinished = []
        self._lock = threading.RLock()
        self._launch = self.event_handler._handle_kernel_launch
        self.event_handler._handle_kernel_launch = self._note_launch

    def _note_launch(self, stream, *arguments):
        self.streams.add(stream)
        with self._lock:
            errors = self._launch(stream, *arguments)
        for error in errors:
            accesses = error.previous_access, error.current_access
            described = [f"{access.operator.name} at {place_in(access.stack_trace)}" for access in accesses]
            self.races.add(f"On the device: {' and '.join(described)}")
        return []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        if torch.cuda.is_current_stream_capturing():  # nothing runs on that stream
            return operator(*args, **kwargs or {})
        schema = operator._schema
        arguments = list(_sanitizer.zip_arguments(schema, args, kwargs or {}))
        outputs = super().__torch_dispatch__(operator, types, args, kwargs)
        if operator.is_view or "empty" in schema.name or schema.name.endswith(("_like", "is_pinned")):
            return outputs

        accesses = [(tensor, True) for tensor in tensors_in(outputs)]
        for argument, value in arguments:
            accesses += [(tensor, argument.is_write) for tensor in tensors_in(value)]
        uses_device = any(tensor.is_cuda for tensor in tensors_in([args, outputs]))
        stream = torch.cuda.current_stream().cuda_stream if uses_device else None
        is_asynchronous = uses_device and any(value for argument, value in arguments if argument.name == "non_blocking")
        for tensor, writes in accesses:
            if tensor.is_cpu:
                self.check(tensor, writes, stream)
                if is_asynchronous and tensor.is_pinned():
                    self._note_copy(tensor, writes, stream)
        return outputs

    def _note_copy(self, tensor, writes, stream):
        with self._lock:
            number = self.event_handler.syncs.current_sync_states[stream][stream]
            self._unfinished.append(HostCopy(tensor, addresses_of(tensor), writes, stream, number, current_place()))
            self.host_copies += 1

    def check(self, tensor, writes, stream=None):
        """Notes a race if a copy may still be using the tensor's memory. Without a `stream`, the host accesses it."""
        syncs = self.event_handler.syncs
        addresses = addresses_of(tensor)
        with self._lock:
            waited = syncs.host_sync_state
            self._unfinished = [copy for copy in self._unfinished if copy.number > waited.get(copy.stream, -1)]
            for copy in self._unfinished:
                overlaps = addresses.start < copy.addresses.stop and copy.addresses.start < addresses.stop
                is_ordered = stream is not None and syncs.is_ordered_after(stream, copy.number, copy.stream)
                if overlaps and (writes or copy.writes) and not is_ordered:
                    self.races.add(f"On the host: the copy at {copy.place} and {current_place()}")

    @contextmanager
    def everywhere(self):
        """Also watches new threads, and the two ways to read a tensor that don't go through the dispatcher."""
        run_thread = threading.Thread.run

        def run_watched(thread):
            with self:
                run_thread(thread)

        def checked(read):
            def read_checked(tensor, **options):
                if tensor.is_cpu and tensor.numel():
                    self.check(tensor, writes=False)
                return read(tensor, **options)

            return read_checked

        readers = {name: checked(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        with (
            self,
            mock.patch.object(threading.Thread, "run", run_watched),
            mock.patch.multiple(torch.Tensor, **readers),
        ):
            yield


def saving_at_once(forgets_to_wait):
    """The saving thread gets to write before training goes on, which is the worst order for a copy that is late."""
    save = Checkpointer.save

    def save_and_write(checkpointer, *arguments):
        with mock.patch.object(torch.cuda, "synchronize") if forgets_to_wait else nullcontext():
            save(checkpointer, *arguments)
        futures.wait([checkpointer._pending_save])

    return mock.patch.object(Checkpointer, "save", save_and_write)


def run(sanitizer, settings):
    """A case's `planted` fault is a `save` that doesn't wait for its copies, or `streams` that ignore events."""
    planted = settings.pop("planted", None)
    sanitizer.races.clear()
    sanitizer.streams.clear()
    sanitizer.host_copies = 0
    with ExitStack() as stack:
        stack.enter_context(saving_at_once(forgets_to_wait=planted == "save"))
        if planted == "streams":
            stack.enter_context(mock.patch.object(torch.cuda.Stream, "wait_event"))
        # Recomputation stops early by raising, and the sanitizer's hook for a freed tensor would lose that exception.
        stack.enter_context(set_checkpoint_early_stop(False))
        stack.enter_context(sanitizer.everywhere())
        warnings = runs.run(settings)["warnings"]
    torch.cuda.synchronize()
    seen = {"streams": len(sanitizer.streams), "host_copies": sanitizer.host_copies}
    return {"races": sorted(sanitizer.races), "warnings": warnings, **seen}


def main(folder):
    sanitizer = Sanitizer()
    results = []
    for number, settings in enumerate(json.loads((folder / "cases.json").read_text())):
        results.append(run(sanitizer, settings | {"device": "cuda", "output": str(folder / f"run-{number}")}))
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    spare_the_collector()
    main(Path(sys.argv[1]))
