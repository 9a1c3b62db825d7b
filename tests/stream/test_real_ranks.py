"""Streamed runs on real ranks, from a real S3 server that is killed under them."""

import os
import random
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import tiny
from corpora import documents, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]

KILLS = int(os.environ.get("SAPWOOD_DISTURBANCES", 3))
STEPS = 8 * KILLS


@pytest.fixture(scope="module")
def corpus(s3, tmp_path_factory):
    """Two sources of several windows each, whose shares change halfway."""
    folder = tmp_path_factory.mktemp("corpus")
    write_shards(folder / "web", documents(4000, "oak"), 5, ".jsonl.zst")
    write_shards(folder / "books", documents(2000, "ash"), 3)
    s3.files.put(str(folder), "bucket/corpus", recursive=True, batch_size=1)
    return [
        {"path": "s3://bucket/corpus/web", "weight": 2},
        {"path": "s3://bucket/corpus/books", "weight": {0: 1, 0.5: 4}},
    ]


@pytest.fixture
def streaming(job, corpus, tmp_path):
    data = {"data.train": corpus, "data.stream": True, "data.cache": str(tmp_path / "cache")}
    return job | data | {"batch.examples": 96, "steps": STEPS}


def train(settings):
    done = tiny.run("train", settings)
    assert done.returncode == 0, done.stderr
    return tiny.metrics(settings["output"])


def test_one_two_and_three_ranks_take_the_same_steps(streaming, tmp_path):
    alone = train(streaming | {"steps": 12})
    for ranks in 2, 3:
        together = train(streaming | {"steps": 12, "parallel.devices": ranks, "output": str(tmp_path / f"on-{ranks}")})
        for key in "tokens", "loss", "grad_norm":
            assert [entry[key] for entry in together] == pytest.approx([entry[key] for entry in alone], rel=1e-4)


def wait_until(condition, process):
    while process.poll() is None and not condition():
        time.sleep(0.01)


def has_logged(step, run):
    metrics = Path(run, "metrics.jsonl")
    return metrics.exists() and f'"step": {step},' in metrics.read_text()


def has_a_new_stream(cache, before):
    return bool(set(cache.glob("streams/*/windows")) - before)


def test_runs_that_are_killed_while_the_store_comes_and_goes_end_on_the_undisturbed_bits(s3, streaming, tmp_path):
    streaming |= {"checkpoint.every": 2}
    cache = tmp_path / "cache"
    calm = tmp_path / "calm"
    expected = train(streaming | {"output": str(calm)})
    generator = random.Random(0)
    for number, step in enumerate(sorted(generator.sample(range(1, STEPS - 4), KILLS))):
        streams = set(cache.glob("streams/*/windows"))
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(tiny.command("train", streaming), stdout=log, stderr=log)
        if number % 3 == 1:
            wait_until(partial(has_a_new_stream, cache, streams), process)
            s3.kill()
            s3.start()
        wait_until(partial(has_logged, step, streaming["output"]), process)
        time.sleep(generator.random() / 20)
        assert process.poll() in (None, 0), (tmp_path / "log").read_text()
        process.kill()
        process.wait()

    assert [entry["loss"] for entry in train(streaming)] == [entry["loss"] for entry in expected]
    weights = "model/model.safetensors"
    assert Path(streaming["output"], weights).read_bytes() == (calm / weights).read_bytes()
    assert not list((cache / "streams").iterdir())
