"""Token shards train as their text would, streamed or stored, and the wrong tokenizer is refused."""

import os
import pickle

import numpy as np
import pytest
from corpora import Streamed, content, documents, write
from token_files import END, as_bytes, drawn_documents, joined, write_mds, write_tokens

import sapwood
from sapwood._data.stream import lanes
from sapwood._errors import ShardFailed


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(lanes, "_WINDOW_BYTES", range(2**14, 2**22))


@pytest.fixture
def usual(model):
    return {"model": str(model), "batch.examples": 50, "data.max_length": 64}


def ids_of(examples):
    return [example.sequences()[0][0].tolist() for example in examples]


def stored(settings, source):
    data = Streamed(settings, {"data.train": str(source), "data.stream": False}).data
    return joined(data.whole[0].in_order(100))


@pytest.mark.parametrize("form", ["mds-zstd", "megatron", "llm.c"])
def test_tokens_give_the_examples_of_their_text(usual, tmp_path, form):
    texts = documents(40)
    text_file = write(tmp_path / "text.jsonl", texts)
    tokenizer = Streamed(usual, {"data.train": str(text_file)}).tokenizer
    assert tokenizer.end == END
    folder = write_tokens(tmp_path / "tokens", form, [[*tokenizer.encode(text), END] for text in texts])
    usual["data.max_length"] = 16
    expected = [example.content for example in stored(usual, text_file)]
    assert len(expected) > 2 * len(texts)
    assert [example.content for example in stored(usual, folder)] == expected
    shown = sapwood.data(usual | {"data.train": str(folder), "data.max_length": 512}, show=2)["shown"]
    assert [example["sequences"] for example in shown] == [[f"{text}<|im_end|>"] for text in texts[:2]]


@pytest.mark.parametrize("form", ["mds", "mds-hashed", "megatron-sentences", "npy"])
def test_a_pass_has_every_document_that_isnt_held_out_and_resumes(usual, tmp_path, form):
    drawn = drawn_documents(900)
    settings = {"data.train": str(write_tokens(tmp_path / "corpus", form, drawn)), "data.eval": "2%", "steps": 18}
    streamed = Streamed(usual, settings)
    held_out = ids_of(joined(streamed.data.evals["eval"].in_order(100)))
    assert len(held_out) == pytest.approx(18, rel=0.6)
    steps = list(streamed.steps())
    trained = ids_of(joined(batch.examples for batch, _ in steps))
    assert sorted(trained[: 900 - len(held_out)] + held_out) == sorted(drawn)
    assert [content(batch) for batch, _ in streamed.steps(2, steps[8][1])] == [content(batch) for batch, _ in steps[9:]]
    assert streamed.data.stream.steps_in(1, examples=10, tokens=None) == pytest.approx(88, rel=0.2)
    if form != "mds-hashed":  # which is read from its start
        assert {drawn.index(ids) // 300 for ids in trained[:50]} == {0, 1, 2}


def test_a_file_without_end_tokens_has_each_token_as_a_target_once_and_is_remarked_on(usual, tmp_path, capsys):
    ids = np.random.default_rng(0).integers(10, 250, 63 * 1000 + 1)
    np.save(tmp_path / "a.npy", ids)
    streamed = Streamed(usual, {"data.train": str(tmp_path / "a.npy"), "steps": 20})
    assert "none are kept apart" in " ".join(capsys.readouterr().err.split())
    windows = ids_of(joined(batch.examples for batch, _ in streamed.steps()))
    assert sorted(windows) == sorted(ids[start : start + 64].tolist() for start in range(0, 63 * 1000, 63))


@pytest.mark.parametrize("stranger", [50256, -1])
def test_an_id_beyond_the_vocabulary_is_never_skipped(usual, tmp_path, stranger):
    drawn = drawn_documents(900)
    drawn[-1][1] = stranger
    folder = write_tokens(tmp_path / "corpus", "npy", drawn)
    usual |= {"data.bad_rows": "skip", "steps": 20}
    cause = rf"data\.npy.* has the id {stranger},.*another tokenizer"
    with pytest.raises(sapwood.Refused, match=cause):
        stored(usual, folder)
    streamed = Streamed(usual, {"data.train": str(folder)})  # whose sample doesn't reach that far
    with pytest.raises(ShardFailed, match=cause):
        list(streamed.steps())


def test_megatrons_prefix_and_llm_foundrys_splits_name_shards(usual, tmp_path):
    drawn = drawn_documents(30)
    assert ids_of(stored(usual, write_tokens(tmp_path / "megatron", "megatron", drawn) / "data")) == drawn
    write_tokens(tmp_path / "c4/train", "mds", drawn[:20])
    write_tokens(tmp_path / "c4/val", "mds-zstd", drawn[20:])
    assert ids_of(stored(usual, tmp_path / "c4")) == drawn[:20]
    (tmp_path / "c4/train/shard.00000.mds").unlink()
    with pytest.raises(sapwood.Refused, match=r"can't be found, such as .*shard\.00000\.mds"):
        stored(usual, tmp_path / "c4/train")


class MakesAFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("encodings", [{"text": "str"}, {"tokens": "bytes"}])
def test_a_pickle_is_never_loaded(usual, tmp_path, encodings):
    cell = b"oak and ash" if "text" in encodings else as_bytes([10, 11, END])
    pickled = pickle.dumps(MakesAFolder(tmp_path / "loaded"))
    usual["data.train"] = str(write_mds(tmp_path / "beside", encodings | {"extra": "pkl"}, [[cell, pickled]]))
    assert sapwood.data(usual)["unused"] == {"extra": 1}
    with pytest.raises(sapwood.Refused, match='"extra" is a pickle'):
        sapwood.data(usual | {"data.text": "extra"})
    assert not (tmp_path / "loaded").exists()


def test_a_mask_beside_tokens_isnt_passed_over(usual, tmp_path):
    samples = [[as_bytes([10, 11, END]), b"[0, 1, 1]"]]
    usual["data.train"] = str(write_mds(tmp_path / "corpus", {"tokens": "bytes", "loss_mask": "json"}, samples))
    with pytest.raises(sapwood.Refused, match=r"data\.ignore=loss_mask"):
        sapwood.data(usual)
    assert sapwood.data(usual | {"data.ignore": "loss_mask"})["target_tokens"] == 2
