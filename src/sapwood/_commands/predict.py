"""`sapwood predict`: writes a reply for each row of a file. Run again after an interruption, it goes on."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sapwood import _files, _locks
from sapwood._config.data import Source
from sapwood._config.schema import Config
from sapwood._data.prompts import Prompts
from sapwood._data.read.sources import parts_of
from sapwood._errors import Refused
from sapwood._export.journal import Journal
from sapwood._export.predictions import check_target, write_predictions
from sapwood._hashing import digest
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware
from sapwood._process import command_settings
from sapwood._results.episode_player import EpisodePlayer
from sapwood._results.exporting import export_if_needed
from sapwood._results.prediction_waves import fill_journal
from sapwood._results.predictor import check_and_count_rows, make_prompts
from sapwood._results.weights import Step
from sapwood._runtime.world import World
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.ranks import Result, on_every_device


@command_settings()
def predict(
    config: Config,
    run: str | None,
    source: str,
    to: str,
    step: Step = None,
    plays_episodes: bool = False,
    result: str | None = None,
) -> Result:
    """Writes each row of `source`, with its reply, in the new file `to`. Returns counts of what was written.

    Ranks that it starts call it again, with the path of the export of `step` as `result`, so that it is made once.
    """
    _locks.remove_abandoned_scratch(_files.cache_folder(config.data.cache))
    target = _files.path_of(to)
    check_target(target)
    run_folder = Path(run) if run else None
    with export_if_needed(config, run_folder, step) as exported:
        if not exported and result:
            exported = Path(result)
        work = partial(_on_this_rank, config, run_folder, exported, source, target, plays_episodes)
        result_for_ranks = str(exported) if exported else None
        arguments = {"run": run, "source": source, "to": to, "plays_episodes": plays_episodes}
        return on_every_device("predict", config, work, result=result_for_ranks, **arguments)


def _on_this_rank(
    config: Config,
    run: Path | None,
    exported: Path | None,
    source: str,
    to: Path,
    plays_episodes: bool,
    world: World,
    hardware: Hardware,
    layout: ParallelDims,
) -> Result:
    """Does one rank's part of `predict`. The first rank holds a lock on `to`, and writes it from the journal.

    The journal is a hidden file of the replies so far, from which an interrupted command goes on.
    """
    files = world.rank0_first(lambda: ModelFiles.of_result(config, run, exported))
    generation = world.rank0_first(lambda: GenerationSetup(files))
    player = world.rank0_first(lambda: EpisodePlayer(files, generation)) if plays_episodes else None

    def open_source() -> Prompts:
        parts = parts_of(Source(path=source), "eval", config.data)
        return make_prompts(parts, files, generation, plays_episodes)

    prompts = world.rank0_first(open_source)
    source_digest = digest([part.identity for part in prompts.parts])
    if len(set(world.all_gather_object(source_digest))) > 1:
        raise Refused(f"The ranks found different rows in {source}. Run the same command again.")

    ranks_sharing_memory = layout.devices if hardware.kind == "cpu" else 1
    inference = InferenceSetup(files, hardware, ranks_sharing_memory)
    journal = Journal(to)
    with ExitStack() as stack:
        draft = world.run_on_rank0(lambda: stack.enter_context(_locks.claimed(to)))
        world.run_on_rank0(lambda: check_target(to))  # again, now that no other command can write it
        total = world.run_on_rank0(lambda: check_and_count_rows(prompts, source, player))
        fill_journal(journal, prompts, total, generation, inference, world, player)
        return world.run_on_rank0(lambda: write_predictions(to, draft, prompts.rows, journal))
