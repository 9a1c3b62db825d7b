"""Sets up what `sapwood serve` answers with: its models, their engine, and the adapters that may be loaded later."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._config import load as configs
from sapwood._config.earlier_runs import RUN_CONFIG, run_of
from sapwood._console import say, warn
from sapwood._data.read.patterns import fields_in
from sapwood._errors import Refused, first_line
from sapwood._inference.engine import Engine
from sapwood._inference.generator import open_engine
from sapwood._models.files.pretrained import ADAPTER_CONFIG
from sapwood._runs.run import Run
from sapwood._server.served import CheckedAdapter, ServedModel
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.shared_base import Adapter, SharedBase, Target, share_a_base


class ServingSetup:
    """The models that a server starts with. Making one checks them all, and only `engine` loads weights."""

    def __init__(self, base: SharedBase, members: Sequence[tuple[str, ModelFiles | Adapter]]) -> None:
        """Each of the `members` has an id, and is either the files of the base itself or an adapter on it."""
        self.base = base
        self._plan = base.inference.sampling(is_serving=True)
        self._adapters = {model_id: member for model_id, member in members if isinstance(member, Adapter)}
        self.models = []
        for model_id, member in members:
            if isinstance(member, Adapter):
                self.models.append(replace(self.served_model(model_id, member.files), adapter=model_id))
            else:
                self.models.append(self.served_model(model_id, member))

    @classmethod
    def alone(cls, target: Target, exported: Path | None) -> "ServingSetup":
        """Returns the setup for one model of any kind. `exported` is an export to use in place of its run's result."""
        files = ModelFiles.of_result(target.config, target.run, result=exported)
        _check_is_a_language_model(target.id, files)
        return cls(SharedBase(InferenceSetup.here(files)), [(target.id, files)])

    @classmethod
    def sharing(cls, targets: Sequence[Target]) -> "ServingSetup":
        """Returns the setup for models that share a base. The first one's settings decide its device and precision."""
        for model_id, count in Counter(target.id for target in targets).items():
            if count > 1:
                raise Refused(f'Two models would have the id "{model_id}", their folders\' name. Rename or link one.')
        for target in targets:
            _check_is_a_language_model(target.id, target.files)
        base, adapters = share_a_base(targets)
        members = []
        for target, adapter in zip(targets, adapters, strict=True):
            members.append((target.id, adapter or target.files))
            if adapter and _is_merged_in_half_precision(target):
                say(f"{target.id} is served from its adapter, without the rounding that its merged model/ has.")
        return cls(base, members)

    def served_model(self, model_id: str, files: ModelFiles) -> ServedModel:
        """Returns how the model with these files is asked, within the room that the engine's cache has."""
        generation = GenerationSetup(files)
        sampling = files.config.sampling
        if generation.constraints.reads_rows:
            warn(f"{model_id} replies freely, since its {sampling.constraint_key} names a column of a row.")
        if fields_in(files.columns.prompt):
            say(f"{model_id} was trained on messages of this form, so send them in it: {files.columns.prompt}")
        return ServedModel(
            id=model_id,
            template=files.template,
            reader=generation.reader,
            grammars=generation.grammars,
            system=files.chat_format.system,
            sampling=sampling,
            choices=generation.choices,
            max_new_tokens=generation.max_new_tokens(),
            context=min(files.base.context, self._plan.tokens),
            vocab_size=files.base.text_config.vocab_size,
            root=self.base.stored.name,
        )

    def engine(self) -> Engine:
        """Loads the base and the adapters, and returns an engine that has them."""
        engine = open_engine(self.base.load(), self._plan)
        for model_id, adapter in self._adapters.items():
            engine.add_adapter(model_id, adapter.load(engine.model))
        self._adapters.clear()  # so that an adapter that is unloaded leaves nothing behind
        return engine


def _check_is_a_language_model(model_id: str, files: ModelFiles) -> None:
    if files.base.labels:
        raise Refused(f"{model_id} has a scoring head, and doesn't chat. Use `sapwood predict`.")


def _is_merged_in_half_precision(target: Target) -> bool:
    merged = target.files.base
    return not merged.adapter and merged.settings.get("dtype") in ("bfloat16", "float16")


class AdapterFolder:
    """The folder whose runs and PEFT adapters clients may load. Whoever wrote them isn't trusted.

    Loading one runs no code and opens no file outside the folder, apart from those of the base that is being served.
    """

    def __init__(self, folder: Path, overrides: Sequence[configs.Argument]) -> None:
        """`overrides` are the server's own settings, which apply to every adapter."""
        self._folder = Path(os.path.realpath(_files.path_of(str(folder))))
        if not self._folder.is_dir():
            raise Refused(f"--allow-adapters takes a folder, and {folder} isn't one.")
        self._overrides = overrides

    def find(self, setup: ServingSetup, model_id: str, path: str) -> CheckedAdapter:
        """Returns the adapter at a path that a client gave, or refuses it."""
        folder = self._resolve(path)
        try:
            target, adapter_folder = self._target(folder)
            adapter = setup.base.adapter(target, adapter_folder)
            return CheckedAdapter(setup.served_model(model_id, adapter.files), adapter.load)
        except Refused as refusal:
            raise Refused(f"The adapter can't be loaded. {refusal}") from None
        except Exception as error:  # its files may hold anything
            raise Refused(f"The adapter's files are damaged: {first_line(error)[:200]}") from None

    def _resolve(self, path: str) -> Path:
        """Returns the real folder for a path, which may start from the working folder or from the allowed one.

        The refusal is the same for every path that isn't usable, so that it shows nothing of what lies outside.
        """
        candidates = [] if "\0" in path else [Path(path), self._folder / path]
        for candidate in filter(self._is_inside, candidates):
            folder = Path(os.path.realpath(candidate))
            if os.path.lexists(folder / ADAPTER_CONFIG) or os.path.lexists(folder / "adapter" / ADAPTER_CONFIG):
                return folder
        raise Refused("lora_path isn't a run with an adapter, or a PEFT folder, under the folder that is allowed.")

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._folder)

    def _target(self, folder: Path) -> tuple[Target, Path]:
        """Returns the settings of a run or a PEFT folder, and the folder that holds its adapter."""
        is_run = not os.path.lexists(folder / ADAPTER_CONFIG)
        adapter_folder = folder / "adapter" if is_run else folder
        # A run's own adapter/ is asked as that run was, so it brings the run's config with it.
        run = run_of(folder) or folder
        files = [run, run / RUN_CONFIG, run / "run.json", adapter_folder]
        if not all(map(self._is_inside, files)) or not all(map(self._is_inside, adapter_folder.rglob("*"))):
            raise Refused("Some of its files lie outside the folder that is allowed.")
        if is_run:
            _refuse_settings_that_read_files(configs.read_yaml(folder / RUN_CONFIG))
            if not Run(folder).record().finished:
                raise Refused("Its run hasn't finished.")

        settings = {"trust_remote_code": False}
        config = configs.load([folder if is_run else {"model": str(folder)}, *self._overrides], settings, to_reply=True)
        if config.sampling.choices == "auto":
            raise Refused("Its sampling.choices=auto would read the training data. Name it when the server starts.")
        return Target(config.model_copy(update={"model": str(folder)}), folder if is_run else None), adapter_folder


def _refuse_settings_that_read_files(stored: Mapping[str, Any]) -> None:
    """Refuses a run's config if merely checking it would open a file. One that Sapwood wrote never would."""
    schema = dict(configs.flattened(stored)).get("sampling.json_schema")
    if isinstance(schema, str) and not schema.startswith("{"):
        raise Refused("Its sampling.json_schema names a file.")
