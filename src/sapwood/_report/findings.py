"""Finds what a practised eye would see in a run's metrics and data, such as overfitting or loss spikes."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sapwood._console import count, size
from sapwood._evaluation.score_names import name_of
from sapwood._forest import Array
from sapwood._report.seen import ReportedRun

Finding = tuple[str, str]  # a heading, and a sentence or two

# A rise in the evaluation loss is noise if it is within this share of the best loss, or within this many nats.
_NOISE_SHARE = 0.02
_MIN_NOISE = 0.005
_RECENT_STEPS = 20
_MIN_STEPS = 8  # logged, before a trend is looked for
_MAX_STEPS_NAMED = 5


def findings(run: ReportedRun) -> list[Finding]:
    """Returns all the findings about a run. Each has a heading and a sentence or two."""
    return [*_scores(run), *_evaluation(run), *_sampling(run), *_stability(run), *_data(run), *_memory(run)]


def _scores(run: ReportedRun) -> Iterator[Finding]:
    """Yields each held-out score that was higher at an earlier step than the run has kept."""
    for key in run.scorers:
        steps, scores = run.series(f"eval_{key}")
        kept_scores = scores[steps <= run.kept_step]
        if len(kept_scores) and scores.max() > kept_scores[-1] and scores.argmax():
            name = name_of(key)
            best_step = steps[scores.argmax()]
            text = f"It was highest, {name.format(scores.max())}, at step {best_step:,}."
            yield f"Held-out {name.title.lower()}", text + _where_kept(run, best_step)


def _where_kept(run: ReportedRun, step: int) -> str:
    """Returns a sentence, after a space, on how to get the weights of a step, or "" if they are gone."""
    if run.record.result_step == step:
        return " The result is from that step."
    return f" Export that step with --step {step}." if step in run.checkpoints else ""


def _evaluation(run: ReportedRun) -> Iterator[Finding]:
    """Yields where the evaluation loss was best, and whether it has since risen from overfitting."""
    steps, losses = run.series("eval_loss")
    if len(steps) < 2:
        return

    best_index = int(losses.argmin())
    best_step = steps[best_index]
    best_loss = losses[best_index]
    best = f"{best_loss:.4f} at step {best_step:,}"
    where_kept = _where_kept(run, best_step)
    if losses[-1] - best_loss <= max(_NOISE_SHARE * best_loss, _MIN_NOISE):
        if best_step != steps[-1]:
            yield "Best step", f"The evaluation loss was lowest, {best}.{where_kept}"
        return

    train_steps, train_losses = run.series("loss")
    until_best = train_losses[train_steps <= best_step]
    after_best = train_losses[train_steps > best_step]
    # Few steps may be logged, and the first of them late. The first evaluation then says where the loss began.
    initial_loss = max([losses[0], *train_losses[:1]])
    train_loss_then = until_best[-_RECENT_STEPS:].mean() if len(until_best) else initial_loss
    second_half = after_best[len(after_best) // 2 :]
    train_loss_now = second_half[-_RECENT_STEPS:].mean() if len(after_best) else train_loss_then

    rise = f"The evaluation loss was best, {best}, and has risen to {losses[-1]:.4f}"
    if train_loss_now < train_loss_then:
        yield "Overfitting", f"{rise} while the training loss fell.{where_kept} Try fewer steps, or eval.patience."
    elif not len(after_best):
        yield "Getting worse", f"{rise}.{where_kept}"
    else:
        since = " since then" if best_index else ""
        text = f"{rise}, and the training loss hasn't fallen{since}.{where_kept} Try a lower optimizer.lr."
        yield "Getting worse", text


def _sampling(run: ReportedRun) -> Iterator[Finding]:
    """Yields what is wrong with the samples of a run that learns from rewards."""
    _, flat_groups = run.series("flat_groups")
    if len(flat_groups):
        share = flat_groups[-_RECENT_STEPS:].mean()
        if share > 0.8:
            advice = "The task may be solved, or too hard: try other rows, a graded reward or a larger grpo.group_size."
            yield "Flat rewards", f"Of late, {share:.0%} of groups have equal rewards, and teach nothing. {advice}"

    _, entropy = run.series("entropy")
    if len(entropy) >= _MIN_STEPS:
        began = entropy[:3].mean()
        now = entropy[-3:].mean()
        if now < 0.1 * began:
            advice = "Unless the task is solved, lower optimizer.lr, or raise grpo.epsilon_high or grpo.beta."
            text = f"It has fallen from {began:.2f} to {now:.2f}, so samples hardly differ. {advice}"
            yield "Collapsing entropy", text

    _, truncated = run.series("truncated")
    if len(truncated):
        share = truncated[-_RECENT_STEPS:].mean()
        if share > 0.2:
            advice = "Raise sampling.max_new_tokens, or leave them out with grpo.mask_truncated=true."
            yield "Replies at the limit", f"Of late, {share:.0%} of replies were cut off. {advice}"


def _stability(run: ReportedRun) -> Iterator[Finding]:
    """Yields the spikes in the loss and the gradient norm, and the steps at which either wasn't finite."""
    # With rewards, the loss follows the advantages, and so leaps in any run.
    reward_steps, _ = run.series("reward")
    if not len(reward_steps):
        for key, title, factor in ("loss", "Loss", 1.5), ("grad_norm", "Gradient", 5):
            steps, values = run.series(key)
            if starts := _spike_starts(steps, values, factor):
                advice = "If it doesn't recover, branch from before with resume_from, and skip_steps or a lower lr."
                yield f"{title} spikes", f"It leapt far above its recent level at {_name_steps(starts)}. {advice}"

    skipped = [entry["step"] for entry in run.metrics if entry.get("skipped") == "not finite"]
    if skipped:
        text = f"The loss or gradient wasn't finite at {_name_steps(skipped)}. metrics.jsonl names the rows."
        yield "Skipped steps", text


def _spike_starts(steps: Array, values: Array, factor: float) -> list[int]:
    """Returns the first step of each spike: values over `factor` times the recent median, and far beyond its spread."""
    if len(values) <= _MIN_STEPS:
        return []
    padded = np.pad(values, (_RECENT_STEPS, 0), "reflect")
    recent = sliding_window_view(padded, _RECENT_STEPS)[:-1]  # [steps, recent steps]: the values before each step
    median = np.median(recent, axis=1)
    spread = np.median(abs(recent - median[:, None]), axis=1)
    # A loss that is near zero leaps by large factors at any hard batch.
    min_rise = 0.1 * np.median(values[:_MIN_STEPS])
    is_spike = (values > factor * median) & (values > median + np.maximum(10 * spread, min_rise))
    is_spike[: _MIN_STEPS // 2] = False
    is_start = is_spike & ~np.roll(is_spike, 1)
    return steps[is_start].tolist()


def _data(run: ReportedRun) -> Iterator[Finding]:
    """Yields what the data's summary shows: repeats, overlap with the evaluation, and lost rows."""
    data = run.data
    for source in data["sources"]:
        if source["passes"] >= 2:
            yield "Repeated data", f"The run makes {source['passes']:,.1f} passes over {source['path']}."
    if data.get("duplicates", 0) >= 0.01 * data["examples"]:
        yield "Repeated data", f"{data['duplicates']:,} of the {count(data['examples'], 'example')} are duplicates."
    if overlap := data.get("eval_overlap"):
        yield "Leaked evaluation", f"Training also has {overlap:,} of the evaluation's examples, which flatters it."
    if data["truncated"] or data["skipped"]:
        yield "Lost rows", f"Cut short: {count(data['truncated'], 'row')}. Left out: {count(data['skipped'], 'row')}."


def _memory(run: ReportedRun) -> Iterator[Finding]:
    _, peaks = run.series("peak_memory_bytes")
    peak = peaks.max(initial=0)
    planned = run.record.plan["peak_memory_bytes"]
    if peak > 1.1 * planned:
        yield "More memory than planned", f"It used {size(peak)}, and the plan said {size(planned)}."


def _name_steps(steps: list[int]) -> str:
    """Returns a phrase such as "step 3" or "steps 3, 9, 12, 20, 31 and 2 more"."""
    noun = "steps" if len(steps) > 1 else "step"
    text = f"{noun} {', '.join(map(str, steps[:_MAX_STEPS_NAMED]))}"
    if len(steps) > _MAX_STEPS_NAMED:
        text += f" and {len(steps) - _MAX_STEPS_NAMED:,} more"
    return text
