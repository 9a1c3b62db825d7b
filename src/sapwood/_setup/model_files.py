"""Finds the model that a config names, and gives its config, tokenizer and chat template, each on first use.

A run's result is the model or adapter that it exported. A model that is only an architecture has no files: it is a
transformers model type with `overrides`, and starts from random weights.
"""

import copy
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._config.data import Columns
from sapwood._config.earlier_runs import is_a_runs_result, is_same_place
from sapwood._config.load import load
from sapwood._config.schema import Config, Vision
from sapwood._console import say
from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.chat.template import Template
from sapwood._data.images import ImageReader
from sapwood._data.prepare import labels_in
from sapwood._data.store.tasks import EpisodeTask, Task
from sapwood._errors import Refused
from sapwood._export.origin import Origin
from sapwood._hashing import digest
from sapwood._inference.stops import SAPWOOD_SECTION, generation_settings
from sapwood._models.families.mtp import files_hold_mtp
from sapwood._models.files.overrides import overridden
from sapwood._models.files.pretrained import NOWHERE, PretrainedModel, find_pretrained
from sapwood._models.files.ties import reason_to_untie
from sapwood._models.files.tokens import has_tokenizer
from sapwood._models.peft.config import trained_rows
from sapwood._models.spec import ModelSpec
from sapwood._models.vision.processors import image_rules, load_processor, settings_files, supports_images
from sapwood._rl.tools import definitions_of
from sapwood._runs.record import RunRecord, RunRules
from sapwood._runs.run import Run
from sapwood._setup.chat import ConfiguredTokenizer, configured_columns, configured_template, configured_tokenizer
from sapwood._setup.continued_adapter import continued_lora

_MAX_LABELS = 10_000


@dataclass(frozen=True)
class Recorded:
    """What a run recorded of its data and its code, which stands in for reading that data and running that code."""

    chat_format: ChatFormat | None = None
    labels: tuple[str, ...] = ()
    tools: str | None = None

    @classmethod
    def of(cls, record: RunRecord) -> "Recorded":
        """Returns these parts of a run's record."""
        return cls(record.chat_format, record.labels, record.tools)


class ModelFiles:
    """A model's config, tokenizer and chat template, with a Sapwood config's changes to them. It loads no weights.

    Its `config` is the one given, with the `lora` settings filled in from an adapter that goes on training.
    """

    def __init__(
        self,
        config: Config,
        *,
        revisions: dict[str, str] | None = None,
        rules: RunRules | None = None,
        recorded: Recorded | None = None,
        is_sketch: bool = False,
        stored: PretrainedModel | None = None,
    ) -> None:
        """Finds the model now only if the run may be continuing an adapter.

        `revisions` pins hub models to commits by name, and gains the commits of those that are found. With `is_sketch`,
        the model is only planned for, so one that is only an architecture needs no tokenizer. `stored` is the
        model, if it has been found already.
        """
        self.config = config
        self.revisions = {} if revisions is None else revisions
        self.rules = rules or RunRules()
        self._recorded = recorded or Recorded()
        self._is_sketch = is_sketch
        self._already_found = stored
        self._must_tie = self.rules.must_tie or config.overrides.get("tie_word_embeddings") is True
        self._is_a_runs_result = is_a_runs_result(config.model)
        if config.lora and config.init == "pretrained" and self.stored.adapter:
            lora = continued_lora(config.lora, self.stored, self.rules.is_plain_transformers)
            self.config = config.model_copy(update={"lora": lora})

    @classmethod
    def of_result(
        cls,
        config: Config,
        run: Path | None,
        result: Path | None = None,
        recorded: Recorded | None = None,
        stored: PretrainedModel | None = None,
    ) -> "ModelFiles":
        """Returns the files of a model that is to be used for inference, and prompted as `run` prompted it.

        If the model is the run itself, its result carries the tokenizer and template that it had. `result` is an export
        of one of its checkpoints, to use in place of that.
        """
        if run is None:
            if config.lora or config.init == "random" or config.head:
                raise Refused("lora, init and head say how to train. To use the result, name the run's folder instead.")
            return cls(config, stored=stored)
        rules = None
        if record := Run(run).find_record():
            # Only the rules for data carry over, since a result is built as any model is.
            rules = RunRules(record.rules.held_out_by, record.rules.is_literal)
            recorded = recorded or Recorded(record.chat_format)
        changes: dict[str, object] = {"lora": None, "init": "pretrained"}
        if not is_same_place(config.model, run):
            return cls(config.model_copy(update=changes), rules=rules, recorded=recorded, stored=stored)

        run_config = load([run])
        changes |= _settings_for_result(config, run_config, run, result)
        files = cls(config.model_copy(update=changes), rules=rules, recorded=recorded, stored=stored)
        files._is_a_runs_result = True
        if config.precision == run_config.precision and files.needs_fp32:  # that precision was chosen for training
            files.config = files.config.model_copy(update={"precision": "auto"})
        return files

    def with_config(self, config: Config) -> "ModelFiles":
        """Returns the same files under a config that differs only in how the model is evaluated."""
        files = copy.copy(self)
        files.config = config
        return files

    def _find(self, name: str) -> PretrainedModel:
        """Finds a model or a tokenizer by name, at its pinned revision, and pins the revision if it is on the hub."""
        requested_revision = self.config.revision if name == self.config.model else None
        key = f"{name}@{requested_revision}" if requested_revision else name
        model = find_pretrained(name, self.revisions.get(key, requested_revision), self.config.trust_remote_code)
        if revision := (model.adapter or model).revision:
            self.revisions[key] = revision
        elif requested_revision:
            raise Refused(f"revision is for a hub model, and {name} is on disk.")
        return model

    @cached_property
    def stored(self) -> PretrainedModel:
        """The model as it is stored, or a bare architecture."""
        from transformers import CONFIG_MAPPING

        config = self.config
        if (
            config.init == "random"
            and config.overrides
            and config.model in CONFIG_MAPPING
            and not Path(config.model).exists()
        ):
            return PretrainedModel(config.model, NOWHERE, changes={"model_type": config.model})
        return self._already_found or self._find(config.model)

    @cached_property
    def base(self) -> PretrainedModel:
        """The model with the config's changes, and with room in its embedding for every new token."""
        config = self.config
        base = self.stored
        if base.folder == NOWHERE:
            base = base.changed(self._settings_for_an_architecture(base))
        base = overridden(base, config.overrides)
        base = replace(base, length=None if config.data.max_length == "auto" else config.data.max_length)

        spellings = self._tokenizer.spellings if config.new_tokens else {}
        adapter_token_ids = trained_rows(base.adapter) if base.adapter else []
        if adapter_token_ids:
            if spellings:
                raise Refused("The adapter already adds tokens. Merge it first, with `sapwood export`, to add more.")
            spellings = {token_id: [0] for token_id in adapter_token_ids}  # any will do: the adapter has the values
        if spellings and max(spellings) >= base.text_config.vocab_size:
            base = _with_vocab_size(base, max(spellings) + 1)

        base = self._with_requested_head(base)
        if config.init == "pretrained" and not self._must_tie:
            reason = reason_to_untie(base)
            if reason:
                say(f"The head and the embedding are kept apart, though the model's config ties them: {reason}.")
                base = replace(base, unties=True)
        return replace(
            base,
            spellings=spellings,
            must_tie=self._must_tie,
            keeps_class=self.rules.keeps_class,
            is_plain_transformers=self.rules.is_plain_transformers,
        )

    def _settings_for_an_architecture(self, base: PretrainedModel) -> dict[str, Any]:
        """Returns the config.json entries that a bare architecture lacks: its class, and its tokenizer's facts."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

        settings: dict[str, Any] = {"architectures": [classes.get(base.name)]}
        if self.config.tokenizer and not self._is_sketch:
            tokenizer = self._tokenizer.pretrained
            settings |= {
                "bos_token_id": tokenizer.bos_token_id,
                "eos_token_id": tokenizer.eos_token_id,
                "pad_token_id": None,
                "vocab_size": len(tokenizer),
            }
        return settings

    def _with_requested_head(self, base: PretrainedModel) -> PretrainedModel:
        """Returns the model with the scoring head that `head` asks for. It refuses a head that doesn't suit the run."""
        config = self.config
        if base.labels:
            if config.head not in (None, "reward" if len(base.labels) == 1 else "classify"):
                raise Refused(f"head={config.head}, but {base.name} already has a head of the other kind.")
            if config.grpo or config.distill:
                raise Refused(f"{base.name} has a scoring head, and grpo and distill train language models.")
            return base
        if not config.head:
            return base

        pad_token_id = base.text_settings.get("pad_token_id")
        if pad_token_id is None and not self.lacks_tokenizer:
            tokenizer = self._tokenizer.pretrained
            pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        labels = ("reward",) if config.head == "reward" else self._labels(base)
        return base.with_score_head(labels, pad_token_id)

    def _labels(self, base: PretrainedModel) -> tuple[str, ...]:
        """Returns a new classifier's labels: those that the run recorded, or else those in the training data."""
        if self._recorded.labels:
            return self._recorded.labels
        if not self.config.data.train:  # a plan can be made without data
            return ("0", "1")
        max_labels = min(_MAX_LABELS, base.text_config.vocab_size)
        return labels_in(self.config.data, max_labels, self.rules.is_literal)

    @cached_property
    def task(self) -> Task:
        """What the data's rows are read as: replies to learn, prompts to sample from, or inputs to a scoring head."""
        config = self.config
        labels = self.base.labels
        if labels:
            pad_token_id = getattr(self.base.text_config, "pad_token_id", None)
            return Task("reward" if len(labels) == 1 else "classify", labels=labels, padding=pad_token_id)
        grpo = config.grpo
        if grpo and grpo.has_turns:
            tools = self._recorded.tools or json.dumps(definitions_of(grpo) or None)
            return EpisodeTask("prompts", tools) if grpo.has_own_episodes else Task("prompts", tools)
        return Task("prompts" if config.samples_to_train else "replies")

    @cached_property
    def _tokenizer_path(self) -> Path:
        """The tokenizer's folder, or its file if `tokenizer` names one that isn't JSON."""
        name = self.config.tokenizer
        if not name:
            if self.stored.folder == NOWHERE:
                raise Refused("A model that is only an architecture has no tokenizer. Name one with tokenizer=...")
            return self.stored.tokenizer_folder
        if _files.path_of(name).is_file():
            file = _files.path_of(name).absolute()
            return file.parent if file.suffix == ".json" else file
        return self._find(name).tokenizer_folder

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether the model has no tokenizer, and the config names none."""
        return not self.config.tokenizer and not has_tokenizer(self.stored.tokenizer_folder)

    @cached_property
    def _tokenizer(self) -> ConfiguredTokenizer:
        return configured_tokenizer(self.config, self._tokenizer_path, self._template_has_run_defaults)

    def _template_has_run_defaults(self) -> bool:
        """Returns whether the tokenizer comes from a run's result whose chat template has defaults written in."""
        if not self._is_a_runs_result or self.config.tokenizer:
            return False
        return bool(self._export_notes.get("template_has_defaults"))

    @property
    def vocabulary(self) -> dict[str, int]:
        """The id of every token, new ones included."""
        return dict(self._tokenizer.pretrained.get_vocab())

    @property
    def added_tokens(self) -> set[str]:
        """The tokenizer's added tokens, new ones included."""
        return set(self._tokenizer.pretrained.get_added_vocab())

    @cached_property
    def images(self) -> ImageReader | None:
        """The reader that prepares images for the model, or None if the model can be given only text."""
        base = self.base
        vision = self.config.vision
        # Images need the tuned decoder, which is Sapwood's own implementation of the model.
        if base.labels or not supports_images(base) or not ModelSpec(base).tuned_config:
            if vision != Vision():
                raise Refused(f"vision is for a model that takes images, and {base.name} can be given only text.")
            return None

        def get_processor() -> Any:
            return load_processor(base, self._tokenizer.pretrained, vision.processor)

        image_token_id = base.config.image_token_id
        rules = image_rules(base, self._tokenizer.pretrained)
        processor_digest = digest(settings_files(base.folder), vision.processor, rules)
        return ImageReader(get_processor, image_token_id, processor_digest, rules)

    @cached_property
    def uses_mtp(self) -> bool:
        """Whether the model gets the multi-token prediction (MTP) layer of its files, to train it or to draft."""
        base = self.base
        if not self.config.mtp or self.rules.leaves_mtp or self.config.init != "pretrained" or base.labels:
            return False
        model = ModelSpec(base).tuned_config
        return model is not None and files_hold_mtp(base, model)

    @cached_property
    def training_template(self) -> Template:
        """The chat template with the config's arguments alone, as training rows are rendered."""
        return configured_template(self.config.data, self._tokenizer.pretrained, self.images)

    @cached_property
    def template(self) -> Template:
        """The chat template with the arguments of `chat_format`, as the model is prompted."""
        return self.training_template.with_arguments(self.chat_format.template_args)

    @cached_property
    def recorded_format(self) -> ChatFormat | None:
        """The chat format that the run has recorded, if this is a run that is being used."""
        recorded = self._recorded.chat_format
        if recorded is None:
            return None
        config_sets_system = "system" in self.config.data.model_fields_set  # even to null
        return replace(recorded, system=None) if config_sets_system else recorded

    @cached_property
    def chat_format(self) -> ChatFormat:
        """How the model is prompted and decoded: as it was trained, unless the config says otherwise."""
        return self.format_after(self.recorded_format or ChatFormat())

    def format_after(self, trained: ChatFormat) -> ChatFormat:
        """Returns how the model is prompted once it has been trained on rows in the format `trained`."""
        config = self.config
        longest_reply = max(trained.longest_reply, self._export_notes.get("longest_reply", 0))
        chat_format = replace(trained, longest_reply=longest_reply)
        system = configured_columns(config.data).system
        return chat_format.with_settings(system, config.data.template_args, config.sampling)

    @property
    def columns(self) -> Columns:
        """How a row is read when the model is prompted with it."""
        return configured_columns(self.config.data).model_copy(update={"system": self.chat_format.system})

    @property
    def _export_notes(self) -> dict[str, Any]:
        """What an export by Sapwood noted in the model's generation_config.json, if anything."""
        return dict(generation_settings(self.stored).get(SAPWOOD_SECTION, {}))

    @property
    def needs_fp32(self) -> bool:
        """Whether the model was exported in fp32 because half precision would round its training away."""
        return bool(self._export_notes.get("needs_fp32"))

    @property
    def origin(self) -> Origin:
        """What an export needs of this model besides its weights."""
        return Origin(
            base=self.base,
            template=self.template,
            chat_format=self.chat_format,
            tokenizer_place=self._tokenizer_path,
            has_new_tokens=bool(self.config.new_tokens),
            processor_changes=self.config.vision.processor,
            is_pretrained=self.config.init == "pretrained",
        )


def _settings_for_result(config: Config, run_config: Config, run: Path, result: Path | None) -> dict[str, object]:
    """Returns the changes that point a config at a run's result, and clear the settings that the result has built in.

    `run_config` is the config that the run trained with. A setting that the user has changed from it stays.
    """
    changes: dict[str, object] = {"model": str(result or run), "revision": None, "new_tokens": ()}
    model_folder = result or run / "model"
    if (model_folder / "config.json").exists() and config.overrides == run_config.overrides:
        changes["overrides"] = {}
    if config.tokenizer == run_config.tokenizer:
        changes["tokenizer"] = None
    if config.data.chat_template == run_config.data.chat_template != "none":
        changes["data"] = config.data.model_copy(update={"chat_template": None})
    return changes


def _with_vocab_size(base: PretrainedModel, vocab_size: int) -> PretrainedModel:
    """Returns the model with this many rows in each of its embedding tables."""
    changes = {"vocab_size": vocab_size}
    if hasattr(base.text_config, "vocab_size_per_layer_input"):
        changes["vocab_size_per_layer_input"] = vocab_size
    return base.with_text_changed(changes)
