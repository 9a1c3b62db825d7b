"""Whole models on variable-length flash attention, with plain CPU kernels for its two operations, against transformers.

`tests/parallel/test_layouts.py` takes the same kernels through the layouts.
"""

from dataclasses import replace
from functools import partial

import cpu_flash
import matrix
import numpy as np
import pytest
import tiny
import torch
from reference import assert_same, example, random_examples, their_gradient, theirs
from torch._dynamo.utils import counters

from sapwood._config.schema import Lora
from sapwood._data.batching.batches import Batch

pytestmark = pytest.mark.usefixtures("fresh_compiler")
OPTIONS = {key: values for key, values in matrix.OPTIONS.items() if key != "layout"} | {"backend": [None, "aot_eager"]}
USUAL = {"lora": {"rank": 3}, "tied": False, "share": True, "micro_tokens": 4096, "family": "qwen2", "backend": None}
QUICK_CASES = [USUAL | {"recompute": "selective", "backend": "aot_eager"}, USUAL | {"recompute": "full"}]
SLOW_CASES = [
    *matrix.every_pair(OPTIONS, cost=lambda case: 3 if case["backend"] else 1),
    *(USUAL | {"recompute": "none", "lora": None, "family": name} for name in ("gpt-oss", "deepseek-v3", "gemma4")),
]
WITH_GENERATED_CODE = USUAL | {"recompute": "selective", "backend": "inductor"}


def steps():
    """Returns a step of random trees, a step of groups under a long system prompt, and a step with one sequence."""
    generator = np.random.default_rng(0)

    def tokens(count):
        return generator.integers(0, tiny.VOCABULARY, count).tolist()

    system = tokens(130)
    prompts = [system + tokens(length) for length in (3, 20)]
    groups = [example(prompt + tokens(length)) for prompt in prompts for length in (1, 5, 9)]
    trees = random_examples(generator, 8, tiny.VOCABULARY)
    return [Batch(1, trees), Batch(2, groups), Batch(3, [example(tokens(7))])]


def case_name(case):
    return "-".join(map(str, case.values())).replace(" ", "")


@pytest.mark.parametrize(
    "case",
    [*tiny.slow_but(QUICK_CASES + SLOW_CASES, *QUICK_CASES), *tiny.wide(WITH_GENERATED_CODE)],
    ids=case_name,
)
def test_flash_attention_gives_transformers_gradient(models, monkeypatch, capsys, case):
    folder = models(case["family"], tie_word_embeddings=case["tied"])
    settings = {
        "model": folder,
        "precision": "fp32",
        "lora": case["lora"],
        "compile": bool(case["backend"]),
        "memory.recompute": case["recompute"],
        "data.max_length": 64,
        "batch": {"micro_tokens": case["micro_tokens"], "share_prefixes": case["share"]},
    }
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=case["backend"]))
    calls = []

    def forward(*arguments, **options):
        calls.append("forward")
        return cpu_flash.forward(*arguments, **options)

    def backward(*arguments, **options):
        calls.append("backward")
        return cpu_flash.backward(*arguments, **options)

    with cpu_flash.registered(forward, backward):
        session = matrix.Session(settings, change=partial(replace, attention="flash"))
        reference = theirs(folder, session.runner.model, case["lora"] and Lora(**case["lora"]))
        proven_graphs = counters["stats"]["unique_graphs"]
        calls.clear()
        for step in steps():
            assert_same(session.loss_and_gradients(step), their_gradient(reference, step.examples), 1e-5)

    assert "Warning" not in capsys.readouterr().err
    assert bool(proven_graphs) == bool(case["backend"])
    assert counters["stats"]["unique_graphs"] == proven_graphs, "one graph must serve every forest"
    forward_passes = 2 if case["recompute"] == "full" else 1
    assert calls.count("forward") == forward_passes * calls.count("backward") > 0
