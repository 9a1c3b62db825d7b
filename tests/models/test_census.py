"""The census, on a few types whose classes each need some care. `make census` takes them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXPECTED = {
    "llama": "tuned",
    "ergo": "transformers",  # each expert's output is normed
    "kimi_k25": "transformers",  # its tensors are renamed rightly only in order
    "marian": "transformers",  # its table of positions is a frozen parameter
    "phi4_multimodal": "transformers",  # its audio encoder has the largest list of layers
    "rwkv": "transformers",  # its head is named `head`
    "t5gemma2": "refused",
    "blip": "left out",  # it can't run without an image
}


@pytest.mark.slow
def test_the_census_sorts_types_by_how_they_train(tmp_path):
    command = [sys.executable, ROOT / "tools/census.py", "--workers=1", *EXPECTED]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads((tmp_path / "build/census.json").read_text())
    assert {model_type: outcome for model_type, (outcome, _) in outcomes.items()} == EXPECTED
    assert "no place for" not in (tmp_path / "build/census/ergo.log").read_text()
