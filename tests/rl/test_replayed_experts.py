"""`grpo.replay_experts`: what the engine records, and training with it, against transformers."""

import json
import random
import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import matrix
import numpy as np
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file

import sapwood
from sapwood._config.load import load
from sapwood._data.examples import Example
from sapwood._errors import Refused
from sapwood._inference import graphs
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Reply, Request, SamplingParams, StopCriteria
from sapwood._inference.scheduler import Scheduler
from sapwood._kernels.sampling import Distribution
from sapwood._models.nn import routers
from sapwood._objectives.grpo import GRPO
from sapwood._plan.plan import SamplingPlan
from sapwood._rl.replay import with_settled_experts
from sapwood._rl.trajectory import SampledTokens, Turn, sequences_of
from sapwood._training.runner import ModelRunner

# Between them, every kind of router, with and without normalized weights, biases and dense layers.
FAMILIES = ["mixtral", "deepseek-v3", "gemma4-moe", "qwen3-moe", "gpt-oss", "nemotron-h-latent", "qwen3-next"]


@contextmanager
def routed(model, forced=None):
    """Yields the list of what transformers' routers choose, by layer. Those of a sequence's first tokens are forced."""
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    num_experts = next(getattr(model.config, name) for name in names if getattr(model.config, name, None))
    chosen = []
    plain_topk = torch.topk

    def topk(scores, *arguments, **options):
        values, indices = plain_topk(scores, *arguments, **options)
        if scores.shape[1:] != (num_experts,):  # DeepSeek's groups
            return values, indices
        if forced is not None:
            indices = torch.cat([torch.tensor(forced[:, len(chosen)].astype(int)), indices[len(forced) :]])
        chosen.append(indices)
        return scores.gather(1, indices), indices

    with mock.patch("torch.topk", topk), mock.patch("torch.Tensor.topk", topk):
        yield chosen


def their_experts(model, tokens):
    with torch.no_grad(), routed(model) as chosen:
        model(torch.tensor([tokens]), use_cache=False)
    return np.sort(torch.stack(chosen, 1).numpy())


def their_log_probs(model, tokens, is_target, forced=None):
    ids = torch.tensor(tokens.astype(int))
    with routed(model, forced):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[1:, None])[is_target[1:], 0]


def gradients_of(model):
    named = [(name, weight.grad) for name, weight in model.named_parameters() if weight.grad is not None]
    return dict(pair for name, gradient in named for pair in reference.as_held(model.config.model_type, name, gradient))


def token_sum(completion_ids):
    return [sum(ids) for ids in completion_ids]


@pytest.fixture
def stale(job, models):
    return job | {
        "model": str(models("mixtral")),
        "data.train": [{"prompt": word} for word in tiny.WORDS],
        "grpo": {"rewards": token_sum, "group_size": 3, "staleness": 1, "replay_experts": True},
        "sampling.max_new_tokens": 6,
        "batch.examples": 2,
        "steps": 2,
        "optimizer.lr": 1e-2,
        "schedule": {"name": "constant", "warmup": 0},
        "export.dtype": "fp32",
    }


# Recording

PLAN = SamplingPlan(rows=6, bytes=2**30, micro_tokens=24, records_experts=True)
PLANS = {
    "drafts": replace(PLAN, rows=4, pass_overhead=1e4),
    "preemption": replace(PLAN, tokens=130, idle_tokens=0),
    "graphs": replace(PLAN, graphs=True, steps_at_once=4),
    "drafts in graphs": replace(PLAN, rows=4, graphs=True, pass_overhead=1e4),
}


@pytest.mark.parametrize(
    ("family", "case"), [*(("mixtral", case) for case in PLANS), ("deepseek-v3", "drafts"), ("granite4", "graphs")]
)
def test_the_engine_records_the_experts_that_transformers_chooses(models, monkeypatch, family, case):
    monkeypatch.setattr(graphs, "_GraphCapture", lambda: lambda forward: forward)
    generator = random.Random(0)
    opening = generator.choices(range(3, tiny.VOCABULARY), k=30)
    requests = [Request(opening + [5 + row, 6, 7] * (row + 1), 40 - 9 * row, row) for row in range(3)]
    distribution = Distribution(0.02 if "drafts" in case else 1.0)
    params = SamplingParams(StopCriteria(None), distribution, samples=2, gives_experts=True)
    engine = open_engine(reference.ours(models(family), grouped_experts=True), PLANS[case])
    with (
        mock.patch.object(Scheduler, "requeue", autospec=True, side_effect=Scheduler.requeue) as requeue,
        mock.patch.object(engine, "_extend", side_effect=engine._extend) as extend,
    ):
        replies = Generator(engine, params, 512).replies(requests)

    assert any(reply.cached_tokens for reply in replies)
    assert requeue.called == (case == "preemption")
    assert any(call.args[0].drafts for call in extend.call_args_list) == ("drafts" in case)
    assert bool(engine._graphs) == ("graphs" in case)
    theirs = reference.theirs(models(family))
    for reply in replies:
        assert reply.experts.dtype == np.uint8
        expected = their_experts(theirs, requests[reply.request].prompt + reply.tokens[:-1])
        np.testing.assert_array_equal(np.sort(reply.experts), expected)


def test_a_preempted_reply_keeps_the_experts_that_it_was_sampled_with(models):
    model = reference.ours(models("mixtral"))
    engine = open_engine(model, replace(PLAN, idle_tokens=0, holds_weights=False))
    prompt = [5, 6, 7, 8]
    (reply,) = engine.add(Request(prompt, 9), SamplingParams(StopCriteria(None), gives_experts=True))
    while len(reply.tokens) < 5:
        engine.step()
    expected = their_experts(reference.theirs(models("mixtral")), prompt + reply.tokens[:-1])

    engine._scheduler.requeue(engine._scheduler.running[0])
    engine._scheduler._evict()
    for block in model.blocks:  # as rounding might, for a token or two
        block.child("moe").child("router").weight.data.neg_()
    while engine.has_work:
        engine.step()
    assert len(reply.experts) == 12
    np.testing.assert_array_equal(np.sort(reply.experts[:8]), expected)


def record(*experts):
    return np.array(experts, np.uint8).reshape(-1, 1, 1)


def test_each_turn_keeps_its_own_experts_through_a_checkpoint():
    first = Turn([5, 6], Reply(tokens=[7, 8], experts=record(1, 1, 1)))
    second = Turn([5, 6, 7, 8, 9], Reply(tokens=[10], experts=record(2, 2, 2, 2, 255)))
    (sequence,) = sequences_of([second, first])
    restored = SampledTokens.from_json(json.loads(json.dumps(sequence.as_json())))
    assert restored.experts.dtype == np.uint8
    assert restored.experts.tolist() == record(1, 1, 1, 2, 255).tolist()


def test_a_shared_token_gets_the_experts_of_the_first_sequence_that_sampled_there():
    examples = [
        Example.of_turn([5, 6, 7], [8, 9]),
        Example.of_turn([5, 6], [7]),
        Example.of_turn([5, 6], [7, 4]),
        Example.of_turn([5, 3], []),
    ]
    settled = with_settled_experts(examples, [record(1, 1, 1, 1), record(2, 2), record(3, 3, 3), None])
    assert [example.experts[0].ravel().tolist() for example in settled] == [[1, 2, 1, 1], [1, 2, 1], [1, 2, 1], [1]]


# Training


@pytest.mark.parametrize("family", tiny.slow_but(FAMILIES, *FAMILIES[:3]))
def test_any_experts_give_transformers_gradient_however_the_step_is_cut(models, family):
    theirs = reference.theirs(models(family))
    generator = np.random.default_rng(0)
    examples = reference.random_examples(generator, 7, tiny.VOCABULARY, longest=16)
    unrelated = (generator.integers(0, tiny.VOCABULARY, len(example)).tolist() for example in examples)
    examples = with_settled_experts(examples, [their_experts(theirs, tokens)[:-1] for tokens in unrelated])

    targets = sum(example.targets for example in examples)
    loss = -sum(their_log_probs(theirs, *example.sequences()[0], *example.experts).sum() for example in examples)
    (loss / targets).backward()
    expected = (loss.item() / targets, gradients_of(theirs))
    model = reference.ours(models(family))
    for budget, share in (10**6, True), (20, True), (10**6, False):
        reference.assert_same(reference.our_gradient(model, examples, budget, share), expected, 1e-5)
    _, freely_routed = reference.our_gradient(model, [replace(example, experts=()) for example in examples])
    assert max(reference.errors(freely_routed, expected[1]).values()) > 0.1


def test_a_stale_step_replays_the_older_weights_experts(stale, tmp_path, monkeypatch):
    steps = {}
    forward_backward = ModelRunner.forward_backward

    def recording(runner, objective, batch, *arguments):
        result = forward_backward(runner, objective, batch, *arguments)
        gradients = {name: weight.grad.clone() for name, weight in runner.weights.items()}
        steps.setdefault(batch.step, (batch, gradients))  # of its first update
        return result

    monkeypatch.setattr(ModelRunner, "forward_backward", recording)
    beta = 0.5
    result = sapwood.train(stale, {"grpo.beta": beta, "grpo.iterations": 2, "checkpoint": {"every": 1, "keep": 9}})
    initial = reference.theirs(stale["model"])
    current = reference.theirs(sapwood.export(result["output"], step=1, to=tmp_path / "current"))

    batch, gradients = steps[2]
    sampled = torch.tensor(batch.extras["sampled"]).split(batch.sequence_targets.tolist())
    rerouted = 0
    for example, advantage, sampled_log_probs in zip(batch.examples, batch.extras["advantages"], sampled, strict=True):
        ((tokens, is_target),) = example.sequences()
        experts = their_experts(initial, tokens[:-1].tolist())
        rerouted += (experts != their_experts(current, tokens[:-1].tolist())).any(2).mean() / len(batch.examples)
        log_probs = their_log_probs(current, tokens, is_target, experts)
        ratios = (log_probs - log_probs.detach()).exp()
        importance = (log_probs.detach() - sampled_log_probs).exp().clamp(max=3)
        to_reference = their_log_probs(initial, tokens, is_target).detach() - log_probs
        kl = (to_reference.exp() - to_reference - 1) * ratios
        ((beta * kl - advantage * importance * ratios).sum() / batch.targets).backward()
    assert rerouted > 0.1
    assert max(reference.errors(gradients, gradients_of(current)).values()) < 1e-5


def test_replaying_lowers_the_mismatch_of_stale_samples(stale, models, tmp_path):
    """Both runs have the same first step and the same second samples. Large weights make the choice matter."""
    model = models("mixtral", num_local_experts=8, num_hidden_layers=4, initializer_range=0.2)
    stale |= {"model": str(model), "optimizer.lr": 3e-4, "batch.examples": 8, "sampling.max_new_tokens": 12}
    mismatches = {}
    for replays in False, True:
        result = sapwood.train(stale, {"grpo.replay_experts": replays}, output=tmp_path / str(replays))
        mismatches[replays] = tiny.metrics(result["output"])[-1]["sampler_mismatch"]
    assert 0 < mismatches[True] < 0.75 * mismatches[False]


def test_a_stopped_run_replays_the_experts_of_its_steps_in_flight(stale, tmp_path):
    def stop_once(event, step):
        if (event, step) == ("step", 1):
            signal.raise_signal(signal.SIGTERM)

    undisturbed = sapwood.train(stale, output=tmp_path / "undisturbed")
    with pytest.raises(sapwood.Stopped):
        sapwood.train(stale, callbacks=[stop_once])
    with pytest.raises(Refused, match="grpo"):
        sapwood.train(stale, {"grpo.replay_experts": False})
    resumed = load_file(Path(sapwood.train(stale)["model"], "model.safetensors"))
    for name, weight in load_file(Path(undisturbed["model"], "model.safetensors")).items():
        assert torch.equal(weight, resumed[name]), name


def test_every_sequence_of_an_agents_episodes_has_its_experts(stale):
    async def agent(client, row):
        messages = [{"role": "user", "content": row["prompt"]}]
        for kept in 1, 3, 1:  # the last request has dropped the history
            response = await client.chat.completions.create(model="any", messages=messages[:kept])
            messages += [{"role": "assistant", "content": "oak"}, {"role": "user", "content": "ash"}]
        return len(response.choices[0].message.content or "")

    with mock.patch.object(GRPO, "prepare", autospec=True, side_effect=GRPO.prepare) as prepare:
        sapwood.train(stale, {"grpo.agent": agent, "steps": 1})
    theirs = reference.theirs(stale["model"])
    for example in prepare.call_args.args[1].examples:
        assert len(example.experts) > 1
        for (tokens, _), experts in zip(example.sequences(), example.experts, strict=True):
            assert len(experts) >= len(tokens) - 1
            np.testing.assert_array_equal(np.sort(experts), their_experts(theirs, tokens[: len(experts)].tolist()))


def test_evaluations_have_no_experts_to_replay(stale):
    session = matrix.Session(stale, {"grpo.staleness": 0})
    assert all(example.experts for example in next(session.own_batches()).examples)
    sampler = matrix.sampler_for(session.setup, session.rollouts, session.runner)
    (batch,) = sampler.for_evaluation([next(iter(session.setup.batches())).examples])
    assert not any(example.experts for example in batch.examples)


def test_verify_passes_and_catches_a_router_that_chooses_for_itself(stale, monkeypatch):
    settings = {"grpo.beta": 0.3, "grpo.iterations": 2, "load_balance": 0.1}
    result = sapwood.verify(stale, settings)
    assert result["ok"] and result["gradient_error"] < 1e-4, result
    monkeypatch.setattr(routers, "_replayed_or", lambda chosen, _: chosen)
    assert not sapwood.verify(stale, settings)["ok"]


def test_the_plan_counts_a_byte_for_each_expert_of_a_token(stale):
    plan = matrix.set_up(stale).plan.sampling
    without = matrix.set_up(stale, {"grpo.replay_experts": False})
    assert plan.records_experts and not without.plan.sampling.records_experts
    assert plan.bytes - without.plan.sampling.bytes == (plan.tokens + plan.rows + plan.micro_tokens) * 2 * 2
    assert "replay_experts" not in GRPO.identity(without.config.grpo)["grpo"]


def test_it_is_refused_before_weights_load_where_nothing_can_be_recorded(stale, models, monkeypatch):
    monkeypatch.setattr(ModelRunner, "__init__", partial(pytest.fail, "the weights were loaded"))
    with pytest.raises(Refused, match=r"replay_experts is for a mixture of experts"):
        sapwood.train(stale, model=str(models("llama")))
    with pytest.raises(Refused, match=r"replay_experts can't be used.*transformers class"):
        sapwood.train(stale, model=str(models("olmoe", num_experts=4, num_experts_per_tok=2)))
    with pytest.raises(Refused, match="replay_experts or a server"):
        load((stale, {"lora.rank": 2, "grpo.server": "http://127.0.0.1:8000"}))
