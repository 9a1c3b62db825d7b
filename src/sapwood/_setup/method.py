"""Chooses a run's training method, and refuses the data and settings that the method can't honour."""

from dataclasses import dataclass
from typing import Any

from sapwood._config.methods import Dpo, Kto
from sapwood._config.schema import Config
from sapwood._data.prepare import Datasets
from sapwood._data.records import BadRow
from sapwood._data.store.tasks import Task
from sapwood._errors import Refused, did_you_mean
from sapwood._models.spec import ModelSpec
from sapwood._objectives.base import Context, Needs, Objective
from sapwood._objectives.custom import UsersLoss
from sapwood._objectives.registry import OBJECTIVES, objective_class
from sapwood._setup.model_files import ModelFiles
from sapwood._training.chat_writer import ChatWriter

# The objectives that need a setting, each with the setting that implies it.
_REQUIRED_SETTING = {
    "grpo": "grpo.rewards",
    "distill": "distill.teacher",
    "classify": "head=classify",
    "reward": "head=reward",
    "custom": "loss",
}
_LABELLED = "rows with a true or false label"


@dataclass(frozen=True)
class Method:
    """An objective's class with its settings: all that is known of it before the models are loaded."""

    name: str  # as the `objective` setting has it
    kind: type[Objective]
    settings: Any
    identity: dict[str, Any]  # its settings that decide the result

    @property
    def needs(self) -> Needs:
        """The models that the objective needs besides the one that trains."""
        return self.kind.needs(self.settings)

    @property
    def users_loss(self) -> UsersLoss | None:
        """The user's own loss, if the `loss` setting names one."""
        return self.settings if isinstance(self.settings, UsersLoss) else None

    def objective(self, context: Context) -> Objective:
        """Builds the objective, given the loaded models."""
        return self.kind(context, self.settings)


def choose_method(config: Config, data: Datasets) -> Method:
    """Returns the method that the settings name, or else the one that they and the rows imply."""
    has_pairs = _all_or_none(data, "pairs", "preference pairs")
    has_labels = _all_or_none(data, "labelled", _LABELLED)
    head = data.task.kind if data.task.has_head else None
    name = _objective_name(config, head, has_pairs, has_labels)
    kind = objective_class(name, config.dpo.loss if name == "dpo" else None)
    _check_rows(config, name, kind, has_pairs, has_labels)
    check_scorers(config, data.task)
    _check_sampling(config)

    settings = _settings_of(name, config, data)
    identity = kind.identity(settings)
    if identity is None:
        identity = {"objective": name}
    if config.samples_to_train:
        identity |= {"sampling": _sampling_identity(config)}
    return Method(name, kind, settings, identity)


def method_without_data(files: ModelFiles) -> Method:
    """Returns the method that the settings name or imply, taking the rows to be of its kind. It can only be planned."""
    config = files.config
    head = files.task.kind if files.base.labels else None
    expects_labels = config.kto != Kto() or bool(config.data.label)
    name = _objective_name(config, head, config.dpo != Dpo(), expects_labels)
    kind = objective_class(name, config.dpo.loss if name == "dpo" else None)
    _check_rows(config, name, kind, kind.takes_pairs, kind.takes_labels)
    _check_sampling(config)
    return Method(name, kind, getattr(config, name, None), identity={})


def chat_writer_for(files: ModelFiles) -> ChatWriter | None:
    """Returns the writer of a model's general chats, or None if it can have none. In that case it refuses `retain`."""
    if files.config.init == "random":
        cause = "it starts from random weights, and so has nothing to forget"
    elif files.base.labels:
        cause = "it has a scoring head"
    elif files.lacks_tokenizer:
        cause = "it has no tokenizer"
    else:
        try:
            return ChatWriter(files.base, files.training_template)
        except (BadRow, Refused) as error:
            cause = str(error).rstrip(".")
    if files.config.retain:
        raise Refused(f"retain needs general chats, and this model can't write any: {cause}. Leave retain out.")
    return None


def _settings_of(name: str, config: Config, data: Datasets) -> Any:
    """Returns the config's section of the objective's name, if there is one."""
    if name == "custom" and config.loss:
        return UsersLoss(config.loss, data)
    return getattr(config, name, None)


def _sampling_identity(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what is sampled in training."""
    settings = config.sampling.model_dump(mode="json", include={"top_p", "top_k", "stop"})
    return settings | {"temperature": config.training_temperature, "max_new_tokens": config.training_max_new_tokens}


def _objective_name(config: Config, head: str | None, has_pairs: bool, has_labels: bool) -> str:
    """Resolves `objective=auto`, and refuses an objective that is unknown or doesn't go with the other settings."""
    implied = _implied_objective(config, head)
    name = config.objective
    if name == "auto":
        if implied:
            return implied
        if has_pairs:
            return "dpo"
        return "kto" if has_labels else "sft"
    if name not in OBJECTIVES:
        raise Refused(f'objective is "{name}"{did_you_mean(name, OBJECTIVES)}; it takes auto, {", ".join(OBJECTIVES)}.')
    if implied and name != implied:
        raise Refused(f"objective={name} contradicts {_REQUIRED_SETTING[implied]}.")
    if not implied and name in _REQUIRED_SETTING:
        raise Refused(f"objective={name} needs {_REQUIRED_SETTING[name]}.")
    return name


def _implied_objective(config: Config, head: str | None) -> str | None:
    """Returns the objective that a scoring head or another setting implies, if any does."""
    if head:
        return head
    if config.grpo:
        return "grpo"
    if config.distill:
        return "distill"
    if config.loss:
        return "custom"
    return None


def _check_rows(config: Config, name: str, kind: type[Objective], has_pairs: bool, has_labels: bool) -> None:
    """Refuses rows that the objective can't train on, and settings that don't apply to these rows."""
    if not has_pairs and (kind.takes_pairs or config.dpo != Dpo()):
        setting = f"objective={name}" if kind.takes_pairs else "dpo"
        raise Refused(
            f"{setting} is set, but the data holds no preference pairs: rows with a chosen and a rejected reply."
        )
    if name == "custom" and (has_pairs or has_labels):
        raise Refused(f"loss takes the place of cross-entropy, and isn't for preference pairs or {_LABELLED}.")
    if has_pairs and not kind.takes_pairs:
        raise Refused(
            f"objective={name} would train on the rejected replies of the preference pairs. Use objective=dpo."
        )
    if name == "reward" and config.dpo != Dpo():
        raise Refused("dpo is set, and head=reward has no use for it.")
    if not has_labels and (kind.takes_labels or config.kto != Kto()):
        setting = f"objective={name}" if kind.takes_labels else "kto"
        raise Refused(f"{setting} is set, but the data holds no {_LABELLED}.")
    if has_labels and not kind.takes_labels:
        raise Refused(f"objective={name} would learn the replies labelled false too. Use KTO, or leave those rows out.")
    if has_labels and config.batch.examples == 1:
        raise Refused("KTO takes its baseline from the step's other rows. Raise batch.examples.")
    if has_pairs and config.data.train_on != "assistant":
        raise Refused("data.train_on doesn't apply to preference pairs, whose targets are the replies that differ.")
    if config.data.train_on == "all" and (has_labels or config.samples_to_train or config.head):
        raise Refused(f"data.train_on=all doesn't apply to {name}, whose targets are fixed.")


def check_scorers(config: Config, task: Task) -> None:
    """Refuses `eval.metrics` and `eval.best` for a method that has its own scores."""
    if config.eval.scorers and task.kind != "replies":
        advice = "Add the scorer to grpo.rewards; a weight of 0 only logs it." if config.grpo else "Leave them out."
        raise Refused(f"eval.metrics and eval.best don't apply to a method that has its own scores. {advice}")


def check_replayed_experts(config: Config, spec: ModelSpec) -> None:
    """Refuses `grpo.replay_experts` for a model that has no experts to record."""
    if not config.replays_experts:
        return
    if not spec.is_tuned:
        raise Refused(
            f"grpo.replay_experts can't be used: because of {spec.meta_model.limiting_reason}, this model trains "
            "through its transformers class, whose routers Sapwood doesn't control. Leave it out."
        )
    if not spec.meta_model.config.has_experts:
        raise Refused("grpo.replay_experts is for a mixture of experts, and this model has none. Leave it out.")


def _check_sampling(config: Config) -> None:
    """Refuses `sampling` settings with which a run couldn't train on its own samples."""
    if config.samples_to_train and config.sampling.constraint_key:
        raise Refused(
            f"{config.sampling.constraint_key} is for eval and predict. Training samples freely, since it can learn "
            "only from samples that follow the model's own probabilities."
        )
    if config.grpo and not config.training_temperature:
        raise Refused("At sampling.temperature=0 a group's samples are all the same, so GRPO would learn nothing.")


def _all_or_none(data: Datasets, field: str, description: str) -> bool:
    """Returns whether every example is of the kind that a field of the data's totals counts. It refuses a mixture."""
    datasets = [(source.path, dataset) for source, dataset in data.train]
    datasets += [(f"the evaluation set {name}", dataset) for name, dataset in data.evals.items()]
    with_kind = [name for name, dataset in datasets if getattr(dataset.totals, field)]
    if not with_kind:
        return False
    with_others = [name for name, dataset in datasets if getattr(dataset.totals, field) < len(dataset)]
    if with_others:
        raise Refused(
            f"A run takes only {description}, or none. "
            f"There are some in {with_kind[0]}, and other rows in {with_others[0]}."
        )
    return True
