"""Times replies from Sapwood beside transformers' `generate` or llama.cpp's server, which give them in turn.

All get the same prompts as token ids, in fp32, and new ones in each round. Samples differ in length from one program to
the next, so the figure is the replies' own tokens for each second, prefilling included.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
import timeit
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from bench.turns import Contestant, Ratio, duel_of, processor, wait_for_turn
from bench.workloads import MODEL, banking77, gsm8k

Prompts = list[list[int]]
Replier = Callable[[Prompts], int]  # gives the number of tokens in the replies


class Case(NamedTuple):
    all_rows: Callable[[], list[dict]]
    rows: int  # in a round
    samples: int
    temperature: float
    max_new_tokens: int
    batch_sizes: tuple[int, ...]  # that transformers is tried at
    slots: int  # llama.cpp's; each computes a shared prefix for itself


CASES = {
    "gsm8k": Case(gsm8k, 8, 8, 1.0, 64, (32, 64), 64),
    "banking77": Case(banking77, 32, 1, 0.0, 16, (4, 16, 32), 8),
}


def prompts_of(case: Case, rounds: int) -> Prompts:
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), random.Random(0).sample(case.all_rows(), rounds * case.rows)
    return [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]


def by_sapwood(case: Case, _: Prompts, __: Path) -> Replier:
    from sapwood._config.load import load
    from sapwood._inference.replies import Request
    from sapwood._setup.generation import GenerationSetup
    from sapwood._setup.inference import InferenceSetup
    from sapwood._setup.model_files import ModelFiles

    sampling = {"temperature": case.temperature, "samples": case.samples}
    files = ModelFiles(load([MODEL, "device=cpu", "precision=fp32", {"sampling": sampling}]))
    inference = InferenceSetup.here(files)
    generator = GenerationSetup(files).generator(inference.engine())

    def reply(prompts: Prompts) -> int:
        requests = [Request(prompt, case.max_new_tokens, row) for row, prompt in enumerate(prompts)]
        return sum(len(one.tokens) for one in generator.replies(requests))

    return reply


def by_transformers(case: Case, all_prompts: Prompts, _: Path) -> Replier:
    """Sorted by length, so that there is little padding. Each size is tried on one batch."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    how = {"do_sample": True, "temperature": case.temperature, "top_k": 0} if case.temperature else {"do_sample": False}
    end = model.config.eos_token_id
    torch.manual_seed(0)

    def in_order(prompts: Prompts) -> Prompts:
        return sorted(prompts * case.samples, key=lambda prompt: (len(prompt), prompt))

    def generate(batch: Prompts) -> int:
        ids = torch.tensor([[-1] * (len(batch[-1]) - len(prompt)) + prompt for prompt in batch])
        found = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=case.max_new_tokens, **how)
        return sum([*reply[:-1], end].index(end) + 1 for reply in found[:, ids.shape[1] :].tolist())

    def seconds_for_a_row(size: int) -> float:
        rows = in_order(all_prompts[: case.rows])
        return timeit.timeit(lambda: generate(rows[(len(rows) - size) // 2 :][:size]), number=1) / size

    size = min(case.batch_sizes, key=seconds_for_a_row)

    def reply(prompts: Prompts) -> int:
        rows = in_order(prompts)
        return sum(generate(rows[start : start + size]) for start in range(0, len(rows), size))

    return reply


def start_llama_server(model: str, folder: Path, options: list[object]) -> str:
    """Exports a model to GGUF in fp32, starts llama.cpp's server on it, and returns its URL. The referee ends it."""
    import sapwood

    (rows := folder / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    untrained = {"data.train": rows, "optimizer.lr": 0, "lora.rank": 1, "export": {"merge": False, "dtype": "fp32"}}
    run = sapwood.train(model, untrained, output=folder / "run")["output"]
    file = sapwood.export(run, to=folder / "model.gguf", format="gguf")
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", 0, "-t", torch.get_num_threads(), *options]
    with (log := folder / "log").open("w") as output:
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    while not (listening := re.search(r"listening on (http://\S+)\s", log.read_text(errors="replace"))):
        assert server.poll() is None, log.read_text()[-2000:]
        time.sleep(0.1)
    return listening[1]


def by_llama_cpp(case: Case, all_prompts: Prompts, folder: Path) -> Replier:
    """Its slots keep their last prompt, and take a prompt's samples as one request."""
    context = case.slots * (max(map(len, all_prompts)) + case.max_new_tokens + 8)
    url = start_llama_server(MODEL, folder, ["-np", case.slots, "-c", context, "--cache-ram", 0])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: list[int]) -> int:
        body = {"prompt": prompt, "n_predict": case.max_new_tokens, "n_cmpl": case.samples}
        body |= {"temperature": case.temperature, "samplers": ["temperature"]}
        found = json.load(opener.open(f"{url}/completion", json.dumps(body).encode()))
        return sum(one["tokens_predicted"] for one in (found if isinstance(found, list) else [found]))

    clients = ThreadPoolExecutor(case.slots // case.samples)
    return lambda prompts: sum(clients.map(ask, prompts))


PROGRAMS = {"sapwood": by_sapwood, "transformers": by_transformers, "llama.cpp": by_llama_cpp}


def take_part(program: str, name: str, steps: int, folder: Path) -> None:
    case = CASES[name]
    prompts = prompts_of(case, steps)
    reply = PROGRAMS[program](case, prompts, folder)
    wait_for_turn()
    for start in range(0, len(prompts), case.rows):
        wait_for_turn(tokens=reply(prompts[start : start + case.rows]))


def rates(one: Contestant) -> list[float]:
    return [facts["tokens"] / seconds for facts, seconds in zip(one.facts, one.seconds, strict=True)]


def compare(name: str, peer: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _, ours, theirs = duel_of("bench.sampling:take_part", name, peer, rounds, folder)
    ratio = Ratio([our / their for our, their in zip(rates(ours), rates(theirs), strict=True)])
    speeds = (f"{sum(facts['tokens'] for facts in one.facts) / sum(one.seconds):,.1f}" for one in (ours, theirs))
    print(f"| {name} | {peer} | {' | '.join(speeds)} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peer", choices=list(PROGRAMS)[1:], default="transformers")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(processor(), "| Case | Peer | Sapwood, tokens/s | The peer | Ratio |", "|---" * 5 + "|", sep="\n")
    for name in options.cases:
        compare(name, options.peer, options.rounds)


if __name__ == "__main__":
    main()
