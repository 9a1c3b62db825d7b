"""Translates TRL's YAML files, for its command line or its parser.

The `Sheet` holds their settings, to `take` or `peek` at, and ours, to `put`. `copy(ours, theirs)` does both.
"""

from typing import Any

from sapwood._importers import hf_arguments
from sapwood._importers.sheet import Sheet

# Their keys that change nothing that is trained.
_HARMLESS = r"dataset_(splits|test_split)|padding_free|pad_to_multiple_of|eval_packing|bnb_4bit_.*|use_bnb_nested_quant"
_GRPO_KEYS = ("reward_funcs", "num_generations", "max_completion_length", "max_tool_calling_iterations")


def translate(sheet: Sheet) -> None:
    """Fills in the sheet from a TRL config. The file doesn't say which of TRL's trainers it is for, so its keys do."""
    sheet.ignore(_HARMLESS)
    sheet.copy("model", "model_name_or_path")
    revision = sheet.take("model_revision")
    if revision != "main":
        sheet.put("revision", revision)
    _translate_data(sheet)
    sheet.copy("epochs", "num_train_epochs", 3)
    sequences = hf_arguments.sequences_in_a_step(sheet, "per_device_train_batch_size", 8)
    length = sheet.take("max_length", sheet.take("max_seq_length", 1024))
    lr = 1e-6
    if any(map(sheet.has, _GRPO_KEYS)):
        group_size = hf_arguments.translate_grpo(sheet)
        _translate_tool_calls(sheet)
        sequences = max(sequences // group_size, 1)
        length = None
    elif any(map(sheet.has, ("desirable_weight", "undesirable_weight"))):
        for key in "beta", "desirable_weight", "undesirable_weight":
            sheet.copy(f"kto.{key}", key)
    elif sheet.has("beta") or sheet.peek("loss_type") not in (None, "nll", "chunked_nll", "dft"):
        hf_arguments.translate_preferences(sheet, "loss_type", sheet.take("beta"))
        sheet.note("It is taken for DPO. A pair that is too long is a bad row here, and isn't cut.")
        sheet.ignore("max_prompt_length|precompute_ref_.*")
    else:
        lr = 2e-5
        _translate_train_on(sheet)
    hf_arguments.translate_batch(sheet, sequences, length, sheet.take("packing"))
    hf_arguments.translate(sheet, lr)
    if sheet.take("use_peft"):
        _translate_lora(sheet)
    else:
        sheet.ignore("lora_.*")


def _translate_data(sheet: Sheet) -> None:
    def source(path: Any, subset: Any, split: Any) -> dict[str, Any]:
        settings = sheet.source(path, split)
        if subset:
            settings["name"] = subset
        return settings

    splits = sheet.peek("dataset_splits") or ["train"]
    subsets = sheet.take("dataset_configs") or [sheet.take("dataset_config")]
    if name := sheet.take("dataset_name"):
        sheet.put("data.train", source(name, subsets[0], sheet.take("dataset_train_split", "train")))
        if (sheet.peek("eval_strategy") or "no") != "no":
            sheet.put("data.eval", source(name, subsets[0], sheet.take("dataset_test_split", "test")))
    elif sheet.has("datasets"):
        sources = []
        for section in sheet.list_sections("datasets"):
            path = sheet.take(f"{section}.path")
            subset = sheet.take(f"{section}.name")
            split = sheet.take(f"{section}.split")
            sources.append(source(path, subset, split))
        sheet.put("data.train", sources)
    elif shares := sheet.take_section("dataset_mixer"):
        sheet.put("data.train", [source(path, None, splits[0]) for path in shares])
        if splits[1:]:
            sheet.put("data.eval", [source(path, None, splits[1]) for path in shares])
        if set(shares.values()) != {1}:
            sheet.note("It takes only a share of some data sets. Give each of those a limit.")
    column = sheet.take("dataset_text_field", "text")
    if column != "text":
        sheet.put("data.text", column)
    if sheet.take("chat_template") or sheet.take("chat_template_path"):
        sheet.note("It has a chat template of its own. Save that as a Jinja file, and name it in data.chat_template.")


def _translate_tool_calls(sheet: Sheet) -> None:
    if sheet.has("max_tool_calling_iterations"):
        rounds_of_calls = sheet.take_int("max_tool_calling_iterations")
        sheet.put("grpo.max_turns", rounds_of_calls + 1)  # the model answers after the last round
        sheet.note("Its tools or environment are in its script. Name them in grpo.tools or grpo.environment.")


def _translate_train_on(sheet: Sheet) -> None:
    sheet.convert("data.train_on", "loss_type", {"nll": None, "chunked_nll": None})
    assistant_only = sheet.take("assistant_only_loss")
    completion_only = sheet.take("completion_only_loss")
    if completion_only is False:
        sheet.put("data.train_on", "all")
    elif not assistant_only and not completion_only:
        sheet.note(
            "Only replies are trained. On a `messages` column TRL trains every token, as data.train_on=all does."
        )


def _translate_lora(sheet: Sheet) -> None:
    sheet.copy("lora.rank", "lora_r", 16)
    sheet.copy("lora.alpha", "lora_alpha", 32)
    sheet.copy("lora.dropout", "lora_dropout", 0.05)
    targets = hf_arguments.names_in(sheet.take("lora_target_modules", ["q_proj", "v_proj"]))
    sheet.put("lora.targets", ["all"] if targets == ["all-linear"] else targets)
    sheet.convert("lora.quantize", "load_in_4bit", {True: "nf4", False: None})
    sheet.convert("lora.dora", "use_dora", {True: True, False: None})
    sheet.convert("lora.rslora", "use_rslora", {True: True, False: None})
    sheet.convert("head", "lora_task_type", {"CAUSAL_LM": None})
