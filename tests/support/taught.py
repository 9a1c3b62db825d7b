"""A tiny model that has really learnt a task, so that a fault in its export changes its answers."""

import itertools
import json
import random

import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood

SYSTEM = "the old oak grows"
WIDTHS = {"hidden_size": 64, "intermediate_size": 64}  # which divide into the quantizations' blocks


def rows():
    """Returns rows to train on and rows to hold out. The answer to two words is the second."""
    pairs = list(itertools.product(tiny.WORDS[:8], repeat=2))
    random.Random(0).shuffle(pairs)
    examples = [{"prompt": f"{first} {second}", "response": second} for first, second in pairs]
    return examples[:44], examples[44:]


def train(models, folder, **changes):
    training, held_out = rows()
    settings = {
        "model": str(models("llama", **WIDTHS)),
        "data.train": str(tiny.write_jsonl(folder / "train.jsonl", training)),
        "data.eval": str(tiny.write_jsonl(folder / "test.jsonl", held_out)),
        "data.system": SYSTEM,
        "steps": 70,
        "optimizer.lr": 4e-3,
        "precision": "fp32",
        "device": "cpu",
        "output": str(folder / "run"),
    }
    sapwood.train(settings | changes)
    return folder / "run"


@torch.no_grad()
def plain_results(folder, system=SYSTEM):
    """Returns transformers' greedy reply to each held-out row, and the summed loss and length of the expected one."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    results = []
    for row in rows()[1]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(row["response"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum").item()
        generated = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        results.append((tokenizer.decode(generated).partition("<|im_end|>")[0].strip(), loss, len(reply)))
    return results


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))
