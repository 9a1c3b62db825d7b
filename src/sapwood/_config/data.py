"""The settings under `data`."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from sapwood._config.scorers import Function
from sapwood._config.values import Amount, Auto, Count, Fraction, Positive, Section, Size, Text, listed, names


class Columns(Section):
    """Which of a row's columns to train on."""

    prompt: Text | None = None
    """A column name, or text with `{column}` fields. Training needs `response` too."""
    response: Text | None = None
    """What the model should answer, in the same form. Alone, it goes with a prompt under one of the usual names."""
    text: Text | None = None
    """The same, for plain text."""
    system: Text | None = None
    """The system prompt for rows that have none."""
    image: Text | None = None
    """A column of images: paths, data URLs or bytes. One that is named `image` or `images` needn't be named."""
    image_root: Text | None = None
    """The folder that images' paths start from; by default, that of the file which names them."""
    label: Text | None = None
    """A column that says whether a row's reply is good or bad, for KTO: true or false, 1 or 0, yes or no."""

    @model_validator(mode="after")
    def _check_text_or_prompt(self) -> Self:
        if self.text and (self.prompt or self.response):
            raise ValueError("takes either text, or prompt and response, not both")
        return self


def _starts_at_zero(schedule: dict[float, float]) -> dict[float, float]:
    if 0 not in schedule:
        raise ValueError("needs a weight for the start of the run, as in {0: 1, 0.9: 5}")
    if not any(schedule.values()):
        raise ValueError("is zero throughout, so leave the source out")
    return schedule


Weight = Annotated[
    Annotated[Positive, Tag("[constant]")]
    | Annotated[dict[Fraction, Amount], AfterValidator(_starts_at_zero), Tag("[schedule]")],
    Discriminator(lambda value: "[schedule]" if isinstance(value, dict) else "[constant]"),
]


class Source(Columns):
    """Where some of the data comes from."""

    path: Text
    """A file, folder or glob, here or in a store such as `s3://`; or a hub data set. In Python, also the rows."""
    weight: Weight | None = None
    """Its share of the tokens, relative to the others'. `{0: 1, 0.9: 5}` is 1, and 5 for the run's last tenth."""
    limit: Count | None = None
    """Read only this many rows."""
    name: Text | None = None
    """The subset of a hub data set, or of a folder whose README lists them."""
    split: Text | None = None
    """The split of a hub data set or a folder; `train` by default, and for `eval` its `validation` or `test`."""
    revision: Text | None = None
    """A hub data set's branch, tag or commit."""
    sheet: Text | None = None
    """Which of a workbook's sheets; `data.sheet` by default."""

    @property
    def weight_changes(self) -> list[float]:
        """The fractions of the run at which its weight changes."""
        return [fraction for fraction in self.weight if fraction] if isinstance(self.weight, dict) else []

    def weight_at(self, fraction: float) -> float:
        """Returns the source's weight once this fraction of the run is done."""
        if isinstance(self.weight, dict):
            return self.weight[max(start for start in self.weight if start <= fraction)]
        return self.weight or 1


def _sources(value: Any) -> Any:
    """Returns one source, or several, as a list in which each bare path has become `{"path": ...}`."""
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in listed(value)]


def _evaluation_sets(value: Any) -> Any:
    """Returns `data.eval` as a fraction or as a mapping of named sets. Sources without a name are called "eval"."""
    if isinstance(value, str):
        percentage = re.fullmatch(r"(\d*\.?\d+) ?%", value)
        if percentage:
            return float(f"{percentage[1]}e-2")
    has_named_sets = isinstance(value, dict) and "path" not in value
    if value is None or isinstance(value, int | float) or has_named_sets:
        return value
    return {"eval": value}


Sources = Annotated[tuple[Source, ...], Field(min_length=1), BeforeValidator(_sources)]
Evaluation = Annotated[
    Annotated[float, Field(gt=0, lt=1), Tag("[fraction]")] | Annotated[dict[str, Sources], Tag("[named]")],
    Discriminator(lambda value: "[named]" if isinstance(value, dict) else "[fraction]"),
    BeforeValidator(_evaluation_sets),
]


class Data(Columns):
    """What to train and evaluate on, and how it is tokenized."""

    train: Sources | None = None
    """A source, or a list of them."""
    eval: Evaluation | None = None
    """The same, a mapping of named sources, or a share of `train` to hold out, such as 0.1 or 10%."""
    sheet: Text | None = None
    """Which sheet to read, in a workbook that has several."""
    transform: Function | None = None
    """A function from a row to the row to train on, or to `None` to drop it. It is named as scorers are."""
    chat_template: Text | None = None
    """The model's by default; a Jinja file; `basic` for a base model; `none` for raw text."""
    template_args: dict[str, Any] = {}
    """Variables for the template, such as `enable_thinking`; used in training, `eval` and `chat` alike."""
    special_tokens: Literal["text", "parse"] = "text"
    """Whether text that spells a special token stays text or becomes that token."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Every assistant turn, the last one, or every token."""
    max_length: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """Most tokens in a sequence. `auto`: the model's context length, and windows of at most 2,048 for text."""
    long_rows: Literal["turns", "cut"] = "turns"
    """Keep a long chat's whole turns that fit, or stop in the middle of a turn."""
    shuffle: bool = True
    """`false` keeps file order."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """What to do when rows can't be trained on."""
    ignore: Annotated[tuple[Text, ...], BeforeValidator(names)] = ()
    """Columns and keys that mean nothing here, though their names suggest a mask, a label or an image."""
    stream: bool | Auto = "auto"
    """Read and tokenize the files as the run goes. `auto`: if they exceed 2 GB, or a `cache_limit` that is given."""
    cache_limit: Size | Auto = "auto"
    """The most that a streamed corpus takes up in the cache, such as `200GB`; 1 GB by default."""
    cache: Text | None = None
    """Where token stores and image features live; the user's cache folder by default."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        is_unweighted = [source.weight is None for source in self.train or ()]
        if any(is_unweighted) and not all(is_unweighted):
            raise ValueError("needs a weight for every source in train, or for none")
        for fraction in {0, *(fraction for source in self.train or () for fraction in source.weight_changes)}:
            if self.train and not any(source.weight_at(fraction) for source in self.train):
                raise ValueError(f"gives every source a weight of zero from {fraction:g} of the run on")
        if isinstance(self.eval, dict):
            for sources in self.eval.values():
                if any(source.weight for source in sources):
                    raise ValueError("takes weights only in train: every example in eval counts once")
        return self

    def columns_of(self, source: Columns) -> Columns:
        """Returns the column settings for a source: its own, and those of `data` where it has none.

        `prompt`, `response` and `text` come together from one or the other, except that a source may name only its
        `response` and take the prompt from `data`.
        """
        layout: Columns
        if source.prompt or source.text or (source.response and self.text):
            layout = source
            response = source.response
        elif self.text:
            layout = self
            response = self.response
        else:
            layout = self
            response = source.response or self.response
        others = {
            name: getattr(source, name) or getattr(self, name) for name in ("system", "image", "image_root", "label")
        }
        return Columns(prompt=layout.prompt, response=response, text=layout.text, **others)
