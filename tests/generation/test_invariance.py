"""Under an invariant plan, a reply on a CPU has the same bits however the engine comes to compute it."""

import random
from dataclasses import replace

import games
import pytest
import tiny
import torch
from reference import ours

import sapwood
from sapwood._config.schema import Lora
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._inference.generator import open_engine
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._plan.plan import SamplingPlan

ALONE = SamplingPlan(rows=1, bytes=2**30, micro_tokens=512, is_invariant=True)
# Each with its number of threads. The second drafts, and the third has to preempt.
BUSY_PLANS = [
    (replace(ALONE, rows=12, micro_tokens=90), 2),
    (replace(ALONE, rows=48, micro_tokens=33, pass_overhead=1e6), 3),
    (replace(ALONE, rows=8, micro_tokens=47, tokens=260, idle_tokens=100), 1),
]
DISTRIBUTIONS = [Distribution(), Distribution(1.0), Distribution(0.7, top_k=20), Distribution(1.2, top_p=0.8)]
LORA = Lora(rank=3)


@pytest.fixture
def use_threads(monkeypatch):
    """Has even a tiny model's work divided among the threads."""
    monkeypatch.setattr("sapwood._kernels.cpu.jit._ELEMENTS_PER_THREAD", 1)
    for module in "paged", "packed", "matmul":
        monkeypatch.setattr(f"sapwood._kernels.cpu.{module}._MULTIPLICATIONS_PER_THREAD", 1)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def finish(engine):
    while engine.has_work:
        engine.step()


def bits_of(replies):
    return [(reply.tokens, reply.log_probs, reply.entropy) for reply in replies]


def turns_asked_alone(model, plan, generator):
    """Returns requests that go on from earlier ones' prompts and replies, each with what an empty engine answers."""

    def random_tokens(count):
        return [generator.randrange(3, tiny.VOCABULARY) for _ in range(count)]

    engine = open_engine(model, plan)
    stop_criteria = StopCriteria(Tokenizer(tiny.tokenizer()))
    histories = [random_tokens(7) * 17, random_tokens(58)]
    turns = []
    for row in range(9):
        request = Request(generator.choice(histories) + random_tokens(generator.choice([0, 1, 6])), 3 + row, row)
        params = SamplingParams(stop_criteria, DISTRIBUTIONS[row % 4], 1 + 4 * (row == 2), tempers_log_probs=row != 3)
        replies = engine.add(request, params)
        finish(engine)
        engine.clear()
        histories.append(request.prompt + replies[0].tokens)
        turns.append((request, params, replies))
    return turns


def differing_replies(model, use_threads, **changes):
    """Returns the rows whose replies change when they come and go among the others, for each busy plan."""
    generator = random.Random(0)
    use_threads(1)
    turns = turns_asked_alone(model, replace(ALONE, **changes), generator)
    differing = []
    for plan, threads in BUSY_PLANS:
        use_threads(threads)
        engine = open_engine(model, replace(plan, **changes))
        asked = []
        for request, params, expected in turns:
            asked.append((request.row, engine.add(request, params), expected))
            for _ in range(generator.choice([0, 0, 1, 5])):
                engine.step()
        finish(engine)
        differing.append([row for row, replies, expected in asked if bits_of(replies) != bits_of(expected)])
    return differing


def case(family, dtype="float32", lora=None, *, is_slow=False, **changes):
    name = "-".join([family, dtype, *["lora"] * bool(lora), *changes])
    return pytest.param(family, getattr(torch, dtype), lora, changes, id=name, marks=[pytest.mark.slow] * is_slow)


CASES = [
    case("llama-odd", lora=LORA),
    case("qwen3", "bfloat16", LORA),
    case("mistral"),
    case("llama-odd", lora=LORA, copies_base=False),
    case("qwen3-moe", lora=LORA),
    case("gpt-oss", "bfloat16"),
    case("llama-biased", "bfloat16", LORA, is_slow=True, holds_weights=False),
    *(
        case(family, dtype, is_slow=True)
        for family in ("gemma2", "gemma4", "gemma4-moe", "gpt2", "mpt", "granite", "ministral3", "deepseek-v3")
        for dtype in ("float32", "bfloat16")
    ),
]


@pytest.mark.parametrize(("family", "dtype", "lora", "changes"), CASES)
def test_a_reply_has_the_bits_that_it_has_alone(models, use_threads, family, dtype, lora, changes):
    model = ours(models(family), lora, dtype=dtype)
    assert differing_replies(model, use_threads, **changes) == [[], [], []]


def test_the_usual_plan_rounds_by_its_batches(models, use_threads):
    assert all(differing_replies(ours(models("mistral")), use_threads, is_invariant=False))


@pytest.mark.parametrize("family", ["llama-odd", "gpt-oss", "deepseek-v3", "gemma4", "gpt2", "mpt"])
def test_an_invariant_plan_changes_only_the_rounding(models, family):
    model = ours(models(family), LORA)
    usual = turns_asked_alone(model, replace(ALONE, is_invariant=False), random.Random(0))
    invariant = turns_asked_alone(model, ALONE, random.Random(0))
    for (_, _, expected), (_, _, replies) in zip(usual, invariant, strict=True):
        assert replies[0].tokens == expected[0].tokens
        assert replies[0].log_probs == pytest.approx(expected[0].log_probs, abs=1e-5)


def test_only_a_run_whose_episodes_have_turns_pays_for_invariance(job):
    def is_invariant(changes):
        return sapwood.plan(job, {"data.train": games.ROWS}, changes)["sampling"]["is_invariant"]

    assert is_invariant({"grpo.agent": games.AGENT})
    assert not is_invariant({"grpo.rewards": lambda completions: [0.0] * len(completions)})
