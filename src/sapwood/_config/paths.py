"""Paths in a config."""

import os

from sapwood._config.schema import Config, Source
from sapwood._config.scorers import with_absolute_path


def anchored(config: Config) -> Config:
    """The config with its paths absolute, so that it means the same from any folder."""

    def path(name: str | None, is_path: bool = False) -> str | None:
        expanded = os.path.expanduser(name or "")
        return os.path.abspath(expanded) if name and (is_path or os.path.exists(expanded)) else name

    def sources(group: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(
            one.model_copy(update={"path": path(one.path, any(c in one.path for c in "*?["))}) for one in group
        )

    data = config.data
    changes = {
        "train": data.train and sources(data.train),
        "eval": {name: sources(group) for name, group in data.eval.items()}
        if isinstance(data.eval, dict)
        else data.eval,
        "chat_template": data.chat_template if data.chat_template in ("none", "basic") else path(data.chat_template),
        "cache": path(data.cache, is_path=True),
    }
    paths = {"model": path(config.model), "tokenizer": path(config.tokenizer), "output": path(config.output, True)}
    paths["resume_from"] = path(config.resume_from)
    dpo = config.dpo.model_copy(update={"reference": path(config.dpo.reference)})
    evaluation = config.eval.model_copy(update={"metrics": tuple(map(with_absolute_path, config.eval.metrics))})
    sections: dict[str, object] = {"dpo": dpo, "eval": evaluation, "data": data.model_copy(update=changes)}
    if grpo := config.grpo:
        rewards = tuple({with_absolute_path(name): weight for name, weight in one.items()} for one in grpo.rewards)
        sections["grpo"] = grpo.model_copy(
            update={"rewards": rewards, "tools": tuple(map(with_absolute_path, grpo.tools))}
        )
    if distill := config.distill:
        sections["distill"] = distill.model_copy(update={"teacher": path(distill.teacher)})
    return config.model_copy(update={**paths, **sections})
