"""Runs other libraries' Triton kernels as Sapwood calls them, in Triton's interpreter, beside our plain kernels.

    python -m interpreted flex|fla

It prints the worst error of the output and the gradients for each case, as JSON. Some cases have a planted fault.
`flex` needs `standin.environment(gpu, interprets=True)`, and `fla` needs only TRITON_INTERPRET=1. Both run in fp16,
since the interpreter has no arithmetic in bf16.
"""

import ast
import json
import os
import sys
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from sapwood._forest import Forest
from sapwood._kernels import attention, recurrence
from sapwood._kernels.scores import ScoreConfig

CPU = torch.device("cpu")
GPU = torch.device("cuda")


def forest_of(sequences, size):
    numbered = [(number, np.array(tokens), np.zeros(len(tokens), bool)) for number, tokens in enumerate(sequences)]
    return Forest.grow(numbered).padded(size)


def randn(*shape):
    """Returns fp32 values that fp16 holds exactly."""
    return torch.randn(shape).half().float()


def output_and_gradients(kernel, inputs, grad):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = kernel(*inputs)
    return [tensor.detach().cpu().float() for tensor in (output, *torch.autograd.grad(output, inputs, grad))]


def worst_error(actual, expected):
    """Returns the largest error of any tensor, relative to that tensor's norm. A NaN stays one."""
    errors = [(tensor - plain).norm() / plain.norm() for tensor, plain in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


# FlexAttention


@triton.jit
def tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


def with_wide_blocks(run):
    """The interpreter pays for each block, and Inductor's first form of a reduction has one block for each row."""

    def run_widened(tuner, *arguments, **keywords):
        if "XBLOCK" in tuner.configs[0].kwargs:
            tuner.configs[0].kwargs["XBLOCK"] = 256
        return run(tuner, *arguments, **keywords)

    return run_widened


def flex_error(forest, queries, window, scoring, fault=lambda kernel: kernel):
    """Compares Inductor's kernels for a GPU with tiled attention."""

    def attend(kernel, device, q, k, v, sinks=None):
        slopes = None if scoring.slopes is None else scoring.slopes.to(device)
        return kernel(q, k, v, scoring._replace(slopes=slopes, sinks=sinks))

    halves = [randn(len(queries), 2, 16), randn(len(forest), 1, 16), randn(len(forest), 1, 16)]
    sinks = [] if scoring.sinks is None else [scoring.sinks]
    grad = randn(len(queries), 2, 16)
    tiled = attention.prepare("tiled", forest, queries, window, CPU, is_two_way=True)
    expected = output_and_gradients(partial(attend, tiled, CPU), halves + sinks, grad)

    flex = fault(attention.prepare("flex", forest, queries, window, GPU, is_two_way=True))
    inputs = [tensor.half().to(GPU) for tensor in halves] + [tensor.to(GPU) for tensor in sinks]
    return worst_error(output_and_gradients(partial(attend, flex, GPU), inputs, grad.half().to(GPU)), expected)


def without_a_block_of_queries(flex):
    """Drops an entry of a table that only the backward pass reads: the query blocks that see all of a key block."""
    blocks = list(flex.blocks)
    counts = blocks[6].cpu()
    assert counts[0] > 0
    counts[0] -= 1
    blocks[6] = counts.to(GPU)
    return replace(flex, blocks=tuple(blocks))


def check_flex():
    """The forests have blocks that are seen whole, in part and not at all, and don't end at a block's edge."""
    libdevice.tanh = tanh  # the interpreter has no libdevice
    CachingAutotuner.run = with_wide_blocks(CachingAutotuner.run)
    prefix = [1] * 140
    text = forest_of([prefix + [2] * 150, prefix + [3] * 40, [4] * 70], 410)
    nodes = np.arange(len(text))
    is_in_image = (nodes >= 200) & (nodes < 270)  # across the edge of a block
    with_image = replace(text, tokens=np.where(is_in_image, -1, text.tokens), images=(mock.sentinel.image,))
    first_ranks_nodes = np.r_[:80, 150:410]
    alibi_and_cap = ScoreConfig(0.5, cap=2.0, slopes=torch.tensor([0.02, 0.005]))
    sinks = ScoreConfig(0.25, sinks=torch.tensor([2.0, 4.0]))
    return {
        "ALiBi and soft-capping": flex_error(text, nodes, None, alibi_and_cap),
        "divided queries": flex_error(text, first_ranks_nodes, None, alibi_and_cap),
        "an image, a window and sinks": flex_error(with_image, nodes, 100, sinks),
        "planted": flex_error(text, first_ranks_nodes, None, alibi_and_cap, without_a_block_of_queries),
    }


# fla-core


def with_the_first_config(run):
    """Nothing can be timed, so an autotuned kernel runs in the first form that suits it."""

    def run_untuned(tuner, *arguments, **keywords):
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        tuner.configs = tuner.prune_configs(keywords)[:1]
        return run(tuner, *arguments, **keywords)

    return run_untuned


def with_a_tensor_for_its_counter(transformer, loop):
    """The counter of a loop over `range` is a tensor when it is compiled, and the interpreter leaves it an int."""
    if ast.unparse(loop.iter).startswith("range("):
        loop.body[:0] = ast.parse(f"{loop.target.id} = {loop.target.id}").body  # it makes a tensor of what is assigned
    return transformer.generic_visit(loop)


def fla_error(forest, use_delta_rule):
    """Compares fla-core's kernels with the recurrence in plain PyTorch. Two heads share their keys."""
    nodes = len(forest)
    q, k = (torch.nn.functional.normalize(randn(nodes, 1, 16), dim=2).half().float() for _ in range(2))
    v = randn(nodes, 2, 32)
    log_decay = -randn(nodes, 2).abs() * torch.tensor([0.01, 0.3])
    beta = randn(nodes, 2).sigmoid()
    grad = randn(nodes, 2, 32)

    def scan(uses_fla):
        return partial(recurrence.prepare(forest, uses_fla).scan, use_delta_rule=use_delta_rule)

    expected = output_and_gradients(scan(False), [q, k, v, log_decay, beta], grad)
    actual = output_and_gradients(scan(True), [q.half(), k.half(), v.half(), log_decay, beta], grad.half())
    return worst_error(actual, expected)


def check_fla():
    """The forest has two trees and three depths of segments, one of which is longer than the kernels' chunk of 64."""
    Autotuner.run = with_the_first_config(Autotuner.run)
    interpreter.ASTTransformer.visit_For = with_a_tensor_for_its_counter
    trunk = [1] * 70
    forest = forest_of([trunk + [2] * 9, trunk + [3] * 5 + [4], trunk + [3] * 5 + [5] * 7, [6] * 3], 100)
    errors = {"the delta rule": fla_error(forest, True), "Mamba-2": fla_error(forest, False)}

    from fla.ops import simple_gla

    kernel = simple_gla.chunk_simple_gla

    def with_no_gradient_for_parents(*tensors, initial_state, **options):
        return kernel(
            *tensors, initial_state=initial_state if initial_state is None else initial_state.detach(), **options
        )

    with mock.patch.object(simple_gla, "chunk_simple_gla", with_no_gradient_for_parents):
        return errors | {"planted": fla_error(forest_of([[1, 1, 2], [1, 1, 3]], 4), False)}


def speed_up_the_interpreter():
    """It patches all of Triton's language again whenever a kernel calls a function, which is slow."""
    patch_once = cache(interpreter._patch_lang)

    def call(function, *arguments, **keywords):
        patch_once(function.fn)
        return function.rewrite()(*arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call


if __name__ == "__main__":
    speed_up_the_interpreter()
    torch.manual_seed(0)
    print(json.dumps({"flex": check_flex, "fla": check_fla}[sys.argv[1]]()), flush=True)
    os._exit(0)  # one of PyTorch's threads now and then aborts the process as Python winds down
