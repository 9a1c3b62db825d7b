"""The commands as Python functions. Each checks its config before it imports anything heavy.

Positional arguments are those of the command line: a YAML file, run folder or model, then `key=value` overrides.
Mappings and keyword arguments are settings too, as in `train(model=..., lora={"rank": 8})`. Later ones win.
`trust_code` lets a command run the code that a run folder's own config names. `step` is a number, or "best".
"""

import inspect
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from sapwood import _files
from sapwood._config import load as configs
from sapwood._config import training_yaml
from sapwood._config.earlier_runs import is_same_place
from sapwood._config.load import Argument, run_folder
from sapwood._config.schema import Config
from sapwood._config.task_options import TaskOptions
from sapwood._config.values import listed
from sapwood._console import quietly, say
from sapwood._errors import Refused, nearest_run
from sapwood._export.quantizations import K_QUANTS
from sapwood._remote import is_url
from sapwood._report import PAGE_NAME
from sapwood._user_code import load_function

if TYPE_CHECKING:
    from sapwood._commands.load import LoadedModel

Pathish = str | os.PathLike[str]
Step = int | str | None
_MAX_SWEEP_RUNS = 1000
# The settings whose code a command loads.
_CODE_TO_READ = ("data.transform", "grpo.tools", "grpo.environment")
_CODE_TO_PLAY = ("grpo.tools", "grpo.environment", "grpo.agent", "grpo.rewards", "judge.url")
_CODE_TO_SCORE = (*_CODE_TO_READ, *_CODE_TO_PLAY, "eval.metrics")
_CODE_TO_TRAIN = (*_CODE_TO_SCORE, "loss", "callbacks", "grpo.server")


def train(*arguments: Argument, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Checks, plans, trains and saves the result; called again, resumes.

    Returns the metrics of the weights that it kept, the folders, the `best_step` and the `history`.
    """
    with _config(arguments, settings, trust_code, _CODE_TO_TRAIN) as config:
        _require_output(config)
        run = None if config.resume_from else run_folder(arguments)
        if run and not is_same_place(run, config.output) and config.model == configs.load([run]).model:
            override = f"model={quote(str(run))}"
            say(f"This takes the settings of {run}, and starts from its base. To start from its result, add {override}")
        from sapwood._commands.train import train

        return train(_with_loss_columns(config))


def sweep(
    *arguments: Argument,
    over: Mapping[str, Sequence[Any]],
    halve: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains every combination of the values in `over`, in folders under `output`; called again, goes on.

    Returns the `runs` with the best first, that one's folder as `best`, and a `report`. With `halve`, the worse half
    of the runs is `dropped` at each of a few evaluations on the way.
    """
    points = _grid_points(over)
    with _config((*arguments, settings), points[0], trust_code, _CODE_TO_TRAIN) as first:
        _require_output(first)
        from sapwood._commands.sweep import folder_name, sweep

        output = _files.path_of(first.output or "")
        if run_folder([output]):
            raise Refused(f"{output} is a run, and a sweep makes its runs within output. Choose another.")
        saved = first.data.model_dump(mode="json", include={"train", "eval"})  # an iterator gives its rows only once
        sources = {f"data.{key}": configs.sources_as_typed(value) for key, value in saved.items()}
        mirror = first.checkpoint.mirror
        runs = {}
        for point in points:
            name = folder_name(point)
            run_mirror = f"{mirror.rstrip('/')}/{name}" if mirror else None
            destinations = {"output": output / name, "checkpoint.mirror": run_mirror}
            config = configs.load((*arguments, settings, sources, point), destinations)
            runs[name] = (point, _with_loss_columns(config))
        return sweep(list(runs.values()), output, halve)


def _grid_points(over: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Returns every combination of a sweep's values, each as a mapping of settings."""
    for key, values in over.items():
        if key == "output" or not isinstance(values, list | tuple | range):
            raise Refused(
                f"A sweep takes a list of values for a setting, as in optimizer.lr=[1e-4,1e-3], unlike {key}."
            )
    if not over or not 0 < math.prod(map(len, over.values())) <= _MAX_SWEEP_RUNS:
        raise Refused(f"A sweep takes 1 to {_MAX_SWEEP_RUNS:,} combinations, as in --over 'optimizer.lr=[1e-4,1e-3]'")
    return [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]


def data(*arguments: Argument, show: int = 0, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Checks and tokenizes the data, and says what will be trained on. `show` adds that many examples as text."""
    with _config(arguments, settings, trust_code, _CODE_TO_READ) as config:
        from sapwood._commands.data import data

        if not run_folder(arguments):
            config = _with_loss_columns(config)
        return data(config, show)


def plan(
    *arguments: Argument, gpu: str | None = None, measure: bool = False, trust_code: bool = False, **settings: Any
) -> dict[str, Any]:
    """Says whether the run fits here, or on `gpu` such as "4xT4", with which choices, and how long it takes.

    With `measure`, it times a few blocks and the collectives on the hardware at hand, and corrects the time by them.
    """
    with _config(arguments, settings, trust_code, _CODE_TO_READ) as config:
        from sapwood._commands.plan import plan

        if not run_folder(arguments):
            config = _with_loss_columns(config)
        if measure:
            from sapwood._commands.measure import measure as measured_plan

            return measured_plan(config, gpu)
        return plan(config, gpu)


def verify(*arguments: Argument, trust_code: bool = False, **settings: Any) -> dict[str, Any]:
    """Compares this config's loss and gradients with a plain reference. `ok` says whether they agree."""
    with _config(arguments, settings, trust_code, (*_CODE_TO_READ, "grpo.agent", "loss")) as config:
        from sapwood._commands.verify import verify

        return verify(_with_loss_columns(config))


def eval(
    *arguments: Argument,
    against: Pathish | None = None,
    tasks: str | Sequence[str] | None = None,
    task_path: Pathish | None = None,
    shots: int | None = None,
    chat: bool = False,
    predictions: Pathish | None = None,
    step: Step = None,
    trust_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Returns the loss, exact match and `eval.metrics` of a run's result, or of a model, on `data.eval`.

    `against` is "base", a run, a model, a GGUF file or a URL, which answers the same rows for a comparison.
    `predictions` names a file for each reply beside its expected answer.
    With `tasks`, it returns lm-evaluation-harness's results on those instead, with `shots` examples in each prompt, and
    through the chat template if `chat`. `task_path` is a folder of your own tasks.
    """
    other = None if against is None else os.fspath(against)
    if trained := training_yaml.as_its_run(arguments, settings):
        arguments = trained
        trust_code = trust_code or not tasks  # all the code that `eval` runs is then the file's own
    if task_options := TaskOptions.of(tasks, task_path, shots, chat, trust_code):
        with _config(arguments, settings, trust_code, ()) as config:
            task_options.warn_of_unused(configs.given_keys(arguments, settings))
            from sapwood._commands.tasks import evaluate_tasks

            config = _with_result_as_model(config, arguments, settings)
            samples_file = Path(predictions) if predictions else None
            return evaluate_tasks(config, run_folder(arguments), task_options, samples_file, step, other)

    with _config(arguments, settings, trust_code, _CODE_TO_SCORE) as config:
        from sapwood._commands.evaluate import evaluate

        config = _with_result_as_model(config, arguments, settings)
        predictions_file = Path(predictions) if predictions else None
        return evaluate(config, run_folder(arguments), predictions_file, step, other)


def chat(
    *arguments: Argument,
    prompt: str | None = None,
    image: Any = None,
    tools: Pathish | None = None,
    stream: Callable[[str], None] | None = None,
    step: Step = None,
    trust_code: bool = False,
    **settings: Any,
) -> str:
    """Returns the model's reply to `prompt`, which `stream` is given piece by piece.

    Without a prompt, it talks on the terminal and returns the last reply. `image` is a file or a PIL image, or a list
    of them. With an environment, an agent or tools, the prompt starts an episode, and `stream` is given each turn.
    """
    with _config(arguments, settings, trust_code, (), to_reply=True) as config:
        _refuse_untrusted_choices(config, arguments, settings, trust_code)
        from sapwood._commands.chat import chat

        images = [] if image is None else listed(image)
        tools_file = Path(tools) if tools else None
        plays_episodes = not images and not tools_file and _plays_episodes(config, arguments, settings, trust_code)
        return chat(config, run_folder(arguments), prompt, tools_file, stream, images, step, plays_episodes)


def _plays_episodes(
    config: Config, arguments: Sequence[Argument], settings: Mapping[str, Any], trust_code: bool
) -> bool:
    """Returns whether `chat` or `predict` plays the config's episodes. If it has some and doesn't, it says how to.

    Plain `grpo.tools` run only with `trust_code`, even if the user names them.
    """
    if not config.grpo or not config.grpo.has_turns:
        return False
    if trust_code:
        return True
    if config.grpo.has_own_episodes:
        with suppress(Refused):
            configs.refuse_untrusted_code(config, arguments, settings, _CODE_TO_PLAY)
            return True
    say("These are single replies. To play whole episodes, add --trust-code (in Python, trust_code=True).")
    return False


def _refuse_untrusted_choices(
    config: Config, arguments: Sequence[Argument], settings: Mapping[str, Any], trust_code: bool
) -> None:
    """Refuses the code that `sampling.choices=auto` would run as it reads the training data, unless that is trusted."""
    if config.sampling.choices == "auto" and not trust_code:
        configs.refuse_untrusted_code(config, arguments, settings, ["data.transform"])


def serve(
    *arguments: Argument,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_adapters: Pathish | None = None,
    on_ready: Callable[[str], None] = lambda _: None,
    stop: threading.Event | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> None:
    """Serves OpenAI's API for a run or a model, or for several on one base, until a signal comes or `stop` is set.

    `on_ready` is given the base URL. Clients may load the adapters that lie under the folder `allow_adapters`.
    """
    if not find_spec("starlette") or not find_spec("uvicorn"):
        raise Refused("Serving needs an extra: pip install 'sapwood[serve]'")
    targets = list(itertools.takewhile(_names_a_model, arguments))
    overrides = arguments[len(targets) :]
    with ExitStack() as stack:
        models = []
        for model_arguments in [(target, *overrides) for target in targets] or [overrides]:
            config = stack.enter_context(_config(model_arguments, settings, trust_code, (), to_reply=True))
            _refuse_untrusted_choices(config, model_arguments, settings, trust_code)
            models.append((config, run_folder(model_arguments)))
        from sapwood._commands.serve import serve

        folder = None if allow_adapters is None else Path(allow_adapters)
        serve(models, (*overrides, settings), host, port, folder, on_ready, stop or threading.Event())


def _names_a_model(argument: Argument) -> bool:
    """Returns whether a positional argument is a run, a model or a YAML file, and not a setting."""
    return not isinstance(argument, Mapping) and ("=" not in os.fspath(argument) or os.path.exists(argument))


def predict(
    *arguments: Argument, input: Pathish, to: Pathish, step: Step = None, trust_code: bool = False, **settings: Any
) -> dict[str, Any]:
    """Writes each row of `input` with its `reply`, as JSONL, CSV or Parquet; called again, goes on. Returns counts."""
    run = run_folder(arguments)
    if run:  # the devices that it trained on may not be these
        arguments = (arguments[0], {"parallel": None}, *arguments[1:])
    with _config(arguments, settings, trust_code, ["data.transform"], to_reply=True) as config:
        from sapwood._commands.predict import predict

        plays_episodes = _plays_episodes(config, arguments, settings, trust_code)
        return predict(config, str(run) if run else None, os.fspath(input), os.fspath(to), step, plays_episodes)


def load(*arguments: Argument, step: Step = None, trust_code: bool = False, **settings: Any) -> "LoadedModel":
    """Loads a run's result, or a model, and keeps it loaded. What it returns has `chat(prompt)` and `predict(rows)`."""
    with _config(arguments, settings, trust_code, ["data.transform"], to_reply=True) as config:
        from sapwood._commands.load import LoadedModel

        plays_episodes = _plays_episodes(config, arguments, settings, trust_code)
        return LoadedModel(config, run_folder(arguments), step, plays_episodes)


def export(
    *arguments: Argument,
    to: Pathish,
    format: str = "hf",
    step: Step = None,
    quantize: str | None = None,
    proof: bool = True,
    public: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> Any:
    """Writes a run's result, or the checkpoint of `step`, for other software, as `hf`, `peft` or `gguf`.

    Returns the `Path`. For `hf://NAME`, which is private unless `public`, or for a store, returns the address.
    Either has the `quantize` that was taken, and the `proof` of an export that rounds the weights.
    """
    run = run_folder(arguments)
    if run is None:
        near = nearest_run(arguments[0]) if arguments else ""
        raise Refused(f"export takes a run's folder{near}, the one that holds config.yaml, as its first argument.")
    if public and not os.fspath(to).startswith("hf://"):
        raise Refused("--public is for the hub, as in --to hf://NAME")
    # A K-quant's importance matrix is computed on the run's rows.
    code_keys = _CODE_TO_READ if quantize and quantize.lower() in (*K_QUANTS, "auto") else ()
    with _config(arguments, settings, trust_code, code_keys) as config:
        from sapwood._commands.export import export, upload
        from sapwood._results.shipping import ExportRequest

        trusts_code = trust_code or "data.transform" in configs.given_keys(arguments, settings)
        request = ExportRequest(format.lower(), step, quantize.lower() if quantize else None, proof, trusts_code)
        destination = os.fspath(to)
        if is_url(destination):
            return upload(config, run, request, destination, public)
        return export(config, run, request, Path(to))


def report(*runs: Pathish, to: Pathish | None = None, answers: int = 3, trust_code: bool = False) -> Path:
    """Writes one HTML page about a run, or several side by side, with that many answers before and after training."""
    given = [Path(run) for run in runs if Path(run).name != PAGE_NAME]  # which `SWEEP/*` brings along
    folders = [run for folder in given for run in _runs_in(folder)]
    not_runs = [folder for folder in folders if not run_folder([folder])]
    if not folders or not_runs:
        which = f", and {not_runs[0]}{nearest_run(not_runs[0])} isn't one" if not_runs else ""
        raise Refused(f"report takes the folders of runs, which hold config.yaml{which}.")
    from sapwood._commands.report import report

    return report(folders, Path(to) if to else given[0], answers, trust_code)


def _runs_in(folder: Path) -> list[Path]:
    """Returns the runs in a sweep's folder, or else the folder itself."""
    if run_folder([folder]):
        return [folder]
    runs = sorted(child for child in folder.glob("*") if run_folder([child]))
    return runs or [folder]


def import_config(*source: Pathish, devices: int | None = None) -> str:
    """Returns Sapwood's YAML for another trainer's config file, or for llama-recipes' flags.

    `devices` is how many devices it ran on.
    """
    from sapwood._importers.translate import translate

    return translate([os.fspath(word) for word in source], devices)


@contextmanager
def _config(
    arguments: Sequence[Argument],
    settings: Mapping[str, Any],
    trust_code: bool,
    code_keys: Collection[str],
    to_reply: bool = False,
) -> Iterator[Config]:
    """Yields a command's config. `code_keys` are the settings whose code the command loads."""
    config = configs.load(arguments, settings, to_reply)
    if not trust_code:
        configs.refuse_untrusted_code(config, arguments, settings, code_keys)
    with quietly(config.log.quiet):
        if to_reply:
            config = _with_result_as_model(config, arguments, settings)
        yield config


def _with_result_as_model(config: Config, arguments: Sequence[Argument], settings: Mapping[str, Any]) -> Config:
    """Makes a run that is to be used its own model, unless the user has named one, such as its base."""
    run = run_folder(arguments)
    if run is None or "model" in configs.given_keys(arguments, settings):
        return config
    return config.model_copy(update={"model": str(run)})


def _require_output(config: Config) -> None:
    """Refuses a config with no `output`. A mistyped run's folder is taken for a model, and so ends up here too."""
    if config.output:
        return
    if not os.path.exists(config.model):
        near = nearest_run(config.model)
        if near:
            raise Refused(f"There is no folder {config.model}{near}. If it is a model, set output for the run.")
    raise Refused("output isn't set. Name a folder for the run, as in output=runs/first")


def _with_loss_columns(config: Config) -> Config:
    """Adds to `data.ignore` the weight and label columns that are accounted for, as the user's loss takes them."""
    if not config.loss:
        return config
    loss = load_function(config.loss)
    columns = list(inspect.signature(loss).parameters)[1:]  # the first parameter is the log-probs
    to_ignore = [name for name in columns if re.search("weight|^label$", name) and name not in config.data.ignore]
    if not to_ignore:
        return config
    data = config.data.model_copy(update={"ignore": (*config.data.ignore, *to_ignore)})
    return config.model_copy(update={"data": data})
