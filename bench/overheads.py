"""What isn't training: starting up, building a large step's forests, and how costs grow with data and length."""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from bench.speed import run
from bench.workloads import MODEL, SMALL, WORKLOADS, gsm8k, shakespeare

SAPWOOD = [sys.executable, "-m", "sapwood"]


def quickest(*arguments: str) -> float:
    return min(timeit.repeat(lambda: subprocess.run([*SAPWOOD, *arguments], capture_output=True), number=1, repeat=5))


def to_first_step(folder: Path) -> float:
    """Until the first step's line appears, less that step's own time."""
    settings = WORKLOADS["banking77"].settings(folder, 1)
    run("sapwood", "data", *settings)
    began = time.perf_counter()
    with subprocess.Popen([*SAPWOOD, "train", *settings], stderr=subprocess.PIPE, text=True) as process:
        (shown,) = [time.perf_counter() for line in process.stderr if line.startswith("step 1/")]
    return shown - began - json.loads((folder / "run/metrics.jsonl").read_text())["seconds"]


def to_run(program: str) -> float:
    """Of Python's start and one line of it, without the time that Python takes to end."""
    command = [sys.executable, "-c", f"{program}; import os; os._exit(0)"]
    return min(timeit.repeat(lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=3))


def to_first_token() -> float:
    """Until `chat` prints the first character of its reply."""
    began = time.perf_counter()
    command = [*SAPWOOD, "chat", MODEL, "--prompt", "Hello", "sampling.max_new_tokens=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def compare_starts() -> None:
    """Prints the best of three starts of each kind, beside the imports that no trainer on these libraries avoids."""
    torch_alone = to_run("import torch")
    libraries = (
        f"import torch, transformers; transformers.AutoTokenizer.from_pretrained({MODEL!r}, local_files_only=True)"
    )
    with tempfile.TemporaryDirectory() as name:
        starts = {
            "import torch": torch_alone,
            "That, and transformers' tokenizer": to_run(libraries),
            "Command to chat's first token": min(to_first_token() for _ in range(3)),
            "Command to first step": min(to_first_step(Path(tempfile.mkdtemp(dir=name))) for _ in range(3)),
        }
    for what, seconds in starts.items():
        print(f"{what}: {seconds:.2f} s, {seconds / torch_alone:.2f}x import torch", flush=True)


def forests(file: Path, rows: list[dict]) -> float:
    """For one rank of 512 to read a step of four million tokens, and build its own forests."""
    from sapwood._config.load import load
    from sapwood._data.batching.packer import ForestPacker
    from sapwood._setup.datasets import batches_of, training_data
    from sapwood._setup.model_files import ModelFiles

    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = load([f"model={MODEL}", f"data.train={file}", f"batch.tokens={2**22}", "steps=3"])
    steps = iter(batches_of(config, training_data(ModelFiles(config))))
    packer = ForestPacker(8192, rank=7, ranks=512, key_cost=1e-4)
    return min(timeit.repeat(lambda: packer.forests(next(steps).examples), number=1, repeat=3))


def one_step(folder: Path, length: int, examples: int) -> dict:
    """The metrics of the second of two steps."""
    ids = [token for row in shakespeare() for token in row["input_ids"]]
    rows = ({"input_ids": ids[start : start + length]} for start in range(0, 2 * examples * length, length))
    (file := folder / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shape = SMALL | {"max_position_embeddings": 2**15}
    settings = [f"model={MODEL}", "init=random", f"model_config={json.dumps(shape)}", f"data.train={file}"]
    settings += [f"batch.examples={examples}", f"batch.micro_tokens={length}", f"data.max_length={length}"]
    output = folder / f"run-{length}-{examples}"
    run("sapwood", "train", *settings, "memory.recompute=none", "device=cpu", "precision=fp32", f"output={output}")
    return json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> None:
    print(f"--help: {quickest('--help'):.2f} s; a config error: {quickest('train', 'modle=a'):.2f} s (targets 0.5 s)")
    compare_starts()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, rows in ("windows of 2,048", shakespeare()), ("GSM8K chats", gsm8k()):
            seconds = forests(folder / "rows.jsonl", rows)
            print(f"Forests for 4 million tokens on 512 ranks, {kind}: {seconds:.2f} s (target 0.5 s)", flush=True)
        for length, examples in (1024, 1), (1024, 10), (10240, 1):
            step = one_step(folder, length, examples)
            memory = step["peak_memory_bytes"] / 2**30
            print(f"A step of {examples} x {length:,} tokens: {step['seconds']:.1f} s, {memory:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
