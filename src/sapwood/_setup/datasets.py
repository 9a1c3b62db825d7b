"""Tokenizes a config's data for its model, and divides it into batches."""

from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._data.batching.batches import StoredBatches
from sapwood._data.batching.shares import steps_before
from sapwood._data.prepare import Datasets, prepare, rules_for
from sapwood._data.read.constraints import constraint_columns
from sapwood._errors import Refused
from sapwood._evaluation.judge.rubric import rubric_columns
from sapwood._setup.model_files import ModelFiles


def prepare_data(files: ModelFiles, eval_only: bool = False, quiet: bool = False) -> Datasets:
    """Returns the config's data, tokenized for this model.

    `rules` say how a record becomes tokens, such as its maximum length. `files.rules` are another thing: how the
    release that began the run read data, which the run keeps to when it is resumed.
    """
    base = files.base
    data = files.config.data
    rules = rules_for(data, base.context, base.text_config.vocab_size)
    if rules.max_length > base.context:
        message = f"data.max_length is over the {base.context:,} positions that the model was made for."
        if base.config.model_type == "gpt2":  # its positions are a learned table, with no rows past its end
            raise Refused(message)
        warn(message)
    return prepare(
        data,
        files.training_template,
        rules,
        files.task,  # what rows are read as: replies to learn, prompts to sample from, or inputs to a scoring head
        held_out_by=files.rules.held_out_by,  # what decides whether a row is held out for evaluation
        is_literal=files.rules.is_literal,  # whether rows are taken as they stand, with marks like `<image>` as text
        asked_as=files.recorded_format,  # the chat format for evaluation sets, if a run has recorded one
        eval_only=eval_only,
        quiet=quiet,
        used_later=_columns_used_later(files.config),
        why_no_stream=_why_no_stream(files),
    )


def _why_no_stream(files: ModelFiles) -> str | None:
    """Returns why a run needs all of its rows before it starts, or None if it doesn't."""
    config = files.config
    if files.task.kind != "replies":
        return "only runs that learn the rows' own tokens stream"
    if config.loss:
        return "a loss of your own is given whole rows"
    if config.sampling.choices == "auto":
        return "sampling.choices=auto takes the answers of all rows"
    if files.training_template.images and config.data.stream == "auto":
        return "its rows may have images (if they have none, set data.stream=true)"
    return None


def _columns_used_later(config: Config) -> set[str]:
    """Returns the columns that give no tokens, and that sampling or the judge reads."""
    columns = constraint_columns(config.sampling)
    if config.uses_judge and config.judge.rubric:
        columns |= rubric_columns(config.judge.rubric)
    return columns


def training_data(files: ModelFiles) -> Datasets:
    """Returns the config's data, and refuses a config that has none to train on."""
    if not files.config.data.train:
        raise Refused("data.train isn't set. Give a file, folder, glob or hub data set, as in data.train=chats.jsonl")
    return prepare_data(files)


def batches_of(config: Config, data: Datasets, done: int = 0, position: int = 0) -> StoredBatches:
    """Returns a run's batches after its first `done` steps, which ended at the data position `position`.

    For a run that streams, they are as many as it takes, but go round and round its sample. Checks and plans use those.
    """
    batch = config.batch
    steps = config.steps
    if data.stream and not steps:
        steps = data.stream.steps_in(config.epochs, batch.examples, batch.tokens)
    sampler = data.sampler(config.seed, _change_times(config, data, steps))
    return StoredBatches(sampler, batch.examples, batch.tokens, config.epochs, steps, done, position)


def _change_times(config: Config, data: Datasets, steps: int | None) -> list[int]:
    """Returns how many tokens come before each change of the sources' weights. Without `steps`, `epochs` count."""
    batch = config.batch
    times: list[int] = []
    for fraction in data.weight_changes:
        sampler = data.sampler(config.seed, times)
        if not steps:
            time = round(fraction * config.epochs * sampler.tokens_in_a_pass)
        elif batch.tokens:
            time = steps_before(fraction, steps) * batch.tokens
        else:
            position = steps_before(fraction, steps) * (batch.examples or 1)
            time = next(sampler.from_position(position)).start
        times.append(max([time, *times]))
    return times
