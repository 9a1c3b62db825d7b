"""`qat` trains through the rounding that an export applies, and the export holds the weights that were evaluated."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import matrix
import methods
import pytest
import tiny
import torch
from reference import assert_same, their_gradient
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import sapwood
from sapwood._config.load import load
from sapwood._kernels import fake_quantize
from sapwood._kernels.block_rounding import Q4_0
from sapwood._kernels.matmul import Matmuls
from sapwood._models.nn import layers
from sapwood._results.exporting import exporter_for
from sapwood._setup.shared_base import Target, share_a_base

WIDE = {"hidden_size": 64, "intermediate_size": 96}
LORA = {"lora": {"rank": 3}}
SOME_ADAPTED = {"lora": {"rank": 3, "targets": ["q_proj", "down_proj"]}, "new_tokens": ["<a>", "<b>"]}


@pytest.fixture(scope="module")
def model(models):
    return models("llama", tie_word_embeddings=True, **WIDE)


def through_gguf(weight, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))


def session(model, *settings, **changes):
    usual = {"model": str(model), "qat": "q4_0", "precision": "fp32", "data.max_length": 64, "batch.micro_tokens": 24}
    return matrix.Session(usual, *settings, change=lambda plan: replace(plan, **changes))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name].float(), expected[name].float())] == []


def test_the_gradient_is_that_of_transformers_at_the_weights_that_gguf_rounds_to(model):
    reference = AutoModelForCausalLM.from_pretrained(model)
    for name, weight in reference.named_parameters():
        if weight.ndim == 2:
            weight.data = through_gguf(weight.bfloat16().float(), "Q4_0" if "proj" in name else "Q8_0")
    batch = matrix.steps()[0]
    assert_same(session(model).loss_and_gradients(batch), their_gradient(reference, batch.examples), 1e-5)


@pytest.mark.parametrize(
    "more",
    [{"qat": "int4"}, {"qat": "int4", **LORA}, {"qat": "q4_0", **SOME_ADAPTED}, {"qat": "q4_0", "precision": "bf16"}],
    ids=str,
)
def test_a_run_verifies(job, more):
    result = sapwood.verify(job, more, {"eval.metrics": "exact_match", "data.eval": job["data.train"]})
    assert result["ok"] and result["sampling"]["ok"], result
    assert result["checks"].get("the step in fp32", result)["gradient_error"] < 1e-5


def test_verify_catches_another_rounding_and_an_adapter_that_is_added_twice(job, monkeypatch):
    job |= {"qat": "q4_0", "lora": {"rank": 3, "alpha": 100}}
    with monkeypatch.context() as patch:
        patch.setattr(Q4_0, "rounded", lambda _, weight: weight)
        assert not sapwood.verify(job)["ok"]
    monkeypatch.setattr(fake_quantize.MergedMatmuls, "grad_input", Matmuls.grad_input)
    assert not sapwood.verify(job)["ok"]


GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 1.5e5}
FAMILIES = {
    "mixtral": {"intermediate_size": 64},
    "qwen3.5-moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "linear_value_head_dim": 32}
    | {"linear_key_head_dim": 32},
    "gemma4": {"hidden_size_per_layer_input": 32},
    "gpt-oss": {"intermediate_size": 64, "swiglu_limit": 7.0, "rope_parameters": GPT_OSS_YARN},
    "deepseek-v3-lite": {"moe_intermediate_size": 32, "kv_lora_rank": 32},
    "nemotron-h-latent": {"moe_intermediate_size": 32, "moe_latent_size": 32, "use_bias": False},
    "lfm2": {"conv_bias": False},
}


@pytest.mark.parametrize("lora", [None, {"rank": 3}], ids=["all", "lora"])
@pytest.mark.parametrize("family", tiny.slow_but(FAMILIES, "mixtral"))
def test_every_kind_of_layer_verifies(job, models, family, lora):
    job |= {"qat": "q4_0", "eval.metrics": "exact_match", "data.eval": job["data.train"]}
    result = sapwood.verify(job, model=models(family, **FAMILIES[family]), lora=lora)
    assert result["ok"] and result["gradient_error"] < 1e-4, result


@pytest.mark.parametrize("name", tiny.slow_but(methods.NAMES, "distill"))
def test_every_method_verifies(job, model, tmp_path, name):
    result = sapwood.verify(job, methods.settings(name, tmp_path, teacher=model), LORA, qat="int4")
    assert result["ok"] and result["gradient_error"] < 1e-4, result


@pytest.mark.parametrize("more", [{}, SOME_ADAPTED], ids=["all", "lora"])
def test_a_frozen_copy_is_the_rounded_model_of_the_first_step(job, tmp_path, more):
    policy = matrix.Session(job, methods.settings("gspo-kl", tmp_path, None), more, "qat=q4_0")
    setup = policy.setup
    mesh = policy.runner.mesh
    at_start = matrix.runner.ModelRunner(setup.model.spec, setup.model.initial_weights(), setup.plan, mesh)
    batch = matrix.steps()[0]
    expected = at_start.target_log_probs(batch)
    assert setup.frozen.load(setup.plan, mesh).target_log_probs(batch) == pytest.approx(expected, abs=1e-5)


def test_dpo_starts_from_its_rounded_reference(job, model, tmp_path):
    job |= {"data.train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))), "qat": "q4_0", "steps": 1}
    for number, more in enumerate([LORA, {"dpo.reference": str(model)}]):
        assert sapwood.train(job, more, output=tmp_path / str(number))["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_weights_are_rounded_once_a_step_and_lora_forms_no_weights_gradient(model, monkeypatch):
    shapes = []

    def counted(weight, *arguments):
        shapes.append(weight.shape)
        return fake_quantize.fake_quantize(weight, *arguments)

    keeping = session(model, LORA, "memory.recompute=full")
    rounding_again = session(model, LORA, "memory.recompute=full", keeps_rounded=False)
    monkeypatch.setattr(layers, "fake_quantize", counted)
    monkeypatch.setattr(Matmuls, "grad_weight", lambda *_: pytest.fail("a weight's gradient was formed"))
    batch = matrix.steps()[0]
    for step in (1, 2):
        assert len(keeping.forward_backward(batch).forests) > 2
        assert len(shapes) == step * 2 * 7  # each layer's projections, and not the frozen embedding or head
    keeping.runner.evaluate(keeping.objective, matrix.steps())
    assert len(shapes) == 3 * 2 * 7
    assert_same(rounding_again.loss_and_gradients(batch), keeping.loss_and_gradients(batch), 0)


def test_a_weight_is_rounded_alike_in_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(fake_quantize, "MAX_CHUNK_ON_A_CPU", 3 * 64)
    for stack in ((), (3,)):
        weight, down, up = (torch.randn(*stack, *shape).bfloat16() for shape in ((7, 64), (2, 64), (7, 2)))
        rounded = fake_quantize.fake_quantize(weight, Q4_0(), torch.float32, fake_quantize.Update(down, up, 2.0))
        assert torch.equal(rounded, through_gguf(weight.float() + 2 * up.float() @ down.float(), "Q4_0"))


def gguf_tensors(file):
    tensors = gguf.GGUFReader(file).tensors
    values = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors}
    return values, {tensor.name: tensor.tensor_type.name for tensor in tensors}


@pytest.mark.parametrize(
    "more",
    tiny.slow_but(
        [{}, SOME_ADAPTED, {**LORA, "precision": "bf16", "export.dtype": "bf16"}, {"precision": "bf16"}],
        {},
        SOME_ADAPTED,
    ),
    ids=["all", "lora", "lora-bf16", "all-bf16"],
)
def test_a_q4_0_file_holds_the_weights_that_were_evaluated(job, models, tmp_path, monkeypatch, more):
    job |= {"model": str(models("qwen2", **WIDE)), "qat": "q4_0", "data.eval": job["data.train"]}
    evaluated = {}
    evaluate = matrix.runner.ModelRunner.evaluate

    def watched(runner, *arguments):
        for name, module in runner.model.named_modules():
            if isinstance(module, layers.RoundableModule):
                dtype = runner.model.execution.dtype
                evaluated[name] = module.rounded_weight(dtype) if module.rounding else module.weight.clone()
        return evaluate(runner, *arguments)

    monkeypatch.setattr(matrix.runner.ModelRunner, "evaluate", watched)
    sapwood.train(job, more)
    monkeypatch.undo()

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    expected = {f"{names.get_name(name)}.weight": weight for name, weight in evaluated.items()}
    assert len(expected) == 16
    for source in ("checkpoint", "result"):
        values, types = gguf_tensors(write(job["output"], tmp_path / source, "gguf", "q4_0"))
        assert [types[name] for name in expected] == ["Q8_0", *["Q4_0"] * 14, "Q8_0"]
        assert_same_tensors({name: values[name].to(weight.dtype) for name, weight in expected.items()}, expected)
        shutil.rmtree(Path(job["output"], "checkpoints"), ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3", "gpt-neox"])
def test_q4_0_rounds_no_familys_result_again(job, models, tmp_path, family):
    """A family's tensors are reordered or split on their way into GGUF, which must leave their blocks whole."""
    sapwood.train(job, LORA, qat="q4_0", model=models(family, **FAMILIES.get(family, {})), steps=1)
    quantized, types = gguf_tensors(write(job["output"], tmp_path / "q4_0", "gguf", "q4_0"))
    in_fp32, _ = gguf_tensors(write(job["output"], tmp_path / "f32", "gguf", None))
    names = [name for name, kind in types.items() if kind != "F16"]
    assert "Q4_0" in types.values()
    assert_same_tensors({name: quantized[name] for name in names}, {name: in_fp32[name] for name in names})


def write(run, folder, format, quantize):
    """Exports a run without the proof, which other tests cover."""
    folder.mkdir()
    return exporter_for(load([run]), Path(run), format, None).write(folder, quantize)


@pytest.mark.parametrize("more", [{}, LORA], ids=["all", "lora"])
def test_transformers_gives_an_int4_folder_the_loss_that_was_evaluated(job, tmp_path, more):
    result = sapwood.train(job, more, {"qat": "int4", "data.eval": job["data.train"]})
    folder = write(job["output"], tmp_path / "int4", "hf", "int4")
    assert any(name.endswith("weight_packed") for name in load_file(folder / "model.safetensors"))
    config = CompressedTensorsConfig(dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    expected = load_file(Path(result["model"], "model.safetensors"))
    assert_same_tensors({name: loaded.get_parameter(name) for name in expected}, expected)

    (batch,) = matrix.set_up(job, "batch.examples=22", "steps=1").batches()
    assert their_gradient(loaded, batch.examples)[0] == pytest.approx(result["eval_loss"], 1e-5)


def test_every_way_to_a_result_has_the_rounded_weights(job, tmp_path):
    job |= {**LORA, "qat": "q4_0", "data.eval": job["data.train"], "eval.every": 2, "checkpoint.every": 2}
    sapwood.train(job)
    losses = {entry["step"]: entry["eval_loss"] for entry in tiny.metrics(job["output"], "eval_loss")}
    assert sapwood.eval(job["output"])["loss"] == pytest.approx(losses[3], 1e-5)
    assert sapwood.eval(job["output"], step=2)["loss"] == pytest.approx(losses[2], 1e-5)

    unmerged = tmp_path / "unmerged"
    sapwood.train(job, {"export.merge": False}, output=unmerged)
    assert sapwood.eval(unmerged)["loss"] == pytest.approx(losses[3], 1e-5)
    as_peft_has_it = sapwood.eval({"model": str(unmerged / "adapter"), "data.eval": job["data.train"]})
    assert as_peft_has_it["loss"] != pytest.approx(losses[3], 1e-5)


def test_a_server_does_not_take_the_adapter_for_the_result(job, model):
    run = Path(sapwood.train(job, LORA, qat="int4", steps=1)["output"])
    trained = Target(load([run, {"model": str(run)}]), run)
    with pytest.raises(sapwood.Refused, match="trained with qat"):
        share_a_base([trained, Target(load([{"model": str(model)}]), None)])
    base, adapters = share_a_base([trained])
    assert (base.stored.folder, adapters) == (run / "model", [None])


def test_a_run_resumes_to_the_same_bits_and_only_with_its_qat(job, tmp_path):
    job |= {"schedule": {"name": "constant", "warmup": 0}}
    sapwood.train(job, steps=1, output=tmp_path / "plain")
    assert "qat" not in json.loads((tmp_path / "plain/run.json").read_text())["identity"]
    with pytest.raises(sapwood.SapwoodError, match=r"qat \(was None, is int4\)"):
        sapwood.train(job, qat="int4", output=tmp_path / "plain")

    unbroken = sapwood.train(job, qat="int4", output=tmp_path / "unbroken")
    sapwood.train(job, qat="int4", steps=1)
    resumed = sapwood.train(job, qat="int4")
    assert_same_tensors(*(load_file(Path(run["model"], "model.safetensors")) for run in (resumed, unbroken)))


@pytest.mark.parametrize(
    ("family", "more", "cause"),
    [
        ("llama", {"lora.quantize": "nf4"}, "qat and lora.quantize"),
        ("llama", {"lora.dropout": 0.1}, "qat and lora.dropout"),
        ("llama", {"lora.dora": True}, "qat and lora.dora"),
        ("llama", {"precision": "fp8"}, "precision=fp8"),
        ("llama", {"precision": "fp16"}, "precision=fp16"),
        ("mpt", {}, "qat=q4_0 .* mpt family in GGUF"),
        ("gpt2", {"qat": "int4"}, "qat=int4 would round none"),
        ("llama-odd", {}, "qat=q4_0 would round none"),
        ("stablelm", {}, "qat can't be used"),
    ],
)
def test_what_it_cannot_go_with_is_refused_by_name(job, models, family, more, cause):
    with pytest.raises(sapwood.SapwoodError, match=cause):
        sapwood.plan(job, {"model": str(models(family)), "qat": "q4_0"} | more)


def test_the_plan_counts_the_rounded_weights_and_keeps_them_only_where_they_fit(model):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    settings = {"model": str(model), "init": "random", "model_config": sizes | {"head_dim": 128}, **LORA}
    settings |= {"data.max_length": 512, "batch.micro_tokens": 512, "memory.recompute": "full"}
    block_bytes = 2 * 4096 * (2 * 4096 + 2 * 256 + 3 * 14336)

    plain = sapwood.plan(settings, gpu="H100")
    roomy = sapwood.plan(settings, qat="q4_0", gpu="H100")
    added = roomy["memory_bytes"]["activations"] - plain["memory_bytes"]["activations"]
    assert added == pytest.approx(32 * block_bytes, rel=0.05)
    assert "once a step" in roomy["choices"]["qat"]["reason"]

    tight = sapwood.plan(settings, "memory.limit=20GiB", qat="q4_0", gpu="H100")
    assert tight["fits"] and "again in each pass" in tight["choices"]["qat"]["reason"]
    assert sapwood.plan(settings, qat="q4_0", gpu="T4")["precision"] == "fp32"
