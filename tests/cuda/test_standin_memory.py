"""A run's plan against the stand-in driver's free memory, and against PyTorch's own allocator of pinned memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import standin

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not standin.is_possible(), reason="needs a CUDA 13 build of PyTorch, as `make test-oldest` has"),
]
GIB = 2**30


def test_a_plan_is_true_to_what_is_pinned_and_to_what_is_free(models, chats, tmp_path):
    """Each of the MLP's matrices is just over a power of two, so pinning them one by one would nearly double them."""
    model = models("llama", hidden_size=256, intermediate_size=4160, head_dim=64, num_hidden_layers=3)
    usual = {"model": str(model), "data.train": str(chats), "steps": 2, "attention": "tiled", "compile": False}
    divided = {"parallel.devices": 4, "parallel.tensor": 2, "others_bytes": 20 * GIB}
    (tmp_path / "cases.json").write_text(json.dumps([usual, usual | {"memory.offload": "all"}, usual | divided]))
    command = [sys.executable, "-m", "standin.memory", tmp_path]
    support = Path(standin.__file__).parents[1]
    done = subprocess.run(command, cwd=support, env=standin.environment("H100"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    plain, offloaded, on_four_ranks = json.loads((tmp_path / "results.json").read_text())

    weights = 4 * plain["plan"]["parameters"]
    assert 3 * weights < plain["pinned"] < 1.15 * 3 * weights
    assert plain["pinned"] == pytest.approx(plain["plan"]["host_memory_bytes"], rel=0.01)
    assert plain["written_from_pinned"] == 3 * weights  # neither clones, nor whole slabs
    unpinned_copy_of_moments = 2 * weights
    on_host = offloaded["pinned"] + unpinned_copy_of_moments
    assert on_host == pytest.approx(offloaded["plan"]["host_memory_bytes"], rel=0.01)

    plan = on_four_ranks["plan"]
    assert on_four_ranks["groups"] == 3  # the world's, FSDP's and tensor parallelism's, which take 1.5 GiB each
    assert plan["measured_memory"]["communicator_bytes"] == pytest.approx(4.5 * GIB, rel=0.01)
    room_for_tensors = plan["memory_limit_bytes"] - plan["memory_bytes"]["reserve"]
    assert room_for_tensors == pytest.approx(on_four_ranks["free"] - 0.3 * GIB, abs=0.1 * GIB)
    assert on_four_ranks["free"] < 55 * GIB
