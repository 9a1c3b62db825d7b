"""Finds the weights that a run trained, and puts them together with those of its base, the model it started from."""

from sapwood._console import say
from sapwood._errors import Refused
from sapwood._models.files.sources import ChainedSource, RenamedSource, TensorSource
from sapwood._models.peft.adapters import MergedSource
from sapwood._models.weights.rounded import merged_and_rounded
from sapwood._runs.checkpoint import Checkpoint
from sapwood._runs.resume import best_step, checkpoints_at
from sapwood._runs.run import Run, step_of
from sapwood._setup.model_setup import ModelSetup, weight_format_of

Step = int | str | None  # what `--step` takes: a number, or `best`


class _ResultWeights(ChainedSource):
    """Weights that are read back from a run's `model/`, where `qat` has rounded them already."""


def resolve_step(step: Step, run: Run) -> int | None:
    """Returns the number of the step that `--step` names, or None if it wasn't given."""
    if step is None:
        return None
    if str(step).strip().lower() == "best":
        return best_step(run)
    if not str(step).isdecimal():
        raise Refused(f"--step takes a step's number or best, not {step}.")
    return int(step)


def check_base(setup: ModelSetup, run: Run) -> None:
    """Refuses a base model that has changed since the run was trained from it."""
    fingerprint = setup.files.base.fingerprint(with_weights=setup.config.init == "pretrained")
    if fingerprint != run.record().identity["base"]:
        raise Refused(f"{setup.config.model} is no longer the model that {run.folder} was trained from.")


def trained_weights(setup: ModelSetup, run: Run, step: int | None) -> tuple[TensorSource, int]:
    """Returns the weights that a run trained, and their step. Without a `step`, they are those of its result.

    They come from a checkpoint if there is one, since `model/` may have been rounded to a smaller type.
    """
    record = run.record()
    if step is None and record.finished:
        step = record.result_step or record.saved
        if not run.checkpoint(step).exists():
            stored = run.result_weights(setup.spec)
            return stored if setup.spec.lora else _ResultWeights(stored), step
    elif step is None and run.checkpoints():
        say(f"The run hasn't finished, so this is its newest checkpoint, {run.checkpoints()[0].name}.")

    place = run.folder if step is None else run.checkpoint(step)
    folder = checkpoints_at(str(place))[0]
    checkpoint = Checkpoint(folder)
    if damage := checkpoint.damage():
        raise Refused(f"{folder} is damaged: {damage}. Choose another with --step.")
    return checkpoint.weights(setup.spec.trainable_shapes), step_of(folder)


def weights_before_training(setup: ModelSetup) -> TensorSource:
    """Returns the base's weights as the run's first step had them."""
    weight_format = weight_format_of(setup.config)
    return weight_format.as_trained_on(setup.spec.meta_model, setup.initial_weights())


def full_weights(setup: ModelSetup, trained: TensorSource) -> TensorSource:
    """Returns all of the model's weights: the trained ones and those that didn't train, with adapters merged in.

    Those of a run with `qat` are rounded, as it trained and evaluated them.
    """
    spec = setup.spec
    qat = setup.config.qat
    if spec.lora and not qat:
        adapters = RenamedSource(trained, {name: name for name in trained.shapes if name not in spec.vision_shapes})
        tower = RenamedSource(trained, {name: name for name in trained.shapes if name in spec.vision_shapes})
        merged = MergedSource(weights_before_training(setup), adapters, spec.merge_config(spec.lora))
        return ChainedSource(tower, merged)
    all_shapes = spec.base_shapes | spec.vision_shapes
    whole = trained
    if not trained.shapes.keys() >= all_shapes.keys():
        whole = ChainedSource(trained, setup.initial_weights())  # for a frozen base or towers, and buffers
    if qat and not isinstance(trained, _ResultWeights):
        return merged_and_rounded(spec, whole, qat)
    return whole
