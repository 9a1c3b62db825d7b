"""What one device holds at a step's fullest moment, by arithmetic on what the kernels save and allocate."""

from collections import Counter
from dataclasses import astuple, dataclass, replace
from typing import Any

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._model.lora import projections
from sapwood._plan.census import EMBEDDING, ROOT, Census, Kind
from sapwood._plan.hardware import GIB

WIDENED_AT_A_TIME = 2**22  # elements that the optimizer turns into fp32 at once
_TILE = 128


@dataclass(frozen=True)
class Load:
    """The largest forest that the data can make, and whether a step has several on a device."""

    nodes: int
    longest: int
    predicting: float = 1.0  # the share of its nodes that have targets
    accumulates: bool = True


@dataclass(frozen=True)
class Memory:
    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    communication: float
    reserve: float = 0

    @property
    def total(self) -> int:
        return int(sum(astuple(self)))


class MemoryModel:
    def __init__(self, census: Census, config: Config, plan: Plan, load: Load) -> None:
        self.census, self.config, self.plan, self.load = census, config, plan, load
        self.shape, self.layout = census.model.shape, plan.layout
        self.size = 4 if plan.arithmetic == "fp32" else 2  # of an activation
        self.master = 2 if config.optimizer.dtype == "bf16" else 4  # of a weight that trains
        self.is_sharded = self.layout.replicas * self.layout.weight_shards > 1
        self.quantized = config.is_quantized
        self.nodes = plan.rounded(load.nodes)
        self.gathered_rows = self.nodes / self.layout.context
        self.rows = self.gathered_rows / self.layout.tensor  # between sublayers
        self.hidden = self.rows * self.shape.width * self.size
        self._trains_rows = bool(getattr(census.model.embeddings[0], "new_rows", None))
        self._trains_head = census.model.trains_all
        self._head = self.shape.vocabulary * self.shape.width / self.layout.tensor

    def on_device(self, kind: str) -> Memory:
        tensors = self.tensors()
        if kind == "cpu":  # Python and its libraries, and a heap that is never given back
            return replace(
                tensors, reserve=0.8 * GIB + 0.25 * tensors.total + 0.25 * tensors.activations + self.on_host()
            )
        context = (0.5 if self.layout.devices == 1 else 1.0) * GIB
        return replace(tensors, reserve=context + 0.05 * tensors.total + self._attention_scratch())

    def on_host(self) -> int:
        """For one rank: what is offloaded, and the copy that a background save writes from."""
        state = self._optimizer_state()
        inputs = self.hidden * len(self.shape.layers)
        offloaded = state * self.plan.offloads("optimizer") + inputs * self.plan.offloads("activations")
        return int(offloaded + state + self._trained() * self.master)

    def tensors(self) -> Memory:
        """The fullest moment: in the head, in the last or first block's backward pass, or as the step ends."""
        census, shards = self.census, self.layout.weight_shards
        weights = sum(self._local(kind, count) * self._stored(kind) for kind, count in census.kinds.items())
        gradients = self._trained() * self.master
        state = 0 if self.plan.offloads("optimizer") else self._optimizer_state()
        held = gradients if self.load.accumulates else 0
        saved, in_block = self._saved(), self._working_in_block()
        at_head, at_block, at_end = self._buffers()
        head_gradient = self._head * self._trains_head * (self.size if self.is_sharded else self.master)
        waiting = head_gradient if self.shape.tied or self.is_sharded else 0  # until the backward pass ends
        embedding = 0 if not self._trains_head else head_gradient * (self.load.accumulates + self.shape.tied)
        in_pieces = self.plan.offloads("optimizer") or state != 8 * self._trained()
        largest = max(self._head * self._trains_head / shards, self._trained() / len(self.shape.layers) / 4)
        moments = (
            (held, saved + 3 * self.hidden + self._gathered_hidden(), self._logits(), at_head),
            (held + waiting, saved + in_block, 0, at_block),
            (gradients + waiting, in_block + self.hidden, 0, at_block),
            (gradients + max(embedding, in_pieces * min(largest, WIDENED_AT_A_TIME) * 36), 0, 0, at_end),
        )
        gradients, activations, logits, communication = max(moments, key=sum)
        return Memory(weights, gradients, state, activations, logits, communication)

    def _local(self, kind: Kind, count: int) -> float:
        return count / (self.layout.tensor if kind.is_split else 1)

    def _stored(self, kind: Kind) -> float:
        """Bytes on this rank for each parameter, after sharding."""
        shards = self.layout.weight_shards if kind.trains or not self.plan.keep_gathered else 1
        return (self.master if kind.trains else self._gathered(kind)) / shards

    def _gathered(self, kind: Kind) -> float:
        if self.quantized and kind.quantizable:
            return (32 + max(self.size, 2)) / 64
        if self.plan.is_fp8 and kind.cast_once:
            return 2 if self.plan.precision == "fp8_rowwise" else 1
        return self.size

    def _trained(self, matrices_only: bool = False) -> float:
        kinds = [
            item for item in self.census.kinds.items() if item[0].trains and (item[0].is_matrix or not matrices_only)
        ]
        return sum(self._local(*item) for item in kinds) / self.layout.weight_shards

    def _optimizer_state(self) -> float:
        matrices = self._trained(matrices_only=True)
        if self.config.optimizer.name == "muon":
            tables = sum(count for kind, count in self.census.kinds.items() if kind.trains and kind.unit < 0)
            return 4 * (self._trained() + tables / self.layout.tensor / self.layout.weight_shards)
        each = 2 * (1 + 4 / 64) if self.config.optimizer.name == "adamw8bit" else 2 * self.master
        return matrices * each + (self._trained() - matrices) * 2 * self.master

    def _sublayer(self, index: int) -> tuple[Any, float, int]:
        """What a node goes through, the rows that its projections see, and the pieces that its inner width is in."""
        used = self.census.model.blocks[-1].sublayers[index].used
        return (used, self.gathered_rows, self.layout.tensor) if self.census.splits[index] else (used, self.rows, 1)

    def _gathered_hidden(self) -> float:
        return self.hidden * self.layout.tensor * (self.layout.tensor > 1)

    def _for_projections(self, index: int) -> tuple[float, float]:
        """What a sublayer's projections and norms save for the backward pass, and what the projections give."""
        (widening, narrowing, copies), rows, pieces = self._sublayer(index)
        width, inner, everything = self.shape.width, narrowing.inputs / pieces, (*widening, narrowing)
        saved = width * self.size * any(one.rank or one.weight.requires_grad for one in widening)
        saved += inner * self.size * (index == 1 and bool(narrowing.rank or narrowing.weight.requires_grad))
        saved += sum(one.rank * self.size + one.is_dora * one.outputs * self.size for one in everything)
        if self.config.lora and self.config.lora.dropout:
            saved += sum(width for one in widening if one.rank) + inner * bool(narrowing.rank)
        given = sum(one.rank for one in everything) + sum(one.outputs for one in widening) / pieces + width
        norms = self.hidden * len(self.shape.norm_places)
        return rows * saved * copies + norms, rows * given * self.size * copies

    def _attention(self) -> tuple[float, float, float]:
        """What it saves, what selective recomputation keeps of it, and what its backward pass needs besides."""
        shape, (_, rows, pieces) = self.shape, self._sublayer(0)
        queries, keys = (heads * shape.head_width / pieces * self.size for heads in (shape.heads, shape.groups))
        saved, given = self._for_projections(0)
        output = rows * (queries + 4 * shape.heads / pieces)
        unturned = bool(shape.qk_norm) + (len(shape.qkv) == 1 and shape.layers[0].rope is not None)
        saved += rows * queries + 2 * self.nodes * keys + output + unturned * rows * (queries + keys)
        return saved, given + output, 2 * rows * queries + 2 * self.nodes * keys + self._gathered_hidden()

    def _mlp(self) -> tuple[float, float, float]:
        (widening, narrowing, copies), rows, pieces = self._sublayer(1)
        wide, narrow = rows * copies * narrowing.inputs / pieces * self.size, rows * self.shape.width * self.size
        saved, given = self._for_projections(1)
        working = max(3 * wide - saved + self.hidden + narrow, 2 * wide) + self._gathered_hidden()
        saved += wide * sum(one.outputs for one in widening) / narrowing.inputs
        if self.shape.layers[-1].experts:  # the router's input, and the experts' outputs before they are mixed
            saved, working = saved + narrow * (1 + copies), working + 2 * narrow * copies
        if self.plan.mlp_chunk is None:
            return saved, given, working
        share = min(self.plan.mlp_chunk / rows, 1)
        return self.hidden + narrow, given, share * (saved - self.hidden + working) + 2 * self.hidden

    def _saved(self) -> float:
        """By all the blocks, when the forward pass ends. The last block's MLP sees only the nodes that predict."""
        attention, mlp, layers = self._attention(), self._mlp(), len(self.shape.layers)
        pruned = 1 - self.load.predicting if self.layout.tensor == 1 else 0
        if self.plan.recompute == "none":
            return layers * (attention[0] + mlp[0]) - pruned * mlp[0]
        if self.plan.recompute == "selective":
            return layers * (self.hidden + attention[1] + mlp[1]) - pruned * mlp[1]
        return 0 if self.plan.offloads("activations") else layers * self.hidden

    def _working_in_block(self) -> float:
        """Besides what is saved: a recomputed block, its backward pass's temporaries, and a weight's other forms."""
        attention, mlp = self._attention(), self._mlp()
        again = {
            "none": 0.0,
            "full": attention[0] + mlp[0],
            "selective": max(attention[0] + mlp[0] - attention[1] - mlp[1], 0),
        }
        in_norm = self.hidden / self.size * (8 if self.size == 4 else 16) + self.hidden
        after_mlp = max(attention[2], in_norm) - (mlp[0] - self.hidden)
        largest = self.census.largest_projection / self.layout.tensor
        forms = (2 + self.size) * self.quantized + 6 * self.plan.is_fp8
        if self._trains_head:
            forms += self.size + (self.master != self.size and not self.is_sharded) * self.master
        return again[self.plan.recompute] + self.hidden + max(mlp[2], after_mlp) + largest * forms

    def _logits(self) -> float:
        predicting = max(self.gathered_rows * self.load.predicting, 1)
        rows = predicting / -(-predicting // self.plan.logit_chunk)
        chunk = rows * self.shape.vocabulary / self.layout.tensor * (4 if self.size == 4 else 6)
        chunk *= 1 + 0.7 * bool(self.shape.logit_cap) * (2 if self.size == 4 else 1)
        if self._trains_rows:  # the table is put together, and has a gradient, for the sake of its new rows
            return chunk + self._head * (4 + 2 * self.size)
        if not self._trains_head:
            return chunk
        narrow = self._head * self.size * (self.size != 4)
        cast = narrow * (self.master != self.size and not self.is_sharded)
        return 4 * self._head + cast + max(chunk, chunk / 3 + narrow)

    def _buffers(self) -> tuple[float, float, float]:
        """FSDP's gathered weights and unreduced gradients: in the head, in a block, and at the end."""
        if not self.is_sharded:
            return 0, 0, 0
        whole, trained = Counter[int](), Counter[int]()
        for kind, count in self.census.kinds.items():
            whole[kind.unit] += int(self._local(kind, count) * self._gathered(kind))
            trained[kind.unit] += int(self._local(kind, count)) * kind.trains
        last = len(self.shape.layers) - 1
        if self.plan.keep_gathered:
            kept = (4 + self.size) * trained.total()
            return kept, kept, kept
        unsummed = 4 * self._trained() * self.load.accumulates * (self.layout.replicas > 1)  # over the replicas
        always = whole[ROOT] + unsummed
        leaving = 4 * trained[last]  # the gradient of the block before, while this one and the next are gathered
        start = 2 * whole[EMBEDDING] + (whole[ROOT] if self.shape.tied else whole[last])
        end = 4 * (trained[ROOT] + trained[EMBEDDING])
        return always + 2 * whole[last], always + 2 * whole[last] + leaving, always + max(start, end)

    def _attention_scratch(self) -> float:
        if self.plan.attention != "tiled":
            return 0
        shape, keys, pieces = self.shape, min(self.load.longest + _TILE, self.nodes), self._sublayer(0)[2]
        return (shape.heads * _TILE * keys * 12 + self.nodes * shape.groups * shape.head_width * 8) / pieces


class ForeignMemory(MemoryModel):
    """A generous guess, for a transformers class: its code is unknown, and its logits are whole."""

    def _attention(self) -> tuple[float, float, float]:
        layers = projections(self.census.model.blocks[-1]).values()
        given = self.rows * max(sum(one.outputs for one in layers), 12 * self.shape.width) * self.size
        return 3 * given, given, given

    def _mlp(self) -> tuple[float, float, float]:
        return self.hidden, 0, 0

    def _logits(self) -> float:
        return self.rows * self.shape.vocabulary * 16
