"""Prints the result of `sapwood eval --tasks` for people to read."""

from collections.abc import Iterator
from typing import Any

from sapwood._cli.tables import print_rows
from sapwood._console import printable
from sapwood._evaluation.score_names import task_metrics

Result = dict[str, Any]


def task_scores(result: Result) -> None:
    """Prints a line for each metric of each task and group, and how the prompts were written."""
    header = ["Task", "Metric", "Shots", "Rows", "Score", "Std. error"]
    if "against" in result:
        header += ["Against", "Difference", "95% interval", ""]
    lines = [header]
    for name in result["tasks"]:
        lines += _lines_of(result, name)
    print_rows(lines)

    print()
    if "against" in result:
        agreement = result["agreement"]
        agrees = "" if agreement is None else f", which gave the same answer to {agreement:.1%} of the questions"
        print(printable(f"Against {result['against']['name']}{agrees}."))
    if result["chat"]:
        print("The prompts went through the chat template.")
    else:
        print("The prompts were plain text, as is lm-eval's default. --chat applies the chat template.")


def _lines_of(result: Result, name: str) -> Iterator[list[str]]:
    """Yields the cells of each of a task's metrics."""
    scores = result["tasks"][name]
    for metric in task_metrics(scores):
        key = metric.key
        rows = f"{scores['sample_len']:,}"
        if scores["sample_len"] < result["total_rows"].get(name, 0):
            rows += f" of {result['total_rows'][name]:,}"
        error = scores.get(metric.error_key)
        cells = [name, metric.title, str(result["shots"].get(name, "")), rows, _number(scores[key]), _number(error)]
        if "against" in result:
            cells.append(_number(result["against"]["tasks"][name].get(key)))
            cells += _difference_cells(result["differences"][name].get(key))
        yield cells


def _difference_cells(difference: Result | None) -> list[str]:
    if difference is None:
        return ["", "", ""]
    interval = "none"
    if difference["low"] is not None:
        interval = f"{difference['low']:+,.4f} to {difference['high']:+,.4f}"
    return [f"{difference['mean']:+,.4f}", interval, difference["verdict"] or ""]


def _number(value: Any) -> str:
    """Formats a score. lm-eval writes "N/A" for a standard error that it can't give."""
    return f"{value:,.4f}" if isinstance(value, int | float) else "none"
