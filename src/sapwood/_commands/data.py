"""`sapwood data`."""

from typing import Any

from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._data import summary
from sapwood._data.label_checks import Labelled, label_summary
from sapwood._errors import Refused
from sapwood._generation.labels import are_labels, could_be_a_label
from sapwood._generation.replies import Ending

_MOST_LABELLED, _READ_TOGETHER = 200_000, 1024


def data(config: Config, show: int) -> dict[str, Any]:
    if show < 0:
        raise Refused("--show takes a number of examples, zero or more.")
    job = Job(config)
    batches = job.batches()
    result = summary.counts(job.data, batches) | summary.details(job.data, batches, config.batch.share_prefixes)
    summary.warn_of_repeats(result, 0 if config.steps else config.epochs)
    result["labels"] = _labels(job)
    if show:
        examples = summary.first_examples(job.data, show)
        result["shown"] = [
            summary.as_text(example, job.files.template.tokenizer, job.data.task) for example in examples
        ]
    return result


def _labels(job: Job) -> dict[str, Any] | None:
    """If the answers are labels, of the first rows of each source."""
    if any(own.totals.pairs or own.totals.labelled for own in job.data.whole):
        return None
    task, ending, rows = job.data.task, Ending.of(job.files.base, job.files.template), list[Labelled]()
    groups = (own.in_order(_READ_TOGETHER, _MOST_LABELLED, spread=False) for _, own in job.data.train)
    for example in (example for group in groups for examples in group for example in examples):
        if task.kind == "classify":
            *prompt, number = example.sequences()[0][0].tolist()
            label = task.labels[number]
        elif task.kind == "replies" and (turn := example.last_reply()):
            prompt, label = turn[0], ending.answer(turn[1])
            if not could_be_a_label(label):
                return None
        else:
            return None
        rows.append(Labelled(example.file, example.line, hash(tuple(prompt)), label))
    return label_summary(rows) if task.labels or are_labels([row.label for row in rows]) else None
