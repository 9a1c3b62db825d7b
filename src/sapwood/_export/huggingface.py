"""Writes a Hugging Face model's folder or a PEFT adapter's folder: the config, and the weights a few at a time.

A model's config is the base model's, edited as JSON only where training changed something. Saved again by transformers,
it would take on the newest layout, which older readers misread.
Carried tensors are those in the base's files that the language model doesn't use, such as a vision tower's.
"""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from sapwood import _files
from sapwood._config.schema import Lora
from sapwood._console import warn
from sapwood._errors import SapwoodError
from sapwood._export.check import check_model
from sapwood._export.compressed import CompressedSource
from sapwood._export.origin import Origin
from sapwood._export.text_files import write_text_files
from sapwood._models.causal_lm import CausalLM
from sapwood._models.files.pretrained import ADAPTER_CONFIG, PretrainedModel, untied
from sapwood._models.files.sources import PEFT_PREFIX, RenamedSource, TensorSource
from sapwood._models.hf.classes import class_name
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.layers import projections
from sapwood._models.nn.lora import NEW_ROWS
from sapwood._models.nn.routers import STORED_BALANCING_BIASES
from sapwood._models.peft.files import MTP_ADAPTER, to_peft
from sapwood._models.weights.published import Published
from sapwood._planner.cpu_memory import MAX_SHARD_BYTES


def write_model(folder: Path, origin: Origin, whole: Published, dtype: torch.dtype, needs_fp32: bool) -> None:
    """Writes a Hugging Face folder with all of a model's weights, `whole`, and checks it.

    `needs_fp32` says that a narrower dtype would round the model's training away. The weights may be a
    `CompressedSource`, and `dtype` is then that of the scales and of whatever isn't rounded.
    """
    base = origin.base
    settings = untied(base.settings) if base.unties else base.settings
    settings = _with_dtype(settings, dtype)
    if not base.uses_remote_code:  # a base may have been saved without its head, or with another
        settings["architectures"] = [class_name(base)]
    dtypes = {name: _dtype_of(name, dtype) for name in whole.weights.shapes}
    if isinstance(whole.weights, CompressedSource):
        settings["quantization_config"] = whole.weights.quantization_config(base)
        dtypes |= whole.weights.code_dtypes
    _files.write_json(folder / "config.json", settings)
    if "auto_map" in settings:
        for file in base.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)
    write_text_files(folder, origin, needs_fp32)
    _write_shards(folder, whole.weights, dtypes)
    check_model(folder, base.runs_code, whole.carried, whole.carries_towers)


def _with_dtype(settings: dict[str, Any], dtype: torch.dtype, is_top_level: bool = True) -> dict[str, Any]:
    """Returns a config with `dtype` wherever it states one, in nested configs such as a vision tower's too."""
    dtype_keys = [key for key in ("torch_dtype", "dtype") if key in settings]
    if not dtype_keys and is_top_level and dtype != torch.float32:
        dtype_keys = ["torch_dtype"]
    nested_configs = {
        key: _with_dtype(value, dtype, is_top_level=False)
        for key, value in settings.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    dtype_name = str(dtype).removeprefix("torch.")
    return settings | nested_configs | dict.fromkeys(dtype_keys, dtype_name)


def write_adapter(folder: Path, origin: Origin, trained: TensorSource, lora: Lora, model: CausalLM) -> None:
    """Writes the `trained` weights of a LoRA run as a PEFT adapter's folder, with its tokenizer and chat template."""
    write_text_files(folder, origin)
    write_peft_files(folder, origin.base, trained, lora, model)
    if of_mtp := {
        name: _cpu_copy(trained.read(name), torch.float32) for name in trained.shapes if model.config.is_of_mtp(name)
    }:
        _save(of_mtp, folder / MTP_ADAPTER, ADAPTER_CONFIG)


def write_peft_files(folder: Path, base: PretrainedModel, trained: TensorSource, lora: Lora, model: CausalLM) -> None:
    """Writes the two files that PEFT itself reads of an adapter on `base`: its config and its weights."""
    trained = RenamedSource(trained, {name: name for name in trained.shapes if not model.config.is_of_mtp(name)})
    tensors, target_parameters = to_peft(trained, model)
    adapts_experts = any(projection.stack and projection.rank for projection in projections(model).values())
    if adapts_experts and lora.dora:
        warn("PEFT has no DoRA for experts, so only Sapwood can load this adapter. The merged model loads anywhere.")
    alpha = lora.effective_alpha
    if lora.rslora:  # some servers ignore `use_rslora`, so its scale goes into alpha
        alpha *= math.sqrt(lora.rank)

    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "SEQ_CLS" if model.config.labels else "CAUSAL_LM"}
    if modules_to_save := _modules_to_save(model):
        config["modules_to_save"] = modules_to_save
    config |= {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha % 1 == 0 else alpha,
        "lora_dropout": 0.0 if adapts_experts else lora.dropout,  # PEFT refuses any on experts
        "target_modules": _target_modules(trained, lora, model),
    }
    if target_parameters:
        config["target_parameters"] = target_parameters
    config |= {
        "bias": "none",
        "fan_in_fan_out": any(projection.transposed for projection in projections(model).values()),
        "use_rslora": False,
        "use_dora": lora.dora,
        "inference_mode": True,
    }
    tables_with_new_rows = [name.split(".")[-3] for name in trained.shapes if name.endswith(NEW_ROWS)]
    if tables_with_new_rows:
        config["trainable_token_indices"] = {table: list(base.new_rows) for table in tables_with_new_rows}

    _files.write_json(folder / ADAPTER_CONFIG, config)
    stored = {PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
    _save(stored, folder / "adapter_model.safetensors", ADAPTER_CONFIG)


def _target_modules(trained: TensorSource, lora: Lora, model: CausalLM) -> list[str]:
    """Returns PEFT's `target_modules`.

    They are short names, unless PEFT would match those to other modules too, such as a vision tower's or the experts.
    """
    adapted = {name.partition(".lora_")[0] for name in trained.shapes if ".lora_" in name}
    last_parts = {name.rpartition(".")[2] for name in adapted}
    short_names = sorted(last_parts) if "all" in lora.targets else list(lora.targets)
    modules = dict(model.named_modules())
    if missing := adapted - modules.keys():
        raise SapwoodError(f"The export was abandoned: the model has no {min(missing)} for the adapter to go on.")

    # A stack is one projection of all of a layer's experts.
    stacks = {name: module for name, module in projections(model).items() if isinstance(module, StackedProjection)}
    if model.config.carried or any(module.is_a_parameter_in_peft for module in stacks.values()):
        return sorted(adapted - stacks.keys())
    adapts_only_some_experts = any(0 < len(module.adapted) < module.stack[0] for module in stacks.values())
    if adapts_only_some_experts:
        return short_names

    endings = tuple(f".{name}" for name in short_names)
    matched_by_peft = {name for name in modules if f".{name}".endswith(endings)}
    return short_names if matched_by_peft == adapted else sorted(adapted)


def _modules_to_save(model: CausalLM) -> list[str]:
    """Returns the modules that train in full beside the adapters.

    PEFT can't wrap a list of modules, so the members of a list go by their own names.
    """
    if not model.tower:
        return ["score"] if model.config.labels else []
    plain_names = []
    member_names = []
    modules = {name: model.get_submodule(name) for name in model.tower.trained_modules}
    for name, module in modules.items():
        if isinstance(module, torch.nn.ModuleList):
            member_names += [f"{name}.{index}" for index in range(len(module))]
        else:
            plain_names.append(name)
    return plain_names + member_names


def _write_shards(folder: Path, weights: TensorSource, dtypes: dict[str, torch.dtype]) -> None:
    """Writes tensors in their `dtypes`, as one safetensors file or several with an index, holding one's at a time."""
    sizes = {name: math.prod(weights.shapes[name]) * dtype.itemsize for name, dtype in dtypes.items()}
    shards: list[list[str]] = [[]]
    for name in dtypes:
        shard_bytes = sum(sizes[other] for other in shards[-1])
        if shards[-1] and shard_bytes + sizes[name] > MAX_SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)

    if len(shards) > 1:
        files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    else:
        files = ["model.safetensors"]
    weight_map: dict[str, str] = {}
    for file, shard in zip(files, shards, strict=True):
        _save({name: _cpu_copy(weights.read(name), dtypes[name]) for name in shard}, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _files.write_json(folder / "model.safetensors.index.json", index)


def _dtype_of(name: str, model_dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype to store a tensor in. Half precision would lose the differences between the experts' biases."""
    return torch.float32 if name.endswith(STORED_BALANCING_BIASES) else model_dtype


def _cpu_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous copy on the CPU, in `dtype` if the tensor is a floating-point one."""
    if not tensor.is_floating_point():
        dtype = tensor.dtype
    return tensor.to("cpu", dtype, copy=True).contiguous()


def _save(tensors: dict[str, Tensor], file: Path, sibling: str = "generation_config.json") -> None:
    """Writes a safetensors file with the permissions of a `sibling` file, unless a tensor has overflowed fp16."""
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float16 and not tensor.isfinite().all():
            raise SapwoodError(f"{name} is too large for fp16. Export with export.dtype=bf16.")
    save_file(tensors, file, {"format": "pt"})
    shutil.copymode(file.with_name(sibling), file)  # safetensors makes its files private
