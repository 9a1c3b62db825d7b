"""`make test-gpu`: generating on a real GPU, against the plain kernels and transformers. Needs no network."""

import random
from dataclasses import replace
from unittest import mock

import methods
import pytest
import tiny
import torch
import triton_checks
from transformers import AutoConfig

import sapwood
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._inference import graphs
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.paged_engine import PagedEngine
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._inference.scheduler import Scheduler
from sapwood._kernels.paged import PagedKV
from sapwood._kernels.sampling import Distribution
from sapwood._models.execution import Execution
from sapwood._models.files.pretrained import find_pretrained
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._models.weights.loading import load_weights
from sapwood._plan.plan import SamplingPlan
from sapwood._runtime.device import set_up_allocator
from sapwood._verify.triton_check import triton_agrees

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
DEVICE = torch.device("cuda", 0)
EAGER = SamplingPlan(rows=12, bytes=2**30, micro_tokens=96)
GRAPHS = replace(EAGER, graphs=True, steps_at_once=8)
STOPS = frozenset(range(3, tiny.VOCABULARY, 40))
GREEDY = Distribution()
FILTERED = Distribution(0.9, top_k=50, top_p=0.9)


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    if request.param == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    return getattr(torch, request.param)


def test_triton_runs_here_and_passes_the_start_up_check(model, dtype):
    assert triton_agrees(load(model, dtype), reads_packed_weights=False)


def test_the_pointwise_kernels(dtype):
    triton_checks.check_pointwise(DEVICE, dtype)


@pytest.mark.parametrize("case", triton_checks.ATTENTION)
def test_paged_attention(dtype, case):
    triton_checks.compare_attention(triton_checks.ATTENTION[case], DEVICE, dtype)


@pytest.mark.parametrize("rows", [2, 300])
def test_paged_attention_at_a_real_size(rows):
    """Long rows have many tiles of keys, and so many rows aren't split."""
    chains = [(5000, 1), *((row * 7 % 400, 1) for row in range(rows)), (700, 600)]
    triton_checks.compare_attention(triton_checks.Attention(32, 8, 128, tuple(chains)), DEVICE, torch.float16)


@pytest.mark.parametrize("vocab_size", [9001, 128256])
def test_sampling(vocab_size):
    for rounded_to in torch.float32, torch.bfloat16:
        triton_checks.check_sampling(DEVICE, rounded_to, vocab_size, repeats=2)


def test_matmuls_of_packed_weights(dtype):
    pytest.importorskip("torchao")
    triton_checks.check_packed_matmuls(DEVICE, dtype)


def load(folder, dtype=torch.float32):
    set_up_allocator(DEVICE)
    spec = ModelSpec(find_pretrained(str(folder)), is_frozen=True)
    model = spec.build(Execution(dtype, device=DEVICE, grouped_experts=True))
    load_weights(model, initial_weights(spec))
    return model


def requests(count=7, max_new_tokens=20):
    """Prompts of many lengths, half of which share an opening."""
    generator = random.Random(0)
    opening = generator.choices(range(3, tiny.VOCABULARY), k=35)
    prompts = [
        opening * (row % 2) + generator.choices(range(3, tiny.VOCABULARY), k=1 + 9 * row) for row in range(count)
    ]
    return [Request(prompt, max_new_tokens - row % 3, row) for row, prompt in enumerate(prompts)]


def replies(engine, asked, distribution=GREEDY, stops=STOPS):
    params = SamplingParams(StopCriteria(Tokenizer(tiny.tokenizer()), stops), distribution)
    return Generator(engine, params, context=512).replies(asked)


def assert_same_replies(actual, expected):
    assert [reply.tokens for reply in actual] == [reply.tokens for reply in expected]
    for reply, expected_reply in zip(actual, expected, strict=True):
        assert reply.log_probs == pytest.approx(expected_reply.log_probs, abs=2e-4)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed, once for each time. A capture that fails is a failure of the test."""
    replayed = []
    replay = graphs._replay
    monkeypatch.setattr(
        graphs, "_replay", lambda graph, function: replayed.append(id(graph)) or replay(graph, function)
    )
    monkeypatch.setattr(graphs, "warn", pytest.fail)
    return replayed


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt-oss", "gemma4", "qwen3.5", "mpt"])
def test_greedy_replies_are_transformers_and_graphs_change_no_sample(models, replays, family):
    folder = models(family)
    auto_class = tiny.auto_class(AutoConfig.from_pretrained(folder))
    plain = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    asked = requests()
    expected = []
    for request in asked:
        ids = torch.tensor([request.prompt])
        settings = {"do_sample": False, "max_new_tokens": request.max_new_tokens, "eos_token_id": list(STOPS)}
        generated = plain.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)
        expected.append(generated[0, ids.shape[1] :].tolist())

    model = load(folder)
    eager = open_engine(model, EAGER)
    graphed = open_engine(model, GRAPHS)
    assert [reply.tokens for reply in replies(eager, asked)] == expected, "without graphs"
    assert [reply.tokens for reply in replies(graphed, asked)] == expected, "with graphs"
    assert_same_replies(replies(graphed, asked, FILTERED), replies(eager, asked, FILTERED))
    assert replays


@pytest.mark.parametrize("plan", [EAGER, GRAPHS], ids=["eager", "graphs"])
def test_drafting_changes_no_reply(model, replays, plan):
    """A tiny model's greedy replies repeat themselves, so drafts are made."""
    model = load(model)
    asked = requests(3, max_new_tokens=80)
    expected = replies(open_engine(model, EAGER), asked, stops=frozenset())
    with spy(PagedEngine, "_extend") as extend:
        actual = replies(open_engine(model, replace(plan, rows=32, pass_overhead=1e6)), asked, stops=frozenset())
    assert_same_replies(actual, expected)
    assert any(call.args[1].drafts for call in extend.call_args_list)
    assert bool(replays) == plan.graphs


def test_graphs_outlive_the_caches_growing_and_being_freed(model, replays):
    model = load(model)
    asked = requests(12, max_new_tokens=120)
    expected = replies(open_engine(model, EAGER), asked, FILTERED, frozenset())
    engine = open_engine(model, GRAPHS)
    replays_at_resizes = []
    resize = PagedKV.resize
    with mock.patch.object(PagedKV, "resize", lambda *args: replays_at_resizes.append(len(replays)) or resize(*args)):
        assert_same_replies(replies(engine, asked, FILTERED, frozenset()), expected)
    assert replays_at_resizes[-1] > 0, "the cache didn't grow while there were graphs"

    engine.reset()
    torch.cuda.empty_cache()
    with spy(graphs._GraphCapture, "__call__") as capture:
        assert_same_replies(replies(engine, asked, FILTERED, frozenset()), expected)
    assert not capture.called


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_preemption_under_graphs_changes_no_reply(models, replays, family):
    model = load(models(family))
    asked = requests(6, max_new_tokens=120)
    expected = replies(open_engine(model, EAGER), asked, FILTERED, frozenset())
    with spy(Scheduler, "requeue") as requeue:
        actual = replies(open_engine(model, replace(GRAPHS, tokens=420)), asked, FILTERED, frozenset())
    assert_same_replies(actual, expected)
    assert requeue.called and replays


@pytest.mark.parametrize("more", [{}, {"lora.rank": 8}, {"lora": {"rank": 8, "quantize": "nf4"}}], ids=str)
def test_each_round_of_grpo_samples_from_the_latest_weights(job, tmp_path, monkeypatch, replays, more):
    """After each round, its requests are answered again by a new engine that has no graphs."""
    rounds = []
    generate = Generator.replies

    def checked(generator, asked, *rest):
        replays.clear()
        actual = generate(generator, asked, *rest)
        if not generator.engine.plan.graphs:  # the general chats, before training
            return actual
        assert replays
        eager = open_engine(generator.engine.model, EAGER)
        assert_same_replies(actual, generate(replace(generator, engine=eager), asked))
        rounds.append(actual)
        return actual

    monkeypatch.setattr(Generator, "replies", checked)
    job |= methods.settings("grpo", tmp_path, None) | more | {"device": DEVICE.type, "parallel.devices": 1}
    sapwood.train(job | {"sampling": {"max_new_tokens": 20, "temperature": 0.9}})
    assert len(rounds) >= 3


def test_after_a_failed_capture_the_run_goes_on_without_graphs(model, monkeypatch, capsys):
    model = load(model)
    asked = requests()
    expected = replies(open_engine(model, EAGER), asked)
    forward = graphs._forward

    def waiting(*arguments):
        forward(*arguments)
        torch.cuda.current_stream().synchronize()

    with monkeypatch.context() as patches:
        patches.setattr(graphs, "_forward", waiting)
        assert_same_replies(replies(open_engine(model, GRAPHS), asked), expected)
    assert capsys.readouterr().err.count("can't be captured") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()

    torch.rand(4, device=DEVICE)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device=DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + 2**28, "the allocator takes a capture to be going on"

    assert_same_replies(replies(open_engine(model, GRAPHS), asked), expected)
    assert "can't be captured" not in capsys.readouterr().err
