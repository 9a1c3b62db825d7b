"""Sets up and checks a second model that an objective scores with.

That is a named reference, a teacher, or the model as it was at step 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sapwood._config.load import load
from sapwood._config.schema import Config
from sapwood._errors import Refused
from sapwood._models.causal_lm import Feature
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import WEIGHT_FORMATS, WeightFormat
from sapwood._models.spec import ModelSpec
from sapwood._models.vision.processors import settings_files
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._models.weights.rounded import merged_and_rounded
from sapwood._objectives.base import Needs
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import Plan
from sapwood._planner.planner import restrict_plan_to_model
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.model_setup import ModelSetup
from sapwood._training.runner import ModelRunner


@dataclass(frozen=True)
class FrozenModel:
    """A teacher, or a copy of the model as the run started, which is in memory beside the one that trains."""

    spec: ModelSpec
    is_teacher: bool
    initial_weights: Callable[[], TensorSource]

    def plan_beside(self, plan: Plan) -> Plan:
        """Returns this model's plan, given the run's. A copy has the run's formats; a teacher is never quantized."""
        plan = replace(plan, compile=False, compile_loss=False, recompute="none", offload="none", sampling=None)
        if self.is_teacher:
            plan = replace(plan, precision=plan.dtype, quantize="none", keep_gathered=False)
        if WEIGHT_FORMATS[plan.weight_format].qat:  # a copy's weights are rounded already
            plan = replace(plan, quantize="none", keeps_rounded=False)
        return restrict_plan_to_model(self.spec.meta_model, plan)

    def load(self, plan: Plan, mesh: Mesh) -> ModelRunner:
        """Loads this model in the layout of the run with this plan. Every rank calls it."""
        weights = mesh.world.rank0_first(self.initial_weights)
        return ModelRunner(self.spec, weights, self.plan_beside(plan), mesh)


def frozen_model(model: ModelSetup, needs: Needs, is_only_planned: bool = False) -> FrozenModel | None:
    """Returns the model that an objective with these needs keeps in memory, if there is one.

    A teacher that `is_only_planned` needs no tokenizer, and nor does its student.
    """
    if needs.teacher:
        teacher = ModelFiles(_config_of(needs.teacher, model.files), revisions=model.files.revisions)
        if is_only_planned and (model.files.lacks_tokenizer or teacher.lacks_tokenizer):
            spec = ModelSpec(teacher.base, is_frozen=True)
        else:
            spec = with_the_same_tokens(model.files, needs.teacher, "distill.teacher", bool(model.spec.vision))
        return FrozenModel(spec, is_teacher=True, initial_weights=partial(initial_weights, spec))
    if needs.frozen_copy:
        spec = replace(model.spec, is_frozen=True, load_balance=0.0, mtp=False)
        if qat := model.config.qat:  # it never changes, so it is merged and rounded once
            return FrozenModel(
                replace(spec, lora=None),
                is_teacher=False,
                initial_weights=lambda: merged_and_rounded(model.spec, model.initial_weights(), qat),
            )
        return FrozenModel(spec, is_teacher=False, initial_weights=model.initial_weights)
    return None


def _config_of(name: str, first: ModelFiles, new_tokens: Sequence[str] = ()) -> Config:
    """Returns the config of a second model, which may run its own code if the first may."""
    return load([{"model": name, "trust_remote_code": first.config.trust_remote_code, "new_tokens": list(new_tokens)}])


def with_the_same_tokens(files: ModelFiles, name: str, setting: str, needs_images: bool) -> ModelSpec:
    """Returns the spec of the second model `name`, and refuses one that can't read the first model's tokens.

    Any added tokens that it lacks are given to it as `new_tokens`. `setting` is the one that names it, for messages.
    """
    second = ModelFiles(_config_of(name, files), revisions=files.revisions)
    vocabulary = files.vocabulary
    missing = sorted(files.added_tokens - second.vocabulary.keys(), key=vocabulary.__getitem__)
    if missing:
        second = ModelFiles(_config_of(name, files, missing), revisions=files.revisions)

    differing = {token for token, _ in vocabulary.items() ^ second.vocabulary.items()}
    differing -= second.added_tokens - vocabulary.keys()  # the second model may have more added tokens
    if differing:
        raise Refused(f'{setting}, {name}, has other tokens than the model does, such as "{min(differing)[:40]}".')
    if second.base.labels:
        raise Refused(f"{setting}, {name}, has a scoring head, and isn't a language model.")
    if needs_images and not (second.images and settings_files(second.base.folder) == settings_files(files.base.folder)):
        raise Refused(f"{setting}, {name}, doesn't have the model's image processor, so it can't be given its images.")
    return ModelSpec(second.base, is_frozen=True, vision="none" if needs_images else None)


def check_teacher(
    teacher: ModelSpec, student: ModelSpec, layout: ParallelDims, weight_format: WeightFormat, longest: int
) -> None:
    """Refuses a teacher that can't run beside the student in this layout, on sequences of up to `longest` tokens.

    On each device, both heads must meet the same targets and the same part of the vocabulary.
    """
    student_model = student.meta_model
    teacher_model = teacher.meta_model
    for role, model in (("student", student_model), ("teacher", teacher_model)):
        if not model.supports(Feature.SHARED_PREFIXES):
            raise Refused(f"Distillation can't take this {role}: {model.why_limited()}.")

    teacher_config = teacher_model.config
    if 0 < teacher_config.learned_positions < longest:
        raise Refused(f"The teacher has only {teacher_config.learned_positions:,} positions. Lower data.max_length.")
    if layout.tensor > 1 and student_model.config.vocab_size != teacher_config.vocab_size:
        raise Refused("parallel.tensor needs a teacher with the student's vocab_size. Shard without it.")
    if teacher_config.num_experts % layout.expert:
        raise Refused(f"parallel.expert must divide the teacher's {teacher_config.num_experts} experts too.")

    student_splits = student_model.splits(layout.tensor, weight_format)
    teacher_splits = teacher_model.splits(layout.tensor, WEIGHT_FORMATS["plain"])
    heads_split_alike = student_splits.attention == teacher_splits.attention
    if layout.context > 1 and not heads_split_alike:
        raise Refused("parallel.tensor divides only one model's heads, so it can't go with parallel.context here.")


def named_reference(model: ModelSetup, name: str | None, plan: Plan) -> ModelSpec | None:
    """Returns the spec of the reference model, or None if the reference is the model that the run starts from.

    It refuses a reference that can't score this run's data under this plan.
    """
    if not name:
        return None
    spec = with_the_same_tokens(model.files, name, "dpo.reference", bool(model.spec.vision))
    needs = {
        Feature.SHARDED_FORESTS: plan.layout.ranks_per_forest > 1,
        Feature.DIVIDED_LAYERS: plan.layout.pipeline * plan.layout.expert > 1,
        Feature.NF4: plan.weight_format == "nf4",
        Feature.LOW_BIT_PROJECTIONS: plan.weight_format not in ("plain", "nf4"),
    }
    if any(is_needed and not spec.meta_model.supports(feature) for feature, is_needed in needs.items()):
        raise Refused(
            "dpo.reference runs through transformers, so its layers can't be divided, nor be rounded as this run's are."
        )
    num_experts = spec.meta_model.config.num_experts
    if num_experts % plan.layout.expert:
        raise Refused(f"parallel.expert must divide the {num_experts} experts of dpo.reference too.")
    return spec
