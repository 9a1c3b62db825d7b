"""Puts an export in its place. Only files that Sapwood writes are ever replaced or removed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from sapwood import _files
from sapwood._models.pretrained import ADAPTER_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES

_OURS = (
    *(*TOKENIZER_FILES, *PROCESSOR_FILES, ADAPTER_CONFIG, "config.json", "generation_config.json", "README.md"),
    *("adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
)


def _is_ours(relative: PurePath) -> bool:
    return any(relative.match(name) and len(relative.parts) == name.count("/") + 1 for name in _OURS)


@contextmanager
def exporting(folder: Path) -> Iterator[Path]:
    """Yields an empty draft, whose files are the folder's if the block ends well."""
    folder = folder.resolve()
    if folder.is_dir() and not any(folder.iterdir()):  # someone made it, and may stand in it, so it stays
        with tempfile.TemporaryDirectory(".partial", ".", folder) as name:
            yield Path(name)
            for path in Path(name).iterdir():
                path.rename(folder / path.name)
        return
    with _files.drafting(folder) as draft:
        yield draft
        for relative in _files.files_in(folder):
            if not _is_ours(relative) and not (draft / relative).exists():
                _files.link_or_copy(folder / relative, draft / relative)


def remove_export(folder: Path) -> None:
    for relative in filter(_is_ours, _files.files_in(folder)):
        (folder / relative).unlink()
    for empty in folder / "additional_chat_templates", folder:
        with suppress(OSError):
            empty.rmdir()
