"""Runs that stream: when they do, what they train, and what they say of shards that fail."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
import tiny
from corpora import Streamed, documents, write, write_shards
from fsspec.implementations.memory import MemoryFileSystem
from reference import their_gradient, theirs

import sapwood
from sapwood._data.stream import batches, choice, lanes

LAST = "part-003.jsonl"


@pytest.fixture(autouse=True)
def small_windows(monkeypatch, no_drift):
    monkeypatch.setattr(lanes, "_WINDOW_BYTES", range(2**12, 2**22))
    monkeypatch.setattr("sapwood._data.stream.sample._MIN_BYTES", 2**12)


@pytest.fixture
def corpus(tmp_path):
    return write_shards(tmp_path / "corpus", documents(240), 4)


@pytest.fixture
def streaming(job, corpus, tmp_path):
    """In the files' order, the last shard comes up after step 6."""
    data = {"train": str(corpus), "stream": True, "shuffle": False, "cache": str(tmp_path / "cache")}
    return job | {f"data.{key}": value for key, value in data.items()} | {"batch.examples": 30, "steps": 8}


def losses(run):
    return [entry["loss"] for entry in tiny.metrics(run) if "loss" in entry]


def test_it_trains_as_stored_data_does_and_leaves_only_its_sample_in_the_cache(streaming, tmp_path, capsys):
    streamed = sapwood.train(streaming)
    assert "streamed from 4 shards" in capsys.readouterr().err
    stored = sapwood.train(streaming, {"data.stream": False, "output": tmp_path / "stored"})
    assert losses(streamed["output"]) == losses(stored["output"])
    assert not list((tmp_path / "cache/streams").iterdir())


def test_a_shuffled_steps_loss_is_transformers(streaming):
    streaming |= {"data.shuffle": True, "steps": 1}
    ((batch, _),) = Streamed(streaming).steps()
    expected, _ = their_gradient(theirs(streaming["model"]), batch.examples)
    assert sapwood.train(streaming)["loss"] == pytest.approx(expected, rel=1e-5)
    assert sapwood.verify(streaming)["ok"]


def test_auto_streams_what_is_large_and_can_be(streaming, tmp_path, monkeypatch, capsys):
    streaming |= {"data.stream": "auto"}
    assert not sapwood.data(streaming)["streamed"]
    monkeypatch.setattr(choice, "_AUTO_FROM_BYTES", 1000)
    summary = sapwood.data(streaming)
    assert summary["streamed"] and summary["estimated"] and "estimates" in capsys.readouterr().err
    assert summary["examples"] == pytest.approx(240, rel=0.25)
    assert sapwood.plan(streaming)["streamed"]

    pairs = {"data.train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(200)))}
    summary = sapwood.data(streaming, pairs)
    assert (summary["streamed"], summary["examples"]) == (False, 200)
    assert "its rows are preferences" in capsys.readouterr().err
    with pytest.raises(sapwood.Refused, match="can't be streamed, since its rows are preferences"):
        sapwood.data(streaming, pairs, {"data.stream": True})


def test_a_held_out_share_is_evaluated_again_by_eval(streaming):
    last = sapwood.train(streaming, {"data.eval": 0.05, "steps": 2})
    assert sapwood.eval(last["output"])["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)


def damage(file):
    file.write_bytes(file.read_bytes().replace(b"oak", b"ash"))


@pytest.mark.parametrize(("fault", "cause"), [(Path.unlink, "is missing"), (damage, "has been changed")])
def test_a_shard_that_goes_or_changes_is_named_and_the_run_goes_on_once_it_is_back(
    streaming, corpus, tmp_path, monkeypatch, fault, cause
):
    expected = losses(sapwood.train(streaming, output=tmp_path / "calm")["output"])
    content = (corpus / LAST).read_bytes()
    enter = batches.StreamedBatches.__enter__
    with (
        monkeypatch.context() as patch,
        pytest.raises(sapwood.SapwoodError, match=rf"{LAST} {cause}.*\nStep \d is saved"),
    ):
        patch.setattr(batches.StreamedBatches, "__enter__", lambda self: fault(corpus / LAST) or enter(self))
        sapwood.train(streaming)
    (corpus / LAST).write_bytes(content)
    assert losses(sapwood.train(streaming)["output"]) == expected


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Path.unlink, f"1 missing shard: .*{LAST}"),
        (lambda file: write(file, documents(3)), f"1 changed shard: .*{LAST}"),
        (lambda file: write(file.with_name("more.jsonl"), documents(3)), "1 new shard: .*more.jsonl"),
    ],
)
def test_a_run_doesnt_go_on_with_another_listing(streaming, corpus, fault, cause):
    sapwood.train(streaming, steps=1)
    fault(corpus / LAST)
    with pytest.raises(sapwood.Refused, match=cause):
        sapwood.train(streaming, steps=2)


def test_a_corpus_may_be_moved_and_a_shard_that_was_written_again_is_named(streaming, corpus, tmp_path, capsys):
    sapwood.train(streaming, steps=1)
    os.utime(corpus / LAST, (1, 1))
    sapwood.train(streaming, steps=2)
    assert f"1 rewritten shard: {corpus / LAST}" in capsys.readouterr().err
    corpus.rename(tmp_path / "moved")
    assert sapwood.train(streaming, {"data.train": tmp_path / "moved", "steps": 3})["step"] == 3


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_a_shard_that_is_cut_short_is_named_though_bad_rows_are_skipped(streaming, tmp_path, suffix):
    file = write(tmp_path / f"cut/a{suffix}", documents(3000))
    file.write_bytes(file.read_bytes()[:-2000])
    settings = {"data.train": str(file), "data.bad_rows": "skip", "batch.examples": 3000, "steps": 1}
    with pytest.raises(sapwood.SapwoodError, match=f"a{suffix} is damaged"):
        list(Streamed(streaming, settings).steps())


def test_a_bad_row_beyond_the_sample_stops_the_run_which_may_then_skip_it(streaming, corpus, capsys):
    with (corpus / LAST).open("a") as file:
        file.write('{"text": "torn\n' + json.dumps({"text": "oak", "url": "x"}) + "\n")
    streaming |= {"steps": 9}
    with pytest.raises(sapwood.SapwoodError, match=rf"(?s){LAST}.*not JSON.*bad_rows=skip.*is saved"):
        sapwood.train(streaming)
    assert sapwood.train(streaming, {"data.bad_rows": "skip"})["step"] == 9
    said = capsys.readouterr().err
    assert "All such rows are left out" in said and "url isn't used" in said


def test_a_store_that_is_down_is_waited_for_aloud_and_a_signal_still_saves(streaming, corpus, tmp_path, monkeypatch):
    expected = losses(sapwood.train(streaming, output=tmp_path / "calm")["output"])
    store = MemoryFileSystem()
    store.put(str(corpus), folder := f"/{tmp_path.name}", recursive=True)
    streaming |= {"data.train": f"memory://{folder}"}
    sapwood.data(streaming)
    cat_file = MemoryFileSystem.cat_file
    is_up = threading.Event()
    warnings = []

    def failing(self, path, **span):
        if path.endswith(LAST) and not is_up.is_set():
            raise ConnectionError("nobody is home")
        return cat_file(self, path, **span)

    def once_it_waits(action):
        return lambda text: "nobody is home" in text and (warnings.append(text), action())

    monkeypatch.setattr(MemoryFileSystem, "cat_file", failing)
    monkeypatch.setattr(batches, "_SECONDS_BEFORE_SAYING", 0)
    monkeypatch.setattr(batches, "_SECONDS_BETWEEN_SAYING", 0)
    monkeypatch.setattr(batches, "warn", once_it_waits(lambda: signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(sapwood.Stopped, match="saved"):
        sapwood.train(streaming)
    monkeypatch.setattr(batches, "warn", once_it_waits(is_up.set))
    assert losses(sapwood.train(streaming)["output"]) == expected
    assert len(warnings) >= 2 and f"{LAST} can't be read" in warnings[0]


def test_a_cache_limit_below_two_windows_is_refused(streaming, monkeypatch):
    monkeypatch.setattr(lanes, "_WINDOW_BYTES", range(2**20, 2**22))
    with pytest.raises(sapwood.Refused, match=r"cache_limit is too small .* needs 2"):
        sapwood.data(streaming, {"data.cache_limit": "1MB"})
