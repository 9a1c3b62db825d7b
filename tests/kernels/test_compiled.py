"""Gradients through the real compiler. These also run on the oldest and the newest PyTorch."""

import importlib
import pkgutil
import re
from functools import partial

import matrix
import numpy as np
import pytest
import tiny
import torch
from reference import assert_same, random_examples
from torch._dynamo.utils import counters

import sapwood
from sapwood._data.batching.batches import Batch
from sapwood._errors import Refused
from sapwood._kernels import linear, pointwise
from sapwood._kernels.fake_quantize import straight_through
from sapwood._kernels.fp8 import FP8Stack
from sapwood._kernels.grouped import Runs, grouped_linear
from sapwood._kernels.grouped_fp8 import fp8_grouped_linear
from sapwood._kernels.logprobs import HeadConfig, Targets, log_probs
from sapwood._kernels.matmul import Matmuls
from sapwood._kernels.permute import permute_rows
from sapwood._kernels.stacked import with_gradient_to_parts
from sapwood._parallel.collectives import Group

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ROWS, TOKENS = torch.arange(8), torch.arange(8).flip(0)
ENDS = torch.tensor([3, 8], dtype=torch.int32)
EXPERTS = torch.tensor([0] * 3 + [1] * 5)
FP8 = FP8Stack(rowwise=True, device=torch.device("cpu"))
# A use of each hand-written backward pass, on three [8, 8] tensors.
FUNCTIONS = {
    "_Linear": lambda x, a, b, _: linear.linear(x, a * b, Matmuls(), linear.Adapter(a, b, 0.5)),
    "_RMSNorm": lambda x, a, b, _: pointwise.rms_norm(x * b, a[0], 1e-5),
    "_Rotate": lambda x, a, b, _: pointwise.rotate((x * a * b)[:, None], a.detach()[:, None], b.detach()[:, None, :4]),
    "_Gate": lambda x, a, b, _: pointwise.gate(x, a * b, "silu"),
    "_GateHalves": lambda x, a, b, _: pointwise.gate_halves(x * a * b, "silu"),
    "_GradientToParts": lambda x, a, b, _: x @ with_gradient_to_parts(torch.cat([a, b]).detach(), [a, b]).T,
    "_ClampedGate": lambda x, a, b, _: pointwise.clamped_gate(x, a * b, 1.0, 1.7),
    "_Grouped": lambda x, a, b, _: grouped_linear(x, Runs(ROWS, ENDS, False), torch.stack([a, b]), Matmuls()),
    "_PermuteRows": lambda x, a, b, _: permute_rows((x * a)[:4], TOKENS, TOKENS, copies=2) * b,
    "_StraightThrough": lambda x, a, b, _: x @ straight_through((a * b).detach().round(), a * b),
    "_Weighted": lambda x, a, b, _: log_probs(x, a * b, Targets(ROWS, TOKENS, torch.ones(8)), HeadConfig()).loss,
    "_Unweighted": lambda x, a, b, _: log_probs(x, a * b, Targets(ROWS, TOKENS), HeadConfig()).log_probs,
    "_Exchange": lambda x, a, b, group: group.reduce_scatter(group.all_gather(x * a) * b),
    "_AwaitResult": lambda x, a, b, group: group.start_all_to_all_unevenly(x * a, [8], [8]).wait() * b,
    "_AwaitGradient": lambda x, a, b, group: group.start_all_gather(x * a).wait() * b,
    "_GroupedFP8": lambda x, a, b, _: fp8_grouped_linear(x, Runs(EXPERTS, ENDS, True), torch.stack([a, b]), FP8),
}


@pytest.fixture(scope="module")
def group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield Group(torch.distributed.group.WORLD)
    torch.distributed.destroy_process_group()


def test_every_hand_written_backward_pass_has_a_case():
    for package in "_kernels", "_models", "_parallel", "_training", "_verify", "_inference", "_objectives":
        for module in pkgutil.walk_packages([f"{sapwood.__path__[0]}/{package}"], f"sapwood.{package}."):
            if not module.name.endswith("_triton") and "._kernels.cuda." not in module.name:
                importlib.import_module(module.name)
    ours = [kind for kind in torch.autograd.Function.__subclasses__() if kind.__module__.startswith("sapwood.")]
    assert {kind.__name__ for kind in ours} == FUNCTIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_hand_written_backward_pass_survives_tracing(name, group):
    inputs = [torch.randn(8, 8, generator=torch.Generator().manual_seed(seed), requires_grad=True) for seed in range(3)]
    found, expected = (
        torch.autograd.grad(function(*inputs, group).sin().sum(), inputs)
        for function in (torch.compile(FUNCTIONS[name], backend="aot_eager"), FUNCTIONS[name])
    )
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("mixtral", {"rank": 2})])
def test_a_compiled_block_that_is_recomputed_saves_only_its_inputs(models, monkeypatch, family, lora):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    runner = matrix.Session({"model": models(family), "lora": lora}, "compile=true", "memory.recompute=full").runner
    (inputs,), saved = runner.prepare_inputs(matrix.steps()[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        runner.model.run_layers(carry := runner.model.embed(inputs), inputs, range(1))
    hidden = carry.hidden
    activations = [tensor for tensor in saved if tensor.ndim == 2 and len(tensor) >= len(hidden)]
    assert [tensor.data_ptr() for tensor in activations if tensor.is_floating_point()] == [hidden.data_ptr()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", {"lora": {"rank": 4}}),
        ("llama", {}),
        ("llama", {"lora": {"rank": 4, "dropout": 0.1, "quantize": "nf4"}, "memory.recompute": "selective"}),
        ("llama", {"lora": {"rank": 4, "dora": True}, "memory.mlp_chunk": 96}),
        ("qwen3-moe", {"memory.recompute": "full", "load_balance": 0.5}),
        ("mixtral", {"lora": {"rank": 4}}),
        ("qwen3.5", {"lora": {"rank": 4}, "memory.recompute": "selective"}),
        ("gemma4", {"memory.recompute": "full"}),
        ("gpt-oss", {"memory.mlp_chunk": 96}),
        ("nemotron-h-latent", {"load_balance": 0.1}),
    ],
    ids=[
        "lora",
        "all",
        "qlora",
        "dora",
        "experts-recomputed",
        "experts-lora",
        "deltanet",
        "shared-keys",
        "sinks",
        "mamba",
    ],
)
def test_compiled_gradients_are_the_eager_ones(models, capsys, monkeypatch, request, family, more):
    if request.node.callspec.id not in ("lora", "all", "experts-recomputed"):  # traced alike, with no code generated
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"model": models(family), "precision": "fp32", "batch.micro_tokens": 512} | more
    compiled, eager = matrix.Session(settings, "compile=true"), matrix.Session(settings)
    proven = counters["stats"]["unique_graphs"]
    for number, examples in (1, 6), (2, 40):
        step = Batch(number, random_examples(np.random.default_rng(number), examples, tiny.VOCABULARY, longest=80))
        found, expected = (one.loss_and_gradients(step) for one in (compiled, eager))
        assert_same(found, expected, 1e-5)
    assert "Warning" not in capsys.readouterr().err
    assert 0 < proven == counters["stats"]["unique_graphs"], "the run must use the very graphs that it proved"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [{"lora": {"rank": 4}, "parallel.tensor": 2}, {"memory.recompute": "full"}],
    ids=["tensor-lora", "sharded-recomputed"],
)
def test_compiled_gradients_are_the_eager_ones_on_two_ranks(model, tmp_path, more):
    layout = (1, 1, 1, 2) if "parallel.tensor" in more else (1, 2, 1, 1)
    settings = {"model": str(model), "precision": "fp32", "data.max_length": 64, "optimizer.eps": 1e-3} | more
    cases = {"compiled": (layout, settings | {"compile": True}), "eager": (layout, settings)}
    ranks, done = matrix.launch(tmp_path, 2, cases, backend="inductor" if "lora" in more else "aot_eager")
    assert done.returncode == 0, done.stderr[-6000:]
    for index in range(3):
        found, expected = (
            (
                ranks[0][name]["steps"][index]["loss"],
                matrix.whole([r[name]["steps"][index]["gradients"] for r in ranks]),
            )
            for name in cases
        )
        assert_same(found, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ >= "2.12", reason="the fault is PyTorch 2.11's")
def test_a_run_notices_the_zero_gradients_of_aliased_outputs(job, monkeypatch):
    monkeypatch.setattr(pointwise, "unaliased", lambda output: output)
    with pytest.raises(Refused, match=re.compile(r"compiled blocks failed: the gradient of .*lora.* was [\d.]+% off")):
        sapwood.train(job, "compile=true", "lora.rank=4")


@pytest.mark.slow
@pytest.mark.wide
def test_the_main_job_compiled_follows_the_eager_losses(smollm, samples, tmp_path, capsys, no_drift):
    data = {"train": samples / "data/banking77_train.csv", "prompt": "text", "response": "category"}
    job = {"model": smollm, "data": data, "lora": {}, "precision": "fp32", "steps": 30, "batch.examples": 4}
    losses = {}
    for compiles in True, False:
        sapwood.train(job, "export.merge=false", compile=compiles, output=tmp_path / str(compiles))
        losses[compiles] = [entry["loss"] for entry in tiny.metrics(tmp_path / str(compiles))]
    assert counters["stats"]["unique_graphs"] and "Warning" not in capsys.readouterr().err
    assert losses[True] == pytest.approx(losses[False], rel=1e-3)
    assert np.mean(losses[True][-5:]) < 0.6 * losses[True][0]
