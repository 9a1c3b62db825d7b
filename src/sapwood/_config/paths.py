"""Rewrites the paths in a config: to make them absolute, or to point its data sources at other places."""

import os
from collections.abc import Callable

from sapwood._config.data import Data, Source
from sapwood._config.methods import Grpo
from sapwood._config.schema import Config
from sapwood._config.scorers import with_absolute_path
from sapwood._remote import is_url


def anchored(config: Config) -> Config:
    """Returns the config with its paths absolute, so that it means the same from any folder."""
    config = with_sources_at(config, _absolute_source_path)
    config = _with_sources_changed(config, lambda source: {"image_root": _absolute(source.image_root)})
    metrics = tuple(map(with_absolute_path, config.eval.metrics))
    changes: dict[str, object] = {
        "model": _absolute_if_exists(config.model),
        "tokenizer": _absolute_if_exists(config.tokenizer),
        "output": _absolute(config.output),
        "resume_from": _absolute_if_exists(config.resume_from),
        "dpo": config.dpo.model_copy(update={"reference": _absolute_if_exists(config.dpo.reference)}),
        "eval": config.eval.model_copy(update={"metrics": metrics}),
        "data": _data_with_absolute_paths(config.data),
        "checkpoint": config.checkpoint.model_copy(update={"mirror": _absolute(config.checkpoint.mirror)}),
        "callbacks": tuple(map(with_absolute_path, config.callbacks)),
        "loss": with_absolute_path(config.loss) if config.loss else None,
    }
    if config.grpo:
        changes["grpo"] = _grpo_with_absolute_paths(config.grpo)
    if not config.judge.url:  # with one, the model is a server's id
        changes["judge"] = config.judge.model_copy(update={"model": _absolute_if_exists(config.judge.model)})
    if config.distill:
        teacher = _absolute_if_exists(config.distill.teacher)
        changes["distill"] = config.distill.model_copy(update={"teacher": teacher})
    return config.model_copy(update=changes)


def _absolute(name: str | None) -> str | None:
    """Returns a local path as an absolute one. A URL, or None, is returned as it is."""
    if not name or is_url(name):
        return name
    return os.path.abspath(os.path.expanduser(name))


def _absolute_if_exists(name: str | None) -> str | None:
    """Returns a name as an absolute path only if something is there, since it may be a hub name."""
    if name and os.path.exists(os.path.expanduser(name)):
        return _absolute(name)
    return name


def _absolute_source_path(name: str) -> str:
    is_glob = any(mark in name for mark in "*?[")
    path = _absolute(name) if is_glob else _absolute_if_exists(name)
    return path or name


def _data_with_absolute_paths(data: Data) -> Data:
    chat_template = data.chat_template
    if chat_template not in ("none", "basic"):
        chat_template = _absolute_if_exists(chat_template)
    changes = {
        "chat_template": chat_template,
        "image_root": _absolute(data.image_root),
        "cache": _absolute(data.cache),
        "transform": with_absolute_path(data.transform) if data.transform else None,
    }
    return data.model_copy(update=changes)


def _grpo_with_absolute_paths(grpo: Grpo) -> Grpo:
    rewards = []
    for reward in grpo.rewards:
        rewards.append({with_absolute_path(name): weight for name, weight in reward.items()})
    tools = tuple(map(with_absolute_path, grpo.tools))
    episodes = {key: with_absolute_path(name) for key, name in grpo if key in ("environment", "agent") and name}
    return grpo.model_copy(update={"rewards": tuple(rewards), "tools": tools, **episodes})


def with_sources_at(config: Config, place_for: Callable[[str], str]) -> Config:
    """Returns the config with the path of every training and evaluation source replaced by `place_for(path)`."""
    return _with_sources_changed(config, lambda source: {"path": place_for(source.path)})


def _with_sources_changed(config: Config, changes_to: Callable[[Source], dict[str, str | None]]) -> Config:
    """Returns the config with `changes_to(source)` applied to every source. An empty value changes nothing."""

    def changed(source: Source) -> Source:
        changes = {key: value for key, value in changes_to(source).items() if value}
        return source.model_copy(update=changes)

    evaluation = config.data.eval
    if isinstance(evaluation, dict):
        evaluation = {name: tuple(map(changed, sources)) for name, sources in evaluation.items()}
    train = config.data.train
    if train:
        train = tuple(map(changed, train))
    data = config.data.model_copy(update={"train": train, "eval": evaluation})
    return config.model_copy(update={"data": data})
