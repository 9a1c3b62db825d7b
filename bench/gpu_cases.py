"""The cases of `make bench-gpu` and `make bench-counts`, and their rows: drawn tokens in the shape of real chats."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bench.shapes import SHAPES

BOS = 1
IGNORED = -100  # the label of a token that isn't trained on
# These were counted on GSM8K with SmolLM2's tokenizer and chat template.
TEMPLATE_BEFORE_QUESTION = 24  # with the BOS and the default system prompt
TEMPLATE_BEFORE_ANSWER = 6
MEDIAN_QUESTION = 56
MEDIAN_ANSWER = 112
LOG_DEVIATION = 0.4  # of either length
MAX_GSM8K_LENGTH = 640


@dataclass(frozen=True)
class Case:
    shape: str
    length: int | None  # of every row, or None for GSM8K's lengths
    examples: int  # in a step
    lora: bool = True
    precision: str = "bf16"
    system_prompt: int = 0  # tokens, besides the template's
    share: bool = True
    target: str = ""

    @property
    def max_length(self) -> int:
        return self.length or MAX_GSM8K_LENGTH


LONG = Case("Llama-8B", 4096, 4)
GSM8K = Case("Llama-8B", None, 64)
ALL_WEIGHTS = Case("Llama-2.65B", 2048, 16, lora=False)
# Those that need the most memory stand last, when the fewest others are waiting on the GPU for their turns.
CASES = {
    "8b-gsm8k": replace(GSM8K, target="19,000"),
    "8b-gsm8k-peer": GSM8K,
    "8b-gsm8k-fp8": replace(GSM8K, precision="fp8", target="25,000"),
    "8b-lora": replace(LONG, target="19,000"),
    "8b-lora-peer": LONG,
    "8b-lora-fp8": replace(LONG, precision="fp8", target="25,000"),
    "8b-prompt": Case("Llama-8B", 1100, 64, system_prompt=976, target="6x unshared"),
    "8b-prompt-unshared": Case("Llama-8B", 1100, 16, system_prompt=976, share=False),
    "3b": replace(ALL_WEIGHTS, target="29,000"),
    "3b-peer": ALL_WEIGHTS,
    "3b-fp8": replace(ALL_WEIGHTS, precision="fp8", target="36,000"),
}


class Row(NamedTuple):
    input_ids: list[int]
    labels: list[int]


def shrunk(case: Case) -> Case:
    """Returns the case at a size that suits a CPU."""
    length = case.length and 64
    return replace(case, shape="small", length=length, system_prompt=case.system_prompt // 100, examples=2, target="")


def rows_for(case: Case, step: int, vocab_size: int | None = None) -> list[Row]:
    """Returns a step's rows. All start with a BOS and the same template, and only their answers are trained on."""
    vocab_size = vocab_size or SHAPES[case.shape]["vocab_size"]
    template = np.random.default_rng(0)
    before_question = [BOS, *template.integers(vocab_size, size=TEMPLATE_BEFORE_QUESTION - 1 + case.system_prompt)]
    before_answer = template.integers(vocab_size, size=TEMPLATE_BEFORE_ANSWER)
    room = case.max_length - len(before_question) - len(before_answer)

    generator = np.random.default_rng([1, step])
    rows = []
    for _ in range(case.examples):
        lengths = generator.lognormal(np.log([MEDIAN_QUESTION, MEDIAN_ANSWER]), LOG_DEVIATION).round().astype(int)
        question = generator.integers(vocab_size, size=min(lengths[0], room // 4))
        room_for_answer = room - len(question)
        answer_length = room_for_answer if case.length else min(lengths[1], room_for_answer)
        answer = generator.integers(vocab_size, size=answer_length).tolist()
        prompt = np.concatenate([before_question, question, before_answer]).tolist()
        rows.append(Row(prompt + answer, [IGNORED] * len(prompt) + answer))
    return rows


def row_lengths(case: Case, step: int) -> list[int]:
    return [len(row.input_ids) for row in rows_for(case, step)]
