"""`plan --measure`. Nothing is timed: the clock counts the values that PyTorch's operations write."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import methods
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sapwood
from sapwood._cli import tables
from sapwood._commands.plan import planner_for
from sapwood._config.load import load
from sapwood._errors import Refused
from sapwood._inference import replies
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner import timing
from sapwood._planner.corrections import Corrections, Measurement
from sapwood._planner.hardware import described
from sapwood._runtime.clock import Clock
from sapwood._setup.measuring import measurer, sampling
from sapwood._setup.measuring.at_hand import group_at_hand, layout_at_hand, refuse_other_hardware
from sapwood._setup.planning import layout_for
from sapwood._training.meters import Meter
from sapwood._training.runner import ModelRunner

LAYERS = {"num_hidden_layers": 8}
HYBRID = [*3 * ["linear_attention"], "full_attention"]


class WorkClock(TorchDispatchMode):
    """A second passes for each value that an operation writes, which is the same in every run."""

    now = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if not operation.is_view:
            self.now += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


@pytest.fixture
def clock(monkeypatch):
    clock = WorkClock()
    monkeypatch.setattr(Clock, "mark", lambda _: clock.now)
    monkeypatch.setattr(timing, "matmul_flops", lambda _: 1e11)
    monkeypatch.setattr(replies, "stop_settings", lambda *_: {})  # every reply reaches its limit, as the plan assumes
    return clock


def measured_plan(job, clock):
    with clock:
        return sapwood.plan(job, measure=True)


def real_step(job, clock, monkeypatch):
    """Returns the clock's mean time for a step of the real run, whose steps go once through the rows."""
    starts, ends = [], []
    start, read = Meter.start, Meter.read
    monkeypatch.setattr(Meter, "start", lambda meter: (starts.append(clock.now), start(meter))[1])
    monkeypatch.setattr(Meter, "read", lambda *arguments: (ends.append(clock.now), read(*arguments))[1])
    with clock:
        sapwood.train(job)
    steps = [end - start for start, end in zip(starts[1:], ends, strict=False)]  # a meter starts when it is made, too
    return sum(steps) / len(steps)


@pytest.fixture
def job(job, models, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", methods.rows("chats"))
    return job | {"model": str(models("llama", **LAYERS)), "data.train": str(rows)}


def settings_of(case, models, folder):
    (folder / "mine.py").write_text("def by_number(completions):\n    return list(range(len(completions)))\n")
    grpo = methods.settings("gspo-kl", folder, None) | {"sampling.speculate": False}
    grpo["grpo"]["rewards"] = f"{folder}/mine.py:by_number"  # so that no group is flat
    return {
        "all weights": dict,
        "several microbatches": lambda: {"lora.rank": 4, "memory.recompute": "full", "batch.micro_tokens": 30},
        "muon": lambda: {"optimizer.name": "muon"},
        "several kinds of block": lambda: {"model": str(models("qwen3.5", layer_types=2 * HYBRID, **LAYERS))},
        "through transformers": lambda: {"model": str(models("starcoder2", **LAYERS))},
        "kto": lambda: methods.settings("kto", folder, None),
        "distill": lambda: methods.settings("distill", folder, models("llama", num_hidden_layers=16)),
        "grpo": lambda: grpo,
    }[case]()


CASES = ["all weights", "several microbatches", "muon", "several kinds of block", "through transformers"]


@pytest.mark.parametrize("case", tiny.slow_but([*CASES, "kto", "distill", "grpo"], "all weights", "grpo"))
def test_a_measured_step_is_as_long_as_the_real_runs(job, models, tmp_path, clock, monkeypatch, case):
    job |= settings_of(case, models, tmp_path)
    monkeypatch.setattr(sampling, "_MAX_EXTRA_BLOCKS", 2)  # so that the deeper probe isn't the whole model
    plan = measured_plan(job, clock)
    assert plan["measured_time"]["blocks"] < 8
    assert plan["path"].startswith("transformers") == (case == "through transformers")
    assert plan["step_seconds"] == pytest.approx(real_step(job, clock, monkeypatch), rel=0.1)


def test_the_plan_says_what_it_measured_on_and_keeps_its_choices(job, clock, capsys):
    modelled = sapwood.plan(job)
    measured = measured_plan(job, clock)
    assert modelled["measured_time"] is None and modelled["time_assumption"].startswith("modelled")
    assert measured["time_assumption"] == "measured on 1 x CPU"
    assert measured["choices"] == modelled["choices"]
    assert measured["seconds"] == pytest.approx([3 * measured["step_seconds"] * spread for spread in (0.8, 1.2)])
    tables.plan(measured)
    assert "s a step, from 2 blocks, the head and the optimizer" in capsys.readouterr().out


@pytest.mark.parametrize(("objective", "row_tokens"), [("sft", 32), ("dpo", 16 + 2 * 16), ("kto", 32)])
def test_neither_weights_nor_data_nor_a_tokenizer_are_needed(job, tmp_path, clock, objective, row_tokens):
    (tmp_path / "bare").mkdir()
    shutil.copy(f"{job['model']}/config.json", tmp_path / "bare")
    bare = job | {"model": str(tmp_path / "bare"), "data.train": None, "data.max_length": 32}
    assert measured_plan(bare | {"objective": objective}, clock)["measured_time"]["micro_tokens"] == 4 * row_tokens


def test_examples_too_slow_to_time_are_shortened_and_the_plan_says_so(job, clock, monkeypatch):
    job |= {"data.train": None, "data.max_length": 64, "lora.rank": 4}
    whole = measured_plan(job, clock)
    monkeypatch.setattr(measurer, "_MAX_PROBE_SECONDS", 5e-5)
    short = measured_plan(job, clock)
    assert short["measured_time"]["micro_tokens"] < 40
    assert short["measured_time"]["not_measured"] == ["examples of the full length"]
    assert short["time_assumption"].startswith("partly measured")
    assert whole["step_seconds"] < short["step_seconds"] < 3 * whole["step_seconds"]  # it bears the fixed costs alone


def test_a_run_that_does_not_fit_is_not_measured(job, capsys):
    plan = sapwood.plan(job, {"memory.limit": "1MiB"}, measure=True)
    assert not plan["fits"] and plan["measured_time"] is None
    assert "nothing is measured" in capsys.readouterr().err


def test_running_out_of_memory_is_explained(job, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(ModelRunner, "__init__", no_room)
    with pytest.raises(Refused, match="ran out of memory for one block of each kind"):
        sapwood.plan(job, measure=True)


def test_gpus_that_are_not_at_hand_are_refused(job):
    with pytest.raises(Refused, match="--gpu names the P100, and this machine has"):
        sapwood.plan(job, device="auto", gpu="8xP100", measure=True)


@pytest.mark.parametrize(
    ("named", "at_hand", "is_same"),
    [
        ("64xH100", "NVIDIA H100 80GB HBM3", True),
        ("64xH100", "NVIDIA H100 PCIe", False),
        ("A100", "NVIDIA A100-SXM4-40GB", False),
        ("8xNew", "NVIDIA New 96GB", True),
        ("8xNew", "NVIDIA H200", False),
    ],
)
def test_only_the_same_gpu_can_stand_for_a_cluster(named, at_hand, is_same):
    planned = described(named, tflops=1000, memory=2**36)
    if is_same:
        assert refuse_other_hardware(planned, replace(planned, name=at_hand)) is None
    else:
        with pytest.raises(Refused, match=f"this machine has the {at_hand}"):
            refuse_other_hardware(planned, replace(planned, name=at_hand))


def test_a_cluster_is_cut_down_from_the_outside():
    layout = ParallelDims(replicas=2, shards=8, context=2, tensor=2, pipeline=4, expert=16, interleave=2)
    assert layout_at_hand(layout, 1) == ParallelDims()
    assert layout_at_hand(layout, 8) == ParallelDims(shards=2, context=2, tensor=2, expert=8)
    assert layout_at_hand(layout, 6) == ParallelDims(replicas=3, tensor=2, expert=2)
    assert layout_at_hand(layout, 256) == ParallelDims(replicas=8, shards=8, context=2, tensor=2, expert=16)
    groups = {name: group_at_hand(*layout.group(name), 8) for name in ("tensor", "shards", "replicas", "pipeline")}
    assert groups == {"tensor": 2, "shards": 4, "replicas": 1, "pipeline": 1}


def test_a_slow_link_lengthens_every_layout_that_uses_it(job):
    config = load([job | {"device": "auto", "precision": "bf16", "parallel.layout": "auto"}])
    hardware = described("2xH100")

    def speeds(**collectives):
        planner = planner_for(config, hardware, layout_for(config, hardware))
        planner.correct_times(Measurement(Corrections(collectives=collectives), 0, "H100", 2, "", 2, 1, {}, ()))
        return {layout["layout"]: layout["tokens_per_second"] for layout in planner.what_to_rent()["layouts"]}

    usual = speeds()
    slow = speeds(shards=100_000)
    assert slow["shards 2"] < usual["shards 2"] / 2
    assert slow["replicas 2"] == usual["replicas 2"]


@pytest.mark.slow
def test_our_launcher_starts_the_ranks_of_the_layout(job):
    measured = sapwood.plan(job, {"parallel.pipeline": 2}, measure=True)["measured_time"]
    assert measured["devices"] == 2 and list(measured["bandwidths"]) == ["pipeline"] and not measured["not_measured"]


@pytest.mark.slow
def test_torchruns_ranks_measure_what_they_can_of_a_larger_cluster(job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = tiny.command("plan", job | {"parallel.devices": 4, "parallel.tensor": 2}, "--measure", "--json")
    done = subprocess.run([*torchrun, *command[1:]], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    plan = json.loads(done.stdout)
    assert plan["devices"] == 4 and plan["time_assumption"] == "partly measured on 2 x CPU"
    assert list(plan["measured_time"]["bandwidths"]) == ["tensor"]
    assert plan["measured_time"]["not_measured"] == ["the traffic between ranks (shards)"]
