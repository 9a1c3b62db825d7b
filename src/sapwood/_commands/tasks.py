"""`sapwood eval --tasks`: scores a model or a run on lm-evaluation-harness's tasks, alone or against another."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sapwood._config.earlier_runs import is_same_place
from sapwood._config.load import is_outside_model
from sapwood._config.schema import Config
from sapwood._config.task_options import TaskOptions
from sapwood._console import say
from sapwood._errors import Refused
from sapwood._evaluation.harness import Harness, TaskResults, as_json
from sapwood._evaluation.harness_model import HarnessModel
from sapwood._evaluation.task_comparison import compare_tasks
from sapwood._process import command_settings
from sapwood._results.exporting import export_if_needed
from sapwood._results.keeping import log_in_run, predictions_file
from sapwood._results.other_model import find_other_model
from sapwood._results.weights import Step
from sapwood._runs.run import Run
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles


@command_settings()
def evaluate_tasks(
    config: Config, run: Path | None, options: TaskOptions, predictions: Path | None, step: Step, against: str | None
) -> dict[str, Any]:
    """Returns lm-eval's results, and writes its samples as JSONL at `predictions`. A run keeps the results."""
    for name in config.model, against or "":
        if is_outside_model(name):
            raise Refused(f"--tasks runs a model in Sapwood's own engine, so it takes a run or a model, not {name}.")
    with ExitStack() as stack:
        write_samples = stack.enter_context(predictions_file(predictions)) if predictions else None
        files = ModelFiles.of_result(config, run, stack.enter_context(export_if_needed(config, run, step)))
        model = _harness_model(files, options.is_chat)
        other_model = None
        if against:
            other_files = find_other_model(against, config, run, files, stack).files
            other_model = _harness_model(other_files, options.is_chat)
        tokenizer = files.template.tokenizer.pretrained.name_or_path
        harness = Harness(options.names, options.folder, options.shots, options.runs_code, tokenizer)

        results = harness.score(model, config.eval.limit)
        scores: dict[str, Any] = {
            "tasks": results.scores,
            "shots": harness.shots,
            "total_rows": results.total_rows,
            "chat": options.is_chat,
        }
        other_results = None
        if other_model:
            model.close()
            say(f"Now the same rows for {against}.")
            other_results = harness.score(other_model, config.eval.limit)
            scores["against"] = {"name": against, "tasks": other_results.scores}
            scores |= as_json(compare_tasks(harness, results, other_results))

        if run and is_same_place(config.model, run):
            log_in_run(scores, config, Run(run), step)
        if write_samples:
            write_samples(_sample_lines(results, other_results), json.dumps(scores["tasks"]))
    return scores


def _harness_model(files: ModelFiles, is_chat: bool) -> HarnessModel:
    """Returns a model for lm-eval to call, whose weights aren't loaded yet."""
    template = files.template
    if files.base.labels:
        raise Refused(f"--tasks is for a language model, and {files.config.model} has a scoring head.")
    open_engine = InferenceSetup.here(files).engine
    system = files.chat_format.system
    return HarnessModel(files.base, template, open_engine, is_chat=is_chat, system=system, seed=files.config.seed)


def _sample_lines(results: TaskResults, other: TaskResults | None) -> Iterator[dict[str, Any]]:
    """Yields lm-eval's samples with their tasks' names, and with any other model's answers and scores."""
    for name, samples in results.samples.items():
        for index, sample in enumerate(samples):
            line = {"task": name} | sample
            if other:
                other_sample = other.samples[name][index]
                keys = ("resps", "filtered_resps", *other_sample["metrics"])
                line |= {f"against_{key}": other_sample[key] for key in keys}
            yield as_json(line)
