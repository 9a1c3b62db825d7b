"""A model as the config describes it, and the weights that it starts from."""

from typing import Any

import torch

from sapwood._config.schema import Lora
from sapwood._model.base import Base
from sapwood._model.decoder import Decoder
from sapwood._model.families import shape_of
from sapwood._model.lora import add_adapters
from sapwood._model.weights import Drawn, Layered, Weights, check_shapes, is_adapter, pretrained, shapes_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SPARE = ("lm_head.weight", "rotary_emb.inv_freq")


def outline(
    base: Base, lora: Lora | None, dtype: torch.dtype = torch.float32, trained: torch.dtype = torch.float32
) -> Decoder:
    """On the meta device. Frozen weights have `dtype`, that of the arithmetic."""
    model = Decoder(shape_of(base.config))
    model.dtype = dtype
    if lora:
        add_adapters(model, lora)
    for weight in model.parameters():
        weight.data = weight.data.to(trained if weight.requires_grad else dtype)
    return model


def first_weights(model: Decoder, base: Base, init: str, seed: int) -> Weights:
    shapes = shapes_of(model)
    drawn = Drawn(shapes, seed, model.shape.init_std)
    if init == "random":
        return drawn
    stored = pretrained(base)
    check_shapes({name: shape for name, shape in shapes.items() if not is_adapter(name)}, stored, base.name, _SPARE)
    return Layered(stored, drawn)


def transformers_model(base: Base, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> Any:
    """transformers' own class for the base, with these weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    family = MODEL_FOR_CAUSAL_LM_MAPPING[type(base.config)]
    return family.from_pretrained(None, config=base.config, state_dict=tensors, dtype=dtype)
