"""Opens an engine for each round of sampling during training, and keeps it for the next where that is free."""

from collections.abc import Iterator
from contextlib import contextmanager

from sapwood._inference.engine import Engine
from sapwood._inference.generator import open_engine
from sapwood._kernels.matmul import local
from sapwood._models.causal_lm import CausalLM
from sapwood._models.spec import ModelSpec
from sapwood._parallel.pipeline import Pipeline
from sapwood._parallel.whole import is_all_local, whole_model
from sapwood._plan.plan import SamplingPlan


class RoundEngines:
    """The engines that sample from a pipeline's weights.

    An engine whose model has the very tensors that train, as with LoRA on a whole base, sees each update without a
    copy. It is kept, and its CUDA graphs with it. Any other is dropped after its round, with its copies of the weights.
    """

    def __init__(self, spec: ModelSpec, pipeline: Pipeline) -> None:
        self._spec = spec
        self._pipeline = pipeline
        self._kept: Engine | None = None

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

    def _lend(self, engine: Engine) -> Iterator[Engine]:
        try:
            yield engine
        finally:
            engine.reset()
            if engine.model.tower:
                engine.model.tower.free_device_cache()
        if self._has_the_training_tensors(engine.model):
            self._kept = engine

    def _has_the_training_tensors(self, model: CausalLM) -> bool:
        """Returns whether every weight and buffer of a one-device model is one that the pipeline trains with."""
        if not is_all_local(self._pipeline):
            return False
        return _addresses(model) == _addresses(self._pipeline.models[0])


def _addresses(model: CausalLM) -> set[int]:
    return {local(tensor).data_ptr() for tensor in (*model.parameters(), *model.buffers())}
