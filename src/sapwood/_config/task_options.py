"""The options of `sapwood eval --tasks`, checked before anything heavy is imported."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sapwood import _files
from sapwood._config.values import names
from sapwood._console import warn
from sapwood._errors import Refused

# A task has its own rows, scores and decoding.
_UNUSED_SETTINGS = (
    *("data.eval", "data.prompt", "data.response", "data.text", "data.transform", "data.max_length"),
    *("eval.metrics", "eval.max_new_tokens", "sampling."),
)
_USED_SAMPLING_SETTINGS = ("sampling.batch", "sampling.speculate")
_CHAT_SETTINGS = ("data.system", "data.chat_template", "data.template_args")


@dataclass(frozen=True)
class TaskOptions:
    """Which of lm-evaluation-harness's tasks to run, and how."""

    names: tuple[str, ...]
    folder: Path | None  # with the user's own tasks
    shots: int | None  # None leaves each task its own number of few-shot examples
    is_chat: bool  # whether prompts go through the chat template
    runs_code: bool  # whether a task may run model-written code

    @classmethod
    def of(
        cls,
        tasks: str | Sequence[str] | None,
        task_path: str | os.PathLike[str] | None,
        shots: int | None,
        chat: bool,
        trust_code: bool,
    ) -> "TaskOptions | None":
        """Checks the command's arguments. Returns None if they ask for no tasks."""
        if tasks is None:
            if task_path is not None or shots is not None or chat:
                raise Refused("--task-path, --shots and --chat go with --tasks, as in --tasks hellaswag,arc_easy")
            return None
        task_names = [name for name in names(tasks) if name]
        if not task_names or not all(isinstance(name, str) for name in task_names):
            raise Refused("--tasks takes the names of lm-eval's tasks, as in --tasks hellaswag,arc_easy")
        if shots is not None and (type(shots) is not int or shots < 0):
            raise Refused(f"--shots takes a number of examples, from 0 up, and not {shots!r}.")
        folder = None if task_path is None else _files.path_of(task_path)
        if folder and not folder.is_dir():
            raise Refused(f"--task-path takes a folder of tasks' YAML files, and there is no folder {folder}.")
        if not find_spec("lm_eval"):
            raise Refused("--tasks needs an extra: pip install 'sapwood[lm-eval]'")
        return cls(tuple(dict.fromkeys(task_names)), folder, shots, chat, trust_code)

    def warn_of_unused(self, given_keys: Collection[str]) -> None:
        """Names the settings that the user gave and that don't bear on tasks."""
        unused = [key for key in given_keys if key.startswith(_UNUSED_SETTINGS) and key not in _USED_SAMPLING_SETTINGS]
        if unused:
            warn(f"a task has its own rows, scores and decoding, so --tasks doesn't use {', '.join(sorted(unused))}.")
        for_chats = [key for key in given_keys if key.startswith(_CHAT_SETTINGS)]
        if for_chats and not self.is_chat:
            warn(f"without --chat, --tasks doesn't use {', '.join(sorted(for_chats))}.")
