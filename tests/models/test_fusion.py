"""q, k and v run as one matmul, and gate and up as one, with the gradient of separate ones."""

import copy

import numpy as np
import pytest
import tiny
import torch
from reference import assert_same, our_gradient, ours, random_examples, their_gradient, theirs

from sapwood._config.schema import Lora
from sapwood._kernels.matmul import Matmuls
from sapwood._models.nn.fusion import adapters_cast_once

LORAS = [None, Lora(rank=3), Lora(rank=4, targets=("q_proj", "v_proj", "up_proj"))]


@pytest.fixture
def examples():
    return random_examples(np.random.default_rng(0), 10, tiny.VOCABULARY)


@pytest.mark.parametrize("lora", LORAS)
@pytest.mark.parametrize("family", ["llama-biased", "qwen3"])
def test_four_matmuls_a_block_give_pefts_gradient(models, examples, monkeypatch, family, lora):
    model, forward, calls = ours(models(family), lora), Matmuls.forward, []
    monkeypatch.setattr(Matmuls, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    expected = their_gradient(theirs(models(family), model, lora), examples)
    assert_same(our_gradient(model, examples), expected, 2e-5)
    assert len(calls) == 4 * len(model.blocks)
    with adapters_cast_once(model, torch.float32):
        assert_same(our_gradient(model, examples, budget=30), expected, 2e-5)


def test_adapters_are_cast_anew_for_each_step(model, examples):
    decoder = ours(model, Lora(rank=4), dtype=torch.bfloat16)
    with adapters_cast_once(decoder, torch.bfloat16):
        before, _ = our_gradient(decoder, examples)
    with torch.no_grad():
        for name, weight in decoder.named_parameters():
            if "lora_B" in name:
                weight.mul_(30)
    expected, _ = our_gradient(decoder, examples)
    with adapters_cast_once(decoder, torch.bfloat16):
        assert our_gradient(decoder, examples)[0] == expected != before


def test_a_copied_model_runs_with_its_own_weights(model, examples):
    decoder, reference = copy.deepcopy(ours(model)), theirs(model)
    with torch.no_grad():
        for either in decoder, reference:
            either.get_parameter("model.layers.0.self_attn.v_proj.weight").mul_(3)
    assert_same(our_gradient(decoder, examples), their_gradient(reference, examples), 2e-5)
