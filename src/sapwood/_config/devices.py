"""The settings for many devices: how they divide the work, and what the machines are like."""

from typing import Any, Literal, Self

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from sapwood._config.values import Auto, Count, Duration, Positive, Section, Size, Whole, seconds

_LAYOUT_SIZES = ("replicas", "tensor", "context", "pipeline", "interleave", "expert")


class Parallel(Section):
    """How devices divide the work."""

    devices: Count | Auto = "auto"
    """On all machines. What replicas, tensor, context and pipeline leave over shards the model. `auto`: every GPU."""
    layout: Literal["manual", "auto"] = "manual"
    """`auto` takes the first layout that `plan` lists. Those of the next six settings that are given stay fixed."""
    replicas: Count = 1
    """Whole copies of the sharded model."""
    tensor: Count = 1
    """Devices that split each layer's heads, columns and vocabulary."""
    context: Count = 1
    """Devices that split each forest's tokens."""
    pipeline: Count = 1
    """Devices that split the layers into stages."""
    interleave: Count = 1
    """Stages on each of those. One is the 1F1B schedule, and more the interleaved one (virtual stages)."""
    expert: Count = 1
    """Devices that split each layer's experts. They are among those that shard or split a stage, and add none."""
    overlap: bool | Auto = "auto"
    """Whether `tensor`'s traffic runs beside its matmuls, and `expert`'s beside the shared expert. `auto`: on GPUs."""
    timeout: Duration = "10m"
    """How long ranks wait for one that hasn't arrived. Tokenizing, loading and saving don't count."""
    restarts: Whole = 0
    """How often failed ranks are started again from the last checkpoint."""

    @property
    def timeout_seconds(self) -> float:
        return seconds(self.timeout)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each kind of parallelism, by the name of its setting."""
        return {key: getattr(self, key) for key in _LAYOUT_SIZES}

    @property
    def given_sizes(self) -> dict[str, int]:
        """The sizes that the config states, as opposed to those left at their defaults."""
        return {key: size for key, size in self.sizes.items() if key in self.model_fields_set}

    @model_validator(mode="after")
    def _check_interleave(self) -> Self:
        is_pipeline_fixed = self.layout == "manual" or "pipeline" in self.given_sizes
        if self.interleave > 1 and self.pipeline == 1 and is_pipeline_fixed:
            raise ValueError("takes interleave only with a pipeline")
        return self

    @model_serializer(mode="wrap")
    def _omit_planned_sizes(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serializes without the sizes that the planner chooses, which would count as given when read back."""
        planned: set[str] = set()
        if self.layout == "auto":
            planned = self.sizes.keys() - self.given_sizes.keys()
        return {key: value for key, value in serialize(self).items() if key not in planned}


class Machine(Section):
    """What the planner assumes of the machines, in place of what is on record for their GPUs."""

    gpus: Count | Auto = "auto"
    """In one machine. `auto`: as many as are present, or up to eight of those that `--gpu` names."""
    tflops: Positive | Auto = "auto"
    """A GPU's dense peak in bf16. With `memory.limit`, it describes a GPU that isn't on record."""
    link: Positive | Auto = "auto"
    """GB/s in each direction between the GPUs of one machine."""
    network: Positive | Auto = "auto"
    """GB/s in each direction between machines, for each GPU. A 400 Gb/s card is 50."""
    memory: Size | Auto = "auto"
    """Of the host, such as `2TB`."""
