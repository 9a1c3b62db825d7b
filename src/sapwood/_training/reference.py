"""The plain way to a gradient: transformers' own model in fp32, one sequence at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._config.schema import Dpo, Lora
from sapwood._data.steps import Step
from sapwood._errors import Refused
from sapwood._forest import Array, Forest
from sapwood._kernels.linear import dropout_mask
from sapwood._model.adapters import adapted, is_adapter
from sapwood._model.base import Base
from sapwood._model.build import as_stored, base_shapes, merging, outline, transformers_model
from sapwood._model.decoder import Decoder, node_noise
from sapwood._model.layers import salt_of
from sapwood._model.weights import Weights, shapes_of
from sapwood._training.preference import chosen_targets, pair_losses


class Reference:
    """Adapters are added into the weights, and the chain rule takes the weights' gradients back to them. Dropout can't
    be put that way, so under it they run beside their layers."""

    def __init__(self, base: Base, weights: Weights, lora: Lora | None) -> None:
        ours = outline(base, lora)
        if lora and lora.dropout and any(layer.experts for layer in ours.shape.layers):
            raise Refused("The reference has no LoRA dropout for experts. Verify with lora.dropout=0.")
        self._is_ours = isinstance(ours, Decoder)
        self._noise: Tensor | None = None
        self._adapters = {
            name: weights.read(name).float().clone().requires_grad_() for name in filter(is_adapter, shapes_of(ours))
        }
        self._tensors = {name: weights.read(name).float() for name in base_shapes(ours)}
        if lora:
            merged = {
                name: tensor for name, tensor in self._adapters.items() if not (lora.dropout and ".lora_" in name)
            }
            how = merging(ours, base, lora)
            self._tensors = {name: adapted(name, tensor, merged.get, how) for name, tensor in self._tensors.items()}
        plain = {name: tensor.detach().contiguous() for name, tensor in self._tensors.items()}
        self._model = transformers_model(base, plain, torch.float32, attn_implementation="eager").eval()
        if self._is_ours:
            _fix_rope(self._model, base.length or base.context)
        for module in {name.partition(".lora_")[0] for name in self._adapters if ".lora_" in name}:
            if lora and lora.dropout:
                self._model.get_submodule(module).register_forward_hook(partial(self._adapt, module, lora))

    def _adapt(self, name: str, lora: Lora, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        x, down, up = inputs[0], self._adapters[f"{name}.lora_A.weight"], self._adapters[f"{name}.lora_B.weight"]
        if self._noise is not None:
            x = x * dropout_mask(self._noise, salt_of(name), x.shape[-1], lora.dropout) / (1 - lora.dropout)
        return output + lora.scale * (x @ down.T @ up.T)

    def _score(self, tokens: Array, is_target: Array, seed: int | None, balance: float) -> tuple[Tensor, Any]:
        """The targets' log-prob; and the load-balancing term, weighted by their number."""
        forest = Forest.grow([(0, tokens, is_target)])
        self._noise = None if seed is None else torch.from_numpy(node_noise(forest, seed))
        ids, trained = torch.from_numpy(tokens.astype(np.int64)), torch.from_numpy(is_target[1:])
        output = self._model(input_ids=ids[None], use_cache=False, **{"output_router_logits": True} if balance else {})
        loss = nn.functional.cross_entropy(output.logits[0, :-1][trained], ids[1:][trained], reduction="sum")
        return -loss, balance * trained.sum() * output.aux_loss if balance else 0

    def _losses(self, step: Step, seed: int | None, balance: float, dpo: Dpo) -> Iterator[tuple[Tensor, Any]]:
        """Each sequence's or pair's part of the loss, and its load-balancing term. A pair's reference is this model."""
        for example in step.examples:
            sequences = example.sequences()
            scores = (self._score(*sequence, seed, balance) for sequence in sequences)
            if not example.is_pair:
                yield from ((-log_prob / step.targets, term) for log_prob, term in scores)
                continue
            with torch.no_grad():
                before = torch.stack([self._score(*sequence, None, 0)[0] for sequence in sequences])
            log_probs, terms = zip(*scores, strict=True)
            ratios = torch.stack(log_probs) - before * (dpo.loss != "simpo")
            (loss,), _ = pair_losses(dpo, ratios[None], torch.tensor([[int(flags.sum()) for _, flags in sequences]]))
            yield loss / len(step.examples) - dpo.sft_weight * log_probs[0] / chosen_targets(step), sum(terms)

    def gradient(self, step: Step, dropout_seed: int | None, balance: float, dpo: Dpo) -> tuple[float, dict[str, Any]]:
        total = 0.0
        for loss, term in self._losses(step, dropout_seed, balance, dpo):
            (loss + term / step.targets).backward()
            total += loss.item()
        gradients = {name: w.grad for name, w in self._model.named_parameters() if w.grad is not None}
        if self._is_ours:
            gradients = as_stored(self._model, gradients)
        if not self._adapters:
            return total, gradients
        changed = [name for name, tensor in self._tensors.items() if tensor.requires_grad and name in gradients]
        torch.autograd.backward([self._tensors[name] for name in changed], [gradients[name] for name in changed])
        return total, {name: tensor.grad for name, tensor in self._adapters.items() if tensor.grad is not None}


def _fix_rope(model: Any, length: int) -> None:
    """transformers rescales some kinds of RoPE for each sequence. A run fixes them once, for its longest."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.inv_freq, module.attention_scaling = ROPE_INIT_FUNCTIONS[module.rope_type](
                model.config, "cpu", length
            )
            module.rope_type = "default"


def relative_errors(differences: dict[str, float], expected: dict[str, Tensor]) -> dict[str, float]:
    """Each against its tensor's own norm, floored at a thousandth of the whole gradient's."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    floor = max(1e-3 * float(np.linalg.norm(list(norms.values()))), 1e-30)
    return {name: difference / max(norms.get(name, 0), floor) for name, difference in differences.items()}
