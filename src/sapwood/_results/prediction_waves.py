"""Predicts for all the rows of a source on every rank, in a way that can be interrupted and resumed.

The rows are taken in waves. A wave is a few batches for each rank, and the ranks take its rows in turn. Once all have
finished, the first rank appends the wave to the journal, a hidden file from which the output is written at the end.
Resuming starts at a wave's first row, so it forms the same batches as an unbroken command would.
"""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

from sapwood._console import count, progress, say, size, warn
from sapwood._data.prompts import Prompts, fingerprint_of
from sapwood._errors import Refused, Stopped
from sapwood._export.journal import Journal
from sapwood._hashing import digest
from sapwood._inference.engine import Engine
from sapwood._inference.generator import open_engine
from sapwood._kernels.compiling import Compiler
from sapwood._models.files.sources import TensorSource
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.pipeline import Pipeline
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import Plan, SamplingPlan
from sapwood._results.episode_player import EpisodePlayer
from sapwood._results.predictor import BatchPredictor
from sapwood._runtime.stop import StopRequest
from sapwood._runtime.world import World
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._training.round_engines import RoundEngines

_BATCHES_IN_A_WAVE = 4  # enough that finished rows usually have others to make way for


def fill_journal(
    journal: Journal,
    prompts: Prompts,
    total: int,
    generation: GenerationSetup,
    inference: InferenceSetup,
    world: World,
    player: EpisodePlayer | None,
) -> None:
    """Loads the model, and predicts for each of the `total` rows that the journal lacks. Every rank calls it.

    A row's entry is its prompt's fingerprint and its outcome. Raises `Stopped` if any rank is signalled to stop.
    """
    shards = _choose_shards(inference, world.size)
    plan = inference.sampling(shards)
    weights = world.rank0_first(lambda: initial_weights(inference.spec))
    rows_done = world.run_on_rank0(lambda: _open_journal(journal, prompts, generation, inference, player))
    if rows_done:
        say(f"Going on after {count(rows_done, 'row')}.")

    use_engine = _load_model(inference, weights, plan, world, shards)
    rows_per_rank = max(_BATCHES_IN_A_WAVE * plan.rows // generation.params.samples, 1)
    wave_size = world.size * rows_per_rank
    remaining = islice(enumerate(prompts.rows()), rows_done, None)
    with progress("Predicting", total, rows_done) as show, StopRequest(is_announced=False) as stop:
        while True:
            with world.sync_errors():
                wave = list(islice(remaining, wave_size))
            if not wave:
                return

            local_prompts = {number: prompts.prompt(row) for number, row in wave[world.rank :: world.size]}
            on_progress = partial(_show_progress, show, rows_done, world.size)
            with use_engine() as engine:
                predictor = BatchPredictor(prompts, generation, generation.generator(engine), stop, player)
                outcomes = predictor.predict(local_prompts, on_progress)
            local_entries = None  # if this rank was stopped before it finished
            if outcomes is not None:
                fingerprints = map(fingerprint_of, local_prompts.values())
                local_entries = list(zip(fingerprints, outcomes, strict=True))

            gathered = world.all_gather_object((local_entries, stop.signal))
            entries_by_rank, signals = zip(*gathered, strict=True)
            if None not in entries_by_rank:
                entries = [entries_by_rank[index % world.size][index // world.size] for index in range(len(wave))]
                world.run_on_rank0(partial(journal.add, entries))
                rows_done += len(wave)
            if stopped_by := max(signals):
                name = signal.Signals(stopped_by).name
                message = f"Stopped by {name} after {count(rows_done, 'row')}. Run the same command to go on."
                raise Stopped(message, stopped_by)


def _show_progress(show: Callable[[int], None], rows_before_wave: int, ranks: int, local_rows_done: float) -> None:
    """Shows the progress of all ranks, on the assumption that each is as far into the wave as this one."""
    show(rows_before_wave + int(local_rows_done * ranks))


def _open_journal(
    journal: Journal,
    prompts: Prompts,
    generation: GenerationSetup,
    inference: InferenceSetup,
    player: EpisodePlayer | None,
) -> int:
    """Starts or resumes the journal, and returns how many rows are done.

    The prompts of those rows are compared with the journal's, since a transform or an image may have changed.
    """
    rows = prompts.rows()

    def has_same_prompts(entries: list[Any]) -> bool:
        if not prompts.transform and not prompts.template.images:
            return True
        current = [fingerprint_of(prompts.prompt(row)) for row in islice(rows, len(entries))]
        recorded = [fingerprint for fingerprint, _ in entries]
        return current == recorded

    identity = _work_identity(inference.files, prompts, generation, inference.precision)
    if player:
        identity = digest(identity, player.fingerprint)
    return journal.open(identity, has_same_prompts)


def _work_identity(files: ModelFiles, prompts: Prompts, generation: GenerationSetup, precision: str) -> str:
    """Returns a digest of all that decides the replies. A journal with another digest is started again."""
    model = (
        files.base.fingerprint(with_weights=True),
        files.template.fingerprint,
        files.template.tokenizer.fingerprint,
    )
    part_identities = [part.identity for part in prompts.parts]
    rows: tuple[object, ...] = (part_identities, prompts.columns, prompts.ignored)
    if files.images:
        rows += (files.images.fingerprint,)
    rows += (bool(prompts.transform),)
    sampling_settings = files.config.sampling.model_dump(exclude={"batch", "speculate"})
    sampling = (sampling_settings, files.config.seed, generation.max_new_tokens())
    return digest(model, precision, rows, sampling, generation.choices)


def _choose_shards(inference: InferenceSetup, ranks: int) -> int:
    """Returns over how many devices the weights are sharded: 1 if the whole model fits on each, or else all."""
    if inference.files.config.memory.limit == "none":
        return 1
    for shards in (1, ranks):
        if inference.sampling(shards).total_bytes <= inference.room(shards):
            return shards
    raise Refused(
        f"The weights take {size(inference.weight_bytes)}, and with a cache don't fit {count(ranks, 'device')} of "
        f"{size(inference.limit)}. Use more devices, or try all the same with memory.limit=none."
    )


def _load_model(
    inference: InferenceSetup, weights: TensorSource, plan: SamplingPlan, world: World, shards: int
) -> Callable[[], AbstractContextManager[Engine]]:
    """Loads the weights. Returns a function that opens a context for a wave, in which this rank has an empty engine."""
    if shards == 1:
        with world.sync_errors():
            engine = open_engine(inference.load(weights, world.device), plan)
        return partial(_cleared, engine)
    say(f"The model is too large for one device, so its weights are sharded over {shards}, which is slow.")
    sharded_plan = Plan(ParallelDims(shards=shards), inference.precision, 0, grouped_experts=inference.groups_experts)
    pipeline = Pipeline.build(inference.spec, weights, sharded_plan, Mesh(world, sharded_plan.layout), Compiler(warn))
    return partial(RoundEngines(inference.spec, pipeline).open, plan)


def _cleared(engine: Engine) -> AbstractContextManager[Engine]:
    """Empties an engine's cache, so that a wave makes the same passes whether or not others came before it."""
    engine.clear()
    return nullcontext(engine)
