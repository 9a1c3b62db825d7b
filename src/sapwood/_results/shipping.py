"""Makes the export that `sapwood export` asks for."""

from importlib.util import find_spec
from pathlib import Path

from sapwood._config.load import load
from sapwood._config.schema import Config
from sapwood._errors import Refused, did_you_mean
from sapwood._export.folders import exporting, refuse_unless_free
from sapwood._export.quantizations import QUANTIZATIONS, quantizations_to_try
from sapwood._results.exporting import explaining_write_errors, exporter_for
from sapwood._results.weights import Step
from sapwood._results.writing import GGUF_NAME, exporting_gguf_file


def export_run(config: Config, folder: Path, format: str, to: Path, step: Step, quantize: str | None) -> Path:
    """Writes the result of the run in `folder`, or its checkpoint of `step`, at `to`. Returns `to`."""
    format = format.lower()
    _check_request(config, folder, format, to)
    quantize = quantizations_to_try(format, quantize.lower() if quantize else None)[0]
    exporter = exporter_for(config, folder, format, step)
    is_one_file = to.suffix.lower() == ".gguf"
    with explaining_write_errors(to), exporting_gguf_file(to) if is_one_file else exporting(to) as draft:
        exporter.write(draft, quantize, to.name if is_one_file else GGUF_NAME)
        exporter.write_card(draft, quantize)
    return to


def _check_request(config: Config, folder: Path, format: str, to: Path) -> None:
    """Refuses an export whose format, place or settings don't suit the run or each other."""
    formats = sorted(QUANTIZATIONS)
    if format not in formats:
        raise Refused(f'The format "{format}"{did_you_mean(format, formats)} isn\'t one of hf, peft, gguf.')
    if format == "peft" and not config.lora:
        raise Refused(f"{folder} trained all weights, so it has no adapter. Use --format hf.")
    if format == "gguf" and not find_spec("gguf"):
        raise Refused("GGUF needs an extra: pip install 'sapwood[gguf]'")
    refuse_unless_free(to)
    if to.suffix.lower() == ".gguf" and format != "gguf":
        raise Refused(f"{to} would be a folder in the format {format}. Add --format gguf, or name it otherwise.")
    if config.lora != load([folder]).lora:
        raise Refused("lora can't be changed once a run is trained.")
