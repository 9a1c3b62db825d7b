"""Measures `sapwood serve` over HTTP, on the loopback address and in fp32.

`chat` times clients that hold chats of several turns, by turns with llama.cpp's server. Replies differ in length from
one program to the other, so the figure is the replies' own tokens for each second, prefilling included.

`load` sends a tiny model many requests, with bad ones and clients that leave among them. It checks every reply against
`predict`'s, and shows the server's memory as it goes.
"""

import argparse
import http.client
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import torch

from bench.sampling import rates, start_llama_server
from bench.turns import Ratio, duel_of, processor, wait_for_turn
from bench.workloads import MODEL, gsm8k

SYSTEM = (
    "You are a patient tutor for children who are learning arithmetic. Read each problem with care, work through it "
    "one step at a time, and say which operation each step uses. Keep to short sentences, and end with the answer."
)
FOLLOW_UPS = ("Explain the first step more simply.", "How could I check that answer?", "Make up a problem like it.")
TOKENS_FOR_A_QUESTION = 256
WORDS = ("oak", "ash", "elm", "fir", "yew", "pine", "birch", "larch", "the", "grows", "near", "tall", "old", "root")
LOAD_REPLY_TOKENS = 12
BAD_FIELDS = ({"temperature": -1}, {"n": 10**6}, {"max_tokens": 10**9}, {"logit_bias": {"1": 5}}, {"stop": ["\ud800"]})


@contextmanager
def sapwood_server(model: str) -> Iterator[tuple[str, psutil.Process]]:
    """Yields the URL and the process of a server."""
    command = [sys.executable, "-m", "sapwood", "serve", model, "--port", "0", "device=cpu", "precision=fp32"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"SAPWOOD_API_KEY": ""}) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, "the server didn't start"
            yield url, server
        finally:
            server.terminate()


def send(url: str, body: dict) -> closing[http.client.HTTPConnection]:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)
    connection.request("POST", "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    return closing(connection)


def ask(url: str, body: dict) -> tuple[str, dict]:
    """Returns a chat completion's text and its usage."""
    if body["stream"]:
        body = body | {"stream_options": {"include_usage": True}}
    with send(url, body) as connection:
        response = connection.getresponse()
        content = response.read()
    assert response.status == 200, content
    if not body["stream"]:
        whole = json.loads(content)
        return whole["choices"][0]["message"]["content"], whole["usage"]
    chunks = [json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return text, chunks[-1]["usage"]


class Chats(NamedTuple):
    model: str
    clients: int
    turns: int
    max_tokens: int


def hold_a_chat(url: str, case: Chats, question: str) -> list[dict]:
    """Returns the usage of each turn."""
    messages = [{"role": "system", "content": SYSTEM}]
    usages = []
    for text in (question, *FOLLOW_UPS)[: case.turns]:
        messages.append({"role": "user", "content": text})
        reply, usage = ask(url, {"messages": messages, "max_tokens": case.max_tokens, "temperature": 0, "stream": True})
        messages.append({"role": "assistant", "content": reply})
        usages.append(usage)
    return usages


def take_part(program: str, case_in_json: str, steps: int, folder: Path) -> None:
    """In each step, every client holds one whole chat, on a question that is new."""
    case = Chats(*json.loads(case_in_json))
    rows = random.Random(0).sample(gsm8k(), steps * case.clients)
    questions = [row["prompt"][0]["content"] for row in rows]

    def take_steps(url: str) -> None:
        wait_for_turn()
        with ThreadPoolExecutor(case.clients) as clients:
            for step in range(steps):
                chats = clients.map(lambda question: hold_a_chat(url, case, question), questions[step::steps])
                usages = [usage for chat in chats for usage in chat]
                wait_for_turn(
                    tokens=sum(usage["completion_tokens"] for usage in usages),
                    prompt_tokens=sum(usage["prompt_tokens"] for usage in usages),
                    cached_tokens=sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
                )

    if program == "sapwood":
        with sapwood_server(case.model) as (url, _):
            take_steps(url)
    else:  # its prompt cache and its KV cache, which is in f16, are as it comes
        context = case.clients * (TOKENS_FOR_A_QUESTION + case.turns * (case.max_tokens + 32))
        take_steps(start_llama_server(case.model, folder, ["-np", case.clients, "-c", context]))


def chat(case: Chats, rounds: int) -> None:
    version = subprocess.run(["llama-server", "--version"], capture_output=True, text=True, check=True)
    print(f"{processor()}; llama-server {'; '.join((version.stdout + version.stderr).strip().splitlines())}")
    print(f"{case.clients} clients, {case.turns} turns of at most {case.max_tokens} tokens, streamed", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        _, ours, theirs = duel_of("bench.serving:take_part", json.dumps(case), "llama.cpp", rounds, folder)
    print("| Server | Reply tokens | Tokens/s | Prompt tokens | Of those, cached |", "|---" * 5 + "|", sep="\n")
    for name, side in ("Sapwood", ours), ("llama.cpp", theirs):
        totals = sum(map(Counter, side.facts), Counter())
        speed = totals["tokens"] / sum(side.seconds)
        cached = totals["cached_tokens"] / totals["prompt_tokens"]
        print(f"| {name} | {totals['tokens']:,} | {speed:,.1f} | {totals['prompt_tokens']:,} | {cached:.0%} |")
    print(Ratio([our / their for our, their in zip(rates(ours), rates(theirs), strict=True)]))


class LoadResult(NamedTuple):
    outcomes: Counter[str]
    memory: list[int]  # the server's resident bytes after each tenth of the requests


def tiny_model(folder: Path) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def play_a_client(url: str, number: int, messages: list[dict], expected: str) -> str:
    """Sends one request, which is bad for one number in ten, and abandoned for two. Returns what became of it."""
    body = {"messages": messages, "max_tokens": LOAD_REPLY_TOKENS, "stream": bool(number % 2)}
    if number % 10 == 0:
        with send(url, body | BAD_FIELDS[number // 10 % len(BAD_FIELDS)]) as connection:
            return "refused" if connection.getresponse().status == 400 else "wrong"
    if number % 10 in (1, 2):
        with send(url, body | {"max_tokens": 300, "n": 2}) as connection:
            if body["stream"]:
                connection.getresponse().close()
            else:
                time.sleep(number % 7 / 100)
        return "abandoned"
    reply, _ = ask(url, body)
    return "right" if reply == expected else "wrong"


def load(model: str, requests: int, clients: int) -> LoadResult:
    """Every prompt is new, so the prefix cache fills up and then has to evict."""
    import sapwood

    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(5, 80))) for _ in range(requests)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    settings = {"device": "cpu", "precision": "fp32", "sampling.max_new_tokens": LOAD_REPLY_TOKENS, "log.quiet": True}
    expected = [row["reply"] for row in sapwood.load(model, settings).predict(chats)]

    result = LoadResult(Counter(), [])
    with sapwood_server(model) as (url, server), ThreadPoolExecutor(clients) as pool:
        outcomes = pool.map(play_a_client, [url] * requests, range(requests), chats, expected)
        for done, outcome in enumerate(outcomes, 1):
            result.outcomes[outcome] += 1
            if done % max(requests // 10, 1) == 0:
                result.memory.append(server.memory_info().rss)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["chat", "load"], nargs="?", default="chat")
    parser.add_argument("--model", help="SmolLM2 for chat, and a tiny one with its tokenizer for load")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--turns", type=int, default=3, choices=range(1, len(FOLLOW_UPS) + 2))
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=5000)
    options = parser.parse_args()
    if options.case == "chat":
        chat(Chats(options.model or MODEL, options.clients, options.turns, options.max_tokens), options.rounds)
        return
    with tempfile.TemporaryDirectory() as folder:
        result = load(options.model or tiny_model(Path(folder)), options.requests, options.clients)
    print(", ".join(f"{count:,} {outcome}" for outcome, count in result.outcomes.most_common()))
    print("The server's memory after each tenth, in MiB:", *(f"{size / 2**20:,.0f}" for size in result.memory))
    sys.exit(bool(result.outcomes["wrong"]))


if __name__ == "__main__":
    main()
