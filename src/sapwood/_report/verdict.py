"""Reaches the verdict that a report opens with: whether a run is better than its base, how surely, and what it lost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood._config.scorers import title_of
from sapwood._console import count
from sapwood._evaluation.score_names import BETTER, NOISE, WORSE, name_of
from sapwood._report.seen import ReportedRun

_NOTICEABLE_DRIFT = 0.1  # nats for each token
# After the scores that a run names itself, these say most about it. Exact match does only where the answers are labels.
_MOST_TELLING = ("reward", "chosen_preferred", "reward_accuracy", "tool_call_match", "accuracy", "exact_match", "loss")


class ScoreChange(NamedTuple):
    """One held-out score, before and after training."""

    key: str
    before: float
    after: float
    difference: dict[str, Any]  # its `mean`, `low`, `high` and `verdict`; a logged score has only the first

    @property
    def cells(self) -> tuple[str, ...]:
        """Its row of the verdict's table."""
        name = name_of(self.key)
        figures = (name.format(self.before), name.format(self.after), name.format_difference(self.difference))
        return name.title, *figures, self.difference["verdict"] or "not tested"

    @property
    def has_improved(self) -> bool:
        return (self.after < self.before) == name_of(self.key).is_lower_better


@dataclass(frozen=True)
class Verdict:
    """What a run gained and lost."""

    headline: str
    tone: str  # "better", "worse" or "unsure"
    explanation: str
    changes: list[ScoreChange]  # the main one first
    losses: list[str]  # a sentence for each thing that was lost


def verdict_of(run: ReportedRun) -> Verdict:
    """Returns a run's verdict, from its comparison with the base if it has one, and from its logged evaluations."""
    changes = _compared_changes(run)
    titles = {name_of(change.key).title for change in changes}
    changes += [change for change in _logged_changes(run) if name_of(change.key).title not in titles]
    losses = list(_losses(run, changes))
    if not changes:
        advice = "No evaluation has followed the first yet."
        if not run.data["eval_examples"]:
            advice = "The run has no held-out rows. Hold some out with data.eval=0.05, or name a file."
        return Verdict("Not compared with the base.", "unsure", advice, [], losses)

    changes.sort(key=lambda change: _rank_of(change, run))
    main = changes[0]
    start = _name_of_start(run)
    title = name_of(main.key).title.lower()
    if not main.difference["verdict"]:
        direction = "Better" if main.has_improved else "Worse"
        headline = f"The same {title} as" if main.before == main.after else f"{direction} in {title} than"
        advice = "These are the run's logged evaluations, which can't show whether that is more than noise."
        if start == "the base":
            advice += " `sapwood eval RUN --against base` does."
        return Verdict(f"{headline} {start}, but untested.", "unsure", advice, changes, losses)

    assert run.comparison
    rows = count(main.difference["rows"], "held-out row")
    basis = f"Both answered the same {rows}, and the run is taken at step {run.comparison['step']:,}."
    if run.comparison.get("settings"):
        basis += f" They were evaluated with {' '.join(run.comparison['settings'])}."
    amount = name_of(main.key).format_difference(main.difference | {"low": None}).lstrip("+-")
    if main.difference["verdict"] == NOISE:
        explanation = f"The 95% interval of the difference includes zero. {basis}"
        return Verdict(f"No clear difference from {start} in {title}.", "unsure", explanation, changes, losses)
    tone = main.difference["verdict"]
    explanation = f"That is more than noise: the 95% interval of the difference leaves out zero. {basis}"
    return Verdict(f"{tone.capitalize()} than {start}, by {amount} in {title}.", tone, explanation, changes, losses)


def _name_of_start(run: ReportedRun) -> str:
    is_untrained = run.settings.get("init") == "random" or run.settings.get("head")
    return "its untrained start" if is_untrained else "the base"


def _compared_changes(run: ReportedRun) -> list[ScoreChange]:
    """Returns the scores of the run's comparison with its base, once each where two keys mean the same."""
    comparison = run.comparison
    if not comparison:
        return []
    by_title = {}
    for key, difference in comparison["differences"].items():
        by_title[name_of(key).title] = ScoreChange(key, comparison["against"][key], comparison[key], difference)
    return list(by_title.values())


def _logged_changes(run: ReportedRun) -> Iterator[ScoreChange]:
    """Yields each held-out score that was logged both at step 0 and later, up to the step of the run's result."""
    for key in ("loss", "reward_accuracy", *run.scorers):
        steps, values = run.series(f"eval_{key}")
        values = values[steps <= run.kept_step]
        if len(values) > 1 and steps[0] == 0:
            difference = {"mean": values[-1] - values[0], "low": None, "high": None, "verdict": None}
            yield ScoreChange(key, values[0], values[-1], difference)


def _rank_of(change: ScoreChange, run: ReportedRun) -> int:
    """Returns a score's place in the verdict, in which the first is the main one."""
    named = [run.settings.get("eval.best", "loss"), *run.settings.get("eval.metrics", ())]
    order = [title_of(name) for name in named if name != "loss"] + list(_MOST_TELLING)
    titles = [name_of(key).title for key in order]
    title = name_of(change.key).title
    says_nothing = change.key == "exact_match" and not change.before and not change.after
    return titles.index(title) if title in titles and not says_nothing else len(titles)


def _worse_tasks(run: ReportedRun) -> list[str]:
    """Returns the lm-eval tasks on which the kept weights' latest comparison with the base found them worse."""
    differences_by_task: dict[str, Any] = {}
    for entry in run.evaluations_against_base:
        if "tasks" in entry:
            differences_by_task |= entry["differences"]
    return [
        task
        for task, differences in differences_by_task.items()
        if any(difference["verdict"] == WORSE for difference in differences.values())
    ]


def _losses(run: ReportedRun, changes: list[ScoreChange]) -> Iterator[str]:
    """Yields a sentence for each score that fell, for the replies that got worse, and for the drift."""
    worse = [name_of(change.key).title.lower() for change in changes if change.difference["verdict"] == WORSE]
    if worse:
        yield f"It is measurably worse in {', '.join(worse)}."
    if tasks := _worse_tasks(run):
        yield f"It is measurably worse than the base on the benchmarks {', '.join(tasks)}."
    changed = run.comparison["changed"] if run.comparison else None
    if changed and changed[WORSE]:
        yield f"{changed[WORSE]:,} of its {changed['of']:,} replies score worse, and {changed[BETTER]:,} better."

    steps, drifts = run.series("drift")
    drifts = drifts[(steps > 0) & (steps <= run.kept_step)]
    if len(drifts):
        finding = f"On general chats that the base wrote, it has drifted {drifts[-1]:.3f} nats a token from the base"
        if drifts[-1] < _NOTICEABLE_DRIFT:
            yield f"{finding}, which is little."
        else:
            remedy = "A higher retain" if run.settings.get("retain") else "The setting retain"
            yield f"{finding}, so it may have forgotten how to answer them. {remedy} limits that."
