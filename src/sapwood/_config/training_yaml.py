"""Lets `eval` take the YAML file that a run was trained with, in place of the run's folder."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood._config.earlier_runs import run_of
from sapwood._config.load import Argument, given_keys, is_yaml_file, load, overrides_between
from sapwood._config.paths import anchored
from sapwood._console import quietly, say

# The settings of the file that hold for the evaluation, even if they have been changed since the run.
_EDITS_THAT_APPLY = ("data", "eval", "sampling", "judge", "grpo", "device", "precision", "trust_remote_code")


def as_its_run(arguments: Sequence[Argument], settings: Mapping[str, Any]) -> tuple[Argument, ...] | None:
    """Returns the arguments that evaluate what a training YAML has made, or None if they don't start with one.

    That is the run in its `output` or, before there is one, the model that it will start from.
    """
    if not arguments or isinstance(arguments[0], Mapping) or not is_yaml_file(os.fspath(arguments[0])):
        return None
    file, *overrides = arguments
    # Rows that are given in Python may be an iterator, which must not be read here.
    typed = [override for override in overrides if not isinstance(override, Mapping)]
    config = load([file, *typed], {key: settings[key] for key in ("model", "output") if key in settings})
    run = run_of(config.output)
    with quietly(config.log.quiet):
        if run is None:
            if not config.output and not config.lora:
                return None
            say(f"{file} hasn't been trained yet, so this scores the model that it starts from.")
            return (file, {"lora": None, "qat": None}, *overrides)
        if "model" not in given_keys(arguments, settings):
            say(f"This scores {run}, the output of {file}.")
    changes = overrides_between(load([run]), anchored(config))
    edits = [change for change in changes if change.partition("=")[0].partition(".")[0] in _EDITS_THAT_APPLY]
    return (run, *edits, *overrides)
