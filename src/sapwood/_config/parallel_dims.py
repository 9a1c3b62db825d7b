"""How the devices divide the work."""

from dataclasses import dataclass

from sapwood._config.schema import Parallel
from sapwood._errors import Refused


@dataclass(frozen=True)
class ParallelDims:
    """Ranks count through `tensor` first, so that the busiest collectives stay within a machine."""

    replicas: int = 1
    shards: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, parallel: Parallel, devices: int) -> "ParallelDims":
        used = parallel.replicas * parallel.context * parallel.tensor
        if devices % used:
            raise Refused(
                f"parallel.replicas x context x tensor is {used}, which doesn't divide the devices ({devices}). "
                f"Set parallel.devices to a multiple of {used}."
            )
        return cls(parallel.replicas, devices // used, parallel.context, parallel.tensor)

    @property
    def devices(self) -> int:
        return self.dp_size * self.ranks_per_forest

    @property
    def dp_size(self) -> int:
        """How many different forests run at once."""
        return self.replicas * self.shards

    @property
    def ranks_per_forest(self) -> int:
        return self.context * self.tensor

    @property
    def weight_shards(self) -> int:
        """Devices that split a forest by context shard the weights too."""
        return self.shards * self.context

    def __str__(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in vars(self).items() if size > 1) or "one device"
