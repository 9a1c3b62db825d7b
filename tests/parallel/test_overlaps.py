"""Collectives run beside matmuls, by the order of launches, matmuls and waits. `test_layouts` has the gradients."""

import json
import subprocess
import sys
from pathlib import Path

import matrix
import pytest

from bench import tensors
from bench.shapes import SHAPES
from sapwood._config.load import load
from sapwood._planner.hardware import described
from sapwood._setup.planning import layout_for, planner_without_data


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    """The model has attention and an MLP, and then attention and experts with a shared one."""
    folder = tmp_path_factory.mktemp("overlaps")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "overlap_ranks", folder, models("glm4-moe")]
    done = subprocess.run(command, cwd=Path(matrix.__file__).parent, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    first, second = (json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first


def halved(beside_gather, beside_scatter):
    """The second half comes while the first is multiplied, and the first leaves while the second is."""
    return [["gather", 0], ["gather", beside_gather], ["scatter", beside_scatter], ["scatter", 0]]


@pytest.mark.slow
@pytest.mark.xdist_group("overlaps")
class TestOnTwoRanks:
    def test_the_forward_pass_multiplies_between_each_launch_and_its_wait(self, results):
        attention = halved(3, 1)  # q, k and v; then o
        mlp = halved(3, 3)
        experts = [["exchange", 0], ["exchange", 1], ["exchange", 1]]  # the counts; beside gate and up as one; down
        embedding = [["scatter", 0]]
        head = [["gather", 0]]
        assert results["overlapping"]["forward"] == embedding + attention + mlp + attention + experts + head

    def test_so_does_the_backward_pass_with_two_matmuls_for_each_projection(self, results):
        attention = halved(2, 6)
        mlp = halved(6, 6)
        experts = [["exchange", 2], ["exchange", 2]]
        embedding = [["gather", 0]]
        head = [["scatter", 0]]
        assert results["overlapping"]["backward"] == head + experts + attention + mlp + attention + embedding

    def test_a_cpu_overlaps_nothing_under_auto(self, results):
        passes = results["not overlapping"]
        assert {matmuls for _, matmuls in passes["forward"] + passes["backward"]} == {0}

    @pytest.mark.parametrize("case", ["recomputed", "recomputed adapter"])
    def test_recomputation_that_stops_early_leaves_no_collective_under_way(self, results, case):
        matmuls = [matmuls for _, matmuls in results[case]["backward"]]
        assert None not in matmuls and any(matmuls)

    @pytest.mark.parametrize(
        ("case", "field", "name"),
        [
            ("wrong tensor overlap", "overlaps_tensor", "the tensor-parallel overlap"),
            ("wrong experts overlap", "overlaps_experts", "the experts' overlap"),
            ("wrong gathering", "gathers_fp8", "gathering in FP8"),
        ],
    )
    def test_the_start_up_check_drops_just_the_wrong_part(self, results, case, field, name):
        dropped, (warning,) = results[case]
        assert dropped == [field] and f"goes on without {name}," in warning

    def test_it_refuses_a_wrong_overlap_that_was_asked_for_and_passes_right_gathering(self, results):
        refusal = results["wrong overlap as asked"]
        assert "check of the tensor-parallel overlap failed" in refusal and "parallel.overlap=false" in refusal
        assert results["right gathering"] == [[], []]


@pytest.mark.slow
def test_the_plan_counts_the_bytes_of_fp8_gathers_and_of_halves():
    settings = "precision=fp8 batch.examples=8 parallel.tensor=2 parallel.expert=4 memory.recompute=full"
    measured = tensors.measure("small-experts", "8xH100", 512, settings)
    assert measured.planned_traffic == measured.traffic
    assert measured.planned_memory == pytest.approx(measured.memory, rel=0.1)


def estimate(folder, shape, gpus, *settings):
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"max_position_embeddings": 8192}))
    config = load([str(folder), "data.max_length=8192", "batch.micro_tokens=8192", "memory.limit=none", *settings])
    hardware = described(gpus)
    return planner_without_data(config, hardware, layout_for(config, hardware)).estimate


@pytest.mark.parametrize(
    ("shape", "layout"), [("Llama-70B", "parallel.tensor=8"), ("DeepSeek-V3", "parallel.expert=16")]
)
def test_gpus_overlap_under_auto_and_the_plan_is_faster_for_it(tmp_path, shape, layout):
    overlapping = estimate(tmp_path, shape, "16xH100", layout)
    plain = estimate(tmp_path, shape, "16xH100", layout, "parallel.overlap=false")
    assert 0.7 * plain.seconds < overlapping.seconds < plain.seconds


@pytest.mark.parametrize(("gpu", "in_fp8"), [("H100", True), ("B200", False), ("L40S", False)])
def test_experts_are_planned_in_fp8_only_on_hopper(tmp_path, gpu, in_fp8):
    assert estimate(tmp_path, "Qwen3-30B-A3B", gpu, "precision=fp8", "lora.rank=8").plan.fp8_experts == in_fp8
