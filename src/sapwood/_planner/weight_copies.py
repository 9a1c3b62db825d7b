"""Counts the copies of the weights that an engine needs to sample from a model as it trains."""

from math import prod

from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._plan.plan import Plan
from sapwood._planner.param_stats import Params, ParamStats
from sapwood._planner.sampling import WeightCopies
from sapwood._planner.shares import itemsize_in_use


def weight_copies(stats: ParamStats, plan: Plan, is_snapshot: bool = False) -> WeightCopies:
    """Returns the bytes of the copies of the weights that sampling needs, if it keeps them and if it streams them.

    A snapshot samples while training goes on, so it copies every weight that trains, and can't stream.
    """
    layout = plan.layout
    is_any_divided = False

    def copied_bytes(params: Params) -> float:
        nonlocal is_any_divided
        size = 0.0
        for param in params:
            is_divided = (
                layout.pipeline > 1
                or (layout.weight_shards > 1 and (param.trains or not plan.keep_gathered))
                or (param.split_dim is not None and layout.tensor > 1)
                or (param.is_of_experts and layout.expert > 1)
            )
            is_cast = param.trains and plan.trained_itemsize != plan.itemsize
            if is_divided or is_cast or param.is_rounded or (is_snapshot and param.trains):
                size += prod(param.shape) * itemsize_in_use(param, plan)
            is_any_divided |= is_divided
        return size

    block_bytes = {kind: copied_bytes(params) for kind, params in stats.kinds.items()}
    outside_blocks = copied_bytes(stats.embedding + stats.before_blocks + stats.after_blocks)
    resident = outside_blocks + sum(block_bytes[kind] for kind in stats.kind_of_layer)
    # Weights that are streamed aren't cast, and a block is in pieces before it is whole.
    streamed = 2 * (outside_blocks + 2 * max(block_bytes.values())) if is_any_divided else 0.0
    if not WEIGHT_FORMATS[plan.weight_format].qat:
        is_low_bit = plan.weight_format != "plain"
        return WeightCopies(resident, streamed, is_low_bit, is_snapshot, stats.has_bf16_base and not is_low_bit)
    # Weights that aren't gathered are all rounded at once.
    return WeightCopies(resident, streamed or resident, must_be_resident=is_snapshot)
