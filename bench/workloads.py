"""The rows that every trainer is timed on, from the sample data that SAPWOOD_SAMPLES points at."""

import csv
import json
import os
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # nothing is tuned on it
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}  # of 512 by 512 pixels, which become 64 tokens
RANK = 16
EPOCH_STEPS = 8  # of a workload that has epochs
WITH_UNSLOTH = ("unsloth", "plain", "trl")  # which on a CPU takes only text
WINDOW = 2048
SMALL = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
# Qwen3.5-0.8B at half its width and two thirds of its depth; and a Qwen3-MoE of about the same size.
QWEN3_5 = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "tie_word_embeddings": True}
QWEN3_5 |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
EXPERTS = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "tie_word_embeddings": True}
# Qwen4 in the same shape, with its four residual streams and its indexer in their usual proportions.
QWEN4 = QWEN3_5 | {"num_hidden_layers": 12, "hc_lowrank": 80, "indexer_n_heads": 4}


def sample(name: str) -> Path:
    if not os.environ.get("SAPWOOD_SAMPLES"):
        sys.exit("Set SAPWOOD_SAMPLES to the folder of sample data; docs/performance.md lists the files.")
    return Path(os.environ["SAPWOOD_SAMPLES"], "data", name)


def peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _turn(role: str, content: str | list) -> list[dict]:
    return [{"role": role, "content": content}]


def gsm8k() -> list[dict]:
    rows = map(json.loads, sample("gsm8k_train_head.jsonl").read_text().splitlines())
    return [{"prompt": _turn("user", row["question"]), "completion": _turn("assistant", row["answer"])} for row in rows]


def banking77() -> list[dict]:
    with sample("banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = ", ".join(dict.fromkeys(row["category"] for row in rows))
    system = _turn("system", f"Classify the customer's message. Answer with one of: {labels}")
    return [
        {"prompt": system + _turn("user", row["text"]), "completion": _turn("assistant", row["category"])}
        for row in rows
    ]


def _instruction(row: dict) -> list[dict]:
    return _turn("user", "\n\n".join(filter(None, (row["instruction"], row["input"]))))


def instructions() -> list[dict]:
    rows = json.loads(sample("rasbt_instruction.json").read_text())
    return [{"prompt": _instruction(row), "completion": _turn("assistant", row["output"])} for row in rows]


def preferences() -> list[dict]:
    return [
        {"prompt": _instruction(row)} | {side: _turn("assistant", row[side]) for side in ("chosen", "rejected")}
        for row in json.loads(sample("rasbt_preference.json").read_text())
        if row["chosen"] != row["rejected"]
    ]


def shakespeare() -> list[dict]:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.encode(sample("tinyshakespeare.txt").read_text()).ids
    return [{"input_ids": ids[end - WINDOW : end]} for end in range(WINDOW, len(ids), WINDOW)]


def digits(questions: int) -> list[dict]:
    """scikit-learn's handwritten digits, with an image's questions side by side."""
    from PIL import Image
    from sklearn.datasets import load_digits

    (folder := Path("build/bench/digits").absolute()).mkdir(parents=True, exist_ok=True)
    rows, (images, labels) = [], load_digits(return_X_y=True)
    for number, (pixels, digit) in enumerate(zip(images[:100], labels, strict=False)):
        Image.fromarray((255 - pixels.reshape(8, 8) * 15).astype("uint8")).save(file := folder / f"{number}.png")
        asked = {
            "Which digit is written here?": f"The image shows a handwritten {digit}.",
            "Is this digit even or odd?": f"It is a {digit}, which is {'odd' if digit % 2 else 'even'}.",
            "Which number comes after this one?": f"The number after {digit} is {digit + 1}.",
            "What is the square of this number?": f"{digit} times {digit} is {digit * digit}.",
        }
        for question, answer in list(asked.items())[:questions]:
            prompt = _turn("user", [{"type": "image"}, {"type": "text", "text": question}])
            completion = _turn("assistant", [{"type": "text", "text": answer}])
            rows.append({"prompt": prompt, "completion": completion, "images": [str(file)]})
    return rows


@dataclass(frozen=True)
class Workload:
    all_rows: Callable[[], list[dict]]
    lora: bool
    examples: int = 16  # in a step
    peers: tuple[str, ...] = ("plain", "trl")
    model: str = MODEL
    shape: dict | None = None  # what a model that starts from random weights changes in MODEL's config
    family: str | None = None  # or in this family's defaults; it then has MODEL's tokenizer alone
    epochs: int = 0  # of EPOCH_STEPS each, which are timed as a whole; without them, no row is met twice

    @property
    def sees(self) -> bool:
        """Whether the rows have images. The vision tower is frozen."""
        return self.model == SEEING_MODEL

    @property
    def may_go_unpadded(self) -> bool:
        """Where padding wastes much, and sequences in one row can't see each other, as they would in a recurrence."""
        return self.all_rows in (gsm8k, instructions) and self.family not in ("qwen3_5_text", "qwen4_text")

    @property
    def examples_tried(self) -> int:
        """In the search for a peer's microbatch."""
        return 8 if self.all_rows in (gsm8k, instructions, preferences) else 4

    def rows(self, steps: int) -> list[dict]:
        """The rows of that many steps. Epochs begin after the first step, which warms up on rows of its own."""
        if self.epochs:
            rows = self.all_rows()
            epoch = rows[self.examples : (1 + EPOCH_STEPS) * self.examples]
            return list(islice(chain(rows[: self.examples], cycle(epoch)), steps * self.examples))
        if self.sees:
            return self.all_rows()[: steps * self.examples]
        return random.Random(0).sample(self.all_rows(), steps * self.examples)

    def settings(self, folder: Path, steps: int) -> list[str]:
        """Sapwood's, for a run in `folder` on rows that this writes there."""
        (rows := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows(steps)))
        settings = [
            f"model={self.family or self.model}",
            f"data.train={rows}",
            "data.shuffle=false",
            f"batch.examples={self.examples}",
        ]
        settings += [f"lora.rank={RANK}", "export.merge=false"] if self.lora else []
        settings += ["init=random", f"model_config={json.dumps(self.shape)}"] if self.shape else []
        settings += [f"tokenizer={MODEL}", "load_balance=0"] if self.family else []
        settings += [f"vision.processor={json.dumps(ONE_TILE)}"] if self.sees else []
        settings += [f"data.cache={folder}/cache"] if self.sees else []  # so that no image's features are cached yet
        return [*settings, "device=cpu", f"output={folder}/run"]


WORKLOADS = {
    "gsm8k-lora": Workload(gsm8k, lora=True, peers=WITH_UNSLOTH),
    "gsm8k-full": Workload(gsm8k, lora=False, peers=WITH_UNSLOTH),
    "banking77": Workload(banking77, lora=True, peers=WITH_UNSLOTH),
    "held-out": Workload(instructions, lora=True, peers=WITH_UNSLOTH, model=HELD_OUT_MODEL),
    "pretraining": Workload(shakespeare, lora=False, examples=4, shape=SMALL),
    "dpo": Workload(preferences, lora=True, peers=("trl-dpo",)),
    "qwen3.5-gsm8k": Workload(gsm8k, lora=True, shape=QWEN3_5, family="qwen3_5_text"),
    "qwen3.5-banking77": Workload(banking77, lora=True, shape=QWEN3_5, family="qwen3_5_text"),
    "qwen4-gsm8k": Workload(gsm8k, lora=True, shape=QWEN4, family="qwen4_text"),
    "qwen4-banking77": Workload(banking77, lora=True, shape=QWEN4, family="qwen4_text"),
    "experts-lora": Workload(gsm8k, lora=True, shape=EXPERTS, family="qwen3_moe"),
    "experts-full": Workload(gsm8k, lora=False, shape=EXPERTS, family="qwen3_moe"),
    "images-1": Workload(partial(digits, 1), lora=True, examples=2, model=SEEING_MODEL),
    "images-1-epochs": Workload(partial(digits, 1), lora=True, examples=2, model=SEEING_MODEL, epochs=3),
    "images-4": Workload(partial(digits, 4), lora=True, examples=8, model=SEEING_MODEL),
}
