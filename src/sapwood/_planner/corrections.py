"""What `plan --measure` found, in the form in which the time model takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Corrections:
    """For each part of a step, its measured time over its modelled time. With the defaults, nothing is corrected."""

    blocks: float = 1.0
    head: float = 1.0  # with the embedding and the loss
    optimizer: float = 1.0
    sampling: float = 1.0
    collectives: Mapping[str, float] = field(default_factory=dict)  # by the layout's dimension, where they were timed


@dataclass(frozen=True)
class Measurement:
    """The corrections to a run's time, and what they were measured on."""

    corrections: Corrections
    scoring: float  # the time of a step's passes without a gradient, over that of one update
    device: str
    devices: int
    layout: str  # that the blocks were timed in
    blocks: int  # how many were timed
    nodes: int  # in the microbatch that they were timed on
    bandwidths: Mapping[str, float]  # GB/s that a rank sent, by the layout's dimension
    not_measured: tuple[str, ...]  # the parts of the run whose time is still modelled

    @property
    def source(self) -> str:
        """Says where a forecast with these corrections comes from."""
        source = f"measured on {self.devices} x {self.device}"
        return f"partly {source}" if self.not_measured else source

    def summary(self) -> dict[str, Any]:
        """Returns what was measured, as JSON values."""
        return {
            "device": self.device,
            "devices": self.devices,
            "layout": self.layout,
            "blocks": self.blocks,
            "micro_tokens": self.nodes,
            "bandwidths": dict(self.bandwidths),
            "not_measured": list(self.not_measured),
        }
