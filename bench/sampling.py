"""Times replies from Sapwood, transformers' `generate` and llama.cpp's server, each in a process of its own.

All get the same prompts as token ids, in fp32, and the time leaves loading out. Samples differ in length from one
program to the next, so the figure is the replies' own tokens for each second.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from bench.speed import run
from bench.workloads import MODEL, banking77, gsm8k


class Case(NamedTuple):
    all_rows: Callable[[], list[dict]]
    rows: int
    samples: int
    temperature: float
    most_tokens: int
    batch_sizes: tuple[int, ...]  # that transformers is tried at
    target: float


CASES = {
    "gsm8k": Case(gsm8k, 64, 8, 1.0, 128, (32, 64, 128, 256), 1.5),
    "banking77": Case(banking77, 256, 1, 0.0, 16, (4, 16, 32), 10),
}
SLOTS = 64


def prompts_of(case: Case) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), random.Random(0).sample(case.all_rows(), case.rows)
    return [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]


def timed(generate: Callable[[], int]) -> dict:
    start = time.perf_counter()
    tokens = generate()
    return {"tokens": tokens, "seconds": (seconds := time.perf_counter() - start), "rate": tokens / seconds}


def by_sapwood(case: Case, prompts: list[list[int]], whole: bool) -> dict:
    from sapwood._commands.model_files import ModelFiles
    from sapwood._commands.replying import Inference, Replying
    from sapwood._config.load import load
    from sapwood._generation.replies import Request

    sampling = {"temperature": case.temperature, "samples": case.samples}
    inference = Inference.here(
        files := ModelFiles(load([MODEL, "device=cpu", "precision=fp32", {"sampling": sampling}]))
    )
    generator = Replying(files).generator(inference.load(), inference.sampling())
    requests = [Request(prompt, case.most_tokens, row) for row, prompt in enumerate(prompts)]
    return timed(lambda: sum(len(reply.tokens) for reply in generator.replies(requests)))


def by_transformers(case: Case, prompts: list[list[int]], whole: bool) -> dict:
    """Sorted by length, so that there is little padding. Each size is tried on one batch of middling prompts."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows, end = sorted(prompts * case.samples, key=lambda prompt: (len(prompt), prompt)), model.config.eos_token_id
    how = {"do_sample": True, "temperature": case.temperature, "top_k": 0} if case.temperature else {"do_sample": False}
    torch.manual_seed(0)

    def generate(batch: list[list[int]]) -> int:
        ids = torch.tensor([[-1] * (len(batch[-1]) - len(prompt)) + prompt for prompt in batch])
        found = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=case.most_tokens, **how)
        return sum([*reply[:-1], end].index(end) + 1 for reply in found[:, ids.shape[1] :].tolist())

    def seconds_for_a_row(size: int) -> float:
        return timed(lambda: generate(rows[(len(rows) - size) // 2 :][:size]))["seconds"] / size

    tried = {size: seconds_for_a_row(size) for size in case.batch_sizes}
    size = min(tried, key=tried.__getitem__)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    batches = batches if whole else batches[len(batches) // 8 :: 4]
    return timed(lambda: sum(map(generate, batches))) | {"size": size, "tried": tried}


def by_llama_cpp(case: Case, prompts: list[list[int]], whole: bool) -> dict:
    """Its slots keep their last prompt, and take a prompt's samples as one request."""
    import sapwood

    prompts = prompts if whole else prompts[::4]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "rows.jsonl")).write_text('{"prompt": "a", "completion": "b"}\n')
        untrained = {
            "data.train": rows,
            "optimizer.lr": 0,
            "lora.rank": 1,
            "export.merge": False,
            "export.dtype": "fp32",
        }
        file = sapwood.export(
            sapwood.train(MODEL, untrained, output=f"{folder}/run")["output"], to=f"{folder}/m.gguf", format="gguf"
        )
        slots = SLOTS if case.samples > 1 else 8  # each slot computes a shared prefix for itself
        options = [
            "-np",
            slots,
            "-c",
            slots * (max(map(len, prompts)) + case.most_tokens + 8),
            "-t",
            torch.get_num_threads(),
        ]
        command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", 0, "--cache-ram", 0, *options]
        with (log := Path(folder, "log")).open("w") as output:
            server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        try:
            while not (listening := re.search(r"listening on (http://\S+)\s", log.read_text(errors="replace"))):
                assert server.poll() is None, log.read_text()[-2000:]
                time.sleep(0.1)

            def ask(prompt: list[int]) -> int:
                body = {"prompt": prompt, "n_predict": case.most_tokens, "n_cmpl": case.samples}
                body |= {"temperature": case.temperature, "samplers": ["temperature"]}
                found = json.load(opener.open(f"{listening[1]}/completion", json.dumps(body).encode()))
                return sum(one["tokens_predicted"] for one in (found if isinstance(found, list) else [found]))

            with ThreadPoolExecutor(slots // case.samples) as clients:
                return timed(lambda: sum(clients.map(ask, prompts)))
        finally:
            server.kill()


PROGRAMS = {"sapwood": by_sapwood, "transformers": by_transformers, "llama.cpp": by_llama_cpp}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--whole", action="store_true", help="time the peers on all the rows, not on a quarter")
    parser.add_argument("--only", choices=PROGRAMS, help="run one program here, and print its figures as JSON")
    arguments = parser.parse_args()
    if arguments.only:
        case = CASES[arguments.cases[0]]
        print(json.dumps(PROGRAMS[arguments.only](case, prompts_of(case), arguments.whole)))
        return
    print("| Case | Sapwood | transformers | llama.cpp | Times transformers | Target |\n|---|---|---|---|---|---|")
    for name in arguments.cases:
        programs = [program for program in PROGRAMS if program != "llama.cpp" or shutil.which("llama-server")]
        options = ["--whole"] * arguments.whole
        found = {
            one: json.loads(run("bench.sampling", name, "--only", one, *options).splitlines()[-1]) for one in programs
        }
        rates = " | ".join(f"{found[one]['rate']:,.1f}" if one in found else "" for one in PROGRAMS)
        ratio = found["sapwood"]["rate"] / found["transformers"]["rate"]
        print(f"| {name} | {rates} | {ratio:.2f} | {CASES[name].target} |", flush=True)
        print(found, file=sys.stderr)


if __name__ == "__main__":
    main()
