"""Puts in words what `sapwood eval` and the exports' proofs have logged in a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from sapwood._console import count
from sapwood._evaluation.score_names import name_of, task_metrics
from sapwood._report.seen import ReportedRun

_NOT_SCORES = ("step", "settings", "examples", "agreement")


def evaluations_of(run: ReportedRun) -> list[tuple[str, list[str]]]:
    """Returns a heading and some findings for each evaluation, but for the one that the verdict already shows."""
    entries = [entry for entry in run.evaluations if entry != run.comparison]
    return [(_heading(entry), list(_findings(entry))) for entry in entries]


def _heading(entry: Mapping[str, Any]) -> str:
    parts = [f"Step {entry['step']:,}" if entry.get("step") is not None else "The result"]
    if entry.get("examples"):
        parts.append(f"on {count(entry['examples'], 'example')}")
    if entry.get("against"):
        parts.append(f"against {entry['against']['name']}")
    if entry.get("export"):
        parts.append(f"exported as {entry['export']}")
    if entry.get("settings"):
        parts.append(f"with {' '.join(entry['settings'])}")
    return ", ".join(parts)


def _task_findings(entry: Mapping[str, Any]) -> Iterator[str]:
    """Yields the scores of `eval --tasks`."""
    for task, scores in entry.get("tasks", {}).items():
        for metric in task_metrics(scores):
            score = scores[metric.key]
            if isinstance(score, float):
                text = f"{task}, {metric.title}: {score:.4f} on {count(scores['sample_len'], 'row')}"
                if difference := entry.get("differences", {}).get(task, {}).get(metric.key):
                    text += f", a difference of {difference['mean']:+.4f}: {difference['verdict'] or 'no verdict'}"
                yield text


def _findings(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry.get("verdict"):
        yield entry["verdict"]
    scores = {key: value for key, value in entry.items() if isinstance(value, float) and key not in _NOT_SCORES}
    by_title = {name_of(key).title: key for key in scores}
    for title, key in by_title.items():
        name = name_of(key)
        text = f"{title}: {name.format(scores[key])}"
        if difference := entry.get("differences", {}).get(key):
            text += f", a difference of {name.format_difference(difference)}: {difference['verdict']}"
        yield text
    yield from _task_findings(entry)
    if entry.get("agreement") is not None:
        yield f"Equal replies: {entry['agreement']:.1%}"
