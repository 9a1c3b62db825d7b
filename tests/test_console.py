from types import SimpleNamespace

from sapwood import _console


def test_the_time_left_leaves_out_a_slow_first_step(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(_console, "time", SimpleNamespace(monotonic=lambda: now))
    with _console.progress("Training", 14, start=10, every_update=True) as update:
        for step, seconds in (11, 20), (12, 2), (13, 4), (14, 3):
            now += seconds
            update(step)
    assert capsys.readouterr().err.splitlines() == ["", "4 s left", "3 s left", "0 s left"]


def test_the_time_left_leaves_out_the_prefilling_before_the_first_reply(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(_console, "time", SimpleNamespace(monotonic=lambda: now))
    with _console.progress("Answering", 10) as update:
        for done, seconds in (1, 600), (7, 60):
            now += seconds
            update(done)
    assert capsys.readouterr().err.splitlines() == ["Answering 10%", "Answering 70%  30 s left"]
