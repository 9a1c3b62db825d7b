"""For `eval` on a run: the rows that it held out, whatever is overridden, and the rows that it was trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sapwood._checkpoint.run import Run
from sapwood._commands.datasets import prepare_data, split_of
from sapwood._commands.model_files import ModelFiles
from sapwood._config.load import load
from sapwood._config.paths import anchored
from sapwood._console import count, say, warn
from sapwood._data.dataset import TokenDataset
from sapwood._data.prepare import Datasets
from sapwood._errors import Refused, first_line
from sapwood._forest import Array

_MOST_TOKENS_PREPARED = 10**8  # only to be compared, in case the token store is gone


def evaluation_sets(
    files: ModelFiles, run: Path | None, result: Path | None = None
) -> tuple[dict[str, TokenDataset], int | None]:
    """And how many of their examples the run was trained on, if that is known."""
    if run is None or not (record := Run(run).record()):
        return prepare_data(files, eval_only=True).evals, None
    as_run, asked, split = load([run]), files.config.data, split_of(record)
    is_own_fraction = isinstance(asked.eval, float) and (asked.eval, asked.train) == (
        as_run.data.eval,
        as_run.data.train,
    )
    datasets = prepare_data(files, eval_only=True, split=split).evals
    try:
        if not is_own_fraction and record["data"]["tokens"] > _MOST_TOKENS_PREPARED:
            raise Refused("it is too large")
        if anchored(files.config).data.transform != as_run.data.transform:
            raise Refused("it went through another data.transform")
        as_run = as_run.model_copy(update={"data": as_run.data.model_copy(update={"transform": asked.transform})})
        own = prepare_data(ModelFiles.of_result(as_run, run, record, result), split=split, quiet=True)
    except Refused as refusal:
        say(f"The rows weren't compared with the run's training data: {first_line(refusal)}")
        return datasets, None
    if own.fingerprint != record["identity"]["data"]:
        warn("the training data, as tokenized, has changed since the run, so other rows may have been held out then.")
    if is_own_fraction and split != "rows" and datasets["eval"].fingerprint != own.evals["eval"].fingerprint:
        lines = {store.file: entries["line"] for store, entries in own.evals["eval"].entries()}
        datasets = {"eval": replace(TokenDataset(datasets["eval"].stores), lines=lines)}
    if trained := sum(_also_in(own, dataset) for dataset in datasets.values()):
        every = sum(map(len, datasets.values()))
        warn(f"the run was trained on {trained:,} of these {count(every, 'example')}, so the scores flatter it.")
    return datasets, trained


def _also_in(training: Datasets, dataset: TokenDataset) -> int:
    """The examples that have a trained one's tokens, or come from the same row under other settings."""

    def digests(entries: Array) -> list[Array]:
        return [entries[name] for name in ("digest", "row_digest") if name in (entries.dtype.names or ())]

    trained = [own for _, source in training.train for _, entries in source.entries() for own in digests(entries)]
    known = np.concatenate(trained)
    return sum(int(np.isin(digests(entries), known).any(0).sum()) for _, entries in dataset.entries())
