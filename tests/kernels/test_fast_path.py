"""What a GPU needs of a step, checked on any machine: few graphs, and one read from the device."""

from functools import partial
from pathlib import Path

import matrix
import numpy as np
import pytest
import tiny
import torch
from matrix import Session
from reference import assert_same, assert_same_but_for_fp8, our_gradient, ours, random_examples
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import sapwood
from sapwood._data.batching.batches import Batch
from sapwood._data.batching.packer import ForestPacker


def add_to(sums, gradients):
    sums |= {name: sums.get(name, 0) + gradient for name, gradient in gradients.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"lora": {"rank": 2, "dropout": 0.1}, "memory.recompute": "selective"},
        {"precision": "fp8", "memory.recompute": "full"},
    ],
)
@pytest.mark.usefixtures("fresh_compiler")
def test_blocks_compile_whole_and_compilation_ends_in_the_first_steps(model, monkeypatch, capsys, more):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # which generates no code
    settings = {"model": model, "precision": "fp32", "batch.micro_tokens": 512} | more
    compiled, eager, graphs = Session(settings, "compile=true"), Session(settings, "precision=fp32"), []
    found_sums = {}
    expected_sums = {}
    for number in range(1, 101):
        generator = np.random.default_rng(number)
        step = Batch(number, random_examples(generator, int(generator.integers(1, 40)), tiny.VOCABULARY, longest=80))
        found = compiled.loss_and_gradients(step)
        if "precision" in more and number % 5 == 0:  # summed, since rounding moves one small step's scale by 2%
            add_to(found_sums, found[1])
            add_to(expected_sums, eager.loss_and_gradients(step)[1])
        elif number % 25 == 0:
            assert_same(found, eager.loss_and_gradients(step), 1e-5)
        graphs.append(counters["stats"]["unique_graphs"])
    if "precision" in more:
        assert_same_but_for_fp8(found_sums, expected_sums)
    assert "failed" not in capsys.readouterr().err and not counters["graph_break"]
    assert 0 < graphs[19] == graphs[-1]


def test_a_step_reads_from_its_device_only_once(model):
    """On a GPU each such read would be a wait."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags) or (
                operation.name() == "aten::index.Tensor" and all(index.dtype != torch.bool for index in arguments[1])
            )
            return operation(*arguments, **keywords or {})

    decoder, examples = ours(model), matrix.steps()[0].examples
    expected = our_gradient(decoder, examples)[0]
    with Reads():
        loss = decoder(
            decoder.prepare_inputs(ForestPacker(999).forests(examples)[0]), 1 / matrix.steps()[0].targets
        ).loss
        loss.backward()
    assert loss.item() == expected


def test_chosen_steps_are_profiled(job, capsys):
    sapwood.train(job, "log.profile=2-3")
    folder = Path(job["output"], "profile")
    assert {path.name for path in folder.iterdir()} == {"trace-rank-0.json", "memory-rank-0.json", "summary-rank-0.txt"}
    assert "aten::mm" in (folder / "trace-rank-0.json").read_text()
    assert "steps 2 to 3" in capsys.readouterr().err
