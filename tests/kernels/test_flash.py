"""Forests on variable-length flash attention, whose two operations get plain CPU kernels here."""

import sys
from functools import partial

import cpu_flash
import matrix
import numpy as np
import pytest
import torch
from reference import ours, random_examples
from torch.nn import attention as torch_attention

from sapwood import _compat
from sapwood._data.batching.packer import ForestPacker
from sapwood._forest import Forest
from sapwood._kernels import attention, cudnn, flash, flash_calls
from sapwood._kernels.flex import Flex
from sapwood._kernels.scores import ScoreConfig
from sapwood._verify import flash_check

CPU = torch.device("cpu")
SCALE = 0.3


@pytest.fixture
def cpu_kernels():
    with cpu_flash.registered():
        yield


@pytest.fixture
def on_hopper(cpu_kernels, monkeypatch):
    """Long chains go to cuDNN, until it is turned off."""
    monkeypatch.setattr(cudnn, "is_faster_on", lambda _: torch.backends.cuda.cudnn_sdp_enabled())
    monkeypatch.setattr(cudnn, "_HEAD_DIMS", range(256))
    monkeypatch.setattr(cudnn, "MIN_LENGTH", 17)
    monkeypatch.setattr(cudnn, "_MIN_ELEMENTS", 0)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def forest_of(sequences):
    return Forest.grow(
        [(number, np.array(tokens), np.ones(len(tokens), bool)) for number, tokens in enumerate(sequences)]
    )


def groups_under_a_system_prompt(system=150, prompt=40, groups=3, samples=4, reply=9):
    return forest_of(
        [0] * system + [1 + group] * prompt + [10 + sample] * (reply + sample)
        for group in range(groups)
        for sample in range(samples)
    )


def comb(teeth, spacing):
    """Like a long chat that is rendered once for each turn."""
    return forest_of([0] * (spacing * tooth) + [1, 1] for tooth in range(1, teeth + 1))


def dense_attention(forest, window, q, k, v, sinks):
    """From the forest's rule, with every score in memory."""
    nodes = np.arange(len(forest))
    is_near = forest.positions[:, None] - forest.positions < (window or np.inf)
    sees = torch.from_numpy((nodes <= nodes[:, None]) & (nodes[:, None] < forest.subtree_end) & is_near)
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = (SCALE * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(~sees, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v)


def assert_flash_is_dense(forest, window=None, has_sinks=False):
    generator = torch.Generator().manual_seed(0)
    fused = torch.randn(len(forest), 6 + 2 + 2, 8, generator=generator, requires_grad=True)
    sinks = torch.randn(6, generator=generator, requires_grad=True) if has_sinks else None
    grad = torch.randn(forest.computed, 6, 8, generator=generator)
    q, k, v = fused.split([6, 2, 2], dim=1)
    kernel = attention.prepare("flash", forest, np.arange(len(forest)), window, CPU, False, cudnn.min_length(6, 8, CPU))

    results = []
    for out in kernel(q, k, v, ScoreConfig(SCALE, sinks=sinks)), dense_attention(forest, window, q, k, v, sinks):
        out = out[: forest.computed]
        results.append((out, *torch.autograd.grad(out, [fused, sinks] if has_sinks else [fused], grad)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("kernels", ["cpu_kernels", "on_hopper"])
@pytest.mark.parametrize("seed", range(24))
def test_random_forests_give_dense_attentions_output_and_gradients(request, monkeypatch, seed, kernels):
    request.getfixturevalue(kernels)
    generator = np.random.default_rng(seed)
    monkeypatch.setattr(flash_calls, "MIN_SHARED_PREFIX", int(generator.choice([1, 8, 128])))
    monkeypatch.setattr(flash_calls, "MIN_ROW_BUDGET", int(generator.choice([0, 16384])))
    (forest,) = ForestPacker(10**6, share=seed > 1).forests(random_examples(generator, 30, 50, longest=60))
    window = [None, None, 1, 12, 40][seed % 5]
    assert_flash_is_dense(forest.padded(len(forest) + seed % 4), window, has_sinks=seed % 3 == 0)


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize("window", [None, 100, 200, 201])
@pytest.mark.parametrize(
    "forest",
    [
        groups_under_a_system_prompt(),
        groups_under_a_system_prompt(system=1, prompt=189),
        comb(teeth=25, spacing=12),
        forest_of([0] * 130 + [token] for token in range(40)),
        forest_of([]).padded(5),
        forest_of([[3]]),
    ],
    ids=["nested", "groups-after-bos", "comb", "one-token-branches", "only-filler", "one-node"],
)
def test_long_and_nested_prefixes_give_dense_attentions_output_and_gradients(forest, window):
    assert_flash_is_dense(forest, window)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize(
    "sequences",
    [
        [[0] * 33],
        [[0] * 3 + [1] * 30, [0] * 3 + [2] * 4, [0] * 3 + [3] * 40],
        [[0] * 4, [1] * 2 + [2] * 30, [1] * 2 + [3] * 33],
        [[0] * 3, [0] * 2 + [1] * 5, [0] * 2 + [2] * 31],
        [[0] * 130 + [branch] * 20 for branch in range(1, 5)],
    ],
    ids=["past-the-end", "around-a-short-one", "second-tree", "after-short-ones", "shared-prefix"],
)
def test_long_chains_on_cudnn_give_dense_attentions_output_and_gradients(sequences):
    forest = forest_of(sequences)
    calls = flash_calls.flash_calls(forest, None, cudnn.min_length(6, 8, CPU))
    assert flash_calls.CallKind.CAUSAL_ON_CUDNN in [call.kind for call in calls]
    assert_flash_is_dense(forest, has_sinks=True)


def test_cudnn_gets_only_long_chains_that_the_window_leaves_whole():
    forest = forest_of([0] * 30 + [1 + branch] * length for branch, length in enumerate([4000, 200, 300, 2000]))

    def kinds(window):
        return [call.kind.name for call in flash_calls.flash_calls(forest, window, cudnn_length=2000)]

    assert kinds(None) == kinds(4030) == ["CAUSAL_ON_CUDNN", "CAUSAL", "CAUSAL_ON_CUDNN"]
    assert kinds(4029) == ["CAUSAL", "CAUSAL_ON_CUDNN"]


def test_cudnn_meets_few_lengths_and_little_padding():
    frames = {length: cudnn.frame_length(length) for length in range(2049, 32769)}
    assert len(set(frames.values())) == 32
    assert all(length <= frame <= 1.125 * length for length, frame in frames.items())


@pytest.mark.usefixtures("on_hopper")
def test_a_fault_in_cudnn_turns_only_cudnn_off(model, monkeypatch, capsys):
    world = matrix.alone().world
    find_fault = partial(flash_check.fault_in_flash, ours(model).config, torch.float32, CPU)
    assert flash_check.choose_flash_version(world, find_fault) is None
    assert cudnn.is_faster_on(CPU)

    monkeypatch.setattr(cudnn, "_UNREACHABLE_LSE", 0.0)
    assert flash_check.choose_flash_version(world, find_fault) is None
    assert not cudnn.is_faster_on(CPU)
    assert "without cuDNN" in capsys.readouterr().err


def test_a_log_sum_exp_that_is_padded_as_on_rocm_gives_the_same(monkeypatch):
    def forward(q, k, v, bounds, *arguments, **options):
        out, lse, *rest = cpu_flash.forward(q, k, v, bounds, *arguments, **options)
        padded = torch.nn.utils.rnn.pad_sequence(lse.T.split(bounds.diff().tolist()), batch_first=True)
        return out, padded.mT.contiguous(), *rest

    def backward(grad, q, k, v, out, lse, bounds, *arguments, **options):
        packed = torch.cat([rows[:, :length] for rows, length in zip(lse, bounds.diff(), strict=True)], dim=1)
        return cpu_flash.backward(grad, q, k, v, out, packed, bounds, *arguments, **options)

    monkeypatch.setattr(_compat, "_pads_log_sum_exp", lambda: True)
    with cpu_flash.registered(forward, backward):
        assert_flash_is_dense(groups_under_a_system_prompt())


def key_counts(forest, window=None):
    """For each call, whether it is causal, and how many keys each of its sequences has."""
    calls = flash_calls.flash_calls(forest, window)
    causal = flash_calls.CallKind.CAUSAL
    return [(call.kind == causal, [len(sequence.keys) for sequence in call.sequences]) for call in calls]


def test_a_short_prefix_is_gathered_for_each_branch():
    forest = forest_of([0] * 30 + [1 + branch] * 200 for branch in range(3)).padded(640)
    assert key_counts(forest) == [(True, [230, 230, 230, 10])]
    assert key_counts(forest, window=11) == [(True, [230, 210, 210, 10])]


def test_a_long_prefix_is_attended_to_once():
    forest = forest_of([0] * 1000 + [1 + branch] * 20 for branch in range(5))
    assert key_counts(forest) == [(True, [1020, 20, 20, 20, 20]), (False, [1000])]


def test_a_groups_prompt_under_a_system_prompt_is_attended_to_once():
    forest = groups_under_a_system_prompt(system=200, prompt=2000, groups=2, samples=3, reply=10)
    assert key_counts(forest) == [(True, [2210, 11, 12, 2210, 11, 12]), (False, [2200, 2200])]


@pytest.mark.parametrize("window", [None, 3000])
def test_no_call_has_more_than_twice_the_forests_rows(window):
    forest = comb(teeth=300, spacing=30)
    assert max(sum(counts) + 128 * len(counts) for _, counts in key_counts(forest, window)) <= 2 * len(forest)


@pytest.mark.usefixtures("cpu_kernels")
def test_a_gathered_keys_gradient_is_summed_in_fp32():
    """Each of 600 branches gives the first token's value half of its gradient. A sum in bf16 would stop at 128."""
    forest = forest_of([0, branch] for branch in range(600))
    q, k, v = (torch.zeros(len(forest), 1, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    flash.Flash.of(forest, None, CPU)(q, k, v, ScoreConfig(SCALE)).sum().backward()
    assert v.grad[0, 0, 0].item() == pytest.approx(1 + 600 / 2, rel=0.01)


def test_flex_attention_takes_only_what_flash_cannot_express():
    forest = groups_under_a_system_prompt()
    nodes = np.arange(len(forest))
    assert isinstance(attention.prepare("flash", forest, nodes, 50, CPU, is_two_way=True), flash.Flash)  # no images
    assert isinstance(attention.prepare("flash", forest, nodes[::2], None, CPU), Flex)


def top_left_mask(q, k, is_causal, scale, **window):
    """The fault of a kernel that lines the first query up with the first key, which only gathered keys show."""
    behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
    return RIGHT_SCORES(q, k, False, scale, **window).masked_fill((behind < 0) & is_causal, -torch.inf)


def backward_from_scratch(grad, q, k, v, out, lse, *arguments, **options):
    """The fault of a kernel that ignores the output and the log-sum-exp that it is given, which only merging shows."""
    out, lse, *_ = cpu_flash.forward(q, k, v, *arguments[:6], False, **options)
    return cpu_flash.backward(grad, q, k, v, out, lse, *arguments, **options)


RIGHT_SCORES = cpu_flash.scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_up_check_covers_gathered_and_shared_prefixes(model, monkeypatch, dtype):
    find_fault = partial(flash_check.fault_in_flash, ours(model).config, dtype, CPU)
    with cpu_flash.registered():
        assert find_fault() is None
    with cpu_flash.registered(backward_kernel=backward_from_scratch):
        assert "disagreed" in find_fault()
    monkeypatch.setattr(cpu_flash, "scores", top_left_mask)
    with cpu_flash.registered():
        assert "disagreed" in find_fault()


@pytest.mark.parametrize(
    ("states", "chosen", "warned_of"),
    [
        ({"FA3": "right", "FA4": "right"}, "FA3", []),
        ({"FA3": "wrong", "FA4": "right"}, "FA4", ["3"]),
        ({"FA3": "unloadable", "FA4": "wrong"}, None, ["3", "4"]),
        ({}, None, []),
    ],
)
def test_the_first_version_that_passes_the_check_is_left_active(monkeypatch, capsys, states, chosen, warned_of):
    class Handle:
        def remove(self):
            pass

    def register(version):
        if states[version] == "unloadable":
            raise ImportError("undefined symbol")
        return Handle()

    def find_fault():
        return "it was wrong" if states.get(torch_attention.current_flash_attention_impl()) == "wrong" else None

    monkeypatch.setattr("torch.nn.attention._registry._FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setattr(
        "torch.nn.attention._registry._FLASH_ATTENTION_IMPLS", {v: partial(register, v) for v in states}
    )
    monkeypatch.setattr(flash_check, "installed_versions", lambda _: list(states))
    assert flash_check.choose_flash_version(matrix.alone().world, find_fault) is None
    assert torch_attention.current_flash_attention_impl() == chosen
    printed = capsys.readouterr().err
    assert [number for number in "34" if f"without FlashAttention {number}" in printed] == warned_of


@pytest.mark.parametrize(("major", "expected"), [(8, []), (9, ["FA3", "FA4"]), (10, ["FA4"])])
def test_a_version_is_tried_only_where_it_is_installed_and_suits_the_gpu(monkeypatch, tmp_path, major, expected):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert flash_check.installed_versions(gpu) == []
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    (tmp_path / "flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert flash_check.installed_versions(gpu) == expected
    sys.modules.pop("flash_attn", None)
