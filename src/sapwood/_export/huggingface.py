"""Hugging Face and PEFT folders, written a few tensors at a time.

The base's files are copied, and edited as JSON only where training changed something. Saved again by transformers,
they would take on its newest layout, which older readers misread.
"""

import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from sapwood import _files
from sapwood._config.schema import Lora
from sapwood._data.template import Template
from sapwood._errors import SapwoodError
from sapwood._generation.stops import stop_settings
from sapwood._models.adapters import NEW_ROWS
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import DTYPES
from sapwood._models.layers import projections
from sapwood._models.pretrained import ADAPTER_CONFIG, TOKENIZER_FILES, PretrainedModel
from sapwood._models.sources import PEFT_PREFIX, TensorSource
from sapwood._models.tokens import is_bare

_SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Origin:
    """What a result's files are made from, besides its weights."""

    base: PretrainedModel
    template: Template
    tokenizer_place: Path
    has_new_tokens: bool


def export_dtype(base: PretrainedModel, choice: str) -> torch.dtype:
    if choice != "auto":
        return DTYPES[choice]
    return base.config.dtype if base.config.dtype in DTYPES.values() else torch.float32


def write_model(folder: Path, origin: Origin, weights: TensorSource, names: Iterable[str], dtype: torch.dtype) -> None:
    settings = dict(origin.base.settings)
    if dtype != (origin.base.config.dtype or torch.float32):
        keys = [key for key in ("torch_dtype", "dtype") if key in settings] or ["torch_dtype"]
        settings |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))
    _files.write_json(folder / "config.json", settings)
    for file in origin.base.folder.glob("*.py") if "auto_map" in settings else ():
        shutil.copyfile(file, folder / file.name)
    _write_text_files(folder, origin)
    _write_shards(folder, weights, list(names), dtype)


def write_adapter(folder: Path, origin: Origin, trained: TensorSource, lora: Lora, model: CausalLM) -> None:
    adapted = [name.partition(".lora_")[0] for name in trained.shapes if ".lora_" in name]
    kinds = sorted({name.rpartition(".")[2] for name in adapted}) if "all" in lora.targets else list(lora.targets)
    peft: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.base.name,
        "revision": origin.base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.effective_alpha) if lora.effective_alpha % 1 == 0 else lora.effective_alpha,
        "lora_dropout": lora.dropout,
        "target_modules": kinds,
        "bias": "none",
        "fan_in_fan_out": any(one.transposed for one in projections(model).values()),
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "inference_mode": True,
    }
    if tables := [name.split(".")[-3] for name in trained.shapes if name.endswith(NEW_ROWS)]:
        peft["trainable_token_indices"] = {table: list(origin.base.new_rows) for table in tables}
    _files.write_json(folder / ADAPTER_CONFIG, peft)
    _write_text_files(folder, origin)
    tensors = {PEFT_PREFIX + name: trained.read(name).float().contiguous() for name in trained.shapes}
    _save(tensors, folder / "adapter_model.safetensors")


def _write_text_files(folder: Path, origin: Origin) -> None:
    _write_tokenizer(folder, origin)
    _files.write_json(folder / "generation_config.json", stop_settings(origin.base, origin.template))
    source = origin.template.source
    if isinstance(source, str) and source != origin.template.tokenizer.pretrained.chat_template:
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        _files.write_text(folder / "chat_template.jinja", source)
        edit_json(folder / "tokenizer_config.json", chat_template=source)


def _write_tokenizer(folder: Path, origin: Origin) -> None:
    tokenizer, place = origin.template.tokenizer.pretrained, origin.tokenizer_place
    if is_bare(place):
        tokenizer.save_pretrained(folder)
        return
    for file in (file for pattern in TOKENIZER_FILES for file in place.glob(pattern)):
        copy = folder / file.relative_to(place)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if origin.has_new_tokens:
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        added = {str(id_): token.__getstate__() for id_, token in tokenizer.added_tokens_decoder.items()}
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)


def edit_json(path: Path, **changes: Any) -> None:
    _files.write_json(path, (_files.read_json(path) if path.exists() else {}) | changes)


def _write_shards(folder: Path, weights: TensorSource, names: list[str], dtype: torch.dtype) -> None:
    sizes = {name: math.prod(weights.shapes[name]) * dtype.itemsize for name in names}
    shards: list[list[str]] = [[]]
    for name in names:
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + sizes[name] > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for file, shard in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        _save({name: weights.read(name).to("cpu", dtype).contiguous() for name in shard}, folder / file)
    if len(shards) > 1:
        places = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        _files.write_json(folder / "model.safetensors.index.json", index)


def _save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float16 and not tensor.isfinite().all():
            raise SapwoodError(f"{name} is too large for fp16. Export with export.dtype=bf16.")
    save_file(tensors, file, {"format": "pt"})
    shutil.copymode(file.with_name("generation_config.json"), file)  # safetensors makes its files private
