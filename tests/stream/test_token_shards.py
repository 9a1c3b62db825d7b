"""Other trainers' files of tokens give each document once, wherever reading starts, or fail by name."""

import json
import pickle
import re

import numpy as np
import pytest
from token_files import (
    END,
    FORMS,
    READING,
    as_bytes,
    documents_in,
    drawn_documents,
    joined,
    listed,
    reading_with,
    rows_in,
    spans_of,
    write_mds,
    write_megatron,
    write_tokens,
)

from sapwood._data.read import megatron, packed_tokens
from sapwood._data.read.shard import Place
from sapwood._data.read.token_shards import token_shards
from sapwood._errors import Refused, ShardFailed

BLOCK = 126  # two windows of `READING`, which overlap by a token


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(packed_tokens, "_MIN_BLOCK_TOKENS", 100)
    monkeypatch.setattr(megatron, "_BLOCK_ENTRIES", 4)


def described(chunks):
    return [([(line, row.ids.tolist()) for line, row in chunk.rows], chunk.size, chunk.after) for chunk in chunks]


@pytest.mark.parametrize("form", FORMS)
def test_spans_of_any_size_give_each_document_once(tmp_path, form):
    documents = drawn_documents(120)
    folder = write_tokens(tmp_path / "corpus", form, documents)
    for span_bytes in 2**30, 1001, 77:
        assert documents_in(folder, span_bytes=span_bytes) == documents
    (shard,), _ = token_shards(listed(folder))
    assert shard.is_divisible == (form not in ("mds-zstd", "mds-hashed"))


@pytest.mark.parametrize("form", FORMS)
def test_reading_goes_on_from_any_place_and_long_documents_keep_every_target(tmp_path, form):
    documents = drawn_documents(12) + drawn_documents(6, (100, 700)) + drawn_documents(12, seed=1)
    folder = write_tokens(tmp_path / "corpus", form, documents)
    pieces = documents_in(folder)
    assert joined(ids[1:] for ids in pieces) == joined(ids[1:] for ids in documents)
    assert documents_in(folder, span_bytes=301) == pieces
    (shard,), _ = token_shards(listed(folder))
    for span in spans_of(shard, 3001):
        chunks = described(shard.chunks(span, Place(), READING))
        for done, (_, _, place) in enumerate(chunks, 1):
            assert described(shard.chunks(span, place, READING)) == chunks[done:]


def test_a_file_without_end_tokens_is_cut_into_whole_windows(tmp_path):
    ids = list(range(10, 10 + 5 * BLOCK + 7))
    np.save(tmp_path / "a.npy", ids)
    expected = [ids[start : start + BLOCK + 1] for start in range(0, len(ids), BLOCK)]
    assert documents_in(tmp_path, span_bytes=500) == expected


def test_begin_tokens_rows_and_an_index_keep_documents_apart_too(tmp_path):
    np.save(tmp_path / "begun.npy", [1, 10, 11, 1, 12, END, 1, 13])
    assert documents_in(tmp_path / "begun.npy", reading_with(begin_token=1)) == [[1, 10, 11], [1, 12, END], [1, 13]]

    table = np.arange(10, 10 + 40 * 9).reshape(40, 9)
    table[0, 3] = table[0, 6:] = END  # the last two are padding
    np.save(tmp_path / "rows.npy", table)
    assert documents_in(tmp_path / "rows.npy", span_bytes=100) == [
        [10, 11, 12, END],
        [14, 15, END],
        *table[1:].tolist(),
    ]

    unended = [ids[:-1] for ids in drawn_documents(30, (2, 5)) + drawn_documents(30, (90, 120))]
    for sentences in 1, 3:  # of which some are empty
        write_megatron(tmp_path / "indexed", unended, sentences=sentences)
        assert documents_in(tmp_path / "indexed.idx", span_bytes=90) == unended


def test_a_span_reads_little_of_a_large_index(tmp_path, monkeypatch):
    write_megatron(tmp_path / "a", drawn_documents(3000), sentences=2)
    (shard,), _ = token_shards(listed(tmp_path))
    sizes = []
    monkeypatch.setattr(megatron, "read_exactly", lambda raw, size: sizes.append(size) or raw.read(size))
    middle = shard.file.size // 2
    assert list(shard.chunks(range(middle, middle + 200), Place(), READING))
    assert sum(sizes) < (tmp_path / "a.idx").stat().st_size / 50


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_short_is_named(tmp_path, form):
    folder = write_tokens(tmp_path / "corpus", form, drawn_documents(50))
    for file in folder.iterdir():
        content = file.read_bytes()
        for size in len(content) - 1, len(content) // 4 * 2 + 1, 5:
            file.write_bytes(content[:size])
            with pytest.raises((ShardFailed, Refused), match=re.escape(str(file))):
                rows_in(folder)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("form", "name", "position", "cause"),
    [
        ("mds-hashed", "shard.00000.mds", -40, "hash"),
        ("mds-zstd", "shard.00000.mds.zstd", 0, "damaged"),
        ("mds", "shard.00000.mds", 0, "samples"),
        ("mds", "shard.00000.mds", 15, "out of order"),
        ("mds", "shard.00000.mds", 4 * 17 + 8, "sample 1"),
        ("megatron", "data.idx", 0, "damaged"),
        ("megatron", "data.idx", 34 + 4 * 50 + 8 * 20 + 2, "out of order"),
        ("npy", "data.npy", 12, "damaged"),
        ("llm.c", "data.bin", 4, "header"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, form, name, position, cause):
    file = write_tokens(tmp_path / "corpus", form, drawn_documents(50)) / name
    content = bytearray(file.read_bytes())
    content[position] ^= 0x48
    file.write_bytes(content)
    with pytest.raises(ShardFailed, match=f"{re.escape(str(file))}.*{cause}"):
        rows_in(file.parent)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[1, 2], [3]], object), "array of object"),
        (np.ones(5), "array of float64"),
        (np.ones((2, 2, 2), int), "two dimensions"),
        (np.ones((3, 4), int).T, "by columns"),
    ],
)
def test_an_array_that_isnt_tokens_is_refused(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ShardFailed, match=cause):
        rows_in(tmp_path)


def test_bare_tokens_of_32_bits_arent_read_as_16(tmp_path):
    (tmp_path / "a.bin").write_bytes(as_bytes(joined(drawn_documents(20)), "<u4"))
    with pytest.raises(ShardFailed, match="more than 16 bits"):
        rows_in(tmp_path)


@pytest.mark.parametrize("form", ["mds", "mds-zstd", "megatron"])
def test_either_file_names_a_shard_and_the_other_is_named_if_missing(tmp_path, form):
    documents = drawn_documents(9)
    folder = write_tokens(tmp_path / "corpus", form, documents)
    if form == "megatron":
        for file in list(folder.iterdir()):
            file.rename(file.with_stem("data_text_document"))
    for file in list(folder.iterdir()):
        assert documents_in(file) == documents
        file.rename(tmp_path / "away")
        with pytest.raises(Refused, match=re.escape(file.name)):
            rows_in(folder)
        (tmp_path / "away").rename(file)


def test_megatrons_caches_arent_tokens(tmp_path):
    folder = write_tokens(tmp_path / "corpus", "megatron", documents := drawn_documents(9))
    np.save(folder / "data_train_indexmap_doc_idx.npy", np.arange(9))
    assert documents_in(folder) == documents


def test_llm_foundrys_tokenized_turns_train_their_replies(tmp_path):
    turns = [{"input_ids": [10, 11], "labels": [12, END]}, {"input_ids": [13], "labels": [14]}]
    write_mds(tmp_path / "turns", {"turns": "json"}, [[json.dumps(turns).encode()]])
    assert rows_in(tmp_path / "turns") == [
        {"input_ids": [10, 11, 12, END, 13, 14, END], "labels": [-100, -100, 12, END, -100, 14, END]}
    ]
    samples = [[as_bytes([10, 11]), as_bytes(labels)] for labels in ([12, END], [-100, 11])]
    write_mds(tmp_path / "older", {"input_ids": "bytes", "labels": "bytes"}, samples)
    assert rows_in(tmp_path / "older") == [
        {"input_ids": [10, 11, 12, END], "labels": [-100, -100, 12, END]},
        {"input_ids": [10, 11], "labels": [-100, 11]},
    ]


def test_pickled_tokens_are_refused(tmp_path):
    write_mds(tmp_path, {"tokens": "pkl"}, [[pickle.dumps([10, 11])]])
    with pytest.raises(ShardFailed, match=r"shard\.00000\.mds has its tokens in a pickle"):
        rows_in(tmp_path)
