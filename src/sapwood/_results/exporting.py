"""Finds the weights to export from a run, and exports them into the cache for as long as a command uses them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sapwood._config.earlier_runs import is_same_place
from sapwood._config.load import load
from sapwood._config.schema import Config
from sapwood._errors import Refused, SapwoodError
from sapwood._export.folders import exporting
from sapwood._results.scratch import scratch_in_cache
from sapwood._results.weights import Step, check_base, resolve_step, trained_weights
from sapwood._results.writing import Exporter
from sapwood._runs.run import Run
from sapwood._setup.model_setup import model_of_run


def exporter_for(config: Config, folder: Path, format: str, step: Step) -> Exporter:
    """Returns what writes the result of the run in `folder`, or its checkpoint of `step`."""
    run = Run(folder)
    setup = model_of_run(config, run)
    if config.lora and format != "peft":  # the adapter will be merged into the base
        check_base(setup, run)
    trained, trained_step = trained_weights(setup, run, resolve_step(step, run))
    return Exporter(setup, trained, run, trained_step, format)


@contextmanager
def explaining_write_errors(to: Path) -> Iterator[None]:
    """Turns a failure to write an export, such as a full disk, into a line that names its place."""
    try:
        yield
    except OSError as error:
        raise SapwoodError(f"Can't write {to}: {error.strerror}.") from None


@contextmanager
def export_if_needed(config: Config, folder: Path | None, step: Step) -> Iterator[Path | None]:
    """Yields a temporary export of a run, for a command to load as its model, or None if it needs none.

    An export is needed for the checkpoint of a `step`, for another `export.dtype` than the run's, and for an adapter
    that was trained on a quantized base or with `qat`, and not merged. It is removed when the block ends.
    """
    if not folder or not is_same_place(config.model, folder):
        if step is not None:
            raise Refused("--step takes one of a run's checkpoints, so name the run's folder, and no other model.")
        yield None
        return
    run_config = load([folder])
    needs_merging = run_config.weight_quantization != "none" and not run_config.export.merge
    if step is None and config.export.dtype == run_config.export.dtype and not needs_merging:
        yield None
        return

    format = "hf" if run_config.export.merge or needs_merging else "peft"
    settings = run_config.export.model_copy(update={"dtype": config.export.dtype})
    export_config = run_config.model_copy(update={"export": settings, "trust_remote_code": config.trust_remote_code})
    with scratch_in_cache(config) as scratch:
        exported = scratch / "model"
        exporter = exporter_for(export_config, folder, format, step)
        with explaining_write_errors(exported), exporting(exported) as draft:
            exporter.write_folder(draft)
        yield exported
