"""`make test-gpu`: the tuned path on a real GPU, against the plain reference. Needs no network."""

import methods
import numpy as np
import pytest
import tiny
import torch
from reference import ours

import sapwood
from sapwood._forest import Forest
from sapwood._kernels import attention, cudnn
from sapwood._kernels.block_rounding import Q4_0, Q8_0, Int4
from sapwood._kernels.fake_quantize import fake_quantize
from sapwood._kernels.scores import ScoreConfig
from sapwood._training.runner import ModelRunner
from sapwood._verify.flash_check import fault_in_flash

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
LORA = {"lora": {"rank": 16, "dropout": 0.1}}


@pytest.fixture
def job(job, models):
    return job | {"model": str(models("llama", **WIDE)), "device": "cuda", "precision": "auto", "parallel.devices": 1}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_the_flash_kernels_agree_with_tiled_attention(models, family):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash kernels")
    assert fault_in_flash(ours(models(family, **WIDE)).config, torch.bfloat16, torch.device("cuda", 0)) is None


@pytest.mark.parametrize(("dtype", "head_dim", "kv_heads"), [(torch.bfloat16, 128, 2), (torch.float16, 64, 8)], ids=str)
@pytest.mark.parametrize(("prefix", "branches"), [(24, [2500, 100, 2300]), (8000, [2100] * 3)], ids=str)
def test_long_chains_on_cudnn_are_right_to_within_rounding(dtype, head_dim, kv_heads, prefix, branches):
    """Against tiled attention in fp32. Results, probabilities and their gradients are each rounded by up to eps / 2."""
    device = torch.device("cuda", 0)
    if not cudnn.is_faster_on(device):
        pytest.skip("long chains don't run on cuDNN here")
    rows = [np.repeat([0, 1 + number], [prefix, length]) for number, length in enumerate(branches)]
    forest = Forest.grow([(number, tokens, tokens > 0) for number, tokens in enumerate(rows)])
    shapes = [(len(forest), heads, head_dim) for heads in (8, kv_heads, kv_heads, 8)]
    *inputs, grad = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)

    def output_and_gradients(name, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        kernel = attention.prepare(name, forest, np.arange(len(forest)), None, device, cudnn_length=cudnn.MIN_LENGTH)
        out = kernel(*leaves, ScoreConfig(head_dim**-0.5))
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    pairs = zip(output_and_gradients("flash", dtype), output_and_gradients("tiled", torch.float32), strict=True)
    errors = [((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs]
    assert all(error < 1.5 * torch.finfo(dtype).eps for error in errors), errors


@pytest.mark.parametrize(
    "more",
    [
        {"precision": "fp32"},
        {"precision": "fp16", "attention": "tiled"},
        {"batch.share_prefixes": False},
        {"compile": True},
        {"compile": True, "memory.recompute": "selective", **LORA},
        {"compile": True, "memory": {"offload": "all", "mlp_chunk": 64}, "lora.quantize": "nf4"},
        {"qat": "int4", "compile": True, "memory.recompute": "selective", **LORA},
        {"qat": "int4"},
        {"precision": "fp8", "memory.recompute": "full"},
        {"precision": "fp8_rowwise", **LORA},
        {"retain": 0.5, "compile": True, **LORA},
    ],
    ids=str,
)
def test_a_config_verifies(job, capsys, more):
    if "fp8" in more.get("precision", "") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    result = sapwood.verify(job, more)
    assert result["ok"], result
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("rounding", [Q4_0(), Q8_0(), Int4()], ids=str)
def test_qat_rounds_a_weight_as_an_export_does_on_the_cpu(rounding):
    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(fake_quantize(weight.cuda(), rounding, torch.float32).cpu(), rounding.rounded(weight))


@pytest.mark.parametrize("more", [{}, {"precision": "fp16", "lora": {"rank": 3}}, {"compile": True}], ids=str)
def test_grouped_experts_pass_the_start_up_check(job, models, capsys, more):
    """PyTorch's kernel where the GPU has it, and ours in fp16."""
    assert sapwood.train(job, more, model=models("qwen3-moe", **WIDE))["step"] == 3
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("more", [{"precision": "fp8"}, {"precision": "fp8_rowwise", **LORA}], ids=str)
def test_experts_verify_in_fp8(job, models, capsys, more):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has PyTorch's grouped FP8 kernel")
    result = sapwood.verify(job, more, model=models("mixtral", **WIDE))
    assert result["ok"], result
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("more", [{}, {"compile": True, "lora": {"rank": 16}}], ids=str)
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4", "gpt-oss", "nemotron-h"])
def test_every_kind_of_layer_verifies(job, models, capsys, family, more):
    """With `fla-core` installed, on its kernels."""
    assert sapwood.verify(job, more, model=models(family, **WIDE))["ok"]
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("family", ["llama", "qwen3.5-moe", "gemma4", "gpt-oss", "nemotron-h"])
def test_decoding_in_graphs_agrees_with_the_training_pass(job, models, family, precision):
    scoring = {"data.eval": 0.3, "eval.metrics": "exact_match", "precision": precision}
    assert sapwood.verify(job, scoring, model=models(family, **WIDE))["sampling"]["ok"]
    assert "eval_exact_match" in sapwood.train(job, scoring, model=models(family, **WIDE))


@pytest.mark.parametrize("name", methods.NAMES)
def test_every_method_verifies(job, models, tmp_path, name):
    assert sapwood.verify(job | methods.settings(name, tmp_path, models("gemma2", **WIDE)))["ok"]


def test_replayed_experts_verify(job, models, tmp_path):
    mixture = {"model": str(models("mixtral", **WIDE))}
    assert sapwood.verify(job | methods.settings("replay", tmp_path, None) | mixture)["ok"]


def test_dpo_verifies(job, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))
    assert sapwood.verify(job | {"data.train": str(pairs)})["ok"]


@pytest.mark.parametrize("method", [None, "gspo-kl"])
def test_a_plan_is_measured(job, tmp_path, capsys, method):
    """How near it comes to a real step is for a benchmark to say."""
    job |= methods.settings(method, tmp_path, None) if method else {"compile": True, **LORA}
    plan = sapwood.plan(job, measure=True)
    assert plan["time_assumption"].startswith(f"measured on 1 x {torch.cuda.get_device_name()}")
    assert plan["step_seconds"] > 0 and (not method or 0 < plan["sampling"]["time_share"] < 1)
    assert "Warning" not in capsys.readouterr().err


def test_a_step_never_waits_for_the_device_before_its_end(job, monkeypatch):
    backward, tolist = ModelRunner._accumulate, torch.Tensor.tolist

    def strict(self, objective, batch, *rest):
        torch.cuda.set_sync_debug_mode("error" if batch.step > 1 else "default")
        return backward(self, objective, batch, *rest)

    monkeypatch.setattr(ModelRunner, "_accumulate", strict)
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda self: (torch.cuda.set_sync_debug_mode("default"), tolist(self))[1]
    )
    assert sapwood.train(job)["step"] == 3


@pytest.mark.parametrize("optimizer", [{}, {"name": "adamw8bit"}, {"dtype": "bf16"}])
def test_a_run_learns_is_profiled_and_goes_on_on_the_cpu(job, optimizer):
    job |= {"optimizer": optimizer | {"lr": 1e-3}, "steps": 10}
    sapwood.train(job, "log.profile=3", "memory.offload=optimizer")
    assert sapwood.train(job, device="cpu", steps=11)["loss"] < 0.8 * tiny.metrics(job["output"])[0]["loss"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"context": 2}, {"pipeline": 2}, {"expert": 2}])
def test_two_gpus_verify(job, models, layout):
    job |= {"model": str(models("mixtral", **WIDE))} if "expert" in layout else {}
    assert sapwood.verify(job, {"parallel": {"devices": 2, **layout}}, compile=True)["ok"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize(
    "more", [{"parallel.tensor": 2, **LORA}, {"parallel.expert": 2}, {"precision": "fp8"}], ids=str
)
def test_two_gpus_overlap_and_gather_in_fp8(job, models, capfd, more):
    """The model has a dense MLP, and experts with a shared one."""
    if "precision" in more and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    job |= {"model": str(models("glm4-moe", **WIDE)), "parallel.devices": 2, "parallel.overlap": True}
    assert sapwood.verify(job, more, compile=True)["ok"]
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize("dimension", ["replicas", "tensor", "pipeline"])
def test_two_gpus_measure_their_collectives(job, dimension):
    measured = sapwood.plan(job, {"parallel": {"devices": 2, dimension: 2}}, measure=True)["measured_time"]
    assert measured["bandwidths"][dimension] > 0 and not measured["not_measured"]
