"""The one pass with the reference model, before training, for an objective that has one."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sapwood._checkpoint.resume import Identity
from sapwood._commands.frozen import with_the_same_tokens
from sapwood._commands.job import Job
from sapwood._config.plan import Plan
from sapwood._console import count, duration, progress, say
from sapwood._data.batches import Batch, StoredBatches
from sapwood._data.examples import Example
from sapwood._errors import Refused
from sapwood._hashing import digest
from sapwood._models.causal_lm import Feature
from sapwood._models.initial_weights import initial_weights
from sapwood._models.spec import ModelSpec
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._parallel.mesh import Mesh
from sapwood._planner.planner import limited_to
from sapwood._training.runner import ModelRunner

# Of a run's identity, what decides the model at step 0.
_FIRST_MODEL = ("base", "init", "seed", "new_tokens", "lora.quantize", "reference")
_SCORED_TOGETHER = 64


def named_reference(job: Job, plan: Plan) -> ModelSpec | None:
    """The reference, if it isn't the model that the run starts from. Refuses one that can't score this run's data."""
    if not (name := job.objective.reference_model):
        return None
    spec = with_the_same_tokens(job.files, name, "dpo.reference", bool(job.spec.vision))
    needs = {
        Feature.SHARDED_FORESTS: plan.layout.ranks_per_forest > 1,
        Feature.DIVIDED_LAYERS: plan.layout.pipeline * plan.layout.expert > 1,
        Feature.LOW_BIT_PROJECTIONS: plan.is_fp8 or plan.is_nf4,
    }
    if any(is_needed and not spec.meta_model.supports(feature) for feature, is_needed in needs.items()):
        raise Refused("dpo.reference runs through transformers, so its layers can't be divided, nor be in FP8 or NF4.")
    if (experts := spec.meta_model.config.num_experts) % plan.layout.expert:
        raise Refused(f"parallel.expert must divide the {experts} experts of dpo.reference too.")
    return spec


class ReferencePass:
    """Scores the examples that the rest of the run will meet, unless an earlier start has. Every rank takes part."""

    def __init__(
        self, job: Job, scores: ReferenceScores, folder: Path, identity: Identity, batches: StoredBatches, mesh: Mesh
    ) -> None:
        self._job, self._scores, self._batches, self._mesh, self.seconds = job, scores, batches, mesh, 0.0
        self._file = folder / f"reference-{digest(*map(identity.get, _FIRST_MODEL))[:12]}.bin"
        scores.load(self._file)
        self._lacking = mesh.world.run_on_rank0(lambda: sum(1 for _ in scores.lacking(self._examples())))

    def _examples(self) -> Iterator[Example]:
        for dataset in self._job.data.evals.values():
            for examples in dataset.in_order(1024, self._job.config.eval.limit):
                yield from examples
        for batch in self._batches:
            yield from batch.examples

    def run(self, runner: ModelRunner) -> None:
        """With a runner that holds the reference."""
        if not self._lacking:
            return
        world, began, done = self._mesh.world, time.perf_counter(), 0
        lacking = self._scores.lacking(self._examples())
        with progress("Scoring", self._lacking) as show:
            while examples := list(islice(lacking, _SCORED_TOGETHER * runner.packer.ranks)):
                found = runner.score(Batch(0, examples))
                with world.sync_errors():
                    self._scores.add(examples, found, self._file if world.rank == 0 else None)
                show(done := done + len(examples))
        self.seconds, self._lacking = time.perf_counter() - began, 0
        say(f"Scored {count(done, self._scores.unit)} with the reference, once, in {duration(self.seconds)}.")

    def run_apart(self, named: ModelSpec | None, plan: Plan) -> None:
        """For when the model in training isn't the reference. This one is gone before that one is loaded."""
        if not self._lacking:
            return
        spec = named or self._job.spec
        weights = self._mesh.world.rank0_first(lambda: initial_weights(named) if named else self._job.initial_weights())
        plan = limited_to(spec.meta_model, replace(plan, compile=False, compile_loss=False))
        self.run(ModelRunner(spec, weights, self._job.config, plan, self._mesh))
        gc.collect()
