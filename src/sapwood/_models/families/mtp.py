"""Adds a checkpoint's multi-token prediction (MTP) layer to a model, or leaves it out again.

The layer goes by the name that one more layer of the model would have, wherever the files keep it.
"""

import re
from dataclasses import replace

from sapwood._models.config import ModelConfig
from sapwood._models.files.pretrained import PretrainedModel

# DeepSeek's files repeat the embedding and the head within the layer. These are the copies' names there.
TABLE_COPIES = {"embedding": "embed_tokens.weight", "head": "shared_head.head.weight"}


def with_mtp(model: ModelConfig) -> ModelConfig:
    """Returns the model with its family's MTP layer, whose tensors are then no longer just carried to the export."""
    assert model.mtp
    prefix = model.block_prefix(len(model.layers))
    stored_names = {prefix + within: stored for within, stored in model.mtp.stored_names.items()}
    carried = [pattern for pattern in model.carried if not re.fullmatch(pattern, prefix)]
    carried += [re.escape(prefix + name) for name in TABLE_COPIES.values()]
    return replace(
        model,
        layers=(*model.layers, model.mtp.layer),
        has_mtp=True,
        stored_names={**stored_names, **model.stored_names},
        carried=tuple(carried),
    )


def files_hold_mtp(base: PretrainedModel, model: ModelConfig) -> bool:
    """Returns whether the base's files hold an MTP layer. Many fine-tunes have dropped it, whatever the config says."""
    if not model.mtp:
        return False
    stored_names = model.mtp.stored_names
    first_norm = stored_names.get("enorm.", stored_names[""] + "enorm.") + "weight"
    counts = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    is_declared = any(base.text_settings.get(name) for name in counts)
    return first_norm in base.stored_names(may_download=is_declared)
