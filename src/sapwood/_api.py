"""The commands as Python functions. Each checks its config before it imports anything heavy.

Positional arguments are those of the command line: a YAML file, run folder or model, then `key=value` overrides.
Mappings and keyword arguments are settings too, as in `train(model=..., lora={"rank": 8})`. Later ones win.
`trust_code` lets a command run the scorers and tools that a run folder's own config names.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sapwood._config.load import Argument, load, refuse_a_runs_own_code, run_folder
from sapwood._config.schema import Config
from sapwood._config.values import listed
from sapwood._errors import Refused

Pathish = str | os.PathLike[str]


def train(*arguments: Argument, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Checks, plans, trains and saves the result; called again, resumes. Returns the last metrics and the folders."""
    config = _with_code(arguments, settings, trust_code)
    if not config.output:
        raise Refused("output isn't set. Name a folder for the run, as in output=runs/first")
    from sapwood._commands.train import train

    return train(config)


def data(*arguments: Argument, show: int = 0, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Checks and tokenizes the data, and says what will be trained on. `show` adds that many examples as text."""
    config = _with_code(arguments, settings, trust_code, only="grpo.tools")
    from sapwood._commands.data import data

    return data(config, show)


def plan(*arguments: Argument, gpu: str | None = None, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Says whether the run fits here, or on `gpu` such as "4xT4", with which choices, and how long it takes."""
    config = _with_code(arguments, settings, trust_code, only="grpo.tools")
    from sapwood._commands.plan import plan

    return plan(config, gpu)


def verify(*arguments: Argument, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Compares this config's loss and gradients with a plain reference. `ok` says whether they agree."""
    config = _with_code(arguments, settings, trust_code, only="grpo.tools")
    from sapwood._commands.verify import verify

    return verify(config)


def eval(
    *arguments: Argument, predictions: Pathish | None = None, trust_code: bool = False, **settings: Any
) -> dict[str, Any]:
    """Loss, exact match and `eval.metrics` of a run's result, or a model, on `data.eval`. `predictions` names a file
    for each reply beside its expected answer."""
    config = _with_code(arguments, settings, trust_code)
    from sapwood._commands.evaluate import evaluate

    return evaluate(config, run_folder(arguments), Path(predictions) if predictions else None)


def chat(
    *arguments: Argument,
    prompt: str | None = None,
    image: Any = None,
    tools: Pathish | None = None,
    stream: Callable[[str], None] | None = None,
    **settings: Any,
) -> str:
    """The model's reply to `prompt`, which `stream` is given piece by piece. Without a prompt, talks on the terminal
    and returns the last reply. `image` is a file or a PIL image, or a list of them."""
    config = load(arguments, settings)
    from sapwood._commands.chat import chat

    return chat(
        config,
        run_folder(arguments),
        prompt,
        Path(tools) if tools else None,
        stream,
        [] if image is None else listed(image),
    )


def predict(*arguments: Argument, input: Pathish, to: Pathish, **settings: Any) -> dict[str, Any]:
    """Writes each row of `input` with its `reply`, as JSONL, CSV or Parquet; called again, goes on. Returns counts."""
    run = run_folder(arguments)
    here = [{"parallel": None}] if run else []  # the devices that it trained on may not be these
    config = load([*arguments[:1], *here, *arguments[1:]], settings)
    from sapwood._commands.predict import predict

    return predict(config, str(run) if run else None, os.fspath(input), os.fspath(to))


def export(
    *arguments: Argument,
    to: Pathish,
    format: str = "hf",
    step: int | None = None,
    quantize: str | None = None,
    **settings: Any,
) -> Path:
    """Writes a run's result, or the checkpoint of `step`, for other software, as `hf`, `peft` or `gguf`."""
    run = run_folder(arguments)
    if run is None:
        raise Refused("export takes a run's folder, the one that holds config.yaml, as its first argument.")
    config = load(arguments, settings)
    from sapwood._commands.export import export

    return export(config, run, format, Path(to), step, quantize)


def report(*runs: Pathish, to: Pathish | None = None, answers: int = 3) -> Path:
    """Writes one HTML page about a run, or several side by side, with that many answers before and after training."""
    folders = [run_folder([run]) for run in runs]
    if not runs or None in folders:
        odd = f", and {runs[folders.index(None)]} isn't one" if runs else ""
        raise Refused(f"report takes the folders of runs, which hold config.yaml{odd}.")
    from sapwood._commands.report import report

    return report(list(map(Path, runs)), Path(to) if to else None, answers)


def import_config(*source: Pathish, devices: int | None = None) -> str:
    """Sapwood's YAML for another trainer's config file, or for llama-recipes' flags, as run on that many devices."""
    from sapwood._config.others.translate import translate

    return translate([os.fspath(word) for word in source], devices)


def _with_code(
    arguments: tuple[Argument, ...], settings: dict[str, Any], is_trusted: bool, only: str | None = None
) -> Config:
    config = load(arguments, settings)
    if not is_trusted:
        refuse_a_runs_own_code(config, arguments, settings, only)
    return config
