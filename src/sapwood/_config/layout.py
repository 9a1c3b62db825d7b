"""How the devices divide the work."""

from dataclasses import dataclass

from sapwood._config.schema import Parallel
from sapwood._errors import Refused


@dataclass(frozen=True)
class Layout:
    """Ranks count through `tensor` first, so that the busiest collectives stay within a machine."""

    replicas: int = 1
    shards: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, parallel: Parallel, devices: int) -> "Layout":
        used = parallel.replicas * parallel.context * parallel.tensor
        if devices % used:
            raise Refused(
                f"parallel.replicas x context x tensor is {used}, which doesn't divide the devices ({devices}). "
                f"Set parallel.devices to a multiple of {used}."
            )
        return cls(parallel.replicas, devices // used, parallel.context, parallel.tensor)

    @property
    def devices(self) -> int:
        return self.streams * self.per_forest

    @property
    def streams(self) -> int:
        """How many different forests run at once."""
        return self.replicas * self.shards

    @property
    def per_forest(self) -> int:
        return self.context * self.tensor

    @property
    def weight_shards(self) -> int:
        """Devices that split a forest by context shard the weights too."""
        return self.shards * self.context

    def __str__(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in vars(self).items() if size > 1) or "one device"
