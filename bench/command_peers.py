"""Each command's job as a short script on transformers and PEFT: python -m bench.command_peers JOB FOLDER.

Each job imports only what it needs, since the imports are much of what is timed.
"""

import json
import sys
from pathlib import Path

from bench.workloads import HELD_OUT_MODEL, RANK

MAX_NEW_TOKENS = 32
STEP_EXAMPLES = 16
MICROBATCH = 8
GENERATION_BATCH = 32
PROMPT = "Write a long story about a lighthouse."


def rows_of(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(HELD_OUT_MODEL, local_files_only=True, padding_side="left")


def load_base():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(HELD_OUT_MODEL, local_files_only=True, dtype="bfloat16")


def load_tuned(folder: Path):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_base(), folder / "run/adapter").merge_and_unload()


def labelled(rows: list[dict], tokenizer) -> list[tuple[list[int], list[int]]]:
    """Returns each row's tokens and labels."""
    prompts = tokenizer.apply_chat_template([row["prompt"] for row in rows], add_generation_prompt=True)
    chats = tokenizer.apply_chat_template([row["prompt"] + row["completion"] for row in rows])
    pairs = zip(prompts["input_ids"], chats["input_ids"], strict=True)
    return [(ids, [-100] * len(prompt) + ids[len(prompt) :]) for prompt, ids in pairs]


def losses(model, examples: list[tuple[list[int], list[int]]]):
    """Yields the loss of each microbatch. The examples are sorted by length, so that little is padding."""
    from torch import tensor
    from torch.nn.utils.rnn import pad_sequence

    examples = sorted(examples, key=lambda example: len(example[0]))
    targets = sum(label != -100 for _, labels in examples for label in labels)
    for start in range(0, len(examples), MICROBATCH):
        ids, labels = zip(*examples[start : start + MICROBATCH], strict=True)
        ids = pad_sequence(list(map(tensor, ids)), batch_first=True)
        labels = pad_sequence(list(map(tensor, labels)), batch_first=True, padding_value=-100)
        yield model(input_ids=ids, labels=labels, num_items_in_batch=targets, use_cache=False).loss


def replies(model, tokenizer, prompts: list[list[dict]], max_new_tokens: int = MAX_NEW_TOKENS) -> list[str]:
    prompts = sorted(prompts, key=lambda prompt: len(prompt[-1]["content"]))
    texts = []
    for start in range(0, len(prompts), GENERATION_BATCH):
        batch = prompts[start : start + GENERATION_BATCH]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        texts += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return texts


def data(folder: Path) -> None:
    labelled(rows_of(folder / "corpus.jsonl"), load_tokenizer())


def train(folder: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model

    examples = labelled(rows_of(folder / "train.jsonl"), load_tokenizer())
    model = get_peft_model(load_base(), LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-3, fused=True)
    for start in range(0, len(examples), STEP_EXAMPLES):
        with torch.autocast("cpu", torch.bfloat16):
            for loss in losses(model, examples[start : start + STEP_EXAMPLES]):
                loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "peer/adapter")
    model.merge_and_unload().save_pretrained(folder / "peer/model")


def evaluate(folder: Path) -> None:
    import torch

    rows = rows_of(folder / "eval.jsonl")
    tokenizer = load_tokenizer()
    model = load_tuned(folder)
    with torch.no_grad():
        print(sum(losses(model, labelled(rows, tokenizer))))
    print(replies(model, tokenizer, [row["prompt"] for row in rows]))


def predict(folder: Path) -> None:
    prompts = [row["prompt"] for row in rows_of(folder / "eval.jsonl")]
    print(replies(load_tuned(folder), load_tokenizer(), prompts))


def chat(folder: Path) -> None:
    max_new_tokens = len(rows_of(folder / "eval.jsonl"))
    print(replies(load_base(), load_tokenizer(), [[{"role": "user", "content": PROMPT}]], max_new_tokens))


def export(folder: Path) -> None:
    load_tuned(folder).save_pretrained(folder / "peer/exported")
    load_tokenizer().save_pretrained(folder / "peer/exported")


def start(_: Path) -> None:
    """Loads the tokenizer, and PyTorch with it. That is the floor of a command that has no peer."""
    load_tokenizer()


if __name__ == "__main__":
    job, folder = sys.argv[1:]
    globals()[job](Path(folder))
