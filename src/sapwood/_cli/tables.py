"""Prints commands' results for people to read. Each result is the dict that `--json` would print."""

from collections.abc import Sequence
from typing import Any

from sapwood._console import count, duration, printable, size

Result = dict[str, Any]
_BAR_WIDTH = 30
MAX_LISTED = 10
_MAX_LABEL_LENGTH = 80


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Prints rows of equally many cells, in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))


def _format_score(score: float | None) -> str:
    return "none" if score is None else f"{score:.4f}"


def data(result: Result) -> None:
    """Prints the result of `sapwood data`: any examples, the counts, the sources, the labels and the lengths."""
    for example in result.get("shown", ()):
        _print_example(example)
    _print_data_counts(result)
    print("\nPasses  Examples  Source")
    for source in result["sources"]:
        print(f"{source['passes']:6.2f} {source['examples']:9,}  {source['path']}")
    if result["labels"]:
        _print_label_counts(result["labels"])
        _print_label_problems(result["labels"])
    _print_length_histogram(result["histogram"])


def _print_example(example: Result) -> None:
    """Prints an example's text, with the trained tokens green on a terminal and between double brackets elsewhere."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for number, spans in enumerate(example["runs"], 1):
        which = f", sequence {number}" if len(example["runs"]) > 1 else ""
        console.print(Text(f"--- {example['file']}, line {example['line']}{which}", "bold"))
        text = Text()
        for span in spans:
            shown = printable(span["text"])
            if span["target"] and not console.color_system:
                shown = f"[[{shown}]]"
            text.append(shown, "bold green" if span["target"] else "dim")
        if "row" in example:
            text.append(printable(f"\nRow: {example['row']}"))
        console.print(text, end="\n\n")


def _print_data_counts(result: Result) -> None:
    about = "about " if result["estimated"] else ""
    roughly = "about " if result["streamed"] else ""
    rows = [
        ("Examples", f"{roughly}{result['examples']:,}"),
        ("Tokens", f"{roughly}{result['tokens']:,}; the longest sequence has {result['longest']:,}"),
        ("Trained on", f"{result['target_tokens']:,} tokens, {result['target_tokens'] / result['tokens']:.0%}"),
    ]
    if result["image_tokens"]:
        with_images = count(result["examples_with_images"], "example")
        rows.append(("Images", f"{result['image_tokens']:,} tokens, in {with_images}"))
    rows += [
        ("Sharing saves", f"{result['sharing_saves']:.0%} of the tokens"),
        ("Cut short", count(result["truncated"], "row")),
        ("Left out", count(result["skipped"], "row")),
        ("Duplicates", about + count(result["duplicates"], "example")),
    ]
    eval_sets = ", ".join(f"{count(number, 'example')} in {name}" for name, number in result["eval_examples"].items())
    if eval_sets:
        rows.append(("Evaluation", f"{eval_sets}; {about}{result['eval_overlap']:,} also in training"))
    rows.append(("Steps", f"{result['steps']:,}"))
    print_rows(rows)


def _print_label_counts(labels: Result) -> None:
    """Prints how many examples have each label. Of a long list, it prints only the two ends."""
    counts = list(labels["counts"].items())
    print(f"\n Examples  Label, of {len(counts):,}")
    if len(counts) > 2 * MAX_LISTED:
        counts = [*counts[:MAX_LISTED], ("...", ""), *counts[-MAX_LISTED:]]
    for label, examples in counts:
        print(printable(f"{examples:9}  {label}"))


def _print_label_problems(labels: Result) -> None:
    """Prints the labels that look like mistakes: near duplicates, spreadsheets' errors, and conflicts."""

    def located(entry: Result) -> str:
        return f'"{entry["label"]}" ({entry["file"]}, line {entry["line"]})'

    problems = []
    for entry in labels["near_duplicates"][:MAX_LISTED]:
        problems.append(f'{located(entry)} is very like "{entry["like"]}"')
    for entry in labels["errors"]:
        problems.append(f"{located(entry)} is a spreadsheet's error")
    for entries in labels["conflicts"][:MAX_LISTED]:
        problems.append(f"The same prompt has {' and '.join(map(located, entries))}")
    if labels["conflicting_prompts"] > MAX_LISTED:
        problems.append(f"In all, {labels['conflicting_prompts']:,} prompts have several labels")
    if problems:
        print(printable("".join(f"\nCheck: {problem}." for problem in problems)))


def _print_length_histogram(histogram: list[Result]) -> None:
    print("\nLength up to")
    max_examples = max(row["examples"] for row in histogram)
    for row in histogram:
        bar_length = -(-_BAR_WIDTH * row["examples"] // max_examples)  # rounded up
        bar = "#" * bar_length
        print(f"{row['up_to']:12,}  {bar:{_BAR_WIDTH}} {row['examples']:,}")


def sweep(result: Result) -> None:
    """Prints the result of `sapwood sweep`: its runs from the best to the worst, and then those dropped or failed."""
    key = result["ranked_by"]
    print(f"Rank  {key:>16}  Settings")
    for rank, run in enumerate(result["runs"] + result["dropped"] + result["failed"], 1):
        score = "failed" if "error" in run else _format_score(run[key])
        settings = " ".join(f"{name}={value}" for name, value in run["settings"].items())
        remark = f"  (dropped at step {run['step']})" if "step" in run else ""
        print(printable(f"{rank:4}  {score:>16}  {settings}{remark}"))
    print(printable(f"\nThe best is {result['best']}. The report is {result['report']}."))


def shorten(label: str) -> str:
    """Returns a label as one short line that is safe to print."""
    line = label[:_MAX_LABEL_LENGTH].replace("\n", " ")
    if len(label) > _MAX_LABEL_LENGTH:
        line += "..."
    return printable(line)


def verification(result: Result) -> None:
    """Prints the result of `sapwood verify`: each check's errors beside their tolerances, and the verdict."""
    print(f"Checked {count(result['examples'], 'example')} on {result['layout']}, in {result['precision']}.")
    for name, check in result["checks"].items():
        _print_check(name, check)
    if sampling := result["sampling"]:
        verdict = "" if sampling["ok"] else " FAILED"
        print(f"\nSampling, against the training pass:{verdict}")
        print_rows([("Log-prob error", f"{sampling['log_prob_error']:.1e} (at most {sampling['tolerance']:g})")])
    print()
    print("This config gives the reference's gradient." if result["ok"] else "This config did NOT verify.")


def _print_check(name: str, check: Result) -> None:
    verdict = "" if check["ok"] else " FAILED"
    print(f"\n{name[0].upper()}{name[1:]}, {count(check['tensors'], 'tensor')}:{verdict}")
    rows = []
    if check["loss_tolerance"]:
        rows.append(("Loss error", f"{check['loss_error']:.1e} (at most {check['loss_tolerance']:g})"))
    scale = f"{check['scale_error']:.1e} (at most {check['scale_tolerance']:.2g})"
    rows.append(("Scale error", f"{scale} in {check['worst_scale_tensor']}"))
    direction = f"{check['direction_error']:.1e} (at most {check['gradient_tolerance']:g})"
    rows.append(("Direction error", f"{direction} in {check['worst_direction_tensor']}"))
    print_rows(rows)


def plan(result: Result) -> None:
    """Prints the result of `sapwood plan`: the run, the choices made for it, its memory, and whether it fits."""
    print_rows(_device_rows(result) + _run_rows(result))
    print()
    choice_rows = []
    for key, choice in result["choices"].items():
        value = str(choice["value"]).lower()
        choice_rows.append((key, f"{value:9} {choice['reason']}"))
    print_rows(choice_rows)
    print()
    print_rows(_memory_rows(result))
    if result["devices"] > 1 and result["layouts"]:
        _print_layouts(result["layouts"])

    print(f"\n{_verdict(result)}")
    if result["suggestions"]:
        print("It does with any one of these:")
    suggestions = (result[key] for key in ("suggestions", "suggestion_changes_result", "suggestion_is_tight"))
    for overrides, changes_result, is_tight in zip(*suggestions, strict=True):
        effect = "changes" if changes_result else "keeps"
        tight = "; tight" if is_tight else ""
        print(f"  {' '.join(overrides)}  ({effect} the result{tight})")


def _verdict(result: Result) -> str:
    if not result["fits"]:
        return "It doesn't fit."
    if not result["tight"]:
        return "It fits."
    return (
        f"It is a tight fit, and may run out of memory: less than {result['memory_error']:.0%} is spare, "
        "and the plan can be off by that much."
    )


def _device_rows(result: Result) -> list[tuple[str, str]]:
    rows = [("Devices", f"{result['devices']} x {result['device']} ({result['layout']})")]
    if result["idle_devices"]:
        rows.append(("Idle", f"{result['idle_devices']:,} of them, as a step has too few examples"))
    if result["devices"] > 1:
        machine = result["machine"]
        links = f"{machine['link']:g} GB/s between devices (machine.link)"
        if result["machines"] > 1:
            links += f", and {machine['network']:g} for each between machines of {machine['gpus']} (machine.network)"
        rows.append(("Links", links))
    return rows


def _run_rows(result: Result) -> list[tuple[str, str]]:
    rows = [("Parameters", f"{result['parameters']:,}, of which {result['trainable_parameters']:,} train")]
    if result["active_parameters"] < result["parameters"]:
        rows.append(("Active", f"{result['active_parameters']:,} for each token"))
    if result["path"]:
        rows.append(("Path", result["path"]))
    objective = result["objective"]
    if not result["has_data"] and objective == "sft":
        objective += "; for pairs or labelled replies, give objective=dpo or objective=kto"
    rows.append(("Objective", objective))
    if result["streamed"]:
        rows.append(("Data", "streamed, so its counts and lengths are estimates from a sample"))
    if result["has_data"]:
        rows.append(("Longest sequence", count(result["longest"], "token")))
    for number, assumed in enumerate(result["assumed"]):
        setting = f" ({assumed['setting']})" if assumed["setting"] else ""
        rows.append(("" if number else "Assumed", f"{assumed['name']}: {count(assumed['tokens'], 'token')}{setting}"))

    time_range = " to ".join(map(duration, result["seconds"])) if result["seconds"] else "unknown"
    rows.append(("Time", f"{time_range}: {result['time_assumption']}"))
    if measured := result["measured_time"]:
        rows += _measured_rows(measured, result["step_seconds"])
    if result["gpu_hours"]:
        rows.append(("GPU-hours", " to ".join(map(_format_hours, result["gpu_hours"]))))
    rows.append(("Disk", f"{size(result['disk_bytes'])} for checkpoints and the result"))
    if feature_bytes := result["feature_cache_bytes"]:
        rows.append(("Image features", f"up to {size(feature_bytes)} on disk, within vision.cache_size"))
    return rows


def _measured_rows(measured: Result, step_seconds: float) -> list[tuple[str, str]]:
    timed = f"{count(measured['blocks'], 'block')}, the head and the optimizer, on {measured['micro_tokens']:,} tokens"
    rows = [("Measured", f"{step_seconds:,.2f} s a step, from {timed} ({measured['layout']})")]
    for dimension, bandwidth in measured["bandwidths"].items():
        rows.append(("", f"{bandwidth:.3g} GB/s across {dimension}"))
    if measured["not_measured"]:
        rows.append(("Not measured", "; ".join(measured["not_measured"])))
    return rows


def _format_hours(hours: float) -> str:
    decimals = 2 if hours < 10 else 0
    return f"{hours:,.{decimals}f}"


def _memory_rows(result: Result) -> list[tuple[str, str]]:
    rows = [(part, f"{size(num_bytes):>11}") for part, num_bytes in result["memory_bytes"].items() if num_bytes]
    device = f"{size(result['peak_memory_bytes']):>11}"
    if limit := result["memory_limit_bytes"]:
        device += f" of {size(limit)}"
    rows.append(("each device", device))
    host = f"{size(result['machine_memory_bytes']):>11} of {size(result['machine_memory_limit_bytes'])}"
    rows.append(("each host", f"{host} (machine.memory), for saves and what is offloaded"))
    return rows


def _print_layouts(layouts: list[Result]) -> None:
    print("\nThe best layouts. parallel.layout=auto takes the first.")
    print(f"{'Tokens/s':>11}  {'Memory':>10}  {'Fit':5}  {'Recompute':9}  Settings")
    for layout in layouts:
        speed = f"{layout['tokens_per_second']:,.0f}" if layout["tokens_per_second"] else "unknown"
        memory = size(layout["peak_memory_bytes"])
        fit = "tight" if layout["tight"] else "room"
        print(f"{speed:>11}  {memory:>10}  {fit:5}  {layout['recompute']:9}  {' '.join(layout['overrides'])}")
