"""The objectives by name, and which of them a run takes."""

from importlib import import_module
from typing import Any

from sapwood._config.schema import Config, Dpo
from sapwood._data.prepare import Datasets
from sapwood._errors import Refused, did_you_mean
from sapwood._objectives.base import Objective

# The value of the `objective` setting, and the file and class in this package.
OBJECTIVES = {
    "sft": "sft.SFT",
    "dpo": "dpo.DPO",
}


def objective_for(config: Config, data: Datasets) -> Objective:
    """Refuses data and settings that the objective can't honour."""
    has_pairs, name = _has_pairs(data), config.objective
    if name == "auto":
        name = "dpo" if has_pairs else "sft"
    if name not in OBJECTIVES:
        raise Refused(f'objective is "{name}"{did_you_mean(name, OBJECTIVES)}; it takes auto, {", ".join(OBJECTIVES)}.')
    module, _, class_name = OBJECTIVES[name].partition(".")
    kind: type[Objective] = getattr(import_module(f"{__package__}.{module}"), class_name)
    if not has_pairs and (kind.takes_pairs or config.dpo != Dpo()):
        asked = f"objective={name}" if kind.takes_pairs else "dpo"
        raise Refused(
            f"{asked} is set, but the data holds no preference pairs: rows with a chosen and a rejected reply."
        )
    if has_pairs and not kind.takes_pairs:
        raise Refused(
            f"objective={name} would train on the rejected replies of the preference pairs. Use objective=dpo."
        )
    if has_pairs and config.data.train_on != "assistant":
        raise Refused("data.train_on doesn't apply to preference pairs, whose targets are the replies that differ.")
    return kind(config)


def _has_pairs(data: Datasets) -> bool:
    datasets = [(source.path, dataset) for source, dataset in data.train]
    datasets += [(f"the evaluation set {name}", dataset) for name, dataset in data.evals.items()]
    with_pairs = [name for name, dataset in datasets if dataset.totals.pairs]
    if with_pairs and (others := [name for name, dataset in datasets if dataset.totals.pairs < len(dataset)]):
        raise Refused(
            f"A run takes only preference pairs, or none. There are pairs in {with_pairs[0]}, "
            f"and other rows in {others[0]}."
        )
    return bool(with_pairs)


def method_of(identity: dict[str, Any]) -> str:
    """In words, for a stored run."""
    if "objective" in identity:
        return f"the {identity['objective']} objective"
    if "dpo.loss" in identity:
        return "preference tuning"
    return "fine-tuning" if identity["init"] == "pretrained" else "pretraining"
