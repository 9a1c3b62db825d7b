"""GRPO as it is used: rewards, their failures, tools, interruptions and ranks."""

import json
import random
import statistics
import subprocess
import time
from pathlib import Path

import methods
import pytest
import tiny
from matrix import Session

import sapwood
from sapwood._training.runner import ModelRunner

FELL = f"{methods.REWARDS}:fell"


@pytest.fixture
def job(job, tmp_path):
    rows = [{"question": tree, "answer": "1", "Age": age} for age, tree in enumerate(tiny.WORDS)]
    source = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    return job | {
        "data.train": str(source),
        "data.shuffle": False,
        "sampling.max_new_tokens": 5,
        "grpo.rewards": methods.EVEN,
    }


def samples(run):
    return list(map(json.loads, Path(run, "samples.jsonl").read_text().splitlines()))


def test_it_learns_and_logs_what_it_sampled(job):
    def age(Age, log_metric, trainer_state):
        log_metric("step", trainer_state.global_step)
        return Age

    settings = {"grpo.rewards": [methods.EVEN, {age: 0.5}], "log.samples": "all", "data.eval": job["data.train"]}
    run = sapwood.train(job, settings, steps=30)["output"]
    steps, lines = tiny.metrics(run), samples(run)
    assert (
        steps[0]["reward/even"] < 0.65
        and steps[-1]["reward/even"] > 0.85
        and steps[-1]["entropy"] < steps[0]["entropy"]
    )
    before, after = (entry["eval_reward/even"] for entry in tiny.metrics(run, "eval_reward"))
    assert after > max(before, 0.9)

    first = [line for line in lines if line["step"] == 1]
    assert [line["group"] for line in first] == [group for group in range(4) for _ in range(8)]
    rewards = [
        sum(token % 2 == 0 for token in one["completion_ids"]) / len(one["completion_ids"]) + one["group"] / 2
        for one in first
    ]
    assert [line["reward"] for line in first] == pytest.approx(rewards)
    assert (steps[0]["reward"], steps[0]["reward_std"]) == pytest.approx(
        (statistics.mean(rewards), statistics.stdev(rewards))
    )
    assert (steps[0]["reward/age"], steps[1]["reward/step"], steps[0]["examples"]) == (1.5, 1, 32)
    assert 0 < steps[0]["sampling_seconds"] < steps[0]["seconds"]
    page = sapwood.report(run, answers=0).read_text()
    assert all(text in page for text in ("Replies at the limit", "Reward from even", "Step 30", "Entropy"))


def test_flat_groups_cost_no_pass_and_are_pointed_out(job, capsys):
    with pytest.raises(sapwood.SapwoodError, match="No step taught"):
        sapwood.train(job, {"grpo.rewards": lambda completions: [0.1] * len(completions)})
    last = tiny.metrics(job["output"])[-1]
    assert (last["flat_groups"], last["computed_tokens"], last["grad_norm"]) == (1, 0, 0)
    assert "sampler_mismatch" not in last
    assert "Warning" not in capsys.readouterr().err
    assert "Flat rewards" in sapwood.report(job["output"], answers=0).read_text()


def failing_at(row, how, after_step=0):
    def reward(completion_ids, Age, trainer_state):
        is_due = trainer_state.global_step >= after_step
        return [how() if is_due and age == row else ids[0] % 2 for age, ids in zip(Age, completion_ids, strict=True)]

    return reward


FAILURES = {
    "ZeroDivisionError.*test_grpo.py": lambda: 1 / 0,
    "gave nan": lambda: float("nan"),
    "no answer in 0.2 s": lambda: time.sleep(60),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failing_reward_is_named_with_its_row_and_nothing_is_lost(job, tmp_path, monkeypatch, cause):
    job["grpo.timeout"] = "0.2s"
    with monkeypatch.context() as patched, pytest.raises(sapwood.Refused, match=cause) as refusal:
        patched.delattr(ModelRunner, "__init__")  # no weights load
        sapwood.train(job, {"grpo.rewards": failing_at(1, FAILURES[cause])})
    assert "rows.jsonl, line 2" in str(refusal.value)

    with pytest.raises(sapwood.SapwoodError, match=cause) as failure:
        sapwood.train(job, {"grpo.rewards": failing_at(9, FAILURES[cause])})
    assert "rows.jsonl, line 10" in str(failure.value) and "Step 2 is saved" in str(failure.value)
    mended = {"grpo.rewards": failing_at(None, None)}
    runs = [sapwood.train(job, mended, output=folder)["output"] for folder in (job["output"], tmp_path / "whole")]
    assert len({Path(run, "model/model.safetensors").read_bytes() for run in runs}) == 1
    assert samples(runs[0]) == samples(runs[1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_model_calls_tools_goes_on_and_trains_only_its_own_tokens(job, models, tmp_path, family):
    import rewards
    from transformers.utils import get_json_schema

    def chat(tree, result, answer):
        call = {"role": "assistant", "tool_calls": [{"name": "fell", "arguments": {"tree": tree}}]}
        rest = [call, {"role": "tool", "content": result}, {"role": "assistant", "content": answer}]
        return {"messages": [{"role": "user", "content": tree}, *rest], "tools": [get_json_schema(rewards.fell)]}

    chats = [chat("oak", "old", "root"), chat("elm", str({"error": "'elm'"}), "near")]
    taught = {"model": models(family), "data.train": tiny.write_jsonl(tmp_path / "chats.jsonl", chats), "grpo": None}
    lessons = {"batch.examples": 2, "steps": 300, "optimizer.lr": 4e-3, "log.every": 300}
    trained = sapwood.train(job, taught, lessons, "data.chat_template=basic")
    assert trained["loss"] < 0.011  # guessing the tree would alone cost 0.0116
    job["model"] = trained["model"]

    seen = []
    job |= {
        "data.train": tiny.write_jsonl(tmp_path / "asked.jsonl", [{"messages": one["messages"][:1]} for one in chats])
    }
    job |= {
        "grpo.tools": FELL,
        "grpo.rewards": lambda completions: (seen.extend(completions), [0] * len(completions))[1],
    }
    job |= {"sampling.max_new_tokens": 200, "sampling.temperature": 0.1, "batch.examples": 2, "grpo.group_size": 2}
    session = Session(job)
    batch = next(session.own_batches())
    assert [[message["content"] for message in one] for one in seen[::2]] == [
        ["", "old", "root"],
        ["", str({"error": "'elm'"}), "near"],
    ]
    as_taught = next(iter(Session(job, taught, {"model": job["model"]}).setup.batches())).examples
    for sampled, expected in zip(batch.examples[::2], as_taught, strict=True):
        assert [one.tolist() for one in sampled.sequences()[0]] == [one.tolist() for one in expected.sequences()[0]]
    assert batch.metrics["tool_use"] == 1

    assert batch.extras["sampled"] == pytest.approx(session.runner.target_log_probs(batch), abs=1e-3)
    unanswered = next(Session(job, "grpo.max_turns=1").own_batches()).metrics
    assert (unanswered["turns"], unanswered["tool_use"]) == (1, 1)


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_bit_identical_and_two_ranks_draw_the_same(job, tmp_path):
    job |= {"steps": 40, "checkpoint.every": 3, "grpo.beta": 0.05, "grpo.iterations": 2, "optimizer.lr": 1e-3}
    whole = sapwood.train(job, output=tmp_path / "whole")["output"]
    generator, run = random.Random(0), Path(job["output"])
    for step in 8, 19, 31:
        with subprocess.Popen(tiny.command("train", job), stderr=subprocess.PIPE, text=True) as process:
            assert any(line.startswith(f"step {step}/") for line in process.stderr)
            time.sleep(generator.uniform(0, 0.1))
            process.kill()
    sapwood.train(job)
    assert (run / "model/model.safetensors").read_bytes() == Path(whole, "model/model.safetensors").read_bytes()
    assert samples(run) == samples(whole)

    two = sapwood.train(job, {"parallel.devices": 2}, output=tmp_path / "two")["output"]
    assert samples(two) == samples(whole)
    assert [one["reward"] for one in tiny.metrics(two)] == [one["reward"] for one in tiny.metrics(whole)]
