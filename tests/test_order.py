"""The order of examples is a pure function of the seed and the position."""

from collections import Counter
from itertools import accumulate, islice

import pytest
import tiny

from sapwood import Refused
from sapwood._commands.job import Job
from sapwood._config.load import load
from sapwood._data import pool


@pytest.fixture(params=[7, 2**16], ids=["many stripes", "one stripe"])
def job_for(request, model, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "STRIPE", request.param)
    files = [
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": [n] * (2 + n % spread)} for n in numbers])
        for name, numbers, spread in (("a", range(30), 3), ("b", range(100, 120), 17))
    ]

    def job_for(*overrides, weights=(None, None)):
        sources = [{"path": file, "weight": weight} for file, weight in zip(files, weights, strict=True)]
        return Job(load([{"model": model, "data.train": sources, "data.cache": tmp_path / "cache"}, *overrides]))

    return job_for


def names(steps):
    return [[int(example.sequences()[0][0][0]) for example in step.examples] for step in steps]


def flat(steps):
    return [name for step in names(steps) for name in step]


def test_each_pass_holds_every_example_once_in_a_new_order(job_for):
    everything, seen = [*range(30), *range(100, 120)], flat(job_for("epochs=2").steps())
    assert sorted(seen[:50]) == sorted(seen[50:]) == everything
    assert everything != seen[:50] != seen[50:]
    assert flat(job_for("epochs=2", "batch.examples=7").steps()) == seen != flat(job_for("epochs=2", "seed=1").steps())
    assert flat(job_for("data.shuffle=false").steps()) == everything


@pytest.mark.parametrize("weights", [(None, None), (3, 1)])
@pytest.mark.parametrize("batch", ["batch.examples=6", "batch.tokens=40"])
@pytest.mark.parametrize("length", ["epochs=2.5", "steps=25"])
def test_starting_anywhere_gives_the_steps_that_walking_there_does(job_for, weights, batch, length):
    job = job_for(batch, length, "data.eval=0.1", weights=weights)
    steps = list(job.steps())
    assert len(steps) == job.steps().total
    for step in steps[::3]:
        later = job.steps(step.number, step.end)
        assert (names(later), later.total) == (names(steps[step.number :]), len(steps))


def test_a_step_holds_the_examples_that_start_in_its_span_of_tokens(job_for):
    steps = list(job_for("batch.tokens=40", "epochs=3").steps())
    numbers = [step.number for step in steps for _ in step.examples]
    starts = accumulate((len(example) for step in steps for example in step.examples), initial=0)
    assert numbers == [start // 40 + 1 for start in islice(starts, len(numbers))]
    assert flat(steps) == flat(job_for("epochs=3").steps())
    with pytest.raises(Refused, match="longest example"):
        job_for("batch.tokens=5").steps()


def test_weights_are_shares_of_tokens_even_far_into_the_run(job_for):
    job, tokens = job_for("steps=1000000040", weights=(3, 1)), Counter()
    for step in job.steps(10**9, 16 * 10**9):
        for example in step.examples:
            tokens[example.file[-7]] += len(example)
    assert tokens["a"] / tokens.total() == pytest.approx(0.75, abs=0.01)
