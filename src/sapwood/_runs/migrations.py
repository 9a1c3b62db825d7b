"""Brings what earlier releases stored to the current format, as it is opened. No other module knows their formats.

A run's identity is the settings and fingerprints that decide its result. A run that `is_literal` takes every file, row
and mark in a row as it stands. The "tuned" path is Sapwood's own implementation of a model, not its transformers class.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sapwood._errors import Refused
from sapwood._models.files.sources import RenamedSource, TensorSource
from sapwood._models.peft.stacking import with_experts_stacked
from sapwood._runs.record import FORMAT, UNKNOWN, Identity, RunRecord, RunRules

_READS_MORE_EXACTLY = "an earlier release made the run, and this one reads some files and templates more exactly"


def read_record(stored: dict[str, Any], place: object) -> RunRecord:
    """Returns the record in a parsed `run.json` of any format. `place` names its run in a refusal.

    Raises ValueError, LookupError or TypeError if it isn't a record.
    """
    if stored["format"] > FORMAT:
        raise Refused(f"{place} has format {stored['format']}, from a newer Sapwood. Upgrade to open it.")
    if stored["format"] == 1:
        stored = _record_from_format_1(stored)
    return RunRecord.model_validate(stored)


def _record_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one field, `split`, for all of a run's rules, and left out whatever its release didn't have."""
    record = stored | {"format": 2, "identity": _with_unknown_fingerprints(stored["identity"])}
    split = record.pop("split", None)
    keeps_class = stored["plan"].get("path", "tuned") != "tuned"
    rules = RunRules(keeps_class=keeps_class, leaves_mtp=True)
    if split == "rows":
        rules = replace(rules, held_out_by="row", is_literal=True)
    elif split != "content":
        rules = replace(rules, held_out_by="tokens", is_literal=True, must_tie=True, is_plain_transformers=keeps_class)
    record["rules"] = rules
    if split is None:
        record["why_data_may_differ"] = _READS_MORE_EXACTLY
    if stored.get("finished"):
        record.setdefault("result_step", stored.get("saved"))
    return record


def current_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's manifest with the fields that earlier releases didn't write."""
    defaults = {"has_had_signal": True, "best": {"on": "", "step": None}}
    return defaults | manifest | {"identity": _with_unknown_fingerprints(manifest["identity"])}


def _with_unknown_fingerprints(identity: Identity) -> Identity:
    return dict.fromkeys(("columns", "reward_models"), UNKNOWN) | identity


def with_current_names(stored: TensorSource, trained: Collection[str]) -> TensorSource:
    """Returns stored tensors under the names that the model's `trained` weights have now.

    Earlier runs held each expert apart, and some multimodal models' language model alone, under its own names.
    """
    holds_experts_apart = any(re.search(r"\.experts\.\d", name) for name in trained)
    if not holds_experts_apart:
        stored = with_experts_stacked(stored)
    current_names = {name.replace(".language_model.", "."): name for name in trained}

    def renamed(key: str) -> str:
        prefix, slash, name = key.rpartition("/")  # optimizer state has a prefix
        if name in trained:
            return key
        return prefix + slash + current_names.get(name, name)

    return RenamedSource(stored, {renamed(key): key for key in stored.shapes})
