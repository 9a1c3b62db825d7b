"""Draws the report's charts as SVG. They hold numbers only; names and titles stay in the page, which escapes them."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sapwood._evaluation.score_names import name_of
from sapwood._forest import Array
from sapwood._report.seen import ReportedRun

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#666666")
_TITLES = {
    "loss": "Loss",
    "drift": "Drift from the base, in nats a token",
    "accuracy": "Accuracy",
    "reward": "Reward",
    "flat_groups": "Share of groups with equal rewards",
    "entropy": "Entropy",
    "kl": "KL to the reference",
    "completion_length": "Tokens in a reply",
    "truncated": "Share of replies at their limit",
    "tool_use": "Share of replies that call a tool",
    "sampling_seconds": "Seconds of a step spent sampling",
    "reward_margin": "Reward margin",
    "reward_accuracy": "Reward accuracy",
    "expert_imbalance": "The busiest expert's tokens, over its layer's mean",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "mtp_loss": "Loss of the multi-token prediction layer",
    "tokens_per_second_per_device": "Tokens a second on each device",
    "peak_memory_bytes": "Peak memory in GiB",
}
_MAX_POINTS = 500
_MIN_EVALUATIONS = 3  # for a chart of their own, since the verdict has the first and the last
_RECENT_LOADS = 5  # how many of the last logged expert loads are summed
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.useoffset": False,
}


class Chart(NamedTuple):
    """One figure of the page."""

    title: str
    image: str  # as a data URL
    lines: dict[str, str]  # for its legend: what each style of line, "solid" or "dashed", stands for
    shows_runs: bool = True  # whether it has a colour for each run


def charts(runs: list[ReportedRun]) -> Iterator[Chart]:
    """Yields a chart for each metric, with its held-out values if it has any, and one for each run's expert loads."""
    for key, title in _metric_titles(runs).items():
        logged = max(len(run.series(key)[0]) for run in runs)
        evaluated = max(len(run.series(f"eval_{key}")[0]) for run in runs)
        if key == "drift" and logged < _MIN_EVALUATIONS:
            continue
        if not logged and evaluated < (1 if key.startswith("loss") else _MIN_EVALUATIONS):
            continue
        lines = {}
        if key == "peak_memory_bytes":
            lines = {"solid": "used", "dashed": "planned"}
        elif evaluated:
            lines = {"solid": "training", "dashed": "held-out"} if logged else {"dashed": "held-out"}
        yield Chart(title, _svg_data_url(partial(_draw_metric, runs=runs, key=key)), lines)

    for run in runs:
        loads = [entry["expert_load"] for entry in run.metrics if "expert_load" in entry]
        if loads:
            title = "Tokens for each expert, over its layer's mean"
            if len(runs) > 1:
                title += f", in {run.name}"
            recent_loads = np.sum(loads[-_RECENT_LOADS:], axis=0)
            yield Chart(title, _svg_data_url(partial(_draw_loads, loads=recent_loads)), {}, shows_runs=False)


def _metric_titles(runs: list[ReportedRun]) -> dict[str, str]:
    """Returns the title of each metric that may get a chart, by its key and in the page's order."""
    titles = {"loss": _TITLES["loss"]}
    logged_keys: set[str] = set()
    for run in runs:
        titles |= {scorer: name_of(scorer).title for scorer in run.scorers}
        logged_keys.update(*run.metrics)
    titles |= _TITLES
    for key in sorted(logged_keys):
        if key.startswith("reward/"):
            titles[key] = name_of(key).title
        elif key.startswith("eval_loss/"):
            titles[key.removeprefix("eval_")] = f"Loss on {key.removeprefix('eval_loss/')}"
    return titles


def _svg_data_url(draw: Callable[[Any], None]) -> str:
    """Calls `draw` with the axes of a new figure, and returns that figure as a data URL."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.4, 2.7), layout="constrained")
        draw(figure.add_subplot(xlabel="step"))
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _draw_loads(axes: Any, loads: Array) -> None:
    """Draws a heat map of each expert's tokens over its layer's mean. loads: [layers with experts, experts]."""
    shares = loads / loads.mean(1, keepdims=True).clip(1e-9)
    colour_scale = TwoSlopeNorm(vcenter=1, vmin=0, vmax=max(shares.max(), 2))
    image = axes.imshow(shares, "RdBu_r", colour_scale, aspect="auto", interpolation="none")
    axes.figure.colorbar(image)
    axes.set(xlabel="expert", ylabel="layer with experts")
    axes.grid(False)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _draw_metric(axes: Any, runs: list[ReportedRun], key: str) -> None:
    """Draws the metric `key` against the step, with a line for each run."""
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for index, run in enumerate(runs):
        steps, values = run.series(key)
        colour = COLOURS[index % len(COLOURS)]
        if key == "peak_memory_bytes":
            values = values / 2**30
            axes.axhline(run.record.plan["peak_memory_bytes"] / 2**30, color=colour, linestyle="--", linewidth=1)
        if len(steps) > _MAX_POINTS:  # the band keeps every spike
            steps, low, values, high = _downsample(steps, values)
            axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        marker = "o" if len(steps) < 30 else None
        axes.plot(steps, values, color=colour, linewidth=1.3, marker=marker, markersize=3)
        axes.plot(*run.series(f"eval_{key}"), color=colour, linestyle="--", marker="s", markerfacecolor="white")
    if key in ("lr", "tokens_per_second_per_device", "peak_memory_bytes"):
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def _downsample(steps: Array, values: Array) -> tuple[Array, Array, Array, Array]:
    """Groups a long series into bins, and returns each bin's first step, minimum, mean and maximum."""
    starts = np.linspace(0, len(steps), _MAX_POINTS, endpoint=False).astype(int)
    lengths = np.diff(starts, append=len(steps))
    means = np.add.reduceat(values, starts) / lengths
    minima = np.minimum.reduceat(values, starts)
    maxima = np.maximum.reduceat(values, starts)
    return steps[starts], minima, means, maxima
