"""How nearly a gradient agrees with its reference: each tensor's scale and its direction, judged apart.

Rounding scatters, so it mostly turns a tensor and hardly lengthens it. A wrong factor or a lost term does lengthen or
shorten it. The scale can therefore be held to a much smaller tolerance than the whole error could.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sapwood._parallel.mesh import Mesh, region_of
from sapwood._training.gradients import local_gradients

_FLOOR = 1e-3  # of the whole gradient's norm: a smaller tensor's direction is held to the error allowed one this large
_NOISE = 1e-6  # of the same: a smaller tensor is the reference's own rounding, and has no scale
_HUGE = 1e30  # JSON has no infinity


class Tolerance(NamedTuple):
    """Each is a share of the reference's size."""

    loss: float
    scale: float
    direction: float
    leak: float = 0.5  # how much of a tensor's own direction error may show in its scale, if that is more


TOLERANCES = {
    "fp32": Tolerance(1e-5, 5e-4, 5e-4),
    "fp16": Tolerance(2e-3, 2e-2, 3e-2),
    "bf16": Tolerance(2e-2, 5e-2, 2e-1),
    "fp8": Tolerance(1e-1, 5e-2, 6e-1),
    "same format": Tolerance(0, 5e-3, 2e-2),
}


class Gradient(NamedTuple):
    """A loss, and its gradient in each weight."""

    loss: float
    tensors: dict[str, Tensor]


class InnerProducts(NamedTuple):
    """Inner products, of an expected tensor and of the error in the one found."""

    expected: float  # with itself
    error: float  # with itself
    along: float  # the one with the other

    @classmethod
    def of(cls, found: Tensor, expected: Tensor) -> "InnerProducts":
        expected = expected.double().flatten()
        error = found.double().flatten() - expected
        return cls(float(expected @ expected), float(error @ error), float(error @ expected))

    @property
    def across(self) -> float:
        """The norm of the error that no factor would remove."""
        return math.sqrt(max(self.error - self.along**2 / self.expected if self.expected else self.error, 0))


@dataclass(frozen=True)
class Agreement:
    """The worst tensor by each measure. `verify` reports it under these names."""

    ok: bool
    loss_error: float
    loss_tolerance: float
    scale_error: float
    scale_tolerance: float
    worst_scale_tensor: str
    direction_error: float
    gradient_tolerance: float  # of the direction
    worst_direction_tensor: str
    gradient_error: float  # scale and direction together
    worst_tensor: str
    tensors: int


def compare(
    weights: dict[str, nn.Parameter], loss_scale: float, expected: dict[str, Tensor], mesh: Mesh
) -> dict[str, InnerProducts]:
    """Every rank calls it; the first has `expected`, and gets the result. Every copy of every part is compared."""
    products = {
        name: InnerProducts.of(torch.zeros(()), tensor) for name, tensor in expected.items()
    }  # if none is found
    for name, gradient in local_gradients(weights).items():
        parts = mesh.world.all_gather_object((region_of(weights[name]), gradient.cpu().float() / loss_scale))
        if mesh.world.rank == 0:
            plain = expected.get(name, torch.zeros(()).expand(weights[name].shape))
            by_part = [InnerProducts.of(part, plain[region]) for region, part in parts]
            products[name] = InnerProducts(
                *(sum(own) / mesh.copies(weights[name]) for own in zip(*by_part, strict=True))
            )
    return products


def judge(
    products: dict[str, InnerProducts], tolerance: Tolerance, loss: float = 1, expected_loss: float = 1
) -> Agreement:
    whole = math.sqrt(sum(one.expected for one in products.values()))

    def size(one: InnerProducts) -> float:
        return max(math.sqrt(one.expected), _FLOOR * whole, 1 / _HUGE)

    def scale(one: InnerProducts) -> tuple[float, float]:
        """Its error, and its tolerance."""
        if math.sqrt(one.expected) <= _NOISE * whole or not math.isfinite(one.error):
            return 0, tolerance.scale
        return abs(one.along) / one.expected, max(
            tolerance.scale, tolerance.leak * one.across / math.sqrt(one.expected)
        )

    scales = {name: scale(one) for name, one in products.items()}
    errors = {name: _finite(math.sqrt(one.error) / size(one)) for name, one in products.items()}
    directions = {name: _finite(one.across / size(one)) for name, one in products.items()}
    worst_scale = max(scales, key=lambda name: scales[name][0] / scales[name][1])
    worst_direction, worst = max(directions, key=directions.__getitem__), max(errors, key=errors.__getitem__)
    scale_error, scale_tolerance = scales[worst_scale]
    loss_error = _finite(abs(loss - expected_loss) / max(abs(expected_loss), 1 / _HUGE))
    is_near = scale_error <= scale_tolerance and directions[worst_direction] <= tolerance.direction
    return Agreement(
        ok=is_near and loss_error <= tolerance.loss,
        loss_error=loss_error,
        loss_tolerance=tolerance.loss,
        scale_error=scale_error,
        scale_tolerance=scale_tolerance,
        worst_scale_tensor=worst_scale,
        direction_error=directions[worst_direction],
        gradient_tolerance=tolerance.direction,
        worst_direction_tensor=worst_direction,
        gradient_error=errors[worst],
        worst_tensor=worst,
        tensors=len(products),
    )


def _finite(error: float) -> float:
    return error if math.isfinite(error) else _HUGE
