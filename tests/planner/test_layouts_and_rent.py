"""The planner weighs layouts, and says what to rent."""

import json

import pytest
import tiny

import sapwood
from bench import published
from bench.shapes import SHAPES

GIB = 2**30


@pytest.fixture
def shape(tmp_path):
    def folder(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(SHAPES[name] | {"max_position_embeddings": 8192}))
        return str(tmp_path / name)

    return folder


def test_auto_takes_the_first_layout_and_each_listed_one_plans_as_listed(shape):
    settings = shape("Qwen3-30B-A3B"), "batch.examples=128", "parallel.layout=auto", "parallel.tensor=1"
    plan = sapwood.plan(*settings, gpu="16xH200")
    assert len(plan["layouts"]) == 5 and plan["tokens_per_second"] == plan["layouts"][0]["tokens_per_second"]
    speeds = [layout["tokens_per_second"] for layout in plan["layouts"] if not layout["tight"]]
    assert speeds == sorted(speeds, reverse=True)
    assert "expert" in plan["layout"] and not any("tensor" in one["layout"] for one in plan["layouts"])
    last = plan["layouts"][-1]
    again = sapwood.plan(*settings, *last["overrides"], gpu="16xH200")
    assert [again[key] for key in ("layout", "peak_memory_bytes")] == [last["layout"], last["peak_memory_bytes"]]


def test_a_slow_network_calls_for_a_pipeline(shape):
    settings = shape("Llama-70B"), "batch.examples=256", "data.max_length=4096", "parallel.layout=auto"
    fast, slow = (sapwood.plan(*settings, f"machine.network={speed}", gpu="32xH100") for speed in (50, 1))
    assert "pipeline 4" in slow["layout"] and slow["machine"] == {"gpus": 8, "link": 450, "network": 1}
    assert fast["tokens_per_second"] > slow["tokens_per_second"]


def test_gpus_that_get_no_example_make_nothing_faster(shape):
    few, many = (sapwood.plan(shape("Llama-8B"), "steps=100", gpu=f"{count}xH100") for count in (16, 512))
    assert (few["idle_devices"], many["idle_devices"]) == (0, 496)
    assert many["seconds"][0] >= few["seconds"][0]
    assert many["gpu_hours"] == pytest.approx([512 * seconds / 3600 for seconds in many["seconds"]])


def test_the_host_and_the_disk_count(shape):
    settings = shape("Llama-70B"), "steps=1", "data.max_length=1024", "memory.limit=90GiB"
    plan = sapwood.plan(*settings, gpu="8xH100")
    assert not plan["fits"] and ["machine.memory=2048GiB"] in plan["suggestions"]
    # Two moments are offloaded, and a save copies them and the weights.
    assert plan["machine_memory_bytes"] == pytest.approx(20 * plan["parameters"], rel=0.02)
    assert plan["disk_bytes"] == pytest.approx((12 + 2) * plan["parameters"], rel=0.2)
    assert sapwood.plan(*settings, "machine.memory=2TB", gpu="8xH100")["fits"]


def test_a_gpu_can_be_described_by_its_figures(shape):
    settings = shape("Llama-8B"), "lora.rank=8", "steps=100", "memory.limit=79.1GiB"
    with pytest.raises(sapwood.Refused, match=r"machine\.tflops"):
        sapwood.plan(*settings, gpu="X900")
    figures = {"tflops": 989, "link": 450}
    new, known = (sapwood.plan(*settings, gpu=name, machine=figures) for name in ("2xX900", "2xH100"))
    assert (new["device"], new["devices"], new["seconds"]) == ("X900", 2, known["seconds"])


def test_memory_is_planned_for_the_steps_that_the_data_has(model, tmp_path):
    rows = [{"input_ids": [n, *range(9)]} for n in range(63)] + [{"input_ids": list(range(300))}]
    data = {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}
    real, as_if_long = (
        sapwood.plan(model=str(model), data=own, gpu="H100")["memory_bytes"]["activations"]
        for own in (data, {"max_length": 300})
    )
    assert real / as_if_long == pytest.approx(512 / (16 * 300), rel=0.2)


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", "parallel.expert=2", "has none"),
        ("mixtral", "parallel.expert=3", "divide the model's 4 experts"),
        ("mixtral", "parallel.expert=4 parallel.devices=2", "multiple of 4"),
        ("llama", "parallel.pipeline=4", "can fill only 3"),
        ("llama", "parallel.interleave=2", "only with a pipeline"),
    ],
)
def test_a_layout_that_cant_be_is_refused(models, family, settings, words):
    with pytest.raises(sapwood.Refused, match=words):
        sapwood.plan(str(models(family)), *settings.split())


@pytest.mark.parametrize(
    ("name", "settings", "tokens_per_second", "reserved_gib"),
    [
        ("Llama-8B", "data.max_length=4096 batch.examples=4 lora.rank=16", 14_882, 53.3),
        ("Llama-2.65B", "data.max_length=2048 batch.examples=16", 26_032, 63.4),
    ],
)
def test_the_plan_is_near_what_an_h100_measured(shape, name, settings, tokens_per_second, reserved_gib):
    plan = sapwood.plan(shape(name), *settings.split(), gpu="H100")
    assert plan["tokens_per_second"] == pytest.approx(tokens_per_second, rel=0.12)
    with_context = reserved_gib * GIB + 762 * 2**20
    assert with_context <= plan["peak_memory_bytes"] <= 1.1 * with_context


@pytest.mark.slow
def test_the_time_model_is_near_published_runs():
    ratios = sorted(published.modelled(run) / run.tokens_per_second for run in published.RUNS)
    assert ratios[0] > 0.4 and ratios[-1] < 1.8 and 0.75 < ratios[len(ratios) // 2] < 1.33
