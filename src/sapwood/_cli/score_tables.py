"""Prints scores for people to read: those of `sapwood eval`, alone or against another model, and an export's proof."""

import sys
from contextlib import redirect_stdout

from sapwood._cli.tables import MAX_LISTED, Result, print_rows, shorten
from sapwood._console import count, printable
from sapwood._evaluation.score_names import keys_to_show, name_of

_COUNTS = {"long_rows": "Rows too long to score", "failed_replies": "Replies that failed"}


def evaluation(result: Result) -> None:
    """Prints the result of `sapwood eval`. If there are several sets, it prints each, and then all together."""
    if len(result["sets"]) > 1:
        for name, scores in result["sets"].items():
            print(f"\n{printable(name)}")
            _print_set(scores)
        print("\nall together")
        _print_set(result, with_details=False)
    else:
        _print_set(result)


def export(result: Result) -> None:
    """Prints an export's path, and on standard error its proof, so that a script can read the path alone."""
    proof = result["proof"]
    if proof and proof["engine"]:
        with redirect_stdout(sys.stderr):
            rows = [("", "Export", "Run", "Difference (95% interval)", "")]
            for key, difference in proof["differences"].items():
                name = name_of(key)
                scores = (name.format(proof[key]), name.format(proof["run"][key]))
                rows.append((name.title, *scores, name.format_difference(difference), difference["verdict"]))
            print(f"\nIn {proof['engine']}, {proof['agreement']:.1%} of {proof['replies']:,} replies are the run's.")
            print_rows(rows)
    print(result["path"])


def _print_set(scores: Result, with_details: bool = True) -> None:
    if "against" in scores:
        _print_comparison(scores)
        if with_details:
            _print_changed_rows(scores["changed"])
        return
    rows = [("Examples", f"{scores['examples']:,}", "")]
    rows += [(name_of(key).title, _score(scores, key), _interval(scores, key)) for key in keys_to_show(scores)]
    rows += [(title, f"{scores[key]:,}", "") for key, title in _COUNTS.items() if scores.get(key)]
    print_rows(rows)
    if scores["labels"] and with_details:
        _print_label_scores(scores["labels"])


def _score(scores: Result, key: str) -> str:
    return "none" if scores.get(key) is None else name_of(key).format(scores[key])


def _interval(scores: Result, key: str) -> str:
    """Returns a score's interval and what it was counted over, as in "(66.0% to 77.1%, of 256)"."""
    interval = scores["intervals"].get(key)
    if not interval:
        return ""
    counted = f"over {count(interval['count'], 'token')}" if key == "loss" else f"of {interval['count']:,}"
    if interval["low"] is None:
        return f"({counted})"
    name = name_of(key)
    return f"({name.format(interval['low'])} to {name.format(interval['high'])}, {counted})"


def _print_comparison(scores: Result) -> None:
    """Prints each score for both models, and under them their paired difference."""
    other = scores["against"]
    print(f"{count(scores['examples'], 'example')}, against {printable(other['name'])}. Intervals are 95%.\n")
    rows = []
    for key in keys_to_show(scores):
        if key == "perplexity":
            continue
        rows.append((name_of(key).title, "this", f"{_score(scores, key)} {_interval(scores, key)}"))
        rows.append(("", "against", f"{_score(other, key)} {_interval(other, key)}"))
        if difference := scores["differences"].get(key):
            rows.append(("", "difference", f"{name_of(key).format_difference(difference)}: {difference['verdict']}"))
    for key, title in _COUNTS.items():
        if scores.get(key) or other.get(key):
            rows += [(title, "this", f"{scores[key]:,}"), ("", "against", f"{other[key]:,}")]
    print_rows(rows)


def _print_changed_rows(changed: Result) -> None:
    if not changed["of"]:
        return
    equal = changed["of"] - changed["replies"]
    print(f"\n{equal:,} of {changed['of']:,} replies agree ({equal / changed['of']:.1%}).")
    if not changed["replies"]:
        return
    print(f"Of the others, this model's are better in {changed['better']:,} and worse in {changed['worse']:,}.")
    for row in changed["rows"][:MAX_LISTED]:
        turn = f", turn {row['turn']}" if "turn" in row else ""
        print(printable(f"\n{row['file']}, line {row['line']}{turn}: {row['change'] or 'scores the same'}"))
        texts = {"expected": "expected", "this": "prediction", "against": "against_prediction"}
        for title, key in texts.items():
            if row.get(key):
                print(f"  {title:9} {shorten(row[key])}")
    if changed["replies"] > MAX_LISTED:
        print("\n--predictions FILE writes every row, with both replies.")


def _print_label_scores(labels: Result) -> None:
    """Prints the labels with the lowest recall, the commonest confusions, and the first wrong rows."""
    print("\nPrecision  Recall  Examples  Label")
    worst = labels["per_label"][: 2 * MAX_LISTED]
    for label in worst:
        precision = "" if label["precision"] is None else f"{label['precision']:.0%}"
        print(f"{precision:>9} {label['recall']:7.0%} {label['examples']:9,}  {shorten(label['label'])}")
    unlisted = len(labels["per_label"]) - len(worst)
    if unlisted:
        print(f"And {count(unlisted, 'label')} with no lower recall. --json gives them all.")
    if not labels["wrong"]:
        return

    print("\nCommonest confusions")
    for confusion in labels["confusions"][:MAX_LISTED]:
        print(f"{confusion['examples']:9,}  {_format_mistake(confusion)}")
    print(f"\nWrong rows: {labels['wrong']:,}. --predictions FILE writes them all.")
    for row in labels["wrong_rows"][:MAX_LISTED]:
        print(f"  {printable(row['file'])}, line {row['line']}: {_format_mistake(row)}")


def _format_mistake(mistake: Result) -> str:
    return f"{shorten(mistake['expected'])} -> {shorten(mistake['predicted'])}"
