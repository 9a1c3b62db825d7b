"""What `make bench-gpu` and `make wheels` rest on, as far as a CPU with no network can check it."""

import re
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from bench import gpu
from tools import wheels


@pytest.mark.slow
def test_the_benchmark_rehearses():
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "8b-lora-fp8", "8b-lora-peer"]
    result = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\S+) +[1-9][\d,]* tokens/s", result.stdout, re.MULTILINE) == command[-2:]
    assert "precision=fp8" in result.stdout
    assert "Warning: a CPU only emulates fp8" in result.stdout


def test_a_case_that_fails_gives_its_cause(tmp_path):
    with pytest.raises(gpu.Failed, match="status 1\n    no room"):
        gpu.run([sys.executable, "-c", "raise SystemExit('no room')"], tmp_path / "log", time.monotonic() + 60)


def test_a_case_is_ended_at_the_deadline(tmp_path):
    earlier = set(psutil.Process().children())
    with pytest.raises(gpu.OutOfTime):
        gpu.run([sys.executable, "-c", "import time; time.sleep(60)"], tmp_path / "log", time.monotonic() + 0.5)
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


def test_wheels_over_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "download", lambda folder, *_: write_wheel(folder, "oak", "2.0"))
    monkeypatch.setattr(wheels, "MOST_BYTES", 10)
    with pytest.raises(SystemExit, match=r"over the limit .* oak-2\.0"):
        wheels.gather(tmp_path / "wheels", "3.12", "x86_64")
    assert not (tmp_path / "wheels").exists()
