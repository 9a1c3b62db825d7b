import base64
import html
import math
import re
import shutil
from pathlib import Path

import pytest
import taught
import tiny

import sapwood
from sapwood._report.findings import findings
from sapwood._report.seen import ReportedRun
from sapwood._runs.record import RunRecord
from sapwood._runs.run import Run

MARKUP = '<script>document.title = "ran"</script><img src="x" onerror="document.title = \'ran\'">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.xdist_group("report")
RECORD = RunRecord(identity={}, steps=1, unbroken_steps=1, data={}, plan={"peak_memory_bytes": 1})


@pytest.fixture(scope="module")
def visit():
    """Opens a file in a browser that is offline. Gives the page, and what it requested or complained of."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("chromium isn't installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:

        def visit(file, width=1280):
            page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(file.as_uri())
            return page, [event for event in events if event != file.as_uri() and not event.startswith("data:")]

        yield visit


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """One that overfits four rows, and a short one with markup in its name and its system prompt."""
    folder = tmp_path_factory.mktemp("report")
    rows = [{"messages": row["messages"][-2:]} for row in tiny.chats(12)]
    common = {
        "model": str(model),
        "data.train": str(tiny.write_jsonl(folder / "train.jsonl", rows[:4])),
        "data.eval": str(tiny.write_jsonl(folder / "eval.jsonl", rows[4:])),
        "batch.examples": 4,
        "optimizer.lr": 1e-2,
        "eval.every": 5,
        "device": "cpu",
    }
    long, short = folder / "long", folder / "<b>short & odd"
    sapwood.train(common, steps=80, output=str(long))
    sapwood.train(common, {"data.system": MARKUP, "lora.rank": 2}, steps=3, output=str(short))
    return long, short


def row(page, name):
    return page.locator("tr", has=page.get_by_role("rowheader", name=name, exact=True)).locator("td").all_inner_texts()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_stands_alone_and_fits(runs, visit, tmp_path, width):
    page, events = visit(sapwood.report(*runs, to=tmp_path / "page.html"), width)
    assert events == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5


@pytest.mark.slow
def test_it_names_overfitting_and_the_best_step(runs, visit):
    page, _ = visit(sapwood.report(runs[0]))
    best = min(tiny.metrics(runs[0], "eval_loss"), key=lambda entry: entry["eval_loss"])
    found = page.locator(".findings").inner_text()
    assert f"Overfitting. The evaluation loss was best, {best['eval_loss']:.4f} at step {best['step']}," in found
    assert "80.0 passes" in found
    assert row(page, "Last training loss") == [f"{tiny.metrics(runs[0])[-1]['loss']:.4f}"]


@pytest.mark.slow
def test_answers_are_the_models_before_and_after(runs, visit, model, tmp_path):
    page, _ = visit(sapwood.report(runs[0], to=tmp_path / "page.html", answers=1))
    prompt, expected, *replies = page.locator("dl:not(.moved) dd").all_text_contents()
    question, answer = (message["content"] for message in tiny.chats(12)[4]["messages"][-2:])
    assert question in prompt and expected == answer
    assert replies == [sapwood.chat(one, "eval.max_new_tokens=64", prompt=question) for one in (model, runs[0])]


@pytest.mark.slow
def test_runs_side_by_side_show_what_differs_and_text_stays_text(runs, visit, tmp_path):
    page, _ = visit(sapwood.report(*runs, to=tmp_path / "page.html"))
    assert page.title() == "long, <b>short & odd: Sapwood report"
    assert page.locator("script").count() == 0
    assert row(page, "data.system") == ["null", MARKUP]
    assert row(page, "steps") == ["80", "3"]
    assert row(page, "optimizer.lr") == []


@pytest.mark.slow
def test_a_run_that_is_writing_and_has_lost_its_data_still_has_a_page(job, chats, tmp_path):
    run = sapwood.train(job, {"data.train": str(shutil.copy(chats, tmp_path))})["output"]
    (tmp_path / chats.name).unlink()
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    text = sapwood.report(run).read_text()
    assert "None can be shown" in text and 'alt="Loss"' in text


@pytest.mark.parametrize(("leap", "expected"), [(None, []), (60, ["Loss spikes"])])
def test_a_spike_is_told_from_noise(leap, expected):
    losses = [1 + 2 * math.exp(-step / 20) + 0.2 * math.sin(step**2) + 4 * (step == leap) for step in range(100)]
    metrics = [{"step": step, "loss": loss} for step, loss in enumerate(losses)]
    data = {"eval_examples": {"eval": 1}, "sources": [], "examples": 9, "truncated": 0, "skipped": 0}
    found = findings(ReportedRun("a", {}, RECORD, metrics, data, []))
    assert [heading for heading, _ in found] == expected
    assert all("step 60." in text for _, text in found)


@pytest.mark.parametrize(("last", "expected"), [(1.0, []), (0.05, ["Collapsing entropy"])])
def test_entropy_that_collapses_is_told_from_entropy_that_falls(last, expected):
    metrics = [{"step": step, "entropy": max(2 - step / 4, last)} for step in range(12)]
    data = {"eval_examples": {"eval": 1}, "sources": [], "examples": 9, "truncated": 0, "skipped": 0}
    found = findings(ReportedRun("a", {}, RECORD, metrics, data, []))
    assert [heading for heading, _ in found] == expected


def test_findings_are_right_when_few_steps_are_logged():
    metrics = [
        {"step": 0, "eval_loss": 10.8},
        {"step": 10, "eval_loss": 2.0},
        {"step": 20, "loss": 1.1, "eval_loss": 3.0},
    ]
    data = {"eval_examples": {"eval": 5}, "sources": [], "examples": 9, "truncated": 0, "skipped": 0}
    found = findings(ReportedRun("a", {}, RECORD, metrics, data, []))
    assert [heading for heading, _ in found] == ["Overfitting"]


def test_both_losses_share_a_chart_and_prompts_are_messages(job):
    page = sapwood.report(sapwood.train(job, "data.eval=0.3", "eval.max_new_tokens=2")["output"]).read_text()
    (chart,) = re.findall(r'alt="Loss" src="data:image/svg\+xml;base64,([^"]*)', page)
    assert b"stroke-dasharray" in base64.b64decode(chart) and 'alt="Evaluation loss"' not in page
    assert re.search(r'class="line solid"[^>]*></span>training.*class="line dashed"[^>]*></span>held-out', page)
    assert "<dt>User</dt>" in page and "im_start|&gt;user" not in page


def text_of(page, name):
    section = re.search(rf'<(\w+) class="{name}[ "].*?</\1>', page.read_text(), re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", section)).split())


def test_the_verdict_comes_first_and_has_each_score_once(models, tmp_path):
    run = taught.train(models, tmp_path, **{"eval.metrics": "exact_match"})
    untested = text_of(sapwood.report(run, answers=0), "verdict")
    assert untested.startswith("Better in exact match than the base, but untested.")

    page = sapwood.report(run, answers=2)
    verdict = text_of(page, "verdict")
    scores = sapwood.eval(run, against="base")
    gain = scores["differences"]["exact_match"]
    assert re.search("<h2>(.*?)</h2>", page.read_text())[1] == "Verdict"
    assert verdict.startswith(f"Better than the base, by {100 * gain['mean']:.1f} points in exact match.")
    assert f"({100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}) better" in verdict
    assert f"drifted {tiny.metrics(run, 'drift')[-1]['drift']:.3f}" in verdict
    most_drifted = max(chat.drift for chat in Run(run).general_chats())
    assert text_of(page, "grid moved").startswith(f"User (drift {most_drifted:.3f})")

    page = sapwood.report(run, answers=0)  # which loads no model, and takes the comparison that the run has kept
    assert text_of(page, "verdict") == verdict
    assert page.read_text().count("Exact match") == 1 and "eval_" not in page.read_text()


def test_a_run_that_got_worse_is_called_so(taught_run, tmp_path):
    wrong = [row | {"response": "root"} for row in taught.rows()[0]]
    settings = {"data.train": wrong, "steps": 8, "output": tmp_path / "worse"}
    verdict = text_of(sapwood.report(sapwood.train(taught_run, {"model": taught_run}, settings)["output"]), "verdict")
    assert verdict.startswith("Worse than the base, by ")
    assert "What was lost It is measurably worse in " in verdict and "replies score worse, and 0 better" in verdict


def test_runs_that_can_not_be_compared_are_not_ranked(job, tmp_path):
    shares = {"a": 0.3, "b": 0.3, "c": 0.6}
    for name, share in shares.items():
        sapwood.train(job, {"data.eval": share, "steps": 1, "output": tmp_path / name})
    ranked = sapwood.report(tmp_path / "a", tmp_path / "b", answers=0).read_text()
    assert "By held-out loss, the best is" in ranked and "<ol>" in ranked
    unranked = sapwood.report(tmp_path / "a", tmp_path / "c", answers=0).read_text()
    assert "The runs aren't ranked" in unranked and "the best is" not in unranked and "<ol>" not in unranked


def test_half_of_a_surrogate_pair_is_spelled_out(job, tmp_path):
    rows = [{"prompt": word, "response": "ash", "odd \udcff": 1} for word in tiny.WORDS]
    run = sapwood.train(job, {"data.train": rows})["output"]
    line = {"step": 1, "group": 0, "prompt_ids": [5], "completion_ids": [6], "completion": "a \ud83d", "reward": 1}
    tiny.write_jsonl(Path(run, "samples.jsonl"), [line])
    assert "a \\ud83d" in sapwood.report(run).read_text()


def test_only_an_earlier_report_is_replaced(job, tmp_path):
    run = sapwood.train(job)["output"]
    assert sapwood.report(run, answers=0) == sapwood.report(run, answers=0)
    (page := tmp_path / "index.html").write_text("<p>mine")
    with pytest.raises(sapwood.Refused, match="isn't a report"):
        sapwood.report(run, to=page, answers=0)
    assert page.read_text() == "<p>mine"
