"""FP8 matmuls, emulated on the CPU."""

import math
from functools import partial

import matrix
import numpy as np
import pytest
import tiny
import torch
from matrix import Session
from reference import (
    errors,
    example,
    our_gradient,
    ours,
    their_gradient,
    theirs,
)
from torch.utils._python_dispatch import TorchDispatchMode

import sapwood
from sapwood._config.schema import Lora
from sapwood._kernels import fp8
from sapwood._kernels.compiling import compile_for_any_size
from sapwood._kernels.grouped import Runs
from sapwood._models.nn import formats
from sapwood._verify.plain_fp8 import plain_expert_matmuls


class ScaledMatmuls(TorchDispatchMode):
    """Counts them, and refuses what a GPU would."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.name() == "sapwood::emulated_scaled_mm":
            left, right = arguments[:2]
            assert left.is_contiguous() and right.T.is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
            self.count += 1
        return operation(*arguments, **keywords or {})


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("family", ["llama", "llama-odd"])
def test_fp8_gives_the_same_gradient_under_any_recomputation(models, family, lora, precision):
    """llm-foundry's FP8 crashed as soon as activation checkpointing was on."""
    found, counts = [], []
    for recompute in "none", "selective", "full":
        settings = {"model": models(family), "lora": lora, "precision": precision, "memory.recompute": recompute}
        session = Session(settings)
        (inputs,) = session.runner.prepare_inputs(matrix.steps()[0])
        with ScaledMatmuls() as forward:
            loss = session.runner.model(inputs, 1.0).loss
        with ScaledMatmuls() as backward:
            loss.backward()
        found.append(session.gradients())
        counts.append((forward.count, backward.count))
    going_back = 14 - 3 if lora else 2 * 14  # with LoRA nothing before the first q, k and v needs a gradient
    assert counts == [(14, going_back), (14, going_back), (14, going_back + 14)]
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["all", "lora"])
def test_fp8_gives_the_gradient_of_transformers_with_its_matmuls_rounded_alike(model, monkeypatch, precision, lora):
    """With fp32 activations and one sequence, both sides round the same values by the same scales."""

    def rounded(matrix, dtype):
        peak = matrix.abs().amax(1, keepdim=True) if precision == "fp8_rowwise" else matrix.abs().max()
        unit = peak.clamp(min=1e-12) / torch.finfo(dtype).max
        return (matrix / unit).to(dtype).float() * unit

    def matmul(left, right, is_gradient):
        wide = is_gradient and precision == "fp8"
        return rounded(left, torch.float8_e5m2 if wide else torch.float8_e4m3fn) @ rounded(right, torch.float8_e4m3fn).T

    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(weight, x[0])
            return matmul(x[0], weight, False)[None]

        @staticmethod
        def backward(ctx, grad):
            weight, x = ctx.saved_tensors
            return matmul(grad[0].T, x.T, True), matmul(grad[0], weight.T, True)[None]

    monkeypatch.setattr(formats.FP8Format, "packs", lambda *_: False)  # weights are packed only among bf16 ones
    monkeypatch.setattr("sapwood._models.decoder.Decoder.prunes_last_block", lambda *_: False)
    decoder = ours(model, lora, weight_format=precision)
    plain = theirs(model, decoder, lora)
    for name, layer in plain.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.endswith(("_proj", "base_layer")):
            layer.forward = partial(Rounded.apply, layer.weight)

    def worst_error(seed):
        examples = [example(np.random.default_rng(seed).integers(0, tiny.VOCABULARY, 40))]
        (loss, found), (their_loss, expected) = our_gradient(decoder, examples), their_gradient(plain, examples)
        return max(abs(loss / their_loss - 1), *errors(found, expected).values())

    # A value within fp32's error of a boundary rounds either way, in up to half the sequences. A fault shows in all.
    assert any(worst_error(seed) <= 1e-4 for seed in range(12))


def stack_of(models, precision, lora, width):
    """A loaded stack of six experts. Sixteen outputs can be packed, and 24 need padding."""
    folder = models("qwen3-moe", moe_intermediate_size=width)
    name = "model.layers.1.mlp.experts.up_proj"
    session = Session({"model": folder, "precision": precision, "lora": lora})
    weight = ours(folder).get_submodule(name).weight.detach()
    return session.runner.model.get_submodule(name), weight


def runs_of(lengths):
    return Runs.of(torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)), len(lengths), False)


def assert_within_bf16(actual, expected):
    """FP8's own rounding is ten times as much, so a matmul in any other format fails."""
    assert (actual - expected).norm() <= 2**-8 * expected.norm()


@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
@pytest.mark.parametrize(("lora", "width"), [(None, 24), ({"rank": 2}, 16)], ids=["all", "lora"])
def test_experts_in_fp8_give_what_a_plain_loop_does_in_the_same_format(models, precision, lora, width):
    stack, weight = stack_of(models, precision, lora, width)
    lengths = (5, 0, 16, 33, 1, 0)
    runs = runs_of(lengths)
    x = torch.randn(55, 32, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    grad = 1e-7 * torch.randn(55, width, generator=torch.Generator().manual_seed(1)).bfloat16()
    output = stack(x, runs, None)
    output.backward(grad)

    expected, grad_x, grad_weight = plain_expert_matmuls(x.detach(), weight, grad, lengths, precision == "fp8_rowwise")
    assert stack.is_packed == bool(lora)
    if lora:  # whose term is in bf16
        leaves = [tensor.detach().float().requires_grad_() for tensor in (x, stack.lora_A.weight, stack.lora_B.weight)]
        rows, down, up = leaves
        term = stack.scale * torch.einsum("ri,rki,rok->ro", rows, down[runs.experts], up[runs.experts])
        term.backward(grad.float())
        expected = expected + term.detach()
        grad_x = grad_x + rows.grad
        for parameter, plain in (stack.lora_A.weight, down), (stack.lora_B.weight, up):
            assert (parameter.grad - plain.grad).norm() <= 2**-6 * plain.grad.norm()
    else:
        assert_within_bf16(stack.weight.grad, grad_weight)
    assert_within_bf16(output, expected)
    assert_within_bf16(x.grad, grad_x)


def test_a_rank_whose_experts_get_no_rows_has_a_zero_gradient(models):
    stack, _ = stack_of(models, "fp8", None, 24)
    stack(torch.empty(0, 32, dtype=torch.bfloat16, requires_grad=True), runs_of((0,) * 6), None).sum().backward()
    assert not stack.weight.grad.any()


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_of_fp8_experts_gives_the_eager_gradients_for_any_rows(models, monkeypatch):
    """Under expert parallelism any number of rows may come."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    stack, _ = stack_of(models, "fp8_rowwise", None, 24)
    compiled = compile_for_any_size(stack.forward)

    def gradients(forward, lengths):
        x = torch.randn(sum(lengths), 32, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
        return torch.autograd.grad(forward(x, runs_of(lengths), None).square().sum(), [x, stack.weight])

    gradients(compiled, (5, 0, 16, 33, 1, 0))
    for lengths in (9, 0, 16, 3, 4, 0), (1, 0, 0, 1, 1, 0):
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = gradients(compiled, lengths)
        torch.testing.assert_close(actual, gradients(stack.forward, lengths), atol=0, rtol=0)


def test_only_the_forward_pass_accumulates_fast(monkeypatch):
    """Any device but a CPU gets PyTorch's own scaled matmul."""
    flags = []

    def scaled_mm(left, right, *scales, out_dtype, use_fast_accum):
        flags.append(use_fast_accum)
        return left.new_empty(len(left), right.shape[1], dtype=out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    x = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    trained = fp8.FP8(rowwise=False, device=x.device)
    frozen = fp8.FrozenFP8(rowwise=False, device=x.device)
    for matmuls, weight in (trained, x), (frozen, frozen.pack(x, range(16), range(16))):
        matmuls.forward(x, weight, None)
        matmuls.grad_input(x, weight, None)
    trained.grad_weight(x, x)
    assert flags == [True, False, True, False, False]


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


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_frozen_weight_in_amds_format_has_no_nan_word(monkeypatch, rowwise):
    monkeypatch.setattr(fp8, "formats", lambda _: (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
    weight = torch.tensor([-0.3, 1.0]).repeat(16, 16)
    assert not fp8.FrozenFP8(rowwise, weight.device).pack(weight, range(16), range(32)).isnan().any()
    assert not fp8.FrozenFP8Stack(rowwise, weight.device).pack(weight[None], range(1), range(16)).isnan().any()
