import gzip
import json
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import tiny

import sapwood

SECRET = "5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2"


def losses(run):
    return [(entry["step"], pytest.approx(entry["loss"], rel=1e-6)) for entry in tiny.metrics(run)]


def train_with_a_step_done_twice(job):
    sapwood.train(job, "checkpoint.every=1", "data.eval=0.2")
    shutil.rmtree(Path(job["output"], "checkpoints/step-3"))
    sapwood.train(job, "data.eval=0.2", steps=5)


def holds_the_secret(run):
    return [file for file in Path(run).rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.fixture
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def url_of(server):
    return f"http://127.0.0.1:{server.getsockname()[1]}"


def test_tensorboard_has_each_step_once_after_a_resume(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with_a_step_done_twice(job)
    events = EventAccumulator(f"{job['output']}/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == losses(job["output"])
    assert [event.step for event in events.Scalars("eval_loss")] == [0, 5]
    sapwood.train(job, "log.tensorboard=false", output=tmp_path / "without")
    assert not (tmp_path / "without/tensorboard").exists()


def test_a_login_in_the_config_is_refused_and_not_repeated(job):
    with pytest.raises(sapwood.Refused, match="MLFLOW_TRACKING_URI") as refusal:
        sapwood.train(job, f"log.mlflow=http://me:{SECRET}@127.0.0.1")
    assert SECRET not in str(refusal.value)


@pytest.mark.slow
def test_an_mlflow_server_gets_one_run_with_each_step_once(job, port, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", SECRET)
    from mlflow import MlflowClient

    url = f"http://127.0.0.1:{port}"
    options = [f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    server = psutil.Popen([sys.executable, "-m", "mlflow", "server", *options], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                break
            time.sleep(0.3)
        train_with_a_step_done_twice(job | {"log.mlflow": {"uri": url, "experiment": "trees"}})
        client = MlflowClient(url)
        (run,) = client.search_runs([client.get_experiment_by_name("trees").experiment_id])
        history = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")}
        assert sorted(history.items()) == losses(job["output"])
        assert len(client.get_metric_history(run.info.run_id, "loss")) == 5
        assert (run.info.status, run.info.run_name, run.data.params["batch.examples"]) == ("FINISHED", "run", "4")
        assert not holds_the_secret(job["output"])
    finally:
        for process in (*server.children(recursive=True), server):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.mark.slow
def test_offline_wandb_continues_one_run_and_opens_no_connection(job, silent_server, monkeypatch, capsys):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in "WANDB_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY":
        monkeypatch.setenv(name, url_of(silent_server))
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    job |= {"log.wandb": {"project": "trees", "name": "oak", "entity": "grove", "offline": True}}
    sapwood.train(job)
    sapwood.train(job, steps=5)
    records = []
    for file in sorted(Path(job["output"]).glob("wandb/offline-run-*/*.wandb")):
        content, at = file.read_bytes(), 7  # a header, then records that each follow a checksum, length and kind
        assert len(content) < 2**15, "longer files break records over blocks"
        while at < len(content):
            start, at = at + 7, at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            records.append(Record.FromString(content[start:at]))
    runs = {(r.run.run_id, r.run.project, r.run.display_name, r.run.entity) for r in records if r.HasField("run")}
    assert [run[1:] for run in runs] == [("trees", "oak", "grove")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["_step"], row["loss"]) for row in rows if row] == losses(job["output"])
    assert not select.select([silent_server], [], [], 0)[0]
    assert not holds_the_secret(job["output"])
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_trackers_that_never_answer_each_warn_once(job, silent_server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_BASE_URL", url_of(silent_server))
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    assert sapwood.train(job, log={"wandb": True, "mlflow": url_of(silent_server)})["step"] == 3
    said = capsys.readouterr().err
    assert (said.count("MLflow is missing"), said.count("Biases is missing")) == (1, 1)
    assert not holds_the_secret(job["output"])
    assert not [child for child in psutil.Process().children() if "follow" in " ".join(child.cmdline())]


@pytest.fixture
def wandb_server(monkeypatch):
    """As much of W&B's protocol as its client needs to make a run, stream its history and resume it."""
    seen = {"runs": [], "history": []}

    def answer(path, request):
        if path.endswith("file_stream"):
            seen["history"] += request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            return {"exitcode": None, "limits": {}}
        query, given = request["query"], request.get("variables") or {}
        project = {"id": "p", "name": given.get("project"), "entity": {"id": "e", "name": "grove"}}
        if "upsertBucket" in query:
            seen["runs"] += [(given["name"], given["project"])] if given.get("project") else []
            run = {"id": "r", "name": given.get("name"), "project": project}
            return {"data": {"upsertBucket": {"bucket": run | {"historyLineCount": len(seen["history"])}}}}
        if "RunResumeStatus" in query:
            counts = {"historyLineCount": len(seen["history"]), "logLineCount": 0, "eventsLineCount": 0}
            tails = {"historyTail": json.dumps(seen["history"][-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            run = {"id": "r", "name": given["name"], "config": "{}", "wandbConfig": '{"t": 1}'} | counts | tails
            return {"data": {"model": project | {"bucket": run if seen["runs"] else None}}}
        viewer = {"id": "u", "entity": "grove", "username": "oak", "flags": "{}", "teams": {"edges": []}}
        return {"data": {"viewer": viewer, "serverInfo": {"features": []}, "createRunFiles": {"files": []}}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer(self.path, request)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", url_of(server.socket))
        monkeypatch.setenv("WANDB_API_KEY", SECRET)
        yield seen
        server.shutdown()


@pytest.mark.slow
def test_online_wandb_gets_one_run_with_each_step_once(job, wandb_server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "trees")
    train_with_a_step_done_twice(job | {"log.wandb": True})
    assert "Warning" not in capsys.readouterr().err
    rows = [row for row in map(json.loads, wandb_server["history"]) if "loss" in row]
    assert [(row["_step"], row["loss"]) for row in rows] == losses(job["output"])
    assert [project for _, project in set(wandb_server["runs"])] == ["trees"]
    assert not holds_the_secret(job["output"])


@pytest.mark.slow
@pytest.mark.parametrize("has_folder", [False, True])
def test_wandb_mode_offline_keeps_the_run(job, silent_server, tmp_path, monkeypatch, has_folder):
    monkeypatch.setenv("WANDB_BASE_URL", url_of(silent_server))
    monkeypatch.setenv("WANDB_MODE", "offline")
    if has_folder:
        monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    sapwood.train(job, "log.wandb=true")
    (file,) = Path(tmp_path if has_folder else job["output"]).glob("wandb/offline-run-*/*.wandb")
    assert b"grad_norm" in file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite:///{}/mlflow.db", "{}/mlruns"])
def test_mlflows_own_stores_get_the_run_under_its_variables(job, tmp_path, monkeypatch, capsys, store):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := store.format(tmp_path))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "trees")
    sapwood.train(job, "log.mlflow=true")
    assert "Warning" not in capsys.readouterr().err
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    (run,) = (client := MlflowClient(uri)).search_runs([client.get_experiment_by_name("trees").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((metric.step, metric.value) for metric in history) == losses(job["output"])
