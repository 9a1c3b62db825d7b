"""Finds out, before any weight loads, which of Sapwood's kernels would give a transformers class's own gradient.

The class runs a few tokens through its first blocks, with weights that take no memory and linear layers that do no
work. That shows what it does to its head's output, and whether it uses any layer's weight without calling the layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.hf.classes import find_blocks, is_linear, language_model_of, without_weights
from sapwood._models.hf.experts import has_usual_experts_interface

_TOKENS = 4
_SATURATING_LOGIT = 1e9


class HeadForm(NamedTuple):
    """Says that a class's logits are `soft_capped(scale * head(hidden), cap)`, for a linear head with no bias."""

    scale: float
    cap: float  # zero for no cap


class ClassProbe(NamedTuple):
    """What the probe found. The defaults are for a class that it can't run."""

    head: HeadForm | None = None  # None if the chunked loss would give another gradient
    read_directly: frozenset[str] = frozenset()  # linear layers, by their names within a block
    can_pack_weights: bool = False  # whether the other linear layers may keep their weights in NF4


def probe_class(base: PretrainedModel) -> ClassProbe:
    """Probes the model's transformers class."""
    model = without_weights(base)
    try:
        return _probe(model)
    except Exception:  # a class may raise anything, and then trains as it is
        return ClassProbe()


def _probe(model: Any) -> ClassProbe:
    blocks = find_blocks(language_model_of(model))
    has_tied_blocks = len(list(blocks.parameters())) != len(list(blocks.named_parameters(remove_duplicate=False)))
    kinds = [tuple(name for name, _ in block.named_parameters()) for block in blocks]
    del blocks[max(map(kinds.index, kinds)) + 1 :]
    _give_constant_weights(model)

    layer_names = {}
    for block in blocks:
        for name, layer in block.named_modules():
            if is_linear(layer):
                layer_names[layer.weight] = name
                outputs = layer.weight.shape[1 if type(layer).__name__ == "Conv1D" else 0]
                layer.forward = partial(_zeros_in_place_of, outputs)
            elif has_usual_experts_interface(name, layer):
                layer.forward = lambda hidden_states, *_, **__: torch.zeros_like(hidden_states)

    head = model.get_output_embeddings()
    is_plain_head = type(head) is nn.Linear and head.bias is None
    head_outputs: list[Tensor] = []
    if is_plain_head:
        head.forward = lambda _: head_outputs.pop()
    else:
        head.forward = partial(_zeros_in_place_of, len(head.weight))

    def logits_of(head_output: Tensor) -> Tensor:
        head_outputs[:] = [head_output[None]]
        return model(input_ids=torch.arange(_TOKENS)[None], use_cache=False).logits[0].float()

    shape = (_TOKENS, len(head.weight))
    with _UsedWeights() as used, torch.no_grad():
        logits_of(torch.zeros(shape))
    read_directly = frozenset(name for weight, name in layer_names.items() if weight in used.weights)
    head_form = _head_form(logits_of, shape) if is_plain_head and not head_outputs else None
    return ClassProbe(head_form, read_directly, not has_tied_blocks)


def _give_constant_weights(model: nn.Module) -> None:
    """Replaces each parameter with one number, expanded to its shape."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(weight.shape), requires_grad=False))


def _zeros_in_place_of(outputs: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], outputs)


@torch.enable_grad()
def _head_form(logits_of: Callable[[Tensor], Tensor], shape: tuple[int, int]) -> HeadForm | None:
    """Returns the scale and the cap that give the class's logits and their gradient, if any do."""
    generator = torch.Generator().manual_seed(0)
    head_output = 8 * torch.randn(shape, generator=generator)
    head_output[0, :2] = torch.tensor([0, _SATURATING_LOGIT])
    grad_logits = torch.randn(shape, generator=generator)
    grad_logits[0, 0] = 1
    logits = logits_of(head_output.requires_grad_().clone())
    if logits.shape != shape:
        return None
    (gradient,) = torch.autograd.grad(logits, head_output, grad_logits)

    scale = gradient[0, 0].item()
    saturated = logits[0, 1].item()
    cap = saturated if saturated < scale * _SATURATING_LOGIT / 2 else 0.0
    expected = cap * (scale * head_output / cap).tanh() if cap else scale * head_output
    (expected_gradient,) = torch.autograd.grad(expected, head_output, grad_logits)
    is_same = torch.allclose(logits, expected, 1e-5, 1e-6) and torch.allclose(gradient, expected_gradient, 1e-5, 1e-5)
    return HeadForm(scale, cap) if is_same else None


class _UsedWeights(TorchFunctionMode):
    """A context that notes each parameter whose values or shape an operation takes."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: set[Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, torch.dtype | torch.device | bool):
            for argument in (*args, *kwargs.values()):
                members = argument if isinstance(argument, list | tuple) else [argument]
                self.weights.update(member for member in members if isinstance(member, nn.Parameter))
        return result
