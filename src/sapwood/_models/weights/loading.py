"""Gives a model on the meta device its memory and its values, one tensor at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from sapwood._kernels.matmul import local
from sapwood._models.causal_lm import CausalLM
from sapwood._models.files.sources import Region, TensorSource
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.nn.fusion import fuse_weights
from sapwood._models.nn.layers import projections
from sapwood._models.nn.qat import with_constants_rounded


def _whole_region(weight: Tensor) -> Region:
    return tuple(slice(0, length) for length in weight.shape)


@torch.no_grad()
def load_weights(model: CausalLM, weights: TensorSource, region_of: Callable[[Tensor], Region] = _whole_region) -> None:
    """Allocates a meta model's tensors on its device, and fills them from `weights`.

    `region_of` gives the region of a parameter that this device holds, and only that region is read.
    """
    ties = ties_in(model)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=model.execution.device)
    for name, original_name in ties.items():  # `to_empty` unties
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, model.get_parameter(original_name))
    for name, values in buffers.items():
        model.get_buffer(name).copy_(weights.read(name) if name in weights.shapes else values)

    fuse_weights(model)

    weights = with_constants_rounded(model, weights)
    packed = {f"{name}.weight": projection for name, projection in projections(model).items() if projection.is_packed}
    for name, weight in model.named_parameters():
        region = region_of(weight)
        if name in packed:  # it is kept in a low-bit format, which converts the values as it reads them
            weight_format = WEIGHT_FORMATS[model.execution.weight_format]
            local(weight).copy_(weight_format.read_packed(packed[name], weights, name, region, model.execution))
        else:
            local(weight).copy_(weights.read(name, region))


def ties_in(model: CausalLM) -> dict[str, str]:
    """Maps each further name of a tied parameter to the parameter's first name."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    ties = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            ties[name] = first_names[parameter]
    return ties
