"""Builds all that a run needs before its weights load: its model, data, method and plan."""

from dataclasses import dataclass

from sapwood._config.schema import Config
from sapwood._data.batching.batches import StoredBatches
from sapwood._data.prepare import Datasets
from sapwood._evaluation.questions import QuestionSet
from sapwood._models.spec import ModelSpec
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import Plan
from sapwood._planner.hardware import Hardware
from sapwood._runs.record import RunRecord, RunRules
from sapwood._runs.resume import checkpoints_at
from sapwood._runs.run import Run
from sapwood._setup.datasets import batches_of, training_data
from sapwood._setup.frozen import FrozenModel, frozen_model, named_reference
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.method import Method, chat_writer_for, check_replayed_experts, choose_method
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.model_setup import ModelSetup, set_up_model
from sapwood._setup.planning import Planner
from sapwood._setup.questions import questions_for_training
from sapwood._setup.reward_models import ScoringModels, reward_models
from sapwood._setup.workload import workload_of
from sapwood._training.chat_writer import ChatWriter

_MIN_HIDDEN_SIZE_FOR_LR = 512  # below this hidden size, the default learning rate rises no further


@dataclass(frozen=True)
class RunSetup:
    """A config resolved for training. Commands hold one, and pass its parts to the packages below.

    It loads no weights, and none of the user's rewards, scorers, loss or callbacks: `users_code.py` does that.
    """

    model: ModelSetup
    data: Datasets
    method: Method
    frozen: FrozenModel | None  # in memory beside the model that trains
    reference: ModelSpec | None  # if `dpo.reference` names one
    reward_models: ScoringModels
    generation: GenerationSetup | None  # if the run samples, or scores replies
    questions: dict[str, QuestionSet]  # by evaluation set, if the run scores replies
    chat_writer: ChatWriter | None  # if drift has a meaning for the model
    planner: Planner
    plan: Plan

    @property
    def config(self) -> Config:
        return self.model.config

    def batches(self, done: int = 0, position: int = 0) -> StoredBatches:
        """Returns the batches after the first `done` steps, which ended at the data position `position`."""
        return batches_of(self.config, self.data, done, position)

    @property
    def peak_lr(self) -> float:
        """The peak learning rate. `optimizer.lr=auto` depends on the model and the method, never on the hardware."""
        config = self.config
        if config.optimizer.lr != "auto":
            return config.optimizer.lr
        hidden_size = self.model.files.base.text_config.hidden_size
        if config.init == "random":
            return min(0.6 / hidden_size, 3e-3)
        default = self.method.kind.default_lr
        scale = default.lora if config.lora else default.all_weights
        lr = scale / max(hidden_size, _MIN_HIDDEN_SIZE_FOR_LR)
        return float(f"{lr:.2g}")


def set_up_run(
    config: Config,
    hardware: Hardware,
    layout: ParallelDims,
    record: RunRecord | None = None,
    rules: RunRules | None = None,
) -> RunSetup:
    """Reads and checks all that a config names, and plans the run. `record` is the run's own, if it has begun."""
    files = ModelFiles(config, revisions=dict(record.revisions) if record else None, rules=rules)
    config = files.config
    data = training_data(files)
    batches = batches_of(config, data)
    model = set_up_model(files, data.has_images)
    check_replayed_experts(config, model.spec)

    generates = config.samples_to_train or (config.eval.scorers and data.task.kind == "replies")
    generation = GenerationSetup(files, data.whole) if generates else None
    if config.sampling.json_schema and not generates:
        GenerationSetup(files, data.whole)  # which refuses a schema that the run's result couldn't be asked with
    questions = questions_for_training(generation, data) if generation and config.eval.scorers else {}
    method = choose_method(config, data)
    frozen = frozen_model(model, method.needs)
    rewards = reward_models(files)

    writer = chat_writer_for(files)
    workload = workload_of(files, method, data, batches, questions, writer)
    planner = Planner(model, method, workload, hardware, layout, data, frozen, rewards)
    plan = planner.estimate.plan
    reference = named_reference(model, method.needs.reference, plan)
    return RunSetup(model, data, method, frozen, reference, rewards, generation, questions, writer, planner, plan)


def rules_of_run(config: Config, record: RunRecord | None) -> RunRules:
    """Returns the rules of a run that has begun, or of the run that a new one branches from."""
    if not record and config.resume_from:
        checkpoint = checkpoints_at(config.resume_from)[0]
        record = Run(checkpoint.parent.parent).find_record()
    return record.rules if record else RunRules()
