"""Grouped experts give what experts that run one by one give."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import matrix
import numpy as np
import pytest
import tiny
import torch
from reference import assert_same, example, random_examples

from sapwood._data.batches import Batch
from sapwood._kernels import grouped

STEPS = [
    Batch(1, random_examples(np.random.default_rng(0), 10, tiny.VOCABULARY)),
    Batch(2, [example([1, 2, 3], [0, 0, 1])]),  # leaves experts idle
]


def sessions(folder, settings):
    settings = {"model": folder, "precision": "fp32"} | settings
    return [
        matrix.Session(settings, change=lambda plan, on=on: replace(plan, grouped_experts=on)) for on in (True, False)
    ]


@pytest.mark.parametrize(
    "lora",
    [
        None,
        {"rank": 8},
        {"rank": 3, "targets": ["experts.2.up_proj", "experts.4.down_proj"]},
        {"rank": 3, "targets": ["experts.0.gate_proj"]},
        {"rank": 3, "dropout": 0.2, "targets": ["experts.1.gate_proj", "down_proj"]},
        {"rank": 3, "dora": True, "targets": ["experts.1.gate_proj", "down_proj"]},
        {"rank": 3, "quantize": "nf4"},
    ],
    ids=str,
)
def test_grouped_experts_give_the_loops_gradient_as_they_train(models, lora):
    both = sessions(models("qwen3-moe"), {"lora": lora, "optimizer.eps": 1e-3})
    for step in *STEPS, STEPS[0]:
        outcomes = [session.forward_backward(step) for session in both]
        found, expected = ((o.metrics["loss"], t.gradients()) for o, t in zip(outcomes, both, strict=True))
        if outcomes[1].grad_norm:  # or else the adapted experts were all idle
            assert_same(found, expected, 2e-5)
        else:
            assert not outcomes[0].grad_norm
        for session, outcome in zip(both, outcomes, strict=True):
            session.optimizer.step(1e-2, outcome.grad_norm)
    assert outcomes[1].grad_norm


def test_no_pass_copies_the_experts_weights_together(models, monkeypatch):
    session, stack, stacked = sessions(models("mixtral"), {"lora": {"rank": 2}})[0], torch.stack, []
    monkeypatch.setattr(torch, "stack", lambda parts, *a, **k: (stacked.extend(parts), stack(parts, *a, **k))[1])
    with torch.profiler.profile() as profile:
        session.forward_backward(STEPS[0])
    assert "sapwood::grouped_matmul" in {event.key for event in profile.key_averages()}
    assert not {tensor.data_ptr() for tensor in stacked} & {
        weight.data_ptr() for weight in session.runner.model.parameters()
    }


@pytest.mark.slow
def test_pytorchs_kernel_is_called_rightly(models, monkeypatch):
    """Through its fallback for the CPU."""
    both = sessions(models("qwen3-moe"), {"lora": {"rank": 8}})
    monkeypatch.setattr(grouped, "_suits_pytorchs_kernel", lambda *_: True)
    for step in STEPS:
        with torch.profiler.profile() as profile:
            assert_same(*(one.loss_and_gradients(step) for one in both), 2e-5)
        assert "aten::_grouped_mm" in {event.key for event in profile.key_averages()}


@pytest.mark.skipif(not find_spec("triton"), reason="Triton comes with PyTorch's GPU builds")
def test_the_triton_kernels_give_each_experts_matmul():
    """In Triton's interpreter, which has to be chosen before Triton is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


def compare_triton_kernels(device):
    from sapwood._kernels import grouped_triton

    generator = torch.Generator().manual_seed(0)
    for lengths, inputs, outputs in (
        ([0, 130, 1, 0, 64], 70, 3),
        ([5], 16, 150),
        ([0, 0, 0], 8, 8),
        ([64, 0, 129], 3, 65),
    ):
        for dtype, tolerance in (torch.float32, 1e-4), (torch.float16, 5e-2):
            shapes = (sum(lengths), inputs), (sum(lengths), outputs), (len(lengths), outputs, inputs)
            x, grad, weights = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
            ends = torch.tensor(lengths, device=device).cumsum(0).int()
            runs = list(zip(x.float().split(lengths), grad.float().split(lengths), weights.float(), strict=True))
            for found, expected in (
                (grouped_triton.matmul(x, weights.mT, ends), torch.cat([a @ w.T for a, _, w in runs])),
                (grouped_triton.matmul(grad, weights, ends), torch.cat([g @ w for _, g, w in runs])),
                (grouped_triton.weight_gradient(grad, x, ends), torch.stack([g.T @ a for a, g, _ in runs])),
            ):
                torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)


if __name__ == "__main__":
    compare_triton_kernels("cpu")
