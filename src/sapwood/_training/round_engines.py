"""Opens an engine for each round of sampling during training, and keeps it for the next where that is free."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from sapwood._inference.engine import Engine
from sapwood._inference.generator import open_engine
from sapwood._kernels.matmul import local
from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.qat import roundings_in_use
from sapwood._models.spec import ModelSpec
from sapwood._parallel.pipeline import Pipeline
from sapwood._parallel.whole import is_all_local, whole_model
from sapwood._plan.plan import SamplingPlan

_MAX_SPARE_BYTES = 2**28  # of the weights that a spare engine has copied


class RoundEngines:
    """The engines that sample from a pipeline's weights.

    An engine whose model has the very tensors that train, as with LoRA on a whole base, sees each update without a
    copy. It is kept, and its CUDA graphs with it. Any other is dropped after its round, with its copies of the weights.
    """

    def __init__(self, spec: ModelSpec, pipeline: Pipeline) -> None:
        self._spec = spec
        self._pipeline = pipeline
        self._kept: Engine | None = None
        self._spare: Engine | None = None  # whose copy of the adapters can be written over

    @contextmanager
    def open(self, plan: SamplingPlan) -> Iterator[Engine]:
        """Yields an engine that has the current weights. Every rank calls it."""
        kept = self._kept
        self._kept = None
        if kept and kept.plan == plan and self._has_the_training_tensors(kept.model):
            yield from self._lend(kept)
            return
        del kept
        with whole_model(self._spec, self._pipeline, plan.holds_weights) as model:
            yield from self._lend(open_engine(model, plan))

    @contextmanager
    def open_copy(self, plan: SamplingPlan) -> Iterator[Engine]:
        """Yields an engine that keeps the current weights while training goes on. Every rank calls it.

        With LoRA on a whole base, the last such engine is used again, and only the adapters are copied into it.
        """
        engine = self._spare if self._spare and self._spare.plan == plan else None
        self._spare = None
        if engine:
            with torch.no_grad():
                for copy, original in self._copies_in(engine.model):
                    copy.copy_(local(original))
        else:
            with whole_model(self._spec, self._pipeline, holds_weights=True, copies_trained=True) as model:
                engine = open_engine(model, plan)
        try:
            yield engine
        finally:
            _reset(engine)
        if self._copies_only_adapters(engine.model):
            self._spare = engine

    def _copies_in(self, model: CausalLM) -> list[tuple[Tensor, Tensor]]:
        """Returns each tensor that a one-device model doesn't share with training, with its original."""
        originals = _tensors(self._pipeline.models[0])
        pairs = [(tensor, originals[name]) for name, tensor in _tensors(model).items()]
        return [(tensor, original) for tensor, original in pairs if tensor.data_ptr() != local(original).data_ptr()]

    def _copies_only_adapters(self, model: CausalLM) -> bool:
        """Returns whether a one-device model shares the whole base, and its own tensors are few and plain copies."""
        training_model = self._pipeline.models[0]
        if not self._spec.lora or not is_all_local(self._pipeline) or roundings_in_use(training_model):
            return False
        copies = self._copies_in(model)
        shares_the_base = all(original.requires_grad for copy, original in copies if isinstance(copy, nn.Parameter))
        return shares_the_base and sum(copy.nbytes for copy, _ in copies) <= _MAX_SPARE_BYTES

    def _lend(self, engine: Engine) -> Iterator[Engine]:
        try:
            yield engine
        finally:
            _reset(engine)
        if self._has_the_training_tensors(engine.model):
            self._kept = engine

    def _has_the_training_tensors(self, model: CausalLM) -> bool:
        """Returns whether every weight and buffer of a one-device model is one that the pipeline trains with."""
        if not is_all_local(self._pipeline):
            return False
        return _addresses(model) == _addresses(self._pipeline.models[0])


def _reset(engine: Engine) -> None:
    engine.reset()
    if engine.model.tower:
        engine.model.tower.free_device_cache()


def _tensors(model: CausalLM) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def _addresses(model: CausalLM) -> set[int]:
    return {local(tensor).data_ptr() for tensor in _tensors(model).values()}
