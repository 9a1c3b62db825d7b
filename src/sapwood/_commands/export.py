"""`sapwood export`, and the result that `train` leaves."""

from pathlib import Path

from sapwood import _files
from sapwood._commands.job import Job
from sapwood._config.load import load
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._errors import Refused, SapwoodError, did_you_mean
from sapwood._model.adapters import Merged
from sapwood._model.base import Base
from sapwood._model.build import as_stored, base_shapes, merging, outline, renames_weights
from sapwood._model.foreign import Foreign
from sapwood._model.formats import as_rounded_by_nf4
from sapwood._model.weights import Held, Layered, Stored, Weights
from sapwood._results.export import export_dtype, write_adapter, write_model
from sapwood._training.checkpoint import Checkpoint
from sapwood._training.resume import checkpoints_at
from sapwood._training.run import Run

_FORMATS = ("hf", "peft")


def export(config: Config, folder: Path, format: str, to: Path, step: int | None) -> Path:
    if format not in _FORMATS:
        raise Refused(f'The format "{format}"{did_you_mean(format, _FORMATS)} isn\'t one of {", ".join(_FORMATS)}.')
    if format == "peft" and not config.lora:
        raise Refused(f"{folder} trained all weights, so it has no adapter. Use --format hf.")
    if to.exists() and (to.is_file() or any(to.iterdir())):
        raise Refused(f"{to} already holds something. Name a new place with --to.")
    if config.lora != load([folder]).lora:
        raise Refused("lora can't be changed once a run is trained.")
    run = Run(folder)
    job = Job(config, run.record().get("revisions"))
    if (
        config.lora
        and format != "peft"
        and job.base.fingerprint(config.init == "pretrained") != run.record()["identity"]["base"]
    ):
        raise Refused(f"{config.model} is no longer the model that {folder} was trained from, so they can't be merged.")
    try:
        write(job, _trained(run, step, "adapter" if config.lora else "model"), format, to.absolute())
    except OSError as error:
        raise SapwoodError(f"Can't write {to}: {error.strerror}.") from None
    return to


def _trained(run: Run, step: int | None, result: str) -> Weights:
    """From a checkpoint if there is one, since `model/` may have been rounded to a smaller type."""
    record = run.record()
    if step is None and record.get("finished"):
        step = record["result_step"]
        if not run.checkpoint(step).exists():
            return Stored(Base(result, run.folder / result).weight_files())
    elif step is None and run.checkpoints():
        say(f"The run hasn't finished, so this is its newest checkpoint, {run.checkpoints()[0].name}.")
    found = checkpoints_at(str(run.folder if step is None else run.checkpoint(step)))
    checkpoint = Checkpoint(found[0])
    if damage := checkpoint.damage():
        raise Refused(f"{found[0]} is damaged: {damage}. Choose another with --step.")
    return checkpoint.weights


def write(job: Job, trained: Weights, format: str, folder: Path) -> None:
    config = job.config
    model = outline(job.base, config.lora)
    with _files.drafting(folder) as draft:
        if config.lora and format == "peft":
            write_adapter(draft, job.origin, trained, config.lora, model)
            return
        names = list(base_shapes(model))
        if config.lora:
            base = job.first_weights(model)
            base = as_rounded_by_nf4(model, base) if config.is_quantized else base
            trained = Merged(base, trained, merging(model, job.base, config.lora))
        elif not trained.shapes.keys() >= set(names):  # a transformers class may save buffers too
            trained = Layered(trained, job.first_weights(model))
        if isinstance(model, Foreign) and renames_weights(model.inner):
            trained = Held(as_stored(model.inner, {name: trained.read(name) for name in names}))
            names = list(trained.shapes)
        write_model(draft, job.origin, trained, names, export_dtype(job.base, config.export.dtype))


def write_result(job: Job, trained: Weights, run: Path) -> None:
    if job.config.lora:
        write(job, trained, "peft", run / "adapter")
    if job.config.export.merge:
        write(job, trained, "hf", run / "model")
    else:
        _files.remove(run / "model")  # from when the run was shorter
