"""`sapwood export`, and the result that `train` leaves."""

from pathlib import Path

from sapwood import _files
from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._errors import Refused, did_you_mean
from sapwood._model.base import Base
from sapwood._model.build import first_weights, outline
from sapwood._model.weights import Merged, Stored, Weights, is_adapter, shapes_of
from sapwood._results.export import export_dtype, write_adapter, write_model

_FORMATS = ("hf", "peft")


def export(config: Config, run: Path, format: str, to: Path) -> Path:
    if format not in _FORMATS:
        raise Refused(f'The format "{format}"{did_you_mean(format, _FORMATS)} isn\'t one of {", ".join(_FORMATS)}.')
    if format == "peft" and not config.lora:
        raise Refused(f"{run} trained all weights, so it has no adapter. Use --format hf.")
    if to.exists() and (to.is_file() or any(to.iterdir())):
        raise Refused(f"{to} already holds something. Name a new place with --to.")
    result = run / ("adapter" if config.lora else "model")
    write(Job(config), Stored(Base(str(result), result).weight_files()), format, to.absolute())
    return to


def write(job: Job, trained: Weights, format: str, folder: Path) -> None:
    config = job.config
    with _files.drafting(folder) as draft:
        if config.lora and format == "peft":
            write_adapter(draft, job.origin, trained, config.lora)
            return
        model = outline(job.base, config.lora)
        if config.lora:
            trained = Merged(first_weights(model, job.base, config.init, config.seed), trained, config.lora.scale)
        names = [name for name in shapes_of(model) if not is_adapter(name)]
        write_model(draft, job.origin, trained, names, export_dtype(job.base, config.export.dtype))


def write_result(job: Job, trained: Weights, run: Path) -> None:
    if job.config.lora:
        write(job, trained, "peft", run / "adapter")
    if job.config.export.merge:
        write(job, trained, "hf", run / "model")
