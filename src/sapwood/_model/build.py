"""A model as the config describes it, and the weights that it starts from."""

import math
from typing import Any

import torch

from sapwood._config.schema import Lora
from sapwood._errors import Refused, first_line
from sapwood._model import mistral
from sapwood._model.adapters import FirstAdapters, Grown, Merged, Merging, is_adapter, lora_of
from sapwood._model.base import Base
from sapwood._model.decoder import Decoder
from sapwood._model.families import shape_of
from sapwood._model.fields import Unsupported
from sapwood._model.foreign import Foreign, new_transformers_model
from sapwood._model.interface import Model
from sapwood._model.layers import Normalization
from sapwood._model.lora import add_adapters, projections
from sapwood._model.weights import Drawn, Held, Layered, Renamed, Stored, Weights, check_shapes, shapes_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SPARE = ("lm_head.weight", "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def outline(
    base: Base, lora: Lora | None, dtype: torch.dtype = torch.float32, trained: torch.dtype = torch.float32
) -> Model:
    """On the meta device. Frozen weights have `dtype`, that of the arithmetic."""
    try:
        model: Model = Decoder(shape_of(base.config, base.length or base.context))
    except Unsupported as lack:
        model = Foreign(base, str(lack))
    model.dtype = dtype
    if lora:
        add_adapters(model, lora, base.new_rows)
    for weight in model.parameters():
        weight.data = weight.data.to(trained if weight.requires_grad else dtype)
    return model


def merging(model: Model, base: Base, lora: Lora) -> Merging:
    return Merging(lora.scale, any(one.transposed for one in projections(model).values()), base.new_rows)


def base_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """With the buffers that a transformers class saves."""
    persistent = model.state_dict().keys()
    saved = {name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name in persistent}
    return {name: shape for name, shape in shapes_of(model).items() if not is_adapter(name)} | saved


def first_weights(model: Model, base: Base, init: str, seed: int, lora: Lora | None = None) -> Weights:
    """An adapter that comes with the base goes on training if `lora` is given, and is otherwise merged in."""
    drawn = Drawn(shapes_of(model), seed, model.shape.init_std, _exceptions(model))
    if init == "pretrained":
        start = _pretrained(model, base)
    else:
        start = _drawn_by_transformers(base, seed) if isinstance(model, Foreign) else drawn
    sets = [start, drawn]
    if base.adapter and init == "pretrained":
        stored = Stored(base.adapter.weight_files())
        merged = Merged(start, stored, merging(model, base, lora_of(base.adapter, stored)))
        if not lora:
            return Layered(merged, drawn)
        adapters = {name: shape for name, shape in drawn.shapes.items() if ".lora_" in name}
        check_shapes(adapters, stored, base.adapter.name, ["trainable_tokens_delta"])
        sets.insert(0, stored)
    if lora:
        sets.insert(-2, FirstAdapters(start, drawn.shapes, merging(model, base, lora)))
    return Layered(*sets)


def _exceptions(model: Model) -> dict[str, float]:
    """What to multiply the usual first values by. A deep model's sublayers each add less to the sum of them all."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    found = {names[one]: 0.0 for one in names if isinstance(one, Normalization) and one.norm.offset}
    if isinstance(model, Decoder):
        last = (one for block in model.blocks for sublayer in block.sublayers for one in sublayer.narrowing)
        found |= {names[one]: 1 / math.sqrt(2 * len(model.blocks)) for one in last}
    return found


def _pretrained(model: Model, base: Base) -> Weights:
    wanted, files = base_shapes(model), base.weight_files()
    weights: Weights = Stored(files)
    if files[0].name == mistral.WEIGHTS:
        weights = mistral.FromMistral(weights, model.shape.head_width)
    trunk = next(iter(wanted)).partition(".")[0]
    if not any(name.startswith(f"{trunk}.") for name in weights.shapes):  # saved without its head, as GPT-2 was
        weights = Renamed(weights, {f"{trunk}.{name}": name for name in weights.shapes})
    if isinstance(model, Foreign) and not wanted.keys() <= weights.shapes.keys():
        weights = _loaded_by_transformers(base)
    if base.spellings:
        tables = [
            name for name, shape in wanted.items() if shape[0] == model.shape.vocabulary and ".layers." not in name
        ]
        weights = Grown(weights, tables, base.spellings)
    check_shapes(wanted, weights, base.name, [""] if isinstance(model, Foreign) else _SPARE)
    return weights


def _loaded_by_transformers(base: Base) -> Weights:
    """Where the class renames or fuses what the files hold. Each rank then has the whole model on its host."""
    from transformers import AutoModelForCausalLM

    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            base.folder, trust_remote_code=base.runs_code, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise Refused(f"transformers can't load {base.name}: {first_line(error)[:200]}") from None
    return Held({name: tensor for name, tensor in model.state_dict().items() if name not in found["missing_keys"]})


def _drawn_by_transformers(base: Base, seed: int) -> Weights:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Held(new_transformers_model(base).state_dict())


def transformers_model(base: Base, tensors: dict[str, torch.Tensor], dtype: torch.dtype, **options: Any) -> Any:
    """transformers' own class for the base, with these weights."""
    with torch.device("meta"):
        family = type(new_transformers_model(base))
    return family.from_pretrained(None, config=base.config, state_dict=tensors, dtype=dtype, **options)


def as_stored(inner: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A transformers model's tensors under the names, and in the shapes, that its published files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(inner, tensors))


def renames_weights(inner: Any) -> bool:
    return as_stored(inner, inner.state_dict()).keys() != inner.state_dict().keys()
