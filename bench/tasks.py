"""Times `eval --tasks` against lm-eval's transformers backend, on five-shot multiple choice, by turns, in fp32.

Each question is a Banking77 message with four intents. "words" scores the intents themselves, and "letters" lists them
and scores A to D, for which that backend runs each question once. "fixed" gives every question the same five examples,
as MMLU does, and "random" draws them for each question, as is lm-eval's default.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from bench.turns import Ratio, processor
from bench.workloads import MODEL, sample

SHOTS = 5
CASES = ("words_fixed", "words_random", "letters_fixed", "letters_random")
LISTED_OPTIONS = "{% for option in options %}{{ 'ABCD'[loop.index0] }}. {{ option }}\n{% endfor %}"


def write_tasks(folder: Path, questions: int) -> None:
    with sample("banking77_test.csv").open(newline="") as file:
        messages = list(csv.DictReader(file))
    generator = random.Random(0)
    intents = sorted({message["category"] for message in messages})
    rows = []
    for message in generator.sample(messages, 500 + questions):
        options = [message["category"], *generator.sample([name for name in intents if name != message["category"]], 3)]
        generator.shuffle(options)
        answer = options.index(message["category"])
        rows.append(
            {"text": message["text"], "options": [name.replace("_", " ") for name in options], "answer": answer}
        )
    files = {}
    for split, split_rows in {"train": rows[:500], "test": rows[500:]}.items():
        files[split] = str(folder / f"{split}.jsonl")
        Path(files[split]).write_text("".join(json.dumps(row) + "\n" for row in split_rows))

    for case in CASES:
        has_letters = case.startswith("letters")
        definition = {
            "task": case,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files},
            "test_split": "test",
            "fewshot_split": "train",
            "fewshot_config": {"sampler": "first_n" if case.endswith("fixed") else "default"},
            "output_type": "multiple_choice",
            "doc_to_text": "Message: {{ text }}\n" + (LISTED_OPTIONS if has_letters else "") + "Intent:",
            "doc_to_choice": list("ABCD") if has_letters else "options",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
        (folder / f"{case}.yaml").write_text(yaml.safe_dump(definition))


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def time_scoring(folder: Path, options: argparse.Namespace) -> None:
    """Times each side's `loglikelihood`, which tokenizes and scores. Each round starts with an empty cache."""
    from lm_eval.models.huggingface import HFLM

    from sapwood._config.load import load
    from sapwood._evaluation.harness import Harness
    from sapwood._evaluation.harness_model import HarnessModel
    from sapwood._setup.inference import InferenceSetup
    from sapwood._setup.model_files import ModelFiles

    files = ModelFiles(load([MODEL, "device=cpu", "precision=fp32"]))
    engine = InferenceSetup.here(files).engine()
    ours = HarnessModel(files.base, files.template, lambda: engine)
    theirs = HFLM(MODEL, device="cpu", dtype="float32")

    print(
        "| Case | Sapwood, s | lm-eval, s | Its best batch | Ratio | Largest difference |", "|---" * 6 + "|", sep="\n"
    )
    for case in options.cases:
        harness = Harness([case], folder, SHOTS, runs_code=False, tokenizer=MODEL)
        task = harness.tasks[case]
        task.set_fewshot_seed(1234)
        task.build_all_requests()
        for model in ours, theirs:  # to warm up
            model.loglikelihood(task.instances[:4], disable_tqdm=True)

        seconds: dict[int | None, list[float]] = {side: [] for side in (None, *options.batch_sizes)}
        log_probs = {}
        for number in range(options.rounds):
            for batch_size in reversed(seconds) if number % 2 else seconds:
                engine.clear()
                theirs.batch_size_per_gpu = batch_size
                model = theirs if batch_size else ours
                elapsed, results = timed(partial(model.loglikelihood, task.instances, disable_tqdm=True))
                seconds[batch_size].append(elapsed)
                log_probs[batch_size] = [log_prob for log_prob, _ in results]
        print(f"    {case}, by batch size: {seconds}", file=sys.stderr)

        best = min(options.batch_sizes, key=lambda batch_size: sum(seconds[batch_size]))
        ratio = Ratio([their / our for our, their in zip(seconds[None], seconds[best], strict=True)])
        difference = max(abs(our - their) for our, their in zip(log_probs[None], log_probs[best], strict=True))
        means = " | ".join(f"{sum(seconds[side]) / options.rounds:.1f}" for side in (None, best))
        print(f"| {case} | {means} | {best} | {ratio} | {difference:.0e} |", flush=True)


def time_commands(folder: Path, options: argparse.Namespace) -> None:
    """Times each side's whole command, from Python's start. lm-eval has the first of the batch sizes."""
    print("| Case | sapwood eval, s | lm-eval, s | Ratio |", "|---" * 4 + "|", sep="\n")
    for case in options.cases:
        ours = f"sapwood eval {MODEL} device=cpu precision=fp32 --tasks {case} --shots {SHOTS} --task-path"
        theirs = (
            f"lm_eval run --model hf --model_args pretrained={MODEL},dtype=float32 --device cpu --tasks {case} "
            f"--num_fewshot {SHOTS} --batch_size {options.batch_sizes[0]} --include_path"
        )
        seconds: dict[str, list[float]] = {ours: [], theirs: []}
        for number in range(options.rounds):
            for command in reversed(seconds) if number % 2 else seconds:
                words = [sys.executable, "-m", *command.split(), str(folder)]
                elapsed, done = timed(partial(subprocess.run, words, capture_output=True, text=True))
                if done.returncode:
                    sys.exit(done.stderr[-3000:])
                seconds[command].append(elapsed)
        ratio = Ratio([their / our for our, their in zip(*seconds.values(), strict=True)])
        means = " | ".join(f"{sum(side) / options.rounds:.1f}" for side in seconds.values())
        print(f"| {case} | {means} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 1, 16], help="lm-eval's; the best counts")
    parser.add_argument("--commands", action="store_true", help="time the whole commands, and not their scoring")
    options = parser.parse_args()
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), options.questions)
        measure = time_commands if options.commands else time_scoring
        measure(Path(folder), options)


if __name__ == "__main__":
    main()
