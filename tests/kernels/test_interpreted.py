"""FlexAttention's and fla-core's Triton kernels, as Sapwood calls them, against the plain kernels' gradients."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import standin

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
FLA = ROOT / "build/fla"  # apart from the other packages, since transformers 5.17 would take it on a CPU too
TOLERANCE = 2e-3  # twice fp16's spacing


def assert_only_the_planted_fault_is_wrong(check, environment):
    command = [sys.executable, "-m", "interpreted", check]
    done = subprocess.run(command, cwd=ROOT / "tests/support", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    errors = json.loads(done.stdout)
    assert errors.pop("planted") > 10 * TOLERANCE
    assert errors and all(error < TOLERANCE for error in errors.values()), errors


@pytest.mark.skipif(not standin.is_possible(), reason="needs a CUDA 13 build of PyTorch, as `make test-oldest` has")
def test_flex_attention_gives_tiled_attentions_gradients():
    assert_only_the_planted_fault_is_wrong("flex", standin.environment("H100", interprets=True))


@pytest.mark.skipif(not find_spec("triton"), reason="Triton comes with PyTorch's GPU builds")
@pytest.mark.skipif(not FLA.exists(), reason="needs `make build/fla/.ready`")
def test_flas_kernels_give_the_plain_recurrences_gradients():
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FLA)]))
    assert_only_the_planted_fault_is_wrong("fla", os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path})
