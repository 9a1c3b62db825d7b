"""Tokens a second on one GPU, beside transformers and PEFT compiled. Needs no network: weights and tokens are drawn.

Sapwood runs as `sapwood train`, with its speed and memory settings left on `auto`, and is read from metrics.jsonl.
Each case is a process. They all start and compile side by side, and then each in turn loads its model and is timed.
"""

import argparse
import gc
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import psutil
import torch

from bench.gpu_cases import CASES, Case, row_lengths, rows_for, shrunk
from bench.gpu_peer import FOR_COMPILING, LEARNING_RATE, peer_steps, random_model
from sapwood._process import command_settings

WARM_UP, TIMED = 3, 5
STEPS = 50  # the shortest run that `compile=auto` compiles; it is ended after the timed steps
SECONDS = 560  # of the ten minutes; the rest is for starting and clearing up
MOST_STARTING_AT_ONCE = 8  # each takes up to 8 GiB of the GPU until it is ready
DRAWN_WEIGHTS = 2**24 - 3  # a prime, so that a matrix in which they repeat has no two rows alike
READY = "Ready for its turn at"
POLL_SECONDS = 0.1
ROOT = Path(__file__).resolve().parent.parent
# Sapwood's, Python's and those of PyTorch's log. One about a package's syntax says nothing of the run.
WARNING = re.compile(r"(?<!Syntax)Warning: |^W\d{4} ")


def settings(case: Case, device: str) -> dict:
    """Sapwood's settings for the case, but for `model`, `data.train` and `output`."""
    return {
        "device": device,
        "parallel.devices": 1,
        "precision": case.precision,
        "lora": {"rank": 16} if case.lora else None,
        "optimizer.lr": LEARNING_RATE,
        "steps": STEPS,
        "batch.examples": case.examples,
        "batch.share_prefixes": case.share,
        "data.max_length": case.max_length,
        "data.shuffle": False,  # so that the steps are the peer's
    }


def write_tokenizer(folder: str | Path) -> None:
    """A run needs one, although rows of token ids never go through it."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


@command_settings()  # which quiets the libraries
def write_model(shape: str, folder: Path) -> None:
    """A bf16 model folder. Drawing billions of weights would take minutes, so a few million are drawn and repeated."""
    model = random_model(shape, "meta", torch.bfloat16)
    model.config.save_pretrained(folder)
    write_tokenizer(folder)
    header, size = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [size, size + weight.nbytes]}
        size += weight.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    drawn = (torch.randn(DRAWN_WEIGHTS) * model.config.initializer_range).bfloat16()

    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for weight in model.parameters():
            is_norm = weight.ndim == 1
            piece = torch.ones(weight.shape, dtype=weight.dtype) if is_norm else drawn[random.randrange(len(drawn)) :]
            left = weight.numel()
            while left > 0:
                file.write(piece[:left].view(torch.int16).numpy())
                left -= len(piece)
                piece = drawn


def write_rows(case: Case, file: Path, steps: int = STEPS) -> Path:
    with file.open("w") as rows:
        for step in range(steps):
            for row in rows_for(case, step):
                print(json.dumps(row._asdict()), file=rows)
    return file


def wait_for_turn() -> None:
    print(READY, time.monotonic(), flush=True)
    input()


def train_in_turn(overrides: list[str]) -> None:
    """Runs `sapwood train`, which waits for its turn between the start-up check and loading the weights."""
    from sapwood._cli.app import main
    from sapwood._training import runner

    proven = runner.proven

    def prove_and_wait(*arguments: object) -> object:
        plan = proven(*arguments)
        wait_for_turn()
        return plan

    sys.argv[1:] = ["train", *overrides]
    never_saves = mock.patch("sapwood._commands.train.room_needed", return_value=0)
    with mock.patch.object(runner, "proven", prove_and_wait), never_saves:
        main()


def peer_in_turn(case: Case, device: str, metrics: str) -> None:
    """Compiles the peer's blocks, trains it when its turn comes, and logs each step under Sapwood's keys."""
    list(peer_steps(case, device, WARM_UP, **FOR_COMPILING))
    gc.collect()
    torch.cuda.empty_cache()
    wait_for_turn()

    tokens_by_step = [sum(row_lengths(case, step)) for step in range(WARM_UP + TIMED)]
    started = time.perf_counter()
    for _, tokens in zip(peer_steps(case, device, len(tokens_by_step)), tokens_by_step, strict=True):
        torch.get_device_module(device).synchronize()
        entry = {
            "tokens_per_second_per_device": tokens / (time.perf_counter() - started),
            "peak_memory_bytes": torch.cuda.max_memory_reserved() if device == "cuda" else None,
        }
        with open(metrics, "a") as file:
            print(json.dumps(entry), file=file)
        started = time.perf_counter()


class Failed(Exception):
    """A process gave no figure."""


class OutOfTime(Exception):
    pass


def calling(function: Callable[..., None], *arguments: object) -> list[str]:
    """A command that calls a function of this module. This process must hold none of the GPU's memory."""
    name = function.__name__
    return [sys.executable, "-c", f"from bench.gpu import Case, {name}; {name}(*{arguments!r})"]


def read_steps(metrics: Path) -> list[dict]:
    """Without a last line that is still being written."""
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line) for line in lines]


def as_typed(value: object) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value)


def train_command(case: Case, device: str, model: Path, folder: Path) -> list[str]:
    """The run's rows, token store and output all go into the folder."""
    rows = write_rows(case, folder / "rows.jsonl")
    places = {"model": model, "data.train": rows, "data.cache": folder / "cache", "output": folder / "run"}
    overrides = [f"{key}={as_typed(value)}" for key, value in (settings(case, device) | places).items()]
    return calling(train_in_turn, overrides)


class Process:
    """A case's process, which writes its log and its run into the folder."""

    def __init__(self, command: list[str], folder: Path, deadline: float) -> None:
        self._log = folder / "log"
        self._metrics = folder / "run" / "metrics.jsonl"
        self._deadline = deadline
        self._started = time.monotonic()
        with self._log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def printed(self) -> str:
        return self._log.read_text(errors="replace")

    def is_ready(self) -> bool:
        """Returns whether it is waiting for its turn, or has ended."""
        if time.monotonic() > self._deadline:
            raise OutOfTime
        return READY in self.printed or self._process.poll() is not None

    def take_turn(self) -> tuple[list[dict], float]:
        """Returns the timed steps, and the seconds to the end of the first step without the wait for the turn."""
        turn_started = time.monotonic()
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        self._wait_for(lambda: bool(read_steps(self._metrics)))
        waited = turn_started - float(re.findall(rf"{READY} (\S+)", self.printed)[0])
        seconds = time.monotonic() - self._started - waited
        self._wait_for(lambda: len(read_steps(self._metrics)) >= WARM_UP + TIMED)
        return read_steps(self._metrics)[WARM_UP : WARM_UP + TIMED], seconds

    def end(self) -> None:
        """Kills it and the compiler's workers. Asked to stop, a run would first write a checkpoint."""
        if not self._process.stdin.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._process.poll() is not None and not condition():
                status = f"failed with status {self._process.returncode}"
                raise Failed("\n    ".join([status, *self.printed.splitlines()[-12:]]))
            if time.monotonic() > self._deadline:
                raise OutOfTime
            time.sleep(POLL_SECONDS)


def start(cases: dict[str, Case], device: str, scratch: Path, stack: ExitStack) -> dict[str, Process]:
    """Returns each case's process once all are ready. They last as long as `stack`."""
    deadline = time.monotonic() + SECONDS
    at_once = min(max(psutil.cpu_count() // 2, 1), MOST_STARTING_AT_ONCE)
    processes: dict[str, Process] = {}
    for name, case in cases.items():
        while sum(not process.is_ready() for process in processes.values()) >= at_once:
            time.sleep(POLL_SECONDS)
        folder = scratch / name
        (folder / "run").mkdir(parents=True)
        if name.endswith("-peer"):
            command = calling(peer_in_turn, case, device, str(folder / "run" / "metrics.jsonl"))
        else:
            model = scratch / case.shape
            if not model.exists():
                write_model(case.shape, model)
            command = train_command(case, device, model, folder)
        processes[name] = Process(command, folder, deadline)
        stack.callback(processes[name].end)
    while not all(process.is_ready() for process in processes.values()):
        time.sleep(POLL_SECONDS)
    return processes


def describe(case: Case, timed: list[dict], seconds_to_start: float, printed: str) -> str:
    """With the plan's choices and the warnings, since a figure reached by a fallback isn't that of the case."""
    rates = [step["tokens_per_second_per_device"] for step in timed]
    figures = f"{statistics.median(rates):9,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})"
    if peak := timed[-1]["peak_memory_bytes"]:
        figures += f"  {peak / 2**30:.1f} GiB"
    figures += f"  first step after {seconds_to_start:.0f} s"
    if case.target:
        figures += f"  (target on an H100: {case.target})"
    notes = [line[:300] for line in printed.splitlines() if line.startswith("On ") or WARNING.search(line)]
    return "\n    ".join([figures, *dict.fromkeys(notes)])


def benchmark(cases: dict[str, Case], device: str, scratch: Path) -> bool:
    """Whether every case gave a figure."""
    left = list(cases)
    is_whole = True
    try:
        with ExitStack() as stack:
            for name, process in start(cases, device, scratch, stack).items():
                try:
                    report = describe(cases[name], *process.take_turn(), process.printed)
                except Failed as failure:
                    report = str(failure)
                    is_whole = False
                process.end()
                left.remove(name)
                print(f"{name:20}{report}", flush=True)
    except OutOfTime:
        print(f'The ten minutes are up. For the rest: make bench-gpu ARGS="{" ".join(left)}"')
        return False
    return is_whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, to check the benchmark itself")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; the cases are {', '.join(CASES)}")
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU. To check the benchmark itself on a CPU, give --rehearse.")

    # A case has its own process group, which only the clearing up here would end.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    cases = {name: shrunk(CASES[name]) if options.rehearse else CASES[name] for name in options.cases}
    hardware = "Rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}. The median of {TIMED} steps, after {WARM_UP}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="sapwood-bench-") as scratch:
        is_whole = benchmark(cases, "cpu" if options.rehearse else "cuda", Path(scratch))
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
