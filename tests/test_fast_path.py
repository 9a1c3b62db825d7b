"""What can be checked of the GPU path on any machine: FP8, the block mask, and compilation."""

import math
from functools import partial
from pathlib import Path

import matrix
import numpy as np
import pytest
import tiny
import torch
from matrix import trainer_for
from reference import assert_same, our_gradient, ours, random_examples
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode

import sapwood
from sapwood._data.cut import Cutter
from sapwood._data.steps import Step
from sapwood._kernels import attention, flash
from sapwood._kernels.attention import Scoring

CPU = torch.device("cpu")
FP8_FROM_FP32 = 0.35  # the worst tensor's error; most are off by 13 to 19%


class ScaledProducts(TorchDispatchMode):
    """Counts them, and refuses what a GPU would."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.name() == "aten::_scaled_mm":
            left, right = arguments[:2]
            assert left.is_contiguous() and right.T.is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
            self.count += 1
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("family", ["llama", "llama-odd"])
def test_fp8_gives_the_same_gradient_under_any_recomputation(models, family, lora, precision):
    """llm-foundry's FP8 crashed as soon as activation checkpointing was on."""
    found, counts = [], []
    for recompute in "none", "selective", "full":
        settings = {"model": models(family), "lora": lora, "precision": precision, "memory.recompute": recompute}
        trainer = trainer_for(settings)
        (staged,) = trainer.stage(matrix.steps()[0])
        with ScaledProducts() as forward:
            loss = trainer.model(staged, 1.0).loss
        with ScaledProducts() as backward:
            loss.backward()
        found.append(trainer.optimizer.gradients())
        counts.append((forward.count, backward.count))
    going_back = 14 - 3 if lora else 2 * 14  # with LoRA nothing before the first q, k and v needs a gradient
    assert counts == [(14, going_back), (14, going_back), (14, going_back + 14)]
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=0, rtol=0)
    exact = trainer_for(settings | {"precision": "fp32"})
    exact.model(exact.stage(matrix.steps()[0])[0], 1.0).loss.backward()
    assert_same((1, found[0]), (1, exact.optimizer.gradients()), FP8_FROM_FP32)


@pytest.mark.slow
def test_fp8_pretrains_to_within_two_percent(job, samples, tmp_path):
    data = {"train": samples / "data/tinyshakespeare.txt", "max_length": 64, "eval": 0.005}
    job |= {"init": "random", "data": data, "steps": 200, "optimizer.lr": 3e-3, "log.every": 200}
    found = {
        name: sapwood.train(job, precision=name, output=tmp_path / name)["eval_loss"]
        for name in ("fp32", "fp8", "fp8_rowwise")
    }
    assert found["fp32"] < 0.6 * math.log(tiny.VOCABULARY)
    assert [found["fp8"], found["fp8_rowwise"]] == pytest.approx([found["fp32"]] * 2, rel=0.02)


def random_forest(seed, share=True):
    generator = np.random.default_rng(seed)
    (forest,) = Cutter(10**6, share).forests(
        random_examples(generator, 14, 50, longest=int(generator.choice([60, 700])))
    )
    forest = forest.padded(len(forest) + seed)
    queries = np.arange(len(forest)) if seed % 2 else np.flatnonzero(np.arange(len(forest)) // 64 % 2 == 0)
    return forest, queries, [None, 50, 300][seed % 3]


def dense_rule(forest, queries, window):
    keys, queries = np.arange(len(forest)), queries[:, None]
    near = forest.positions[queries] - forest.positions < (window or np.inf)
    return torch.from_numpy((keys <= queries) & (queries < forest.subtree_end) & near)


@pytest.mark.parametrize("seed", range(12))
def test_the_block_mask_is_the_dense_rule(seed):
    forest, queries, window = random_forest(seed)
    mask = flash.Flex.of(forest, queries, window, CPU).mask(len(queries), len(forest))

    def spread(counts, indices):
        blocks = torch.zeros_like(indices[0, 0], dtype=torch.bool)
        blocks.scatter_(1, indices[0, 0].long(), torch.arange(blocks.shape[1]) < counts[0, 0, :, None])
        return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(queries), : len(forest)]

    within = create_mask(mask.mask_mod, 1, 1, len(queries), len(forest), "cpu")[0, 0]
    found = spread(mask.full_kv_num_blocks, mask.full_kv_indices) | spread(mask.kv_num_blocks, mask.kv_indices) & within
    assert torch.equal(found, dense_rule(forest, queries, window))
    transposed = BlockMask.from_kv_blocks(
        mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    )
    for name in "q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices":  # which the backward pass reads
        assert torch.equal(getattr(mask, name), getattr(transposed, name))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", range(4))
def test_flex_attentions_forward_pass_matches_tiled_attention(seed):
    forest, queries, window = random_forest(seed)
    q, k, v = (torch.randn(rows, heads, 16) for rows, heads in ((len(queries), 4), (len(forest), 2), (len(forest), 2)))
    scoring = Scoring(0.3, 2.0, torch.rand(4)) if seed > 1 else Scoring(0.3)
    found, expected = (
        attention.prepare(name, forest, queries, window, CPU)(q, k, v, scoring) for name in ("flex", "tiled")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_only_a_forest_without_branches_goes_to_the_variable_length_kernel():
    forest, queries, _ = random_forest(3, share=False)
    bounds = attention.prepare("flash", forest, queries, None, CPU).bounds.tolist()
    assert bounds == [0, *sorted(forest.sequence_ends + 1), len(forest)]
    assert isinstance(attention.prepare("flash", *random_forest(3), CPU), flash.Flex)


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
    compiled, eager, graphs = trainer_for(settings, "compile=true"), trainer_for(settings, "precision=fp32"), []
    for number in range(1, 101):
        generator = np.random.default_rng(number)
        step = Step(number, random_examples(generator, int(generator.integers(1, 40)), tiny.VOCABULARY, longest=80))
        outcome = compiled.gradient(step)
        if number % 25 == 0:
            expected = eager.gradient(step).figures["loss"], eager.optimizer.gradients()
            assert_same(
                (outcome.figures["loss"], compiled.optimizer.gradients()),
                expected,
                FP8_FROM_FP32 if "precision" in more else 1e-5,
            )
        compiled.optimizer.clear(), eager.optimizer.clear()
        graphs.append(counters["stats"]["unique_graphs"])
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
        loss = decoder(decoder.stage(Cutter(999).forests(examples)[0]), 1 / matrix.steps()[0].targets).loss
        loss.backward()
    assert loss.item() == expected


def test_chosen_steps_are_profiled(job, capsys):
    sapwood.train(job, "log.profile=2-3")
    folder = Path(job["output"], "profile")
    assert {path.name for path in folder.iterdir()} == {"trace-rank-0.json", "memory-rank-0.json", "summary-rank-0.txt"}
    assert "aten::mm" in (folder / "trace-rank-0.json").read_text()
    assert "steps 2 to 3" in capsys.readouterr().err
