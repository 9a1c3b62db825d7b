"""Runs a probe of a model under some plan, for the start-up check to compare with the same probe under another.

A probe is a few of the model's blocks, with random weights. A forest is a microbatch whose sequences' equal prefixes
are merged, and its nodes are the tokens that are left.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Forest
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.matmul import local
from sapwood._models.execution import DTYPES, Stage
from sapwood._models.nn.fusion import adapters_cast_once
from sapwood._models.nn.qat import rounded_once
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.parallelize import parallelize
from sapwood._plan.plan import Plan
from sapwood._verify.probe_model import ProbeWeights, probe_layers

OUTPUT = "the log-probs"  # the name of the probe's output among its gradients
# The sizes of the probe's microbatch, in tokens. Compiled kernels are tuned for the first size that they meet.
_NODES_ON_CPU = 256
_NODES_ON_GPU = 2048


def run_probe(spec: ModelSpec, plan: Plan, mesh: Mesh, on_compiler_failure: Callable[[str], None]) -> dict[str, Tensor]:
    """Runs two forests forward and backward, and returns this rank's part of the log-probs and of each gradient."""
    device = mesh.world.device
    compiler = Compiler(on_compiler_failure)
    weights = ProbeWeights(spec.meta_model, device, DTYPES[plan.dtype])
    stage = Stage(tuple(probe_layers(spec.meta_model)))
    probe, sharding = parallelize(spec, weights, plan, mesh, compiler, stage)
    dropout_seed = 0 if spec.lora and spec.lora.dropout else None
    max_nodes = _NODES_ON_CPU if device.type == "cpu" else _NODES_ON_GPU
    nodes = max(min(plan.micro_tokens, max_nodes), _NODES_ON_CPU)

    outputs = []
    # The first forest has no branches, and the head is given a scale, so it forms the gradient of its own loss. The
    # second has branches if the plan shares prefixes, and its gradient goes through the log-probs.
    for is_second in (False, True):
        forest = _random_forest(nodes, probe.config.vocab_size, branches=is_second and plan.shares_prefixes)
        num_classes = probe.config.labels or probe.config.vocab_size
        forest = replace(forest, target_tokens=forest.target_tokens % num_classes)
        padded_size = replace(plan, attention="flash").rounded(len(forest))  # the same under every plan
        padded = forest.padded(padded_size)
        loss_scale = None if is_second else 1.0
        sharding.before_backward(is_last=is_second)
        # As in a step, which then needs no graphs of its own.
        with (
            adapters_cast_once(probe, probe.execution.dtype),
            rounded_once(probe, probe.blocks, probe.execution),
            sharding.weights_unchanged(),
        ):
            inputs = probe.prepare_inputs(padded, dropout_seed)
            mtp_losses: list[Tensor] = []
            if spec.mtp:
                inputs = replace(inputs, add_mtp_loss=mtp_losses.append)
            log_probs, loss, balance = probe(inputs, loss_scale)
            if is_second:
                loss = -log_probs.sum()
            loss = sum(mtp_losses, loss)
            if loss.requires_grad:
                if balance is not None:
                    loss = loss + probe.load_balance * balance
                loss.backward()
        outputs.append(log_probs.detach())
        del log_probs, loss, balance, mtp_losses, inputs  # and the graph with them

    gradients = {}
    with torch.no_grad():
        for name, weight in probe.named_parameters():
            if weight.requires_grad:
                gradients[name] = local(torch.zeros_like(weight) if weight.grad is None else weight.grad)
    return {OUTPUT: torch.cat(outputs), **gradients}


def _random_forest(nodes: int, vocab_size: int, branches: bool) -> Forest:
    """Returns a forest of three sequences that leave room for padding, with targets in their second halves.

    With `branches`, all three start with the same prefix. Otherwise only the first has it.
    """
    generator = np.random.default_rng(0)
    prefix = generator.integers(0, vocab_size, nodes // 4)
    tails = [generator.integers(0, vocab_size, nodes // divisor) for divisor in (32, 4, 3)]
    sequences = []
    for number, tail in enumerate(tails):
        tokens = np.concatenate([prefix, tail]) if branches or number == 0 else tail
        is_target = np.arange(len(tokens)) > len(tokens) // 2
        sequences.append((number, tokens, is_target))
    return Forest.grow(sequences, share=branches)
