"""A source names the same files on disk, in a store and on the hub, whether or not it is streamed."""

import corpora
import fsspec
import hub
import openpyxl
import pytest
import token_files
from fsspec.implementations.memory import MemoryFileSystem

import sapwood
from sapwood._config.data import Source
from sapwood._data.read import sources
from sapwood._data.read.listing import select_anywhere
from sapwood._data.read.sources import parts_of
from sapwood._data.stream import choice


def shards_of(source, purpose):
    selection = select_anywhere(source, purpose)
    selection.notices.show()
    return selection.shards()


SUBSETS = """---
configs:
- {config_name: oak, data_files: [{split: train, path: oak/a*}, {split: test, path: oak/b*}]}
- {config_name: ash, data_files: ash/*, default: true}
---
""".replace("\n", "\r\n")


def folder_of(tmp_path, names):
    folder = tmp_path / "set"
    for name in names.split():
        corpora.write(folder / name, [f"oak {name}"])
    if "README.md" in names:
        (folder / "README.md").write_text(SUBSETS)
    return folder


def in_store(folder):
    """Returns the URL of a copy of a folder."""
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    return f"memory:/{folder}"


def take_store_down(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(MemoryFileSystem, "find", refuse)


@pytest.mark.parametrize("place", [str, in_store])
@pytest.mark.parametrize(
    ("names", "tail", "settings", "purpose", "expected"),
    [
        (
            "b.jsonl a/z.csv a.b/c.parquet LICENSE .x.jsonl .git/y.jsonl",
            "",
            {},
            "train",
            "a/z.csv a.b/c.parquet b.jsonl",
        ),
        ("train.jsonl val.jsonl test.jsonl", "", {}, "train", "train.jsonl"),
        ("train.jsonl val.jsonl test.jsonl", "/", {}, "eval", "val.jsonl"),
        ("train.jsonl val.jsonl test.jsonl", "", {"split": "test"}, "train", "test.jsonl"),
        ("README.md oak/a.jsonl oak/b.jsonl ash/c.jsonl", "", {}, "train", "ash/c.jsonl"),
        ("README.md oak/a.jsonl oak/b.jsonl ash/c.jsonl", "", {"name": "oak"}, "eval", "oak/b.jsonl"),
        ("state.json dataset_info.json a.arrow cache-1.arrow", "", {}, "train", "a.arrow"),
        ("a/1.jsonl b/2.jsonl b/.3.jsonl b/4.csv", "/*/*.jsonl", {}, "train", "a/1.jsonl b/2.jsonl"),
        (".a.jsonl b.jsonl", "/.*.jsonl", {}, "train", ".a.jsonl"),
        ("a.jsonl b.jsonl", "/b.jsonl", {}, "train", "b.jsonl"),
        ("a.jsonl b.txt c.py d.pdf e.npy", "", {}, "train", "a.jsonl b.txt"),
        ("a.md b.rst eval.py Makefile package.json c.png id_rsa", "", {}, "train", "Makefile a.md b.rst eval.py"),
    ],
)
def test_a_source_names_the_same_files_everywhere(tmp_path, place, names, tail, settings, purpose, expected):
    root = place(folder_of(tmp_path, names))
    source = Source(path=root + tail, **settings)
    files = [shard.file for shard in shards_of(source, purpose)]
    assert [str(file.relative) for file in files] == expected.split()
    assert [file.name for file in files] == [f"{root}/{name}" for name in expected.split()]
    for part, name in zip(parts_of(source, purpose), expected.split(), strict=True):
        assert part.name.endswith(f"/{name}")


def test_listing_a_store_reads_no_file(tmp_path, monkeypatch):
    url = in_store(folder_of(tmp_path, "a.md b.unknown c.html"))
    for method in "cat_file", "_open", "get_file":
        monkeypatch.setattr(MemoryFileSystem, method, None)
    assert len(shards_of(Source(path=url), "train")) == 3


def test_only_the_split_is_fetched_and_never_stands_in_for_another(job, tmp_path, monkeypatch, capsys):
    url = in_store(folder_of(tmp_path, "train.jsonl test.jsonl video.mp4 picture.png"))
    assert sapwood.data(job, {"data.eval": url})["eval_examples"] == {"eval": 1}
    fetched = [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("Fetching")]
    assert fetched == ["test.jsonl", "picture.png"]

    take_store_down(monkeypatch)
    assert sapwood.data(job, {"data.eval": url})["eval_examples"] == {"eval": 1}
    assert capsys.readouterr().err.count("copy from last time") == 1
    with pytest.raises(sapwood.Refused, match="can't be read: no route"):
        sapwood.data(job, {"data.train": url})


@pytest.mark.parametrize("stream", [True, False, "auto"])
def test_a_gap_and_what_is_left_out_are_said_once(job, tmp_path, capsys, stream):
    folder = folder_of(tmp_path, "train-00000-of-00003.jsonl train-00002-of-00003.jsonl test.jsonl run.py")
    sapwood.data(job, {"data.train": folder, "data.stream": stream})
    said = capsys.readouterr().err
    for words in "such as train-00001-of-00003", "such as run.py", "such as test.jsonl":
        assert said.count(words) == 1


@pytest.mark.parametrize(
    ("numbers", "tail", "missing"),
    [
        ("012", "", None),
        ("123", "", None),
        ("01", "", "002"),
        ("23", "", "001"),
        ("01", "/*", None),
        ("02", "/*", "001"),
    ],
)
def test_a_series_may_count_from_one_and_a_glob_may_take_some(tmp_path, capsys, numbers, tail, missing):
    folder = folder_of(tmp_path, " ".join(f"c4.00{number}-of-003.jsonl" for number in numbers))
    shards_of(Source(path=f"{folder}{tail}"), "train")
    said = capsys.readouterr().err
    assert f"c4.{missing}-of-003" in said if missing else not said


def test_a_source_that_cant_be_streamed_keeps_a_large_run_from_streaming(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(choice, "_AUTO_FROM_BYTES", 1)
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["elm"])
    book.save(tmp_path / "trees.xlsx")
    folder = folder_of(tmp_path, "a.jsonl")
    url = in_store(folder)
    sapwood.data(job, {"data.train": url, "data.stream": False})
    take_store_down(monkeypatch)
    for other, cause in (tmp_path / "trees.xlsx", "is a workbook"), (url, "no route"):
        assert sapwood.data(job, {"data.train": [folder, other]})["examples"] == 2
        assert "tokenized before the run starts" in capsys.readouterr().err
        with pytest.raises(sapwood.Refused, match=cause):
            sapwood.data(job, {"data.train": [folder, other], "data.stream": True})


@pytest.mark.parametrize("place", [str, in_store])
@pytest.mark.parametrize("tail", ["", "/train", "/train.bin", "/train.idx"])
def test_token_shards_are_read_without_streaming(tmp_path, place, tail):
    folder = folder_of(tmp_path, "tokenizer.json prepare.py")
    documents = token_files.drawn_documents(20)
    token_files.write_megatron(folder / "train", documents)
    token_files.write_megatron(folder / "val", documents[:3])
    [part] = parts_of(Source(path=place(folder) + tail), "train", packing=token_files.READING.packing)
    assert [row.ids.tolist() for _, row in part.read(lambda _: False, lambda _: None)] == documents


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    for name, topic in ("train-00000-of-00002", "oak"), ("train-00001-of-00002", "ash"), ("test-00000-of-00001", "elm"):
        corpora.write(folder / f"data/{name}.parquet", corpora.documents(12, topic))
    with hub.serving(folder, tmp_path / "hub-cache", monkeypatch) as server:
        yield server


def test_a_hub_data_set_is_streamed_from_its_files_at_one_commit(server, job):
    files = [shard.file for shard in shards_of(Source(path=hub.NAME), "train")]
    assert [file.name for file in files] == [
        f"hf://datasets/some/trees/data/train-0000{number}-of-00002.parquet" for number in (0, 1)
    ]
    assert all(server.commit in file.path and file.tag for file in files)
    assert not server.downloaded

    steps = corpora.Streamed(job, {"data.train": hub.NAME}).texts_by_step()
    assert steps == corpora.Streamed(job, {"data.train": server.folder}).texts_by_step()
    assert not any("test" in name for name in server.downloaded)


def test_a_small_split_of_a_large_hub_data_set_is_read_alone(server, job, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_UNUSED_HUB_BYTES", 1)
    assert sapwood.data(job, {"data.eval": hub.NAME})["eval_examples"] == {"eval": 12}
    assert server.downloaded == {"data/test-00000-of-00001.parquet"}


def test_a_hub_data_set_that_only_datasets_can_read_isnt_streamed_even_offline(server, job, monkeypatch):
    monkeypatch.setattr(choice, "_AUTO_FROM_BYTES", 1)
    (server.folder / "rows.json").write_text('{"rows": [{"text": "oak"}, {"text": "ash"}]}')
    card = "---\nconfigs:\n- {config_name: default, data_files: rows.json, field: rows}\n---\n"
    (server.folder / "README.md").write_text(card)
    with pytest.raises(sapwood.Refused, match="Only the datasets library"):
        sapwood.data(job, {"data.train": hub.NAME, "data.stream": True})
    assert sapwood.data(job, {"data.train": hub.NAME})["examples"] == 2
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert sapwood.data(job, {"data.train": hub.NAME})["examples"] == 2
