"""Times `sampling.speculate=auto` against `false` on a CPU in fp32, by turns, and checks that the replies are equal.

"Quoted" is the share of the replies' runs of four tokens that their prompts also have.
"""

import argparse
import random
import time
from dataclasses import replace
from typing import NamedTuple

from bench.turns import Ratio, processor
from bench.workloads import MODEL, gsm8k
from sapwood._config.load import load
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Request
from sapwood._kernels.sampling import Distribution
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles

_RUN_LENGTH = 4


class Case(NamedTuple):
    asks_for_a_copy: bool
    rows: int  # that are decoded together
    temperature: float
    max_new_tokens: int


CASES = {
    "quoting": Case(True, 1, 0.0, 128),
    "gsm8k-1": Case(False, 1, 1.0, 96),
    "gsm8k-16": Case(False, 16, 1.0, 48),
}


def copying_chat(example: str, passage: str) -> list[dict]:
    """Returns a chat that asks for a passage again. So small a model needs to be shown an example."""
    ask = "Repeat this text exactly.\n\n{}".format
    return [
        {"role": "user", "content": ask(example)},
        {"role": "assistant", "content": example},
        {"role": "user", "content": ask(passage)},
    ]


def prompts_of(case: Case, rounds: int) -> list[list[int]]:
    from transformers import AutoTokenizer

    chats = [row["prompt"] for row in random.Random(0).sample(gsm8k(), rounds * case.rows)]
    if case.asks_for_a_copy:
        chats = [copying_chat("Tom has two cats. How many legs do they have?", chat[-1]["content"]) for chat in chats]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


def generator_with(speculate: object) -> Generator:
    files = ModelFiles(load([MODEL, "device=cpu", "precision=fp32", {"sampling.speculate": speculate}]))
    return GenerationSetup(files).generator(InferenceSetup.here(files).engine())


def runs_in(tokens: list[int]) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + _RUN_LENGTH]) for start in range(len(tokens) - _RUN_LENGTH + 1)]


def compare(name: str, generators: list[Generator], rounds: int) -> None:
    """Prints a row of the table. The first generator drafts. One more round comes first, to warm up."""
    case = CASES[name]
    prompts = prompts_of(case, rounds + 1)
    params = replace(generators[0].params, distribution=Distribution(case.temperature))
    seconds: list[list[float]] = [[], []]
    is_quoted: list[bool] = []
    tokens = 0
    for generator in generators:
        generator.engine.clear()
    for number in range(rounds + 1):
        rows = range(number * case.rows, (number + 1) * case.rows)
        requests = [Request(prompts[row], case.max_new_tokens, row) for row in rows]
        replies = {}
        for side in (0, 1) if number % 2 else (1, 0):
            began = time.perf_counter()
            replies[side] = [reply.tokens for reply in replace(generators[side], params=params).replies(requests)]
            if number:
                seconds[side].append(time.perf_counter() - began)
        assert replies[0] == replies[1]
        if number:
            tokens += sum(map(len, replies[0]))
            for request, reply in zip(requests, replies[0], strict=True):
                prompt_runs = set(runs_in(request.prompt))
                is_quoted += [run in prompt_runs for run in runs_in(reply)]
    ratios = [plain / drafted for drafted, plain in zip(*seconds, strict=True)]
    ratio = Ratio(ratios, of_totals=sum(seconds[1]) / sum(seconds[0]))
    speeds = " | ".join(f"{tokens / sum(side):,.1f}" for side in seconds)
    print(f"| {name} | {sum(is_quoted) / len(is_quoted):.0%} | {speeds} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    generators = [generator_with("auto"), generator_with(False)]
    print(processor(), "| Case | Quoted | Drafting, tokens/s | Without | Ratio |", "|---" * 5 + "|", sep="\n")
    for name in options.cases:
        compare(name, generators, options.rounds)


if __name__ == "__main__":
    main()
