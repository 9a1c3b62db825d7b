"""The base model's files: from a hub name, a folder, an adapter or an earlier run."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._errors import Refused, did_you_mean, first_line

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
ADAPTER_CONFIG = "adapter_config.json"
_SAMPLES, _SAMPLE_BYTES = 4096, 2**14
_SMALL_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json", ADAPTER_CONFIG)


@dataclass(frozen=True)
class Base:
    name: str  # what loads it again: a hub name or an absolute path
    folder: Path
    revision: str | None = None  # the commit, for a hub model
    adapter: "Base | None" = None  # a PEFT folder that belongs on top
    changes: dict[str, Any] = field(default_factory=dict)  # to config.json

    def changed(self, changes: dict[str, Any]) -> "Base":
        return replace(self, changes=self.changes | changes)

    def fingerprint(self, with_weights: bool) -> str:
        """Of its content, wherever it lies. A large file is sampled: reading it whole at every start is too slow."""
        content = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for file in (
            [*self.weight_files(), *(self.adapter.weight_files() if self.adapter else ())] if with_weights else ()
        ):
            size = file.stat().st_size
            with file.open("rb") as weights:
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    weights.seek(start)
                    content.update(weights.read(_SAMPLE_BYTES))
        return content.hexdigest()[:32]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json as it is written, with the changes."""
        try:
            return dict(_files.read_json(self.folder / "config.json")) | self.changes
        except FileNotFoundError:
            raise Refused(f"{self.name} has no config.json, so it isn't a Hugging Face model.") from None
        except (ValueError, TypeError) as error:
            raise Refused(f"{self.name}'s config.json can't be read: {first_line(error)}") from None

    @cached_property
    def config(self) -> Any:
        """transformers' reading of it, with the family's defaults."""
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**copy.deepcopy(self.settings))
        except Exception as error:  # each family validates in its own way
            raise Refused(f"{self.name}'s config.json can't be used: {first_line(error)[:200]}") from None

    @property
    def context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter.folder if self.adapter and has_tokenizer(self.adapter.folder) else self.folder

    def weight_files(self) -> list[Path]:
        """Downloads them, if they aren't here yet."""
        index = self.folder / "model.safetensors.index.json"
        if (self.folder / ADAPTER_CONFIG).exists():
            names = ["adapter_model.safetensors"]
        else:
            names = (
                sorted(set(_files.read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
            )
        if self.revision and not all((self.folder / name).exists() for name in names):
            _download(self.name, self.revision, names)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise Refused(f"{self.name} has no {missing[0]}. Weights must be safetensors; init=random needs none.")
        return [self.folder / name for name in names]


def find_base(name: str, revision: str | None = None) -> Base:
    """Fetches everything but the weights."""
    found = _find(name, revision)
    if not (found.folder / ADAPTER_CONFIG).exists():
        return found
    needs = _files.read_json(found.folder / ADAPTER_CONFIG)
    if not needs.get("base_model_name_or_path"):
        raise Refused(f"{name} is an adapter that doesn't name its base model in {ADAPTER_CONFIG}.")
    return replace(_find(needs["base_model_name_or_path"], needs.get("revision")), adapter=found)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):
        raise Refused(f"{folder} has no tokenizer. Name one with tokenizer=...")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise Refused(f"The tokenizer in {folder} can't be loaded: {first_line(error)[:200]}") from None


def _find(name: str, revision: str | None) -> Base:
    path = Path(name).expanduser().absolute()
    if (path / "config.yaml").exists() and not (path / "config.json").exists():
        results = [path / part for part in ("model", "adapter") if (path / part).is_dir()]
        if not results:
            raise Refused(f"The run {name} has no result yet. Finish it with: sapwood train {name}")
        path = results[0]
    if path.is_dir():
        return Base(str(path), path)
    if path.exists():
        raise Refused(f"{name} is a file. Name the model's folder, which holds config.json and safetensors weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir()):
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise Refused(f"There is no folder {name}{did_you_mean(path.name, beside)}.")
    folder = _download(name, revision, [*_SMALL_FILES, *TOKENIZER_FILES])
    return Base(name, folder, folder.name)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated: accept its terms on its hub page, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Refused(f"{name} is neither a folder nor a hub model that you can see. Check the spelling.") from None
    except (OSError, errors.HfHubHTTPError) as error:
        cause = first_line(error.__cause__ or error)[:120]
        raise Refused(f"{name} is neither a folder nor in the cache, and the hub didn't give it ({cause}).") from None
