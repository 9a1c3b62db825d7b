"""`sapwood data`: reads and checks the data as training would, and summarizes it. It loads no weights."""

from functools import cache
from typing import Any

from sapwood._config.given_rows import as_json
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data import summary
from sapwood._data.chat.reply_parser import ReplyParser
from sapwood._data.label_checks import label_summary, labelled_rows
from sapwood._data.prepare import Datasets
from sapwood._data.store.originals import Rows
from sapwood._errors import Refused
from sapwood._evaluation.labels import are_labels, could_be_a_label
from sapwood._inference.replies import ReplyReader, StopCriteria
from sapwood._process import command_settings
from sapwood._setup.datasets import batches_of, training_data
from sapwood._setup.model_files import ModelFiles


@command_settings()
def data(config: Config, show: int) -> dict[str, Any]:
    """Returns the summary of a config's data, with the text of its first `show` examples."""
    if show < 0:
        raise Refused("--show takes a number of examples, zero or more.")
    files = ModelFiles(config)
    datasets = training_data(files)
    batches = batches_of(config, datasets)
    result = summary.counts(datasets, batches) | summary.details(datasets, batches, config.batch.share_prefixes)
    epochs = 0 if config.steps else config.epochs
    summary.warn_of_repeats(result, epochs)
    if datasets.stream:
        say(f"{summary.streaming_note(datasets.stream)} Lengths, duplicates and labels are the sample's own.")
    if datasets.task.reads_whole_rows:
        say("Each row starts an episode, which is given all its columns. Only the rows' own prompts are counted here.")
    result["labels"] = _summarize_labels(files, datasets)
    if show:
        examples = summary.first_examples(datasets, show)
        result["shown"] = [summary.as_text(example, files.template.tokenizer, datasets.task) for example in examples]
        if datasets.task.reads_whole_rows:
            rows = Rows(datasets.whole)
            for shown, example in zip(result["shown"], examples, strict=True):
                shown["row"] = as_json(rows.at((example.file, example.line, example.row_digest)))
    return result


def _summarize_labels(files: ModelFiles, datasets: Datasets) -> dict[str, Any] | None:
    """Returns a summary of the data's labels, or None if its answers aren't labels."""
    if datasets.task.reads_whole_rows:  # one prompt may rightly have many answers
        return None
    reader = ReplyReader(StopCriteria.of(files.base, files.template), ReplyParser(files.template))
    rows = labelled_rows(datasets, cache(reader.answer), could_be_a_label)
    if datasets.task.kind == "classify" or are_labels([row.label for row in rows]):
        return label_summary(rows)
    return None
