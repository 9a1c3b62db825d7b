"""Runs whose tools take random times end on the same bits, wherever they are killed."""

import random
from pathlib import Path

import pytest
import slow_games
import tiny
from disturbed import Command

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("player")]


def outcome_of(run):
    """Returns all that must be the same: the weights, the episodes, and each step's figures."""
    figures = [(entry["loss"], entry["grad_norm"], entry["sampler_mismatch"]) for entry in tiny.metrics(run)]
    return Path(run, "model/model.safetensors").read_bytes(), Path(run, "samples.jsonl").read_text(), figures


@pytest.mark.parametrize(
    "episodes", [{"grpo.environment": slow_games.ENVIRONMENT}, {"grpo.agent": slow_games.AGENT}], ids=["tools", "agent"]
)
def test_a_killed_run_with_slow_tools_ends_on_the_undisturbed_runs_bits(game, episodes, tmp_path):
    def train(name, pause_at=None):
        return Command(tmp_path, "train", [game, slow_games.SETTINGS, episodes], {"output": tmp_path / name}, pause_at)

    undisturbed = train("undisturbed")
    assert undisturbed.state == "done", undisturbed.detail
    changes = undisturbed.detail
    generator = random.Random(0)
    for _ in range(2):
        command = train("killed", pause_at=generator.randint(changes // 4, changes // 3))
        command.kill()
        assert command.state == "killed", command.detail
    assert list((tmp_path / "killed/checkpoints").glob("step-*/manifest.json"))
    resumed = train("killed")
    assert resumed.state == "done", resumed.detail

    weights, samples, figures = outcome_of(tmp_path / "killed")
    expected_weights, expected_samples, expected_figures = outcome_of(tmp_path / "undisturbed")
    assert all(grad_norm > 0 for _, grad_norm, _ in expected_figures)
    assert figures == expected_figures
    assert samples == expected_samples
    assert weights == expected_weights
