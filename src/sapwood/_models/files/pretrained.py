"""Finds the base model's files from a hub name, a folder, an adapter or an earlier run, and reads its config."""

import hashlib
import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any

from sapwood import _files
from sapwood._config.earlier_runs import KEPT_BASE
from sapwood._errors import Refused, did_you_mean, first_line, nearest_run
from sapwood._models.files import hub, mistral
from sapwood._models.files.quantized import format_of
from sapwood._models.files.sources import SafetensorsSource
from sapwood._models.files.tokens import has_tokenizer
from sapwood._remote import fetched, is_url

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "*.tiktoken",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
ADAPTER_CONFIG = "adapter_config.json"
_FINGERPRINT_SAMPLES = 4096  # at most about this many from each weight file
_BYTES_PER_SAMPLE = 2**14
_CONFIG_FILES = ("config.json", ADAPTER_CONFIG, mistral.PARAMS)
_SMALL_FILES = (*_CONFIG_FILES, "generation_config.json", "model.safetensors.index.json")
_GGUF_ADVICE = "in GGUF, which is for running models. Name the Hugging Face model that it was made from."
# The tuned families that the oldest transformers which Sapwood allows doesn't have.
NEWER_MODEL_TYPES = ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "lfm3")
NOWHERE = Path(os.devnull)  # the folder of a model that is only an architecture
_DEFAULT_CONTEXT = 2048  # for a model whose config sets no limit


@dataclass(frozen=True)
class PretrainedModel:
    """A model as it is published, with the run's changes to its config. Weights are fetched only when asked for."""

    name: str  # what loads it again: a hub name, a store's URL or an absolute path
    folder: Path
    revision: str | None = None  # the commit, for a hub model
    adapter: "PretrainedModel | None" = None  # a PEFT folder that belongs on top
    changes: dict[str, Any] = field(default_factory=dict)  # the run's changes to config.json
    spellings: dict[int, list[int]] = field(default_factory=dict)  # new tokens' ids, and the ids that spelled them
    length: int | None = None  # the run's `data.max_length`, for the kinds of RoPE that depend on it
    runs_code: bool = False  # transformers' `trust_remote_code`
    unties: bool = False  # the head is untied from the embedding, though config.json ties them
    must_tie: bool = False  # the head is tied if config.json says so, whatever the files hold
    keeps_class: bool = False  # it runs as its transformers class, even if the tuned decoder has its family
    is_plain_transformers: bool = False  # that class has adapters on its linear layers alone, and on all of them
    _fetched: list[Path] = field(default_factory=list, repr=False, compare=False)  # filled once a URL's weights are in

    @property
    def uses_remote_code(self) -> bool:
        """Whether the model's class comes from code that is published with it, and not from transformers."""
        return self.runs_code and "AutoModelForCausalLM" in self.settings.get("auto_map", {})

    @property
    def new_rows(self) -> range:
        """The rows of the embedding that belong to new tokens."""
        if not self.spellings:
            return range(0)
        return range(min(self.spellings), max(self.spellings) + 1)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the model's scoring head, or none if it has no such head. A reward model has one label."""
        architectures = self.settings.get("architectures") or ()
        if not any(str(name).endswith("ForSequenceClassification") for name in architectures):
            return ()
        return tuple(label for _, label in sorted(self.config.id2label.items()))

    def with_score_head(self, labels: tuple[str, ...], padding: int | None) -> "PretrainedModel":
        """Returns the model as a sequence classifier with these labels, whose pad token has the id `padding`."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as classes

        model_type = self.config.model_type
        if model_type not in classes:
            raise Refused(f"transformers has no sequence classifier for {model_type}, so nothing could load one.")
        changes = {
            "architectures": [classes[model_type]],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
        }
        return self.changed(changes).with_text_changed({"pad_token_id": padding})

    @property
    def is_mistral_format(self) -> bool:
        """Whether the folder has Mistral's params.json in place of config.json."""
        return not (self.folder / "config.json").exists() and (self.folder / mistral.PARAMS).exists()

    def changed(self, changes: dict[str, Any]) -> "PretrainedModel":
        """Returns the model with further changes to its config.json."""
        return replace(self, changes=self.changes | changes)

    def with_text_changed(self, changes: dict[str, Any]) -> "PretrainedModel":
        """Returns the model with changes to its language model's config, which in a multimodal model is nested."""
        if self._is_flat:
            return self.changed(changes)
        return self.changed({"text_config": self.text_settings | changes})

    @property
    def text_settings(self) -> dict[str, Any]:
        """The part of `settings` that describes the language model."""
        if self._is_flat:
            return self.settings
        return self.settings.get("text_config") or {}

    @property
    def _is_flat(self) -> bool:
        """Whether the language model's settings are at the top of config.json, as they are in Qwen2.5-VL's too."""
        if self.text_config is self.config:
            return True
        return not self.settings.get("text_config") and "num_attention_heads" in self.settings

    def fingerprint(self, with_weights: bool) -> str:
        """Returns a hash of the model's config and, if asked, its weights. Where the files lie makes no difference.

        A large file is sampled, because reading it whole at every start is too slow. Runs store this hash and compare
        it later, so what goes into it must not change.
        """
        content = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        if with_weights:
            models = [self, self.adapter] if self.adapter else [self]
            for model in models:
                for file in model.weight_files():
                    size = file.stat().st_size
                    stride = max(size // _FINGERPRINT_SAMPLES, _BYTES_PER_SAMPLE)
                    with file.open("rb") as weights:
                        for start in range(0, size, stride):
                            weights.seek(start)
                            content.update(weights.read(_BYTES_PER_SAMPLE))
        return content.hexdigest()[:32]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of config.json with the run's changes, as they would be for weights that aren't quantized."""
        settings = mistral.settings_from(self._raw_settings) if self.is_mistral_format else dict(self._raw_settings)
        if self.quantization:
            format_of(self.name, self.quantization)  # refuses a format that can't be read
            settings.pop("quantization_config", None)
        return settings | self.changes

    @property
    def quantization(self) -> dict[str, Any]:
        """The published quantization config, which is empty if the weights aren't quantized."""
        return self._raw_settings.get("quantization_config") or self._raw_settings.get("quantization") or {}

    @property
    def quantized_format(self) -> str | None:
        """The name of the format in which the weights are quantized, such as "MXFP4", if they are."""
        return format_of(self.name, self.quantization) if self.quantization else None

    @cached_property
    def _raw_settings(self) -> dict[str, Any]:
        """The contents of config.json, or of Mistral's params.json, as they are written."""
        if self.folder == NOWHERE:
            return {}
        file = self.folder / (mistral.PARAMS if self.is_mistral_format else "config.json")
        try:
            return dict(_files.read_json(file))
        except FileNotFoundError:
            if next(self.folder.glob("*.gguf"), None) or "gguf" in self.name.lower():
                raise Refused(f"{self.name} is {_GGUF_ADVICE}") from None
            raise Refused(f"{self.name} has no config.json, so it isn't a Hugging Face model.") from None
        except (ValueError, TypeError) as error:
            raise Refused(f"{self.name}'s {file.name} can't be read: {first_line(error)}") from None

    @cached_property
    def config(self) -> Any:
        """The transformers config that is made from `settings`, with the family's defaults filled in."""
        from transformers import CONFIG_MAPPING, AutoConfig, __version__

        settings = untied(self.settings) if self.unties else self.settings
        settings = _decode_floats(settings)
        is_known = settings.get("model_type") in CONFIG_MAPPING
        if not is_known and settings.get("model_type") in NEWER_MODEL_TYPES and not self.uses_remote_code:
            raise Refused(
                f"{self.name}'s model_type, {settings['model_type']}, is newer than transformers {__version__}. "
                "Upgrade it with: pip install --upgrade transformers"
            )
        if not is_known and "auto_map" in settings and not self.runs_code:
            raise Refused(f"{self.name} brings its own code. If you trust that, set trust_remote_code=true.")
        if not is_known and "auto_map" not in settings:
            raise Refused(
                f"{self.name}'s model_type, {settings.get('model_type')}, isn't one that transformers knows "
                f"in version {__version__}. A newer one may."
            )
        try:
            if is_known and not self.uses_remote_code:
                return AutoConfig.for_model(**settings)
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=True, **self.changes)
        except Exception as error:  # each family validates in its own way
            cause = " ".join(str(error).split())[:200]
            raise Refused(f"{self.name}'s config can't be used: {cause}") from None

    @property
    def text_config(self) -> Any:
        """The transformers config of the language model, which is `config` itself unless the model is multimodal."""
        return self.config.get_text_config()

    @property
    def context(self) -> int:
        """The context length of the model as it stands. LongRoPE goes further, but changes every position to do so."""
        config = self.text_config
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
        length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if length and length > 0:
            return int(length)
        return _DEFAULT_CONTEXT

    @property
    def tokenizer_folder(self) -> Path:
        """The folder that holds the tokenizer: the adapter's if that has one, and otherwise the model's."""
        if self.adapter and has_tokenizer(self.adapter.folder):
            return self.adapter.folder
        return self.folder

    def weight_file_names(self) -> list[str]:
        """Returns the names of the safetensors files, whether or not they have been downloaded."""
        if (self.folder / ADAPTER_CONFIG).exists():
            return ["adapter_model.safetensors"]
        if self.is_mistral_format:
            return [mistral.WEIGHTS]
        index = self.folder / "model.safetensors.index.json"
        if index.exists():
            weight_map = _files.read_json(index)["weight_map"]
            return sorted(set(weight_map.values()))
        return ["model.safetensors"]

    def stored_names(self, may_download: bool) -> Collection[str]:
        """Returns the names of the stored tensors, or none if the weights aren't at hand.

        Shards have an index that lists them. A single file has to be read, and so fetched if it `may_download`.
        """
        index = self.folder / "model.safetensors.index.json"
        if index.exists():
            return _files.read_json(index)["weight_map"].keys()
        is_remote = bool(self.revision) or is_url(self.name)
        is_here = all((self.folder / name).exists() for name in self.weight_file_names())
        if (is_remote and may_download) or (is_here and not is_remote):
            return SafetensorsSource(self.weight_files()).shapes.keys()
        return ()

    def weight_files(self) -> list[Path]:
        """Returns the paths of the safetensors files, and downloads them if they aren't here yet."""
        names = self.weight_file_names()
        if self.revision and not all((self.folder / name).exists() for name in names):
            hub.download(self.name, self.revision, names)
        if is_url(self.name) and not self._fetched:
            self._fetched.append(fetched(self.name, _files.cache_folder(), names))
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing:
            raise Refused(f"{self.name} has no {missing[0]}. Weights must be safetensors; init=random needs none.")
        return [self.folder / name for name in names]


def untied(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of config.json's contents with `tie_word_embeddings` off, in a nested `text_config` too."""
    if settings.get("text_config"):
        settings = settings | {"text_config": untied(settings["text_config"])}
    return settings | {"tie_word_embeddings": False}


def _decode_floats(value: Any) -> Any:
    """Returns a copy with real floats for `{"__float__": "Infinity"}`, which is how transformers writes it in JSON."""
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return float(value["__float__"])
        return {key: _decode_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_floats(item) for item in value]
    return value


def find_pretrained(name: str, revision: str | None = None, runs_code: bool = False) -> PretrainedModel:
    """Finds a model by its hub name, folder, URL or run, and fetches everything but its weights.

    If `name` is a PEFT adapter, the result is the adapter's base model, with the adapter as its `adapter`.
    """
    model = _find(name, revision, runs_code)
    if not (model.folder / ADAPTER_CONFIG).exists():
        return model

    adapter_config = _files.read_json(model.folder / ADAPTER_CONFIG)
    if not adapter_config.get("base_model_name_or_path"):
        raise Refused(f"{name} is an adapter that doesn't name its base model in {ADAPTER_CONFIG}.")
    base_name = adapter_config["base_model_name_or_path"]
    kept_base = model.folder.parent / KEPT_BASE / Path(base_name).name
    if kept_base.is_dir():  # the base is kept in the adapter's run, which may have moved
        base_name = str(kept_base)
    base = _find(base_name, adapter_config.get("revision"), runs_code)
    return replace(base, adapter=model)


def results_of(run: Path) -> dict[str, Path]:
    """Returns those of a run's `model` and `adapter` folders that hold a whole export."""
    markers = {"model": "config.json", "adapter": ADAPTER_CONFIG}
    return {part: run / part for part, marker in markers.items() if (run / part / marker).exists()}


def _result_in(run: Path, name: str) -> Path:
    """Returns the folder of a run's result. One that is left from before the run was extended doesn't count."""
    results = results_of(run)
    advice = f"Finish it with: sapwood train {quote(name)}"
    if not results:
        raise Refused(f"The run {name} has no result yet. {advice}")
    result = next(iter(results.values()))
    with suppress(OSError, ValueError, LookupError):
        record = _files.read_json(run / "run.json")
        if not record["finished"]:
            raise Refused(
                f"The run {name} has gone on since its result was written, and hasn't finished. {advice}\n"
                f"Or take a checkpoint with --step N, or the earlier result as {result}"
            )
    return result


def _find(name: str, revision: str | None, runs_code: bool) -> PretrainedModel:
    """Finds the folder that `name` stands for. It is tried as a URL, a run, a folder and a hub name, in that order."""
    patterns = [*_SMALL_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES]
    if runs_code:
        patterns.append("*.py")
    if is_url(name):
        return PretrainedModel(name, fetched(name, _files.cache_folder(), patterns), runs_code=runs_code)

    path = _files.path_of(name).absolute()
    is_run = (path / "config.yaml").exists() and not (path / "config.json").exists()
    if is_run:
        path = _result_in(path, name)
    if path.is_dir():
        return PretrainedModel(str(path), path, runs_code=runs_code)
    if path.suffix.lower() == ".gguf":
        raise Refused(f"{name} is {_GGUF_ADVICE}")
    if path.exists():
        raise Refused(f"{name} is a file. Name the model's folder, which holds config.json and safetensors weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:  # no hub name looks like that
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = nearest_run(name) or did_you_mean(path.name, siblings)
        raise Refused(f"There is no folder {name}{hint}.")

    try:
        folder = hub.download(name, revision, patterns, or_cached=_CONFIG_FILES)
    except Refused:
        # A name that is like a run's, or that lies among runs, was more likely meant as a folder.
        hint = nearest_run(name)
        if hint or ("/" in name and any(path.parent.glob("*/run.json"))):
            raise Refused(f"There is no folder {name}{hint}.") from None
        raise
    if not folder:
        raise Refused(f"{name} has no config.json. If it is in GGUF, name the model that it was made from.")
    return PretrainedModel(name, folder, revision=folder.name, runs_code=runs_code)
