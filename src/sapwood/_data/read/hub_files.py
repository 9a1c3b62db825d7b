"""Lists the data files of a hub data set at one commit, so that they can be read where they are."""

import dataclasses
from pathlib import PurePosixPath
from typing import Any

from sapwood._config.data import Source
from sapwood._data.read import containers
from sapwood._data.read.stored_files import StoredFile
from sapwood._errors import Unlisted, first_line
from sapwood._remote import file_system_of

_SECONDS_TO_ANSWER = 10
# Any other setting in a data set's card, such as a JSON file's `field`, changes which rows `datasets` makes of a file.
_HARMLESS_SETTINGS = ("name", "version", "description", "data_dir", "data_files", "features", "sep")


def datasets_library(source: Source) -> Any:
    """Returns the `datasets` module, for a source that can only be on the hub."""
    try:
        import datasets
    except ImportError:
        raise Unlisted(
            f"{source.path} isn't on disk. A hub data set needs an extra: pip install 'sapwood[datasets]'"
        ) from None
    return datasets


def files_by_split(source: Source) -> dict[str, list[StoredFile]]:
    """Returns the files that `datasets` would read for each split of a source's subset. It downloads none of them."""
    datasets = datasets_library(source)
    from huggingface_hub import HfApi

    try:
        # This request is made only once, so a machine with no network doesn't wait here for `datasets`' retries.
        commit = HfApi().dataset_info(source.path, revision=source.revision, expand=["sha"], timeout=_SECONDS_TO_ANSWER)
        config = datasets.load_dataset_builder(source.path, source.name, revision=commit.sha).config
        urls_by_split = {str(split): list(urls) for split, urls in config.data_files.items()}
        if not _are_plain_rows(config, [url for urls in urls_by_split.values() for url in urls]):
            raise Unlisted(f"Only the datasets library can read {source.path}, so it can't be streamed.")
        return {split: _described(urls) for split, urls in urls_by_split.items()}
    except Unlisted:
        raise
    except Exception as error:  # of the network, the hub or a data set's card
        raise Unlisted(f"{source.path} isn't on disk, and the hub didn't list it: {first_line(error)}") from None


def _are_plain_rows(config: Any, urls: list[str]) -> bool:
    """Returns whether these files, read one by one, give the rows that `datasets` makes of them."""
    defaults = type(config)()
    settings = {field.name for field in dataclasses.fields(config)}.difference(_HARMLESS_SETTINGS)
    if any(getattr(config, name) != getattr(defaults, name) for name in settings):
        return False
    if type(config).__name__ not in ("ParquetConfig", "JsonConfig", "CsvConfig", "ArrowConfig"):
        return False
    return all(
        url.startswith("hf://datasets/") and containers.suffix_of(url) in containers.ROW_SUFFIXES for url in urls
    )


def _described(urls: list[str]) -> list[StoredFile]:
    """Describes the files at URLs such as `hf://datasets/USER/NAME@COMMIT/PATH`, with a listing of each folder."""
    store, _ = file_system_of("hf://datasets")
    paths = [url.removeprefix("hf://") for url in urls]
    folders = {path.rpartition("/")[0] for path in paths}
    listing = {details["name"]: details for folder in folders for details in store.ls(folder, detail=True)}
    files = []
    for path in paths:
        repository, _, after_at = path.partition("@")
        relative = after_at.partition("/")[2]
        # The name has no commit, so that a file keeps it when another one changes.
        files.append(StoredFile.listed(store, listing[path], f"hf://{repository}/{relative}", PurePosixPath(relative)))
    return files
