"""Writes a run's weights as a Hugging Face folder, a PEFT adapter or a GGUF file.

Each is written as a draft, under a temporary name, and is put in its place only once it is complete.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sapwood import _files, _locks
from sapwood._console import say
from sapwood._errors import Refused
from sapwood._export.card import ExportFacts, model_card
from sapwood._export.example_call import example_call
from sapwood._export.folders import exporting, refuse_unless_free, remove_export
from sapwood._export.huggingface import write_adapter, write_model
from sapwood._export.rounding import declared_dtype
from sapwood._export.serving_commands import folder_commands, gguf_commands
from sapwood._inference.stops import SAPWOOD_SECTION
from sapwood._models.files.sources import ChainedSource, RenamedSource, TensorSource
from sapwood._models.weights.published import published
from sapwood._results.dtypes import choose_dtype
from sapwood._results.weights import full_weights
from sapwood._results.writing_compressed import bytes_saved, suits_vllm, why_impossible, write_compressed
from sapwood._runs.run import Run
from sapwood._setup.generation import max_new_tokens
from sapwood._setup.model_setup import ModelSetup

if TYPE_CHECKING:
    from sapwood._results.writing_gguf import GGUFExporter

GGUF_NAME = "model.gguf"


@dataclass(frozen=True)
class Exporter:
    """Writes the weights that a run had trained at one step, in the format `hf`, `peft` or `gguf`.

    For K-quants it keeps files in the cache, so use it in a `with` block, whose end removes them.
    """

    setup: ModelSetup
    trained: TensorSource
    run: Run
    step: int
    format: str
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)
    _quantization_facts: dict[str | None, dict[str, Any]] = field(default_factory=dict, init=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def _gguf(self) -> "GGUFExporter":
        from sapwood._results.writing_gguf import GGUFExporter  # needs the gguf extra

        return GGUFExporter(self.setup, self.trained, self._cleanup)

    def smallest_first(self, candidates: list[str | None]) -> list[str | None]:
        """Returns those of `quantizations_to_try` that suit this model, from its smallest file to its largest.

        The order differs by model: with a large vocabulary, q4_k_m is smaller than q4_0, whose embedding is in q8_0.
        """
        if len(candidates) == 1:
            return candidates
        quantizations = [name for name in candidates if name]
        if self.format == "gguf":
            sizes = {name: self._gguf.size(name) for name in quantizations}
            if all(sizes.values()):
                quantizations.sort(key=lambda name: sizes[name])
        else:
            quantizations = [name for name in quantizations if not why_impossible(self.setup, name)]
            quantizations.sort(key=lambda name: -bytes_saved(self.setup, name))
        return [*quantizations, None]

    def write(self, folder: Path, quantize: str | None = None, gguf_name: str = GGUF_NAME) -> Path:
        """Writes all but the card in an empty folder, and returns what an engine loads: that folder, or a GGUF file.

        It may be called again with the folder emptied, to try another quantization.
        """
        setup = self.setup
        config = setup.config
        origin = setup.files.origin
        if self.format == "gguf":
            self._quantization_facts[quantize] = self._gguf.write(folder / gguf_name, quantize)
            return folder / gguf_name
        if config.lora and self.format == "peft":
            weights = _with_tower_buffers(setup, self.trained)
            write_adapter(folder, origin, weights, config.lora, setup.spec.meta_model)
            return folder
        if quantize:
            self._quantization_facts[quantize] = write_compressed(folder, setup, self.trained, quantize)
            return folder
        usual_dtype = declared_dtype(origin.base)
        dtype = choose_dtype(setup, self.trained, usual_dtype)
        needs_fp32 = config.export.dtype == "auto" and (dtype != usual_dtype or setup.files.needs_fp32)
        whole = published(setup.spec, full_weights(setup, self.trained), from_files=config.init == "pretrained")
        write_model(folder, origin, whole, dtype, needs_fp32)
        return folder

    def write_card(self, folder: Path, quantize: str | None = None, proof: dict[str, Any] | None = None) -> None:
        """Writes the card of what `write` put in the folder. `proof` is what its proof found, as facts to show."""
        setup = self.setup
        origin = setup.files.origin
        reply_limit = max_new_tokens(setup.files, origin.chat_format.longest_reply)
        code = example_call(origin, setup.files.columns.prompt, self.format, bool(setup.spec.vision), reply_limit)
        commands = self._serving_commands(folder, quantize)
        facts = ExportFacts(self.format, commands, code, self._quantization_facts.get(quantize), proof)
        card = model_card(setup.config, origin, self.step, self.run.record(), self.run.metrics(), facts)
        _files.write_text(folder / "README.md", card)

    def _serving_commands(self, folder: Path, quantize: str | None) -> str:
        if self.format == "gguf":
            return gguf_commands(next(file for file in folder.iterdir() if file.suffix.lower() == ".gguf"))
        notes = _files.read_json(folder / "generation_config.json")[SAPWOOD_SECTION]
        needs_fp32 = "needs_fp32" in notes and not quantize  # vLLM's quantized kernels take only half precision
        is_for_vllm = self.format == "hf" and suits_vllm(self.setup, quantize)
        return folder_commands(self.setup.files.base, is_for_vllm, needs_fp32)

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


def _with_tower_buffers(setup: ModelSetup, trained: TensorSource) -> TensorSource:
    """Adds the untrained tensors of the vision tower's trained modules, since PEFT saves a module whole."""
    tower = setup.spec.meta_model.tower
    modules = tower.trained_modules if tower else ()
    missing = [name for name in setup.spec.vision_shapes if name.startswith(modules) and name not in trained.shapes]
    if not missing:
        return trained
    buffers = RenamedSource(setup.initial_weights(), {name: name for name in missing})
    return ChainedSource(trained, buffers)
