"""A probe: one block of each of a model's kinds and its head, with weights drawn on the device, and forests to run."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._forest import Forest
from sapwood._hashing import seed_of
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.matmul import local
from sapwood._model.decoder import Decoder
from sapwood._model.layers import Normalization, Projection
from sapwood._model.weights import Region, shapes_of
from sapwood._parallel.mesh import Mesh
from sapwood._training.placement import place

OUTPUT = "the log-probs"
_NODES_ON_CPU, _NODES_ON_GPU = 256, 2048  # compiled kernels are tuned for the first size that they meet


def run_probe(
    model: Decoder, config: Config, plan: Plan, mesh: Mesh, on_compiler_failure: Callable[[str], None]
) -> dict[str, Tensor]:
    """This rank's part of the output and of each gradient. `model` is on the meta device, and stays as it is."""
    probe, device = _excerpt(model), mesh.world.device
    sharding = place(probe, _ProbeWeights(probe, device), config, plan, mesh, Compiler(on_compiler_failure))
    dropout_seed = 0 if config.lora and config.lora.dropout else None
    nodes = max(min(plan.micro_tokens, _NODES_ON_CPU if device.type == "cpu" else _NODES_ON_GPU), _NODES_ON_CPU)
    outputs = []
    for is_second in False, True:  # between them, both attention kernels and both of the head's ways to a gradient
        forest = _forest(nodes, model.shape.vocabulary, branches=is_second and plan.shares_prefixes)
        padded = forest.padded(replace(plan, attention="flash").rounded(len(forest)))  # alike under every plan
        sharding.before_forest(last=is_second)
        log_probs, loss, balance = probe(probe.stage(padded, dropout_seed), None if is_second else 1.0)
        loss = -log_probs.sum() if is_second else loss
        if loss.requires_grad:
            (loss if balance is None else loss + probe.balance * balance).backward()
        outputs.append(log_probs.detach())
        del log_probs, loss, balance  # and the graph with them
    with torch.no_grad():
        trained = {name: weight for name, weight in probe.named_parameters() if weight.requires_grad}
        gradients = {name: local(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in trained.items()}
    return {OUTPUT: torch.cat(outputs), **gradients}


def _excerpt(model: Decoder) -> Decoder:
    """The first block of each kind, under its own number, and the last block, which drops the nodes with no target."""
    first_of_kind: dict[object, int] = {}
    needs_input_gradient = False
    for number, (block, layer) in enumerate(zip(model.blocks[:-1], model.shape.layers, strict=False)):
        trained = tuple(name for name, weight in block.named_parameters() if weight.requires_grad)
        needs_input_gradient = needs_input_gradient or bool(trained)
        first_of_kind.setdefault((layer, trained, needs_input_gradient), number)
    kept = [*first_of_kind.values(), len(model.blocks) - 1]
    left_out: dict[int, Any] = {id(block): None for number, block in enumerate(model.blocks) if number not in kept}
    probe = deepcopy(model, memo=left_out)
    probe.blocks = [probe.blocks[number] for number in kept]
    probe.shape = replace(probe.shape, layers=tuple(probe.shape.layers[number] for number in kept))
    return probe


def _forest(nodes: int, vocabulary: int, branches: bool) -> Forest:
    """Three sequences that leave room for filler, with targets in their second halves."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(0, vocabulary, nodes // 4)
    tails = [generator.integers(0, vocabulary, nodes // share) for share in (32, 4, 3)]
    sequences = [np.concatenate([prefix, tail]) if branches or tail is tails[0] else tail for tail in tails]
    numbered = [(number, tokens, np.arange(len(tokens)) > len(tokens) // 2) for number, tokens in enumerate(sequences)]
    return Forest.grow(numbered, share=branches)


class _ProbeWeights:
    """Drawn so that activations stay near one, and no gradient is zero, as LoRA's first ones are.

    Rounding would tip a router's near ties, and so change whole gradients. Here a token's embedding names its experts,
    in features that no sublayer writes to, and routers read only those.
    """

    def __init__(self, probe: Decoder, device: torch.device) -> None:
        self.shapes, self._device, self._dtype = shapes_of(probe), device, probe.dtype
        names = {module: name for name, module in probe.named_modules()}
        self._transposed = {f"{names[one]}.weight" for one in names if isinstance(one, Projection) and one.transposed}
        self._offsets = {f"{names[one]}.weight": one.norm.offset for one in names if isinstance(one, Normalization)}
        self._experts = next((layer.experts for layer in probe.shape.layers if layer.experts), None)
        self._routers = {f"{names[block.mlp.router]}.weight" for block in probe.blocks if block.is_sparse}
        self._embedding = names[probe.embeddings[0]]
        sublayers = (sublayer for block in probe.blocks for sublayer in block.sublayers)
        writers = (names[projection] for sublayer in sublayers for projection in sublayer.narrowing)
        self._writers = {f"{name}.{weight}" for name in writers for weight in ("weight", "lora_B.weight", "bias")}

    def read(self, name: str, region: Region = ()) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self._device).manual_seed(seed_of(name))
        values = torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)
        if len(shape) == 1:
            values.mul_(0.1).add_(0 if name.endswith("bias") else 1 - self._offsets.get(name, 0))
        else:
            inputs = shape[0 if name in self._transposed else 1]
            values.mul_((0.25 if "lora_B" in name else 1) * inputs**-0.5)
        self._plant_routing(name, values)
        return values[region]

    def _plant_routing(self, name: str, values: Tensor) -> None:
        if self._experts is None:
            return
        count, active = self._experts.count, self._experts.active
        if name in self._writers:
            values[:count] = 0
        elif name in self._routers:
            values.zero_().fill_diagonal_(1)
        elif name.startswith(f"{self._embedding}."):
            tokens, experts = (torch.arange(length, device=self._device) for length in values[:, :count].shape)
            values[:, :count] = 0.5 * ((experts + tokens[:, None]) % count < active)
