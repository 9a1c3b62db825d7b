"""Loads lm-evaluation-harness's tasks and scores models on them, as its own command does, but quietly."""

import json
import logging
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.utils import handle_non_serializable

from sapwood._console import count, on_terminal, say, warn
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._evaluation.harness_model import HarnessModel
from sapwood._evaluation.task_index import index_tasks, with_members

_MAX_WARNINGS = 3
_MAX_MESSAGE_LENGTH = 300


class TaskResults(NamedTuple):
    """What lm-eval found for one model."""

    scores: dict[str, dict[str, Any]]  # its `results`, by task or group
    samples: dict[str, list[dict[str, Any]]]  # by task, one for each row and filter
    total_rows: dict[str, int]  # by task, before any limit
    higher_is_better: dict[str, dict[str, bool | None]]  # by task or group, and then by metric


class Harness:
    """Some tasks with their data, on which each model is given the same rows and the same few-shot examples."""

    def __init__(
        self, names: Sequence[str], folder: Path | None, shots: int | None, runs_code: bool, tokenizer: str
    ) -> None:
        """Fetches the tasks' data. `shots` replaces their own numbers of examples.

        A task that runs model-written code is refused unless `runs_code`. `tokenizer` is a folder, for the tasks that
        make prompts of a given length.
        """
        self._warnings = _Warnings()
        self._random_states = (
            random.Random(DEFAULT_RANDOM_SEED).getstate(),
            np.random.RandomState(DEFAULT_OTHER_SEED).get_state(),
        )
        with self._calling_lm_eval():
            manager = index_tasks(names, folder, {"tokenizer": tokenizer})
        index = manager.task_index
        configs = {name: index[name].cfg or {} for name in with_members(names, index) if name in index}
        if not runs_code:  # some of those tasks run code as they load
            _refuse_code([name for name, config in configs.items() if config.get("unsafe_code")])

        if on_terminal():  # the bars of its downloads are hidden with the rest
            say("Loading the tasks' data.")
        with self._calling_lm_eval():
            try:
                loaded = manager.load(list(names))
            except Exception as error:  # a task is a program, and can raise anything
                raise Refused(f"lm-eval can't load {', '.join(names)}: {_cause(error)}") from None
            self._random_states = (random.getstate(), np.random.get_state())
        self.tasks: dict[str, Any] = loaded["tasks"]
        self.groups: dict[str, Any] = loaded["groups"]

        unsafe = [name for name, task in self.tasks.items() if getattr(task, "UNSAFE_CODE", False)]
        if not runs_code:
            _refuse_code(unsafe)
        if unsafe:
            warn(f"{_first_of(unsafe)} will run model-written code on this machine, with no sandbox.")
        multimodal = [name for name, task in self.tasks.items() if getattr(task, "MULTIMODAL", False)]
        if multimodal:
            raise Refused(f"--tasks takes tasks of text, and {_first_of(multimodal)} would need images or audio.")
        self.shots = self._set_shots(shots)

    def _set_shots(self, requested: int | None) -> dict[str, int]:
        """Gives each task its number of few-shot examples, and returns those. A task that asks for none gets none."""
        shots = {}
        for name, task in self.tasks.items():
            default = task.get_config("num_fewshot")
            keeps_default = requested is None or default == 0
            shots[name] = (default if keeps_default else requested) or 0
            task.set_config(key="num_fewshot", value=shots[name])
        unchanged = [name for name in shots if requested and not shots[name]]
        if unchanged:
            warn(f"--shots doesn't apply to {_first_of(unchanged)}, whose definition sets num_fewshot to 0.")
        return shots

    def score(self, model: HarnessModel, limit: int | None) -> TaskResults:
        """Scores a model on the first `limit` rows of each task, or on all."""
        with self._calling_lm_eval():
            for task in self.tasks.values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            try:
                results = evaluate(
                    lm=model,
                    task_dict={"tasks": self.tasks, "groups": self.groups},
                    limit=limit,
                    apply_chat_template=model.is_chat,
                    fewshot_as_multiturn=True,
                    confirm_run_unsafe_code=True,  # those that weren't allowed have been refused
                )
            except SapwoodError:
                raise
            except Exception as error:
                if model.is_working:  # the failure isn't the task's
                    raise
                if model.is_loaded:
                    raise SapwoodError(f"lm-eval can't score the model's answers: {_cause(error)}") from error
                raise Refused(f"lm-eval can't make the tasks' prompts: {_cause(error)}") from None
        total_rows = {name: counts["original"] for name, counts in results["n-samples"].items()}
        return TaskResults(as_json(results["results"]), results["samples"], total_rows, results["higher_is_better"])

    @contextmanager
    def _calling_lm_eval(self) -> Iterator[None]:
        """Hides lm-eval's bars and logs within the block, and then shows its first warnings.

        Some tasks shuffle their options with Python's or NumPy's global generator, so the block has its own states.
        """
        logger = logging.getLogger("lm_eval")
        with ExitStack() as undo:
            undo.callback(self._warnings.show)
            undo.callback(logger.removeHandler, self._warnings)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            logger.addHandler(self._warnings)
            logger.propagate = False
            undo.callback(datasets.logging.set_verbosity, datasets.logging.get_verbosity())
            datasets.logging.set_verbosity_error()
            # Otherwise even a local file's loading is reported to a server that counts downloads.
            undo.callback(
                setattr, datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
            )
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            python_state, numpy_state = self._random_states
            random.setstate(python_state)
            np.random.set_state(numpy_state)

            nowhere = undo.enter_context(open(os.devnull, "w", encoding="utf-8"))
            undo.enter_context(redirect_stdout(nowhere))
            undo.enter_context(redirect_stderr(nowhere))
            yield


class _Warnings(logging.Handler):
    """Keeps lm-eval's warnings, one for each line of its code that gave any."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: dict[tuple[str, int], str] = {}
        self._num_seen = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.endswith("._index"):  # those are about tasks that weren't asked for
            self._messages.setdefault((record.pathname, record.lineno), record.getMessage())

    def show(self) -> None:
        """Prints those that are new, until a few have been printed in all."""
        for message in list(self._messages.values())[self._num_seen : _MAX_WARNINGS]:
            warn(f"lm-eval says: {' '.join(message.split())[:_MAX_MESSAGE_LENGTH]}")
        self._num_seen = len(self._messages)


def as_json(value: Any) -> Any:
    """Returns a value of lm-eval's in JSON's own types, with None for a number that isn't finite."""
    return json.loads(json.dumps(value, default=handle_non_serializable), parse_constant=lambda _: None)


def _refuse_code(unsafe_tasks: list[str]) -> None:
    if unsafe_tasks:
        raise Refused(
            f"{_first_of(unsafe_tasks)} would run model-written code on this machine. In a sandbox, allow that with "
            "--trust-code, and for HumanEval and MBPP also with HF_ALLOW_CODE_EVAL=1."
        )


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {count(len(names) - 1, 'other task')}"


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)[:_MAX_MESSAGE_LENGTH]}"
