"""Writes a run's weights as a compressed-tensors folder, in `int4` or `fp8`."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from sapwood._console import say
from sapwood._errors import Refused
from sapwood._export.compressed import CompressedSource
from sapwood._export.huggingface import write_model
from sapwood._export.rounding import declared_dtype
from sapwood._kernels.block_rounding import INT4_GROUPS
from sapwood._models.files.sources import InMemorySource, TensorSource
from sapwood._models.shipped_roundings import block_projections, shipped_roundings
from sapwood._models.weights.published import Published, published
from sapwood._results.dtypes import choose_dtype
from sapwood._results.weights import full_weights
from sapwood._setup.model_setup import ModelSetup

_BYTES_SAVED = {"int4": 1.5, "fp8": 1}  # on each weight, against half precision


def write_compressed(folder: Path, setup: ModelSetup, trained: TensorSource, quantize: str) -> dict[str, Any]:
    """Writes all but the card in an empty folder, and returns the facts of its quantization for the card."""
    if reason := why_impossible(setup, quantize):
        raise Refused(f"This model can't be put in {quantize}: {reason}.")
    roundings = shipped_roundings(setup.spec.meta_model, quantize)
    rounding = next(iter(roundings.values()))  # they are all the same
    origin = setup.files.origin
    usual_dtype = declared_dtype(origin.base)
    dtype = choose_dtype(setup, trained, usual_dtype, ignored=roundings)
    needs_fp32 = setup.config.export.dtype == "auto" and dtype != usual_dtype

    whole = _published(setup, full_weights(setup, trained), quantize)
    rounded_names = {name for name, is_rounded in _published_tensors(setup, quantize).items() if is_rounded}
    compressed = CompressedSource(whole.weights, rounded_names, rounding)
    write_model(folder, origin, whole._replace(weights=compressed), dtype, needs_fp32)

    left_out = _unrounded_projections(setup, quantize)
    if left_out:
        say(f"These stay unquantized, since transformers couldn't load them in {quantize}: {', '.join(left_out)}.")
    if not suits_vllm(setup, quantize):
        say("vLLM has no kernel for experts whose weights alone are in fp8. For vLLM, use --quantize int4.")
    return {
        "type": quantize,
        "format": "compressed-tensors, weights only",
        "group_size": rounding.block_size,
        "unquantized_layers": left_out or None,
    }


def why_impossible(setup: ModelSetup, quantize: str) -> str | None:
    """Returns why transformers couldn't load the model in this quantization, or None if it could."""
    model = setup.spec.meta_model
    if not shipped_roundings(model, "fp8"):
        return "compressed-tensors holds only linear layers, and it has none (GPT-2's are Conv1D)"
    if not shipped_roundings(model, quantize):
        return f"none of its layers has inputs in multiples of {min(INT4_GROUPS)}. Use --quantize fp8"
    # Under a packed format, transformers unpacks whatever is stored an expert at a time.
    unrounded = [name for name, is_rounded in _published_tensors(setup, quantize).items() if not is_rounded]
    if quantize == "int4" and any(re.search(r"\.experts\.\d+\.", name) for name in unrounded):
        return "its experts can't be rounded so, and transformers wouldn't load them unrounded. Use --quantize fp8"
    return None


def suits_vllm(setup: ModelSetup, quantize: str | None) -> bool:
    """Returns whether vLLM has kernels for the model in a quantization, going by its source."""
    if quantize != "fp8":
        return True
    return not any(".experts." in name for name in shipped_roundings(setup.spec.meta_model, quantize))


def bytes_saved(setup: ModelSetup, quantize: str) -> float:
    """Returns about how much smaller a quantization makes the model than it is in half precision."""
    shapes = setup.spec.base_shapes
    num_rounded = sum(math.prod(shapes[name]) for name in shipped_roundings(setup.spec.meta_model, quantize))
    return num_rounded * _BYTES_SAVED[quantize]


def _published(setup: ModelSetup, weights: TensorSource, quantize: str) -> Published:
    """Returns the weights as files hold them, with a tensor for each expert wherever experts are rounded."""
    rounded = shipped_roundings(setup.spec.meta_model, quantize)
    return published(setup.spec, weights, from_files=setup.config.init == "pretrained", apart=rounded)


def _published_tensors(setup: ModelSetup, quantize: str) -> dict[str, bool]:
    """Returns whether each of the language model's tensors is rounded, by its name in files.

    Publishing renames and splits weights, so it is given placeholders whose dtype marks the rounded ones.
    """
    rounded = shipped_roundings(setup.spec.meta_model, quantize)
    placeholders = {}
    for name, shape in setup.spec.base_shapes.items():
        placeholders[name] = torch.empty(shape, dtype=torch.int8 if name in rounded else torch.float32, device="meta")
    whole = _published(setup, InMemorySource(placeholders), quantize)
    carried = set(whole.carried)
    names = [name for name in whole.weights.shapes if name not in carried]
    return {name: whole.weights.read(name).dtype == torch.int8 for name in names}


def _unrounded_projections(setup: ModelSetup, quantize: str) -> list[str]:
    """Returns the short names of the blocks' projections that a quantization leaves as they are."""
    model = setup.spec.meta_model
    rounded = shipped_roundings(model, quantize)
    names = [name for name in block_projections(model) if f"{name}.weight" not in rounded]
    return sorted({".".join(name.split(".")[-2:]) for name in names})
