"""The engines that keep a copy of the weights while training goes on."""

import pytest
import torch
from matrix import Session

from sapwood._inference.generator import Generator
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution


def log_probs_from(engine):
    params = SamplingParams(StopCriteria(None), Distribution(1.0))
    (reply,) = Generator(engine, params, 64).replies([Request([5, 6, 7], 4)])
    return reply.log_probs


@torch.no_grad()
def train_a_little(runner):
    for weight in runner.weights.values():
        weight.add_(0.05)


@pytest.mark.parametrize(
    ("settings", "is_used_again"),
    [
        ({"lora.rank": 2}, True),
        ({"lora": {"rank": 2, "dora": True}, "precision": "bf16"}, True),
        ({"lora": {"rank": 2, "quantize": "nf4"}}, True),
        ({"lora.rank": 2, "qat": "q4_0"}, False),
        ({}, False),
    ],
    ids=str,
)
def test_a_later_copy_has_the_weights_of_its_own_time(job, models, settings, is_used_again):
    job |= {"model": str(models("llama", hidden_size=64, intermediate_size=64)), "data.train": [{"prompt": "oak"}] * 4}
    runner = Session(job, {"grpo.rewards": [lambda completions: [0] * len(completions)]}, settings).runner
    with runner.sampling_from_a_copy() as first_engine:
        before = log_probs_from(first_engine)
    train_a_little(runner)
    with runner.sampling() as engine:
        expected = log_probs_from(engine)
    with runner.sampling_from_a_copy() as engine:
        train_a_little(runner)
        assert log_probs_from(engine) == expected != before
    assert (engine is first_engine) == is_used_again
