"""The formats in which projections' weights are stored and multiplied: plain, NF4, FP8, or rounded for `qat`.

A `WeightFormat` holds all that the model, the planner and the exports need to know about one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sapwood._kernels import fp8, nf4
from sapwood._kernels.block_rounding import GGML_BLOCK, INT4_GROUPS
from sapwood._models.execution import Execution
from sapwood._models.files.sources import Region, TensorSource
from sapwood._models.nn.layers import Projection, Storage, projections


@dataclass(frozen=True)
class WeightShape:
    """The shape of one projection's weight, as far as a format cares."""

    inputs: int
    outputs: int
    transposed: bool = False  # stored as [inputs, outputs], as GPT-2's are
    is_stack: bool = False  # one such matrix for each expert

    @classmethod
    def of(cls, projection: Projection) -> "WeightShape":
        """Returns the shape of a projection's weight."""
        return cls(projection.inputs, projection.outputs, projection.transposed, bool(projection.stack))


class WeightFormat:
    """One way to round the projections' weights. This base class leaves them in the activations' dtype."""

    qat: str | None = None  # the shipped format whose rounding the model trains through

    def packs(self, shape: WeightShape, tensor_ranks: int) -> bool:
        """Returns whether a frozen weight of this shape is rounded once, and then kept packed."""
        return False

    def storage(self, shape: WeightShape, is_frozen: bool, execution: Execution) -> Storage:
        """Returns the matmuls for a weight, and the shape of its packed form if it has one."""
        return Storage()

    def read_packed(
        self, projection: Projection, weights: TensorSource, name: str, region: Region, execution: Execution
    ) -> Tensor:
        """Reads a region of a weight in its packed form."""
        return weights.read(name, region)

    def as_trained_on(self, model: nn.Module, weights: TensorSource) -> TensorSource:
        """Returns the base that an adapter trained in this format belongs on, in plain tensors."""
        return weights

    def can_split_inputs(self, inputs: int, ranks: int) -> bool:
        """Returns whether tensor parallelism may divide a weight's inputs among this many ranks."""
        return True

    def packed_itemsize(self, itemsize: int, is_stack: bool, is_gathered: bool) -> float:
        """Returns the bytes that each value of a packed weight takes. `itemsize` is that of the activations."""
        return itemsize

    def working_itemsize(self, itemsize: int) -> float:
        """Returns the bytes of temporaries for each value of a weight, while it is multiplied by."""
        return 0


class NF4Format(WeightFormat):
    """QLoRA's four bits, with a scale for each block of inputs. A weight is unpacked for each matmul."""

    def packs(self, shape: WeightShape, tensor_ranks: int) -> bool:
        return not shape.transposed and nf4.block_size(shape.inputs) >= 4

    def storage(self, shape: WeightShape, is_frozen: bool, execution: Execution) -> Storage:
        if not is_frozen or not self.packs(shape, execution.tensor.size):
            return Storage()
        is_masked = execution.gathers_frozen_weights
        packed_shape = nf4.packed_shape(shape.outputs, shape.inputs, execution.dtype, is_masked)
        matmuls = nf4.NF4(nf4.block_size(shape.inputs), execution.device, is_masked)
        return Storage(matmuls, packed_shape)

    def read_packed(
        self, projection: Projection, weights: TensorSource, name: str, region: Region, execution: Execution
    ) -> Tensor:
        """Reads the values that a region of the packed weight stands for, and packs them."""
        *rows, blocks, _ = region
        block_size = nf4.block_size(projection.inputs)
        columns = slice(blocks.start * block_size, blocks.stop * block_size)
        values = weights.read(name, (*rows, columns))
        return nf4.pack(values.to(execution.device), block_size, execution.dtype, execution.gathers_frozen_weights)

    def as_trained_on(self, model: nn.Module, weights: TensorSource) -> TensorSource:
        shapes = {name: WeightShape.of(projection) for name, projection in projections(model).items()}
        packed = {f"{name}.weight" for name, shape in shapes.items() if self.packs(shape, tensor_ranks=1)}
        return RoundedSource(weights, dict.fromkeys(packed, self._rounded))

    @staticmethod
    def _rounded(weight: Tensor) -> Tensor:
        """Returns the fp32 values that a weight has after it is packed and unpacked."""
        block = nf4.block_size(weight.shape[-1])
        packed = nf4.pack(weight, block, torch.float32)
        return nf4.NF4(block, packed.device).unpack(packed, torch.float32)

    def can_split_inputs(self, inputs: int, ranks: int) -> bool:
        return inputs % (nf4.block_size(inputs) * ranks) == 0  # no block may straddle two ranks

    def packed_itemsize(self, itemsize: int, is_stack: bool, is_gathered: bool) -> float:
        return nf4.block_bytes(64, itemsize, is_gathered) / 64

    def working_itemsize(self, itemsize: int) -> float:
        return 2 + itemsize  # the codes as indices, and the unpacked values


@dataclass(frozen=True)
class FP8Format(WeightFormat):
    """Matmuls in FP8. A frozen weight is cast once if its chunks need no padding, and any other in each pass."""

    rowwise: bool  # a scale for each row, and not one for the tensor

    def packs(self, shape: WeightShape, tensor_ranks: int) -> bool:
        multiple = fp8.MULTIPLE * tensor_ranks
        return not shape.transposed and shape.inputs % multiple == 0 and shape.outputs % multiple == 0

    def storage(self, shape: WeightShape, is_frozen: bool, execution: Execution) -> Storage:
        device = execution.device
        is_packed = is_frozen and self.packs(shape, execution.tensor.size)
        words = shape.inputs // 2  # two bytes to each bf16 word
        if shape.is_stack and is_packed:
            return Storage(fp8.FrozenFP8Stack(self.rowwise, device), (shape.outputs, words), execution.fp8_experts)
        if shape.is_stack:
            return Storage(fp8.FP8Stack(self.rowwise, device), None, execution.fp8_experts)
        if not is_packed:
            return Storage(fp8.FP8(self.rowwise, device))
        return Storage(fp8.FrozenFP8(self.rowwise, device), (shape.outputs, words, self._copies(is_stack=False)))

    def read_packed(
        self, projection: Projection, weights: TensorSource, name: str, region: Region, execution: Execution
    ) -> Tensor:
        """Reads a region of a packed weight. Its scales, which come from all of it, go to the projection's matmuls."""
        matmuls = projection.matmuls
        shard = projection.shard
        if isinstance(matmuls, fp8.FrozenFP8Stack):
            return matmuls.pack(weights.read(name).to(execution.device), shard.experts, shard.outputs)[region]
        assert isinstance(matmuls, fp8.FrozenFP8)
        return matmuls.pack(weights.read(name).to(execution.device), shard.outputs, shard.inputs)[region]

    def packed_itemsize(self, itemsize: int, is_stack: bool, is_gathered: bool) -> float:
        return self._copies(is_stack)

    def working_itemsize(self, itemsize: int) -> float:
        return 6

    def _copies(self, is_stack: bool) -> int:
        """Returns how often a weight is held. Under row-wise scales, each of its two matmuls needs its own rounding."""
        return 2 if self.rowwise and not is_stack else 1


class QATFormat(WeightFormat):
    """Quantization-aware training. Weights are stored plainly, and are used as a shipped format rounds them."""

    def __init__(self, qat: str, block_sizes: tuple[int, ...]) -> None:
        """A model's rows are cut into blocks of one of the `block_sizes`, each of which divides those before it."""
        self.qat = qat
        self._block_sizes = block_sizes

    def can_split_inputs(self, inputs: int, ranks: int) -> bool:
        block_size = next((size for size in self._block_sizes if inputs % size == 0), None)
        return block_size is None or inputs % (block_size * ranks) == 0  # no block may straddle two ranks


# By the names that `Plan.weight_format` and `Execution.weight_format` hold.
WEIGHT_FORMATS = {
    "plain": WeightFormat(),
    "nf4": NF4Format(),
    "fp8": FP8Format(rowwise=False),
    "fp8_rowwise": FP8Format(rowwise=True),
    "q4_0": QATFormat("q4_0", (GGML_BLOCK,)),
    "int4": QATFormat("int4", INT4_GROUPS),
}


class RoundedSource:
    """A source in which some tensors have been rounded, each by the function that `functions` has for its name."""

    def __init__(self, source: TensorSource, functions: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
        self.shapes = source.shapes
        self._source = source
        self._functions = functions

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name in self._functions:
            return self._functions[name](self._source.read(name))[region]
        return self._source.read(name, region)
