"""Writes a run's weights as a GGUF file in any of its quantizations, with Ollama's `Modelfile` beside it.

It needs the gguf extra.
"""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sapwood import _files
from sapwood._console import count, say, warn
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._export.gguf import k_quants
from sapwood._export.gguf.writer import GGUFModel
from sapwood._export.ollama import modelfile
from sapwood._export.quantizations import K_QUANTS
from sapwood._inference.stops import stop_settings
from sapwood._models.causal_lm import Feature
from sapwood._models.files.sources import TensorSource
from sapwood._results.calibration import CHUNK_TOKENS, calibration_text
from sapwood._results.dtypes import choose_dtype
from sapwood._results.scratch import scratch_in_cache
from sapwood._results.weights import full_weights
from sapwood._setup.datasets import training_data
from sapwood._setup.model_setup import ModelSetup

_KINDS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


class GGUFExporter:
    """Writes one run's language model. What K-quants are made from is made once, and lasts until `cleanup` ends."""

    def __init__(self, setup: ModelSetup, trained: TensorSource, cleanup: ExitStack) -> None:
        spec = setup.spec.without_mtp
        model = spec.meta_model
        if not model.supports(Feature.GGUF):
            raise Refused(f"Because of {model.limiting_reason}, this model can't be put in GGUF. Use --format hf.")
        self._setup = setup
        self._trained = trained
        self._cleanup = cleanup
        self._model = GGUFModel(setup.files.origin, model, spec.base_shapes)
        self._unquantized_file: Path | None = None
        if setup.files.base.text_config is not setup.files.base.config:
            say("The GGUF file holds the language model alone, so it takes only text.")

    def write(self, file: Path, quantize: str | None) -> dict[str, Any]:
        """Writes the file and its `Modelfile`, and returns the facts of its quantization for the model card."""
        facts: dict[str, Any] = {"type": quantize or self._unquantized_kind}
        if quantize in K_QUANTS:
            facts["importance_matrix"] = self._importance_matrix
            k_quants.write_k_quant(self._unquantized(), file, quantize)
            facts["fallbacks"] = k_quants.report_fallbacks(file, quantize)
        elif not quantize and self._unquantized_file:
            _files.link_or_copy(self._unquantized_file, file)
        else:
            self._model.write(file, self._weights, facts["type"])
        self._write_modelfile(file)
        return facts

    def size(self, quantize: str) -> float:
        """Returns the bytes that the tensors take in a quantization, or 0 if that isn't known."""
        if quantize in K_QUANTS:
            return k_quants.k_quant_bytes(self._unquantized(), quantize)
        return self._model.size(self._weights, quantize)

    @cached_property
    def _weights(self) -> TensorSource:
        return full_weights(self._setup, self._trained)

    @cached_property
    def _unquantized_kind(self) -> str:
        return _KINDS[choose_dtype(self._setup, self._trained, usual=torch.float16)]

    def _unquantized(self) -> Path:
        """Returns the unquantized GGUF file, in the cache, which it writes on first use."""
        if self._unquantized_file is None:
            scratch = self._cleanup.enter_context(scratch_in_cache(self._setup.config))
            self._model.write(scratch / "model.gguf", self._weights, self._unquantized_kind)
            self._unquantized_file = scratch / "model.gguf"
        return self._unquantized_file

    @cached_property
    def _importance_matrix(self) -> str:
        """Computes the importance matrix beside the unquantized file, and returns what it was computed on."""
        files = self._setup.files
        try:
            data = training_data(files)
        except (SapwoodError, OSError) as error:
            warn(
                "K-quants are made without an importance matrix, which costs accuracy, since the training rows can't "
                f"be read: {first_line(error)}\nName rows like them with data.train=FILE."
            )
            return "none"
        text, num_rows = calibration_text(data, files.template.tokenizer, files.config.seed)
        rows = count(num_rows, "training prompt" if data.task.kind == "prompts" else "training row")
        say(f"Computing an importance matrix on {rows}.")
        k_quants.write_importance_matrix(self._unquantized(), text, min(CHUNK_TOKENS, files.base.context))
        return f"from {rows}"

    def _write_modelfile(self, file: Path) -> None:
        files = self._setup.files
        template = files.template
        eos_token_id = stop_settings(files.base, template)["eos_token_id"]  # one, or a list
        eos_texts = [template.tokenizer.decode([token]) for token in np.atleast_1d(eos_token_id).tolist()]
        stops = [template.end_of_turn, *eos_texts, *files.chat_format.stop]
        unique_stops = list(dict.fromkeys(stops))
        _files.write_text(file.with_name("Modelfile"), modelfile(file.name, template, files.chat_format, unique_stops))
