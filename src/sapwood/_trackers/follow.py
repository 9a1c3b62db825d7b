"""The process that sends a run's `metrics.jsonl` to one remote tracker, as it grows."""

import json
import os
import re
import select
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._config.load import RUN_CONFIG, flattened, read_yaml
from sapwood._errors import first_line
from sapwood._trackers.board import scalars

Entry = dict[str, Any]
_SECONDS_BETWEEN_SENDS, _SECONDS_BETWEEN_TRIES = 2, 30
_ENTRIES_AT_A_TIME = 32


def _chosen(setting: str | None, variable: str) -> str | None:
    """The tracker's own variable stands in for a setting that is at its default."""
    return os.environ.get(variable) or setting if setting in (None, "sapwood") else setting


class Wandb:
    """Sends metrics to Weights & Biases."""

    def __init__(self, request: dict[str, Any], folder: Path, scratch: str) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # which would connect even when offline
        import wandb

        offline = request["offline"] or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        self._run = wandb.init(
            project=_chosen(request["project"], "WANDB_PROJECT"),
            entity=request["entity"],
            name=_chosen(request["name"], "WANDB_NAME") or folder.name,
            id=os.environ.get("WANDB_RUN_ID") or request["id"],
            config=read_yaml(folder / RUN_CONFIG),
            dir=os.environ.get("WANDB_DIR") or (folder if offline else scratch),  # its logs may quote the environment
            mode="offline" if offline else None,
            resume=None if offline else "allow",
            settings=wandb.Settings(console="off", init_timeout=20, x_disable_meta=True, disable_git=True),
        )
        self._first = request["done"] and request["done"] + 1 if self._run.offline else self._run.step

    def send(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry["step"] >= self._first:
                self._run.log(scalars(entry), step=entry["step"])

    def close(self, finished: bool) -> None:
        self._run.finish(0 if finished else 1)


class Mlflow:
    """Tags on the server say which run is ours, and how far it has got."""

    def __init__(self, request: dict[str, Any], folder: Path, scratch: str) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # naming a folder is asking for it
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(request["uri"])
        if run_id := os.environ.get("MLFLOW_RUN_ID"):
            run = client.get_run(run_id)
        else:
            experiment, tags = self._experiment(request["experiment"]), {"sapwood_id": request["id"]}
            found = client.search_runs([experiment], f"tags.sapwood_id = '{request['id']}'")
            name = _chosen(request["name"], "MLFLOW_RUN_NAME") or folder.name
            run = found[0] if found else client.create_run(experiment, tags=tags, run_name=name)
        self._id, self._reached = run.info.run_id, int(run.data.tags.get("sapwood_position", 0))
        client.update_run(self._id, "RUNNING")
        if not run.data.params:
            settings = flattened(read_yaml(folder / RUN_CONFIG))
            client.log_batch(self._id, params=[Param(_plain(key), str(value)[:500]) for key, value in settings])

    def _experiment(self, setting: str) -> str:
        """Its id."""
        if (id_ := _chosen(setting, "MLFLOW_EXPERIMENT_ID")) != setting:
            return str(id_)
        name = _chosen(setting, "MLFLOW_EXPERIMENT_NAME")
        known = self._client.get_experiment_by_name(name)
        return known.experiment_id if known else self._client.create_experiment(name)

    def send(self, entries: list[Entry]) -> None:
        from mlflow.entities import Metric, RunTag

        if new := [entry for entry in entries if _position(entry) > self._reached]:
            metrics = [
                Metric(_plain(key), value, int(1000 * time.time()), entry["step"])
                for entry in new
                for key, value in scalars(entry).items()
            ]
            self._client.log_batch(self._id, metrics, tags=[RunTag("sapwood_position", str(_position(new[-1])))])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _position(entry: Entry) -> int:
    """A step's evaluation follows the step. Line numbers wouldn't do, as a resumed run drops the lines it redoes."""
    return int(2 * entry["step"] + ("loss" not in entry))


def _plain(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _has_ended(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _follow(request: dict[str, Any], scratch: str) -> None:
    folder = Path(request["folder"])
    tracker = (Wandb if request["kind"] == "wandb" else Mlflow)(request, folder, scratch)
    with (folder / "metrics.jsonl").open("rb") as file:
        ended, rest = False, b""
        while not ended:
            ended = _has_ended(_SECONDS_BETWEEN_SENDS)
            *lines, rest = (rest + file.read()).split(b"\n")
            entries = []
            for line in lines:
                with suppress(ValueError):  # torn by a full disk
                    entries.append(json.loads(line))
            for start in range(0, len(entries), _ENTRIES_AT_A_TIME):
                tracker.send(entries[start : start + _ENTRIES_AT_A_TIME])
    tracker.close(_files.read_json(folder / "run.json")["finished"])


def main(request: dict[str, Any], tell: Callable[[str], object]) -> None:
    """A tracker that comes back is sent what it missed."""
    told = False
    while True:
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                _follow(request, scratch)
            break
        except Exception as error:  # each tracker has errors of its own
            if not told:
                tell(re.sub(r"//\S*@", "//", first_line(error))[:160])
            told = True
            if _has_ended(_SECONDS_BETWEEN_TRIES):
                return
    if not told:
        tell("done")


if __name__ == "__main__":
    _trainer = os.dup(1)
    os.dup2(2, 1)  # what the libraries print isn't for the trainer
    main(json.loads(sys.argv[1]), lambda text: os.write(_trainer, f"{text}\n".encode()))
