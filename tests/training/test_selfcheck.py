"""A run proves its own fast path. Each fault is planted here, and must be laid to the right part."""

from dataclasses import replace

import matrix
import pytest
import tiny
import torch
from reference import ours

import sapwood
from sapwood._config.load import load
from sapwood._errors import Refused
from sapwood._kernels import attention, fp8, grouped_fp8, linear, pointwise
from sapwood._models.nn import experts
from sapwood._parallel import parallelize
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import present
from sapwood._setup.planning import planner_without_data
from sapwood._verify.flash_check import fault_in_flash
from sapwood._verify.selfcheck import proven

pytestmark = pytest.mark.usefixtures("fresh_compiler")
CPU = torch.device("cpu")
EVERYTHING = {"attention": "flash", "compile": True, "compile_loss": True}


@pytest.fixture
def check(monkeypatch):
    """Gives the parts of a GPU's plan that the check turns off. Plain code stands in for the fast kernels."""
    prepare, is_compiling = attention.prepare, [False]

    def compile_(function, **_):
        def compiled(*arguments):
            is_compiling[0] = True
            try:
                return function(*arguments)
            finally:
                is_compiling[0] = False

        return compiled

    monkeypatch.setattr(attention, "prepare", lambda _, *rest: prepare("tiled", *rest))
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling[0])

    def check(folder, *settings):
        planner = planner_without_data(
            load([{"model": folder, "precision": "fp32"}, *settings]), present("cpu"), ParallelDims()
        )
        spec, plan = planner.model.spec, planner.estimate.plan
        plan = replace(plan, **EVERYTHING, grouped_experts=spec.meta_model.config.has_experts)
        kept = proven(spec, plan, matrix.alone())
        return {key for key, value in vars(kept).items() if value != vars(plan)[key]}

    return check


def halving_the_gradient(tensor):
    return (tensor + tensor.detach()) / 2


def plant_in_compiled_blocks(monkeypatch):
    """The output is right, and one of a block's gradients isn't."""
    gate = pointwise._Gate.apply

    def wrong(gates, values, activation):
        return gate(halving_the_gradient(gates) if torch.compiler.is_compiling() else gates, values, activation)

    monkeypatch.setattr(pointwise._Gate, "apply", wrong)


def plant_in_compiled_loss(monkeypatch):
    score = parallelize.score_chunk

    def wrong(*arguments):
        found, gradient = score(*arguments)
        return found, None if gradient is None else 0.8 * gradient

    monkeypatch.setattr(parallelize, "score_chunk", wrong)


def plant_in_grouped_experts(monkeypatch):
    grouped = experts.grouped_linear
    monkeypatch.setattr(
        experts,
        "grouped_linear",
        lambda x, runs, *rest: grouped(halving_the_gradient(x) if runs.is_fused else x, runs, *rest),
    )


def plant_in_attention(monkeypatch):
    """The window is one too long."""
    prepare = attention.prepare
    monkeypatch.setattr(
        attention, "prepare", lambda name, f, q, w, *rest: prepare(name, f, q, w and w + (name != "tiled"), *rest)
    )


DISTINCT = [family for family in tiny.FAMILIES if not family.endswith("-vl") or family == "gemma3-vl"]  # but for names


@pytest.mark.parametrize("family", tiny.slow_but(DISTINCT, "llama", "mixtral"))
def test_a_right_path_passes(check, models, capsys, family):
    # These are nearly as published. In a tiny model they are often near zero, and their norms then magnify rounding.
    normed = ("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input")
    folder = models(family, **{key: 128 for key in normed if tiny.FAMILIES[family][1].get(key)})
    assert check(folder) == check(folder, "precision=bf16", "lora.dropout=0.1") == set()
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_right_fp8_passes(check, models, family, lora, precision):
    assert check(models(family), {"precision": precision, "lora": lora}) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "field", "name"),
    [
        (plant_in_compiled_blocks, "compile", "compiled blocks"),
        (plant_in_compiled_loss, "compile_loss", "the compiled loss"),
        (plant_in_grouped_experts, "grouped_experts", "grouped experts"),
        (plant_in_attention, "attention", "fused attention"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_auto_drops_just_the_wrong_part_and_a_setting_is_refused(
    check, models, monkeypatch, capsys, plant, field, name, precision
):
    folder = models("qwen3-moe", use_sliding_window=True, sliding_window=5)
    plant(monkeypatch)
    assert check(folder, {"precision": precision}) == {field}
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert f"goes on without {name}," in warning
    monkeypatch.setattr("sapwood._planner.planner._attention", lambda *_: "flash")
    with pytest.raises(Refused, match=f"check of {name} failed"):
        check(folder, {"precision": precision, "compile": True, "attention": "flash"})


def test_wrong_fp8_is_refused(check, model, monkeypatch):
    right = fp8.FP8.grad_weight
    monkeypatch.setattr(fp8.FP8, "grad_weight", lambda *arguments: 0.5 * right(*arguments))
    with pytest.raises(Refused, match=r"check of FP8 failed: the gradient of .*q_proj.weight .* Use precision=bf16"):
        check(model, "precision=fp8")


@pytest.mark.parametrize(("lora", "wrong"), [(None, "weight"), ({"rank": 4}, "input")])
def test_experts_that_are_slightly_wrong_in_fp8_go_on_in_bf16(check, models, monkeypatch, capsys, lora, wrong):
    """The probe allows FP8 seven times this error."""
    right = getattr(grouped_fp8, f"_grad_{wrong}")
    monkeypatch.setattr(grouped_fp8, f"_grad_{wrong}", lambda *arguments: 0.95 * right(*arguments))
    assert check(models("mixtral"), {"precision": "fp8", "lora": lora}) == {"fp8_experts"}
    assert f"the experts' {wrong} gradient was 5.0% off" in capsys.readouterr().err


def test_a_kernel_that_raises_is_a_fault(models):
    assert fault_in_flash(ours(models("mistral")).config, torch.float32, CPU)  # a CPU has neither kernel


@pytest.mark.slow
def test_a_compiler_failure_falls_back_with_one_warning(job, monkeypatch, tmp_path, capsys):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=lambda *_: 1 / 0))
    found, expected = sapwood.train(job, "compile=true"), sapwood.train(job, output=tmp_path / "eager")
    assert capsys.readouterr().err.count("torch.compile failed") == 1
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_tensors_that_get_no_gradient_are_reported(job, monkeypatch, capsys):
    right = linear._Linear.backward

    def without_down(ctx, grad):
        gradients = right(ctx, grad)
        return *gradients[:3], None if gradients[3] is None else 0 * gradients[3], *gradients[4:]

    monkeypatch.setattr(linear._Linear, "backward", staticmethod(without_down))
    sapwood.train(job, "lora.rank=2", steps=5)
    assert capsys.readouterr().err.count("14 trainable tensors got no gradient in the first 3 steps") == 1


def test_experts_are_reported_when_none_of_them_gets_a_gradient(job, models, monkeypatch, capsys):
    monkeypatch.setattr(pointwise._Gate, "backward", staticmethod(lambda _, grad: (0 * grad, grad, None)))
    sapwood.train(job, model=models("mixtral"))
    assert "2 trainable tensors got no gradient" in capsys.readouterr().err  # each layer's stack


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"lora": {"rank": 2}}),
        ("llama", {}, {"lora": {"rank": 2}, "new_tokens": ["<unused>"]}),
        ("mixtral", {"num_local_experts": 64, "num_experts_per_tok": 1}, {"batch.examples": 1}),
    ],
    ids=["lora-starts-at-zero", "unseen-token", "idle-experts-and-a-lone-experts-router"],
)
def test_a_known_reason_for_no_gradient_is_not_reported(job, models, capsys, family, changes, settings):
    sapwood.train(job, settings, model=models(family, **changes))
    assert "no gradient" not in capsys.readouterr().err
