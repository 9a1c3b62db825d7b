"""Runs a command in a process of its own, and disturbs it just before one of its changes to the file system."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"}
# Forked from a process that has imported everything and computed nothing, a command starts in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(f"sapwood._commands.{name}" for name in ("sweep", "predict", "evaluate", "data")),
        *(
            "sapwood._export.gguf.writer",
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.tokenization_auto",
        ),
        *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"),
        *("transformers.models.auto.modeling_auto", "numba", "pyarrow", "tensorboard.summary.writer.record_writer"),
    ]
)


def _work(desk, name, arguments, options, pause_at, pipe):
    import torch

    import sapwood

    torch.set_num_threads(1)
    os.chdir(desk)
    sapwood._console._quiet.set()
    if locks := sys.modules.get("sapwood._locks"):
        locks._SECONDS_TO_WAIT = 0.2
    changes = []

    def hear(event, details):
        writes = event == "open" and isinstance(details[0], str | Path) and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and os.path.abspath(details[0]).startswith(str(desk)):
            changes.append(f"{event} {details[0]}")
            if len(changes) == pause_at:
                pipe.send(("paused", changes[-1]))
                pipe.recv()

    sys.addaudithook(hear)
    try:
        result = getattr(sapwood, name)(*arguments, **options)
        if name == "sweep" and result["failed"]:
            raise sapwood.Refused(result["failed"][0]["error"])
        pipe.send(("done", len(changes)))
    except sapwood.SapwoodError as error:
        pipe.send(("refused", str(error)))
    except Exception as error:
        pipe.send(("crashed", repr(error)))
        raise


class Command:
    """`state` is done, refused, crashed, paused or killed. `detail` is its count of changes, or what it said."""

    def __init__(self, desk, name, arguments, options, pause_at=None):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_work, args=(desk, name, arguments, options, pause_at, theirs))
        self._process.start()
        theirs.close()
        self._hear()

    def _hear(self):
        assert self._pipe.poll(300)
        self.state, self.detail = self._pipe.recv()
        if self.state != "paused":
            self._process.join()

    def go_on(self):
        if self.state == "paused":
            self._pipe.send(None)
            self._hear()

    def kill(self):
        if self.state == "paused":
            os.kill(self._process.pid, signal.SIGKILL)
            self._process.join()
            self.state = "killed"
