"""Makes the probes that are timed in a model's place.

A probe is the model with only a few of its blocks, and with weights that are drawn, as in the start-up check.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import DTYPES, Execution, Stage
from sapwood._models.files.overrides import overridden
from sapwood._models.files.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._plan.plan import Plan
from sapwood._verify.cut_down import fewer_layers
from sapwood._verify.probe_model import ProbeWeights, probe_counts


@dataclass(frozen=True)
class _SomeLayers(ModelSpec):
    """The spec of a model that has only these of its layers, all in one stage."""

    layers: tuple[int, ...] = ()

    def build(self, execution: Execution) -> CausalLM:
        return super().build(replace(execution, stage=Stage(self.layers)))

    @cached_property
    def meta_model(self) -> CausalLM:
        return self.build(Execution())  # without the check of `lora.targets`, which may name a layer that is left out


class Probe(NamedTuple):
    """A few of a model's blocks, with its embedding and its head, and without any vision tower."""

    spec: ModelSpec
    counts: list[float]  # for each block, how many of the model's it stands for

    def weights(self, plan: Plan, device: torch.device) -> TensorSource:
        """Returns drawn weights for the probe."""
        if self.spec.is_tuned:
            return ProbeWeights(self.spec.meta_model, device, DTYPES[plan.dtype])
        return initial_weights(self.spec, "random")


def probe_of(spec: ModelSpec) -> Probe:
    """Returns the probe that has one block of each kind, and the last block."""
    if not spec.is_tuned:
        return _first_layers(spec, fewer_layers(spec.base)["num_hidden_layers"])
    counts = probe_counts(spec.meta_model)
    return Probe(_with_layers(spec, list(counts)), list(counts.values()))


def deeper_probe_of(spec: ModelSpec, extra_blocks: int) -> Probe:
    """Returns a probe with up to so many more blocks than `probe_of` gives, in the model's own mix of kinds."""
    total = len(spec.meta_model.blocks)
    if not spec.is_tuned:
        return _first_layers(spec, min(len(probe_of(spec).counts) + extra_blocks, total))
    layers = list(probe_counts(spec.meta_model))
    others = np.setdiff1d(np.arange(total), layers)
    # A draw, since a stride could fall in step with a pattern of kinds.
    layers += np.random.default_rng(0).permutation(others)[:extra_blocks].tolist()
    return Probe(_with_layers(spec, layers), [total / len(layers)] * len(layers))


def _with_layers(spec: ModelSpec, layers: list[int]) -> ModelSpec:
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return replace(_SomeLayers(**values), vision=None, layers=tuple(sorted(layers)))


def _first_layers(spec: ModelSpec, layers: int) -> Probe:
    """Returns the probe of a transformers class, which can only be built with its first layers."""
    shorter = replace(spec, base=overridden(spec.base, {"num_hidden_layers": layers}))
    blocks = len(shorter.meta_model.blocks)
    return Probe(shorter, [len(spec.meta_model.blocks) / blocks] * blocks)
