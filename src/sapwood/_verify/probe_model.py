"""Chooses the blocks and the weights of a probe, which stands in for a model in the start-up check.

A probe has one block of each kind, with weights that are drawn on the device.
"""

from collections import Counter

import torch
from torch import Tensor

from sapwood._hashing import seed_of
from sapwood._models.causal_lm import CausalLM
from sapwood._models.files.sources import Region, shapes_of
from sapwood._models.nn.attention import Attention
from sapwood._models.nn.factory import initial_values
from sapwood._models.nn.layers import Norm, Projection
from sapwood._models.nn.ngrams import NGramInput
from sapwood._models.nn.routers import Router


def probe_layers(model: CausalLM) -> list[int]:
    """Returns the numbers of the first block of each kind, and of the last block, which drops tokens with no target."""
    return list(probe_counts(model))


def probe_counts(model: CausalLM) -> dict[int, int]:
    """Returns how many of the model's blocks each of a probe's stands for, by that block's number.

    Blocks are of one kind if they have the same config, train the same weights, and alike need an input gradient.
    """
    first_of_kind: dict[object, int] = {}
    counts = Counter[int]()
    needs_input_gradient = False
    *earlier, last = model.main_blocks
    mtp_layers = model.blocks[len(earlier) + 1 :]
    for block in earlier:
        trained = tuple(name for name, weight in block.named_parameters() if weight.requires_grad)
        if trained:
            needs_input_gradient = True
        kind = (block.layer, trained, needs_input_gradient)
        counts[first_of_kind.setdefault(kind, block.number)] += 1
    return {**counts, **{block.number: 1 for block in (last, *mtp_layers)}}


class ProbeWeights:
    """A `TensorSource` of random weights that keep activations near one, and leave no gradient zero.

    LoRA's usual initial values wouldn't do, since some of its first gradients are zero.

    Rounding would tip a router's near ties, and so change whole gradients. Here a token's embedding names its experts,
    in features that no sublayer writes to, and routers read only those. The gates of n-gram embeddings get keys of
    zero, since their square root would magnify rounding without bound.
    """

    def __init__(self, probe: CausalLM, device: torch.device, dtype: torch.dtype) -> None:
        self.shapes = shapes_of(probe)
        self._device = device
        self._dtype = dtype
        self._moe = next((layer.moe for layer in probe.config.layers if layer.moe), None)
        self._fixed_values = initial_values(probe)

        paths = {module: path for path, module in probe.named_modules()}
        self._embedding = paths[probe.embeddings[0]]
        self._transposed: set[str] = set()
        self._norm_offsets: dict[str, float] = {}
        self._factors: dict[str, float] = {}
        self._silenced: set[str] = set()  # norms whose output is to be zero
        router_matrices = set()
        for module, path in paths.items():
            if isinstance(module, Projection) and module.transposed:
                self._transposed.add(f"{path}.weight")
            if isinstance(module, Norm):
                self._norm_offsets[f"{path}.weight"] = module.norm.offset
            if isinstance(module, Router):
                router_matrices.add(module.matrix)
            if isinstance(module, Attention) and module.config.score_scale and not module.config.norm.offset:
                # Where the queries' norm has to keep the scores small, it does.
                q_norm = f"{path}.{module.config.name_of('q_norm')}.weight"
                self._factors[q_norm] = min(module.heads.dim**-0.5 / module.config.score_scale, 1)
            if isinstance(module, NGramInput):
                self._silenced.add(f"{path}.norm_key.weight")
        self._routers = {name for name, weight in probe.named_parameters() if weight in router_matrices}

        self._residual_writers: set[str] = set()  # the weights whose outputs are added to the residual stream
        for block in probe.blocks:
            for sublayer in block.sublayers:
                for projection in sublayer.rowwise:
                    for role in ("weight", "lora_B.weight", "bias"):
                        self._residual_writers.add(f"{paths[projection]}.{role}")

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name in self._fixed_values:
            return self._fixed_values[name].to(self._device)[region]
        shape = self.shapes[name]
        if name in self._silenced:
            return torch.full(shape, -self._norm_offsets[name], device=self._device, dtype=self._dtype)[region]
        generator = torch.Generator(self._device).manual_seed(seed_of(name))
        values = torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)
        is_bias = name.endswith("bias")
        if len(shape) == 1 or is_bias:
            mean = 0 if is_bias else 1 - self._norm_offsets.get(name, 0)
            values.mul_(0.1).add_(mean)
            values.mul_(self._factors.get(name, 1))
        else:
            fan_in = shape[0] if name in self._transposed else shape[-1]
            gain = 0.25 if "lora_B" in name else 1
            values.mul_(gain * fan_in**-0.5)
        self._plant_routing(name, values)
        return values[region]

    def _plant_routing(self, name: str, values: Tensor) -> None:
        """Changes a weight in place, so that the first `num_experts` hidden features alone decide a token's experts."""
        if self._moe is None:
            return
        num_experts = self._moe.num_experts
        if name in self._residual_writers:
            if name.endswith("bias"):
                values[..., :num_experts].zero_()
            else:
                values[..., :num_experts, :].zero_()
        elif name in self._routers:
            values.zero_().fill_diagonal_(1)
        elif name.startswith(f"{self._embedding}."):
            num_tokens, num_features = values[:, :num_experts].shape
            tokens = torch.arange(num_tokens, device=self._device)
            experts = torch.arange(num_features, device=self._device)
            is_chosen = (experts + tokens[:, None]) % num_experts < self._moe.top_k
            values[:, :num_experts] = 0.5 * is_chosen
