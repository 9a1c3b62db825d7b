"""Sends an export to the Hugging Face hub or an object store. Neither is written to if it already holds something."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sapwood import _files, _remote
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._export.public_names import public_name
from sapwood._export.text_files import edit_json
from sapwood._models.files.pretrained import ADAPTER_CONFIG


def uploader(url: str, is_public: bool) -> Callable[[Path], str]:
    """Returns a function that uploads a folder to `url` and returns the folder's new address.

    The destination is checked now, before the export is made.
    """
    if url.startswith("hf://"):
        from huggingface_hub import HfApi

        name = url.removeprefix("hf://").strip("/")
        hub = HfApi()
        _check_repository(hub, name, is_public)
        return partial(_upload_to_hub, hub, name, is_public)

    store, path = _remote.file_system_of(url)
    with _reraising_as(Refused, f"{url} can't be read"):
        if _remote.promptly(lambda: store.find(path)):
            raise Refused(f"{url} already holds something. Name a new place with --to.")
    return partial(_upload_to_store, store, path, url)


@contextmanager
def _reraising_as(error_type: type[SapwoodError], message: str) -> Iterator[None]:
    """Turns a library's error into an `error_type` that starts with `message`. Sapwood's errors pass through."""
    try:
        yield
    except SapwoodError:
        raise
    except Exception as error:  # each store has errors of its own
        raise error_type(f"{message}: {first_line(error)}") from None


def _check_repository(hub: Any, name: str, is_public: bool) -> None:
    """Refuses a repository that already has files, or that isn't public or private as was asked."""
    with _reraising_as(Refused, f"Can't upload {name}, for which `hf auth login` or HF_TOKEN has to give a token"):
        user = hub.whoami()["name"]
        repo_id = name if "/" in name else f"{user}/{name}"
        if not hub.repo_exists(repo_id):
            return
        info = hub.model_info(repo_id)
    file_names = {file.rfilename for file in info.siblings or ()}
    if file_names - {".gitattributes"}:
        raise Refused(f"{repo_id} already holds something on the hub. Name a new model with --to.")
    if bool(info.private) == is_public:
        state_and_advice = "private. Leave out" if is_public else "public. Add"
        raise Refused(f"{repo_id} is {state_and_advice} --public, or name a new model.")


def _hide_base_path(folder: Path, keeps_urls: bool) -> None:
    """Takes the folders out of an adapter's name for its base, which would only tell where the user keeps things."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    base = _files.read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"]
    if not (keeps_urls and _remote.is_url(base)):
        edit_json(folder / ADAPTER_CONFIG, base_model_name_or_path=public_name(base))


def _upload_to_hub(hub: Any, name: str, is_public: bool, folder: Path) -> str:
    """Uploads the folder in one commit, and returns the repository's URL."""
    from huggingface_hub import CommitOperationAdd

    _hide_base_path(folder, keeps_urls=False)
    with _reraising_as(SapwoodError, f"Can't upload {name}"):
        repo_url = hub.create_repo(name, private=not is_public, exist_ok=True)
        operations = [CommitOperationAdd(file.as_posix(), folder / file) for file in _files.files_in(folder)]
        hub.create_commit(repo_url.repo_id, operations, commit_message="Add the model")
    return str(repo_url)


def _upload_to_store(store: Any, path: str, url: str, folder: Path) -> str:
    """Uploads the folder and returns `url`. The config goes last, so that nothing takes half an upload for a model."""
    _hide_base_path(folder, keeps_urls=True)
    with _reraising_as(SapwoodError, f"Can't write {url}"):
        files = sorted(_files.files_in(folder), key=lambda file: file.name in ("config.json", "adapter_config.json"))
        for file in files:
            store.put(str(folder / file), f"{path}/{file.as_posix()}")
    return url
