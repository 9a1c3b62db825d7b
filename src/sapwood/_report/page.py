"""Builds the report's tables, and renders `page.html` with them, the verdict, the charts and the findings."""

import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sapwood._console import duration, size
from sapwood._data.chat.transcript import speaker_of, text_of
from sapwood._report.charts import COLOURS, charts
from sapwood._report.evaluations import evaluations_of
from sapwood._report.findings import findings
from sapwood._report.ranking import ranking
from sapwood._report.seen import ReportedRun
from sapwood._report.verdict import verdict_of

Table = dict[str, list[str]]  # by row, a cell for each run
_DATA_TITLES = {
    "examples": "Examples",
    "tokens": "Tokens",
    "target_tokens": "Tokens trained on",
    "longest": "Longest sequence",
    "duplicates": "Duplicates",
    "truncated": "Rows cut short",
    "skipped": "Rows left out",
}


def page(runs: list[ReportedRun], defaults: dict[str, Any]) -> str:
    """Returns the report's HTML. One run's settings are compared with `defaults`, and several runs' with each other."""
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(source)
    settings_title = "Settings that differ"
    if len(runs) == 1:
        settings_title += " from the defaults"
    tables = {
        "Summary": _table(runs, _summary_cells),
        "Data": _table(runs, _data_cells),
        settings_title: _settings_table(runs, defaults),
    }
    ranked = ranking(runs) if len(runs) > 1 else None
    return template.render(
        runs=runs,
        colours=COLOURS,
        verdict_of=verdict_of,
        findings=findings,
        evaluations_of=evaluations_of,
        charts=charts(runs),
        tables=tables,
        ranked=ranked,
        speaker_of=speaker_of,
        text_of=text_of,
    )


def _table(runs: list[ReportedRun], cells: Callable[[ReportedRun], dict[str, str]]) -> Table:
    """Returns a table with a column for each run. `cells` gives one run's cells by the titles of their rows."""
    columns = list(map(cells, runs))
    row_titles = dict.fromkeys(chain.from_iterable(columns))
    table = {}
    for title in row_titles:
        table[title] = [column.get(title, "") for column in columns]
    return table


def _summary_cells(run: ReportedRun) -> dict[str, str]:
    record = run.record
    plan = record.plan
    if not record.finished:
        state = "not finished"
    elif record.lost_patience or record.stopped_by_callback:
        state = "stopped early"
    else:
        state = "finished"
    cells = {
        "Model": str(run.settings["model"]),
        "Steps": f"{run.step:,} of {record.steps:,}, {state}",
        "Weights trained": f"{plan['trainable_parameters']:,} of {plan['parameters']:,}",
        "Hardware": f"{plan['device']} ({plan['layout']}), {plan['precision']}",
    }
    # By metric: its row's title, and a function from its logged values to the cell.
    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "loss": ("Last training loss", lambda values: f"{values[-1]:.4f}"),
        "seconds": ("Time in steps", lambda values: duration(values.mean() * run.step)),
        "tokens_per_second_per_device": ("Tokens a second on each device", lambda values: f"{np.median(values):,.0f}"),
        "mfu": ("MFU", lambda values: f"{np.median(values):.0%}"),
        "peak_memory_bytes": (
            "Memory",
            lambda values: f"{size(values.max())}; planned {size(plan['peak_memory_bytes'])}",
        ),
    }
    for key, (title, format_cell) in formats.items():
        _, values = run.series(key)
        if len(values):
            cells[title] = format_cell(values)
    return cells


def _data_cells(run: ReportedRun) -> dict[str, str]:
    data = run.data
    cells = {title: f"{data[key]:,}" for key, title in _DATA_TITLES.items() if key in data}
    if "sharing_saves" in data:
        cells["Saved by sharing"] = f"{data['sharing_saves']:.0%}"
    for name, examples in data["eval_examples"].items():
        cells[f"Evaluation set {name}"] = f"{examples:,}"
    for source in data["sources"]:
        cells[f"Passes over {source['path']}"] = f"{source['passes']:,.2f}"
    return cells


def _settings_table(runs: list[ReportedRun], defaults: dict[str, Any]) -> Table:
    """Returns a table of the settings in which the runs differ, or in which a lone run differs from the defaults."""
    compared = [run.settings for run in runs]
    if len(runs) == 1:
        compared.append(defaults)
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output")
    table = {}
    for key in keys:
        first_value = compared[0].get(key)
        if any(settings.get(key) != first_value for settings in compared):
            table[key] = [_format_setting(run.settings.get(key)) for run in runs]
    return table


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_format_setting, value))
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_format_setting(item)}" for key, item in value.items() if item is not None)
    return value if isinstance(value, str) else json.dumps(value)
