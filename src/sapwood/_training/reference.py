"""The plain way to a gradient: transformers' own model in fp32, one sequence at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._config.schema import Lora
from sapwood._data.steps import Step
from sapwood._forest import Forest
from sapwood._kernels.linear import dropout_mask
from sapwood._model.base import Base
from sapwood._model.build import transformers_model
from sapwood._model.decoder import node_noise
from sapwood._model.layers import salt_of
from sapwood._model.weights import Weights, is_adapter


class Reference:
    def __init__(self, base: Base, weights: Weights, names: list[str], lora: Lora | None) -> None:
        """`names` are those of all the weights, adapters included."""
        frozen = {name: weights.read(name).float() for name in names if not is_adapter(name)}
        self._model = transformers_model(base, frozen, torch.float32).eval().requires_grad_(lora is None)
        self._adapters = {
            name: weights.read(name).float().clone().requires_grad_() for name in filter(is_adapter, names)
        }
        self._noise: Tensor | None = None
        for module in {name.partition(".lora_")[0] for name in self._adapters}:
            assert lora is not None
            self._model.get_submodule(module).register_forward_hook(partial(self._adapt, module, lora))

    def _adapt(self, name: str, lora: Lora, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        x, down, up = inputs[0], self._adapters[f"{name}.lora_A.weight"], self._adapters[f"{name}.lora_B.weight"]
        if self._noise is not None:
            x = x * dropout_mask(self._noise, salt_of(name), x.shape[-1], lora.dropout) / (1 - lora.dropout)
        return output + lora.scale * (x @ down.T @ up.T)

    def log_probs(self, step: Step, dropout_seed: int | None) -> Iterator[Tensor]:
        """For each sequence, the sum over its targets."""
        for tokens, is_target in (sequence for example in step.examples for sequence in example.sequences()):
            if dropout_seed is not None:
                self._noise = torch.from_numpy(node_noise(Forest.grow([(0, tokens, is_target)]), dropout_seed))
            ids, trained = torch.from_numpy(tokens.astype(np.int64)), torch.from_numpy(is_target[1:])
            logits = self._model(input_ids=ids[None], use_cache=False).logits[0, :-1]
            yield -nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum")

    def gradient(self, step: Step, dropout_seed: int | None) -> tuple[float, dict[str, Any]]:
        total = 0.0
        for log_prob in self.log_probs(step, dropout_seed):
            (loss := -log_prob / step.targets).backward()
            total += loss.item()
        return total, {
            name: weight.grad for name, weight in (self._adapters or dict(self._model.named_parameters())).items()
        }


def relative_errors(differences: dict[str, float], expected: dict[str, Tensor]) -> dict[str, float]:
    """Each against its tensor's own norm, floored at a thousandth of the whole gradient's."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    floor = max(1e-3 * float(np.linalg.norm(list(norms.values()))), 1e-30)
    return {name: difference / max(norms[name], floor) for name, difference in differences.items()}
