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
    without_tokenizer = "tokenizer=null"  # so that the data, which isn't here, isn't read
    assert sapwood.plan(file, without_tokenizer, model=samples / "models" / model, gpu=gpu)["fits"]


def test_llama_recipes_flags_come_from_a_script_or_the_command_line(tmp_path):
    flags = "--model_name m --enable_fsdp --use_peft --lora_config.r=4 --batch_size_training 2 --low_cpu_fsdp --lr 3e-4"
    flags += " --batching_strategy padding --num_epochs 2 --gamma 0.8"
    (script := tmp_path / "run.sh").write_text(
        f"# it's ours\ntorchrun --nnodes 2 --nproc_per_node 4 \\\n  x.py {flags}\n"
    )
    text = sapwood.import_config(script)
    expected = {"batch.examples": 16, "lora.rank": 4, "lora.alpha": 32, "optimizer.lr": 3e-4, "schedule.floor": 0.8}
    assert {key: settings_in(text)[key] for key in expected} == expected
    assert "#   low_cpu_fsdp: true" in text
    assert tiny.run("import", {}, "--devices", 8, *flags.split()).stdout == text


def test_a_layout_divides_the_devices_that_the_batch_is_counted_on(tmp_path):
    (file := tmp_path / "run.toml").write_text(
        "[training]\nseq_len = 128\nlocal_batch_size = 3\n[lr_scheduler]\ndecay_ratio = 0.25\n"
        "[parallelism]\ntensor_parallel_degree = 2\ncontext_parallel_degree = 2\ndata_parallel_replicate_degree = 2\n"
    )
    found = settings_in(sapwood.import_config(file, devices=16))
    assert [found[f"parallel.{key}"] for key in ("replicas", "tensor", "context")] == [2, 2, 2]
    assert (found["batch.tokens"], found["schedule.name"], found["schedule.decay"]) == (4 * 3 * 128, "wsd", 0.25)


def test_a_pipeline_and_divided_experts_are_kept(tmp_path):
    (file := tmp_path / "run.toml").write_text(
        "[training]\nseq_len = 128\nlocal_batch_size = 3\n[parallelism]\npipeline_parallel_degree = 2\n"
        "pipeline_parallel_schedule = 'Interleaved1F1B'\nexpert_parallel_degree = 4\n"
    )
    found = settings_in(sapwood.import_config(file, devices=16))
    assert [found[f"parallel.{key}"] for key in ("pipeline", "interleave", "expert")] == [2, 2, 4]
    assert found["batch.tokens"] == 8 * 3 * 128


def test_what_is_listed_stays_a_comment_and_holds_no_secret(tmp_path):
    theirs = {"model_id_or_path": "m", "wandb": {"key": "5ec2e7", "odd": "x\nseed: 9"}, "odd\nseed: 9": None}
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


TUNE = {"model": {"_component_": "llama3_8b"}, "batch_size": 2}
FOUNDRY = {"global_train_batch_size": 8, "max_seq_len": 64, "model": {"pretrained_model_name_or_path": "m"}}
ALPACA = {"_component_": "torchtune.datasets.alpaca_dataset"}


def imported(tmp_path, theirs):
    (file := tmp_path / ("run.toml" if isinstance(theirs, str) else "run.yaml")).write_text(
        theirs if isinstance(theirs, str) else yaml.safe_dump(theirs)
    )
    return sapwood.import_config(file)


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (FOUNDRY | {"load_path": "s3://old/ep1.pt"}, "load_path"),
        (FOUNDRY | {"optimizer": {"name": "decoupled_lionw"}}, "decoupled_lionw"),
        ('[training]\nseq_len = 8\n[checkpoint]\ninitial_load_path = "old"', "initial_load_path"),
        (TUNE | {"loss": {"_component_": "torchtune.rlhf.loss.PPOLoss"}}, "PPOLoss"),
        (TUNE | {"teacher_model": {"_component_": "llama3_70b"}, "kd_ratio": 0.5}, "kd_ratio"),
        (TUNE | {"quantizer": {"_component_": "Int8DynActInt4WeightQATQuantizer"}}, "quantizer"),
        (TUNE | {"optimizer": {"_component_": "bitsandbytes.optim.Lion"}}, "Lion"),
        (TUNE | {"dataset": ALPACA | {"split": "train[10%:]"}}, "has no equivalent"),
        (TUNE | {"a_key_of_next_year": 3}, "a_key_of_next_year"),
        ({"model_name": "m", "freeze_layers": True}, "freeze_layers"),
    ],
    ids=lambda case: case if isinstance(case, str) and "\n" not in case else "",
)
def test_what_changes_the_training_and_has_no_equivalent_is_refused(tmp_path, theirs, cause):
    with pytest.raises(sapwood.Refused, match=cause):
        imported(tmp_path, theirs)


def loader(**dataset):
    return FOUNDRY | {"train_loader": {"name": "finetuning", "dataset": dataset}}


def streamed(duration="100ba", **dataset):
    return FOUNDRY | {"max_duration": duration, "train_loader": {"name": "text", "dataset": dataset}}


def streams(key, *amounts):
    return {f"v{index}.1": {"local": f"d{index}", key: amount} for index, amount in enumerate(amounts)}


C4 = {"path": "allenai/c4", "name": "en"}


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (
            streamed(local="cache", remote="s3://b/c4/", split="train", predownload=8, eos_token_id=0)
            | {"eval_loader": {"dataset": {"local": "c4", "remote": None, "split": "val"}}},
            {"train": [{"path": "s3://b/c4/train"}], "eval": ["c4/val"], "stream": True},
        ),
        (
            streamed(streams=streams("proportion", 0.7, 0, 0.3), split="train"),
            {"train": [{"path": "d0/train", "weight": 0.7}, {"path": "d2/train", "weight": 0.3}]},
        ),
        (
            streamed("2ep", streams=streams("choose", 300, 100)),
            {"train": [{"path": "d0", "weight": 300}, {"path": "d1", "weight": 100}], "steps": 100, "epochs": None},
        ),
        (
            streamed("3ep", streams=streams("repeat", 0.5, None)),
            {"train": [{"path": "d0"}, {"path": "d1"}, {"path": "d1"}], "epochs": 1.5},
        ),
        (streamed("3ep", local="d", epoch_size=80), {"steps": 30}),
        (loader(local="chats"), {"train": [{"path": "chats"}], "train_on": "last", "stream": None}),
        (
            '[training]\nseq_len = 8\ndataset = "c4"\n[validation]\nenable = true\nfreq = 50',
            {"train": C4, "stream": True, "eval": C4 | {"split": "validation"}},
        ),
        ('[training]\nseq_len = 8\ndataset = "c4_test"\ndataset_path = "mine"', {"train": {"path": "mine"}}),
    ],
)
def test_streamed_data_is_carried_over(tmp_path, theirs, expected):
    text = imported(tmp_path, theirs)
    settings = yaml.safe_load(text)
    settings |= settings["data"]
    assert {key: settings.get(key) for key in expected} == expected and "To mend" not in text


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ({"streams": streams("choose", 300, None)}, "Give each stream a proportion"),
        ({"streams": streams("repeat", 0.137, 1)}, "Give each stream a proportion"),
        ({"local": "d", "token_encoding_type": "uint16"}, "token_encoding_type"),
        ({"local": "d", "mlm_probability": 0.15}, "mlm_probability"),
    ],
)
def test_streams_that_have_no_equivalent_are_refused(tmp_path, dataset, cause):
    with pytest.raises(sapwood.Refused, match=cause):
        imported(tmp_path, streamed(**dataset))


PHI = {"_component_": "lora_phi3_mini", "lora_attn_modules": ["q_proj", "v_proj"], "apply_lora_to_mlp": True}


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (
            "[training]\nseq_len = 8\n[debug]\nseed = 5\n"
            '[checkpoint]\ninitial_load_path = "hf"\ninitial_load_in_hf = true',
            {"model": "hf", "init": "pretrained", "seed": 5},
        ),
        (
            FOUNDRY
            | {"global_seed": 3, "model": FOUNDRY["model"] | {"config_overrides": {"rope_scaling": {"factor": 2}}}},
            {"seed": 3, "model_config.rope_scaling.factor": 2},
        ),
        (loader(hf_name="json", hf_kwargs={"data_files": {"train": "a.jsonl"}}), {"data.train.path": "a.jsonl"}),
        (loader(hf_name="json", hf_kwargs={"data_dir": "d"}, split="test"), {"data.train.split": "test"}),
        (TUNE | {"model": PHI}, {"lora.targets": ["qkv_proj", "gate_up_proj", "down_proj"]}),
        (TUNE | {"dataset": ALPACA | {"split": "train[:95%]"}}, {"data.eval": 0.05, "data.train.split": None}),
        (TUNE | {"dataset": ALPACA | {"split": "train[:100]"}}, {"data.train.limit": 100, "data.train.split": "train"}),
        (TUNE | {"dataset": [ALPACA, ALPACA]}, {"data.train": [{"path": "tatsu-lab/alpaca"}] * 2}),
    ],
)
def test_what_has_an_equivalent_is_translated(tmp_path, theirs, expected):
    text = imported(tmp_path, theirs)
    found = dict(flattened(yaml.safe_load(text)))
    assert {key: found.get(key) for key in expected} == expected and "To mend" not in text


@pytest.mark.parametrize(
    "theirs", [loader(hf_name="a/b", preprocessing_fn="my.code:rows"), TUNE | {"dataset": {"_component_": "my.rows"}}]
)
def test_data_that_code_makes_is_named_and_left_to_fill_in(tmp_path, theirs):
    text = imported(tmp_path, theirs)
    assert (
        "train" not in yaml.safe_load(text).get("data", {})
        and "data.train" in text
        and "Sapwood doesn't run" in " ".join(text.replace("#", "").split())
    )


TRL = {
    "model_name_or_path": "m",
    "dataset_name": "a/b",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
}
AXOLOTL = {
    "base_model": "m",
    "datasets": [{"path": "a/b", "type": "alpaca"}],
    "micro_batch_size": 2,
    "sequence_len": 64,
}
FACTORY = {"model_name_or_path": "m", "stage": "sft", "dataset": "identity", "per_device_train_batch_size": 3}


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (
            TRL,
            {"batch.examples": 8, "epochs": 3, "optimizer.lr": 2e-5, "schedule.name": "linear", "schedule.warmup": 0},
        ),
        (
            TRL | {"packing": True, "max_length": 128, "max_steps": 9},
            {"batch.tokens": 1024, "steps": 9, "epochs": None},
        ),
        (
            TRL | {"use_peft": True, "load_in_4bit": True},
            {"lora.alpha": 32, "lora.dropout": 0.05, "lora.quantize": "nf4"},
        ),
        (TRL | {"max_tool_calling_iterations": 3}, {"grpo.max_turns": 4}),
        (TRL | {"beta": 0.3, "loss_type": "ipo"}, {"dpo.beta": 0.3, "dpo.loss": "ipo", "optimizer.lr": 1e-6}),
        (
            TRL | {"num_generations": 4, "reward_funcs": ["my.rewards.f"]},
            {"batch.examples": 2, "grpo.rewards.my.rewards:f": 1},
        ),
        (
            AXOLOTL | {"sample_packing": True, "adapter": "qlora", "lora_r": 4, "lora_target_linear": True},
            {"batch.tokens": 128, "lora.rank": 4, "lora.quantize": "nf4", "schedule.name": "cosine"},
        ),
        (
            AXOLOTL
            | {"val_set_size": 0.1, "optimizer": "adamw_bnb_8bit", "warmup_ratio": 0.1, "train_on_inputs": True},
            {"data.eval": 0.1, "optimizer.name": "adamw8bit", "schedule.warmup": 0.1, "data.train_on": "all"},
        ),
        (
            FACTORY | {"lora_rank": 4, "mask_history": True},
            {"lora.rank": 4, "data.train_on": "last", "batch.examples": 3},
        ),
        (FACTORY | {"stage": "pt", "finetuning_type": "full"}, {"batch.tokens": 3 * 2048, "lora.rank": None}),
        (FACTORY | {"stage": "dpo", "pref_beta": 0.2, "pref_loss": "orpo"}, {"dpo.beta": 0.2, "dpo.loss": "orpo"}),
    ],
)
def test_trls_axolotls_and_llama_factorys_configs_keep_their_meaning(tmp_path, theirs, expected):
    test_what_has_an_equivalent_is_translated(tmp_path, theirs, expected)


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (TRL | {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        (TRL | {"beta": 0.1, "loss_type": "apo_zero"}, "apo_zero"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": "my.strategy"}]}, "my.strategy"),
        (AXOLOTL | {"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]}, "SpectrumPlugin"),
        (AXOLOTL | {"adapter": "lora", "lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (FACTORY | {"stage": "ppo"}, "ppo"),
        (FACTORY | {"use_galore": True}, "use_galore"),
    ],
)
def test_their_missing_features_are_refused_by_name(tmp_path, theirs, cause):
    test_what_changes_the_training_and_has_no_equivalent_is_refused(tmp_path, theirs, cause)


def test_their_keys_typed_here_get_a_pointer():
    from sapwood._config.explain import settings
    from sapwood._config.other_names import ELSEWHERE

    assert set(ELSEWHERE.values()) <= dict(settings()).keys()
    for key, words in {
        "gradient_accumulation_steps": "batch.examples is a whole step's",
        "sample_packing": "always packed",
        "cutoff_len": '"data.max_length"',
        "lora.lora_alpha": '"lora.alpha"',
    }.items():
        with pytest.raises(sapwood.Refused, match=words):
            load(["model=m", f"{key}=4"])
