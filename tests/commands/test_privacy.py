"""Nobody gets in, and nothing gets out."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import fsspec
import methods
import psutil
import pytest
import tiny

import sapwood


@pytest.fixture
def strangers_run(job, tmp_path):
    """A run whose config trusts its model's code, which leaves the file `ran` when it is run."""
    run = Path(
        sapwood.train(
            job,
            {"data.eval": 0.2, "sampling.max_new_tokens": 2},
            model=shutil.copytree(job["model"], tmp_path / "base"),
        )["output"]
    )
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
    code += "class Config(LlamaConfig):\n    pass\nclass Model(LlamaForCausalLM):\n    config_class = Config\n"
    for folder in tmp_path / "base", run / "model":
        (folder / "own.py").write_text(code)
        auto_map = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | auto_map))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("trust_remote_code: false", "trust_remote_code: true"))
    return run


def test_a_runs_own_config_cannot_let_its_model_run_code(strangers_run, tmp_path):
    run, ran = strangers_run, tmp_path / "ran"
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "oak"}])
    commands = {name: {} for name in ("train", "data", "plan", "verify", "eval", "load", "serve")}
    commands |= {"chat": {"prompt": "oak"}, "export": {"to": tmp_path / "out"}}
    commands |= {"predict": {"input": source, "to": tmp_path / "out.csv"}, "sweep": {"over": {"seed": [1]}}}
    for name, options in commands.items():
        with pytest.raises(sapwood.Refused, match="--trust-code"):
            getattr(sapwood, name)(run, **options)
    assert "--trust-code" in sapwood.report(run).read_text()
    sapwood.eval(run, "trust_remote_code=false", step=3)
    assert not ran.exists()
    sapwood.chat(run, prompt="oak", trust_code=True)
    assert ran.exists()


def test_a_card_names_no_folder_and_no_bucket(job, tmp_path, monkeypatch):
    store = fsspec.filesystem("memory")
    store.put(job["model"], "/secret-bucket/base", recursive=True)
    store.put_file(job["data.train"], "/secret-bucket/rows/a.jsonl")
    (tmp_path / "secret-client").mkdir()
    shutil.copy(job["data.train"], tmp_path / "secret-client/b.jsonl")
    shutil.copy(methods.REWARDS, tmp_path / "secret-client/rewards.py")
    monkeypatch.chdir(tmp_path)
    settings = {"data.train": ["memory://secret-bucket/rows/a.jsonl", "secret-client/b.jsonl"], "lora.rank": 2}
    settings |= {"grpo.rewards": "secret-client/rewards.py:even", "sampling.max_new_tokens": 3}
    result = sapwood.train(job, settings, model="memory://secret-bucket/base")
    for folder in result["model"], result["adapter"], sapwood.export(result["output"], to="exported"):
        card = Path(folder, "README.md").read_text()
        assert "secret" not in card and "a.jsonl" in card and "b.jsonl" in card and "rewards.py:even" in card


def test_an_uploaded_adapter_doesnt_say_where_its_base_lies(job):
    run = sapwood.train(job, lora={"rank": 2})["output"]
    sapwood.export(run, format="peft", to="memory://shared/adapter")
    store = fsspec.filesystem("memory")
    folder = str(Path(job["model"]).parent).encode()
    assert [name for name in store.find("/shared/adapter") if folder in store.cat_file(name)] == []
    assert (
        json.loads(store.cat_file("/shared/adapter/adapter_config.json"))["base_model_name_or_path"]
        == Path(job["model"]).name
    )


def test_rows_given_in_python_stay_out_of_the_mirror(job, tmp_path):
    rows = [{"prompt": word, "response": "ash", "email": "someone@example.com"} for word in tiny.WORDS]
    job |= {"data.train": rows, "checkpoint.mirror": tmp_path / "mirror"}
    sapwood.train(job)
    assert [
        file for file in (tmp_path / "mirror").rglob("*") if file.is_file() and b"@example" in file.read_bytes()
    ] == []
    shutil.rmtree(job["output"])
    assert [entry["step"] for entry in sapwood.train(job, steps=4)["history"]] == [1, 2, 3, 4]


@pytest.mark.slow
def test_ranks_on_one_machine_listen_only_on_loopback(job):
    listening = set()
    with subprocess.Popen(tiny.command("train", job | {"parallel.devices": 2, "steps": 30})) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):
                for process in (psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()):
                    sockets = (one for one in process.net_connections() if one.type == socket.SOCK_STREAM)
                    listening |= {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
            time.sleep(0.05)
    assert launcher.returncode == 0 and listening
    assert [address for address in listening if not ip_address(address).is_loopback] == []
