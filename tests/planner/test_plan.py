"""It tells you first."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import sapwood
from bench import tensors

GIB = 2**30


@pytest.fixture
def sample(samples):
    return lambda name: str(samples / "models" / name)


def test_parameters_are_counted_exactly(sample):
    for model, lora, counts in [
        ("Llama-3.1-8B", {"rank": 8, "targets": ["q_proj", "v_proj"]}, (3_407_872, 8_033_669_120)),
        ("Mistral-7B-v0.3", {"rank": 64}, (167_772_160, 7_415_795_712)),
        ("Llama-3.1-70B", None, (70_553_706_496, 70_553_706_496)),
    ]:
        plan = sapwood.plan(sample(model), lora=lora, gpu="64xH100")
        assert (plan["trainable_parameters"], plan["parameters"]) == counts


def test_mistral_7b_on_four_t4s(sample):
    """mistral-finetune loaded the weights for this, and then crashed for want of bf16."""
    settings = sample("Mistral-7B-v0.3"), "lora.rank=64", "data.max_length=32768"
    plan = sapwood.plan(*settings, gpu="4xT4")
    assert (plan["precision"], plan["attention"], plan["fits"]) == ("fp16", "tiled", True)
    assert plan["peak_memory_bytes"] < 15 * GIB
    for setting, alternative in ("precision=bf16", "fp16"), ("precision=fp8", "fp16"), ("attention=flash", "tiled"):
        with pytest.raises(sapwood.Refused, match=f"^The .*T4.*={alternative}.*$"):
            sapwood.plan(*settings, setting, gpu="4xT4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "gpu", "settings", "keeping"),
    [
        ("Mistral-7B-v0.3", "4xT4", ["lora.rank=64", "data.max_length=32768", "memory.offload=none"], True),
        ("Llama-3.1-8B", "A100", ["memory.offload=none"], True),
        ("Llama-3.1-70B", "RTX4090", [], True),
    ],
)
def test_every_suggestion_fits_when_planned_again(sample, model, gpu, settings, keeping):
    plan = sapwood.plan(sample(model), *settings, gpu=gpu)
    assert not plan["fits"] and plan["suggestions"]
    assert (not plan["suggestion_changes_result"][0]) == keeping
    for overrides, changes in zip(plan["suggestions"], plan["suggestion_changes_result"], strict=True):
        assert sapwood.plan(sample(model), *settings, *overrides, gpu=gpu)["fits"]
        assert changes == any(
            not override.startswith(("memory.", "parallel.", "machine.", "batch.micro")) for override in overrides
        )


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        (["lora.quantize=nf4", "data.max_length=2048", "memory.limit=7.4GiB"], 7.4 * GIB),
        (["lora.rank=16", "data.max_length=131072"], 80 * GIB),
        (["optimizer.dtype=bf16", "memory.offload=none"], 80 * GIB),
    ],
)
def test_an_8b_model_fits_one_gpu(sample, settings, most):
    plan = sapwood.plan(sample("Llama-3.1-8B"), *settings, gpu="H100")
    assert plan["fits"] and plan["peak_memory_bytes"] <= most
    assert plan["precision"] == "bf16"


def test_with_room_to_spare_nothing_slow_is_chosen_and_the_time_says_what_it_assumes(sample):
    plan = sapwood.plan(sample("Llama-3.2-1B"), "lora.rank=8", "steps=1000", gpu="H100")
    assert (plan["recompute"], plan["offload"], plan["mlp_chunk"], plan["attention"]) == ("none", "none", None, "flash")
    at_peak = 1000 * 16 * 2048 * plan["flops_per_token"] / 989e12
    assert at_peak < plan["seconds"][0] < plan["seconds"][1] < 5 * at_peak
    assert "peak" in plan["time_assumption"]


def test_train_refuses_before_it_touches_the_weights_unless_overruled(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(sapwood.Refused, match=r"(?s)limit is 100 MiB.*memory\.limit=none"):
        sapwood.train(job, "memory.limit=100MiB", model=base)
    assert not Path(job["output"]).exists()
    assert sapwood.train(job, "memory.limit=none")["step"] == 3


@pytest.mark.slow
def test_the_command_prints_one_object_and_says_by_its_status_whether_it_fits(model):
    done = tiny.run("plan", {"model": str(model), "memory.limit": "1MiB"}, "--gpu", "2xL4", "--json")
    assert (done.returncode, json.loads(done.stdout)["fits"]) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("row", [2, 6, 15, -2, -1])
def test_the_plan_counts_the_tensors_that_a_step_makes_and_the_bytes_that_it_sends(row):
    """Sizes of tensors, which no machine changes. `make bench-tensors` has every row."""
    found = tensors.measure(*tensors.CASES[row])
    assert found.planned_memory == pytest.approx(found.memory, rel=0.1)
    assert found.planned_traffic == found.traffic


def test_a_cpus_forests_have_room_for_4096_tokens_in_any_layout(job):
    alone, sharded, adapters = (
        sapwood.plan(job, *more)["micro_tokens"]
        for more in ([], ["parallel.devices=2"], ["parallel.devices=2", "lora.rank=2"])
    )
    assert alone == adapters == sharded > 4096
