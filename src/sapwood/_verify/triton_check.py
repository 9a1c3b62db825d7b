"""Checks the Triton kernels of generation against the plain ones, on the device and at a model's own sizes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from sapwood._console import warn
from sapwood._errors import first_line
from sapwood._kernels import cuda, paged, pointwise
from sapwood._kernels.paged import PagedKV, PagedQueries
from sapwood._kernels.sampling import Distribution, RowDistributions, sample
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.transfer import to_device
from sapwood._models.cache_shapes import KeysShape
from sapwood._models.causal_lm import CausalLM
from sapwood._models.config import Heads
from sapwood._models.nn.layers import projections

_TOLERANCE = 5e-2  # for each row; a wrong key or mask is wrong by far more than half precision is
_CHAINS = ((199, 1), (0, 1), (70, 40))  # each one's first position and its length
_DISTRIBUTIONS = (Distribution(), Distribution(1.0), Distribution(0.7, top_k=20), Distribution(1.3, top_p=0.8))

Trial = Callable[[], Tensor]  # runs whichever kernel is in use, on the same inputs each time


def triton_agrees(model: CausalLM, reads_packed_weights: bool) -> bool:
    """Returns whether a model can generate on Triton's kernels. It warns if they are there, and wrong."""
    execution = model.execution
    if execution.device.type != "cuda" or cuda.lacks_triton():
        return False
    layers = model.cache_shapes().layers.values()
    heads = frozenset(shape.heads for shape in layers if isinstance(shape, KeysShape))
    config = model.config
    fault = _fault_at_sizes(heads, config.hidden_size, config.vocab_size, execution.dtype, execution.device)
    if not fault and reads_packed_weights:
        fault = _first_fault(_packed_matmul_trials(model))
    if fault:
        warn(f"generating goes on without Triton's kernels, and so is slower. In the start-up check, {fault}.")
    return not fault


@cache
def _fault_at_sizes(
    heads: frozenset[Heads], hidden_size: int, vocab_size: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Returns what is wrong, if anything, with the kernels that need no weights."""
    hidden = _drawn((3, hidden_size), dtype, device)
    trials: list[tuple[str, Trial]] = [
        ("the norm", partial(pointwise.rms_norm, hidden, hidden[0], 1e-5)),
        ("the gate", partial(pointwise.gate, hidden, hidden.flip(0), "silu")),
        ("sampling", partial(_sample, 4 * _drawn((len(_DISTRIBUTIONS), vocab_size), torch.float32, device))),
    ]
    for layer_heads in heads:
        trials.append(("attention", partial(_attend, layer_heads, dtype, device)))
    return _first_fault(trials)


def _packed_matmul_trials(model: CausalLM) -> Iterator[tuple[str, Trial]]:
    """Yields a matmul by the model's first weight in NF4 or FP8, if it has one."""
    for projection in projections(model).values():
        if projection.is_packed and not projection.stack:
            x = _drawn((3, projection.inputs), model.execution.dtype, model.execution.device)
            yield "the matmul by packed weights", partial(projection.matmuls.forward, x, projection.matrix(), None)
            return


@torch.no_grad()
def _first_fault(trials: Iterable[tuple[str, Trial]]) -> str | None:
    for name, trial in trials:
        expected = trial().float().flatten(1)
        try:
            with cuda.in_use():
                actual = trial().float().flatten(1)
            is_close = (actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)  # false for a NaN
            if (~is_close).any():
                return f"{name} disagreed with plain PyTorch"
        except Exception as error:  # a compiler or a driver can raise anything
            return f"{name} failed: {first_line(error)[:200]}"
    return None


def _drawn(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns normal values that depend on the shape alone."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return to_device(values, device).to(dtype)


def _sample(logits: Tensor) -> Tensor:
    """Returns each row's log-prob, which another token would change, and its entropy."""
    seeds = torch.arange(len(logits), device=logits.device)
    samples = sample(logits, seeds, seeds, RowDistributions.of(_DISTRIBUTIONS, logits.device))
    return torch.stack([samples.log_probs, samples.entropies], dim=1)


def _attend(heads: Heads, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the output for rotated queries, of chains that decode and that prefill, whose slots are scattered."""
    firsts, lengths = np.array(_CHAINS).T
    ends = firsts + lengths
    kv = PagedKV(heads.keys, heads.dim, dtype, device)
    kv.resize(int(ends.sum()))
    kv.tensor.copy_(_drawn(tuple(kv.tensor.shape), dtype, device))
    table = to_device(np.random.default_rng(0).permutation(ends.sum()), device)
    starts = to_device(np.repeat(ends.cumsum() - ends, lengths), device)
    positions = to_device(np.concatenate(list(map(np.arange, firsts, ends))), device)

    q = _drawn((len(positions), heads.queries, heads.dim), dtype, device)
    k, v = _drawn((2, len(positions), heads.keys, heads.dim), dtype, device)
    angles = _drawn((len(positions), 1, heads.dim), dtype, device)
    q = pointwise.rotate(q, angles.cos(), angles[..., : heads.dim // 2].sin())
    kernel = paged.prepare(PagedQueries(table, starts, positions, positions, lengths), None, dtype)
    return kernel(kv, q, k, v, ScoreConfig(heads.dim**-0.5))
