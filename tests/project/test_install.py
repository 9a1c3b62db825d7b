import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True)


def files_in(site):
    return {file.relative_to(site) for file in (site / "sapwood").rglob("*") if "__pycache__" not in file.parts}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which a built wheel is installed."""
    folder = tmp_path_factory.mktemp("install")
    pip("wheel", ROOT, "-w", folder)
    pip("install", next(folder.glob("*.whl")), "--no-compile", "--target", folder / "site")
    return folder / "site"


def test_a_git_url_installs_what_the_wheel_does(site, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip("install", f"git+{ROOT.as_uri()}", "--no-compile", "--target", tmp_path)
    assert files_in(tmp_path) == files_in(site)
    assert (tmp_path / "bin/sapwood").read_text() == (site / "bin/sapwood").read_text()


def test_an_install_outside_the_checkout_trains(job, site, tmp_path):
    how = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True, "capture_output": True}
    assert str(site).encode() in subprocess.run([sys.executable, "-c", "import sapwood; print(sapwood)"], **how).stdout
    subprocess.run([site / "bin/sapwood", *tiny.command("train", job | {"data.chat_template": "basic"})[3:]], **how)
    assert Path(job["output"], "model/model.safetensors").exists()
