"""Downloads a hub model's files into the Hugging Face cache, or finds them there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from sapwood._errors import Refused, first_line

_DOWNLOADS_AT_A_TIME = 8


def download(name: str, revision: str | None, patterns: Sequence[str], or_cached: Sequence[str] = ()) -> Path | None:
    """Downloads the files that match `patterns`, and returns their folder, or None if no file matches.

    If the hub doesn't answer, a folder in the cache that holds any of the files in `or_cached` is returned instead.
    """
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return _fetch(name, revision, patterns)
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated: accept its terms on its hub page, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Refused(f"{name} is neither a folder nor a hub model that you can see. Check the spelling.") from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{name} has no branch, tag or commit named {revision}.") from None
    except Exception as error:  # the hub's HTTP library has errors of its own, as for a proxy's refusal
        for file in or_cached:
            cached = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
        cause = first_line(error.__cause__ or error)[:120]
        raise Refused(f"{name} is neither a folder nor in the cache, and the hub didn't give it ({cause}).") from None


def _fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path | None:
    """Downloads file by file, as transformers does: `snapshot_download` needs a listing that some mirrors lack."""
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    info = model_info(name, revision=revision, timeout=30)
    repo_files = [sibling.rfilename for sibling in info.siblings or ()]

    def fetch_file(file: str) -> str:
        """Asks the hub about a file only if the cache lacks it at the commit that `revision` now names."""
        cached = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str) and info.sha in Path(cached).parts:
            return cached
        return hf_hub_download(name, file, revision=revision)

    files = [file for file in repo_files if any(fnmatch(file, pattern) for pattern in patterns)]
    with ThreadPoolExecutor(_DOWNLOADS_AT_A_TIME) as pool:
        paths = list(pool.map(fetch_file, files))
    if not files:
        return None
    depth = files[0].count("/")  # the file may lie in a subfolder of the model's
    return Path(paths[0]).parents[depth]
