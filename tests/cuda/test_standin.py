"""Whole runs of PyTorch's CUDA build on the stand-in driver, which finds errors and counts, but computes nothing."""

import json
import math
import random
import re
import subprocess
import sys
from functools import cache
from itertools import cycle, pairwise
from pathlib import Path

import matrix
import methods
import pytest
import seeing
import standin
import tiny

import sapwood

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not standin.is_possible(), reason="needs a CUDA 13 build of PyTorch, as `make test-oldest` has"),
]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "max_position_embeddings": 4096}
TRAINED = {
    "all": {},
    "lora": {"lora": {"rank": 8}, "new_tokens": ["<new>"]},
    "dropout": {"lora": {"rank": 4, "dropout": 0.1}},
    "dora": {"lora": {"rank": 8, "dora": True}},
    "qlora": {"lora": {"rank": 8, "quantize": "nf4"}},
}
QAT = {"q4_0": {"qat": "q4_0", **TRAINED["lora"]}, "int4": {"qat": "int4"}}
OPTIMIZERS = {"adamw": {}, "adamw8bit": {"name": "adamw8bit"}, "muon": {"name": "muon"}, "bf16": {"dtype": "bf16"}}
LAYOUTS = {"alone": {}, "sharded": {"devices": 2}} | {
    name: {"devices": 2, name: 2} for name in ("replicas", "context", "tensor")
}
STAGED = {"pipeline": {"devices": 2, "pipeline": 2}}  # the first of two stages
OPTIONS = {
    "precision": ["fp32", "fp16", "bf16", "fp8", "fp8_rowwise"],
    "trained": list(TRAINED),
    "optimizer": list(OPTIMIZERS),
    "layout": list(LAYOUTS),
    "family": ["llama", "gemma2", "qwen3-moe"],
    "pairs": [False, True],
    "attention": ["tiled", "flash"],
    "compile": [False, True],
    "recompute": ["none", "selective", "full"],
    "offload": ["none", "activations", "optimizer", "all"],
    "mlp_chunk": ["none", 96],
    "share": [False, True],
}


def is_allowed(case):
    """What the config and the plan refuse, with a message, is left out. So is a T4's loop over experts, which waits."""
    gpu, precision = case["gpu"], case["precision"]
    return not (
        (gpu == "T4" and precision not in ("fp32", "fp16"))
        or (gpu == "T4" and case["family"] == "qwen3-moe" and not case["compile"])
        or (gpu == "A100" and "fp8" in precision)
        or (case["attention"] == "flash" and (gpu == "T4" or precision == "fp32"))
        or ("fp8" in precision and case["trained"] in ("dora", "qlora"))
        or (case["optimizer"] == "bf16" and precision in ("fp32", "fp16"))
        or (case["offload"] in ("activations", "all") and case["recompute"] != "full")
    )


def cases(gpu):
    """Each pair of cards meets every pair of options between them. Compiling costs far more than all else."""
    cards = ["T4", "H100"] if gpu in ("T4", "H100") else ["A100", "B200"]
    shared = matrix.every_pair({"gpu": cards} | OPTIONS, is_allowed, cost=lambda case: 1 + 10 * case["compile"])
    return [case for case in shared if case["gpu"] == gpu]


def train_on(gpu, settings, folder, program="standin.runs"):
    (folder / "cases.json").write_text(json.dumps(settings))
    command, environment = [sys.executable, "-m", program, folder], standin.environment(gpu)
    done = subprocess.run(command, cwd=Path(matrix.__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "results.json").read_text())


def varied_rewards(folder):
    """All that is read back is zero, so every group's rewards are flat unless they go by the sample's number."""
    file = folder / "mine.py"
    file.write_text("def count(completions):\n    return list(range(len(completions)))\n")
    return {"grpo.rewards": f"{file}:count"}


def by_step(result, what):
    return [after[what] - before[what] for before, after in pairwise(result["counts"])]


@cache
def cases_for_kinds():
    """Each kind of layer, with each number format and layout. Compiled, each would take minutes."""
    usual = {"gpu": "H100", "optimizer": "adamw", "pairs": False, "offload": "none", "mlp_chunk": "none", "share": True}
    ways = [
        {"precision": "fp8_rowwise", "trained": "dropout", "layout": "tensor", "recompute": "selective"},
        {"precision": "bf16", "trained": "all", "layout": "context", "recompute": "full", "optimizer": "muon"},
        {"precision": "bf16", "trained": "qlora", "layout": "sharded", "recompute": "none", "mlp_chunk": 96},
    ]
    found = [
        usual | way | {"family": one, "attention": "tiled", "compile": False} for one in tiny.KINDS for way in ways
    ]
    mtp = [usual | way | {"family": "deepseek-v3-mtp", "attention": "tiled", "compile": False} for way in ways]
    sinks = {"family": "gpt-oss", "attention": "flash", "compile": False, "layout": "alone"}
    stages = [one | {"layout": "pipeline", "share": False} for one in found[4::7]]
    qat = usual | {"family": "llama", "precision": "bf16", "attention": "flash", "compile": False}
    qat_ways = [
        {"trained": "q4_0", "layout": "sharded", "recompute": "selective", "compile": True},
        {"trained": "int4", "layout": "tensor", "recompute": "full"},
        {"trained": "q4_0", "layout": "alone", "recompute": "none", "family": "mixtral"},
    ]
    return [*found, *mtp, usual | ways[1] | sinks, *stages, *(qat | way for way in qat_ways)]


def wide(family):
    heads = {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32, "head_dim": ...}
    return WIDE | {
        "deepseek-v3": heads,
        "gemma4": {"global_head_dim": 512},
        "qwen3.5-moe": {"intermediate_size": ...},
        "qwen4-exp": {"intermediate_size": ..., "indexer_head_dim": 64},
    }.get(family.removesuffix("-mtp"), {})


@pytest.mark.parametrize("gpu", ["T4", "H100", "kinds", *tiny.wide("A100", "B200")])
def test_every_pair_of_options_takes_three_steps_with_one_wait_each(models, chats, tmp_path, gpu):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(32))

    def settings(case):
        return (TRAINED | QAT)[case["trained"]] | {
            "model": str(models(case["family"], **wide(case["family"]))),
            "data.train": str(pairs if case["pairs"] else chats),
            "steps": 4,  # the last also saves, which waits
            "batch": {"examples": 8, "micro_tokens": 256, "share_prefixes": case["share"]},
            "optimizer": OPTIMIZERS[case["optimizer"]],
            "memory": {key: case[key] for key in ("recompute", "offload", "mlp_chunk")},
            **{f"parallel.{key}": value for key, value in (LAYOUTS | STAGED)[case["layout"]].items()},
            **{key: case[key] for key in ("precision", "attention", "compile")},
        }

    own = cases_for_kinds() if gpu == "kinds" else cases(gpu)
    wrong = []
    for case, result in zip(own, train_on(own[0]["gpu"], list(map(settings, own)), tmp_path), strict=True):
        if "error" in result or result["warnings"] or by_step(result, "waits") != [1, 1, 1]:
            wrong.append(f"{case}\n{result.get('error') or (result['warnings'], by_step(result, 'waits'))}")
    assert own and not wrong, "\n\n".join(wrong)


@pytest.fixture
def generated_code(tmp_path, monkeypatch):
    """Gives the files that Inductor has written for an H100 in this test."""
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    environment = standin.environment("H100") | cache
    monkeypatch.setattr(standin, "environment", lambda _: environment)
    return lambda: [file.read_text() for file in (tmp_path / "inductor").glob("*/*.py")]


def test_compiled_kernels_wait_for_their_own_stores(models, chats, tmp_path, generated_code):
    """At this size, the backward pass of a norm before experts reads back what it wrote, in other threads."""
    model = models("gpt-oss", hidden_size=256, intermediate_size=512, head_dim=64)
    settings = {"model": str(model), "data.train": str(chats), "steps": 1, "compile": True, "lora.rank": 16}
    (result,) = train_on("H100", [settings], tmp_path)
    assert not result.get("error") and not result["warnings"], result

    code = "\n".join(generated_code())
    stores_read_back = re.findall(r"tl\.store\((\w+) ((?:(?!\ndef ).)*?)tl\.load\(\1 ", code, re.DOTALL)
    assert stores_read_back
    assert all("tl.debug_barrier()" in between for _, between in stores_read_back)


def test_compiled_blocks_still_multiply_while_tensor_parallel_halves_travel(models, chats, tmp_path, generated_code):
    """Of a block's eight collectives in each pass, the four that have a half to multiply beside them."""
    settings = {"model": str(models("llama", **WIDE)), "data.train": str(chats), "steps": 4, "attention": "tiled"}
    settings |= {"parallel.devices": 2, "parallel.tensor": 2, "compile": True, "lora.rank": 8}
    (result,) = train_on("H100", [settings], tmp_path)
    assert not result.get("error") and not result["warnings"], result
    assert by_step(result, "graphs") == [0, 0, 0]

    launch_to_wait = r"(buf\d+) = torch.ops._c10d_functional.\w+_tensor(?=.default(.*?)wait_tensor.default\(\1\))"
    graphs = [found for code in generated_code() if (found := re.findall(launch_to_wait, code, re.DOTALL))]
    for graph in graphs:
        beside = [between for _, between in graph if re.search(r"extern_kernels.mm\(|matmul_plus.default\(", between)]
        assert len(graph) == 8 and len(beside) >= 4
    assert len(graphs) == 2  # forward and backward


def test_divided_experts_wait_once_for_each_exchange(models, chats, tmp_path, generated_code):
    """A shared expert runs beside it. In the compiled case the experts are sharded too, and gathered in FP8."""
    model = models("glm4-moe", **WIDE, first_k_dense_replace=0)
    usual = {"model": str(model), "data.train": str(chats), "steps": 4, "attention": "tiled"}
    usual |= {"parallel.devices": 2, "parallel.expert": 2, "batch.examples": 4}
    cases = [
        usual | {"precision": "fp8", "compile": True, "parallel.devices": 4},
        usual | TRAINED["dropout"] | {"memory.recompute": "full"},
        usual | {"precision": "fp8_rowwise", "compile": False, "memory.recompute": "selective", "lora.rank": 8},
    ]
    for result, passes in zip(train_on("H100", cases, tmp_path), (1, 2, 2), strict=True):
        assert "error" not in result and not result["warnings"], result
        assert by_step(result, "waits") == [1 + 2 * passes] * 3  # the model has two layers
        assert by_step(result, "graphs") == [0, 0, 0]
    assert any("scaled_grouped_weight_gradient" in code for code in generated_code())


@pytest.mark.parametrize(
    ("family", "trained"), [("llama", "all"), pytest.param("qwen3-moe", "dropout", marks=pytest.mark.wide)]
)
def test_nothing_compiles_after_the_twentieth_of_a_hundred_varied_steps(models, tmp_path, family, trained):
    """Forests of a few to some thousand nodes, with and without branches, and with one target or many."""
    generator, rows = random.Random(0), []
    for number in range(300):
        length = round(math.exp(generator.uniform(1, math.log(200 if number < 60 else 4000))))
        ids = [7] * 5 * (number > 60 and generator.random() < 0.5) + generator.choices(range(tiny.VOCABULARY), k=length)
        masked = len(ids) - 1 if number % 30 < 3 else 1
        rows.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
    settings = TRAINED[trained] | {
        "model": str(models(family, **WIDE)),
        "data": {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "shuffle": False, "max_length": 4096},
        "batch.examples": 3,
    }
    (result,) = train_on("H100", [settings], tmp_path)
    assert not result.get("error") and not result["warnings"], result
    assert result["counts"][0]["graphs"] > 0
    assert by_step(result, "graphs") == [0] * 99
    assert by_step(result, "waits") == [1] * 99


@pytest.mark.parametrize("gpu", ["H100", "T4"])
def test_decoding_replays_as_a_graph_with_one_wait_for_eight_tokens(models, chats, tmp_path, gpu):
    families = [*tiny.KINDS, "gemma2", "gpt2", "mpt", "deepseek-v3-mtp"] if gpu == "H100" else ["llama", "qwen3.5"]
    within_budget = {"qwen4-exp": {"indexer_budget": 510}}  # beyond it, decoding is eager
    ways = zip(families, cycle(TRAINED), cycle(["alone", "sharded", "tensor"]), cycle([0, 0, 20]), strict=False)
    cases = [
        {key: value for key, value in TRAINED[trained].items() if key != "new_tokens"}
        | {"model": str(models(family, **within_budget.get(family, {})))}
        | {"data": {"train": str(chats), "eval": 0.5}, "steps": 1, "attention": "tiled"}
        | {
            "eval.metrics": "exact_match",
            "sampling": {"max_new_tokens": 24, "samples": 2, "top_p": 0.9, "top_k": top_k, "speculate": False},
        }
        | {f"parallel.{key}": value for key, value in LAYOUTS[layout].items()}
        | {"precision": "fp8_rowwise" if family == "gemma4-moe" else "auto", "compile": family == "gemma2"}
        for family, trained, layout, top_k in ways
    ]
    for case, result in zip(cases, train_on(gpu, cases, tmp_path), strict=True):
        assert "error" not in result, f"{case}\n{result['error']}"
        assert not result["warnings"], f"{case}\n{result['warnings']}"
        replayed = [burst for burst in result["bursts"] if not burst["captures"]]
        assert {burst["waits"] for burst in replayed} == {1}, case
        assert max(burst["replays"] for burst in replayed) == 8, case


def test_a_layer_decodes_in_few_kernels_and_lora_is_captured_only_once(models, tmp_path):
    """A layer has two each of norms, rotations and residual adds, four matmuls, the gate, and three for attention.

    LoRA adds two to each matmul.
    """
    grpo = methods.settings("grpo", tmp_path, None) | varied_rewards(tmp_path)
    grpo |= {"steps": 3, "batch.examples": 4, "attention": "tiled"}
    cases = [
        grpo | trained | {"model": str(models("llama", num_hidden_layers=layers))}
        for trained in ({}, {"lora.rank": 8})
        for layers in (2, 3)
    ]
    results = train_on("H100", cases, tmp_path)
    assert not any("error" in result for result in results), results
    full, deeper_full, lora, deeper_lora = (result["kernels"] for result in results)
    assert deeper_full[0] - full[0] == 14
    assert deeper_lora[0] - lora[0] == 14 + 8
    assert len(lora) == 1 and len(results[2]["bursts"]) >= 3


def test_replaying_experts_adds_no_wait_to_sampling_or_to_training(models, tmp_path):
    grpo = methods.settings("grpo", tmp_path, None) | varied_rewards(tmp_path)
    grpo |= {"model": str(models("qwen3-moe", **WIDE)), "steps": 4, "batch.examples": 4, "attention": "tiled"}
    grpo |= {"sampling.max_new_tokens": 24, "sampling.speculate": False, **TRAINED["dora"]}
    cases = [grpo, grpo | {"grpo.replay_experts": True}, grpo | {"grpo.replay_experts": True, "compile": True}]
    results = train_on("H100", cases, tmp_path)
    assert not any("error" in result or result["warnings"] for result in results), results
    plain, replayed, compiled = results
    assert by_step(replayed, "waits") == by_step(plain, "waits")
    assert replayed["bursts"] == plain["bursts"] and max(burst["replays"] for burst in plain["bursts"]) == 8
    assert replayed["kernels"][0] == plain["kernels"][0] + 1  # a copy, in the one layer that has experts
    first_step, *later_steps = by_step(compiled, "graphs")
    assert first_step and not any(later_steps)


def test_a_run_goes_on_after_a_failed_capture():
    """The GPU's own test. Its replies are all zeros here, but the stream, the allocator and the generator are real."""
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "pytest", "tests/cuda/test_gpu_decoding.py", "-k", "failed_capture"]
    done = subprocess.run(command, cwd=root, env=standin.environment("H100"), capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout[-6000:]


def test_every_method_takes_its_steps(models, tmp_path):
    ways = zip(
        methods.NAMES, cycle(["lora", "all", "qlora"]), cycle(["alone", "sharded", "tensor", "context"]), strict=False
    )
    cases = [
        methods.settings(name, tmp_path, models("gemma2", hidden_size=48))
        | {key: value for key, value in TRAINED[trained].items() if key != "new_tokens"}
        | {"model": str(models("llama")), "steps": 2, "batch.examples": 4, "attention": "tiled"}
        | {f"parallel.{key}": value for key, value in LAYOUTS["alone" if name in methods.SAMPLING else layout].items()}
        | (varied_rewards(tmp_path) if name in ("grpo", "gspo-kl", "environment", "agent") else {})
        for name, trained, layout in ways
    ]
    for case, result in zip(cases, train_on("H100", cases, tmp_path), strict=True):
        assert "error" not in result and not result["warnings"], f"{case}\n{result.get('error')}"


def test_retain_adds_no_wait_to_a_step_and_drift_is_measured(models, chats, tmp_path):
    """The stand-in samples nothing but zeros, so a run on the CPU first leaves the general chats in the cache."""
    usual = {"model": str(models("llama", **WIDE)), "data.train": str(chats), "data.cache": str(tmp_path / "cache")}
    usual |= {"steps": 4, "batch.examples": 4, "precision": "bf16", "retain": 0.5}
    sapwood.train(usual, steps=1, device="cpu", output=tmp_path / "on-the-cpu")
    cases = [usual | {"lora.rank": 8}, usual | {"attention": "tiled", "parallel.devices": 2, "parallel.tensor": 2}]
    for number, result in enumerate(train_on("H100", cases, tmp_path)):
        assert "error" not in result and not result["warnings"], result
        assert by_step(result, "waits") == [1, 1, 1]
        assert {"retain_kl", "drift"} <= tiny.metrics(tmp_path / f"run-{number}")[-1].keys()


def test_the_stream_sanitizer_finds_no_race_but_the_planted_ones(models, chats, tmp_path):
    """Offloading, the next step's forests, a save in the background, FSDP's streams, and experts' loads and records."""
    usual = {"model": str(models("llama")), "data.train": str(chats), "steps": 2, "batch.examples": 4}
    usual |= {"attention": "tiled", "compile": False, "checkpoint.every": 1}
    offloaded = usual | {"memory": {"recompute": "full", "offload": "all"}}
    sharded = usual | {"parallel.devices": 2, "checkpoint.every": 2}
    experts = {"model": str(models("mixtral", **WIDE)), "parallel.expert": 2}
    grpo = methods.settings("grpo", tmp_path, None) | varied_rewards(tmp_path) | {"grpo.replay_experts": True}
    cases = {
        "sampled": usual | grpo | {"model": experts["model"], "steps": 1},
        "offloaded": offloaded | {"optimizer.name": "adamw8bit"},
        "sharded": offloaded | sharded,
        "experts": sharded | experts,
        "a save that doesn't wait": usual | {"steps": 1, "planted": "save"},
        "streams that don't wait": sharded | {"steps": 1, "planted": "streams"},
    }
    results = dict(zip(cases, train_on("H100", list(cases.values()), tmp_path, "standin.sanitizer"), strict=True))
    assert any("On the host" in race for race in results.pop("a save that doesn't wait")["races"])
    assert any("On the device" in race for race in results.pop("streams that don't wait")["races"])
    for name, result in results.items():
        assert not result["races"] and not result["warnings"], (name, result)
        assert result["host_copies"], name
    assert results["sharded"]["streams"] > 2


def test_a_plan_is_measured_on_the_gpus_at_hand(models, chats, tmp_path):
    usual = {"model": str(models("llama", **WIDE)), "data.train": str(chats), "batch.examples": 8, "steps": 4}
    sampling = methods.settings("grpo", tmp_path, None) | {"sampling.max_new_tokens": 32, "lora.rank": 8}
    cases = [
        usual | sampling,
        usual | {"gpu": "16xH100", "parallel.tensor": 2, "ranks": 2},
        usual | {"gpu": "16xH100", "parallel.tensor": 2},
    ]
    sampled, two_of_16, one_of_16 = results = train_on("H100", cases, tmp_path, "standin.measuring")
    for result in results:
        assert "error" not in result and not result["warnings"], result
        assert "measured on" in result["plan"]["time_assumption"]
    assert sampled["replays"]
    assert list(two_of_16["plan"]["measured_time"]["bandwidths"]) == ["tensor"]
    assert two_of_16["plan"]["measured_time"]["not_measured"] == ["the traffic between ranks (shards)"]
    assert one_of_16["plan"]["measured_time"]["not_measured"][0] == "the traffic between ranks (shards, tensor)"


def test_images_take_their_steps(tmp_path):
    """transformers' towers read their inputs back from the device, so the waits aren't counted."""
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in seeing.chats(tmp_path)])
    seeing.make("gemma3", tmp_path / "model")
    usual = {"model": str(tmp_path / "model"), "data.train": str(rows), "steps": 2, "attention": "tiled"}
    cases = [
        usual | {"lora.rank": 4},
        usual | {"vision.train": "all", "parallel.devices": 2, "memory.recompute": "full"},
    ]
    for result in train_on("H100", cases, tmp_path):
        assert "error" not in result and not result["warnings"], result


@pytest.mark.parametrize("name", ["8b-lora", "7b-qlora-t4"])
def test_the_allocators_peak_is_just_under_the_plan(name):
    from bench import counts

    found = counts.measure(name)
    assert 0.85 * found["planned"] <= found["peak"] <= found["planned"]
    assert found["waits"] == 1


def test_the_watch_can_read_real_nccl_groups():
    """NCCL makes no communicator on this driver, so its counts stay at zero. gloo has had one collective."""
    program = """
import torch, torch.distributed as dist
from sapwood import _compat
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")]
for group in groups:
    _compat.note_when_collectives_start(group)
dist.all_reduce(torch.zeros(1), group=groups[2])
print([_compat._nccl_id(group) for group in groups], [count.started for count in _compat.collective_counts(groups)])
"""
    environment = standin.environment("H100") | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "[0, 1, None] [0, 0, 1]\n", done.stderr[-6000:]
