"""Sampling that runs ahead: which weights sample which step, and resuming with steps in flight."""

import json
import signal
from pathlib import Path

import games
import pytest
import taught
import tiny
import torch
from safetensors.torch import load_file

import sapwood
from sapwood._training.runner import ModelRunner

pytestmark = pytest.mark.xdist_group("player")


def weights_of(result):
    return load_file(Path(result["model"], "model.safetensors"))


def token_sum(completion_ids):
    return [sum(ids) for ids in completion_ids]


@pytest.fixture
def plain(job):
    rows = [{"prompt": word} for word in tiny.WORDS]
    settings = {"grpo.rewards": token_sum, "grpo.group_size": 3, "sampling.max_new_tokens": 5, "log.samples": "all"}
    return job | settings | {"data.train": rows, "batch.examples": 2, "steps": 5, "export.dtype": "fp32"}


@pytest.mark.parametrize(("staleness", "lora"), [(1, None), (2, {"rank": 2})])
def test_a_step_is_sampled_by_the_weights_that_an_earlier_one_started_from(
    plain, staleness, lora, tmp_path, monkeypatch
):
    from transformers import AutoModelForCausalLM

    sampled = {}
    forward_backward = ModelRunner.forward_backward

    def recording(runner, objective, batch, *arguments):
        sampled[batch.step] = batch
        return forward_backward(runner, objective, batch, *arguments)

    monkeypatch.setattr(ModelRunner, "forward_backward", recording)
    result = sapwood.train(plain, {"grpo.staleness": staleness, "checkpoint": {"every": 1, "keep": 9}}, lora=lora)
    versions = {
        sample["step"]: sample["version"] for sample in taught.lines_of(Path(result["output"], "samples.jsonl"))
    }
    assert versions == {step: max(step - 1 - staleness, 0) for step in range(1, 6)}

    folder = sapwood.export(result["output"], step=versions[5], to=tmp_path / "earlier")
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = []
    for example in sampled[5].examples:
        ((tokens, is_target),) = example.sequences()
        tokens = torch.tensor(tokens.astype(int))
        expected += (
            model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[is_target[1:], 0].tolist()
        )
    assert sampled[5].extras["sampled"] == pytest.approx(expected, abs=1e-4)
    mismatches = [entry["sampler_mismatch"] for entry in tiny.metrics(result["output"])]
    assert mismatches[0] < 1e-5 < 1e-3 < mismatches[-1]


@pytest.mark.parametrize(
    "changes", [{"grpo.staleness": 2, "skip_steps": "4"}, {"grpo.staleness": 1, "grpo.refill": True}]
)
def test_a_stopped_run_goes_on_from_the_steps_in_flight(plain, changes, tmp_path):
    def flat_for_some(completion_ids, prompts):
        return [sum(ids) * (len(prompt) == 3) for ids, prompt in zip(completion_ids, prompts, strict=True)]

    settings = plain | changes | {"grpo.rewards": flat_for_some}
    undisturbed = sapwood.train(settings, output=tmp_path / "undisturbed")

    def stop_once(event, step):
        if (event, step) == ("step", 2):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(sapwood.Stopped):
        sapwood.train(settings, callbacks=[stop_once])
    manifest = json.loads(Path(settings["output"], "checkpoints/step-2/manifest.json").read_text())
    assert [entry["step"] for entry in manifest["in_flight"]] == [3]
    resumed = sapwood.train(settings)
    for name, weight in weights_of(undisturbed).items():
        assert torch.equal(weight, weights_of(resumed)[name]), name
    assert (
        Path(resumed["output"], "samples.jsonl").read_text() == Path(undisturbed["output"], "samples.jsonl").read_text()
    )


def test_episodes_go_on_while_a_step_trains(game):
    events = []

    class Game(games.Game):
        def get_reward(self):
            events.append("episode")
            return super().get_reward()

    def note(event):
        events.append(event)

    sapwood.train(game, {"grpo.environment": Game, "grpo.staleness": 1, "steps": 3}, callbacks=[note])
    assert events.index("step") > 8  # some of step 2's episodes ended before step 1 did
    assert events.count("episode") == 24
