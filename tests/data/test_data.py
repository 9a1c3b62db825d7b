"""Files as people have them."""

import csv
import gzip
import io
import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import prepared
import pyarrow
import pytest
import tiny
from pyarrow import parquet

import sapwood
from sapwood._data.read import containers
from sapwood._data.records import MAX_ROW_CHARACTERS

PAIRS = [("Agent number?", "007"), ('Say "none", please;\nnow', "NA"), ("Prix | café\t", "1.50"), ("Really", "true")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "response"), above=(), rows=PAIRS):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows([*above, header, *rows])
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(model, tmp_path):
    def read(name, content, *overrides, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sapwood.data(f"model={model}", {"data.train": tmp_path / name}, *overrides, **{"show": 999} | options)

    return read


def sequences(result):
    return [text for example in result["shown"] for text in example["sequences"]]


def targets(result):
    return [text.removesuffix("<|im_end|>") for example in result["shown"] for text in example["targets"]]


SAVED = {
    "a.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"true"', "true").replace('"prompt"', '"Prompt"'),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.zst": pyarrow.compress(table().encode(), "zstd", asbytes=True),
    "a.parquet": as_parquet(ROWS),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "typed.csv": "prompt, response\n" + "".join(f"{table(header=[q], rows=[])[:-1]}, {a}\n" for q, a in PAIRS),
    "pipes.csv": table("|"),
    "EXCEL.CSV": "\ufeffsep=;\r\n" + table(";", (" Prompt", "RESPONSE ")).replace("\n", "\r\n") + ";\r\n;\r\n",
    "title.csv": table(above=[("Support rows, May", ""), ("Exported", "today"), ("", "")]),
    "margins.csv": table(header=("", "prompt", "response", ""), rows=[("", *pair, "") for pair in PAIRS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_give_the_same_text_however_they_were_saved(read, name):
    expected = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>" for q, a in PAIRS]
    assert sequences(read(name, SAVED[name])) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.csv", table().encode("cp1252"), r"(?s)not UTF-8.*line 5"),
        ("a.csv", "prompt,response\na,b,c\nd,e\n", r"(?s)more cells.*line 2"),
        ("a.csv", 'prompt,response\nd,e\n"a,b\nc,d\n', r"(?s)quotation mark.*line 3"),
        ("a.csv", "prompt,response,Prompt\na,b,c\n", "two columns"),
        ("a.csv", "text,category\nhi,greeting\n", "text, category; say which, with data.prompt=COLUMN"),
        ("a.csv", "prompt,response\n", "no examples"),
        ("a.pptx", b"PK", "Save it as"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Can't read"),
        ("a.parquet", b"junk", "Can't read"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "never ends"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: not JSON"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "not UTF-8"),
        ("a.jsonl", '{"input_ids": [1, 99999]}\n', "vocabulary"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}\n', "aren't shifted"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}\n', "only text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 24 else "",
)
def test_a_file_that_cant_be_read_names_the_cause(read, name, content, cause):
    with pytest.raises(sapwood.Refused, match=cause):
        read(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("fault", ["size", "nesting", "deep nesting"])
def test_a_row_over_a_limit_is_refused_by_line(read, name, fault):
    depth = 100 if fault == "nesting" else 100_000
    value = f'"{"a" * (MAX_ROW_CHARACTERS + 9)}"' if fault == "size" else "[" * depth + "]" * depth
    row = f'{{"messages": {value}}}'
    content = {"a.jsonl": f"\n{row}\n", "a.json": f"[\n{row}]", "a.csv": f"messages\n{value}\n"}[name]
    with pytest.raises(sapwood.Refused, match="over the limit") as refusal:
        read(name, content)
    assert "line 2" in str(refusal.value)


def test_a_missing_file_is_found_before_any_other_is_tokenized(read, tmp_path):
    with pytest.raises(sapwood.Refused, match="No file matches held"):
        read("a.jsonl", LINES, "data.eval=held.jsonl", f"data.cache={tmp_path}/cache")
    assert not list(tmp_path.glob("cache/**/tokens.bin"))


def test_the_count_of_bad_rows_says_when_the_file_was_not_read_to_its_end(read):
    with pytest.raises(sapwood.Refused, match="has at least 10,000 rows"):
        read("a.csv", "a,b\n" + "c,d\n" * 10_003)


def said(role, content):
    return {"role": role, "content": content}


def test_every_form_of_one_chat_gives_the_same_sequence(read):
    messages = [
        said("system", "S"),
        said("user", "q1"),
        said("assistant", "a1"),
        said("user", "q\n\n2"),
        said("assistant", "a2"),
    ]
    speakers = {"user": "human", "assistant": "gpt"}
    rows = [
        {"messages": messages},
        {"messages": [said(m["role"].title(), [{"type": "text", "text": m["content"]}]) for m in messages]},
        {"system": "S", "conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in messages[1:]]},
        {"system": "S", "history": [["q1", "a1"]], "instruction": "q", "input": "2", "output": "a2"},
        {"prompt": messages[:-1], "completion": messages[-1:]},
    ]
    result = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert len(set(sequences(result))) == 1
    assert targets(result) == ["a1", "a2"] * 4 + ["a2"]
    assert result["duplicates"] == 3
    for name, content in {
        "a.csv": table(header=["messages"], rows=[[json.dumps(messages)]]),
        "a.parquet": as_parquet(rows[:1]),
    }.items():
        assert sequences(read(name, content)) == sequences(result)[:1]


def test_columns_can_be_named_or_filled_into_text(read):
    result = read("a.csv", "Item,Price\ntea,3\n", "data.prompt=Cost of {item}?", 'data.response={"price": {Price}}')
    assert "Cost of tea?" in sequences(result)[0]
    assert targets(result) == ['{"price": 3}']
    with pytest.raises(sapwood.Refused, match=r'no column "prize" \(did you mean "price"\?\)'):
        read("a.csv", "Item,Price\ntea,3\n", "data.text=prize")


def test_token_ids_and_pairs_are_read(read):
    ids = tiny.tokenizer().encode("the old oak")
    rows = [{"input_ids": [*ids, 0], "labels": [-100, -100, *ids[2:], 0], "attention_mask": [1] * len(ids) + [0]}]
    assert targets(read("a.jsonl", json.dumps(rows[0]))) == [" oak"]
    sides = {name: [said("user", "q"), said("assistant", name)] for name in ("chosen", "rejected")}
    for row in sides, {"prompt": "q", "chosen": "chosen", "rejected": "rejected"}:
        assert targets(read("a.jsonl", json.dumps(row))) == ["chosen", "rejected"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_long_text_is_windowed_with_every_token_a_target_once(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(containers, "_PIECE", 50)
    text = "\n\n".join(row["messages"][-1]["content"] for row in tiny.chats(99))
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    pool = prepared.data(f"model={model}", {"data.train": tmp_path / name, "data.max_length": 17}).train[0][1]
    windows = [example.sequences()[0] for batch in pool.in_order(9) for example in batch]
    assert {len(tokens) for tokens, _ in windows[:-1]} == {17}
    assert [token for tokens, flags in windows for token in tokens[flags]] == [*tiny.tokenizer().encode(text)[1:], 2]


def test_bad_rows_are_all_found_and_grouped_and_can_be_skipped(read):
    wrong = json.dumps({"messages": [said("user", "q"), said("asistant", "a")]})
    content = LINES + '{"prompt": "a" "b"}\n' + f"{wrong}\n" * 5
    with pytest.raises(sapwood.Refused) as refusal:
        read("a.jsonl", content)
    assert str(refusal.value).split("a.jsonl")[1].splitlines() == [
        " has 6 rows that can't be trained on:",
        '  unknown role "asistant" (did you mean "assistant"?)',
        "    line 6; line 7; line 8 and 2 more",
        "  not JSON",
        "    line 5 (expecting ',' delimiter at column 16)",
        "Fix them, or leave them out with data.bad_rows=skip.",
    ]
    result = read("a.jsonl", content, "data.bad_rows=skip")
    assert (result["examples"], result["skipped"]) == (4, 6)


def test_folders_globs_lists_and_limits(model, tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    (tmp_path / "set/README.md").write_text("About these files")
    (tmp_path / "set/a.csv").write_text(table())
    (tmp_path / "set/deep/b.jsonl").write_text(LINES)
    folder = tmp_path / "set"
    for source, examples in (
        (folder, 8),
        (folder / "*.csv", 4),
        ([folder, folder], 16),
        ({"path": folder, "limit": 5}, 5),
    ):
        assert sapwood.data(model=model, data={"train": source})["examples"] == examples
    with pytest.raises(sapwood.Refused, match=r'did you mean "a\.csv"'):
        sapwood.data(model=model, data={"train": folder / "aa.csv"})


def test_a_hub_data_set_is_read_through_datasets(model, tmp_path, monkeypatch):
    """No hub can be counted on here, so the library is pointed at a folder laid out as a hub repository is."""
    import datasets

    (tmp_path / "data").mkdir()
    (tmp_path / "data/test-00000-of-00001.parquet").write_bytes(as_parquet(ROWS))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *a, **k: real(str(tmp_path), *a, cache_dir=tmp_path / "c", **k)
    )
    for limit in None, 2:
        result = sapwood.data(
            model=model, data={"train": {"path": "some/set", "split": "test", "limit": limit}}, show=9
        )
        assert targets(result) == [answer for _, answer in PAIRS[:limit]]


def test_the_held_out_rows_depend_on_nothing_but_their_content(model, tmp_path):
    def sides(rows, seed):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        data = prepared.data({"model": model, "seed": seed, "data": {"train": file, "eval": 0.2}})
        return [
            {e.packed.tobytes() for e in next(pool.in_order(999))} for pool in (data.train[0][1], data.evals["eval"])
        ]

    rows = [{"text": f"oak {number}"} for number in range(50)]
    train, held = sides(rows, 0)
    assert (len(train | held), train & held) == (50, set()) and 3 <= len(held) <= 18
    assert sides(rows[::-1], 7) == [train, held]


def test_the_summary_warns_of_overlap_and_of_many_passes(job, capsys):
    result = sapwood.data(job, {"data.eval": {"again": job["data.train"]}, "steps": 110})
    assert (result["eval_overlap"], result["sources"][0]["passes"]) == (22, 20)
    assert sum(row["examples"] for row in result["histogram"]) == 22
    assert 0.1 < result["sharing_saves"] < 0.5
    assert "20.0 passes" in capsys.readouterr().err


def test_a_store_is_keyed_by_what_affects_it_and_mends_itself(job, tmp_path):
    rows, cache = Path(shutil.copy(job["data.train"], tmp_path)), tmp_path / "cache"
    job |= {"data.train": rows, "data.cache": cache}

    def stores_after(*overrides):
        sapwood.data(job, *overrides)
        return len(list(cache.glob("*/*/store.json")))

    assert stores_after() == stores_after("seed=1", {"data.train": {"path": rows, "weight": 3}}, "data.eval=0.5") == 1
    assert [stores_after(f"data.{change}") for change in ("max_length=400", "system=S", "train_on=last")] == [2, 3, 4]
    before = sapwood.data(job, show=9)
    for file in cache.glob("*/*/tokens.bin"):
        os.truncate(file, 8)
    assert sapwood.data(job, show=9) == before
    rows.write_text(rows.read_text().replace("oak", "elm"))
    assert stores_after() == 5


@pytest.mark.slow
def test_commands_that_start_together_share_one_store(job, tmp_path):
    command = tiny.command("data", job | {"data.cache": str(tmp_path)}, "--json")
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(process.communicate()[0])["examples"] for process in processes] == [22, 22]
    assert Counter(path.suffix for path in tmp_path.glob("*/*") if path.is_dir()) == {"": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "examples", "overrides"),
    [
        ("banking77_test.csv", 3080, ["data.prompt=text", "data.response=category"]),
        ("gsm8k_train_head.jsonl", 2500, []),
        ("hh_preference_tiny.json", 1, []),
        ("openai_tool_calls_stock.jsonl", 86, ["data.chat_template=basic"]),
        ("openai_toy_chat.jsonl", 5, ["data.long_rows=cut"]),
        ("rasbt_instruction.json", 1100, []),
        ("rasbt_preference.json", 1100, []),
        ("sharegpt_fastchat_dummy.json", 500, []),
        ("sharegpt_glaive_toolcall_en.json", 300, ["data.chat_template=basic", "data.max_length=16384"]),
        ("tinyshakespeare.txt", 167, []),
        ("wikisql_text_train.jsonl", 1000, []),
    ],
)
def test_every_sample_is_read_whole(samples, smollm, file, examples, overrides):
    result = sapwood.data(smollm, {"data.train": samples / "data" / file}, *overrides)
    assert (result["examples"], result["skipped"]) == (examples, 0)
