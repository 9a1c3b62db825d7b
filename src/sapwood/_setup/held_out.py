"""Keeps evaluation rows apart from training rows, across a run and the runs that it builds on.

It finds the rows that a run held out, whatever settings are overridden since. It also records digests of the rows that
a model was ever trained on, and warns if an evaluation includes them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from sapwood import _files
from sapwood._config.earlier_runs import run_of
from sapwood._config.load import load
from sapwood._config.paths import anchored
from sapwood._config.schema import Config
from sapwood._console import count, say, warn
from sapwood._data.prepare import Datasets
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.token_store import Store
from sapwood._errors import Refused, first_line
from sapwood._forest import Array
from sapwood._runs.run import TRAINED_ROWS, Run
from sapwood._setup.datasets import prepare_data
from sapwood._setup.model_files import ModelFiles, Recorded

_ROW_DIGESTS = ("row_digest", "content_key")
_DIGESTS = ("digest", *_ROW_DIGESTS)  # a match in any of them makes two examples the same
_MAX_EXAMPLES_RECORDED = 2**22
_EXAMPLES_READ_AT_A_TIME = 1024
_MAX_TOKENS_PREPARED = 10**8  # the token store may be gone, and no more than this is tokenized just to be compared


def record_trained_rows(config: Config, data: Datasets, run: Run) -> None:
    """Writes the digests of the rows that a run trains on, and of those that the runs before it recorded."""
    parent_files = [folder / TRAINED_ROWS for folder in _parents(config) if (folder / TRAINED_ROWS).exists()]
    inherited = np.concatenate([np.zeros(0, "<u8"), *(np.fromfile(file, "<u8") for file in parent_files)])
    if parent_files:
        seen = sum(_count_among(dataset, inherited) for dataset in data.evals.values())
        if seen:
            warn(f"an earlier run trained this model on {count(seen, 'evaluation example')}, so the scores flatter it.")

    if data.stream or sum(map(len, data.whole)) > _MAX_EXAMPLES_RECORDED:
        (run.folder / TRAINED_ROWS).unlink(missing_ok=True)
        return
    with _files.drafting_file(run.folder / TRAINED_ROWS) as draft:
        digests = np.union1d(inherited, _digests_in(data))
        digests.astype("<u8").tofile(draft)


def evaluation_sets(
    files: ModelFiles,
    config: Config,
    run: Path | None,
    result: Path | None,
    same_as: Mapping[str, TokenDataset] | None = None,
) -> tuple[dict[str, TokenDataset], int | None]:
    """Returns the sets to evaluate on, and how many of their examples the model was trained on, if that is known.

    `run` is the run that the config comes from, if any, and `result` is an export of one of its checkpoints.
    `same_as` are the sets on which another model is evaluated, whose very rows are then taken.
    """
    datasets = prepare_data(files, eval_only=True, quiet=bool(same_as)).evals
    if same_as:
        datasets = {name: _with_rows_of(same_as[name], datasets[name], config.eval.limit) for name in same_as}
    elif run and files.rules.held_out_by == "tokens" and _holds_out_the_same(config, load([run])):
        datasets = _as_originally_held_out(datasets["eval"], config, run, result)
    model_run = run_of(config.model)
    if not model_run:
        return datasets, None

    digests = []
    for folder in _lineage(model_run):
        try:
            digests.append(_trained_digests(folder, config, result if folder == model_run else None))
        except Refused as refusal:
            say(f"The rows weren't compared with the training data of {folder}: {first_line(refusal)}")
            if folder == model_run:
                return datasets, None
    trained_digests = np.concatenate(digests)
    seen = sum(_count_among(dataset, trained_digests) for dataset in datasets.values())
    if seen:
        total = sum(map(len, datasets.values()))
        warn(f"the model was trained on {seen:,} of these {count(total, 'example')}, so the scores flatter it.")
    return datasets, seen


def _with_rows_of(other: TokenDataset, dataset: TokenDataset, limit: int | None) -> TokenDataset:
    """Returns the rows that an evaluation takes from `other` under a `limit`, tokenized as `dataset` is."""
    if dataset.fingerprint == other.fingerprint:
        return dataset
    lines: dict[str, list[int]] = {}
    row_digests = []
    for example in chain.from_iterable(other.in_order(_EXAMPLES_READ_AT_A_TIME, limit)):
        lines.setdefault(example.file, []).append(example.line)
        row_digests.append(example.row_digest)
    lines_by_file = {file: np.array(file_lines) for file, file_lines in lines.items()}
    same_rows = TokenDataset(dataset.stores, lines=lines_by_file, row_digests=np.array(row_digests, np.uint64))
    if not len(same_rows):
        raise Refused(
            "The other model can take none of these rows. Plain text can be compared only with one tokenizer."
        )
    return same_rows


def _parents(config: Config) -> list[Path]:
    """Returns the runs whose weights a run starts from."""
    names = [config.model] if config.init == "pretrained" else []
    if config.resume_from:
        names += [config.resume_from, str(_files.path_of(config.resume_from).parent.parent)]
    return [run for run in map(run_of, names) if run]


def _lineage(run: Path) -> Iterator[Path]:
    """Yields the run, and the runs before it whose rows it hasn't recorded with its own."""
    pending = [run]
    visited = {run.resolve()}
    while pending:
        folder = pending.pop()
        has_recorded = (folder / TRAINED_ROWS).exists()
        if folder == run or not has_recorded or not (run / TRAINED_ROWS).exists():
            yield folder
        parents = [parent for parent in _parents(load([folder])) if parent.resolve() not in visited]
        visited.update(parent.resolve() for parent in parents)
        pending += parents


def _trained_digests(run: Path, config: Config, result: Path | None) -> Array:
    """Returns the digests of a run's training rows: the recorded ones, or else those of its data, prepared again."""
    if (run / TRAINED_ROWS).exists():
        return np.fromfile(run / TRAINED_ROWS, "<u8")
    record = Run(run).record()
    if record.identity.get("data.stream"):
        raise Refused("it was streamed")
    if record.data["tokens"] > _MAX_TOKENS_PREPARED:
        raise Refused("it is too large")
    return _digests_in(_prepare_again(run, config, result))


def _prepare_again(run: Path, config: Config, result: Path | None) -> Datasets:
    """Prepares a run's data again, with the run's settings. It runs only the code that `config` allows."""
    run_config = load([run])
    if run_config.data.transform not in (None, config.data.transform, anchored(config).data.transform):
        raise Refused("it went through another data.transform")
    transform = config.data.transform if run_config.data.transform else run_config.data.transform
    data = run_config.data.model_copy(update={"transform": transform})
    changes = {"model": str(run), "data": data, "trust_remote_code": config.trust_remote_code}
    run_config = run_config.model_copy(update=changes)

    record = Run(run).record()
    if run_config.grpo and run_config.grpo.has_tools and record.tools is None:
        raise Refused("its tools weren't recorded")
    files = ModelFiles.of_result(run_config, run, result, Recorded.of(record))
    datasets = prepare_data(files, quiet=True)
    if datasets.fingerprint != record.identity["data"]:
        warn(f"the training data of {run}, as tokenized, has changed since, so it may have trained on other rows.")
    return datasets


def _holds_out_the_same(config: Config, run_config: Config) -> bool:
    """Returns whether two configs hold out the same fraction of the same training data."""
    is_fraction = isinstance(config.data.eval, float)
    return is_fraction and config.data.eval == run_config.data.eval and config.data.train == run_config.data.train


def _as_originally_held_out(
    current: TokenDataset, config: Config, run: Path, result: Path | None
) -> dict[str, TokenDataset]:
    """Returns the rows that a run held out, tokenized as `current` is.

    It is for a run that chose those rows by their tokens, so that other settings would move rows across the split.
    """
    original = _prepare_again(run, config, result).evals["eval"]
    if current.fingerprint == original.fingerprint:
        return {"eval": current}
    lines = {store.file: entries["line"] for store, entries in original.entries()}
    return {"eval": replace(TokenDataset(current.stores), lines=lines)}


def _digests_of(store: Store, entries: Array) -> list[Array]:
    """Returns an array for each kind of digest that tells a token store's entries apart."""
    names = _ROW_DIGESTS if store.recipe.task.reads_whole_rows else _DIGESTS
    return [entries[name] for name in names if name in (entries.dtype.names or ())]


def _digests_in(data: Datasets) -> Array:
    """Returns every digest of every training example, in one array."""
    digests = []
    for dataset in data.whole:
        for store, entries in dataset.entries():
            digests += _digests_of(store, entries)
    return np.concatenate(digests)


def _count_among(dataset: TokenDataset, known: Array) -> int:
    """Returns how many of a data set's examples have a digest among the `known` ones."""
    total = 0
    for store, entries in dataset.entries():
        is_known = np.isin(_digests_of(store, entries), known).any(0)
        total += int(is_known.sum())
    return total
