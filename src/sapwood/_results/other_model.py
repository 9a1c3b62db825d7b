"""Finds the files of the run or the model that `eval --against` names."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from sapwood._config.schema import Config
from sapwood._results.exporting import export_if_needed
from sapwood._results.weights import check_base
from sapwood._runs.run import Run
from sapwood._setup.contenders import BASE, config_against, files_asked_as
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.model_setup import model_of_run


class OtherModel(NamedTuple):
    """A model that another is compared with."""

    files: ModelFiles
    config: Config  # with which it is given the first model's rows
    run: Path | None  # whose records say how it is asked
    exported: Path | None  # its temporary export, if it needs one


def find_other_model(name: str, config: Config, run: Path | None, first: ModelFiles, stack: ExitStack) -> OtherModel:
    """Returns the model `name`, to compare with that of `config`. Any export lasts as long as `stack` does."""
    other_config, other_run = config_against(name, config, run)
    exported = stack.enter_context(export_if_needed(other_config, other_run, None))
    without_teacher = other_config.model_copy(update={"distill": None})  # a student is scored on the data's replies
    if not other_run:
        return OtherModel(files_asked_as(without_teacher, first.chat_format), other_config, None, None)

    files = ModelFiles.of_result(without_teacher, other_run, exported)
    if name.lower() == BASE:
        base_setup = model_of_run(config.model_copy(update={"model": other_config.model}), Run(other_run))
        check_base(base_setup, Run(other_run))
        files.revisions.update(base_setup.files.revisions)
    return OtherModel(files, other_config, other_run, exported)
