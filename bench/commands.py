"""Times each command and each Python function from start to end, on a small input and on one ten times as large.

Each stands beside a script that does the same job on transformers and PEFT, or else beside the start of such a script.
The model and the data are ones that nothing was tuned on.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from openai import OpenAI

import sapwood
from bench.command_peers import MAX_NEW_TOKENS, PROMPT, rows_of
from bench.speed import run
from bench.workloads import HELD_OUT_MODEL, RANK, sample

SMALL_ROWS = 16
CORPUS_FACTOR = 200  # `data` and `plan` get this many times the rows, since they run no model
CLIENTS = 16


@dataclass(frozen=True)
class Job:
    command: str
    peer: str  # a function of bench.command_peers
    arguments: list[str]
    options: dict[str, str] = field(default_factory=dict)  # `--name value` in a shell, and keywords in Python


def write_rows(folder: Path, count: int) -> None:
    """Writes WikiSQL's questions and queries as chats: `count` to train on, as many held out, and a corpus."""
    texts = [row["text"].partition("\nA: ") for row in rows_of(sample("wikisql_text_train.jsonl"))]

    def write(name: str, first: int, length: int) -> None:
        with (folder / name).open("w") as file:
            for number, (question, _, query) in enumerate(islice(cycle(texts), first, first + length)):
                row = {"prompt": [{"role": "user", "content": f"{number}. {question}"}]}
                print(json.dumps(row | {"completion": [{"role": "assistant", "content": query}]}), file=file)

    write("train.jsonl", 0, count)
    write("eval.jsonl", len(texts) // 2, count)
    write("corpus.jsonl", 0, count * CORPUS_FACTOR)


def jobs(folder: Path, rows: int) -> dict[str, Job]:
    """Returns the jobs in an order in which they can be done. Those after `train` use its run."""
    training = [HELD_OUT_MODEL, f"lora.rank={RANK}", "device=cpu"]
    corpus = [*training, f"data.train={folder}/corpus.jsonl", f"data.cache={folder}/made/cache"]
    training.append(f"data.train={folder}/train.jsonl")
    trained = f"{folder}/run"
    held_out = f"{folder}/eval.jsonl"
    short = f"sampling.max_new_tokens={MAX_NEW_TOKENS}"
    gguf = {"to": f"{folder}/made/model.gguf", "format": "gguf", "quantize": "f16"}
    return {
        "data": Job("data", "data", corpus),
        "plan": Job("plan", "data", corpus),
        "verify": Job("verify", "start", training),
        "train": Job("train", "train", [*training, f"output={trained}"]),
        "eval": Job("eval", "evaluate", [trained, f"data.eval={held_out}", short]),
        "predict": Job("predict", "predict", [trained, short], {"input": held_out, "to": f"{folder}/made/a.jsonl"}),
        "chat": Job("chat", "chat", [HELD_OUT_MODEL, f"sampling.max_new_tokens={rows}"], {"prompt": PROMPT}),
        "export": Job("export", "export", [trained], {"to": f"{folder}/made/model"}),
        "gguf": Job("export", "export", [trained], gguf),
        "report": Job("report", "start", [trained], {"to": f"{folder}/made/report.html"}),
        "import": Job("import", "start", [str(sample("../configs/torchtune_1B_lora.yaml"))]),
    }


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_a_shell(job: Job) -> None:
    options = [f"--{name}={value}" for name, value in job.options.items()]
    run("sapwood", job.command, *job.arguments, *options)


def in_python(job: Job) -> None:
    """Calls the function in this process, which has done its imports by the second job, as a notebook's has."""
    if job.command == "import":
        sapwood.import_config(*job.arguments)
    elif job.command == "report":
        sapwood.report(*job.arguments, **job.options)
    else:
        getattr(sapwood, job.command)(*job.arguments, "log.quiet=true", **job.options)


def serve(folder: Path) -> None:
    """Starts the server, has it answer the held-out rows for several clients, and stops it."""
    command = [sys.executable, "-m", "sapwood", "serve", f"{folder}/run", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            client = OpenAI(base_url=server.stdout.readline().strip(), api_key="unused")
            ask = partial(client.chat.completions.create, model="run", max_tokens=MAX_NEW_TOKENS, temperature=0)
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(lambda row: ask(messages=row["prompt"]), rows_of(folder / "eval.jsonl")))
        finally:
            server.terminate()


def load(folder: Path) -> None:
    model = sapwood.load(f"{folder}/run", f"sampling.max_new_tokens={MAX_NEW_TOKENS}", "log.quiet=true")
    model.predict(folder / "eval.jsonl")


def compare(name: str, folder: Path, peer: str, ways: dict[str, Callable[[], None]]) -> None:
    """Prints the time of each way to do a job, and then the peer's. No way finds what an earlier one has made."""
    seconds = {}
    for way, work in ways.items():
        shutil.rmtree(folder / "made", ignore_errors=True)
        if name == "train":
            shutil.rmtree(folder / "run", ignore_errors=True)
        (folder / "made").mkdir()
        seconds[way] = seconds_of(work)
    theirs = seconds_of(partial(run, "bench.command_peers", peer, folder))
    ours = "; ".join(f"{way} {value:.1f} s" for way, value in seconds.items())
    print(f"  {name}: {ours}; {'the floor' if peer == 'start' else 'the peer'} {theirs:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="all by default; those that need a run need `train` too")
    parser.add_argument("--rows", type=int, nargs="+", default=[SMALL_ROWS, 10 * SMALL_ROWS])
    options = parser.parse_args()
    for rows in options.rows:
        print(f"{rows} rows", flush=True)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_rows(folder, rows)
            comparisons = {
                name: (job.peer, {"command": partial(in_a_shell, job), "function": partial(in_python, job)})
                for name, job in jobs(folder, rows).items()
            }
            comparisons["serve"] = ("predict", {"command": partial(serve, folder)})
            comparisons["load"] = ("predict", {"function": partial(load, folder)})
            for name in options.jobs or comparisons:
                compare(name, folder, *comparisons[name])


if __name__ == "__main__":
    main()
