"""Holds the one rule for which of a model's weights each shipped format rounds, and how.

Exports follow it, and so does quantization-aware training. No format rounds norms, routers, convolutions, biases or a
multimodal model's towers.
"""

from sapwood._kernels.block_rounding import GGML_BLOCK, INT4_GROUPS, Q4_0, Q8_0, ChannelFP8, Int4, Rounding
from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.layers import Projection, TokenTable, projections

GGUF_ROUNDINGS = ("q4_0", "q8_0")


def shipped_roundings(model: CausalLM, quantization: str) -> dict[str, Rounding]:
    """Returns the rounding of each weight that a quantization rounds, by the weight's name.

    `model` is whole and on one device, as `ModelSpec.meta_model` is. A tied head is listed beside its embedding.
    """
    if quantization in GGUF_ROUNDINGS:
        by_module = _gguf_roundings(model, quantization)
    else:
        by_module = _compressed_roundings(model, quantization)
    return {f"{name}.weight": rounding for name, rounding in by_module.items()}


def block_projections(model: CausalLM) -> dict[str, Projection]:
    """Returns the linear layers and stacks of experts in the model's main blocks, by their full names."""
    in_blocks = {projection for block in model.main_blocks for projection in projections(block).values()}
    return {name: projection for name, projection in projections(model).items() if projection in in_blocks}


def _gguf_roundings(model: CausalLM, quantization: str) -> dict[str, Rounding]:
    """Gives the blocks' projections the quantization, and the embeddings and the head q8_0, where their rows divide."""
    roundings: dict[str, Rounding] = {}
    for name, module in model.named_modules():
        if isinstance(module, TokenTable) and module.weight.shape[1] % GGML_BLOCK == 0:
            roundings[name] = Q8_0()
    for name, projection in block_projections(model).items():
        is_transposed_in_gguf = projection.transposed or name.endswith("kv_b_proj")  # its blocks would lie otherwise
        if projection.inputs % GGML_BLOCK == 0 and not is_transposed_in_gguf:
            roundings[name] = Q4_0() if quantization == "q4_0" else Q8_0()
    return roundings


def _compressed_roundings(model: CausalLM, quantization: str) -> dict[str, Rounding]:
    """Gives one rounding to those of the blocks' projections that compressed-tensors can hold."""
    multiple = min(INT4_GROUPS) if quantization == "int4" else 1
    widths = {}
    for name, projection in block_projections(model).items():
        # An engine runs a layer's experts in one kernel, so their projections are rounded together or not at all.
        together = [projection]
        if projection.stack:
            together = list(projections(model.get_submodule(name.rpartition(".")[0])).values())
        if all(_is_stored_as_linear(member) and member.inputs % multiple == 0 for member in together):
            widths[name] = projection.inputs

    if quantization == "fp8":
        return dict.fromkeys(widths, ChannelFP8())
    group_size = next(size for size in INT4_GROUPS if all(width % size == 0 for width in widths.values()))
    return dict.fromkeys(widths, Int4(group_size))


def _is_stored_as_linear(projection: Projection) -> bool:
    """Returns whether files can hold the projection as `nn.Linear` weights, which compressed-tensors needs."""
    if isinstance(projection, StackedProjection):
        return projection.files in ("apart", "either")
    return not projection.transposed
