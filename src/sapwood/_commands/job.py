"""What the commands have in common: a config's model files, tokenizer, template and data, each fetched on first use."""

import logging
import os
from functools import cached_property
from pathlib import Path

import torch

from sapwood._config.load import load
from sapwood._config.plan import Plan
from sapwood._config.schema import Config, Source
from sapwood._console import on_terminal, warn
from sapwood._data.prepare import Prepared, prepare, rules_for
from sapwood._data.steps import Steps
from sapwood._data.template import Template
from sapwood._data.tokenizer import Tokenizer
from sapwood._errors import Refused
from sapwood._model.base import Base, find_base, load_tokenizer
from sapwood._model.build import DTYPES, outline
from sapwood._model.decoder import Decoder
from sapwood._plan.hardware import present
from sapwood._plan.planner import inference_precision
from sapwood._results.export import Origin


class Job:
    def __init__(self, config: Config, revisions: dict[str, str] | None = None) -> None:
        """`revisions` pins hub models by name, and gains those that are found."""
        import huggingface_hub.utils
        import transformers

        self.config, self.revisions = config, dict(revisions or {})
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        for name in "torch.utils._pytree", "torchao":  # importing torchao warns of kernels that aren't used here
            logging.getLogger(name).setLevel(logging.ERROR)
        if on_terminal():
            huggingface_hub.utils.enable_progress_bars()

    @classmethod
    def of_result(cls, config: Config, run: Path | None) -> "Job":
        """For using a model. A run stands for its result, which carries the tokenizer and template that it had."""
        if run is None:
            if config.lora or config.init == "random":
                raise Refused("lora and init say how to train. To use the result, name the run's folder instead.")
            return cls(config)
        as_run = load([run])
        changes: dict[str, object] = {"lora": None, "init": "pretrained"}
        if config.model == as_run.model:
            changes["model"] = str(run)
            if config.tokenizer == as_run.tokenizer:
                changes["tokenizer"] = None
            if config.data.chat_template == as_run.data.chat_template != "none":
                changes["data"] = config.data.model_copy(update={"chat_template": None})
        return cls(config.model_copy(update=changes))

    def _find(self, name: str) -> Base:
        found = find_base(name, self.revisions.get(name))
        if revision := (found.adapter or found).revision:
            self.revisions[name] = revision
        return found

    @cached_property
    def base(self) -> Base:
        return self._find(self.config.model)

    @cached_property
    def tokenizer_folder(self) -> Path:
        return (self._find(self.config.tokenizer) if self.config.tokenizer else self.base).tokenizer_folder

    @cached_property
    def template(self) -> Template:
        data = self.config.data
        tokenizer = Tokenizer(load_tokenizer(self.tokenizer_folder), data.special_tokens == "parse")
        template = Template(tokenizer, data.chat_template, data.template_args)
        if data.chat_template and len(tokenizer.encode(template.end_of_turn, at_start=False)) > 1:
            warn(
                f"{template.end_of_turn} ends a turn but isn't one token, so the result will stop at that text instead."
            )
        return template

    @property
    def origin(self) -> Origin:
        return Origin(self.base, self.template, self.tokenizer_folder)

    @cached_property
    def data(self) -> Prepared:
        if not self.config.data.train:
            raise Refused(
                "data.train isn't set. Give a file, folder, glob or hub data set, as in data.train=chats.jsonl"
            )
        return self.prepare(eval_only=False)

    def prepare(self, eval_only: bool) -> Prepared:
        rules = rules_for(self.config.data, self.base.context, self.base.config.vocab_size)
        if rules.max_length > self.base.context:
            warn(f"data.max_length is over the {self.base.context:,} positions that the model was made for.")
        return prepare(self.config.data, self.template, rules, eval_only)

    def outline(self, plan: Plan) -> Decoder:
        config = self.config
        return outline(self.base, config.lora, DTYPES[plan.arithmetic], DTYPES[config.optimizer.dtype])

    def inference(self) -> tuple[torch.dtype, torch.device]:
        hardware = present(self.config.device)
        weights = sum(file.stat().st_size for file in self.base.weight_files())
        return DTYPES[inference_precision(self.config.precision, hardware, weights)], torch.device(hardware.kind)

    def steps(self, done: int = 0, position: int = 0) -> Steps:
        config, batch = self.config, self.config.batch
        stream = self.data.stream(config.seed)
        return Steps(stream, batch.examples, batch.tokens, config.epochs, config.steps, done, position)


def anchored(config: Config) -> Config:
    """The config with its paths absolute, so that it means the same from any folder."""

    def path(name: str | None, is_path: bool = False) -> str | None:
        expanded = os.path.expanduser(name or "")
        return os.path.abspath(expanded) if name and (is_path or os.path.exists(expanded)) else name

    def sources(group: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(
            one.model_copy(update={"path": path(one.path, any(c in one.path for c in "*?["))}) for one in group
        )

    data = config.data
    changes = {
        "train": data.train and sources(data.train),
        "eval": {name: sources(group) for name, group in data.eval.items()}
        if isinstance(data.eval, dict)
        else data.eval,
        "chat_template": data.chat_template if data.chat_template in ("none", "basic") else path(data.chat_template),
        "cache": path(data.cache, is_path=True),
    }
    paths = {"model": path(config.model), "tokenizer": path(config.tokenizer), "output": path(config.output, True)}
    paths["resume_from"] = path(config.resume_from)
    return config.model_copy(update={**paths, "data": data.model_copy(update=changes)})
