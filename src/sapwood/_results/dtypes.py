"""Chooses the dtype in which a run's weights are exported."""

from collections.abc import Collection

import torch

from sapwood._errors import Refused
from sapwood._export.rounding import choose_export_dtype
from sapwood._models.execution import DTYPES
from sapwood._models.files.sources import TensorSource
from sapwood._results.weights import full_weights, weights_before_training
from sapwood._setup.model_setup import ModelSetup


def choose_dtype(
    setup: ModelSetup, trained: TensorSource, usual: torch.dtype, ignored: Collection[str] = ()
) -> torch.dtype:
    """Returns the dtype that was asked for, or else the `usual` one unless that would round the training away.

    The `ignored` weights are stored in another way, so they don't count.
    """
    config = setup.config
    if config.export.dtype != "auto":
        return DTYPES[config.export.dtype]
    if config.qat == "q4_0":  # its values are exact in no narrower dtype
        return torch.float32
    if config.init == "random":
        return usual
    adapted_modules = [name.partition(".lora_")[0] for name in trained.shapes if ".lora_" in name]
    adapted_weights = {f"{module}.weight" for module in adapted_modules}
    try:
        before = weights_before_training(setup)
    except Refused:  # a run of all weights may have outlived its base's, and then only fp32 is sure to keep it
        return torch.float32
    after = full_weights(setup, trained)
    changed_names = adapted_weights if adapted_weights else trained.shapes
    return choose_export_dtype(usual, before, after, set(changed_names) - set(ignored))
