"""Times a streamed corpus: its rate on one core, starting from an S3 server, and resuming. It needs SeaweedFS."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from bench import data
from bench.turns import Ratio, processor
from bench.workloads import MODEL
from sapwood._config.load import load
from sapwood._data.stream.batches import StreamedBatches
from sapwood._data.stream.windows import Exchange
from sapwood._setup.datasets import batches_of, training_data
from sapwood._setup.model_files import ModelFiles
from tests.support import s3, token_files

CACHE_MEGABYTES = 20
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@contextmanager
def streamed(source: Path | str, folder: Path, settings: dict, after: dict | None = None) -> Iterator[StreamedBatches]:
    """Yields a run's batches with no model, from its start or from the state `after` a step."""
    usual = {"model": MODEL, "data.train": str(source), "data.stream": True, "data.cache": str(folder / "cache")}
    config = load([usual, settings])
    training = training_data(ModelFiles(config))
    after = after or {"step": 0, "position": 0, "stream": None}
    planned = batches_of(config, training, after["step"], after["position"])
    with (
        tempfile.TemporaryDirectory(dir=folder) as windows,
        StreamedBatches(
            training.stream, planned, config.seed, after["stream"], Exchange(Path(windows), 0, 1)
        ) as source,
    ):
        yield source


def tokens_per_second(source: Path, folder: Path, tokens: int) -> float:
    """Returns the rate at which batches with so many tokens in all are made, from the stream's opening on."""
    with streamed(source, folder, {"batch.tokens": 2**17, "steps": tokens // 2**17}) as batches:
        began = time.perf_counter()
        made = sum(len(example) for batch in batches for example in batch.examples)
        return made / (time.perf_counter() - began)


def random_documents(tokens: int) -> list[list[int]]:
    """Of 100 to 2,000 tokens, each closed by the end token, which is SmolLM2's too."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(100, 2000, tokens // 1050)
    return [[*generator.integers(100, 49_000, length).tolist(), token_files.END] for length in lengths]


def keep_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def token_shards(folder: Path) -> None:
    keep_to_one_core()
    documents = random_documents(10**7)
    for form in "mds", "mds-zstd", "megatron", "npy", "nanogpt":
        shards = token_files.write_tokens(folder / form, form, documents)
        print(f"{form}: {tokens_per_second(shards, folder, 3 * 10**7) / 10**6:.0f} million tokens/s (target 5)")


def text(folder: Path) -> None:
    keep_to_one_core()
    corpus = folder / "text"
    corpus.mkdir()
    shard = corpus / "0.jsonl"
    data.write_text(shard, 12)  # just under three windows, which are tokenized whole
    for number in range(1, 160):
        os.link(shard, corpus / f"{number}.jsonl")
    texts = [json.loads(line)["text"] for line in shard.read_text().splitlines()]
    length = sum(map(len, AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.encode_batch_fast(texts)))
    shares = []
    for _ in range(3):
        alone = length / data.tokenizer(str(shard))["seconds"]
        shares.append(tokens_per_second(corpus, folder, length) / alone)
    print(f"text: {Ratio(shares)} the tokenizer's own {alone:,.0f} tokens/s (target 0.9x)")


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def train_from(url: str, folder: Path) -> str:
    """Runs `sapwood train` with a tiny model and an empty cache. Returns its first step's time and its peaks."""
    cache = folder / "cache"
    metrics = folder / "run/metrics.jsonl"
    settings = ["model=llama", "init=random", f"model_config={json.dumps(TINY)}", f"tokenizer={MODEL}"]
    settings += [
        f"data.train={url}",
        f"data.cache={cache}",
        f"data.cache_limit={CACHE_MEGABYTES}MB",
        "data.stream=true",
    ]
    settings += ["batch.examples=1", "steps=10", "device=cpu", f"output={folder / 'run'}"]
    began = time.perf_counter()
    first_step = 0.0
    fullest = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "sapwood", "train", *settings], stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if not first_step and metrics.exists() and '"loss"' in metrics.read_text():
                first_step = time.perf_counter() - began
            fullest = max(fullest, bytes_in(cache))
            time.sleep(0.05)
        _, status, usage = ended
        if status:
            log.seek(0)
            sys.exit(log.read())
    return (
        f"first step after {first_step:.1f} s, {usage.ru_maxrss >> 10:,} MiB of memory, {fullest / 10**6:.1f} MB cached"
    )


def fullest_cache(url: str, folder: Path) -> int:
    """Returns the most that is cached while a slow reader goes through twice the cache's limit."""
    fullest = 0
    is_over = threading.Event()

    def watch() -> None:
        nonlocal fullest
        while not is_over.wait(0.02):
            fullest = max(fullest, bytes_in(folder))

    threading.Thread(target=watch).start()
    steps = 2 * CACHE_MEGABYTES * 10**6 // 2**19
    with streamed(
        url, folder, {"batch.tokens": 2**17, "steps": steps, "data.cache_limit": f"{CACHE_MEGABYTES}MB"}
    ) as run:
        for _ in run:
            time.sleep(0.25)
    is_over.set()
    return fullest


@contextmanager
def store(folder: Path) -> Iterator[s3.Server]:
    with s3.Server(Path(tempfile.mkdtemp(dir=folder)), volume_megabytes=256).running() as server:
        yield server


def starting(folder: Path) -> None:
    shard = folder / "shard.jsonl"
    data.write_text(shard, CACHE_MEGABYTES)
    with store(folder) as server:
        for number in range(100):
            server.files.put_file(shard, f"bucket/corpus/{number:02}.jsonl")
        train_from("s3://bucket/corpus/00.jsonl", Path(tempfile.mkdtemp(dir=folder)))  # compiles the CPU's kernels
        for pattern, times in ("0?", 10), ("??", 100):
            url = f"s3://bucket/corpus/{pattern}.jsonl"
            print(f"{times} times the cache's limit: {train_from(url, Path(tempfile.mkdtemp(dir=folder)))}", flush=True)
        fullest = fullest_cache(url, Path(tempfile.mkdtemp(dir=folder)))
        print(f"Ahead of a slow run: at most {fullest / 10**6:.1f} MB cached (limit {CACHE_MEGABYTES})")


def resuming(folder: Path) -> None:
    shard = folder / "shard.npy"
    np.save(shard, np.concatenate(random_documents(10**7)).astype(np.uint16))
    settings = {"batch.examples": 1, "data.max_length": 64, "steps": 2 * 10**6}
    with store(folder) as server:
        for number in range(10):
            server.files.put_file(shard, f"bucket/tokens/{number}.npy")
        with streamed("s3://bucket/tokens", folder, settings) as batches:
            steps = (batch for batch in batches if batch.step >= 10**6)
            state = json.loads(json.dumps(batches.state_dict(next(steps))))
            expected = next(steps).examples[0].content
        began = time.perf_counter()
        with streamed("s3://bucket/tokens", Path(tempfile.mkdtemp(dir=folder)), settings, state) as batches:
            is_right = next(iter(batches)).examples[0].content == expected
            seconds = time.perf_counter() - began
    print(
        f"After step one million, with an empty cache: {seconds:.1f} s to the {'right' if is_right else 'WRONG'} batch"
    )


CASES = {"starting": starting, "resuming": resuming, "tokens": token_shards, "text": text}  # the last two on one core


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    print(processor())
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))


if __name__ == "__main__":
    main()
