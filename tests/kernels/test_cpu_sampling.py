"""The CPU's sampling kernel, against the plain kernel and against arithmetic in fp64."""

import itertools

import pytest
import torch

from sapwood._kernels.sampling import Distribution, RowDistributions, plain_sample, sample

SETTINGS = itertools.product([0, 0.3, 1, 2.5], [0, 1, 3, 50, 600, 10**6], [1, 0.95, 0.43, 1e-6])
DISTRIBUTIONS = [Distribution(*values) for values in SETTINGS]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)


def arguments_for(logits, distributions):
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(logits),))
    positions = torch.randint(10**5, (len(logits),))
    return logits, seeds, positions, RowDistributions.of(distributions, torch.device("cpu"))


def assert_matches_plain(logits, distributions):
    arguments = arguments_for(logits, distributions)
    samples = sample(*arguments)
    assert samples.tokens.tolist() == plain_sample(*arguments).tokens.tolist()
    log_probs = logits.double().log_softmax(1).gather(1, samples.tokens[:, None])[:, 0]
    temperatures = torch.tensor([distribution.temperature or 1 for distribution in distributions])
    entropies = torch.special.entr((logits.double() / temperatures[:, None]).softmax(1)).sum(1)
    torch.testing.assert_close(samples.log_probs, log_probs.float(), atol=2e-6, rtol=2e-6)
    torch.testing.assert_close(samples.entropies, entropies.float(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("spread", [0.1, 3, 40])
@pytest.mark.parametrize("vocab_size", [1, 5, 256, 1001, 14001])
def test_samples_are_the_plain_kernels(vocab_size, spread):
    logits = spread * torch.randn(len(DISTRIBUTIONS), vocab_size + 3) - 20
    assert_matches_plain(logits[:, 3:], DISTRIBUTIONS)


@pytest.mark.parametrize("vocab_size", [7, 1500])
def test_ties_are_all_kept_and_a_greedy_row_takes_the_first(vocab_size):
    distributions = DISTRIBUTIONS * 4
    assert_matches_plain(torch.randn(len(distributions), vocab_size).round(), distributions)


@pytest.mark.parametrize("share_allowed", [0, 0.003, 0.5])
def test_minus_infinity_rules_a_token_out(share_allowed):
    logits = torch.randn(len(DISTRIBUTIONS), 2000)
    is_allowed = torch.rand(logits.shape) < share_allowed
    is_allowed[:, -1] = True
    assert_matches_plain(logits.where(is_allowed, -torch.inf), DISTRIBUTIONS)


@pytest.mark.parametrize("temperature", [1e-8, 1e-30, 1e-44])
def test_a_tiny_temperature_is_greedy(temperature):
    logits = torch.randn(3, 700)
    distributions = [Distribution(temperature), Distribution(temperature, 5), Distribution(temperature, 0, 0.9)]
    samples = sample(*arguments_for(logits, distributions))
    assert torch.equal(samples.tokens, logits.argmax(1))
    assert samples.entropies.tolist() == [0, 0, 0]


@pytest.mark.parametrize("share", [0.01, 1])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_row_gives_some_token_and_no_log_prob(value, share):
    logits = torch.randn(len(DISTRIBUTIONS), 1001)
    logits[torch.rand(logits.shape) < share] = value
    samples = sample(*arguments_for(logits, DISTRIBUTIONS))
    assert ((samples.tokens >= 0) & (samples.tokens < 1001)).all()
    assert samples.log_probs.isnan().all()
