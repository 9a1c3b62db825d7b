"""What `make bench-gpu` and `make wheels` rest on, as far as a CPU with no network can check it."""

import re
import subprocess
import sys
import time
import zipfile

import cpu_flash
import numpy as np
import psutil
import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from bench import gpu, gpu_cases, gpu_peer
from tools import wheels


@pytest.mark.slow
def test_the_benchmark_rehearses():
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "8b-lora-fp8", "8b-gsm8k-peer"]
    result = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\S+) +[1-9][\d,]* tokens/s", result.stdout, re.MULTILINE) == command[-2:]
    assert "precision=fp8" in result.stdout
    assert "Warning: a CPU only emulates fp8" in result.stdout


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_rows_share_a_bos_and_a_template_as_real_chats_do(name):
    case = gpu_cases.CASES[name]
    rows = gpu_cases.rows_for(case, 0) + gpu_cases.rows_for(case, 1)
    (prefix,) = {tuple(row.input_ids[: 24 + case.system_prompt]) for row in rows}
    assert prefix[0] == gpu_cases.BOS
    assert len({tuple(row.input_ids[: len(prefix) + 2]) for row in rows}) == len(rows)
    mean_length = np.mean([len(row.input_ids) for row in rows])
    assert mean_length == (case.length or pytest.approx(213, rel=0.1))  # GSM8K's, in SmolLM2's template


def test_the_peers_flattened_rows_give_the_logits_that_each_has_alone():
    rows = gpu_cases.rows_for(gpu_cases.shrunk(gpu_cases.GSM8K), 0)
    model = gpu_peer.random_model("small", "cpu", torch.float32).requires_grad_(False)
    expected = torch.cat([model(torch.tensor([row.input_ids])).logits for row in rows], dim=1)
    AttentionInterface.register("varlen", gpu_peer.varlen_attention)
    model.set_attn_implementation("varlen")
    with cpu_flash.registered():
        logits = model(**gpu_peer.flattened(rows, "cpu")).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_the_written_model_loads_with_weights_like_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "DRAWN_WEIGHTS", 100_003)
    gpu.write_model("small-tied", tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for weight in model.float().parameters():
        assert weight.square().mean().sqrt().item() == pytest.approx(1 if weight.ndim == 1 else 0.02, rel=0.05)
    assert len(model.lm_head.weight.unique(dim=0)) == len(model.lm_head.weight)


def test_a_case_that_fails_gives_its_cause(tmp_path):
    process = gpu.Process([sys.executable, "-c", "raise SystemExit('no room')"], tmp_path, time.monotonic() + 60)
    with pytest.raises(gpu.Failed, match="status 1\n    no room"):
        process.take_turn()
    process.end()


def test_a_case_is_ended_at_the_deadline(tmp_path, monkeypatch, capsys):
    earlier = set(psutil.Process().children())
    monkeypatch.setattr(gpu, "SECONDS", 0.5)
    monkeypatch.setattr(gpu, "calling", lambda *_: [sys.executable, "-c", "import time; time.sleep(60)"])
    assert not gpu.benchmark({"slow-peer": gpu_cases.LONG}, "cpu", tmp_path)
    assert 'ARGS="slow-peer"' in capsys.readouterr().out
    assert set(psutil.Process().children()) <= earlier


def write_wheel(folder, name, version, *needs, tag="py3-none-any"):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
    return path


def choose(folder, wanted, **own):
    return wheels.choose([wheels.Requirement(line) for line in wanted], folder, own.get)


def test_only_what_the_machine_lacks_is_installed(tmp_path):
    oak = write_wheel(tmp_path, "oak", "2.0", "ash>=2", "elm", "fir; extra == 'more'")
    ash = write_wheel(tmp_path, "ash", "2.0")
    write_wheel(tmp_path, "elm", "9.0")
    chosen = choose(tmp_path, ["oak", "torch>=2.11"], torch="2.11.0+cu130", ash="1.0", elm="1.0")
    assert chosen == ([ash, oak], [])


def test_what_is_in_neither_place_is_named(tmp_path):
    write_wheel(tmp_path, "oak", "2.0", tag="cp27-cp27m-manylinux1_x86_64")
    write_wheel(tmp_path, "ash", "1.0")
    _, missing = choose(tmp_path, ["oak", "ash>=2", "torch>=2.11"], torch="2.8.0")
    assert missing == ["ash>=2", "oak", "torch>=2.11 (it has 2.8.0)"]


def test_numba_is_never_carried_and_the_machines_own_will_do(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(wheels, "pip", lambda *arguments: asked.extend(map(str, arguments)))
    wheels.download(tmp_path, "3.12", "x86_64")
    assert "peft" in asked
    assert not any(argument.startswith("numba") for argument in asked)

    _, missing = wheels.choose(wheels.needed(), tmp_path, {}.get)
    assert "numba" in missing
    _, missing = wheels.choose(wheels.needed(), tmp_path, {"numba": "0.60.0"}.get)
    assert not any(name.startswith("numba") for name in missing)


def test_wheels_over_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "download", lambda folder, *_: write_wheel(folder, "oak", "2.0"))
    monkeypatch.setattr(wheels, "MOST_BYTES", 10)
    with pytest.raises(SystemExit, match=r"over the limit .* oak-2\.0"):
        wheels.gather(tmp_path / "wheels", "3.12", "x86_64")
    assert not (tmp_path / "wheels").exists()
