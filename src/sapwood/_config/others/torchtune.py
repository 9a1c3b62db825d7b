"""torchtune's recipes."""

from typing import Any

from sapwood._config.others.sheet import Sheet

# By builder: where it gets its rows, what we need to read them, and whether it trains on prompts.
_DATA_SETS: dict[str, tuple[dict[str, str], bool]] = {
    "alpaca_dataset": ({"path": "tatsu-lab/alpaca"}, True),
    "alpaca_cleaned_dataset": ({"path": "yahma/alpaca-cleaned"}, True),
    "slimorca_dataset": ({"path": "Open-Orca/SlimOrca-Dedup"}, False),
    "hh_rlhf_helpful_dataset": ({"path": "RLHFlow/HH-RLHF-Helpful-standard"}, False),
    "instruct_dataset": ({"prompt": "input", "response": "output"}, False),
    "text_completion_dataset": ({"text": "text"}, False),
    "chat_dataset": ({}, False),
    "preference_dataset": ({}, False),
}


def translate(sheet: Sheet) -> None:
    sheet.copy("model", "checkpointer.checkpoint_dir")
    sheet.copy("output", "output_dir")
    sheet.copy("seed", "seed")
    _data(sheet)
    _length(sheet)
    _optimizer(sheet)
    _lora(sheet)
    if _component(sheet, "loss") == "DPOLoss":
        sheet.take("loss._component_")
        sheet.copy("dpo.beta", "loss.beta", 0.1)
        sheet.copy("dpo.reference", "ref_checkpointer.checkpoint_dir")
    sheet.choose("precision", "dtype", {"bf16": "bf16", "fp32": "fp32"})
    if sheet.ours.get("precision") == "bf16" and "lora.rank" not in sheet.ours:
        sheet.note("Weights and optimizer state stay in fp32. optimizer.dtype=bf16 holds them as torchtune does.")
    sheet.choose("compile", "compile", {True: True})
    sheet.choose("memory.recompute", "enable_activation_checkpointing", {True: "full"})
    sheet.choose("memory.offload", "enable_activation_offloading", {True: "activations"})
    for ours, theirs in (
        ("tensor", "tensor_parallel"),
        ("context", "context_parallel"),
        ("replicas", "data_parallel_replicate"),
    ):
        sheet.copy(f"parallel.{ours}", f"{theirs}_dim")
    sheet.copy("log.every", "log_every_n_steps")
    if _component(sheet, "metric_logger") == "WandBLogger":
        sheet.take("metric_logger._component_")
        sheet.put("log.wandb", {"project": sheet.take("metric_logger.project", "torchtune")})


def _component(sheet: Sheet, section: str) -> str:
    return str(sheet.peek(f"{section}._component_") or "").rpartition(".")[2]


def _source(sheet: Sheet, section: str) -> dict[str, Any] | None:
    if (builder := _component(sheet, section)) not in _DATA_SETS:
        return None
    sheet.take(f"{section}._component_")
    source: dict[str, Any] = dict(_DATA_SETS[builder][0])
    hub = sheet.take(f"{section}.source", source.get("path"))
    given = {"path": sheet.take(f"{section}.data_files", hub), "system": sheet.take(f"{section}.new_system_prompt")}
    for ours, theirs in ("prompt", "column_map.input"), ("response", "column_map.output"), ("text", "column"):
        given[ours] = sheet.take(f"{section}.{theirs}") if ours in source else None
    if given["path"] == hub:
        given |= {key: sheet.take(f"{section}.{key}") for key in ("name", "split")}
    source |= {key: value for key, value in given.items() if value}
    return source if isinstance(source.get("path"), str) else None


def _data(sheet: Sheet) -> None:
    builder = _component(sheet, "dataset")
    sheet.put("data.train", _source(sheet, "dataset"))
    if builder in _DATA_SETS and sheet.take("dataset.train_on_input", _DATA_SETS[builder][1]):
        sheet.put("data.train_on", "all")
    if builder.startswith("alpaca"):
        sheet.note("Rows go into the model's chat template as they are, without Alpaca's preamble.")
    if every := sheet.take("run_val_every_n_steps"):
        sheet.put("data.eval", _source(sheet, "dataset_val"))
        sheet.put("eval.every", every)
    sheet.copy("data.shuffle", "shuffle")
    if length := sheet.take("tokenizer.max_seq_len"):
        sheet.put("data.max_length", length)
        sheet.put("data.long_rows", "cut")


def _length(sheet: Sheet) -> None:
    split = sheet.whole("tensor_parallel_dim", 1) * sheet.whole("context_parallel_dim", 1)
    rows = sheet.whole("batch_size") * sheet.whole("gradient_accumulation_steps", 1) * max(sheet.devices() // split, 1)
    if sheet.take("dataset.packed"):
        sheet.put("batch.tokens", rows * sheet.whole("tokenizer.max_seq_len"))
    else:
        sheet.put("batch.examples", rows)
    if sheet.take("max_steps_per_epoch"):
        sheet.put("steps", sheet.whole("max_steps_per_epoch") * sheet.whole("epochs", 1))
        sheet.note("steps assumes that every epoch reaches max_steps_per_epoch.")
    else:
        sheet.copy("epochs", "epochs")


def _optimizer(sheet: Sheet) -> None:
    name = _component(sheet, "optimizer")
    if name.removeprefix("Paged") in ("AdamW", "AdamW8bit"):
        sheet.take("optimizer._component_")
        sheet.put("optimizer.name", name.removeprefix("Paged").lower())
    for key, default in ("lr", 1e-3), ("weight_decay", 0.01), ("betas", None), ("eps", None):
        sheet.copy(f"optimizer.{key}", f"optimizer.{key}", default)
    clip = sheet.take("clip_grad_norm")
    sheet.put("optimizer.clip", None if clip == "inf" else clip)
    is_cosine = _component(sheet, "lr_scheduler") == "get_cosine_schedule_with_warmup"
    if is_cosine:
        sheet.take("lr_scheduler._component_")
    sheet.put("schedule.name", "cosine" if is_cosine else "constant")
    sheet.copy("schedule.warmup", "lr_scheduler.num_warmup_steps", 0)


def _lora(sheet: Sheet) -> None:
    builder = _component(sheet, "model")
    if "lora" not in builder:
        return
    targets = [name.replace("output_proj", "o_proj") for name in sheet.take("model.lora_attn_modules", [])]
    targets += ["gate_proj", "up_proj", "down_proj"] * bool(sheet.take("model.apply_lora_to_mlp"))
    for key, default in ("rank", 8), ("alpha", 16), ("dropout", 0.0):
        sheet.copy(f"lora.{key}", f"model.lora_{key}", default)
    sheet.put("lora.targets", targets)
    sheet.choose("lora.dora", "model.use_dora", {True: True, False: None})
    if sheet.take("model.quantize_base", builder.startswith("qlora")):
        sheet.put("lora.quantize", "nf4")
    sheet.choose("export.merge", "save_adapter_weights_only", {True: False, False: None})
