"""Finds the one base that several models can share, and checks that an adapter belongs on it. It loads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sapwood import _files
from sapwood._config.earlier_runs import KEPT_BASE, is_same_place
from sapwood._config.load import load
from sapwood._config.schema import Config, Lora
from sapwood._errors import Refused
from sapwood._models.causal_lm import CausalLM
from sapwood._models.files.pretrained import ADAPTER_CONFIG, PretrainedModel, results_of
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.nn.lora import is_adapter
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._models.weights.sharing import load_onto_base
from sapwood._runs.run import Run
from sapwood._setup.continued_adapter import continued_lora
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.lineage import with_kept_base
from sapwood._setup.model_files import ModelFiles


@dataclass(frozen=True)
class Target:
    """A run or a model that is to be served, with the user's settings."""

    config: Config
    run: Path | None

    @property
    def id(self) -> str:
        """The name of the model's folder, or else its name on the hub."""
        folder = _files.path_of(self.config.model)
        if not folder.is_dir():
            return self.config.model
        return folder.resolve().name if folder.name in ("", "..") else folder.name

    @property
    def is_run(self) -> bool:
        """Whether the model is the result of `run`, and not another that is only asked as that run is."""
        return self.run is not None and is_same_place(self.config.model, self.run)

    @property
    def rounding(self) -> str:
        """The format to which the base was rounded while this run's adapter was trained on it (QLoRA), or "plain"."""
        return self.config.base_quantization if self.is_run and self.config.is_quantized else "plain"

    @cached_property
    def files(self) -> ModelFiles:
        """The model's files, as a command that uses it alone finds them."""
        return ModelFiles.of_result(self.config, self.run)

    @cached_property
    def unmerged_files(self) -> ModelFiles | None:
        """The model's files as a base with an adapter, or None if it has no adapter."""
        if self.files.base.adapter:
            return self.files
        if not self.run or not self.is_run or "adapter" not in results_of(self.run):
            return None
        return ModelFiles.of_result(self.config, self.run, result=self.run / "adapter")


class Adapter:
    """An adapter that has been checked against a shared base, with the files by which it is asked."""

    def __init__(self, files: ModelFiles, base: InferenceSetup) -> None:
        """Reads the adapter's tensors, and refuses one that needs anything but the base's weights beside them."""
        self.files = files
        lora = continued_lora(Lora(), files.base, is_plain_transformers=False).model_copy(update={"dropout": 0.0})
        self._spec = replace(InferenceSetup(files, base.hardware).spec, lora=lora)
        has_same_cache = self._spec.meta_model.cache_shapes().layers == base.spec.meta_model.cache_shapes().layers
        if not has_same_cache or self._spec.is_tuned != base.spec.is_tuned:
            raise Refused("Its config gives the layers other shapes than the base's.")
        self._weights = initial_weights(self._spec)
        for name in filter(is_adapter, self._weights.shapes):
            if not self._weights.read(name).isfinite().all():
                raise Refused(f"Its {name} holds values that aren't finite.")

    def load(self, base: CausalLM) -> CausalLM:
        """Returns the model with this adapter, whose other parameters are those of the loaded base."""
        model = self._spec.build(base.execution)
        load_onto_base(model, base, self._weights)
        return model


@dataclass(frozen=True)
class SharedBase:
    """The weights that several served models have in common."""

    inference: InferenceSetup
    rounding: str = "plain"

    @classmethod
    def under(cls, target: Target, files: ModelFiles) -> "SharedBase":
        """Returns the base of a target's adapter, whose `files` those are."""
        base_files = ModelFiles(files.config, stored=replace(files.stored, adapter=None))
        return cls(InferenceSetup.here(base_files), target.rounding)

    @property
    def stored(self) -> PretrainedModel:
        """The base's files."""
        return self.inference.files.stored

    @cached_property
    def _fingerprint(self) -> str:
        return self.inference.files.base.fingerprint(with_weights=True)

    def load(self) -> CausalLM:
        """Loads the base's weights, rounded as its adapters were trained on them."""
        spec = self.inference.spec
        return self.inference.load(WEIGHT_FORMATS[self.rounding].as_trained_on(spec.meta_model, initial_weights(spec)))

    def is_the_whole_of(self, target: Target) -> bool:
        """Returns whether a target needs no adapter, because its own weights are these."""
        model = target.files.base
        if model.adapter or self.rounding != "plain":
            return False
        return target.files is self.inference.files or model.fingerprint(with_weights=True) == self._fingerprint

    def adapter(self, target: Target, folder: Path) -> Adapter:
        """Returns a target's adapter, which is in `folder`, or refuses it. The base that it names is never opened."""
        if target.is_run and target.config.qat:
            raise Refused("It was trained with qat, which merges the adapter into the weights and rounds them.")
        if target.rounding != self.rounding:
            raise Refused(
                f"It was trained on a base in {target.rounding} weights, and this one is in {self.rounding} weights "
                "(see lora.quantize)."
            )
        stored = replace(self.stored, adapter=PretrainedModel(str(folder), folder))
        files = ModelFiles.of_result(target.config, target.run, result=folder, stored=stored)
        if not self._is_the_base_of(target, files):
            raise Refused(f"It was trained on other weights than {self.stored.name} has.")
        return Adapter(files, self.inference)

    def _is_the_base_of(self, target: Target, files: ModelFiles) -> bool:
        """Compares the base with a run's record of its own, or else with the name that the adapter has for it."""
        assert files.base.adapter
        peft = _files.read_json(files.base.adapter.folder / ADAPTER_CONFIG)
        base_name = peft.get("base_model_name_or_path")
        if target.run and target.is_run:
            run = Run(target.run)
            if replace(files.base, adapter=None).fingerprint(with_weights=True) == run.record().identity["base"]:
                return True
            # The record is no evidence for a run that went on with another's adapter, since it covers that too.
            if is_same_place(with_kept_base(load([target.run]), run).model, base_name):
                return False
        names = [base_name, files.base.adapter.folder.parent / KEPT_BASE / Path(str(base_name)).name]
        has_same_revision = peft.get("revision") in (None, "main", self.stored.revision)
        return has_same_revision and any(is_same_place(name, self.stored.name) for name in names)


def share_a_base(targets: Sequence[Target]) -> tuple[SharedBase, list[Adapter | None]]:
    """Returns a base that suits every target, with each target's adapter, or None for one that is the base itself.

    It is the base of one of their adapters, or else the whole weights of one of them, as when runs build on a run.
    """
    bases = [SharedBase.under(target, target.unmerged_files) for target in targets if target.unmerged_files]
    bases += [SharedBase(InferenceSetup.here(target.files)) for target in targets if not target.files.base.adapter]
    refusals = []
    for base in bases:
        try:
            return base, [_adapter_for(target, base) for target in targets]
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _adapter_for(target: Target, base: SharedBase) -> Adapter | None:
    if base.is_the_whole_of(target):
        return None
    try:
        if not target.unmerged_files or not target.unmerged_files.base.adapter:
            raise Refused("It has weights of its own, and no adapter.")
        return base.adapter(target, target.unmerged_files.base.adapter.folder)
    except Refused as refusal:
        raise Refused(
            f"{target.config.model} can't share the base {base.stored.name}. {refusal}\nGive it a server of its own."
        ) from None
