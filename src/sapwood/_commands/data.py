"""`sapwood data`."""

from typing import Any

from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._data import summary
from sapwood._errors import Refused


def data(config: Config, show: int) -> dict[str, Any]:
    if show < 0:
        raise Refused("--show takes a number of examples, zero or more.")
    job = Job(config)
    batches = job.batches()
    result = summary.counts(job.data, batches) | summary.details(job.data, batches, config.batch.share_prefixes)
    summary.warn_of_repeats(result, 0 if config.steps else config.epochs)
    if show:
        examples = summary.first_examples(job.data, show)
        result["shown"] = [
            summary.as_text(example, job.files.template.tokenizer, job.data.task) for example in examples
        ]
    return result
