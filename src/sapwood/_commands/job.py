"""What the commands have in common: a config's model files, tokenizer, template and data, each fetched on first use."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sapwood._config.load import load
from sapwood._config.plan import Plan
from sapwood._config.schema import Config, Lora
from sapwood._console import on_terminal, warn
from sapwood._data.prepare import Prepared, prepare, rules_for
from sapwood._data.steps import Steps
from sapwood._data.template import Template, template_source
from sapwood._data.tokenizer import Tokenizer
from sapwood._errors import Refused
from sapwood._model.adapters import lora_of, trained_rows
from sapwood._model.base import NOWHERE, Base, find_base
from sapwood._model.build import DTYPES, first_weights, outline
from sapwood._model.interface import Model
from sapwood._model.overrides import overridden
from sapwood._model.tokens import add_tokens, has_tokenizer, load_tokenizer
from sapwood._model.weights import Stored, Weights
from sapwood._plan.hardware import present
from sapwood._plan.planner import inference_precision
from sapwood._results.export import Origin


class Job:
    def __init__(self, config: Config, revisions: dict[str, str] | None = None, is_sketch: bool = False) -> None:
        """`revisions` pins hub models by name, and gains those that are found. A sketch needs no tokenizer."""
        import huggingface_hub.utils
        import transformers

        self.config, self.revisions, self._is_sketch = config, dict(revisions or {}), is_sketch
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        for name in "torch.utils._pytree", "torchao":  # importing torchao warns of kernels that aren't used here
            logging.getLogger(name).setLevel(logging.ERROR)
        if on_terminal():
            huggingface_hub.utils.enable_progress_bars()
        if config.lora and config.init == "pretrained" and self._found.adapter:
            self._continue_adapter(config.lora, self._found.adapter)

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
            changes |= {"model": str(run), "new_tokens": ()}
            if (run / "model").exists() and config.overrides == as_run.overrides:
                changes["overrides"] = {}
            if config.tokenizer == as_run.tokenizer:
                changes["tokenizer"] = None
            if config.data.chat_template == as_run.data.chat_template != "none":
                changes["data"] = config.data.model_copy(update={"chat_template": None})
        return cls(config.model_copy(update=changes))

    def _find(self, name: str) -> Base:
        found = find_base(name, self.revisions.get(name), self.config.trust_remote_code)
        if revision := (found.adapter or found).revision:
            self.revisions[name] = revision
        return found

    @cached_property
    def _found(self) -> Base:
        """The model as it is stored, or a bare shape."""
        from transformers import CONFIG_MAPPING

        config = self.config
        if (
            config.init == "random"
            and config.overrides
            and config.model in CONFIG_MAPPING
            and not Path(config.model).exists()
        ):
            return Base(config.model, NOWHERE, changes={"model_type": config.model})
        return self._find(config.model)

    def _continue_adapter(self, asked: Lora, adapter: Base) -> None:
        """The adapter's own settings stand in for those that the user left out."""
        own = lora_of(adapter, Stored(adapter.weight_files()))
        given = asked.model_dump(include=asked.model_fields_set)
        lora = own.model_copy(update={key: given[key] for key in given if key in ("dropout", "quantize")})
        for key in given.keys() & {"rank", "alpha", "dora", "rslora"}:
            if given[key] not in (getattr(own, key), "auto"):
                raise Refused(f"lora.{key} is {given[key]}, but the adapter that is to go on has {getattr(own, key)}.")
        targets = asked.targets if "targets" in given else own.targets
        self.config = self.config.model_copy(update={"lora": lora.model_copy(update={"targets": targets})})

    @cached_property
    def base(self) -> Base:
        """With the config's changes, and room for every token."""
        config, base = self.config, self._found
        if base.folder == NOWHERE:
            base = base.changed(self._settings_for_a_shape(base))
        base = overridden(base, config.overrides)
        base = replace(base, length=None if config.data.max_length == "auto" else config.data.max_length)
        spellings = self._tokenizer[1] if config.new_tokens else {}
        if base.adapter and (rows := trained_rows(base.adapter)):
            if spellings:
                raise Refused("The adapter already adds tokens. Merge it first, with `sapwood export`, to add more.")
            spellings = {row: [0] for row in rows}  # the adapter has the values
        if spellings and max(spellings) >= base.text_config.vocab_size:
            base = base.changed({"vocab_size": max(spellings) + 1})
        return replace(base, spellings=spellings)

    def _settings_for_a_shape(self, base: Base) -> dict[str, Any]:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

        settings: dict[str, Any] = {"architectures": [classes.get(base.name)]}
        if self.config.tokenizer and not self._is_sketch:
            tokenizer = self._tokenizer[0]
            settings |= {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
            settings |= {"pad_token_id": None, "vocab_size": len(tokenizer)}
        return settings

    @cached_property
    def _tokenizer_place(self) -> Path:
        name = self.config.tokenizer
        if name and Path(name).expanduser().is_file():
            file = Path(name).expanduser().absolute()
            return file.parent if file.suffix == ".json" else file
        if not name and self._found.folder == NOWHERE:
            raise Refused("A model that is only a shape has no tokenizer. Name one with tokenizer=...")
        return (self._find(name) if name else self._found).tokenizer_folder

    @property
    def lacks_tokenizer(self) -> bool:
        return not self.config.tokenizer and not has_tokenizer(self._found.tokenizer_folder)

    @cached_property
    def _tokenizer(self) -> tuple[Any, dict[int, list[int]]]:
        """transformers' tokenizer, and how each new token used to be spelled."""
        config = self.config
        tokenizer = load_tokenizer(self._tokenizer_place, config.trust_remote_code)
        template = template_source(config.data.chat_template, tokenizer.chat_template)
        return tokenizer, add_tokens(tokenizer, config.new_tokens, str(template))

    @cached_property
    def template(self) -> Template:
        data = self.config.data
        tokenizer = Tokenizer(self._tokenizer[0], data.special_tokens == "parse")
        template = Template(tokenizer, data.chat_template, data.template_args)
        if data.chat_template and len(tokenizer.encode(mark := template.end_of_turn, at_start=False)) > 1:
            warn(f"{mark} ends a turn but isn't one token, so the result stops at that text. Add it to new_tokens.")
        return template

    @property
    def system(self) -> str | None:
        """The system prompt that the config gives every row."""
        sources = self.config.data.train or ()
        return (len(sources) == 1 and sources[0].system) or self.config.data.system

    @property
    def origin(self) -> Origin:
        return Origin(self.base, self.template, self._tokenizer_place, bool(self.config.new_tokens))

    @cached_property
    def data(self) -> Prepared:
        if not self.config.data.train:
            raise Refused(
                "data.train isn't set. Give a file, folder, glob or hub data set, as in data.train=chats.jsonl"
            )
        return self.prepare(eval_only=False)

    @cached_property
    def has_pairs(self) -> bool:
        pools = [(source.path, pool) for source, pool in self.data.train]
        pools += [(f"the evaluation set {name}", pool) for name, pool in self.data.evals.items()]
        with_pairs = [name for name, pool in pools if pool.totals.pairs]
        if with_pairs and (others := [name for name, pool in pools if pool.totals.pairs < len(pool)]):
            raise Refused(
                f"A run takes only preference pairs, or none. There are pairs in {with_pairs[0]}, "
                f"and other rows in {others[0]}."
            )
        return bool(with_pairs)

    @cached_property
    def reference(self) -> "Job | None":
        """The model that `dpo.reference` names."""
        config = self.config
        if not config.dpo.reference:
            return None
        job = Job(load([{"model": config.dpo.reference, "trust_remote_code": config.trust_remote_code}]))
        job.revisions = self.revisions
        return job

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer[0].get_vocab())

    def prepare(self, eval_only: bool) -> Prepared:
        rules = rules_for(self.config.data, self.base.context, self.base.text_config.vocab_size)
        if rules.max_length > self.base.context:
            made_for = f"data.max_length is over the {self.base.context:,} positions that the model was made for."
            if self.base.config.model_type == "gpt2":
                raise Refused(made_for)
            warn(made_for)
        return prepare(self.config.data, self.template, rules, eval_only)

    def outline(self, plan: Plan, base: Base | None = None) -> Model:
        config, base = self.config, base or self.base
        model = outline(base, config.lora, DTYPES[plan.arithmetic], DTYPES[config.optimizer.dtype])
        has_experts = any(layer.experts for layer in model.shape.layers)
        if config.load_balance == "auto":
            model.balance = base.config.router_aux_loss_coef if has_experts and config.init == "random" else 0.0
        elif config.load_balance and not has_experts:
            raise Refused("load_balance is for a mixture of experts on the tuned decoder, and this model isn't one.")
        else:
            model.balance = config.load_balance
        return model

    def first_weights(self, model: Model, with_lora: bool = True) -> Weights:
        config = self.config
        return first_weights(model, self.base, config.init, config.seed, config.lora if with_lora else None)

    def inference(self, parameters: int | None = None, device: str | None = None) -> tuple[torch.dtype, torch.device]:
        hardware = present(device or self.config.device)
        weights = 2 * parameters if parameters else sum(file.stat().st_size for file in self.base.weight_files())
        return DTYPES[inference_precision(self.config.precision, hardware, weights)], torch.device(hardware.kind)

    def steps(self, done: int = 0, position: int = 0) -> Steps:
        config, batch = self.config, self.config.batch
        stream = self.data.stream(config.seed)
        return Steps(stream, batch.examples, batch.tokens, config.epochs, config.steps, done, position)
