"""`predict`, and replies restricted to choices."""

import csv
import itertools
import json
import signal
import subprocess
import time

import pyarrow.parquet
import pytest
import seeing
import tiny
import torch
from reference import theirs

import sapwood
from sapwood._export.journal import Journal
from sapwood._export.tables import WRITERS

SHORT = {"sampling.max_new_tokens": 6}
PROMPTS = ["oak", "the tall pine", "elm grows near the old birch", "fir"]


def read(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def context(text, system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def their_reply(model, ids):
    tokens = theirs(model).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)[0, len(ids) :]
    return tiny.tokenizer().decode(tokens).removesuffix("<|im_end|>").strip()


@pytest.mark.parametrize("stop_criteria", ["jsonl", "csv", "parquet"])
def test_each_row_is_written_with_its_own_columns_and_transformers_reply(model, tmp_path, stop_criteria):
    lines = ["Tickets", ";Text;Reply", *(f"{n};{text};old" for n, text in enumerate(PROMPTS)), ""]
    (source := tmp_path / "in.csv").write_text("\n".join(lines))
    settings = SHORT | {"data.prompt": "Say {text}", "data.system": "yew"}
    sapwood.predict(model, settings, input=source, to=(to := tmp_path / f"out.{stop_criteria}"))
    rows = read(to)
    assert [row.pop("finish_reason") for row in rows] == ["length"] * len(PROMPTS)
    assert rows == [
        {
            "column 1": str(n),
            "Text": text,
            "input_Reply": "old",
            "reply": their_reply(model, context(f"Say {text}", "yew")),
        }
        for n, text in enumerate(PROMPTS)
    ]
    assert sorted(tmp_path.iterdir()) == [source, to]
    with pytest.raises(sapwood.Refused, match="already exists"):
        sapwood.predict(model, settings, input=source, to=to)


def test_a_row_in_any_form_is_asked_without_its_answer_and_a_bad_one_is_named(model, tmp_path, capsys):
    asked, answer = [{"role": "user", "content": "oak"}], [{"role": "assistant", "content": "ash"}]
    good = [{"question": "oak", "answer": "ash"}, {"messages": asked}, {"messages": asked + answer}, {"prompt": asked}]
    bad = [{"prompt": " "}, {"prompt": "oak " * 600}, {"prompt": "oak", "image": "a.png"}]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [*good, *bad, {"text": "the old"}])
    source.write_text(source.read_text() + "{broken\n")
    result = sapwood.predict(model, SHORT, input=source, to=tmp_path / "out.jsonl")
    rows, said = read(tmp_path / "out.jsonl"), capsys.readouterr().err
    assert rows[:4] == [row | {"reply": their_reply(model, context("oak")), "finish_reason": "length"} for row in good]
    assert rows[7]["reply"] == their_reply(model, tiny.tokenizer().encode("the old"))
    for line, cause in {5: "empty", 6: "over the 511 tokens", 7: "images", 9: "not JSON"}.items():
        assert rows[line - 1]["reply"] is None and cause in rows[line - 1]["error"] and f"line {line} has no" in said
    assert (result["rows"], result["bad_rows"]) == (9, 4)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("in.csv", "id,body\n1,oak\n", {}, "data.prompt=COLUMN"),
        ("in.csv", "id,body\n1,oak\n", {"data.prompt": "bdy"}, 'did you mean "body"'),
        ("in.csv", "prompt\n", {}, "no rows"),
        ("in.txt", "oak\n", {}, "plain text"),
        ("in.csv", "prompt\noak\n", {"sampling.choices": "auto"}, "data.train isn't set"),
        ("in.csv", "prompt\noak\n", {"sampling.choices": [True, False]}, "in quotes"),
        ("in.csv", "prompt\noak\n", {"memory.limit": "1MiB"}, "don't fit"),
    ],
)
def test_what_cannot_be_predicted_is_refused_and_leaves_nothing(model, tmp_path, name, content, settings, message):
    (source := tmp_path / name).write_text(content)
    with pytest.raises(sapwood.Refused, match=message):
        sapwood.predict(model, settings, input=source, to=tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [source]


def test_a_reply_that_looks_like_a_formula_stays_text_in_a_spreadsheet(model, tmp_path):
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "@oak", "change": "-1.5"}])
    for stop_criteria, quote in ("csv", "'"), ("jsonl", ""):
        sapwood.predict(model, "sampling.choices==1+1", input=source, to=(to := tmp_path / f"out.{stop_criteria}"))
        assert [(row["prompt"], row["change"], row["reply"]) for row in read(to)] == [
            (f"{quote}@oak", "-1.5", f"{quote}=1+1")
        ]


def test_parquet_keeps_types_and_takes_columns_that_have_none(tmp_path):
    rows = [{"n": 1, "mixed": 1, "empty": {}, "tags": []}, {"n": 2.5, "mixed": "a", "tags": ["x"], "odd": "\udcff"}]
    WRITERS[".parquet"](tmp_path / "out.parquet", lambda: iter(rows))
    assert read(tmp_path / "out.parquet") == [
        {"n": 1, "mixed": "1", "empty": "{}", "tags": [], "odd": None},
        {"n": 2.5, "mixed": "a", "empty": None, "tags": ["x"], "odd": "\\udcff"},
    ]


def test_choices_have_transformers_probabilities_and_are_drawn_by_them(model, tmp_path):
    source, choices = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "oak"}]), ["no", "oak", "ash", "oak ash"]

    def log_prob(choice):
        prompt, reply = context("oak"), tiny.tokenizer().encode(f"{choice}<|im_end|>")
        logits = theirs(model)(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(reply)), reply].sum()

    expected = dict(zip(choices, torch.stack(list(map(log_prob, choices))).softmax(0).tolist(), strict=True))
    settings = f"sampling.choices=[{','.join(choices)}]", "sampling.probabilities=true"
    sapwood.predict(model, *settings, input=source, to=tmp_path / "best.jsonl")
    (row,) = read(tmp_path / "best.jsonl")
    assert row["probabilities"] == pytest.approx(expected, rel=1e-4)
    assert (row["reply"], row["probability"]) == (max(expected, key=expected.get), max(row["probabilities"].values()))

    sapwood.predict(model, sampling={"choices": choices, "samples": 1000}, input=source, to=tmp_path / "drawn.jsonl")
    drawn = read(tmp_path / "drawn.jsonl")
    assert [row["sample"] for row in drawn] == list(range(1000))
    shares = {choice: sum(row["reply"] == choice for row in drawn) / 1000 for choice in choices}
    assert shares == pytest.approx(expected, abs=0.05)


@pytest.fixture
def many(model, tmp_path):
    rows = [{"prompt": row["messages"][-2]["content"]} for row in tiny.chats(320)]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    settings = {"sampling": {"temperature": 1, "max_new_tokens": 12, "batch": 4}}
    sapwood.predict(model, settings, input=source, to=tmp_path / "expected.csv")
    return settings, [model, "--input", source, "--to", tmp_path / "out.csv"]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "devices"), [(signal.SIGKILL, 1), (signal.SIGTERM, 2)])
def test_killed_and_run_again_it_writes_the_same_file(many, tmp_path, how, devices):
    settings, options = many
    journal, settings = tmp_path / ".out.csv.journal", settings | {"parallel.devices": devices}
    with subprocess.Popen(tiny.command("predict", settings, *options)) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > 2):
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode in (-how, 128 + how) and not (tmp_path / "out.csv").exists()
    journal.write_bytes(journal.read_bytes() + b'[[{"reply": "torn')
    done = tiny.run("predict", settings, *options)
    assert done.returncode == 0 and "Going on after" in done.stderr, done.stderr
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes() and not journal.exists()


def in_the_second_wave(monkeypatch, action):
    add, waves = Journal.add, []

    def add_after(journal, entries):
        if len(waves) == 1:
            monkeypatch.setattr(Journal, "add", add)
            action()
        waves.append(add(journal, entries))

    monkeypatch.setattr(Journal, "add", add_after)


WAVES = {"sampling": {"max_new_tokens": 2, "batch": 1}}
NUMBERED = [{"prompt": f"{word} {number}"} for number, word in enumerate(tiny.WORDS)]


def test_a_second_command_with_the_same_target_is_refused(model, tmp_path, monkeypatch):
    source, other = (
        tiny.write_jsonl(tmp_path / name, NUMBERED[::way]) for name, way in (("a.jsonl", 1), ("b.jsonl", -1))
    )
    expected = sapwood.load(model, WAVES).predict(source)

    def overlap():
        monkeypatch.setattr("time.monotonic", itertools.count(time.monotonic()).__next__)  # its wait for the lock
        with pytest.raises(sapwood.Refused, match="Another command is writing"):
            sapwood.predict(model, WAVES, input=other, to=tmp_path / "out.jsonl")

    in_the_second_wave(monkeypatch, overlap)
    sapwood.predict(model, WAVES, input=source, to=tmp_path / "out.jsonl")
    assert read(tmp_path / "out.jsonl") == expected


def test_an_input_that_is_saved_meanwhile_is_refused(model, tmp_path, monkeypatch):
    source = tiny.write_jsonl(tmp_path / "in.jsonl", NUMBERED)
    in_the_second_wave(monkeypatch, lambda: tiny.write_jsonl(source, NUMBERED[::-1]))
    with pytest.raises(sapwood.Refused, match="was changed while"):
        sapwood.predict(model, WAVES, input=source, to=tmp_path / "out.jsonl")
    sapwood.predict(model, WAVES, input=source, to=tmp_path / "out.jsonl")
    assert read(tmp_path / "out.jsonl") == sapwood.load(model, WAVES).predict(source)


@pytest.mark.parametrize("changed", ["transform", "images"])
def test_going_on_keeps_no_reply_to_a_prompt_that_has_changed(tmp_path, monkeypatch, changed):
    seeing.make("smolvlm", model := tmp_path / "base")
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [row | {"image": "a.png"} for row in NUMBERED[:9]])
    code = "def worded(row):\n    return row | {{'prompt': '{} ' + row['prompt']}}\n"
    settings = {
        "sampling": {"choices": ["oak", "ash"], "probabilities": True, "batch": 1},
        "data.transform": f"{tmp_path}/own.py:worded",
    }
    (tmp_path / "own.py").write_text(code.format("old"))
    seeing.picture(0).save(tmp_path / "a.png")
    in_the_second_wave(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sapwood.predict(model, settings, input=source, to=tmp_path / "out.jsonl")
    if changed == "transform":
        (tmp_path / "own.py").write_text(code.format("larch"))
    else:
        seeing.picture(1).save(tmp_path / "a.png")
    for name in "out.jsonl", "afresh.jsonl":
        sapwood.predict(model, settings, input=source, to=tmp_path / name)
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "afresh.jsonl")


@pytest.mark.slow
def test_a_model_that_is_too_large_for_one_device_is_sharded(models, tmp_path):
    model = models("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=12)  # 175 MiB
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in PROMPTS[:3]])
    settings = {"sampling.max_new_tokens": 3, "precision": "fp32"}
    sapwood.predict(model, settings, input=source, to=tmp_path / "expected.jsonl")
    settings |= {"parallel.devices": 2, "memory.limit": "1020MiB"}
    done = tiny.run("predict", settings, model, "--input", source, "--to", tmp_path / "out.jsonl")
    assert done.returncode == 0 and "sharded over 2" in done.stderr, done.stderr
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "expected.jsonl")
