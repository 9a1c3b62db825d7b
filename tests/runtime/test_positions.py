"""Who is blamed for a hang, from the counts that NCCL keeps. Hosts run ahead of their devices by any amount."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from sapwood import _compat
from sapwood._runtime.positions import Progress, blame, position_of


def position(monkeypatch, rank, groups):
    """Each of the `groups` has its counts of collectives that are entered, enqueued, started and completed."""

    def status(group):
        states = zip(("enqueued", "started", "completed"), groups[group.group_name][1:], strict=True)
        return {f"last_{state}_collective": str(count or -1) for state, count in states}

    monkeypatch.setattr(_compat, "nccl_status", status)
    monkeypatch.setattr(_compat, "collectives_entered", lambda group: groups[group.group_name][0])
    monkeypatch.setattr(dist, "get_global_rank", lambda *_: 0)
    watched = [SimpleNamespace(group_name=name) for name in groups if name != "messages"]
    messages = [SimpleNamespace(group_name=name) for name in groups if name == "messages"]
    return position_of(rank, Progress(watched, messages))


CASES = {
    "a stuck GPU whose host is level": (
        [{"all": (9, 9, 5, 4)}, {"all": (9, 9, 4, 4)}, {"all": (9, 9, 5, 4)}],
        ("device", [1]),
    ),
    "a stuck GPU whose host is ahead": ([{"all": (6, 6, 5, 4)}, {"all": (9, 9, 4, 4)}], ("device", [1])),
    "a GPU that is stuck before its first collective": (
        [{"all": (1, 1, 1, 0)}, {"all": (1, 1, 0, 0)}],
        ("device", [1]),
    ),
    "a stuck GPU behind one that waits in another group": (
        [
            {"shards": (9, 9, 5, 4)},
            {"shards": (9, 9, 4, 4), "tensor": (30, 30, 21, 20)},
            {"tensor": (28, 28, 20, 20)},
        ],
        ("device", [2]),
    ),
    "a stuck GPU that a stage awaits a message from": (
        [{"all": (2, 2, 1, 1), "messages": (1, 8, 6, 5)}, {"all": (2, 2, 1, 1), "messages": (1, 8, 5, 5)}],
        ("device", [1]),
    ),
    "every GPU stuck in the same kernel": ([{"all": (9, 9, 4, 4)}] * 2, ("device", [0, 1])),
    "a stuck host": ([{"all": (9, 9, 5, 4)}, {"all": (4, 4, 4, 4)}], ("host", [1])),
    "a stuck host that another awaits inside NCCL's call": (
        [{"all": (5, 4, 4, 4)}, {"all": (4, 4, 4, 4)}],
        ("host", [1]),
    ),
    "a stuck collective, with queues that filled apart": (
        [{"all": (9, 9, 5, 4)}, {"all": (7, 7, 5, 4)}],
        ("collective", [0, 1]),
    ),
    "ranks that are busy on their own": ([{"all": (4, 4, 4, 4)}] * 2, None),
    "a start that NCCL's watchdog missed": ([{"all": (4, 4, 3, 4)}, {"all": (4, 4, 4, 4)}], None),
    "ends that NCCL's watchdog saw out of order": ([{"all": (4, 4, 4, 3)}, {"all": (4, 4, 4, 4)}], None),
    "an idle rank beside a busy GPU": ([{"all": (4, 4, 4, 4)}, {"all": (4, 4, 4, 4), "tensor": (9, 9, 7, 7)}], None),
}


@pytest.mark.parametrize(("ranks", "expected"), CASES.values(), ids=list(CASES))
def test_the_first_rank_blames_what_holds_it_up(monkeypatch, ranks, expected):
    positions = {rank: position(monkeypatch, rank, groups) for rank, groups in enumerate(ranks)}
    assert blame(0, positions) == expected
