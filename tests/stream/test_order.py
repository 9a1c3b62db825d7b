"""A stream's steps depend on the data, the seed and the position alone."""

from collections import Counter
from itertools import chain

import pytest
from corpora import Streamed, content, documents, write, write_shards

from sapwood import _files
from sapwood._data.stream import lanes

SUFFIXES = [".jsonl", ".jsonl.gz", ".json.gz", ".jsonl.zst", ".parquet", ".json", ".csv"]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(lanes, "_WINDOW_BYTES", range(2**14, 2**22))


@pytest.fixture
def usual(model):
    return {"model": str(model), "batch.examples": 50, "data.max_length": 512}


def flat(steps):
    return list(chain.from_iterable(steps))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_pass_has_every_document_once_and_resumes_anywhere(usual, tmp_path, suffix):
    texts = documents(600)
    corpus = write_shards(tmp_path / "corpus", texts, 3, suffix)
    streamed = Streamed(usual, {"data.train": str(corpus), "steps": 24})
    steps = list(streamed.steps())
    seen = flat(streamed.texts(batch.examples) for batch, _ in steps)
    assert sorted(seen[:600]) == sorted(seen[600:]) == sorted(texts)
    assert seen[:600] != seen[600:]
    for done in 5, 12:
        rest = [content(batch) for batch, _ in streamed.steps(after=steps[done - 1][1])]
        assert rest == [content(batch) for batch, _ in steps[done:]]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_epochs_length_is_estimated_from_the_sample(usual, tmp_path, suffix):
    corpus = write_shards(tmp_path / "corpus", documents(4000), 2, suffix)
    stream = Streamed(usual, {"data.train": str(corpus)}).data.stream
    assert len(stream.sources[0].sample) < 1000
    assert stream.steps_in(1, examples=10, tokens=None) == pytest.approx(400, rel=0.15)


def test_any_number_of_ranks_takes_the_same_steps_and_can_go_on_from_another(usual, tmp_path):
    corpus = write_shards(tmp_path / "corpus", documents(500), 2)
    streamed = Streamed(usual, {"data.train": str(corpus), "steps": 12})
    steps = list(streamed.steps())
    expected = [content(batch) for batch, _ in steps]
    for ranks in 2, 3:
        assert [content(batch) for batch, _ in streamed.steps(ranks, after=steps[6][1])] == expected[7:]
    assert Streamed(usual, {"data.train": str(corpus), "steps": 1, "seed": 1}).texts_by_step() != [
        streamed.texts(steps[0][0].examples)
    ]


@pytest.mark.parametrize("shards", [1, 8, 300])
def test_a_corpus_that_is_sorted_by_source_mixes_from_the_first_step(usual, tmp_path, shards):
    texts = documents(1500, "oak") + documents(1000, "ash") + documents(500, "elm")
    corpus = write_shards(tmp_path / "corpus", texts, shards)
    steps = Streamed(usual, {"data.train": str(corpus), "batch.examples": 300, "steps": 4}).texts_by_step()
    for step in steps:
        topics = Counter(text.split()[0] for text in step)
        assert topics == pytest.approx({"oak": 150, "ash": 100, "elm": 50}, abs=30)


def test_without_shuffling_sources_come_in_their_order(usual, tmp_path):
    texts = documents(400)
    sources = [str(write(tmp_path / "b.jsonl", texts[:300])), str(write(tmp_path / "a.parquet", texts[300:]))]
    streamed = Streamed(usual, {"data.train": sources, "data.shuffle": False, "steps": 8})
    assert flat(streamed.texts_by_step(ranks=2)) == texts  # one lane, so the second rank reads nothing


def test_a_mixture_keeps_its_shares_of_the_tokens_and_steps_their_size(usual, tmp_path):
    short = [" ".join(text.split()[:5]) for text in documents(100, "ash")]
    sources = [
        {"path": str(write(tmp_path / "oak.jsonl", documents(900))), "weight": 3},
        {"path": str(write(tmp_path / "ash.jsonl", short)), "weight": 1},
    ]
    streamed = Streamed(usual | {"batch.examples": None}, {"data.train": sources, "batch.tokens": 2000, "steps": 20})
    steps = list(streamed.steps())
    tokens = Counter()
    for batch, _ in steps:
        for example, text in zip(batch.examples, streamed.texts(batch.examples), strict=True):
            tokens[text.split()[0]] += len(example)
        longest = streamed.data.stream.longest
        assert 0 <= tokens.total() - 2000 * batch.step < longest
        assert tokens["ash"] == pytest.approx(tokens.total() / 4, abs=100)
    rest = [content(batch) for batch, _ in streamed.steps(2, after=steps[8][1])]
    assert rest == [content(batch) for batch, _ in steps[9:]]


def test_held_out_rows_stay_out_wherever_they_stand_again(usual, tmp_path):
    texts = documents(1000)
    write(tmp_path / "corpus/a.jsonl", texts)
    write(tmp_path / "corpus/b.parquet", texts[::-1])
    settings = usual | {"data.train": str(tmp_path / "corpus"), "data.eval": 0.03, "steps": 45}
    streamed = Streamed(settings)
    held_out = streamed.texts(flat(streamed.data.evals["eval"].in_order(100)))
    assert len(held_out) == pytest.approx(60, rel=0.4)
    assert set(flat(streamed.texts_by_step())) == set(texts) - set(held_out)
    assert Streamed(settings, {"seed": 5}).data.evals["eval"].fingerprint == streamed.data.evals["eval"].fingerprint


def test_a_file_that_is_evaluated_isnt_streamed(usual, tmp_path):
    write(tmp_path / "corpus/a.jsonl", documents(100))
    evaluated = write(tmp_path / "corpus/b.jsonl", documents(100, "ash"))
    streamed = Streamed(usual, {"data.train": str(tmp_path / "corpus"), "data.eval": str(evaluated), "steps": 4})
    assert set(flat(streamed.texts_by_step())) == set(documents(100))


def test_a_long_document_gives_each_token_as_a_target(usual, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood._data.read.row_shards._MAX_CHUNK_CHARACTERS", 2**15)
    (tmp_path / "book.txt").write_text(text := "\n".join(documents(700)))
    settings = {"data.train": str(tmp_path / "book.txt"), "data.shuffle": False, "batch.examples": 1, "steps": 400}
    streamed = Streamed(usual, settings)
    first_pass = [batch.examples[0] for batch, state in streamed.steps() if state["stream"][0][0][0][0] == 0]
    tokens = streamed.tokenizer.encode(text)
    chunks = len(text) // 2**16 + 1  # the first token of each is no target
    assert len(tokens) - chunks <= sum(example.targets for example in first_pass) <= len(tokens) + 1


def test_the_cache_stays_under_its_limit(usual, tmp_path):
    corpus = write_shards(tmp_path / "corpus", documents(3000), 4)
    streamed = Streamed(usual, {"data.train": str(corpus), "steps": 60})
    limit = 100_000
    object.__setattr__(streamed.data.stream, "cache_bytes", limit)
    sizes = []
    assert len(list(streamed.steps(2, on_step=lambda folder: sizes.append(_files.bytes_in(folder))))) == 60
    assert 0 < max(sizes) <= limit
