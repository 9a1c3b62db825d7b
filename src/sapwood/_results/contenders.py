"""Readies each model of `sapwood eval` with its rows, so that all that can be refused is refused before weights load.

A contender is a run, a model, a GGUF file or a server's model. The last two are "outside" models.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sapwood import _files
from sapwood._config.load import is_outside_model
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._data.store.dataset import TokenDataset
from sapwood._errors import Refused
from sapwood._evaluation.outcomes import Evaluation
from sapwood._evaluation.remote_model import connect
from sapwood._evaluation.scorers import Scorers
from sapwood._export.gguf.server import check_runnable, llama_server
from sapwood._results.evaluate_head import evaluate_head
from sapwood._results.evaluate_replies import ReplyEvaluation
from sapwood._results.evaluate_rewards import RewardEvaluation
from sapwood._results.exporting import export_if_needed, scratch_in_cache
from sapwood._results.other_model import find_other_model
from sapwood._results.weights import Step
from sapwood._results.writing import GGUF_NAME
from sapwood._setup.contenders import stand_in_files
from sapwood._setup.held_out import evaluation_sets
from sapwood._setup.method import check_scorers
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.scoring import scorers_for


@dataclass(frozen=True)
class Contender:
    """A model and the rows that it is to answer."""

    name: str
    files: ModelFiles  # for an outside model, those with which the rows were read
    datasets: Mapping[str, TokenDataset]
    trained_examples: int | None  # how many of the rows it was trained on, if that is known
    run: Callable[[], Evaluation]

    def evaluate(self) -> Evaluation:
        """Loads or starts the model, and returns its results. The model is freed before this returns."""
        evaluation = self.run()
        stores = {store.folder: store for dataset in self.datasets.values() for store in dataset.stores}
        long_rows = sum(store.findings.too_long for store in stores.values())
        facts = {"trained_examples": self.trained_examples, "long_rows": long_rows}
        return replace(evaluation, scores=evaluation.scores | facts)


class Contenders:
    """Makes the contenders of one evaluation. Temporary exports and connections last as long as `stack` does."""

    def __init__(self, config: Config, run: Path | None, stack: ExitStack, keeps_replies: bool) -> None:
        """With `keeps_replies`, a reply isn't stopped early once it is too long to match the expected one."""
        self._config = config
        self._run = run
        self._stack = stack
        self._keeps_replies = keeps_replies

    def first(self, step: Step) -> Contender:
        """Returns the model that the config names, or its run's checkpoint of `step`."""
        config = self._config
        exported = self._stack.enter_context(export_if_needed(config, self._run, step))
        outside = _outside_name(config.model)
        if not outside:
            files = _files_of(config, self._run, exported)
        elif self._run:
            files = _files_of(config.model_copy(update={"model": str(self._run)}), self._run, None)
        else:
            files = stand_in_files(config, self._stack.enter_context(scratch_in_cache(config)))
        _ = files.template  # read first, so that a misspelt run is refused as that, and not for its lack of data.eval
        if config.data.eval is None:
            raise Refused("data.eval isn't set. Name the rows to evaluate on, as in data.eval=test.jsonl")
        scoring = scorers_for(files)  # which loads the user's code before the rows are tokenized
        datasets, trained_examples = evaluation_sets(files, config, self._run, exported)
        check_scorers(config, files.task)
        return Contender(
            config.model, files, datasets, trained_examples, self._ready(files, datasets, scoring, outside)
        )

    def against(self, name: str, first: Contender) -> Contender:
        """Returns the model that `--against` names, with the rows of the first."""
        scoring = scorers_for(first.files)
        if outside := _outside_name(name):
            run = self._ready(first.files, first.datasets, scoring, outside)
            return Contender(name, first.files, first.datasets, None, run)

        files, config, other_run, exported = find_other_model(name, self._config, self._run, first.files, self._stack)
        if (files.task.kind, files.base.labels) != (first.files.task.kind, first.files.base.labels):
            raise Refused(f"{name} and {first.name} can't be compared, as they don't have the same head and labels.")
        datasets, trained_examples = evaluation_sets(files, config, other_run, exported, same_as=first.datasets)
        return Contender(name, files, datasets, trained_examples, self._ready(files, datasets, scoring, None))

    def _ready(
        self, files: ModelFiles, datasets: Mapping[str, TokenDataset], scoring: Scorers, outside: str | None
    ) -> Callable[[], Evaluation]:
        """Returns the function that runs the kind of evaluation which suits the task."""
        if files.task.has_head:
            if outside:
                raise Refused(f"{outside} gives replies, and so can't be compared with a scoring head.")
            return partial(evaluate_head, files, datasets)

        evaluation: ReplyEvaluation | RewardEvaluation
        if files.task.kind == "replies":
            evaluation = ReplyEvaluation(files, datasets, scoring, self._keeps_replies, with_rows=bool(outside))
            if outside and not any(evaluation.questions.values()):
                raise Refused(f"Plain text has no answers, so there is nothing to ask {outside}.")
        else:
            evaluation = RewardEvaluation(files, datasets, is_outside=bool(outside))
        if not outside:
            return evaluation.run

        if files.config.sampling.choices:
            warn(f"{outside} isn't restricted to sampling.choices. Set that to null to compare like with like.")
        if "://" in outside:
            return partial(evaluation.ask, self._stack.enter_context(connect(outside)))
        if any(dataset.images.examples for dataset in datasets.values()):
            raise Refused(f"The rows have images, and {outside} holds a language model alone.")
        check_runnable(_files.path_of(outside))
        return partial(_ask_gguf, evaluation, _files.path_of(outside))


def _ask_gguf(evaluation: ReplyEvaluation | RewardEvaluation, file: Path) -> Evaluation:
    with llama_server(file, evaluation.longest_sequence) as model:
        return evaluation.ask(model)


def _files_of(config: Config, run: Path | None, exported: Path | None) -> ModelFiles:
    without_teacher = config.model_copy(update={"distill": None})  # a student is scored on the data's replies
    return ModelFiles.of_result(without_teacher, run, exported)


def _outside_name(name: str) -> str | None:
    """Returns the URL or the GGUF file that a name stands for, as an exported folder may. Any other gives None."""
    if is_outside_model(name):
        return name
    folder = _files.path_of(name)
    has_only_gguf = (folder / GGUF_NAME).is_file() and not (folder / "config.json").exists()
    return str(folder / GGUF_NAME) if has_only_gguf else None
