"""Compares two models' results on the rows of lm-evaluation-harness's tasks."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean

from sapwood._evaluation.harness import Harness, TaskResults
from sapwood._evaluation.score_names import BETTER, NOISE, WORSE, TaskMetric, task_metrics
from sapwood._evaluation.statistics import Estimate, Measure, paired_difference


def compare_tasks(harness: Harness, first: TaskResults, second: TaskResults) -> dict[str, Any]:
    """Returns the share of equal answers, and each score of the first model less the second's, by task and key.

    A score that isn't a mean over rows, such as a perplexity or BLEU, has no interval and no verdict.
    """
    differences: dict[str, dict[str, Any]] = {}
    for name, scores in first.scores.items():
        differences[name] = {}
        for metric in task_metrics(scores):
            score = scores[metric.key]
            other_score = second.scores[name].get(metric.key)
            if not (isinstance(score, int | float) and isinstance(other_score, int | float)):
                continue
            difference = Estimate(score - other_score, None, None, scores["sample_len"])
            ours = _measure(harness, first, name, metric)
            theirs = _measure(harness, second, name, metric)
            if ours and theirs:
                difference = paired_difference(ours, theirs)
            is_higher_better = first.higher_is_better.get(name, {}).get(metric.name)
            differences[name][metric.key] = difference._asdict() | {"verdict": _verdict(difference, is_higher_better)}
    return {"agreement": _agreement(harness, first, second), "differences": differences}


def _measure(harness: Harness, results: TaskResults, name: str, metric: TaskMetric) -> Measure | None:
    """Returns a task's or a group's score row by row, or None if that score isn't a mean of the rows' own."""
    members = [name]
    weighs_rows_alike = True
    if name in harness.groups:
        group = harness.groups[name]
        members = [task.task_name for task in group.get_all_tasks() if metric.key in results.scores[task.task_name]]
        aggregations = [entry for entry in group.aggregate_metric_list if entry.metric == metric.name]
        weighs_rows_alike = aggregations[-1].weight_by_size

    scores: list[tuple[Hashable, float]] = []
    weighted_by_task: dict[Hashable, tuple[float, float]] = {}
    for member in members:
        if harness.tasks[member].aggregation().get(metric.name, mean) is not mean:
            return None
        filtered = [row for row in results.samples[member] if row["filter"] == metric.filter]
        samples = [row for row in filtered if metric.name in row["metrics"]]
        for sample in samples:
            row = (member, sample["doc_id"])
            score = float(sample[metric.name])
            scores.append((row, score))
            weighted_by_task[row] = (score / len(samples), 1 / len(samples))
    return Measure.of(scores) if weighs_rows_alike else Measure(weighted_by_task)


def _verdict(difference: Estimate, is_higher_better: bool | None) -> str | None:
    """Returns whether a difference is for the better, for the worse or within noise, or None if that isn't known."""
    if difference.low is None or difference.high is None:
        return None
    if difference.low <= 0 <= difference.high:
        return NOISE
    if is_higher_better is None:
        return None
    return BETTER if (difference.mean > 0) == is_higher_better else WORSE


def _agreement(harness: Harness, first: TaskResults, second: TaskResults) -> float | None:
    """Returns the share of rows on which both models write the same text or find the same option likeliest."""
    agrees = {}
    for name, task in harness.tasks.items():
        for ours, theirs in zip(first.samples[name], second.samples[name], strict=True):
            row = (name, ours["doc_id"])
            if task.OUTPUT_TYPE == "generate_until":
                agrees[row] = ours["resps"] == theirs["resps"]
            elif task.OUTPUT_TYPE == "multiple_choice":
                agrees[row] = _likeliest_option(ours) == _likeliest_option(theirs)
    return sum(agrees.values()) / len(agrees) if agrees else None


def _likeliest_option(sample: dict[str, Any]) -> int:
    """Returns the index of a row's likeliest option. Mutual information asks for each again, with no context."""
    log_probs = [log_prob for log_prob, _ in sample["filtered_resps"]]
    if "acc_mutual_info" in sample["metrics"]:
        log_probs = log_probs[: len(log_probs) // 2]
    return int(np.argmax(log_probs))
