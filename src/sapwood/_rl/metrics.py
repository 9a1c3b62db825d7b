"""Sums up a step's or an evaluation's trajectories for `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sapwood._data.batching.batches import Batch
from sapwood._rl.trajectory import Trajectory

_TRAINING_ONLY_METRICS = ("reward_std", "flat_groups", "entropy")
_COUNTS = ("failed_episodes", "retried_episodes")


def episode_metrics(trajectories: Sequence[Trajectory], has_turns: bool) -> dict[str, float]:
    """Returns the episodes' mean entropy and length, and the share that were cut. With turns, also how those went."""
    kept = [trajectory for trajectory in trajectories if trajectory.error is None]
    sampled_tokens = sum(trajectory.sampled_count for trajectory in kept)
    metrics = {
        "entropy": sum(trajectory.entropy for trajectory in kept) / max(sampled_tokens, 1),
        "completion_length": sampled_tokens / len(kept),
        "truncated": sum(trajectory.is_cut for trajectory in kept) / len(kept),
    }
    if has_turns:
        metrics["turns"] = sum(trajectory.turns for trajectory in kept) / len(kept)
        metrics["tool_use"] = sum(map(_has_used_a_tool, kept)) / len(kept)
        metrics["failed_episodes"] = len(trajectories) - len(kept)
        metrics["retried_episodes"] = sum(bool(trajectory.failures) for trajectory in trajectories)
    return metrics


def _has_used_a_tool(trajectory: Trajectory) -> bool:
    """Returns whether the model called a tool, even in its last turn, which gets no result."""
    return bool(trajectory.last_reply.calls) or any(message["role"] == "tool" for message in trajectory.messages)


def rewards_by_group(trajectories: Sequence[Trajectory]) -> dict[int, list[float]]:
    """Returns each group's rewards, without those of the episodes that have none."""
    groups: dict[int, list[float]] = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group] += [] if trajectory.reward is None else [trajectory.reward]
    return groups


def flat_groups(trajectories: Sequence[Trajectory]) -> list[int]:
    """Returns the groups in which no two rewards differ, and which therefore teach nothing."""
    return [group for group, rewards in rewards_by_group(trajectories).items() if len(set(rewards)) < 2]


def reward_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Returns the rewards' mean and standard deviation, and the share of groups that are flat."""
    rewards = np.array([trajectory.reward for trajectory in trajectories if trajectory.reward is not None])
    if not len(rewards):
        return {"flat_groups": 1.0}
    return {
        "reward": float(rewards.mean()),
        "reward_std": float(rewards.std(ddof=1)) if len(rewards) > 1 else 0.0,
        "flat_groups": len(flat_groups(trajectories)) / len(rewards_by_group(trajectories)),
    }


def mean_metrics(batches: Sequence[Batch]) -> dict[str, float]:
    """Returns the mean of each metric over the evaluation batches that have it, weighted by their sizes. Counts add."""
    names = dict.fromkeys(name for batch in batches for name in batch.metrics)
    means = {}
    for name in names:
        if name in _TRAINING_ONLY_METRICS:
            continue
        measured = [batch for batch in batches if name in batch.metrics]
        values = [batch.metrics[name] for batch in measured]
        sizes = [len(batch.examples) for batch in measured]
        means[name] = sum(values) if name in _COUNTS else float(np.average(values, weights=sizes))
    return means
