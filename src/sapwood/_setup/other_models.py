"""Plans the models that are in memory beside the one that trains: a teacher or a frozen copy, and reward models."""

from dataclasses import replace
from functools import cache, cached_property

from sapwood._models.nn.formats import WEIGHT_FORMATS, WeightFormat
from sapwood._models.spec import ModelSpec
from sapwood._plan.plan import Plan
from sapwood._planner.hardware import Hardware
from sapwood._planner.memory import MemoryModel
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.passes import forward_seconds, reward_seconds
from sapwood._planner.shares import shares_of
from sapwood._planner.workload import ForestLoad, Workload
from sapwood._setup.frozen import FrozenModel
from sapwood._setup.reward_models import RewardModel, ScoringModels


class OtherModels:
    """Gives the memory and the time that the models which don't train add to a plan."""

    def __init__(self, frozen: FrozenModel | None, scoring_models: ScoringModels, hardware: Hardware) -> None:
        self._frozen = frozen
        reward_models = [model for model in scoring_models.values() if isinstance(model, RewardModel)]
        judges = [model for model in scoring_models.values() if not isinstance(model, RewardModel)]
        self._scoring_bytes = sum(model.weight_bytes_on(hardware) for model in reward_models)
        self._scoring_bytes += sum(judge.weight_bytes for judge in judges)
        self._reward_parameters = sum(model.parameters for model in reward_models)
        self._cached_stats = cache(self._compute_stats)

    @property
    def has_reward_models(self) -> bool:
        """Whether any model scores the samples."""
        return bool(self._reward_parameters)

    @cached_property
    def _as_if_training(self) -> ModelSpec:
        """The teacher as if all its weights trained, since the time model knows only whole training steps."""
        assert self._frozen
        return replace(self._frozen.spec, is_frozen=False)

    def _compute_stats(
        self, as_if_training: bool, tensor: int, weight_format: WeightFormat, divides_experts: bool
    ) -> ParamStats:
        assert self._frozen
        spec = self._as_if_training if as_if_training else self._frozen.spec
        return ParamStats.of(spec.meta_model, tensor, weight_format, divides_experts)

    def _stats(self, frozen_plan: Plan, as_if_training: bool = False) -> ParamStats:
        layout = frozen_plan.layout
        weight_format = WEIGHT_FORMATS[frozen_plan.weight_format]
        return self._cached_stats(as_if_training, layout.tensor, weight_format, layout.expert > 1)

    def bytes(self, plan: Plan, load: ForestLoad) -> float:
        """Returns their memory on the device that has the most of it."""
        if not self._frozen:
            return self._scoring_bytes
        frozen_plan = self._frozen.plan_beside(plan)
        stats = self._stats(frozen_plan)
        bytes_by_rank = [
            MemoryModel(stats, "adamw", frozen_plan, load, share).frozen_model_bytes()
            for share in shares_of(stats, frozen_plan)
        ]
        return self._scoring_bytes + max(bytes_by_rank)

    def seconds(self, policy: ParamStats, hardware: Hardware, plan: Plan, work: Workload) -> float:
        """Returns their seconds in a usual step. `policy` describes the model that trains."""
        seconds = reward_seconds(self._reward_parameters, hardware, plan, work)
        if not self._frozen:
            return seconds
        frozen_plan = self._frozen.plan_beside(plan)
        stats = self._stats(frozen_plan, as_if_training=True) if self._frozen.is_teacher else policy
        return seconds + work.passes.frozen * forward_seconds(stats, hardware, frozen_plan, work)
