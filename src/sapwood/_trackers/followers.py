"""Starts a follower for each remote tracker: a process that sends it `metrics.jsonl` as that file grows.

Training never talks to a tracker, so none can slow or stop it.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sapwood._config.schema import Log
from sapwood._console import warn
from sapwood._errors import Refused, require_extra

_TITLES = {"wandb": "Weights & Biases", "mlflow": "MLflow"}
_SECONDS_TO_FINISH = 30


def check_trackers(settings: Log) -> None:
    """Refuses settings that ask for a tracker whose packages aren't installed, or for MLflow without an address."""
    for kind in _TITLES:
        if getattr(settings, kind):
            require_extra(kind, f"log.{kind}")
    if not settings.mlflow:
        return
    uri = settings.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        raise Refused("log.mlflow needs a server, a database or a folder. Set log.mlflow.uri, or MLFLOW_TRACKING_URI.")
    if uri.startswith("sqlite:") and not (find_spec("sqlalchemy") and find_spec("alembic")):
        raise Refused("MLflow's SQLite store needs more of the extra: pip install 'sapwood[mlflow]'")


@contextmanager
def following(settings: Log, folder: Path, tracker_id: str, done: int) -> Iterator[None]:
    """Keeps the followers of the run in `folder` going during the block. The run has already `done` so many steps."""
    with ExitStack() as stack:
        for kind in _TITLES:
            if tracker_settings := getattr(settings, kind):
                request = {"kind": kind, "folder": str(folder.absolute()), "id": tracker_id, "done": done}
                stack.enter_context(_follower(request | tracker_settings.model_dump()))
        yield


@contextmanager
def _follower(request: dict[str, Any]) -> Iterator[None]:
    """Runs one follower during the block, and warns if its tracker is missing metrics.

    The follower ends when its standard input closes, however this process ends. It prints one line: "done", or what
    went wrong.
    """
    command = [sys.executable, "-m", "sapwood._trackers.follow", json.dumps(request)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
    assert process.stdin and process.stdout
    follower_output = process.stdout

    def warn_of_failure() -> None:
        cause = follower_output.readline().decode(errors="replace").strip()
        if cause != "done":
            title = _TITLES[request["kind"]]
            warn(f"{title} is missing metrics ({cause or 'no answer'}). They are all in metrics.jsonl.")

    thread = threading.Thread(target=warn_of_failure, daemon=True)
    thread.start()
    try:
        yield
    finally:
        process.stdin.close()
        thread.join(_SECONDS_TO_FINISH)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0 if thread.is_alive() else 5)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        thread.join(1)
        follower_output.close()
