"""The sampler against transformers, the training pass and the softmax."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from reference import ours, theirs
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sapwood._config.schema import Lora
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.examples import Example
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution, RowDistributions, sample
from sapwood._plan.plan import SamplingPlan

PLAN = SamplingPlan(rows=5, bytes=2**30, micro_tokens=24)
STOPS = frozenset(range(3, tiny.VOCABULARY, 12))  # so that replies end at all lengths


def requests(max_new_tokens=9):
    """Two openings that several share, twins, a prompt within another, and one of a single token."""
    generator = np.random.default_rng(0)

    def tokens(count):
        return generator.integers(3, tiny.VOCABULARY, count).tolist()

    first, second = tokens(19), tokens(3)
    prompts = [first + tokens(n) for n in (1, 2, 18)] + [second + tokens(n) for n in (1, 7)] + [tokens(1), tokens(11)]
    prompts += [prompts[1], first[:8]]
    return [Request(prompt, max_new_tokens - row % 3, row) for row, prompt in enumerate(prompts)]


def generator(model, plan=PLAN, stops=STOPS, strings=(), **params):
    stop_criteria = StopCriteria(Tokenizer(tiny.tokenizer()), stops, strings)
    return Generator(open_engine(model, plan), SamplingParams(stop_criteria, **params), context=512)


def at_random(model, plan=PLAN, **more):
    return generator(model, plan, distribution=Distribution(1.0), samples=3, **more)


def trained_log_probs(model, prompt, tokens):
    (forest,) = ForestPacker(10**6).forests([Example.of_turn(prompt, tokens)])
    return model(model.prepare_inputs(forest)).log_probs.tolist()


def greedy_by_transformers(model, request):
    ids = torch.tensor([request.prompt])
    settings = {"do_sample": False, "max_new_tokens": request.max_new_tokens, "eos_token_id": list(STOPS)}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)[
        0, ids.shape[1] :
    ].tolist()


@pytest.mark.parametrize("family", tiny.slow_but(tiny.FAMILIES, "llama", "mpt", "qwen3.5", "gemma4", "gpt-oss"))
def test_greedy_replies_are_transformers_and_sampled_log_probs_the_training_passs(models, family):
    model, plain, asked = ours(models(family)), theirs(models(family)), requests()
    assert [one.tokens for one in generator(model).replies(asked)] == [
        greedy_by_transformers(plain, one) for one in asked
    ]
    replies = at_random(model).replies(asked)
    assert len({len(reply.tokens) for reply in replies}) > 4
    for reply in replies:
        expected = trained_log_probs(model, asked[reply.request].prompt, reply.tokens)
        assert reply.log_probs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora", [Lora(rank=2), Lora(rank=2, dora=True)], ids=["lora", "dora"])
def test_greedy_replies_are_pefts(model, lora):
    adapted, asked = ours(model, lora), requests()
    expected = [greedy_by_transformers(theirs(model, adapted, lora), one) for one in asked]
    assert [one.tokens for one in generator(adapted).replies(asked)] == expected
    assert [one.tokens for one in generator(ours(model)).replies(asked)] != expected


NO_HEADS = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], ...)


@pytest.mark.parametrize(("kind", "sizes"), [("starcoder2", {}), ("mamba", NO_HEADS | {"state_size": 4})])
def test_a_transformers_class_generates_by_the_same_rules(models, kind, sizes):
    model, plain, asked = ours(models(kind, **sizes)), theirs(models(kind, **sizes)), requests()
    assert [one.tokens for one in generator(model).replies(asked)] == [
        greedy_by_transformers(plain, one) for one in asked
    ]
    together, alone = (at_random(model, replace(PLAN, rows=rows)).replies(asked[:4]) for rows in (5, 1))
    assert [one.tokens for one in together] == [one.tokens for one in alone]
    for reply in together:
        assert reply.log_probs == pytest.approx(
            trained_log_probs(model, asked[reply.request].prompt, reply.tokens), abs=1e-4
        )


def test_a_table_of_positions_is_never_overrun(models):
    model = ours(models("gpt2"))
    asked = [Request([5] * 510, 9), Request([6] * 3, 9), Request([7] * 512, 9)]
    replies = generator(model, replace(PLAN, steps_at_once=8), stops=frozenset()).replies(asked)
    assert [(len(reply.tokens), reply.is_cut) for reply in replies] == [(2, True), (9, True), (0, True)]


@pytest.mark.parametrize(
    "how",
    [Distribution(1.0), Distribution(0.6, top_k=40), Distribution(1.5, top_p=0.9), Distribution(0.8, 300, 0.6)],
    ids=str,
)
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_samples_follow_the_softmax(how, varied):
    logits, draws = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 12_000
    warpers = [
        TemperatureLogitsWarper(how.temperature),
        TopKLogitsWarper(how.top_k or 700),
        TopPLogitsWarper(how.top_p),
    ]
    expected = draws * LogitsProcessorList(warpers)(None, logits).softmax(1)[0]
    keys = {"seeds": torch.full([draws], 7), "positions": torch.full([draws], 7)} | {varied: torch.arange(draws)}
    distributions = RowDistributions.of([how] * draws, logits.device)
    tokens, log_probs, _ = sample(logits.repeat(draws, 1), keys["seeds"], keys["positions"], distributions)
    assert torch.allclose(log_probs, logits.log_softmax(1)[0, tokens], atol=1e-6)

    found, is_common = torch.bincount(tokens, minlength=700), expected >= 5
    assert not found[expected == 0].any() and found[expected >= 12].all()
    found, expected = (torch.cat([one[is_common], one[~is_common].sum()[None]]) for one in (found, expected))
    chi_squared, freedom = ((found - expected).square() / expected.clamp(min=1e-9)).sum(), int(is_common.sum())
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5


def test_a_stop_string_ends_a_reply_at_the_token_that_completes_it(model):
    decoder, (asked, *_) = ours(model), requests(40)
    (whole,) = generator(decoder, stops=frozenset()).replies([asked])
    decode_text = tiny.tokenizer().decode
    ends = [len(decode_text(whole.tokens[:count])) for count in range(41)]
    text = decode_text(whole.tokens)
    count = next(
        n
        for n in range(3, 40)
        if text.find(text[ends[n] - 1 : ends[n] + 1]) == ends[n] - 1 and text[ends[n] - 1 : ends[n] + 1].isascii()
    )
    stopping = generator(
        decoder, replace(PLAN, steps_at_once=8), frozenset(), (text[ends[count] - 1 : ends[count] + 1],)
    )
    (reply,) = stopping.replies([asked])
    assert (reply.tokens, reply.is_cut) == (whole.tokens[: count + 1], False)
    assert stopping.params.stop_criteria.text(reply.tokens) == text[: ends[count] - 1]
