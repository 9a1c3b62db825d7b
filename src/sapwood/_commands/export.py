"""`sapwood export`: writes a run's weights in a format for other software, or uploads them."""

from pathlib import Path

from sapwood._config.schema import Config
from sapwood._export.upload import uploader
from sapwood._process import command_settings
from sapwood._results.exporting import scratch_in_cache
from sapwood._results.shipping import export_run
from sapwood._results.weights import Step


@command_settings()
def export(config: Config, run: Path, format: str, to: Path, step: Step, quantize: str | None) -> Path:
    """Writes a run's result, or the checkpoint of `step`, at `to`."""
    return export_run(config, run, format, to, step, quantize)


@command_settings()
def upload(config: Config, run: Path, format: str, url: str, step: Step, quantize: str | None, public: bool) -> str:
    """Sends a run's result, or the checkpoint of `step`, to the hub or a store. Returns its address."""
    send = uploader(url, public)
    with scratch_in_cache(config) as scratch:
        exported = export_run(config, run, format, scratch / "model", step, quantize)
        return send(exported)
