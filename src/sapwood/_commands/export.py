"""`sapwood export`: writes a run's weights in a format for other software, or uploads them."""

from pathlib import Path
from typing import Any

from sapwood._config.schema import Config
from sapwood._export.upload import uploader
from sapwood._process import command_settings
from sapwood._results.exporting import scratch_in_cache
from sapwood._results.shipping import ExportRequest, Shipped, export_run


class _Result:
    """Gives a path or an address what `export --json` prints, both as attributes and under keys."""

    quantize: str | None = None
    proof: dict[str, Any] | None = None

    def describing(self, shipped: Shipped) -> Any:
        self.quantize = shipped.quantize
        self.proof = shipped.proof.as_json() if shipped.proof else None
        return self

    def as_json(self) -> dict[str, Any]:
        return {"path": str(self), "quantize": self.quantize, "proof": self.proof}


class ExportedPath(_Result, type(Path())):  # type: ignore[misc]
    """The `Path` of an export, with its `quantize` and its `proof`."""

    __iter__ = None  # or `__getitem__` would make it pass for a sequence

    def __getitem__(self, key: str) -> Any:
        return self.as_json()[key]


class ExportedAddress(_Result, str):
    """The address of an uploaded export, with its `quantize` and its `proof`."""

    def __getitem__(self, key: Any) -> Any:
        return self.as_json()[key] if isinstance(key, str) else super().__getitem__(key)


@command_settings()
def export(config: Config, run: Path, request: ExportRequest, to: Path) -> ExportedPath:
    """Writes a run's result, or one of its checkpoints, at `to`."""
    return ExportedPath(to).describing(export_run(config, run, request, to))


@command_settings()
def upload(config: Config, run: Path, request: ExportRequest, url: str, public: bool) -> ExportedAddress:
    """Sends a run's result, or one of its checkpoints, to the hub or a store."""
    send = uploader(url, public)
    with scratch_in_cache(config) as scratch:
        shipped = export_run(config, run, request, scratch / "model")
        return ExportedAddress(send(scratch / "model")).describing(shipped)
