"""Scores a run's examples with the reference model, once and before training, for an objective such as DPO."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sapwood._console import count, duration, progress, say
from sapwood._data.batching.batches import Batch, StoredBatches
from sapwood._data.examples import Example
from sapwood._hashing import digest
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._parallel.mesh import Mesh
from sapwood._planner.planner import restrict_plan_to_model
from sapwood._runs.record import Identity
from sapwood._setup.run_setup import RunSetup
from sapwood._training.runner import ModelRunner

# A run's identity is the settings and fingerprints that decide its result.
# These are its keys that decide the reference model: the one at step 0, or the one that is named.
_REFERENCE_KEYS = ("base", "init", "seed", "new_tokens", "lora.quantize", "reference")
_EXAMPLES_PER_RANK = 64  # that are scored together


class ReferencePass:
    """Scores the examples that the rest of the run will meet, unless an earlier start has. Every rank takes part."""

    def __init__(self, setup: RunSetup, folder: Path, identity: Identity, batches: StoredBatches, mesh: Mesh) -> None:
        """Loads the scores that are saved in the run's `folder`, and counts the examples that have none."""
        self._setup = setup
        self._batches = batches
        self._mesh = mesh
        self.scores = ReferenceScores()
        self.seconds = 0.0
        keys = (*_REFERENCE_KEYS, "qat") if setup.config.qat else _REFERENCE_KEYS
        reference_digest = digest(*map(identity.get, keys))
        self._file = folder / f"reference-{reference_digest[:12]}.bin"
        self.scores.load(self._file)
        self._num_unscored = mesh.world.run_on_rank0(lambda: sum(1 for _ in self.scores.lacking(self._examples())))

    def _examples(self) -> Iterator[Example]:
        """Yields the evaluation examples, and then those of the batches that are left."""
        for dataset in self._setup.data.evals.values():
            for examples in dataset.in_order(1024, self._setup.config.eval.limit):
                yield from examples
        for batch in self._batches:
            yield from batch.examples

    def run(self, runner: ModelRunner) -> None:
        """Scores the examples that have no score yet, with a runner that holds the reference model."""
        if not self._num_unscored:
            return
        world = self._mesh.world
        start_time = time.perf_counter()
        done = 0
        unscored = self.scores.lacking(self._examples())
        with progress("Scoring", self._num_unscored) as show:
            while examples := list(islice(unscored, _EXAMPLES_PER_RANK * runner.packer.ranks)):
                log_probs = runner.score(Batch.for_evaluation(examples))
                with world.sync_errors():
                    self.scores.add(examples, log_probs, self._file if world.rank == 0 else None)
                done += len(examples)
                show(done)
        self.seconds = time.perf_counter() - start_time
        self._num_unscored = 0
        say(f"Scored {count(done, self.scores.unit)} with the reference, once, in {duration(self.seconds)}.")

    def load_and_run(self) -> None:
        """Loads the reference model, scores the examples that have no score yet, and frees the model.

        It is for a run whose policy isn't the reference. The reference is gone before the policy is loaded.
        """
        if not self._num_unscored:
            return
        model = self._setup.model
        named_reference = self._setup.reference
        if named_reference:
            spec = named_reference
            weights = self._mesh.world.rank0_first(lambda: initial_weights(named_reference))
        else:
            spec = model.spec
            weights = self._mesh.world.rank0_first(model.initial_weights)
        plan = restrict_plan_to_model(spec.meta_model, replace(self._setup.plan, compile=False, compile_loss=False))
        self.run(ModelRunner(spec, weights, plan, self._mesh))
        gc.collect()
