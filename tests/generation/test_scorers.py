"""Evaluation by results: scorers, the best checkpoint by one, and labels."""

import json
import random
from pathlib import Path

import pytest
import tiny

import sapwood
from sapwood._cli import score_tables
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._evaluation.final_answers import have_the_same_value
from sapwood._evaluation.questions import Answer
from sapwood._evaluation.scorers import valid_json
from sapwood._inference import passes

SCORER = """
def short(completions, Tree, **_):
    return [None if tree == "yew" else -len(text) for text, tree in zip(completions, Tree)]
"""


@pytest.fixture
def classifier(job, tmp_path):
    generator = random.Random(0)
    trees = [generator.choice(tiny.WORDS[:6]) for _ in range(60)]
    rows = [
        {"Tree": tree, "id": n, "kind": "old" if tree in tiny.WORDS[:3] else "tall"} for n, tree in enumerate(trees)
    ]
    for name, own in ("train", rows[:40]), ("test", rows[40:]):
        (tmp_path / f"{name}.json").write_text(json.dumps(own))  # all on one line
    data = {"data.train": str(tmp_path / "train.json"), "data.eval": str(tmp_path / "test.json")}
    return job | data | {"data.prompt": "tree", "data.response": "kind"}


@pytest.mark.parametrize(
    ("reply", "expected", "score"),
    [
        ("So 3 + 4 gives $1,200.00.", "3*400=<<3*400=1200>>1200\n#### 1200", True),
        ("\\boxed{-0.5}", "-.5", True),
        ("It is 10-5", "5", True),
        ("1,2,3", "3", True),
        ("-5", "5", False),
        ("I don't know", "5", False),
        ("5", "five", None),
        ("3/4", "1/4", False),
        ("\\frac{5}{2}", "\\frac{1}{2}", False),
        ("It is $\\dfrac12$.", "0.5", True),
        ("\\boxed{1{,}200}", "1200", True),
        ("\\boxed{7}, checked in 2 ways", "7", True),
        ("2\\sqrt{3}", "3", False),
        ("2^3", "3", False),
        ("So $\\sqrt{12}$", "2\\sqrt{3}", True),
        ("\\boxed{1 + x^2}", "x^2+1", True),
        ("It is 1", "x^2+1", False),
        ("\\boxed{(5, 4)}", "(3, 4)", False),
        ("3 + 4", "7", False),
        ("x = 5", "5 kg", True),
        ("18 percent", "18%", True),
        ("\\boxed{" + "9" * 10**4 + "}", "1/2", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number_is_compared_by_value(reply, expected, score):
    assert have_the_same_value(reply, expected) is score


def test_json_is_valid_alone_or_in_a_fence():
    def is_valid(text):
        return valid_json(Answer(None, 0, ParsedReply.plain(text)))

    assert all(is_valid(text) for text in ('{"a": [1]}', '\n```json\n{"a": 1}\n```'))
    assert not any(is_valid(text) for text in ("", '{"a": 1', '{"a": NaN}', 'Here: {"a": 1}', "[" * 10**5))


def test_a_function_is_called_as_trl_calls_a_reward_function(classifier, chats):
    calls = []

    def seen(**keywords):
        calls.append(keywords)
        return [None, *range(1, len(keywords["prompts"]))]

    result = sapwood.eval(classifier, eval={"metrics": [seen, "valid_json"]})
    rows, (given,) = json.loads(Path(classifier["data.eval"]).read_text()), calls
    assert given.keys() == {"prompts", "completions", "completion_ids", "Tree", "id", "kind"}
    assert given["prompts"] == given["Tree"] == [row["Tree"] for row in rows]
    texts = [tiny.tokenizer().decode(ids, skip_special_tokens=True) for ids in given["completion_ids"]]
    assert given["completions"] == texts and (result["seen"], result["valid_json"]) == (10, 0)

    sapwood.eval(classifier["model"], {"data.eval": chats, "eval": {"metrics": seen, "max_new_tokens": 1}})
    before_each_reply = [
        row["messages"][:index]
        for row in tiny.chats(22)
        for index, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    assert calls[1]["prompts"] == before_each_reply
    assert all([one["role"] for one in completion] == ["assistant"] for completion in calls[1]["completions"])


def test_the_best_checkpoint_goes_by_a_score_and_training_is_unchanged(classifier, tmp_path, capsys):
    scores = iter([0.9, 0.1, 0.5, 0.2, 0.3])

    def planned(completions):
        return [next(scores)] * len(completions)

    settings = {"steps": 6, "eval.every": 1, "checkpoint.keep": 1}
    plain = sapwood.train(classifier, settings, output=tmp_path / "plain")["output"]
    scoring = {"metrics": [planned, "exact_match"], "best": "planned", "patience": 2}
    run = sapwood.train(classifier, settings, eval=scoring)["output"]
    assert [one["eval_planned"] for one in tiny.metrics(run, "eval_loss")] == pytest.approx([0.9, 0.1, 0.5, 0.2, 0.3])
    assert "planned was highest at step 2" in capsys.readouterr().err
    assert [one["loss"] for one in tiny.metrics(run)] == [one["loss"] for one in tiny.metrics(plain)[:4]]
    assert sapwood.eval(run, "eval={metrics: [], best: loss}")["loss"] == pytest.approx(
        tiny.metrics(run, "eval_loss")[2]["eval_loss"], rel=1e-5
    )


def test_a_runs_own_code_is_run_only_when_told(classifier, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SCORER)
    monkeypatch.chdir(tmp_path)
    result = sapwood.train(classifier, "eval.metrics=mine.py:short")
    monkeypatch.chdir(tmp_path.parent)
    for command in sapwood.eval, sapwood.train:
        with pytest.raises(sapwood.Refused, match=r"would run code: .*mine\.py:short.*--trust-code"):
            command(result["output"])
    assert sapwood.eval(result["output"], trust_code=True)["short"] == result["eval_short"] < 0
    assert sapwood.eval(result["output"], "eval.metrics=valid_json")["metrics"] == ["valid_json"]
    (tmp_path / "mine.py").write_text("raise SystemExit")
    assert '<th scope="row">short</th>' in sapwood.report(result["output"]).read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval.metrics": "exact_mach"}, 'did you mean "exact_match"'),
        ({"eval.metrics": "absent.py:f"}, "can't be loaded: FileNotFoundError"),
        ({"eval.metrics": "json:absent"}, "can't be loaded: AttributeError"),
        ({"eval.best": "short"}, "neither loss nor one of its metrics"),
        ({"eval.best": "exact_match", "data.eval": None}, "data.eval, which isn't set"),
        ({"eval.metrics": lambda completions: [1]}, "1 scores for 20 completions"),
        ({"eval.metrics": lambda completions: 1 / 0}, r"ZeroDivisionError.*test_scorers.py, line"),
        ({"eval.metrics": lambda completions: [], "parallel.devices": 2}, "Put it in a file"),
        ({"data.response": None}, "needs both prompt and response"),
    ],
)
def test_a_wrong_scorer_has_one_short_cause(classifier, settings, message):
    with pytest.raises(sapwood.SapwoodError, match=message):
        sapwood.train(classifier, settings)


def test_labels_get_precision_recall_confusions_and_wrong_rows(classifier, tmp_path, capsys):
    classifier |= {"steps": 60, "log.every": 60, "eval.best": "exact_match"}
    trained = sapwood.train(classifier)
    assert trained["eval_exact_match"] == 1
    mislabelled = [("oak", "old")] * 3 + [("ash", "tall")] * 2 + [("fir", "tall"), ("elm", "<b>")]
    test = tiny.write_jsonl(tmp_path / "odd.jsonl", [{"tree": tree, "kind": kind} for tree, kind in mislabelled])
    result = sapwood.eval(trained["output"], {"data.eval": test, "sampling.choices": "auto"})
    assert [tuple(one.values()) for one in result["labels"]["per_label"]] == [
        ("<b>", None, 0, 1),
        ("tall", 1, 1 / 3, 3),
        ("old", 1 / 2, 1, 3),
    ]
    assert [tuple(one.values()) for one in result["labels"]["confusions"]] == [("tall", "old", 2), ("<b>", "old", 1)]
    assert [one["line"] for one in result["labels"]["wrong_rows"]] == [4, 5, 7]
    score_tables.evaluation(result)
    assert "odd.jsonl, line 7: <b> -> old" in capsys.readouterr().out

    Path(classifier["data.eval"]).write_text(test.read_text())
    page = sapwood.report(trained["output"]).read_text()
    assert "3 of 7 held-out examples are wrong" in page and "&lt;b&gt;" in page and "33%" in page

    sapwood.predict(
        trained["output"], "sampling.choices=auto", "sampling.probabilities=true", input=test, to=tmp_path / "out.jsonl"
    )
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["reply"] for row in rows] == ["old"] * 5 + ["tall", "old"]
    assert all(list(row["probabilities"]) == ["old", "tall"] and row["probability"] > 0.5 for row in rows)
    pieces = []
    assert sapwood.chat(trained["output"], prompt="fir", stream=pieces.append) == "".join(pieces) == "tall"


def test_the_plan_makes_room_for_sampling(classifier):
    without, within = sapwood.plan(classifier), sapwood.plan(classifier, "eval.metrics=exact_match", "sampling.batch=7")
    assert without["sampling"] is None and within["sampling"]["rows"] == 7
    endless = sapwood.plan(
        classifier, "eval.metrics=exact_match", "sampling.max_new_tokens=100000000", "device=auto", gpu="T4"
    )
    assert within["fits"] and not endless["fits"]


def test_verify_catches_a_sampler_that_disagrees_with_training(classifier, monkeypatch):
    classifier["eval.metrics"] = "exact_match"
    result = sapwood.verify(classifier)
    assert result["ok"] and result["sampling"]["log_prob_error"] < 1e-5
    prepare = passes.paged.prepare

    def faulty(*settings):
        kernel = prepare(*settings)
        return lambda kv, q, *rest: kernel(kv, 0.9 * q, *rest)

    monkeypatch.setattr(passes.paged, "prepare", faulty)
    result = sapwood.verify(classifier)
    assert not result["ok"] and result["checks"]["the step"]["ok"]


@pytest.mark.slow
def test_two_ranks_score_as_one_does(classifier, tmp_path):
    (tmp_path / "mine.py").write_text(SCORER)
    classifier |= {"eval.metrics": f"{tmp_path}/mine.py:short", "sampling.samples": 3, "eval.every": 2}
    runs = [sapwood.train(classifier, {"parallel.devices": n}, output=tmp_path / str(n))["output"] for n in (1, 2)]
    one, two = ([entry["eval_short"] for entry in tiny.metrics(run, "eval_short")] for run in runs)
    assert one == two and len(set(one)) == 3
