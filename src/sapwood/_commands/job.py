"""A config resolved for training: its model, its data and its objective, each worked out on first use."""

from functools import cached_property
from typing import Any

from sapwood._checkpoint.resume import checkpoints_at
from sapwood._checkpoint.run import Run
from sapwood._commands.datasets import prepare_data, split_of
from sapwood._commands.model_files import ModelFiles
from sapwood._commands.replying import Replying
from sapwood._config.schema import Config
from sapwood._data.batches import StoredBatches
from sapwood._data.prepare import Datasets, Split
from sapwood._errors import Refused
from sapwood._generation.questions import Question
from sapwood._models.initial_weights import initial_weights
from sapwood._models.pretrained import PretrainedModel
from sapwood._models.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._objectives.base import Objective
from sapwood._objectives.registry import objective_for

_BIAS_RATE = 1e-3  # DeepSeek-V3's
_BALANCE_WEIGHT = 1e-3  # for a config that states none


class Job:
    """Only commands hold one. They pass its parts to the packages below, never the whole."""

    def __init__(
        self, config: Config, revisions: dict[str, str] | None = None, is_sketch: bool = False, split: Split = "rows"
    ) -> None:
        """The other arguments are those of `ModelFiles`."""
        self.files = ModelFiles(config, dict(revisions or {}), is_sketch, is_format_1=split != "rows")
        self.config, self.split = self.files.config, split

    @classmethod
    def of_run(cls, config: Config, record: dict[str, Any]) -> "Job":
        """As the run with this record has it. A new branch holds out the rows that its parent did."""
        split = split_of(record)
        if not record and config.resume_from:
            parent = Run(checkpoints_at(config.resume_from)[0].parent.parent)
            split = "rows" if split_of(parent.record()) == "rows" else "tokens"
        return cls(config, record.get("revisions"), split=split)

    @cached_property
    def spec(self) -> ModelSpec:
        config, base = self.config, self.files.base
        return ModelSpec(base, config.lora, _load_balance(config, base))

    def initial_weights(self) -> TensorSource:
        return initial_weights(self.spec, self.config.init, self.config.seed)

    @cached_property
    def data(self) -> Datasets:
        if not self.config.data.train:
            raise Refused(
                "data.train isn't set. Give a file, folder, glob or hub data set, as in data.train=chats.jsonl"
            )
        return prepare_data(self.files, split=self.split)

    def batches(self, done: int = 0, position: int = 0) -> StoredBatches:
        config, batch = self.config, self.config.batch
        sampler = self.data.sampler(config.seed)
        return StoredBatches(sampler, batch.examples, batch.tokens, config.epochs, config.steps, done, position)

    @cached_property
    def objective(self) -> Objective:
        return objective_for(self.config, self.data)

    @cached_property
    def replying(self) -> Replying:
        return Replying(self.files, self.split, self.data.whole)

    @cached_property
    def questions(self) -> dict[str, list[Question]]:
        """By evaluation set, if the run scores replies."""
        if not self.config.eval.scorers:
            return {}
        if not self.data.evals:
            raise Refused("eval.metrics and eval.best score the replies to data.eval, which isn't set.")
        found = {name: self.replying.questions(dataset) for name, dataset in self.data.evals.items()}
        if not any(found.values()):
            raise Refused("eval.metrics and eval.best score replies, and data.eval is plain text, which has none.")
        return found

    @property
    def peak_lr(self) -> float:
        """`auto` depends on the model and the kind of training alone, so that it is the same on any hardware."""
        if self.config.optimizer.lr != "auto":
            return self.config.optimizer.lr
        if self.config.init == "random":
            return min(0.6 / self.files.base.text_config.hidden_size, 3e-3)
        return self.objective.fine_tuning_lr()


def _load_balance(config: Config, base: PretrainedModel) -> float:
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
    usual = _BIAS_RATE if model.balances_by_bias else getattr(base.text_config, "router_aux_loss_coef", _BALANCE_WEIGHT)
    return usual if config.init == "random" else 0.0
