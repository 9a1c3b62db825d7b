"""The settings of the judge, which is a language model that scores replies by a rubric."""

import re
from typing import Self

from pydantic import model_validator

from sapwood._config.values import Section, Text

KEY_VARIABLE = "SAPWOOD_JUDGE_API_KEY"


def has_secret(url: str) -> bool:
    """Returns whether a server's URL has a login or a query, either of which may hold a key."""
    return bool(re.search(r"^([^/]*//)?[^/]*@|\?", url))


class JudgeSettings(Section):
    """The model that gives the score `judge`, in `eval.metrics`, `eval.best` and `grpo.rewards`."""

    model: Text | None = None
    """A hub name, a folder or a run; with `url`, the served model's id."""
    url: Text | None = None
    """An OpenAI-compatible server. The key is `SAPWOOD_JUDGE_API_KEY`."""
    rubric: Text | None = None
    """What the judge is asked, with `{prompt}`, `{completion}` and `{column}` fields, and a scale such as "1 to 5"."""

    @model_validator(mode="after")
    def _check_no_secret(self) -> Self:
        if has_secret(self.url or ""):
            raise ValueError(f"has a url with a login or query, which would be saved. Put the key in {KEY_VARIABLE}")
        return self
