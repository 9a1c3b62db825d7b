"""Finds the model that `eval --against` names, and decides how it is asked the first model's rows."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sapwood import _files
from sapwood._config.earlier_runs import run_of
from sapwood._config.load import load
from sapwood._config.schema import Config, Vision
from sapwood._data.chat.chat_format import ChatFormat
from sapwood._errors import Refused
from sapwood._runs.run import Run
from sapwood._setup.lineage import with_kept_base
from sapwood._setup.model_files import ModelFiles, Recorded

BASE = "base"
# The settings that build or load one model, at the values that leave another as it is.
_UNCHANGED_MODEL: dict[str, object] = {
    "revision": None,
    "overrides": {},
    "tokenizer": None,
    "new_tokens": (),
    "init": "pretrained",
    "lora": None,
    "head": None,
    "qat": None,
    "vision": Vision(),
}
# The settings that say which rows are scored and how, which a second run takes from the first.
_ABOUT_THE_EVALUATION = (
    *("eval", "sampling", "seed", "judge", "grpo", "distill"),
    *("device", "memory", "log", "trust_remote_code"),
)
# The settings under `data` that say how a run's model is asked, which that run keeps.
_ABOUT_THE_PROMPT = ("system", "chat_template", "template_args", "special_tokens")
_STAND_IN_CONTEXT = 2**24


def config_against(name: str, config: Config, run: Path | None) -> tuple[Config, Path | None]:
    """Returns the config with which the model `name` is given the rows of `config`, and the run that it goes by.

    The base is asked as the run is. Another run is asked as it was trained: with its own template and system prompt.
    """
    if name.lower() == BASE:
        return _config_for_base(config, run), run
    other_run = run_of(name)
    if other_run:
        return _config_for_run(name, other_run, config), other_run
    keeps_raw_text = config.data.chat_template == "none"
    data = config.data.model_copy(update={"template_args": {}, "chat_template": "none" if keeps_raw_text else None})
    return config.model_copy(update=_UNCHANGED_MODEL | {"model": name, "data": data}), None


def _config_for_base(config: Config, run: Path | None) -> Config:
    if run is None:
        raise Refused("--against base is for a run's folder. Name the other model itself.")
    run_config = with_kept_base(load([run]), Run(run))
    if run_config.init == "random":
        raise Refused(f"{run} started from random weights, so it has no base. Name another run or model.")
    if run_config.head:
        raise Refused(f"The base of {run} has no scoring head, so it has no scores. Name another run.")
    return config.model_copy(update={"model": run_config.model, "revision": run_config.revision})


def _config_for_run(name: str, other_run: Path, config: Config) -> Config:
    other = load([other_run])
    kept = set(_ABOUT_THE_PROMPT)
    if "{" in (other.data.prompt or "") and config.data.prompt:  # its own words around the same columns
        kept.add("prompt")
    data = other.data.model_copy(update={key: value for key, value in config.data if key not in kept})
    changes = {key: getattr(config, key) for key in _ABOUT_THE_EVALUATION}
    if _files.path_of(name).resolve() != other_run.resolve():  # its `model` or `adapter`, which has those built in
        changes |= _UNCHANGED_MODEL
    return other.model_copy(update=changes | {"model": name, "data": data})


def files_asked_as(config: Config, chat_format: ChatFormat) -> ModelFiles:
    """Returns the files of a model that isn't a run's, asked in another's format as far as its template allows."""
    files = ModelFiles(config, recorded=Recorded(chat_format))
    if not chat_format.template_args:
        return files
    data = config.data.model_copy(update={"template_args": files.template.arguments})
    return ModelFiles(config.model_copy(update={"data": data}), recorded=Recorded(chat_format), stored=files.stored)


def stand_in_files(config: Config, folder: Path) -> ModelFiles:
    """Returns files with which to read rows for a server or a GGUF file, whose own tokenizer Sapwood doesn't have.

    They have a token for each byte, and a template that drops nothing. The tokenizer is written in `folder`.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end of turn|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end of turn|>"}
    _files.write_json(folder / "tokenizer_config.json", settings)

    template = "none" if config.data.chat_template == "none" else "basic"
    data = config.data.model_copy(update={"chat_template": template, "template_args": {}, "max_length": "auto"})
    architecture = {"model": "llama", "init": "random", "overrides": {"max_position_embeddings": _STAND_IN_CONTEXT}}
    changes = _UNCHANGED_MODEL | architecture | {"tokenizer": str(folder), "data": data}
    chat_format = ChatFormat(config.data.system, config.data.template_args)
    return ModelFiles(config.model_copy(update=changes), recorded=Recorded(chat_format))
