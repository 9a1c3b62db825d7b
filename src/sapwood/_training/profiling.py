"""`log.profile`: a trace and a memory snapshot of chosen steps, and a short table of where the time went."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from sapwood import _compat, _files
from sapwood._console import say
from sapwood._runtime.world import World

_ROWS = 10


class Profiler:
    """Records the chosen steps, and costs nothing in the others."""

    def __init__(self, steps: range, run: Path, world: World) -> None:
        self._steps, self._folder, self._world = steps, run / "profile", world
        self._running: Any = None
        self._recording = ExitStack()

    @contextmanager
    def around(self, step: int, is_last: bool) -> Iterator[None]:
        if step in self._steps and self._running is None:
            if self._world.device.type == "cuda":
                snapshot = self._folder / f"memory-rank-{self._world.rank}.pickle"
                self._recording.enter_context(_compat.recording_cuda_memory(snapshot))
            self._running = torch.profiler.profile(profile_memory=True, record_shapes=True, acc_events=True)
            self._running.start()
        yield
        if self._running is not None and (is_last or step == self._steps[-1]):
            self._running.stop()
            self._write(self._running, step)
            self._running = None
            self._world.barrier()

    def _write(self, profile: Any, step: int) -> None:
        folder, rank, on_cpu = self._folder, self._world.rank, self._world.device.type == "cpu"
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"trace-rank-{rank}.json"))
        events = profile.key_averages()
        if self._world.device.type == "cuda":
            self._recording.close()
        else:  # only CUDA's allocator takes snapshots
            used = {e.key: e.self_cpu_memory_usage if on_cpu else e.self_device_memory_usage for e in events}
            _files.write_json(
                folder / f"memory-rank-{rank}.json", {key: size for key, size in used.items() if size > 0}
            )
        own = events if on_cpu else [event for event in events if event.device_type.name != "CPU"]
        times = sorted(
            ((e.self_cpu_time_total if on_cpu else e.self_device_time_total, e.count, e.key) for e in own), reverse=True
        )
        total = sum(time for time, _, _ in times) or 1
        rows = [
            f"{time / total:6.1%} {time / 1e3:10,.1f} {calls:7,}  {name[:70]}" for time, calls, name in times[:_ROWS]
        ]
        table = "\n".join([f"{'share':>6} {'ms':>10} {'calls':>7}  steps {self._steps[0]} to {step}", *rows])
        _files.write_text(folder / f"summary-rank-{rank}.txt", table + "\n")
        say(f"{table}\nThe trace is in {folder}.")
