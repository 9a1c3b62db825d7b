import pytest
import tiny
import yaml

import sapwood
from sapwood._config.load import flattened, load

# For each sample: the model, the GPUs, settings worked out by hand, and one of its keys that has no equivalent.
SAMPLES = {
    "torchtune_1B_lora.yaml": (
        "Llama-3.2-1B",
        "H100",
        {"batch.examples": 4 * 8, "lora.rank": 64, "lora.alpha": 128, "schedule.warmup": 100, "optimizer.clip": None}
        | {"lora.targets": ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], "optimizer.lr": 3e-4},
        "log_peak_memory_stats",
    ),
    "torchtune_8B_full.yaml": (
        "Llama-3.1-8B",
        "4xH100",
        {"batch.examples": 2 * 4, "lora": None, "schedule.name": "constant", "schedule.warmup": 0}
        | {"optimizer.weight_decay": 0.01, "memory.recompute": "full", "data.train_on": "all"},
        "custom_sharded_layers",
    ),
    "torchtitan_llama3_8b.toml": (
        "Llama-3.1-8B",
        "64xA100",
        {"batch.tokens": 64 * 8192, "init": "random", "steps": 1000, "schedule.name": "linear", "schedule.warmup": 200}
        | {"optimizer.betas": [0.9, 0.95], "optimizer.weight_decay": 0.1, "memory.recompute": "selective"},
        "quantize.linear.float8.filter_fqns",
    ),
    "mistral-finetune_7B.yaml": (
        "Mistral-7B-v0.3",
        "4xT4",
        {"batch.tokens": 32768, "lora.alpha": 128, "optimizer.lr": 6e-5, "schedule.warmup": 0.05, "steps": 300},
        "wandb.offline",
    ),
    "llm-foundry_mpt-3b.yaml": (
        "MPT-7B",
        "8xH100",
        {"batch.tokens": 512 * 2048, "steps": 51500, "schedule.warmup": 100, "schedule.floor": 0.1, "seed": 17}
        | {"model_config.hidden_size": 2560, "eval.every": 5000},
        "fsdp_config.limit_all_gathers",
    ),
}


def settings_in(text):
    return dict(flattened(load([yaml.safe_load(text), "model=any"]).model_dump(mode="json", by_alias=True)))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_keeps_its_meaning_and_is_planned(samples, tmp_path, name):
    model, gpu, expected, left = SAMPLES[name]
    (file := tmp_path / "imported.yaml").write_text(text := sapwood.import_config(samples / "configs" / name))
    assert {key: settings_in(text)[key] for key in expected} == expected
    assert f"#   {left}: " in text
    assert "To mend" not in text
    assert sapwood.plan(file, model=samples / "models" / model, gpu=gpu)["fits"]


def test_llama_recipes_flags_come_from_a_script_or_the_command_line(tmp_path):
    flags = (
        "--model_name m --enable_fsdp --use_peft --lora_config.r=4 --batch_size_training 2 --freeze_layers --lr 3e-4"
    )
    flags += " --batching_strategy padding --num_epochs 2 --gamma 0.8"
    (script := tmp_path / "run.sh").write_text(
        f"# it's ours\ntorchrun --nnodes 2 --nproc_per_node 4 \\\n  x.py {flags}\n"
    )
    text = sapwood.import_config(script)
    expected = {"batch.examples": 16, "lora.rank": 4, "lora.alpha": 32, "optimizer.lr": 3e-4, "schedule.floor": 0.8}
    assert {key: settings_in(text)[key] for key in expected} == expected
    assert "#   freeze_layers: true" in text
    assert tiny.run("import", {}, "--devices", 8, *flags.split()).stdout == text


def test_a_layout_divides_the_devices_that_the_batch_is_counted_on(tmp_path):
    (file := tmp_path / "run.toml").write_text(
        "[training]\nseq_len = 128\nlocal_batch_size = 3\n[lr_scheduler]\ndecay_ratio = 0.25\n"
        "[parallelism]\ntensor_parallel_degree = 2\ncontext_parallel_degree = 2\ndata_parallel_replicate_degree = 2\n"
    )
    found = settings_in(sapwood.import_config(file, devices=16))
    assert [found[f"parallel.{key}"] for key in ("replicas", "tensor", "context")] == [2, 2, 2]
    assert (found["batch.tokens"], found["schedule.name"], found["schedule.decay"]) == (4 * 3 * 128, "wsd", 0.25)


def test_what_is_listed_stays_a_comment_and_holds_no_secret(tmp_path):
    theirs = {"model_id_or_path": "m", "wandb": {"key": "5ec2e7"}, "odd\nseed: 9": "x\nseed: 9"}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(theirs))
    text = sapwood.import_config(file)
    assert settings_in(text)["seed"] == 0
    assert "wandb.key" in text and "5ec2e7" not in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: m", "isn't a config from"),
        ("model_id_or_path: m\nseq_len: long", "seq_len should be"),
        ("a" * 2**19, "limit"),
    ],
    ids=["unknown", "impossible", "huge"],
)
def test_a_file_that_cant_be_imported_is_refused(tmp_path, content, cause):
    (file := tmp_path / "run.yaml").write_text(content)
    with pytest.raises(sapwood.Refused, match=cause):
        sapwood.import_config(file)
