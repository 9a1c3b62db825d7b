"""Gives a model with an adapter its values, where its base is in memory already and is to be shared."""

import torch
from torch import Tensor, nn

from sapwood._models.causal_lm import CausalLM
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.fusion import FusedProjections


@torch.no_grad()
def load_onto_base(model: CausalLM, base: CausalLM, weights: TensorSource) -> None:
    """Gives a meta model the very parameters of `base`, and reads from `weights` only those that the base lacks.

    Those are the adapter's, and any table of tokens that has more rows than the base's.
    """
    device = model.execution.device
    base_parameters = dict(base.named_parameters(remove_duplicate=False))
    loaded: dict[Tensor, nn.Parameter] = {}  # by meta parameter, so that tied ones stay tied
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        if name in base_parameters and base_parameters[name].shape == meta.shape:
            loaded[meta] = base_parameters[name]
        elif meta not in loaded:
            values = torch.empty_like(meta, device=device).copy_(weights.read(name))
            loaded[meta] = nn.Parameter(values, requires_grad=False)
        _replace(model, name, loaded[meta])
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _replace(model, name, base.get_buffer(name) if name in weights.shapes else buffer.to(device))

    for name, sublayer in model.named_modules():
        if isinstance(sublayer, FusedProjections) and not any(member.is_dora for member in sublayer.colwise):
            base_sublayer = base.get_submodule(name)
            assert isinstance(base_sublayer, FusedProjections)
            sublayer.fused_weight = base_sublayer.fused_weight


def _replace(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, tensor)
