"""Tensor parallelism. Between sublayers each rank holds a chunk of the tokens, so norms are sequence parallel.

A sublayer that can be split all-gathers the tokens, works on its own heads or columns, and reduce-scatters the result.
One that can't keeps whole weights and works on its own tokens. Either way no work is done twice, and the gradient of
every weight that isn't split is a partial sum, which is completed once a step.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.attention import Attention, AttentionMixer
from sapwood._models.nn.mlp import MLP
from sapwood._parallel.collectives import Group
from sapwood._parallel.halves import in_halves
from sapwood._parallel.parts import distribute
from sapwood._parallel.recompute import wrap_forward


def apply_tensor_parallel(model: CausalLM, mesh: Any, overlaps: bool) -> None:
    """Turns the split weights into DTensors, and hooks the collectives around the modules that own them.

    If it `overlaps`, those of attention and of the dense MLPs run beside their projections.
    """
    group = Group(mesh.get_group())

    def all_gather_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.all_gather(inputs[0]), *inputs[1:]

    def reduce_scatter_output(_: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> Any:
        if isinstance(output, tuple):
            # Keys and values that follow the output are for the same heads in later layers, and stay as they are.
            return group.reduce_scatter(output[0]), *output[1:]
        return group.reduce_scatter(output)

    for block in model.blocks:
        for sublayer in block.sublayers:
            if not sublayer.is_split:
                continue
            for owner, name, dim in sublayer.split_weights():
                distribute(owner, name, dim, mesh)
            if overlaps:
                _run_in_halves(sublayer, group)
            if not (overlaps and gathers_in_halves(sublayer)):
                sublayer.register_forward_pre_hook(all_gather_input)
            if not (overlaps and scatters_in_halves(sublayer)):
                sublayer.register_forward_hook(reduce_scatter_output)
    for table in model.embeddings:
        distribute(table, "weight", 0, mesh)
        table.register_forward_hook(reduce_scatter_output)
    if not model.execution.stage.is_last:
        return
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.embeddings[0].weight
    elif not model.config.labels:
        distribute(model.lm_head, "weight", 0, mesh)
    model.output_head.register_forward_pre_hook(all_gather_input)


def gathers_in_halves(sublayer: nn.Module) -> bool:
    """Returns whether a split sublayer's all-gather can run beside its input projections."""
    if isinstance(sublayer, Attention):
        return not sublayer.has("indexer")  # which takes all the tokens too
    return isinstance(sublayer, MLP)


def scatters_in_halves(sublayer: nn.Module) -> bool:
    """Returns whether a split sublayer's reduce-scatter can run beside its output projection.

    A mixture's can't, since each half would read all the experts' weights again.
    """
    return isinstance(sublayer, MLP | AttentionMixer)


def _run_in_halves(sublayer: Any, group: Group) -> None:
    """Puts those collectives that can overlap around the parts of a sublayer that treat each token alone."""
    if isinstance(sublayer, MLP):
        wrap_forward(sublayer, partial(in_halves, group, gathers=True, scatters=True))
        return
    if gathers_in_halves(sublayer):
        sublayer.project = in_halves(group, sublayer.project, gathers=True)
    if scatters_in_halves(sublayer):
        wrap_forward(sublayer.child("o"), partial(in_halves, group, scatters=True))
