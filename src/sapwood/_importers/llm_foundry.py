"""Translates llm-foundry's YAML files.

The `Sheet` holds their settings, to `take` or `peek` at, and ours, to `put`. `copy(ours, theirs)` does both.
"""

import math
import re
from typing import Any

from sapwood._errors import Refused
from sapwood._importers.llm_foundry_streams import Streams, take_folders, take_streams
from sapwood._importers.sheet import Sheet

_TRAINED = "train_loader.dataset"
_EVALUATED = "eval_loader.dataset"
_SCHEDULES = {"cosine_with_warmup": "cosine", "linear_decay_with_warmup": "linear", "constant_with_warmup": "constant"}


# Their keys that change nothing that is trained.
_HARMLESS = (
    r"(fsdp_config|tp_config|loggers|variables|eval_loader|icl_.*|eval_gauntlet.*)(\..*)?|run_name|progress_bar|log_.*"
    r"|callbacks\.(speed_monitor|lr_monitor|memory_monitor|runtime_estimator|scheduled_gc|hf_checkpointer)(\..*)?"
    r"|device_(train_micro|eval_)batch_size|eval_(first|subset_num_batches|interval)|save_.*|autoresume|dist_timeout"
    r"|python_log_level|expandable_segments|max_split_size_mb|tokenizer\.kwargs\.model_max_length"
    r"|model\.(init_device|use_auth_token|use_flash_attention_2|attn_implementation|loss_fn|attn_config\.attn_impl)"
    r"|model\.peft_config\.task_type|train_loader\.(drop_last|num_workers|pin_memory|prefetch_factor|persistent_workers|timeout)"
    r"|train_loader\.dataset\.(max_seq_len|shuffle_seed|decoder_only_format|allow_pad_trimming)"
)


def translate(sheet: Sheet) -> None:
    """Fills in the sheet from an llm-foundry config."""
    sheet.ignore(_HARMLESS)
    if start := sheet.take("load_path"):
        raise Refused(
            f"load_path starts from {start}, in Composer's own format. Convert it to Hugging Face's, name that as "
            "model.pretrained_model_name_or_path, and take load_path out."
        )
    length = sheet.take_int("max_seq_len")
    if sheet.take("model.name") == "mpt_causal_lm":
        _translate_mpt(sheet, length)
    else:
        _translate_hf_model(sheet)
    sheet.copy("tokenizer", "tokenizer.name")
    sheet.copy("output", "save_folder")
    sheet.copy("seed", "seed", sheet.take("global_seed", 17))
    streams = _translate_data(sheet)
    sheet.copy("data.shuffle", "train_loader.dataset.shuffle")
    sheet.put("data.max_length", length)
    rows = sheet.take_int("global_train_batch_size")
    if sheet.take("train_loader.name") == "text" or sheet.take("train_loader.dataset.packing_ratio"):
        sheet.put("batch.tokens", rows * length)
    else:
        sheet.put("batch.examples", rows)
    _translate_durations(sheet, rows, length)
    if "epochs" in sheet.ours and streams.epoch_samples:
        sheet.put("steps", math.ceil(sheet.ours.pop("epochs") * streams.epoch_samples / rows))
    elif "epochs" in sheet.ours:
        sheet.ours["epochs"] /= streams.epochs_in_a_pass
    _translate_optimizer(sheet)
    sheet.convert("precision", "precision", {"amp_bf16": "bf16", "amp_fp16": "fp16", "amp_fp8": "fp8", "fp32": "fp32"})
    sheet.convert("memory.recompute", "fsdp_config.activation_checkpointing", {True: "full"})
    sheet.convert("memory.offload", "fsdp_config.activation_cpu_offload", {True: "activations", False: None})
    sheet.convert("parallel.replicas", "fsdp_config.sharding_strategy", {"FULL_SHARD": None})
    sheet.copy("parallel.replicas", "fsdp_config.data_parallel_replicate_degree")
    sheet.copy("parallel.tensor", "tp_config.tensor_parallel_degree")
    keep = sheet.take("save_num_checkpoints_to_keep", -1)
    if keep > 0:
        sheet.put("checkpoint.keep", keep)


def _translate_data(sheet: Sheet) -> Streams:
    """Translates the data sets, and returns the streams of the one that is trained on, if it is in MDS."""
    streams = Streams([])
    if _is_mds(sheet, _TRAINED):
        streams = take_streams(sheet, _TRAINED)
        sheet.put("data.train", streams.sources or None)
    else:
        sheet.put("data.train", _take_source(sheet, _TRAINED))
    if _is_mds(sheet, _EVALUATED):
        sheet.put("data.eval", list(take_folders(sheet, _EVALUATED).values()) or None)
    else:
        sheet.put("data.eval", _take_source(sheet, _EVALUATED))

    if streams.sources and sheet.peek("train_loader.name") == "finetuning":
        sheet.convert("data.train_on", f"{_TRAINED}.target_responses", {"last": "last", "all": "assistant"}, "last")
        sheet.convert("data.train_on", f"{_TRAINED}.target_prompts", {"none": None})
        sheet.note("In shards of chats that are tokenized already, every reply is trained.")
    elif streams.sources:
        sheet.put("data.stream", True)
    return streams


def _is_mds(sheet: Sheet, section: str) -> bool:
    return not sheet.peek(f"{section}.hf_name") and not sheet.peek(f"{section}.preprocessing_fn")


def _take_source(sheet: Sheet, section: str) -> dict[str, Any] | None:
    """Returns our settings for the Hugging Face data set in one of their sections, or None if code makes its rows."""
    name = sheet.take(f"{section}.hf_name")
    code = sheet.peek(f"{section}.preprocessing_fn")
    if code:
        sheet.note(
            f"Its rows from {name} go through {code}, which Sapwood doesn't run. Name the rows as they come out."
        )
        sheet.ignore(rf"{section}\..*")
        return None
    split = sheet.take(f"{section}.split", "train")
    if name not in ("json", "csv", "parquet", "text"):
        source = sheet.source(name, split)
        if subset := sheet.take(f"{section}.hf_kwargs.name"):
            source["name"] = subset
        return source
    if folder := sheet.take(f"{section}.hf_kwargs.data_dir"):
        return sheet.source(folder, split)
    by_split = sheet.take_section(f"{section}.hf_kwargs.data_files")
    files = by_split.get(split) or sheet.take(f"{section}.hf_kwargs.data_files")
    if not isinstance(files, str):
        raise Refused(f"{section}.hf_name is {name}, so its hf_kwargs should name one file or folder for {split}.")
    return {key: value for key, value in sheet.source(files, split).items() if key != "split"}


def _translate_hf_model(sheet: Sheet) -> None:
    sheet.copy("model", "model.pretrained_model_name_or_path")
    if not sheet.take("model.pretrained", True):
        sheet.put("init", "random")
    sheet.copy("trust_remote_code", "model.trust_remote_code")
    for key, value in sheet.take_section("model.config_overrides").items():
        sheet.put(f"model_config.{key}", value)
    if sheet.has("model.peft_config"):
        sheet.convert("lora.rank", "model.peft_config.peft_type", {"LORA": None})
        sheet.copy("lora.rank", "model.peft_config.r", 8)
        sheet.copy("lora.alpha", "model.peft_config.lora_alpha", 8)
        sheet.copy("lora.dropout", "model.peft_config.lora_dropout")
        sheet.copy("lora.targets", "model.peft_config.target_modules", ["q_proj", "v_proj"])


def _translate_mpt(sheet: Sheet, length: int) -> None:
    has_alibi = sheet.take("model.attn_config.alibi")
    sheet.put("model", "mpt" if has_alibi else "gpt2")
    sheet.put("init", "random")
    sheet.copy("model_config.hidden_size", "model.d_model", 2048)
    sheet.copy("model_config.num_attention_heads", "model.n_heads", 16)
    sheet.copy("model_config.num_hidden_layers", "model.n_layers", 24)
    sheet.copy("model_config.vocab_size", "model.vocab_size", 50368)
    sheet.copy("model_config.max_position_embeddings", "model.max_seq_len", length)
    if not has_alibi:
        sheet.note("MPT with learned positions is built as GPT-2. For its exact GELU, set activation_function: gelu.")
        ratio = sheet.take("model.expansion_ratio", 4)
        if ratio != 4:
            sheet.put("model_config.n_inner", round(ratio * sheet.ours["model_config.hidden_size"]))


def _translate_durations(sheet: Sheet, rows: int, length: int) -> None:
    """Translates the run's length, the warm-up and the intervals. A step has `rows` sequences of `length` tokens."""
    per_step = {"ba": 1, "sp": rows, "tok": rows * length}
    if run_length := _take_duration(sheet, "max_duration", per_step, ("ba", "ep")):
        value, unit = run_length
        sheet.put("steps" if unit == "ba" else "epochs", value)

    warmup_units = ("ba", "dur", "ep") if "epochs" in sheet.ours else ("ba", "dur")
    if warmup := _take_duration(sheet, "scheduler.t_warmup", per_step, warmup_units):
        value, unit = warmup
        if unit == "ep":
            value /= sheet.ours["epochs"]
        sheet.put("schedule.warmup", value)

    for ours, theirs in (
        ("eval.every", "eval_interval"),
        ("checkpoint.every", "save_interval"),
        ("log.every", "console_log_interval"),
    ):
        if interval := _take_duration(sheet, theirs, per_step, ("ba",)):
            steps, _ = interval
            sheet.put(ours, steps or None)


def _take_duration(
    sheet: Sheet, key: str, per_step: dict[str, int], units: tuple[str, ...]
) -> tuple[float, str] | None:
    """Takes one of Composer's durations, and returns its value and unit. Returns None if it isn't in one of `units`.

    Composer counts in batches (`ba`), tokens (`tok`), samples (`sp`), epochs (`ep`), or shares of the run (`dur`).
    The units in `per_step` are converted to batches first.
    """
    text = sheet.peek(key)
    if text is None:
        return None
    match = re.fullmatch(r"([\d._]+(?:e\d+)?)(ba|tok|sp|ep|dur|)", str(text))
    if not match:
        raise Refused(f"{key} should be a length such as 100ba or 2ep, and is {text!r}.")
    value = float(match[1])
    unit = match[2] or "ep"
    if unit in per_step:
        value = math.ceil(value / per_step[unit])
        unit = "ba"
    if unit not in units:
        return None
    sheet.take(key)
    return value, unit


def _translate_optimizer(sheet: Sheet) -> None:
    sheet.convert("optimizer.name", "optimizer.name", {"decoupled_adamw": "adamw"})
    lr = sheet.take("optimizer.lr", 1e-3)
    sheet.put("optimizer.lr", lr)
    sheet.copy("optimizer.betas", "optimizer.betas", [0.9, 0.95])
    sheet.copy("optimizer.eps", "optimizer.eps")
    weight_decay = sheet.take("optimizer.weight_decay", 1e-5) / lr
    sheet.put("optimizer.weight_decay", float(f"{weight_decay:.6g}"))
    if sheet.ours["optimizer.weight_decay"]:
        sheet.note("Composer doesn't multiply the weight decay by the peak learning rate, so here it is divided by it.")
    sheet.put("optimizer.clip", None)
    if sheet.peek("algorithms.gradient_clipping.clipping_type") == "norm":
        sheet.take("algorithms.gradient_clipping.clipping_type")
        sheet.copy("optimizer.clip", "algorithms.gradient_clipping.clipping_threshold")
    sheet.convert("schedule.name", "scheduler.name", _SCHEDULES)
    if sheet.ours.get("schedule.name") != "constant":
        sheet.copy("schedule.floor", "scheduler.alpha_f")
