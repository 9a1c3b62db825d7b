"""The ways to fit: which keep the result, and that the others are what they claim to be."""

import json
import os
import sys
from pathlib import Path

import faults
import pytest
import tiny
import torch
from peft import PeftModel
from reference import theirs
from torchao.optim import AdamW8bit
from torchao.quantization import to_nf4

import sapwood
from sapwood._config import schema
from sapwood._kernels import nf4
from sapwood._models.decoder import Decoder
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._runtime.world import World
from sapwood._training.optimizer import Optimizer


def figures(run):
    return [value for entry in tiny.metrics(run) for value in (entry["loss"], entry["grad_norm"])]


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}])
@pytest.mark.parametrize("memory", [{"offload": "all"}, {"mlp_chunk": 16}, {"mlp_chunk": 16, "recompute": "selective"}])
def test_offloading_and_chunks_keep_the_result(job, tmp_path, lora, memory):
    sapwood.train(job, lora=lora, output=tmp_path / "plain")
    sapwood.train(job, lora=lora, memory=memory)
    assert figures(job["output"]) == pytest.approx(figures(tmp_path / "plain"), rel=1e-5)


def test_a_step_that_runs_out_of_memory_is_done_again_in_smaller_forests(job, tmp_path, monkeypatch, capsys):
    sapwood.train(job, output=tmp_path / "plain")
    forward = Decoder.forward

    def hungry(self, inputs, scale):
        scores = forward(self, inputs, scale)
        if len(inputs.forest.sequence_ids) > 1:  # part of the way through the backward pass
            self.blocks[0].mlp.up_proj.weight.grad = torch.ones(48, 32)
            scores.loss.register_hook(lambda _: torch.empty(2**50))
        return scores

    monkeypatch.setattr(Decoder, "forward", hungry)
    sapwood.train(job)
    assert "memory ran out in step 1" in capsys.readouterr().err
    assert figures(job["output"]) == pytest.approx(figures(tmp_path / "plain"), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_has_torchaos_codes(dtype):
    weight = torch.randn(300, 576, generator=torch.Generator().manual_seed(0))
    packed = nf4.pack(weight, 64, dtype)
    assert torch.equal(packed.view(torch.uint8)[..., :32].flatten(), to_nf4(weight, 64, 4).quantized_data)
    found = nf4.NF4(64, weight.device).unpack(packed, dtype).float()
    assert (found - to_nf4(weight, 64, 4).get_original_weight()).norm() < 5e-3 * weight.norm()


def test_qlora_verifies_and_merges_into_the_model_that_was_trained(job):
    job |= {"lora": {"rank": 4, "quantize": "nf4"}, "data.eval": job["data.train"]}
    assert sapwood.verify(job)["gradient_error"] < 1e-5
    assert sapwood.verify(job, precision="fp16")["ok"]
    last = sapwood.train(job)
    assert sapwood.eval(job["output"], "eval.max_new_tokens=1")["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert PeftModel.from_pretrained(theirs(job["model"]), last["adapter"]).peft_config["default"].r == 4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_qlora_verifies_on_two_ranks(job, precision):
    assert sapwood.verify(job, "lora.quantize=nf4", "parallel.devices=2", precision=precision)["ok"]


def optimizer_for(weight, **settings):
    return Optimizer({"w": weight}, schema.Optimizer(clip=None, **settings), Mesh(World("cpu"), ParallelDims()), False)


def test_the_8_bit_optimizer_follows_torchaos():
    torch.manual_seed(0)
    ours, reference = (torch.nn.Parameter(torch.zeros(64, 128)) for _ in range(2))
    optimizer, other = (
        optimizer_for(ours, name="adamw8bit"),
        AdamW8bit([reference], 0.01, weight_decay=0, block_size=64),
    )
    for _ in range(10):
        ours.grad = torch.randn(64, 128) + 0.3
        reference.grad = ours.grad.clone()
        optimizer.step(0.01, 1.0)
        with torch.compiler.set_stance("force_eager"):
            other.step()
    assert (ours - reference).norm() < 1e-3 * reference.norm()
    assert sum(part.values.nbytes for part in optimizer.parts().values()) < 6.2 * ours.numel()


def test_bf16_weights_add_up_updates_far_below_their_spacing():
    weight = torch.nn.Parameter(torch.ones(100, 100, dtype=torch.bfloat16))
    optimizer = optimizer_for(weight, dtype="bf16")
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1e-4, 1.0)
    assert weight.float().mean().item() == pytest.approx(1 - 100 * 1e-4, abs=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [{"name": "adamw8bit"}, {"dtype": "bf16"}])
def test_small_optimizers_learn_and_resume_to_the_same_bits(job, tmp_path, optimizer):
    job |= {"optimizer": optimizer, "precision": "bf16", "steps": 12, "checkpoint.keep_every": 6}
    sapwood.train(job)
    sapwood.train(job, resume_from=f"{job['output']}/checkpoints/step-6", output=tmp_path / "branch")
    assert figures(job["output"])[-2] < 0.7 * figures(job["output"])[0]
    assert figures(tmp_path / "branch") == figures(job["output"])[12:]
    assert json.loads(Path(job["output"], "run.json").read_text())["finished"]


@pytest.mark.parametrize("block", [4, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_masked_nf4_weight_has_no_nan_word_and_the_same_values(dtype, block):
    weight = torch.randn(2, 300, 576, generator=torch.Generator().manual_seed(0))
    plain, masked = (nf4.pack(weight, block, dtype, is_masked) for is_masked in (False, True))
    assert not masked.isnan().any() and (plain.isnan().any() or (dtype, block) == (torch.float32, 4))
    expected = nf4.NF4(block, weight.device).unpack(plain, dtype)
    assert torch.equal(nf4.NF4(block, weight.device, is_masked=True).unpack(masked, dtype), expected)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sharded_qlora_keeps_its_base_through_copies_that_change_a_nan(job, tmp_path, precision):
    """The ranks have CUDA's quirks, and only a base that is sharded goes through those copies."""
    job |= {"lora": {"rank": 4, "quantize": "nf4"}, "precision": precision, "steps": 1}
    job |= {"parallel.devices": 2}
    for name, fault in ("whole", {}), ("cuda", faults.environment("shard_frozen_weights")):
        done = tiny.run("train", job | {"output": str(tmp_path / name)}, env=os.environ | fault)
        assert done.returncode == 0, done.stderr
    assert tiny.metrics(tmp_path / "cuda")[0]["loss"] == tiny.metrics(tmp_path / "whole")[0]["loss"]


@pytest.mark.parametrize("setting", ["lora.quantize=nf4", "optimizer.name=adamw8bit"])
def test_a_missing_torchao_is_named_before_the_run_begins(job, monkeypatch, setting):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(sapwood.Refused, match=r"needs an extra: pip install 'sapwood\[torchao\]'"):
        sapwood.train(job, setting)
    assert not Path(job["output"], "run.json").exists()
