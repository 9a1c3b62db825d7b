"""Trains every causal and image-text model type in the installed transformers, at a tiny size: `make census`.

Each type that transformers can train has its gradient compared with transformers', with all weights and with LoRA.
It then trains for two steps, and its export must load whole. Any wrong gradient or traceback fails the census.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from census_sizes import tiny_configs
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT

import sapwood

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import tiny

RESULTS = Path("build/census.json")
MAX_PARAMETERS = 20_000_000
MAX_BYTES = 10 * 2**30
MAX_SECONDS = 300
OUTCOMES = {
    "tuned": "train on the tuned decoder",
    "transformers": "train through their transformers class",
    "refused": "are refused with a reason",
    "wrong": "give a wrong gradient or export",
    "traceback": "end in a traceback",
    "left out": "are left out, since no tiny config was found that transformers can train on text",
}


def save_tiny_model(model_type: str, folder: Path) -> Any:
    """Saves a tiny model that transformers can train on text and load again. Returns its Auto class, or None."""
    ids = torch.arange(3, 23)[None]
    for config in tiny_configs(model_type):
        is_image_text = model_type in IMAGE_TEXT and (
            model_type not in CAUSAL or config.get_text_config() is not config
        )
        auto_class = AutoModelForImageTextToText if is_image_text else AutoModelForCausalLM
        try:
            with torch.device("meta"):
                if auto_class.from_config(config).num_parameters() > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = auto_class.from_config(config, dtype=torch.float32)
            with torch.no_grad():  # at their usual start, norms and biases would hide mistakes
                for weight in model.parameters():
                    weight.add_(0.02 * torch.randn_like(weight))
            model.save_pretrained(folder, max_shard_size="5MB")  # each tensor that is read maps its whole file
            model = auto_class.from_pretrained(folder, attn_implementation="eager")
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
        except Exception:
            traceback.print_exc(limit=-1)
            continue
        if all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None):
            tiny.tokenizer().save_pretrained(folder)
            return auto_class
    return None


def examine(model_type: str, folder: Path) -> tuple[str, str]:
    """Returns one type's outcome, and what there is to say about it."""
    auto_class = save_tiny_model(model_type, folder / "model")
    if auto_class is None:
        return "left out", ""
    job = {"model": str(folder / "model"), "data.train": str(tiny.write_jsonl(folder / "rows.jsonl", tiny.chats(8)))}
    job |= {"batch.examples": 3, "steps": 2, "precision": "fp32", "device": "cpu", "output": str(folder / "run")}
    try:
        path = sapwood.plan(job)["path"]
        for lora in None, {"rank": 2}:
            result = sapwood.verify(job, lora=lora)
            if not result["ok"]:
                return "wrong", f"with lora={lora}, the gradient is {result['gradient_error']:.1e} off"
        exported = sapwood.train(job)["model"]
    except sapwood.Refused as refusal:
        return "refused", str(refusal).replace(str(folder / "model"), "The model")
    _, loading = auto_class.from_pretrained(exported, output_loading_info=True)
    if faults := [*loading["missing_keys"], *loading["unexpected_keys"]]:
        return "wrong", f"the export doesn't load whole: {faults[0]}"
    return path.partition(",")[0], path.partition(";")[2].strip()


def examine_alone(model_type: str, folder: Path) -> None:
    """Writes one type's outcome to a file. It is a process of its own, since a class may hang or take all memory."""
    signal.alarm(MAX_SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    with RESULTS.with_suffix("").joinpath(f"{model_type}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    try:
        outcome = examine(model_type, folder)
    except Exception as error:
        traceback.print_exc()
        outcome = "traceback", f"{type(error).__name__}: {error}"
    (folder / "outcome.json").write_text(json.dumps(outcome))


def outcome_of(model_type: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("forkserver").Process(
            target=examine_alone, args=(model_type, Path(folder))
        )
        process.start()
        process.join()
        file = Path(folder, "outcome.json")
        outcome = json.loads(file.read_text()) if file.exists() else ["traceback", f"exit code {process.exitcode}"]
    print(f"{model_type:32} {outcome[0]:13} {' '.join(outcome[1].split())[:160]}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted({*CAUSAL, *IMAGE_TEXT}))
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    RESULTS.with_suffix("").mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    commands = [f"sapwood._commands.{name}" for name in ("plan", "train", "verify")]
    multiprocessing.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama", *commands])
    with ThreadPoolExecutor(arguments.workers) as pool:
        outcomes = dict(zip(arguments.types, pool.map(outcome_of, arguments.types), strict=True))
    RESULTS.write_text(json.dumps(outcomes, indent=2))

    counts = Counter(outcome for outcome, _ in outcomes.values())
    print(f"\nOf {len(outcomes)} model types in transformers {transformers.__version__}:")
    for outcome, wording in OUTCOMES.items():
        print(f"{counts[outcome]:5} {wording}")
    sys.exit(bool(counts["wrong"] + counts["traceback"]))


if __name__ == "__main__":
    main()
