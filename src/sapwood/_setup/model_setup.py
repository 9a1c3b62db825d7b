"""Describes the model that a run trains, as far as it is known before any weight is read.

The "tuned decoder" is Sapwood's own implementation of a model, as against its transformers class.
"""

from dataclasses import dataclass

from sapwood._config.schema import Config, Vision
from sapwood._errors import Refused
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import WEIGHT_FORMATS, WeightFormat
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._plan.plan import weight_format_name
from sapwood._runs.run import Run
from sapwood._setup.lineage import with_kept_base
from sapwood._setup.model_files import ModelFiles, Recorded

_BIAS_RATE = 1e-3  # DeepSeek-V3's
_BALANCE_WEIGHT = 1e-3  # for a config that states none


@dataclass(frozen=True)
class ModelSetup:
    """A model's files, and the spec that says what it computes and which of its weights train."""

    files: ModelFiles
    spec: ModelSpec

    @property
    def config(self) -> Config:
        return self.files.config

    def initial_weights(self) -> TensorSource:
        """Returns the weights of step 0. A hub model's are downloaded now."""
        return initial_weights(self.spec, self.config.init, self.config.seed)


def weight_format_of(config: Config) -> WeightFormat:
    """Returns the format in which a run holds its projections' weights. `auto` never picks one that rounds."""
    return WEIGHT_FORMATS[weight_format_name(config.precision, config.weight_quantization)]


def set_up_model(files: ModelFiles, has_images: bool) -> ModelSetup:
    """Returns the model for a run on data that `has_images` or not. Without any, a vision tower is left out."""
    config = files.config
    load_balance = _load_balance(config, files.base)
    vision = None
    if files.images and has_images:
        vision = config.vision.train
    elif files.images and config.vision.train != "none":
        raise Refused("vision.train is set, and the data has no images. Name their column with data.image.")
    return ModelSetup(files, ModelSpec(files.base, config.lora, load_balance, vision=vision, mtp=files.uses_mtp))


def model_without_data(config: Config, is_sketch: bool = False) -> ModelSetup:
    """Returns the model of a config whose data isn't read.

    A sketch is a model that is only planned for. With `is_sketch`, a bare architecture needs no tokenizer either.
    """
    expects_images = config.vision != Vision() or bool(config.data.image)
    return set_up_model(ModelFiles(config, is_sketch=is_sketch), expects_images)


def model_of_run(config: Config, run: Run) -> ModelSetup:
    """Returns a run's model as its record has it, without reading its data or running its code."""
    record = run.record()
    config = with_kept_base(config, run)  # if it was built on an earlier run's result, use its own copy of that
    # `record.rules` are how the run read its data and built its model when it began. `Recorded` has the chat format,
    # labels and tools that it found in its data and code.
    files = ModelFiles(config, revisions=dict(record.revisions), rules=record.rules, recorded=Recorded.of(record))
    return set_up_model(files, record.has_images)


def _load_balance(config: Config, base: PretrainedModel) -> float:
    """Returns how strongly the experts are balanced: the rate of their bias, or else the auxiliary loss's weight."""
    model = ModelSpec(base).tuned_config
    if model is None or not model.has_experts:
        if config.load_balance not in ("auto", 0):
            raise Refused("load_balance is for a mixture of experts on the tuned decoder, and this model isn't one.")
        return 0.0
    if model.balances_by_bias and config.lora:
        if config.load_balance not in ("auto", 0):
            raise Refused(
                "This model balances its experts by a bias, which an adapter can't hold. Leave out load_balance."
            )
        return 0.0
    if config.load_balance != "auto":
        return config.load_balance
    if config.init != "random":
        return 0.0
    if model.balances_by_bias:
        return _BIAS_RATE
    return getattr(base.text_config, "router_aux_loss_coef", _BALANCE_WEIGHT)
