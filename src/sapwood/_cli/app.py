"""Defines the `sapwood` command. Each subcommand calls a function in `_api`, and its docstring is its help text."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from sapwood import _api
from sapwood._cli import score_tables, tables, task_tables
from sapwood._config.explain import is_text, takes_a_list
from sapwood._config.load import parse
from sapwood._console import is_first_rank, on_terminal, printable
from sapwood._errors import Refused, RefusedByRank, SapwoodError
from sapwood._process import leave_cores_to_clients, take_over_the_process

app = typer.Typer(
    help="Train language models: pretraining, fine-tuning, LoRA, preference tuning, distillation and RL.\n\n"
    "Commands take an optional YAML file and then dotted.key=value overrides:\n\n"
    "sapwood train model=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl lora.rank=16 output=runs/a",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _arguments(first: str, meaning: str) -> Any:
    """Returns the declaration of a command's positional arguments: `first`, and then any overrides."""
    return typer.Argument(metavar=f"{first} [KEY=VALUE]", help=f"{meaning}, then overrides.", show_default=False)


Settings = Annotated[list[str] | None, _arguments("[CONFIG]", "A YAML file or a run's folder")]
Target = Annotated[list[str], _arguments("RUN_OR_MODEL", "A run's folder, a model or a YAML file")]
Targets = Annotated[list[str], _arguments("RUN_OR_MODEL...", "A run or a model, or several on one base")]
Run = Annotated[list[str], _arguments("RUN", "A run's folder")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code that a run folder's config names.")]
Step = Annotated[
    str | None, typer.Option(metavar="N|best", help="One of the run's checkpoints, in place of its result.")
]
_COMMON_SETTINGS = """\b
Common settings:
  model=NAME                 a hub name, a folder, or an earlier run to build on
  data.train=FILE            JSONL, CSV, a workbook, Parquet or text
  data.prompt=COLUMN         with data.response=COLUMN, for columns of other names
  data.eval=0.1              hold rows out, or name a file
  lora.rank=16               train an adapter, not all the weights
  epochs=1                   or steps=N
  batch.examples=16          in a step, over all devices
  optimizer.lr=auto          the peak learning rate
  output=FOLDER              where the run is kept

\b
Example:
  sapwood train HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl lora.rank=16 output=runs/a

docs/settings.md lists every setting."""


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"sapwood {version('sapwood')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _run_and_print(command: Callable[[], dict[str, Any]], as_json: bool, show: Callable[[dict[str, Any]], None]) -> Any:
    """Runs a command and returns its result, which the first rank prints as JSON or with `show`."""
    with redirect_stdout(sys.stderr):  # whatever a library prints
        result = command()
    if is_first_rank():
        if as_json:
            print(json.dumps(result))
        else:
            show(result)
    return result


_EXPLAIN_DASHES = {"ignore_unknown_options": True}  # so that `--lr 1e-3` is told how settings are written


@app.command(context_settings=_EXPLAIN_DASHES, epilog=_COMMON_SETTINGS)
def train(settings: Settings = None, trust_code: TrustCode = False) -> None:
    """Check, plan, train and save the result. Run again, it resumes."""
    _api.train(*settings or (), trust_code=trust_code)


@app.command()
def sweep(
    over: Annotated[list[str], typer.Option(metavar="KEY=[A,B]", help="A setting and its values; give one or more.")],
    settings: Settings = None,
    halve: Annotated[bool, typer.Option("--halve", help="Drop the worse half of the runs, up to three times.")] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Train every combination of some settings, and rank them. Run again, it goes on."""
    axes = list(over)
    fixed = []
    for setting in settings or ():
        if _is_sweep_axis(setting):
            axes.append(setting)
        else:
            fixed.append(setting)
    grid = dict(map(_parse_axis, axes))
    result = _run_and_print(
        lambda: _api.sweep(*fixed, over=grid, halve=halve, trust_code=trust_code), as_json, tables.sweep
    )
    if result["failed"]:
        raise typer.Exit(1)


def _is_sweep_axis(override: str) -> bool:
    """Returns whether an override gives a list to a setting that takes neither a list nor text, and so is to sweep."""
    key = override.partition("=")[0]
    has_list = "=[" in override and override.endswith("]")
    return has_list and not takes_a_list(key) and not is_text(key)


def _parse_axis(given: str) -> tuple[str, Any]:
    """Returns the key and the list of values in `key=[a,b]`."""
    key, _, text = given.partition("=")
    values = parse("", text)
    if not isinstance(values, list):
        raise Refused(f"--over takes a setting and a list, as in --over 'optimizer.lr=[1e-4,1e-3]', not {given}")
    return key.strip(), values


@app.command(context_settings=_EXPLAIN_DASHES)
def data(
    settings: Settings = None,
    show: Annotated[int, typer.Option(metavar="N", help="Print the first N examples, with their targets marked.")] = 0,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Check and tokenize the data, and show what will be trained on."""
    _run_and_print(lambda: _api.data(*settings or (), show=show, trust_code=trust_code), as_json, tables.data)


@app.command()
def plan(
    settings: Settings = None,
    gpu: Annotated[str | None, typer.Option(metavar="4xT4", help="Plan for these GPUs, not for this machine.")] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Time a few blocks here, in under a minute.")] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Say whether the run fits, with which choices, and how long it takes. Loads no weights."""
    if not measure:
        gc.disable()  # it makes no tensors, and the collector would slow the imports that are most of its time
    result = _run_and_print(
        lambda: _api.plan(*settings or (), gpu=gpu, measure=measure, trust_code=trust_code), as_json, tables.plan
    )
    if not result["fits"]:
        raise typer.Exit(2)


@app.command(context_settings=_EXPLAIN_DASHES)
def verify(settings: Settings = None, trust_code: TrustCode = False, as_json: Json = False) -> None:
    """Compare this config's loss and gradients with a plain reference."""
    result = _run_and_print(lambda: _api.verify(*settings or (), trust_code=trust_code), as_json, tables.verification)
    if not result["ok"]:
        raise typer.Exit(1)


@app.command("eval")
def evaluate(
    settings: Target,
    against: Annotated[
        str | None, typer.Option(metavar="OTHER", help="Compare with base, a run, a model, a .gguf file or a URL.")
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Run lm-evaluation-harness's tasks, and not data.eval.")
    ] = None,
    task_path: Annotated[Path | None, typer.Option(metavar="FOLDER", help="A folder of your own tasks.")] = None,
    shots: Annotated[int | None, typer.Option(metavar="N", help="Few-shot examples in each task's prompts.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the tasks' prompts through the chat template.")] = False,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each reply beside its expected answer, as JSONL.")
    ] = None,
    step: Step = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a run, a model, a .gguf file or a URL on data.eval, alone or against another."""
    command = partial(_api.eval, *settings, predictions=predictions, step=step, trust_code=trust_code)
    command = partial(command, against=against, tasks=tasks, task_path=task_path, shots=shots, chat=chat)
    _run_and_print(command, as_json, task_tables.task_scores if tasks else score_tables.evaluation)


@app.command()
def chat(
    settings: Target,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Print one reply and end.")] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Goes with the first message.")] = None,
    tools: Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON list of tools that it may call.")] = None,
    step: Step = None,
    trust_code: TrustCode = False,
) -> None:
    """Talk to the model."""
    stream = partial(print, end="", flush=True)
    _api.chat(*settings, prompt=prompt, image=image, tools=tools, stream=stream, step=step, trust_code=trust_code)
    if prompt is not None:
        print()


@app.command()
def serve(
    settings: Targets,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs SAPWOOD_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any that is free.")] = 8000,
    allow_adapters: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Let clients load the adapters under this folder.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Serve OpenAI's API until Ctrl-C. Prints the base URL once it is ready."""
    leave_cores_to_clients()
    on_ready = partial(print, flush=True)
    _api.serve(*settings, host=host, port=port, allow_adapters=allow_adapters, on_ready=on_ready, trust_code=trust_code)


@app.command()
def predict(
    settings: Target,
    input: Annotated[str, typer.Option(metavar="FILE", help="The rows: a file, folder, glob or hub data set.")],
    to: Annotated[Path, typer.Option(metavar="FILE", help="A new .jsonl, .csv or .parquet file.")],
    step: Step = None,
    trust_code: TrustCode = False,
) -> None:
    """Write each row with the model's reply. Run again after an interruption, it goes on."""
    _api.predict(*settings, input=input, to=to, step=step, trust_code=trust_code)


@app.command()
def export(
    settings: Run,
    to: Annotated[str, typer.Option(metavar="PATH", help="A new or empty folder, a new .gguf file, or hf://NAME.")],
    format: Annotated[str, typer.Option(metavar="hf|peft|gguf", help="For transformers, PEFT or llama.cpp.")] = "hf",
    step: Step = None,
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="For gguf: q4_0, q4_k_m, q5_k_m, q6_k, q8_0 or f16. For hf: int4 or fp8. "
            "auto takes the smallest that isn't measurably worse.",
        ),
    ] = None,
    no_proof: Annotated[bool, typer.Option("--no-proof", help="Don't run a rounded export on held-out rows.")] = False,
    public: Annotated[bool, typer.Option("--public", help="On the hub, let anyone see it.")] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Write the result for other software, and prove that it answers as the run does."""
    command = partial(_api.export, *settings, to=to, format=format, step=step, quantize=quantize, public=public)
    command = partial(command, proof=not no_proof, trust_code=trust_code)
    _run_and_print(lambda: command().as_json(), as_json, score_tables.export)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run's folder, several, or a sweep's.")],
    to: Annotated[Path | None, typer.Option(help="The page; report.html in the first folder by default.")] = None,
    answers: Annotated[int, typer.Option(metavar="N", min=0, help="Answers to show; 0 loads no model.")] = 3,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Run the code that a run's model brings.")] = False,
) -> None:
    """Write one HTML page with curves, findings, data and answers."""
    print(_api.report(*runs, to=to, answers=answers, trust_code=trust_code))


@app.command("import", context_settings={"ignore_unknown_options": True})
def import_config(
    source: Annotated[list[str], typer.Argument(metavar="FILE | FLAGS...", help="A config, or llama-recipes' flags.")],
    devices: Annotated[int | None, typer.Option(metavar="N", min=1, help="How many devices it ran on.")] = None,
) -> None:
    """Print the config for one from TRL, axolotl, LLaMA-Factory, torchtune, torchtitan and others."""
    print(_api.import_config(*source, devices=devices), end="")


def main() -> None:
    """Runs the command line. One of Sapwood's own errors becomes a message and an exit status, with no traceback."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not on_terminal():
        os.environ.setdefault("TQDM_DISABLE", "1")  # other libraries' progress bars would fill a log
    take_over_the_process()
    try:
        app(prog_name="sapwood")
    except SapwoodError as error:
        if is_first_rank() or isinstance(error, RefusedByRank):
            print(printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_status)
    except SystemExit as ending:
        if ending.code == 128 + signal.SIGINT:  # at once, without waiting for a thread that is writing a checkpoint
            sys.stdout.flush()
            os._exit(ending.code)
        raise
