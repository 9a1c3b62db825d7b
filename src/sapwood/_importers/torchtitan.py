"""Translates torchtitan's TOML files.

The `Sheet` holds their settings, to `take` or `peek` at, and ours, to `put`. `copy(ours, theirs)` does both.
"""

from sapwood._errors import Refused
from sapwood._importers.sheet import Sheet

# Their keys that change nothing that is trained.
_HARMLESS = (
    r"(job|profiling|metrics|comm|memory_estimation|compile|activation_checkpoint|float8|quantize\.linear\.float8)\..*"
    r"|checkpoint\.(folder|interval|async_mode|keep_latest_k|enable.*|last_save.*|initial_load_model_only|model_weights_only)"
    r"|parallelism\..*|validation\..*|optimizer\.(implementation|fused)|model\.print_after_conversion"
    r"|training\.(gc_.*|compile|deterministic|mixed_precision_reduce)|debug\.deterministic.*"
)
_DATASETS = {
    "c4": {"path": "allenai/c4", "name": "en"},
    "c4_validation": {"path": "allenai/c4", "name": "en", "split": "validation"},
    "c4_test": {"path": "tests/assets/c4_test"},  # in its repository
}


def translate(sheet: Sheet) -> None:
    """Fills in the sheet from a torchtitan config."""
    sheet.ignore(_HARMLESS)
    _translate_model(sheet)
    sheet.copy("output", "job.dump_folder")
    sheet.copy("seed", "training.seed", sheet.take("debug.seed"))
    _translate_data(sheet)
    length = sheet.take_int("training.seq_len", 2048)
    sheet.put("data.max_length", length)
    sheet.note("Documents don't see each other, as with torchtitan's block_causal mask.")
    sheet.put("steps", sheet.take_int("training.steps", 10000))
    sequences = _translate_parallelism(sheet)
    sheet.put("batch.tokens", sequences * length)
    _translate_optimizer(sheet)
    _translate_precision_and_memory(sheet)
    _translate_saving_and_logging(sheet)


def _translate_model(sheet: Sheet) -> None:
    start = sheet.take("checkpoint.initial_load_path")
    is_hf = sheet.take("checkpoint.initial_load_in_hf")
    if start and not is_hf:
        raise Refused(
            f"checkpoint.initial_load_path starts from {start}, in torchtitan's own format. Convert it to Hugging "
            "Face's, name that there, and set checkpoint.initial_load_in_hf."
        )
    assets = sheet.take("model.hf_assets_path") or sheet.take("model.tokenizer_path")
    if start:
        sheet.put("model", start)
        sheet.put("tokenizer", assets)
    else:
        sheet.put("model", assets)
    sheet.put("init", "pretrained" if is_hf else "random")
    flavor = f"{sheet.take('model.name', 'llama3')} {sheet.take('model.flavor', 'debugmodel')}"
    sheet.note(f"The architecture comes from the config.json in model, which should be that of {flavor}.")


def _translate_data(sheet: Sheet) -> None:
    if source := _take_source(sheet, "training", None):
        sheet.put("data.train", source)
        sheet.put("data.stream", True)
    if sheet.take("validation.enable") or sheet.take("validation.enabled"):
        source = _take_source(sheet, "validation", "c4_validation")
        if source:
            sheet.put("data.eval", source)
            sheet.copy("eval.every", "validation.freq", 10)
        if source and sheet.peek("validation.steps") not in (None, -1):
            sheet.note("It validates for so many steps. To score only so many examples here, set eval.limit.")


def _take_source(sheet: Sheet, section: str, default_name: str | None) -> dict[str, str] | None:
    """Returns our source for the data set that a section names, or None if only their code knows where it is."""
    name = sheet.take(f"{section}.dataset", default_name)
    path = sheet.take(f"{section}.dataset_path")
    if name and name not in _DATASETS:
        advice = "Its files are read as they are." if path else "Name the rows."
        sheet.note(f"Its data set, {name}, is made by Python code, which Sapwood doesn't run. {advice}")
    known = _DATASETS.get(name)
    if not path or (known and path == known["path"]):
        return dict(known) if known else None
    if known and "name" in known:
        sheet.note(f"If {path} is a copy of all of C4, give that source `name: en`.")
    return {"path": path, "split": "validation"} if name == "c4_validation" else {"path": path}


def _translate_saving_and_logging(sheet: Sheet) -> None:
    if sheet.peek("checkpoint.enable") or sheet.peek("checkpoint.enable_checkpoint"):
        sheet.take("checkpoint.enable")
        sheet.copy("checkpoint.every", "checkpoint.interval", 500)
        sheet.put("checkpoint.keep", sheet.take("checkpoint.keep_latest_k", 10) or 10**6)
    sheet.convert("export.dtype", "checkpoint.export_dtype", {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"})
    sheet.copy("log.every", "metrics.log_freq", 10)
    sheet.copy("log.tensorboard", "metrics.enable_tensorboard")
    sheet.convert("log.wandb", "metrics.enable_wandb", {True: {"project": "torchtitan"}, False: None})
    if sheet.take("profiling.enable_profiling"):
        sheet.copy("log.profile", "profiling.profile_freq", 10)
        sheet.note("One step is profiled, not one in every profile_freq.")


def _translate_parallelism(sheet: Sheet) -> int:
    """Translates the degrees of parallelism, and returns how many sequences a step has on all devices."""
    section = "parallelism" if sheet.has("parallelism") else "training"

    def degree(kind: str, default: int = 1) -> int:
        return sheet.take_int(f"{section}.{kind}_degree", default)

    layout = {
        "replicas": degree("data_parallel_replicate"),
        "tensor": degree("tensor_parallel"),
        "context": degree("context_parallel"),
        "pipeline": degree("pipeline_parallel"),
        "expert": degree("expert_parallel"),
    }
    for key, size in layout.items():
        if size > 1:
            sheet.put(f"parallel.{key}", size)
    if layout["pipeline"] > 1:
        schedule = sheet.take("parallelism.pipeline_parallel_schedule", "1F1B")
        if schedule not in ("1F1B", "GPipe"):
            sheet.put("parallel.interleave", 2)
            sheet.note("Its pipeline schedule becomes interleaved 1F1B, with two stages on each rank.")

    local_batch_size = sheet.take_int("training.local_batch_size", sheet.take("training.batch_size", 8))
    model_parallel_size = layout["tensor"] * layout["context"] * layout["pipeline"]
    shards = degree("data_parallel_shard", -1)
    if shards > 0:
        sheet.put("parallel.devices", shards * layout["replicas"] * model_parallel_size)
    global_batch_size = sheet.take_int("training.global_batch_size", -1)
    if global_batch_size > 0:
        return global_batch_size
    devices = sheet.ours.get("parallel.devices") or sheet.devices()
    data_parallel_size = max(devices // model_parallel_size, layout["replicas"])
    return local_batch_size * data_parallel_size


def _translate_optimizer(sheet: Sheet) -> None:
    sheet.convert("optimizer.name", "optimizer.name", {"AdamW": "adamw"})
    sheet.copy("optimizer.lr", "optimizer.lr", 8e-4)
    sheet.copy("optimizer.weight_decay", "optimizer.weight_decay", 0.1)
    sheet.copy("optimizer.eps", "optimizer.eps", 1e-8)
    sheet.put("optimizer.betas", [sheet.take("optimizer.beta1", 0.9), sheet.take("optimizer.beta2", 0.95)])
    sheet.copy("optimizer.clip", "training.max_norm", 1.0)
    sheet.put("schedule.name", "linear")
    sheet.copy("schedule.warmup", "lr_scheduler.warmup_steps", 200)
    sheet.put("schedule.floor", sheet.take("lr_scheduler.min_lr_factor", sheet.take("lr_scheduler.lr_min")))
    ratio = sheet.take("lr_scheduler.decay_ratio", 1)
    if ratio < 1:
        sheet.put("schedule.name", "wsd")
        sheet.put("schedule.decay", ratio)
        sheet.convert("schedule.name", "lr_scheduler.decay_type", {"linear": "wsd"})
    else:
        sheet.convert("schedule.name", "lr_scheduler.decay_type", {"linear": "linear", "cosine": "cosine"})


def _translate_precision_and_memory(sheet: Sheet) -> None:
    sheet.convert("precision", "training.mixed_precision_param", {"bfloat16": "bf16", "float32": "fp32"}, "bfloat16")
    sheet.convert("optimizer.dtype", "training.dtype", {"bfloat16": "bf16", "float32": None})
    if sheet.peek("model.converters") in (["float8"], ["quantize.linear.float8"]):
        sheet.take("model.converters")
        recipe = sheet.take("quantize.linear.float8.recipe_name", sheet.take("float8.recipe_name", ""))
        sheet.put("precision", "fp8_rowwise" if recipe.startswith("rowwise") else "fp8")
    sheet.convert("compile", "compile.enable", {True: True})
    recompute_modes = {mode: mode for mode in ("none", "selective", "full")}
    sheet.convert("memory.recompute", "activation_checkpoint.mode", recompute_modes)
    sheet.convert("memory.offload", "training.enable_cpu_offload", {True: "optimizer", False: None})
