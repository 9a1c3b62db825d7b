"""The settings for generating replies, and for evaluating."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sapwood._config.json_schema import as_json_text
from sapwood._config.scorers import BUILT_IN, JUDGE, NAMED_SCORERS, Scorer, is_code, title_of
from sapwood._config.values import COLUMN_FIELD, Amount, Auto, Count, Section, Share, Text, Whole, listed, names

MAX_CHOICES = 2048
DEFAULT_MAX_NEW_TOKENS = 512
# Results already use these names, so a scorer can't.
_RESERVED_TITLES = (
    *("examples", "loss", "perplexity", "sets", "metrics", "labels", "reward_accuracy", "reward_margin"),
    *("set", "file", "line", "sample", "prompt", "expected", "prediction", "match", "finish_reason", "cut_replies"),
)


def column_in(setting: str) -> str | None:
    """Returns the column that a setting names, if the whole setting is one `{column}` field."""
    match = COLUMN_FIELD.fullmatch(setting)
    return match[1] if match else None


def _with_braces_restored(given: Any) -> Any:
    """Returns `{column}` for the mapping that YAML makes of that text without quotes, and any other value as it is."""
    if isinstance(given, Mapping) and len(given) == 1:
        ((name, value),) = given.items()
        if value in (None, "") and name != "const" and column_in(f"{{{name}}}"):
            return f"{{{name}}}"
    return given


class Sampling(Section):
    """How `predict`, `eval`, `chat` and training draw replies."""

    temperature: Amount | Auto = "auto"
    """0 is greedy. `auto`: greedy, or 1 in training, or if `top_p`, `top_k` or `samples` is set."""
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    """Draw from the fewest likeliest tokens that have this much of the probability."""
    top_k: Whole = 0
    """Draw from this many likeliest tokens; 0 for all."""
    max_new_tokens: Count | Auto = "auto"
    """The longest reply. `auto`: `eval.max_new_tokens`."""
    samples: Count = 1
    """Replies to each row."""
    stop: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Strings that end a reply, as the model's stop tokens do. They aren't part of it."""
    choices: Auto | Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    """The only replies that may be given. `auto`: the answers in `data.train`. `{column}`: each row's own list."""
    json_schema: Text | None = None
    """The JSON schema that replies must follow: a file, a mapping, or `{column}` for each row's own."""
    probabilities: bool = False
    """With `choices`, `predict` adds each choice's probability. That costs all the choices' tokens for every row."""
    speculate: bool | Auto = "auto"
    """Draft tokens from the prompt, other samples or an MTP layer. No reply changes. `auto`: only while that pays."""
    batch: Count | Auto = "auto"
    """Most replies that a device decodes together. It changes speed and memory only."""

    @field_validator("choices", mode="before")
    @classmethod
    def _parse_choices(cls, given: Any) -> Any:
        if given in (None, "auto"):
            return given
        if not isinstance(given, str):
            given = [_with_braces_restored(choice) for choice in listed(given)]
        if any(isinstance(choice, bool) for choice in listed(given)):
            raise ValueError("should have yes, no, true and false in quotes, or YAML forgets how they were spelled")
        return names(given)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _parse_json_schema(cls, given: Any) -> Any:
        """Keeps a schema as its JSON text, so that a run's config has the schema itself, and needs no file."""
        given = _with_braces_restored(given)
        if given is None or (isinstance(given, str) and column_in(given)):
            return given
        return as_json_text(given)

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        if self.choices and self.stop:
            raise ValueError("takes choices or stop, not both")
        if self.choices and self.json_schema:
            raise ValueError("takes choices or json_schema, not both. Set one of them to null")
        if self.probabilities and not self.choices:
            raise ValueError("has probabilities=true, which needs choices, as in sampling.choices=[yes,no]")
        return self

    @property
    def constraint_key(self) -> str | None:
        """The dotted key of the setting that restricts replies, if one does."""
        if self.choices:
            return "sampling.choices"
        return "sampling.json_schema" if self.json_schema else None

    @property
    def fixed_json_schema(self) -> dict[str, Any] | None:
        """The schema that every reply must follow, or None if there is none or each row has its own."""
        if not self.json_schema or column_in(self.json_schema):
            return None
        return dict(json.loads(self.json_schema))

    @property
    def effective_temperature(self) -> float:
        """The temperature outside training, with `auto` resolved."""
        if self.temperature != "auto":
            return self.temperature
        is_random = self.top_p < 1 or self.top_k > 0 or self.samples > 1
        return 1.0 if is_random else 0.0


class Eval(Section):
    """When and how much to evaluate, and by what."""

    every: Count | None = None
    """Steps between evaluations, besides those before the first step and after the last."""
    limit: Count | None = None
    """Evaluate only this many examples of each set, spread evenly over it."""
    max_new_tokens: Count | Auto = "auto"
    """The longest reply. `auto`: twice the longest that was trained or is expected, and at least 512."""
    patience: Count | None = None
    """Stop after this many evaluations without a new best. The result is then the best checkpoint, not the last."""
    metrics: Annotated[tuple[Scorer, ...], BeforeValidator(names)] = ()
    """Scorers of replies, in `eval` and during training: `exact_match`, `final_number`, `valid_json`, `tool_call`,
    `judge`, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    best: Text = "loss"
    """What makes a checkpoint the best: the lowest `loss`, or the highest score by the scorer of this name."""

    @property
    def scorers(self) -> dict[str, str]:
        """Each scorer, by the title that its score goes under. A built-in one that `best` names is among them."""
        scorers = {}
        if self.best in NAMED_SCORERS:
            scorers[self.best] = self.best
        for scorer in self.metrics:
            scorers[title_of(scorer)] = scorer
        return scorers

    @property
    def code(self) -> list[str]:
        """The names of the scorers that are the user's own functions."""
        return list(filter(is_code, self.metrics))

    @property
    def uses_judge(self) -> bool:
        """Whether the judge is among the scorers."""
        return JUDGE in self.scorers.values()

    @property
    def reads_rows(self) -> bool:
        """Whether a scorer needs each question's original row."""
        return any(scorer not in BUILT_IN for scorer in self.scorers.values())

    @property
    def best_title(self) -> str:
        """The title of the score that decides which checkpoint is the best."""
        return title_of(self.best)

    @model_validator(mode="after")
    def _check_titles(self) -> Self:
        titles = [title_of(scorer) for scorer in self.metrics]
        for scorer, title in zip(self.metrics, titles, strict=True):
            shadows_built_in = title in BUILT_IN and scorer != title
            if titles.count(title) > 1 or title in _RESERVED_TITLES or shadows_built_in:
                raise ValueError(f'has two results that would be called "{title}". Rename the function')
        if self.best_title not in ("loss", *self.scorers):
            raise ValueError(f"has best={self.best}, which is neither loss nor one of its metrics")
        return self
