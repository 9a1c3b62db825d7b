"""Data, models and checkpoints in a real S3 server, and uploads to a stand-in for the hub."""

import base64
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
from fsspec.implementations.memory import MemoryFileSystem

import sapwood
from sapwood._runs.mirror import Mirror


def with_s3(test):
    return pytest.mark.slow(pytest.mark.xdist_group("s3")(test))


def losses(result):
    return [(entry["step"], entry["loss"]) for entry in result["history"]]


@with_s3
def test_data_and_models_are_read_from_a_store_and_from_their_copy_when_it_is_down(s3, job, tmp_path, capsys):
    expected = sapwood.train(job, output=tmp_path / "local")
    s3.files.put(job["model"], "bucket/base", recursive=True, batch_size=1)
    s3.files.put_file(job["data.train"], "bucket/rows/train.jsonl")
    job |= {"model": "s3://bucket/base", "data.train": "s3://bucket/rows/train.jsonl"}
    assert sapwood.plan(job)["fits"] and "model.safetensors" not in capsys.readouterr().err
    assert losses(sapwood.train(job)) == losses(expected)
    assert sapwood.export(job["output"], to="s3://bucket/result") == "s3://bucket/result"
    assert (
        s3.files.cat_file("bucket/result/model.safetensors")
        == Path(expected["model"], "model.safetensors").read_bytes()
    )
    s3.files.pipe_file("bucket/rows/train.jsonl", json.dumps(tiny.chats(1)[0]).encode())
    for source in "rows/train.jsonl", "rows", "rows/*.jsonl":
        assert sapwood.data(job, f"data.train=s3://bucket/{source}")["examples"] == 1
    with pytest.raises(sapwood.Refused, match="nothing at"):
        sapwood.data(job, "data.train=s3://bucket/other.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sapwood._remote.SECONDS_TO_ANSWER", 0)
        assert sapwood.data(job)["examples"] == 1 and "copy from last time" in capsys.readouterr().err


@with_s3
def test_a_server_killed_during_an_upload_stops_nothing_and_half_a_copy_is_never_resumed(
    s3, job, tmp_path, monkeypatch, capsys
):
    job |= {"steps": 6, "checkpoint.every": 2}
    expected, put, sent = sapwood.train(job, output=tmp_path / "unbroken"), Mirror._put, threading.Semaphore(0)

    def put_and_kill(mirror, file, name):
        if is_fatal := name == "checkpoints/step-4/__0_0.distcp":
            threading.Timer(0, s3.kill).start()
        try:
            put(mirror, file, name)
        finally:
            if is_fatal:
                sent.release()
        if name == "checkpoints/step-2/manifest.json":
            sent.release()

    job["checkpoint.mirror"] = "s3://bucket/run"
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "_put", put_and_kill)
        with pytest.raises(sapwood.SapwoodError, match="lacks step-6"):
            sapwood.train(
                job, callbacks=lambda event, step: event == "save" and step < 6 and not sent.acquire(timeout=120)
            )
    weights = Path(expected["model"], "model.safetensors").read_bytes()
    assert Path(job["output"], "model/model.safetensors").read_bytes() == weights
    s3.start()
    assert s3.files.exists("bucket/run/checkpoints/step-4/.metadata")

    shutil.rmtree(job["output"])
    assert losses(sapwood.train(job)) == losses(expected)
    assert f"Resuming from {job['output']}/checkpoints/step-2." in capsys.readouterr().err
    assert Path(job["output"], "model/model.safetensors").read_bytes() == weights
    assert s3.files.exists("bucket/run/checkpoints/step-6/manifest.json")


def test_an_empty_disk_resumes_from_the_newest_whole_copy_and_no_other_run_overwrites_it(job, tmp_path, capsys):
    job |= {"checkpoint.mirror": str(mirror := tmp_path / "mirror"), "checkpoint.every": 1, "data.train": tiny.chats(9)}
    expected = sapwood.train(job)
    assert sorted(os.listdir(mirror / "checkpoints")) == ["step-2", "step-3"]
    (damaged := mirror / "checkpoints/step-3/__0_0.distcp").write_bytes(damaged.read_bytes()[:-1])
    shutil.rmtree(job["output"])
    assert losses(sapwood.train(job)) == losses(expected)
    assert "step 3 in" in capsys.readouterr().err
    assert damaged.read_bytes() == Path(job["output"], "checkpoints/step-3/__0_0.distcp").read_bytes()

    before = (mirror / "run.json").read_text()
    sapwood.train(job["output"], "optimizer.lr=0.1", output=tmp_path / "other")
    with pytest.raises(sapwood.Refused, match="holds another run"):
        sapwood.train(tmp_path / "other", {"checkpoint.mirror": mirror})
    assert (mirror / "run.json").read_text() == before


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "checkpoints/step-1/__0_0.distcp"])
def test_a_mirror_touches_no_file_that_it_didnt_write(job, tmp_path, name):
    (file := tmp_path / "mirror" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(sapwood.Refused, match="which Sapwood didn't write"):
        sapwood.train(job, {"checkpoint.mirror": tmp_path / "mirror"})
    assert contents(tmp_path / "mirror") == {file: b"mine"}


def test_another_runs_own_folder_is_no_mirror(job, tmp_path):
    other = sapwood.train(job, output=tmp_path / "other")["output"]
    before = contents(other)
    with pytest.raises(sapwood.Refused, match="a run's own folder"):
        sapwood.train(job, {"checkpoint.mirror": other, "checkpoint.keep": 1}, steps=6)
    assert contents(other) == before


@pytest.mark.parametrize("method", ["find", "pipe_file"])
def test_a_mirror_that_cant_be_read_or_written_is_refused_before_the_first_step(job, tmp_path, monkeypatch, method):
    def denied(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(MemoryFileSystem, method, denied)
    with pytest.raises(sapwood.Refused, match="can't be used: Permission denied"):
        sapwood.train(job, {"checkpoint.mirror": f"memory://{tmp_path.name}"})
    assert not Path(job["output"]).exists()


def test_a_machine_with_older_checkpoints_takes_the_mirrors_newer_one(job, tmp_path, capsys):
    job |= {"checkpoint.mirror": tmp_path / "mirror"}
    sapwood.train(job)
    sapwood.train(job, steps=5, output=tmp_path / "elsewhere")
    sapwood.train(job, steps=6)
    assert f"Resuming from {job['output']}/checkpoints/step-5." in capsys.readouterr().err


def test_a_store_that_hangs_never_holds_up_training_and_then_fails_the_run(job, tmp_path, monkeypatch):
    def hang(*_):
        monkeypatch.setattr("sapwood._remote.SECONDS_TO_ANSWER", 0.1)
        monkeypatch.setattr(Mirror, "_listing", lambda _: threading.Event().wait())
        threading.Event().wait()

    monkeypatch.setattr(Mirror, "_put", hang)
    monkeypatch.setattr("sapwood._remote.SECONDS_TO_ANSWER", 2)
    with pytest.raises(sapwood.SapwoodError, match=r"lacks step-3 \(no answer\)") as failure:
        sapwood.train(job, {"checkpoint.mirror": tmp_path / "mirror", "checkpoint.every": 1})
    assert failure.value.exit_status == 1 and Path(job["output"], "model/config.json").exists()


def test_an_upload_that_reports_no_progress_is_waited_for_while_the_store_answers(job, tmp_path, monkeypatch):
    put_file = MemoryFileSystem.put_file

    def slowly(store, file, place, **_):
        time.sleep(2 * place.endswith("distcp"))
        put_file(store, file, place)

    monkeypatch.setattr(MemoryFileSystem, "put_file", slowly)
    monkeypatch.setattr("sapwood._remote.SECONDS_TO_ANSWER", 0.5)
    sapwood.train(job, {"checkpoint.mirror": f"memory://{tmp_path.name}"})
    assert MemoryFileSystem().exists(f"/{tmp_path.name}/checkpoints/step-3/manifest.json")


class Hub(BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if "whoami" in self.path:
            return self.answer({"name": "tester"})
        if not self.server.files:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        self.answer(
            {"id": "tester/trees", "private": True, "siblings": [{"rfilename": one} for one in self.server.files]}
        )

    def do_POST(self):
        body, address = (
            self.rfile.read(int(self.headers["Content-Length"])),
            f"http://{self.headers['Host']}/tester/trees",
        )
        if self.path.endswith("/create"):
            self.server.created = json.loads(body)
        elif "/preupload/" in self.path:
            return self.answer(
                {"files": [one | {"uploadMode": "regular", "shouldIgnore": False} for one in json.loads(body)["files"]]}
            )
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files = {one["path"]: base64.b64decode(one["content"]) for one in files}
        self.answer({"url": address, "commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def log_message(self, *_):
        pass


def test_an_export_to_the_hub_is_private_and_replaces_nothing(job, monkeypatch):
    result = sapwood.train(job)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_testing")
        assert sapwood.export(result["output"], to="hf://tester/trees").endswith("/tester/trees")
        with pytest.raises(sapwood.Refused, match="already holds"):
            sapwood.export(result["output"], to="hf://trees")
        hub.shutdown()
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files == {file.name: file.read_bytes() for file in Path(result["model"]).iterdir()}
