"""`sapwood report`. It only reads the runs, so they may still be going."""

import math
import os
from pathlib import Path

import psutil
import torch

from sapwood import _files
from sapwood._checkpoint.run import Run, step_of
from sapwood._commands.export import check_base, trained_weights, whole_weights
from sapwood._commands.job import Job
from sapwood._commands.model_files import inference_dtype_and_device
from sapwood._config.load import flattened, load
from sapwood._config.schema import Config
from sapwood._data import summary
from sapwood._data.examples import Example
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._generation.generator import Generator
from sapwood._models.initial_weights import initial_weights
from sapwood._models.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._report.page import page
from sapwood._report.seen import Answer, Seen

_LONGEST_ANSWER, _OPENING = 64, 32


def report(folders: list[Path], to: Path | None, answers: int) -> Path:
    to = to or folders[0]
    to = to / "report.html" if to.is_dir() else to
    if to.exists() and to.suffix.lower() not in (".html", ".htm"):
        raise Refused(f"{to} already holds something that isn't a page. Name another file with --to.")
    places = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([place.parent for place in places])
    runs = [_seen(Run(place), str(place.relative_to(shared)), answers) for place in places]
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        _files.write_text(to, page(runs, _settings(load(["model=any"]))))
    except OSError as error:
        raise SapwoodError(f"Can't write {to}: {error.strerror}.") from None
    return to


def _settings(config: Config) -> dict[str, object]:
    return dict(flattened(config.model_dump(mode="json", by_alias=True)))


def _seen(run: Run, name: str, wanted: int) -> Seen:
    if not (record := run.record()):
        raise Refused(f"{run.folder} has no run.json, so no run has begun there.")
    config, data, answers = load([run.folder]), record["data"], list[Answer]()
    try:
        job = Job.of_run(config, record)
        if job.data.fingerprint != record["identity"]["data"]:
            raise Refused("the data has changed since the run")
        data = data | summary.details(job.data, job.batches(), config.batch.share_prefixes)
        answers, about = _answers(job, run, wanted) if wanted else ([], "None were asked for.")
    except (SapwoodError, OSError) as error:  # a run that is going on removes its old checkpoints
        about = f"None can be shown: {first_line(error)}"
    steps = list(map(step_of, run.checkpoints()))
    return Seen(name, _settings(config), record, run.metrics(), data, steps, answers, about)


def _answers(job: Job, run: Run, wanted: int) -> tuple[list[Answer], str]:
    """A run that may still be going keeps its device to itself."""
    config = job.config
    check_base(job, run)
    trained, step = trained_weights(job, run, None)
    parameters = sum(map(math.prod, job.spec.base_shapes.values()))
    dtype, device = inference_dtype_and_device(job.files, parameters, "auto" if run.record()["finished"] else "cpu")
    room = psutil.virtual_memory().available
    if device.type in ("cuda", "xpu"):
        room = min(room, 2 * torch.accelerator.get_memory_info()[0])
    if 2.5 * parameters * dtype.itemsize > room:
        raise Refused("the model is too large for the memory that is free.")
    dataset = next(iter(job.data.evals.values()), job.data.train[0][1])
    contexts, expected = zip(*map(_turn, next(dataset.in_order(wanted, wanted))), strict=True)
    asked = config.eval.max_new_tokens
    most = min(_LONGEST_ANSWER if asked == "auto" else asked, max(job.files.base.context - max(map(len, contexts)), 1))

    def replies(weights: TensorSource) -> list[str]:
        return Generator(job.files.base, job.files.template, dtype, device, weights).replies(contexts, most)

    before = replies(initial_weights(ModelSpec(job.files.base), config.init, config.seed))
    after = replies(whole_weights(job, trained))
    decode, end = job.files.template.tokenizer.decode, job.files.template.end_of_turn
    texts = zip(
        map(decode, contexts), (decode(reply).removesuffix(end) for reply in expected), before, after, strict=True
    )
    source = "held-out" if job.data.evals else "training"
    return [Answer(*one) for one in texts], f"Greedy, on {source} examples, at steps 0 and {step:,}, to {most} tokens."


def _turn(example: Example) -> tuple[list[int], list[int]]:
    """Plain text is continued from its opening."""
    tokens = example.sequences()[0][0].tolist()
    cut = min(_OPENING, len(tokens) // 2)
    return example.last_reply() or (tokens[:cut], tokens[cut : cut + _LONGEST_ANSWER])
