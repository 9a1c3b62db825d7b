"""Writes a run's weights as a Hugging Face folder, a PEFT adapter or a GGUF file.

Each is written as a draft, under a temporary name, and is put in its place only once it is complete.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sapwood import _files, _locks
from sapwood._console import say
from sapwood._errors import Refused
from sapwood._export.card import model_card
from sapwood._export.example_call import example_call
from sapwood._export.folders import exporting, refuse_unless_free, remove_export
from sapwood._export.huggingface import write_adapter, write_model
from sapwood._export.ollama import modelfile
from sapwood._export.rounding import choose_export_dtype, declared_dtype
from sapwood._inference.stops import stop_settings
from sapwood._models.causal_lm import Feature
from sapwood._models.execution import DTYPES
from sapwood._models.files.sources import ChainedSource, RenamedSource, TensorSource
from sapwood._models.weights.published import published
from sapwood._results.weights import full_weights, weights_before_training
from sapwood._runs.run import Run
from sapwood._setup.generation import max_new_tokens
from sapwood._setup.model_setup import ModelSetup

_GGUF_KINDS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
GGUF_NAME = "model.gguf"


@dataclass(frozen=True)
class Exporter:
    """Writes the weights that a run had trained at one step, in the format `hf`, `peft` or `gguf`."""

    setup: ModelSetup
    trained: TensorSource
    run: Run
    step: int
    format: str

    def write(self, folder: Path, quantize: str | None = None, gguf_name: str = GGUF_NAME) -> Path:
        """Writes all but the card in an empty folder, and returns what an engine loads: that folder, or a GGUF file.

        It may be called again with the folder emptied, to try another quantization.
        """
        setup = self.setup
        config = setup.config
        origin = setup.files.origin
        if self.format == "gguf":
            _write_gguf(setup, self.trained, folder / gguf_name, quantize)
            return folder / gguf_name
        if config.lora and self.format == "peft":
            weights = _with_tower_buffers(setup, self.trained)
            write_adapter(folder, origin, weights, config.lora, setup.spec.meta_model)
            return folder
        usual_dtype = declared_dtype(origin.base)
        dtype = _choose_dtype(setup, self.trained, usual_dtype)
        needs_fp32 = config.export.dtype == "auto" and (dtype != usual_dtype or setup.files.needs_fp32)
        whole = published(setup.spec, full_weights(setup, self.trained), from_files=config.init == "pretrained")
        write_model(folder, origin, whole, dtype, needs_fp32)
        return folder

    def write_card(self, folder: Path, quantize: str | None = None, proof: dict[str, Any] | None = None) -> None:
        """Writes the model card. `proof` is what the export's proof found, as facts to show in YAML."""
        setup = self.setup
        origin = setup.files.origin
        reply_limit = max_new_tokens(setup.files, origin.chat_format.longest_reply)
        code = example_call(origin, setup.files.columns.prompt, self.format, bool(setup.spec.vision), reply_limit)
        record = self.run.record()
        card = model_card(setup.config, origin.base, self.format, self.step, record, self.run.metrics(), code, proof)
        _files.write_text(folder / "README.md", card)

    def write_folder(self, folder: Path) -> None:
        """Writes the unquantized weights and their card in an empty folder."""
        self.write(folder)
        self.write_card(folder)


def write_result(setup: ModelSetup, trained: TensorSource, run: Run, step: int) -> None:
    """Writes a finished run's result in its folder: `adapter/` with LoRA, and `model/` with `export.merge`."""
    if setup.config.lora:
        with exporting(run.folder / "adapter", replaces=True) as draft:
            Exporter(setup, trained, run, step, "peft").write_folder(draft)
    if setup.config.export.merge:
        with exporting(run.folder / "model", replaces=True) as draft:
            Exporter(setup, trained, run, step, "hf").write_folder(draft)
    else:
        remove_export(run.folder / "model")  # one may be left from when the run was shorter


@contextmanager
def exporting_gguf_file(file: Path) -> Iterator[Path]:
    """Yields an empty folder in which to draft a GGUF file of this name, and Ollama's Modelfile.

    If the block ends without an error, the model goes to `file`, with `Modelfile` or else `NAME.Modelfile` beside it.
    """
    with _locks.claimed(file) as draft:
        refuse_unless_free(file)
        draft.mkdir()
        yield draft
        drafted_modelfile = draft / "Modelfile"
        modelfile_path = _choose_modelfile_path(file, drafted_modelfile.read_bytes())
        _locks.publish_new(draft / file.name, file, before=lambda: os.replace(drafted_modelfile, modelfile_path))
    say(f"For Ollama: ollama create NAME -f {modelfile_path}")


def _choose_modelfile_path(gguf_file: Path, content: bytes) -> Path:
    """Returns a path beside the GGUF file at which its Modelfile replaces no other."""
    usual_path = gguf_file.with_name("Modelfile")
    fallback_path = gguf_file.with_suffix(".Modelfile")
    for path in (usual_path, fallback_path):
        # One with the same content is from this export, killed before its model was in place.
        if not path.exists() or path.read_bytes() == content:
            return path
    raise Refused(f"{fallback_path} already exists. Name a new place with --to.")


def _choose_dtype(setup: ModelSetup, trained: TensorSource, usual: torch.dtype) -> torch.dtype:
    """Returns the dtype that was asked for, or else the `usual` one unless that would round the training away."""
    config = setup.config
    if config.export.dtype != "auto":
        return DTYPES[config.export.dtype]
    if config.init == "random":
        return usual
    adapted_modules = [name.partition(".lora_")[0] for name in trained.shapes if ".lora_" in name]
    adapted_weights = {f"{module}.weight" for module in adapted_modules}
    try:
        before = weights_before_training(setup)
    except Refused:  # a run of all weights may have outlived its base's, and then only fp32 is sure to keep it
        return torch.float32
    after = full_weights(setup, trained)
    changed_names = adapted_weights if adapted_weights else trained.shapes
    return choose_export_dtype(usual, before, after, changed_names)


def _with_tower_buffers(setup: ModelSetup, trained: TensorSource) -> TensorSource:
    """Adds the untrained tensors of the vision tower's trained modules, since PEFT saves a module whole."""
    tower = setup.spec.meta_model.tower
    modules = tower.trained_modules if tower else ()
    missing = [name for name in setup.spec.vision_shapes if name.startswith(modules) and name not in trained.shapes]
    if not missing:
        return trained
    buffers = RenamedSource(setup.initial_weights(), {name: name for name in missing})
    return ChainedSource(trained, buffers)


def _write_gguf(setup: ModelSetup, trained: TensorSource, file: Path, quantize: str | None) -> None:
    """Writes the language model as a GGUF file, with Ollama's `Modelfile` beside it."""
    from sapwood._export.gguf.writer import write_gguf  # needs the gguf extra

    model = setup.spec.meta_model
    template = setup.files.template
    if not model.supports(Feature.GGUF):
        raise Refused(f"Because of {model.limiting_reason}, this model can't be put in GGUF. Use --format hf.")
    if quantize:
        kind = quantize
    else:
        dtype = _choose_dtype(setup, trained, usual=torch.float16)
        kind = _GGUF_KINDS[dtype]
    write_gguf(file, setup.files.origin, model.config, full_weights(setup, trained), setup.spec.base_shapes, kind)
    if setup.files.base.text_config is not setup.files.base.config:
        say("The GGUF file holds the language model alone, so it takes only text.")

    eos_token_id = stop_settings(setup.files.base, template)["eos_token_id"]  # one, or a list
    eos_texts = [template.tokenizer.decode([token]) for token in np.atleast_1d(eos_token_id).tolist()]
    chat_format = setup.files.chat_format
    stops = [template.end_of_turn, *eos_texts, *chat_format.stop]
    unique_stops = list(dict.fromkeys(stops))
    _files.write_text(file.with_name("Modelfile"), modelfile(file.name, template, chat_format, unique_stops))
