"""Which weights train."""

from torch import nn

from sapwood._config.schema import Lora
from sapwood._errors import Refused, did_you_mean
from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.layers import Projection


def projections(model: nn.Module) -> dict[str, Projection]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Projection)}


def add_adapters(model: Model, lora: Lora, new_rows: range) -> None:
    """Freezes the model, which is still on the meta device, and adapts the projections that `lora` names."""
    model.requires_grad_(False)
    known, chosen = projections(model), set[str]()
    for target in lora.targets:
        if not (matches := [name for name in known if target == "all" or f".{name}".endswith(f".{target}")]):
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in known)
            raise Refused(
                f"lora.targets names {target}{did_you_mean(target, kinds)}; the model has {', '.join(kinds)}."
            )
        chosen.update(matches)
    for name in chosen:
        known[name].adapt(name, lora.rank, lora.scale, lora.dropout, lora.dora)
    if new_rows:
        if not isinstance(model, Decoder):
            raise Refused("This model trains through transformers, where new_tokens needs all weights to train.")
        model.embeddings[0].train_rows(new_rows)
        model.lm_head.train_rows(new_rows, model.embeddings[0].token_adapter if model.shape.tied else None)
