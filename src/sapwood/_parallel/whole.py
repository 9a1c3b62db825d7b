"""Shares a model's weights, in whatever layout they train, with a plain one-device model that generates.

A weight that this rank has whole is the same tensor in both models, and any other is gathered. So no layout needs a
sampler of its own: each rank generates replies to its own prompts, and the ranks meet only to gather weights.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sapwood._kernels.block_rounding import Rounding
from sapwood._kernels.logprobs import HeadConfig
from sapwood._kernels.matmul import Matmuls, local
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.execution import Execution
from sapwood._models.nn.fusion import move_side_by_side
from sapwood._models.nn.layers import Projection, TokenTable, projections
from sapwood._models.nn.lora import NEW_ROWS
from sapwood._models.nn.qat import replace_with_rounded, roundings_in_use
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.loading import ties_in
from sapwood._parallel.parts import dim_shards_of, gathered
from sapwood._parallel.pipeline import Pipeline


@contextmanager
def whole_model(
    spec: ModelSpec, pipeline: Pipeline, holds_weights: bool, copies_trained: bool = False
) -> Iterator[CausalLM]:
    """Yields a one-device model that has the pipeline's weights. Every rank calls it.

    If it `holds_weights`, all are gathered at once. Otherwise each block's are gathered whenever the block runs.
    With `copies_trained`, it shares no tensor that training changes.
    """
    shared = _SharedWeights(spec, pipeline, holds_weights, copies_trained)
    world = pipeline.mesh.world
    model = shared.model
    if holds_weights or is_all_local(pipeline):
        shared.attach(model.modules())
        if holds_weights:
            move_side_by_side(model, shared.is_a_copy)
        yield model
        return

    def any_rank_runs(this_rank_runs: bool) -> bool:
        """Returns whether any rank starts another forward pass. It is a collective."""
        return any(world.all_gather_scalars(this_rank_runs)[0])

    def gather_before_block(block: nn.Module, _: Any) -> None:
        if block is model.main_blocks[0]:
            any_rank_runs(True)
        shared.attach(block.modules())

    in_blocks = {module for block in model.main_blocks for module in block.modules()}
    shared.attach(module for module in model.modules() if module not in in_blocks)
    for block in model.main_blocks:
        block.register_forward_pre_hook(gather_before_block)
        block.register_forward_hook(lambda block, *_: _free_weights(block))
    yield model
    while any_rank_runs(False):  # the others still need this rank's shards
        for block in model.main_blocks:
            shared.attach(block.modules())
            _free_weights(block)


def is_all_local(pipeline: Pipeline) -> bool:
    """Returns whether this rank has every weight whole, so that nothing needs gathering."""
    if pipeline.mesh.layout.pipeline != 1:
        return False
    return not any(dim_shards_of(weight) for weight in pipeline.models[0].parameters())


class _WeightInfo(NamedTuple):
    """Where a weight of the training model is, and the form that it has in the one-device model."""

    stage: int
    name: str  # its first name, if it is tied
    shape: tuple[int, ...]
    dtype: torch.dtype


class _StageContents(NamedTuple):
    """What a pipeline stage has that the one-device model needs, by name."""

    weights: dict[str, _WeightInfo]
    buffers: dict[str, Tensor]
    matmuls: dict[str, Matmuls]  # how each projection multiplies by its weight: plainly, or in NF4 or FP8
    packed: set[str]  # the projections whose weights are raw bytes
    roundings: dict[str, Rounding]  # of the modules that round their weights as they use them, under `qat`


class _SharedWeights:
    """A one-device `model` without weights, and the means to give it those of a pipeline.

    If it `casts`, matrices are put in the compute dtype once, and not for each token. Under `qat` it gets
    the merged and rounded weights, and so is a plain model.
    """

    def __init__(self, spec: ModelSpec, pipeline: Pipeline, casts: bool, copies_trained: bool) -> None:
        self._copies_trained = copies_trained
        self._pipeline = pipeline
        self._mesh = pipeline.mesh
        training = pipeline.models[0].execution
        # An `Execution` tells a model how to run: its dtypes, kernels and sharding. This one has no sharding.
        one_device = Execution(
            training.dtype,
            device=training.device,
            grouped_experts=training.grouped_experts,
            head=HeadConfig(training.head.chunk),
            feature_cache=training.feature_cache,  # a frozen vision tower's outputs, kept on disk
        )
        self.model = replace(spec, load_balance=0.0).build(one_device)

        local_contents = {
            number: _stage_contents(number, stage.model, casts) for number, stage in pipeline.stages.items()
        }
        self._weights_by_module: dict[nn.Module, dict[str, _WeightInfo]] = {}
        self._roundings: dict[Any, Rounding] = {}  # by module
        for contents in self._gather_contents(local_contents):  # the last stage has both names of a tied weight
            for name, info in contents.weights.items():
                module, attribute = self._resolve(name)
                self._weights_by_module.setdefault(module, {})[attribute] = info
            for name, buffer in contents.buffers.items():
                module, attribute = self._resolve(name)
                setattr(module, attribute, buffer.clone() if copies_trained else buffer)
            for name, matmuls in contents.matmuls.items():
                projection: Any = self.model.get_submodule(name)
                projection.matmuls = matmuls
                projection.is_packed = name in contents.packed
            for name, rounding in contents.roundings.items():
                self._roundings[self.model.get_submodule(name)] = rounding

    def _resolve(self, name: str) -> tuple[nn.Module, str]:
        """Returns the module of the one-device model, and its attribute, that a dotted name stands for."""
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute

    def _gather_contents(self, by_stage: dict[int, _StageContents]) -> list[_StageContents]:
        """Returns the contents of all the pipeline's stages in order, given those of this rank's."""
        layout = self._mesh.layout
        world = self._mesh.world
        if layout.pipeline > 1:
            serialized = io.BytesIO()
            torch.save(by_stage, serialized)
            is_first_in_stage = world.rank % layout.ranks_per_stage == 0
            for payload in world.all_gather_object(serialized.getvalue() if is_first_in_stage else None):
                if payload:
                    # This rank's own stages win over the copies of them that it receives.
                    by_stage = torch.load(io.BytesIO(payload), map_location=world.device, weights_only=False) | by_stage
        return [by_stage[number] for number in sorted(by_stage)]

    @torch.no_grad()
    def attach(self, modules: Iterable[nn.Module]) -> None:
        """Gives these modules of the one-device model their whole weights. Every rank calls it."""
        fetched: dict[_WeightInfo, nn.Parameter] = {}  # so that tied weights stay one
        roundings: dict[Any, Rounding] = {}
        for module in modules:
            for attribute, info in self._weights_by_module.get(module, {}).items():
                if info not in fetched:
                    fetched[info] = nn.Parameter(self._fetch(info), requires_grad=False)
                setattr(module, attribute, fetched[info])
            if module in self._roundings:
                roundings[module] = self._roundings[module]
        fetched.clear()  # so that each weight is freed as its rounded form replaces it
        replace_with_rounded(roundings, self.model.execution.dtype)

    def is_a_copy(self, projection: Projection) -> bool:
        """Returns whether a projection's weight was gathered or cast, and so isn't the tensor that trains."""
        info = self._weights_by_module[projection]["weight"]
        stage = self._pipeline.stages.get(info.stage)
        return stage is None or local(stage.model.get_parameter(info.name)).data_ptr() != projection.weight.data_ptr()

    def _fetch(self, info: _WeightInfo) -> Tensor:
        """Returns a whole weight. The ranks of its stage gather it, and broadcast it to the other stages."""
        if info.stage in self._pipeline.stages:
            weight = self._pipeline.stages[info.stage].model.get_parameter(info.name)
            whole = gathered(local(weight).to(info.dtype), like=weight)
            if self._copies_trained and weight.requires_grad and whole.data_ptr() == local(weight).data_ptr():
                whole = whole.clone()
        else:
            whole = torch.empty(info.shape, dtype=info.dtype, device=self._mesh.world.device)
        if self._mesh.pipeline_group is not None:
            dist.broadcast(whole, self._mesh.rank_of_stage(info.stage), self._mesh.pipeline_group)
        return whole


def _stage_contents(stage: int, model: CausalLM, casts: bool) -> _StageContents:
    """Lists a stage's weights, buffers and matmuls. If it `casts`, matrices are listed in the compute dtype."""
    cast_weights: set[nn.Parameter] = set()
    for module in model.modules():
        if casts and isinstance(module, Projection | TokenTable):
            cast_weights.update(weight for weight in module.parameters() if weight.ndim > 1)

    if model.supports(Feature.DECODING):  # its engine casts these itself, and can then be kept for the next round
        for projection in projections(model).values():
            if projection.rank and not projection.stack:
                matrices = projection.lora_A.weight, projection.lora_B.weight
                cast_weights.difference_update(weight for weight in matrices if not dim_shards_of(weight))
        cast_weights.difference_update(weight for name, weight in model.named_parameters() if name.endswith(NEW_ROWS))

    first_names = ties_in(model)
    weights = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        dtype = model.execution.dtype if weight in cast_weights else weight.dtype
        weights[name] = _WeightInfo(stage, first_names.get(name, name), tuple(weight.shape), dtype)
    # The matmuls `for_sampling` take the whole weight, and don't round the input, whose scale depends on the batch.
    matmuls = {name: projection.matmuls.for_sampling() for name, projection in projections(model).items()}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    packed = {name for name, projection in projections(model).items() if projection.is_packed}
    return _StageContents(weights, buffers, matmuls, packed, roundings_in_use(model))


def _free_weights(block: nn.Module) -> None:
    """Drops the one-device model's references to a block's weights, which frees those that were gathered."""
    for weight in block.parameters():
        weight.data = weight.new_empty(0)
