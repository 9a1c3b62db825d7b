"""The plan and the disk check go by the same rules as the model and the optimizer."""

import matrix
import pytest
import tiny

import sapwood
from sapwood._planner.optimizer_state import TrainedCounts, optimizer_state_bytes


def test_a_balanced_mixture_is_planned_with_the_whole_last_block_that_it_runs(job, models):
    job |= {"model": models("qwen3-moe"), "batch.micro_tokens": 256, "memory.recompute": "none"}
    pruned, whole = (sapwood.plan(job, load_balance=weight)["memory_bytes"]["activations"] for weight in (0, 0.5))
    assert whole > pruned


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "muon"])
def test_the_optimizers_state_is_as_large_as_it_is_said_to_be(models, name):
    session = matrix.Session({"model": models("llama", hidden_size=64, intermediate_size=128), "optimizer.name": name})
    held = sum(part.values.nbytes for key, part in session.optimizer.parts().items() if key.startswith("optimizer/"))
    shapes = {key: tuple(weight.shape) for key, weight in session.runner.weights.items()}
    assert optimizer_state_bytes(name, 4, TrainedCounts.of(shapes)) == pytest.approx(held, rel=0.02)


def test_a_plan_needs_neither_the_checkpoint_to_branch_from_nor_the_reference(job, tmp_path):
    job |= {"data.train": tiny.pairs(8)}
    job |= {"resume_from": tmp_path / "parent"}
    elsewhere = {"dpo.reference": tmp_path / "reference"}
    assert sapwood.plan(job, elsewhere)["peak_memory_bytes"] == sapwood.plan(job)["peak_memory_bytes"]
