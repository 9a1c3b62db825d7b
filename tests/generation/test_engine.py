"""The engine's scheduling, caching and drafting, none of which may change a reply."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from reference import ours

from sapwood._config.schema import Lora
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.examples import Example
from sapwood._inference import drafts, graphs, passes
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution, RowDistributions, plain_sample
from sapwood._plan.plan import SamplingPlan

PLAN = SamplingPlan(rows=8, bytes=2**30, micro_tokens=64)
DRAFTING = replace(PLAN, rows=32, pass_overhead=1e6)
STOPS = frozenset(range(3, tiny.VOCABULARY, 24))
GREEDY = Distribution()
DISTRIBUTIONS = [GREEDY, Distribution(1.0), Distribution(0.7, top_k=20), Distribution(1.2, top_p=0.8)]
WITH_AND_WITHOUT_STATES = ["mistral", "granite4-dense"]


def params(distribution=GREEDY, stops=frozenset(), **more):
    return SamplingParams(StopCriteria(Tokenizer(tiny.tokenizer()), stops), distribution, **more)


def random_tokens(generator, count):
    return [generator.randrange(3, tiny.VOCABULARY) for _ in range(count)]


def finish(engine):
    while engine.has_work:
        engine.step()


def ask(engine, request, how=None):
    replies = engine.add(request, how or params())
    finish(engine)
    return replies


@torch.no_grad()
def check_against_the_training_pass(model, request, how, reply):
    """Each token is the one that its seed draws from the logits of a pass that has no cache."""
    logits = []

    def record(hidden, weight, targets, settings):
        logits.append((hidden[targets.rows] @ weight.T).float())
        return hidden.new_zeros(len(targets.rows)), hidden.new_zeros(())

    (forest,) = ForestPacker(10**6).forests([Example.of_turn(request.prompt, reply.tokens)])
    model(replace(model.prepare_inputs(forest), head_function=record))
    count = len(reply.tokens)
    seeds = torch.full([count], how.seed_for(request, reply.sample))
    distributions = RowDistributions.of([how.distribution] * count, seeds.device)
    expected = plain_sample(logits[0], seeds, torch.arange(count), distributions)
    assert reply.tokens == expected.tokens.tolist()
    assert reply.log_probs == pytest.approx(expected.log_probs.tolist(), abs=1e-4)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each forward pass that isn't a graph."""
    counts = []
    run = passes.ForwardPass.run
    monkeypatch.setattr(passes.ForwardPass, "run", lambda self: counts.append(len(self._tokens)) or run(self))
    return counts


@pytest.fixture
def captured(monkeypatch):
    """The functions that were captured. As a CUDA graph does, a replay keeps their shapes and their tensors."""
    functions = []
    monkeypatch.setattr(graphs, "_GraphCapture", lambda: lambda function: functions.append(function) or function)
    return functions


def assert_nothing_leaked(engine):
    scheduler = engine._scheduler
    cache = engine._cache
    while scheduler._tree.idle_tokens:
        scheduler._evict()
    assert sorted(cache._free_slots) == list(range(1, cache.slot_count + 1))
    assert sorted(cache._free_states) == list(range(2, cache._state_count))
    assert not any(root.children for root in scheduler._roots.values())


PLANS = {
    "roomy": PLAN,
    "one row": replace(PLAN, rows=1),
    "cramped": replace(PLAN, tokens=150, idle_tokens=20, micro_tokens=7),
    "no room": replace(PLAN, tokens=1),
    "drafting": replace(DRAFTING, tokens=400),
    "graphs": replace(DRAFTING, graphs=True, steps_at_once=4, tokens=400, pass_overhead=100),
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("family", WITH_AND_WITHOUT_STATES)
def test_a_reply_is_its_requests_alone_however_others_come_and_go(models, captured, family, plan):
    generator = random.Random(f"{family} {plan}")
    by_adapter = {None: ours(models(family)), "a": ours(models(family), Lora(rank=2))}
    engine = open_engine(by_adapter[None], PLANS[plan])
    engine.add_adapter("a", by_adapter["a"])
    histories = [random_tokens(generator, 40), random_tokens(generator, 3)]
    asked = []
    for row in range(24):
        history = generator.choice(histories)
        prompt = history[: generator.choice([1, 20, 20, 99, 99])] + random_tokens(
            generator, generator.choice([0, 2, 9])
        )
        request = Request(prompt, generator.randrange(1, 30), row, adapter=generator.choice([None, None, "a"]))
        how = params(generator.choice(DISTRIBUTIONS), STOPS, samples=generator.choice([1, 1, 3]), seed=row % 2)
        asked.append((request, how, engine.add(request, how)))
        for _ in range(generator.choice([0, 0, 1, 8])):
            engine.step()
        earlier, _, replies = generator.choice(asked)
        histories.append(earlier.prompt + replies[0].tokens)
        if generator.random() < 0.2:
            engine.abort(replies[:1])
    finish(engine)

    for request, how, replies in asked:
        for reply in replies:
            if not reply.is_aborted:
                assert reply.is_done and (reply.tokens[-1] in STOPS or len(reply.tokens) == request.max_new_tokens)
            if reply.tokens:
                check_against_the_training_pass(by_adapter[request.adapter], request, how, reply)
    assert bool(captured) == (plan == "graphs")
    assert engine._cache.slot_count <= max(PLANS[plan].tokens, 150)  # no sequence alone has more than that
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("family", WITH_AND_WITHOUT_STATES)
def test_rows_reserve_nothing_for_tokens_to_come_and_make_way_when_the_cache_is_full(models, fed, family):
    model = ours(models(family))
    engine = open_engine(model, replace(PLAN, tokens=200))
    requests = [Request([10 + row] * 5, 60, row) for row in range(6)]
    how = params(Distribution(1.0))
    replies = Generator(engine, how, 512).replies(requests)
    assert fed[3] == 6 and min(fed) < 6  # at their longest only three would fit
    assert engine._cache.slot_count == 200
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply.tokens) == 60
        check_against_the_training_pass(model, request, how, reply)


@pytest.mark.parametrize("family", tiny.slow_but(tiny.FAMILIES, "llama", "qwen3.5", "gemma4"))
def test_drafts_change_no_reply_whether_they_are_right_or_wrong(models, monkeypatch, fed, family):
    model = ours(models(family))
    requests = [Request(random_tokens(random.Random(row), 11), 24, row) for row in range(3)]
    how = params(Distribution(1.0))
    expected = Generator(open_engine(model, PLAN), how, 512).replies(requests)
    passes_without = len(fed)

    def nearly_right(self, sequence, row_cost, limit):
        coming = expected[sequence.request.row].tokens[len(sequence.reply.tokens) :]
        return (*coming[: sequence.request.row + 1], 5, *coming[4:])[: min(limit, 6)], 2.0

    monkeypatch.setattr(drafts.Drafter, "_draft", nearly_right)
    drafted = Generator(open_engine(model, DRAFTING), how, 512).replies(requests)
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in expected]
    for reply, plain in zip(drafted, expected, strict=True):
        assert reply.log_probs == pytest.approx(plain.log_probs, abs=1e-4)
        assert reply.entropy == pytest.approx(plain.entropy, rel=1e-4)
    assert len(fed) - passes_without <= 2 + 24 // 2 < passes_without


def scripted(model, monkeypatch, next_token):
    """Makes the model answer each token with `next_token` of it."""
    advance = model.advance
    monkeypatch.setattr(model, "advance", lambda inputs: remember(inputs) or advance(inputs))
    latest = []

    def remember(inputs):
        latest[:] = (inputs.tokens if inputs.rows is None else inputs.tokens[inputs.rows]).tolist()

    def logits(_):
        return 99.0 * torch.eye(tiny.VOCABULARY)[[next_token(token) for token in latest]]

    monkeypatch.setattr(model, "logits", logits)
    return model


def test_a_reply_that_quotes_its_prompt_takes_few_passes(model, monkeypatch, fed):
    counting = scripted(ours(model), monkeypatch, lambda token: token + 1)
    request = Request([*range(10, 110), 7, 10], 90)
    (reply,) = ask(open_engine(counting, replace(PLAN, micro_tokens=256, pass_overhead=6)), request)
    assert reply.tokens == list(range(11, 101)) and len(fed) < 90 / 4


def test_a_sample_is_drafted_from_another_of_its_group(model, monkeypatch, fed):
    counting = scripted(ours(model), monkeypatch, lambda token: token + 1)
    engine = open_engine(counting, replace(PLAN, rows=1, pass_overhead=6))
    first, second = ask(engine, Request([7, 10], 90), params(samples=2))
    assert first.tokens == second.tokens == list(range(11, 101)) and 90 < len(fed) < 90 + 90 / 4


def test_drafting_stops_while_its_guesses_are_wrong_and_is_the_same_after_a_reset(model, monkeypatch, fed):
    generator = random.Random(0)
    babbling = scripted(ours(model), monkeypatch, lambda _: generator.randrange(10, 20))
    engine = open_engine(babbling, replace(PLAN, pass_overhead=3))
    ask(engine, Request([10, 11], 400))
    first_round = list(fed)
    assert max(first_round) > 2 or sum(first_round) > len(first_round) + 1
    assert sum(first_round[100:]) < 1.03 * len(first_round[100:])

    fed.clear()
    generator.seed(0)
    engine.reset()
    ask(engine, Request([10, 11], 400))
    assert fed == first_round


def test_a_shared_prefix_is_computed_once_even_by_requests_that_start_together(model, fed):
    requests = [Request([*range(3, 203), 210 + row, 9, 9], 2, row) for row in range(24)]
    Generator(open_engine(ours(model), PLAN), params(samples=2), 512).replies(requests)
    assert sum(fed) == 200 + 24 * 2 + 2 * 24 * 2  # each sample feeds its prompt's last token, and one of its own


@pytest.mark.parametrize("family", WITH_AND_WITHOUT_STATES)
def test_prefixes_stay_cached_across_turns_and_requests_until_a_reset(models, fed, family):
    engine = open_engine(ours(models(family)), PLAN)
    system = list(range(3, 103))
    prompt = [*system, 200, 201]
    (first,) = ask(engine, Request(prompt, 5))
    next_prompt = [*prompt, *first.tokens, 202, 203]
    fed.clear()
    (second,) = ask(engine, Request(next_prompt, 1))
    assert (second.cached_tokens, sum(fed)) == (106, 3)

    ask(engine, Request([*system, 204, 205], 1))  # a recurrent model learns here where prompts branch
    assert ask(engine, Request([*system, 206, 207], 1))[0].cached_tokens == 100

    engine.reset()
    assert not any(layer.tensor.numel() for layer in engine._cache.keys_and_values.values())
    (again,) = ask(engine, Request(next_prompt, 1))
    assert (again.cached_tokens, again.tokens) == (0, second.tokens)


def test_an_adapter_that_is_replaced_shares_no_prefix_with_its_successor(model):
    base = ours(model)
    old = ours(model, Lora(rank=2))
    new = ours(model, Lora(rank=3))
    engine = open_engine(base, PLAN)
    request = Request(list(range(3, 30)), 8, adapter="a")
    engine.add_adapter("a", old)
    (begun,) = engine.add(request, params())
    engine.step()
    engine.add_adapter("a", new)
    (later,) = ask(engine, request)
    assert later.cached_tokens == 0
    check_against_the_training_pass(old, request, params(), begun)
    check_against_the_training_pass(new, request, params(), later)


@pytest.mark.parametrize("plan", [PLAN, replace(PLAN, graphs=True, steps_at_once=4)], ids=["eager", "graphs"])
@pytest.mark.parametrize("family", [*WITH_AND_WITHOUT_STATES, "starcoder2"])
def test_a_tools_result_is_prefilled_and_the_next_turn_goes_on_from_it(models, captured, fed, family, plan):
    model = ours(models(family))
    engine = open_engine(model, plan)
    how = params(Distribution(1.0), frozenset(range(3, tiny.VOCABULARY, 5)), samples=2)
    for first in ask(engine, Request([5, 6, 7], 99), how):
        request = Request([5, 6, 7, *first.tokens, *range(100, 140)], 99)
        (second,) = ask(engine, request, replace(how, samples=1))
        (forest,) = ForestPacker(10**6).forests([Example.of_turn(request.prompt, second.tokens)])
        expected = model(model.prepare_inputs(forest)).log_probs
        assert second.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(fed) < 40


def test_idle_prefixes_are_bounded_so_memory_does_not_grow_with_the_requests(model):
    engine = open_engine(ours(model), replace(PLAN, idle_tokens=100, micro_tokens=512))
    generator = random.Random(0)
    requests = [Request(random_tokens(generator, 50), 1) for _ in range(200)]
    Generator(engine, params(), 512).replies(requests)
    assert engine._cache.slot_count == 1024


def test_graphs_are_captured_once_for_each_size_and_outlive_a_reset(model, captured):
    engine = open_engine(ours(model), replace(PLAN, graphs=True, steps_at_once=4, copies_base=False))
    generator = Generator(engine, params(), 512)
    requests = [Request([5 + row] * 4, 5 + 9 * row) for row in range(5)]
    first_round = generator.replies(requests)
    assert len(captured) == 4  # for 8, 4, 2 and 1 rows
    engine.reset()
    assert generator.replies(requests) == first_round and len(captured) == 4


def test_an_engine_whose_step_raises_is_left_empty_and_usable(model, monkeypatch):
    decoder = ours(model)
    engine = open_engine(decoder, PLAN)
    request = Request(list(range(3, 40)), 4)
    engine.add(request, params())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(decoder), "advance", lambda *_: 1 / 0)
        engine.step()
    assert not engine.has_work
    (reply,) = ask(engine, request)
    check_against_the_training_pass(decoder, request, params(), reply)


def test_the_likeliest_tokens_are_reported_for_the_requests_that_ask(model):
    engine = open_engine(ours(model), PLAN)
    (few,) = engine.add(Request([5, 6], 4), params(top_log_probs=2))
    (many,) = engine.add(Request([5, 6], 4), params(top_log_probs=tiny.VOCABULARY))
    (none,) = ask(engine, Request([5, 6], 4))
    assert not none.top_log_probs
    for token, log_prob, top, whole in zip(
        few.tokens, few.log_probs, few.top_log_probs, many.top_log_probs, strict=True
    ):
        assert list(top) == list(whole)[:2] and top[token] == pytest.approx(log_prob, abs=1e-5)
        assert torch.tensor(list(whole.values())).exp().sum() == pytest.approx(1, abs=1e-4)
