"""Computes a run's identity: the settings and fingerprints that decide its result, which can't change on resuming."""

import json

from sapwood._config.load import flattened
from sapwood._runs.record import Identity
from sapwood._setup.rollouts import RolloutSetup
from sapwood._setup.run_setup import RunSetup

_DECISIVE_SETTINGS = {
    "seed": True,
    "init": True,
    "batch": {"examples", "tokens"},
    "optimizer": True,
    "schedule": True,
    "lora": True,
}


def identity_of(setup: RunSetup, rollouts: RolloutSetup | None) -> Identity:
    """Returns a run's identity. It reads the models' weights, so one rank finds it for all."""
    config = setup.config
    settings = config.model_dump(mode="json", by_alias=True, include=_DECISIVE_SETTINGS)  # type: ignore[arg-type]
    if config.lora:
        settings["lora"] |= {"alpha": config.lora.effective_alpha, "targets": sorted(config.lora.targets)}
        settings["lora"]["quantize"] = config.lora.quantize if config.is_quantized else None
    if config.qat:
        settings["qat"] = config.qat
    settings |= setup.method.identity
    if setup.data.weight_changes:
        settings["the steps over which the sources' weights change"] = setup.batches().total
    if setup.data.stream:
        settings["data.stream"] = True
    if config.retain:
        settings["retain"] = config.retain
    settings |= {
        "new_tokens": list(config.new_tokens),
        "vision.train": False if config.vision.train == "none" else config.vision.train,
        "vision.processor": json.dumps(config.vision.processor, sort_keys=True) if config.vision.processor else None,
        "load_balance": False if config.load_balance == "auto" else [config.load_balance],
    }
    return dict(flattened(settings)) | {"optimizer.lr": setup.peak_lr} | _fingerprints(setup, rollouts)


def _fingerprints(setup: RunSetup, rollouts: RolloutSetup | None) -> dict[str, str | None]:
    """Returns digests of the data and the models, which are known by their content wherever they lie."""
    second_model = setup.reference
    if setup.frozen and setup.frozen.is_teacher:
        second_model = setup.frozen.spec
    columns = None
    if rollouts:
        columns = rollouts.columns_fingerprint(setup.data.whole)
    elif setup.method.users_loss:
        columns = setup.method.users_loss.columns_fingerprint()
    return {
        "data": setup.data.fingerprint,
        "base": setup.model.files.base.fingerprint(with_weights=setup.config.init == "pretrained"),
        "reference": second_model.base.fingerprint(with_weights=True) if second_model else None,
        "columns": columns,
        "reward_models": rollouts.models_fingerprint() if rollouts else None,
        "judge": rollouts.judge.fingerprint() if rollouts and rollouts.judge else None,
    }
