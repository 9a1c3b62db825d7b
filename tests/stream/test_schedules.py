"""Weights that change over a run, for stored and streamed data alike."""

from collections import Counter

import pytest
from corpora import Streamed, content, documents, write

import sapwood
from sapwood._config.load import load
from sapwood._setup.datasets import batches_of

WEIGHTS = {"oak": {0: 3, 0.7: 1}, "ash": {0: 1, 0.4: 0}, "elm": {0: 0, 0.4: 1, 0.7: 4}}


def shares_at(fraction):
    if fraction < 0.4:
        return {"oak": 0.75, "ash": 0.25, "elm": 0}
    return {"oak": 0.75, "ash": 0, "elm": 0.25} if fraction < 0.7 else {"oak": 0.2, "ash": 0, "elm": 0.8}


@pytest.fixture
def mixture(model, tmp_path):
    sources = [
        {"path": str(write(tmp_path / f"{topic}.jsonl", documents(150, topic))), "weight": weight}
        for topic, weight in WEIGHTS.items()
    ]
    return {"model": str(model), "data.train": sources, "data.max_length": 512}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [{"batch.examples": 40}, {"batch.tokens": 3000}], ids=["examples", "tokens"])
def test_each_step_has_the_shares_of_its_part_of_the_run_and_resumes(mixture, stream, size):
    corpus = Streamed(mixture, size, {"steps": 10, "data.stream": stream})
    if stream:
        batches, states = zip(*corpus.steps(), strict=True)
        rests = {done: [batch for batch, _ in corpus.steps(after=states[done - 1])] for done in (3, 8)}
    else:
        batches = list(batches_of(corpus.config, corpus.data))
        rests = {done: list(batches_of(corpus.config, corpus.data, done, batches[done - 1].end)) for done in (3, 8)}
    assert len(batches) == 10
    for batch in batches:
        shares = Counter(dict.fromkeys(WEIGHTS, 0))
        for example, text in zip(batch.examples, corpus.texts(batch.examples), strict=True):
            shares[text.split()[0]] += len(example) / batch.tokens
        longest = max(map(len, batch.examples))
        assert shares == pytest.approx(shares_at((batch.step - 1) / 10), abs=2 * longest / batch.tokens)
        assert longest < batch.tokens / 15
    for done, rest in rests.items():
        assert list(map(content, rest)) == list(map(content, batches[done:]))


def test_with_epochs_the_fractions_are_of_the_tokens(mixture):
    summary = sapwood.data(mixture, epochs=2)
    trained = {source["path"][-9:-6]: source["passes"] * source["tokens"] for source in summary["sources"]}
    expected = {"oak": 0.7 * 0.75 + 0.3 * 0.2, "ash": 0.4 * 0.25, "elm": 0.3 * 0.25 + 0.3 * 0.8}
    assert trained == pytest.approx(
        {topic: 2 * summary["tokens"] * share for topic, share in expected.items()}, rel=0.01
    )


def test_a_run_keeps_its_schedule_and_so_its_length(job, mixture):
    run = sapwood.train(job, mixture)["output"]
    assert [source.weight for source in load([run]).data.train] == list(WEIGHTS.values())
    assert sapwood.train(run)["step"] == 3
    with pytest.raises(sapwood.Refused, match=r"weights change \(was 3, is 5\)"):
        sapwood.train(job, mixture, steps=5)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ({0.5: 1}, "a weight for the start"),
        ({0: 1, 90: 5}, "less than 1"),
        ({0: 0}, "zero throughout"),
        ({0: 1, 0.5: 0}, "zero from 0.5 of the run"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(weight, message):
    with pytest.raises(sapwood.Refused, match=message):
        load([{"model": "m", "data.train": [{"path": "a.jsonl", "weight": weight}]}])
