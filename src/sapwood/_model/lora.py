"""Which weights train, and in which number format each is kept."""

from torch import nn

from sapwood._config.schema import Lora
from sapwood._errors import Refused, did_you_mean
from sapwood._model.layers import Projection


def projections(model: nn.Module) -> dict[str, Projection]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Projection)}


def add_adapters(model: nn.Module, lora: Lora) -> None:
    """Freezes the model, which is still on the meta device, and adapts the projections that `lora` names."""
    model.requires_grad_(False)
    known = projections(model)
    for target in lora.targets:
        matches = [name for name in known if target == "all" or f".{name}".endswith(f".{target}")]
        if not matches:
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in known)
            raise Refused(
                f"lora.targets names {target}{did_you_mean(target, kinds)}; the model has {', '.join(kinds)}."
            )
        for name in matches:
            known[name].adapt(name, lora.rank, lora.scale, lora.dropout)
