"""The linear recurrence on `fla-core`'s GPU kernels: one variable-length call for the segments of each depth."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.segments import segments_of
from sapwood._kernels.transfer import to_device


class _Call(NamedTuple):
    nodes: Tensor
    bounds: Tensor  # [segments + 1]
    bounds_on_host: Tensor
    parents: Tensor | None


@lru_cache(maxsize=1)  # by the tensor's identity
def _calls(tree: Tensor, device: torch.device) -> list[_Call]:
    (starts, lengths, levels), calls = segments_of(tree.numpy()), []
    for own, _, parents in levels:
        bounds = np.append(0, np.cumsum(lengths[own]))
        nodes = np.repeat(starts[own] - bounds[:-1], lengths[own]) + np.arange(bounds[-1])
        on_device = None if parents is None else to_device(parents, device)
        calls.append(_Call(to_device(nodes, device), to_device(bounds, device), torch.from_numpy(bounds), on_device))
    return calls


class FlaScan:
    """Stands in for `ChunkedScan`."""

    def __init__(self, inputs: tuple[Tensor, ...], tree: Tensor, corrects: bool) -> None:
        self._inputs, self._calls, self._corrects = inputs, _calls(tree, inputs[0].device), corrects

    def output(self) -> Tensor:
        return self._run(*self._inputs)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        if not self._calls:
            return [tensor.new_zeros(tensor.shape) for tensor in self._inputs]
        with _compat.autograd_within_an_operator():
            inputs = [tensor.detach().requires_grad_() for tensor in self._inputs]
            return [found.contiguous() for found in torch.autograd.grad(self._run(*inputs), inputs, grad)]

    def _run(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        tensors: tuple[Tensor, ...]
        if self._corrects:
            kernel, tensors = chunk_gated_delta_rule, (q, k, v, log_decay, rate.to(v.dtype))
        else:
            q, k = (tensor.repeat_interleave(v.shape[1] // k.shape[1], 1) for tensor in (q, k))
            kernel, tensors = chunk_simple_gla, (q, k, (v * rate[..., None]).to(v.dtype), log_decay)
        out, states = v.new_zeros(v.shape), v.new_zeros(0)
        for call in self._calls:
            part, states = kernel(
                *(tensor.index_select(0, call.nodes)[None] for tensor in tensors),
                scale=1.0,
                initial_state=None if call.parents is None else states.index_select(0, call.parents),
                output_final_state=call is not self._calls[-1],
                cu_seqlens=call.bounds,
                cu_seqlens_cpu=call.bounds_on_host,
            )
            out.index_copy_(0, call.nodes, part[0])
        return out
