"""From logits to tokens. The noise is a hash of each row's seed and position, so no generator is involved."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 256
_LIKELIEST_ON_A_CPU = 512


class Distribution(NamedTuple):
    """What is done to the model's softmax, in transformers' order. A temperature of zero is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def sample(logits: Tensor, seeds: Tensor, positions: Tensor, how: Distribution) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-prob under the model's own softmax. logits: [rows, vocab_size] in fp32."""
    log_probs = logits.log_softmax(1)
    if how.temperature:
        scaled = log_probs if how.temperature == 1 else log_probs / how.temperature
        tokens = _drawn(_truncated(scaled, how), _mix(seeds + _mix(positions)))
    else:
        tokens = logits.argmax(1)
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0]


def entropy_of(logits: Tensor, temperature: float) -> Tensor:
    """[rows] in nats."""
    log_probs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1)


def _truncated(logits: Tensor, how: Distribution) -> Tensor:
    if not how.top_k and how.top_p == 1:
        return logits
    likeliest = logits.topk(min(how.top_k, logits.shape[1])).values if how.top_k else None
    if how.top_p < 1:
        total = (logits if likeliest is None else likeliest).logsumexp(1, keepdim=True)
        likeliest = _enough_for(logits, total, how.top_p) if likeliest is None else likeliest
        probabilities = (likeliest - total).exp()
        likeliest = likeliest.masked_fill(probabilities.cumsum(1) - probabilities >= how.top_p, torch.inf)
    assert likeliest is not None
    return logits.masked_fill(logits < likeliest.amin(1, keepdim=True), -torch.inf)


def _enough_for(logits: Tensor, total: Tensor, mass: float) -> Tensor:
    """In descending order. A CPU sorts slowly, but can look without a wait whether a few will do."""
    if logits.device.type == "cpu" and logits.shape[1] > _LIKELIEST_ON_A_CPU:
        few = logits.topk(_LIKELIEST_ON_A_CPU).values
        if (few - total).exp().sum(1).min() >= mass:
            return few
    return logits.sort(descending=True).values


def _drawn(logits: Tensor, keys: Tensor) -> Tensor:
    """The Gumbel-max trick, for a block of tokens and then within it, which needs little noise.

    Inverting the cumulative distribution would need less still, but there rounding changes every draw from the tail.
    """
    vocab_size = logits.shape[1]
    blocks = functional.pad(logits, (0, -vocab_size % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    noise = _gumbel(keys, _BLOCK + blocks.shape[1])
    block = (blocks.logsumexp(2) + noise[:, _BLOCK:]).argmax(1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return (block * _BLOCK + (within + noise[:, :_BLOCK]).argmax(1)).clamp(max=vocab_size - 1)


def _gumbel(keys: Tensor, count: int) -> Tensor:
    bits = _mix(keys[:, None] + torch.arange(count, device=keys.device)) & (2**23 - 1)
    return -(-((bits.float() + 0.5) / 2**23).log()).log()


def _mix(values: Tensor) -> Tensor:
    """SplitMix64, on signed values."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ (x >> shift) & (2 ** (64 - shift) - 1)

    values = folded(values + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(values, 27) * (0x94D049BB133111EB - 2**64), 31)
