"""Weights that are readied for sampling, against the training pass, which uses none of them."""

import gc
from dataclasses import replace

import pytest
import torch
from matrix import Session
from reference import ours

from sapwood._config.schema import Lora
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._inference import graphs
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.nf4 import NF4
from sapwood._kernels.sampling import Distribution
from sapwood._models.nn.lora import is_adapter
from sapwood._plan.plan import SamplingPlan
from sapwood._planner.hardware import present
from sapwood._planner.sampling import SamplingLoad, WeightCopies, plan_sampling
from sapwood._planner.settings import PlanSettings

PLAN = SamplingPlan(rows=4, bytes=2**30, micro_tokens=64)
PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]
SETTINGS = {"device": "cpu", "precision": "fp32"}


def sample(engine, prompts=PROMPTS, adapter=None):
    requests = [Request(prompt, 6, row, adapter=adapter) for row, prompt in enumerate(prompts)]
    return Generator(engine, SamplingParams(StopCriteria(None), Distribution(1.0)), 64).replies(requests)


def assert_as_trained(runner, replies, prompts=PROMPTS):
    examples = [Example.of_turn(prompt, reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    expected = runner.target_log_probs(Batch.for_evaluation(examples)).tolist()
    assert [log_prob for reply in replies for log_prob in reply.log_probs] == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def update(runner):
    generator = torch.Generator().manual_seed(0)
    for weight in runner.weights.values():
        weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.03)


def derived_tensors(engine):
    weights = engine._weights
    return [derived.value for derived in (*weights._base_copies.values(), *weights._adapter_copies, *weights._vectors)]


@pytest.mark.parametrize("copies_base", [True, False], ids=["copied", "shared"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {}),
        ("gpt2", {"lora.rank": 2}),
        ("qwen2", {"lora": {"rank": 3, "alpha": 5, "dora": True, "targets": ["q_proj", "v_proj", "up_proj"]}}),
        ("llama", {"lora": {"rank": 2, "targets": ["k_proj", "down_proj"]}, "new_tokens": ["<a>", "<b>"]}),
        ("mixtral", {"lora": {"rank": 2, "quantize": "nf4"}}),
        ("mixtral", {"lora": {"rank": 2, "dora": True}}),
    ],
    ids=["all weights", "transposed", "dora", "new tokens", "nf4", "experts' dora"],
)
def test_each_round_samples_from_the_weights_as_they_then_are(models, family, settings, copies_base):
    session = Session(SETTINGS | settings | {"model": str(models(family))})
    runner = session.runner
    prompts = [[5, 6, 7, 8, 9], [10, *runner.model.embeddings[0].new_rows, 11]]
    rounds = []
    for _ in range(2):
        with runner.sampling(replace(PLAN, copies_base=copies_base)) as engine:
            replies = sample(engine, prompts)
        assert all(derived.value is None for derived in engine._weights._base_copies.values())
        assert_as_trained(runner, replies, prompts)
        rounds.append((engine, replies))
        update(runner)
    assert rounds[0][0] is rounds[1][0]
    assert rounds[0][1] != rounds[1][1]


def test_adapters_are_refreshed_in_place_so_graphs_outlive_a_round(model, monkeypatch):
    captured = []
    monkeypatch.setattr(graphs, "_GraphCapture", lambda: lambda function: captured.append(function) or function)
    runner = Session(SETTINGS | {"model": str(model), "precision": "bf16", "lora.rank": 2}).runner
    plan = replace(PLAN, copies_base=False, graphs=True)
    with runner.sampling(plan) as engine:
        first_replies = sample(engine)
    tensors = derived_tensors(engine)
    addresses = {tensor.data_ptr() for tensor in tensors}
    update(runner)
    with runner.sampling(plan) as engine:
        second_replies = sample(engine)
    assert {tensor.data_ptr() for tensor in derived_tensors(engine)} == addresses
    assert len(captured) == 1
    assert first_replies != second_replies == sample(open_engine(runner.model, plan))


def test_an_engine_with_cast_copies_of_the_weights_is_not_kept_and_still_fuses_them(model):
    runner = Session(SETTINGS | {"model": str(model), "precision": "bf16"}).runner
    engines = []
    for _ in range(2):
        with runner.sampling(replace(PLAN, copies_base=False)) as engine:
            engines.append(engine)
    assert engines[0] is not engines[1]
    assert "project" in vars(engine._models[None].blocks[0].token_mixer)


def test_adapters_share_the_copy_of_their_base_and_take_their_own_copies_with_them(model):
    base = ours(model)
    adapted = ours(model, Lora(rank=2))
    expected = sample(open_engine(adapted, PLAN))
    for name, weight in adapted.named_parameters():
        if not is_adapter(name):
            weight.data = base.get_parameter(name).data
    engine = open_engine(base, PLAN)
    base_copies = set(engine._weights._base_copies.values())
    engine.add_adapter("tuned", adapted)
    assert set(engine._weights._base_copies.values()) == base_copies
    assert sample(engine, adapter="tuned") == expected
    engine.remove_adapter("tuned")
    assert sample(engine) != expected
    gc.collect()
    assert not engine._weights._adapter_copies


def test_nf4_weights_are_unpacked_once_and_not_for_each_token(model, monkeypatch):
    engine = open_engine(ours(model, Lora(rank=2), weight_format="nf4"), PLAN)
    monkeypatch.setattr(NF4, "unpack", lambda *_: pytest.fail("a weight was unpacked again"))
    assert len(sample(engine)[0].tokens) == 6


def test_a_round_of_training_unpacks_nf4_weights_once_on_any_device(model, monkeypatch):
    monkeypatch.setattr("sapwood._kernels.cpu.packs_weights", lambda _: False)
    runner = Session(SETTINGS | {"model": str(model), "lora": {"rank": 2, "quantize": "nf4"}}).runner
    with runner.sampling(PLAN) as engine, monkeypatch.context() as patch:
        patch.setattr(NF4, "unpack", lambda *_: pytest.fail("a weight was unpacked again"))
        replies = sample(engine)
    assert_as_trained(runner, replies)


def test_the_plan_counts_the_copies_and_does_without_the_bases_where_that_does_not_fit(model):
    session = Session(SETTINGS | {"model": str(model), "lora.rank": 16})
    decoder = session.runner.model

    def plan_within(free_bytes):
        settings = PlanSettings.of(session.config)
        return plan_sampling(settings, present("cpu"), decoder, 4, SamplingLoad(1, 8, 8), free_bytes, WeightCopies())

    roomy = plan_within(2**30)
    held_bytes = sum(tensor.nbytes for tensor in derived_tensors(open_engine(decoder, roomy)))
    assert roomy.copies_base and roomy.weight_bytes == pytest.approx(held_bytes, rel=0.5)
    tight = plan_within(roomy.weight_bytes + plan_within(0).bytes)  # the copies, and the least cache
    assert tight.holds_weights and not tight.copies_base and tight.total_bytes < roomy.total_bytes
