"""Whether a run is preference tuning and, if so, its one pass with the reference model."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sapwood._commands.job import Job
from sapwood._config.plan import Plan
from sapwood._config.schema import Dpo
from sapwood._console import count, duration, progress, say
from sapwood._data.examples import Example
from sapwood._data.steps import Steps
from sapwood._errors import Refused
from sapwood._hashing import digest
from sapwood._model.build import DTYPES, outline
from sapwood._model.foreign import Foreign
from sapwood._model.interface import Model
from sapwood._parallel.mesh import Mesh
from sapwood._training.preference import ReferenceScores
from sapwood._training.resume import Identity
from sapwood._training.trainer import Trainer

# Of a run's identity, what decides the model at step 0.
_FIRST_MODEL = ("base", "init", "seed", "new_tokens", "lora.quantize", "reference")


class ReferencePass:
    """Scores the pairs that the rest of the run will meet, unless an earlier start has."""

    def __init__(self, job: Job, folder: Path, identity: Identity, steps: Steps, mesh: Mesh) -> None:
        self._job, self._steps, self._mesh, self.seconds = job, steps, mesh, 0.0
        self.scores = ReferenceScores(folder / f"reference-{digest(*map(identity.get, _FIRST_MODEL))[:12]}.bin")
        wanted = job.has_pairs and job.config.dpo.loss != "simpo"
        self.lacking = mesh.world.on_first(lambda: wanted and sum(1 for _ in self.scores.lacking(self._pairs())))

    def _pairs(self) -> Iterator[Example]:
        for pool in self._job.data.evals.values():
            for examples in pool.in_order(1024, self._job.config.eval.limit):
                yield from examples
        for step in self._steps:
            yield from step.examples

    def run(self, trainer: Trainer) -> None:
        if self.lacking:
            began = time.perf_counter()
            with progress("Scoring", self.lacking) as show:
                self.scores.add(trainer, self._pairs(), show)
            self.seconds = time.perf_counter() - began
            say(f"Scored {count(self.lacking, 'pair')} with the reference, once, in {duration(self.seconds)}.")
            self.lacking = 0

    def run_apart(self, plan: Plan) -> None:
        """For when the model in training isn't the reference. This one is gone before that one is loaded."""
        if self.lacking:
            job = self._job.reference or self._job
            model = reference_outline(job, plan) if self._job.reference else job.outline(plan)
            weights = self._mesh.world.first_then_rest(lambda: job.first_weights(model))
            shares_prefixes = plan.shares_prefixes and not isinstance(model, Foreign)
            plan = replace(plan, compile=False, compile_loss=False, shares_prefixes=shares_prefixes)
            self.run(Trainer(model, weights, self._job.config, plan, self._mesh))
            del model
            gc.collect()


def reference_outline(reference: Job, plan: Plan) -> Model:
    dtype = DTYPES[plan.arithmetic]
    return outline(reference.base, None, dtype, dtype).requires_grad_(False)


def check_preferences(job: Job, plan: Plan) -> None:
    config = job.config
    if not job.has_pairs and config.dpo != Dpo():
        raise Refused("dpo is set, but the data holds no preference pairs: rows with a chosen and a rejected reply.")
    if job.has_pairs and config.data.train_on != "assistant":
        raise Refused("data.train_on doesn't apply to preference pairs, whose targets are the replies that differ.")
    if job.reference:
        if job.reference.vocabulary != job.vocabulary:
            raise Refused(f"dpo.reference, {config.dpo.reference}, has other tokens than the model does.")
        is_plain = plan.layout.per_forest == 1 and not plan.is_fp8 and not config.is_quantized
        if isinstance(reference_outline(job.reference, plan), Foreign) and not is_plain:
            raise Refused("dpo.reference runs through transformers, without tensor or context ranks, FP8 or NF4.")
