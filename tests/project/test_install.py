import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains(job, tmp_path, way):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True)

    if way == "wheel":
        pip("wheel", ROOT, "-w", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", site := tmp_path / "site")
    how = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True, "capture_output": True}
    assert str(site).encode() in subprocess.run([sys.executable, "-c", "import sapwood; print(sapwood)"], **how).stdout
    subprocess.run([site / "bin/sapwood", *tiny.command("train", job | {"data.chat_template": "basic"})[3:]], **how)
    assert Path(job["output"], "model/model.safetensors").exists()
