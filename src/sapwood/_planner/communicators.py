"""Counts the memory that NCCL's communicators take on a device, outside PyTorch's allocator."""

from sapwood._plan.communicators import Communicator, communicators_of
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import GIB, Hardware
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.settings import PlanSettings

# NCCL's users report 0.55 to 1.6 GB for a communicator, and 3.3 GB with an all-to-all among eight H100s (nccl#864,
# #964 and #1685). Neither figure was measured with Sapwood.
_COMMUNICATOR = 1.0 * GIB
_DIRECT_PEER = 0.3 * GIB  # for the buffers of an all-to-all, or of sends and receives
_MAX_DIRECT_PEERS = 7  # those on other machines are reached through far fewer buffers


def communicators_for(settings: PlanSettings, stats: ParamStats, layout: ParallelDims) -> tuple[Communicator, ...]:
    """Returns the communicators that training a model uses in a layout."""
    config = stats.model.config
    trains_tied_weights = config.tie_word_embeddings and any(param.trains for param in stats.embedding)
    _, trained_in_tower = stats.tower
    return communicators_of(layout, config.has_scans, trains_tied_weights, trained_in_tower > 0, settings.may_generate)


def communicator_bytes(settings: PlanSettings, stats: ParamStats, layout: ParallelDims, hardware: Hardware) -> float:
    """Returns what a layout's communicators take on a device: as measured if they are warm, or else an allowance."""
    if hardware.warmed and hardware.warmed.layout == layout:
        return hardware.warmed.communicator_bytes
    total = 0.0
    for grouping, collectives in communicators_for(settings, stats, layout):
        peers = 0
        if "all_to_all" in collectives:
            peers = min(grouping.size - 1, _MAX_DIRECT_PEERS)
        elif "send_and_receive" in collectives:
            peers = min(grouping.size - 1, 2)
        total += _COMMUNICATOR + peers * _DIRECT_PEER
    return total
