"""Which projections get an adapter."""

from torch import nn

from sapwood._config.schema import Lora
from sapwood._errors import Refused, did_you_mean
from sapwood._models.layers import AdapterConfig, projections

_TABLES = ("lm_head", "embed_tokens", "wte")


def _is_named(name: str, target: str) -> bool:
    return target == "all" or f".{name}".endswith(f".{target}")


def adapter_for(name: str, lora: Lora | None, in_place: bool) -> AdapterConfig | None:
    if lora is None or not any(_is_named(name, target) for target in lora.targets):
        return None
    return AdapterConfig(name, lora.rank, lora.scale, lora.dropout, lora.dora, in_place)


def check_targets(model: nn.Module, lora: Lora) -> None:
    names = list(projections(model))
    for target in lora.targets:
        if target.rpartition(".")[2] in _TABLES:
            raise Refused(
                f"lora.targets, or the adapter that is to go on, names {target}. Sapwood trains adapters only in the "
                "blocks. An adapter that has one there is merged in if lora is left out."
            )
        if not any(_is_named(name, target) for name in names):
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in names)
            raise Refused(
                f"lora.targets names {target}{did_you_mean(target, kinds)}; the model has {', '.join(kinds)}."
            )
