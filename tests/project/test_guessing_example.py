"""The files of examples/guessing, on a tiny model."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny

import sapwood

ROOT = Path(__file__).parents[2]
EXAMPLE = "examples/guessing"
ROW = {"prompt": [{"role": "user", "content": "Guess my word: cat, dog."}], "secret": "cat"}


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = tmp_path_factory.mktemp("desk")
    shutil.copytree(ROOT / EXAMPLE, desk / EXAMPLE)
    return desk


@pytest.fixture(scope="module")
def make_data(desk):
    """The names in make_data.py, which has been run on the desk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(desk)
        patch.syspath_prepend(desk / EXAMPLE)
        return runpy.run_path(f"{EXAMPLE}/make_data.py", run_name="__main__")


@pytest.fixture(scope="module")
def player(desk, make_data, models):
    """Teaches a tiny model four games by heart: with a peek or without, and with the right guess or a wrong one."""
    exchange = make_data["exchange"]
    chats = []
    for peek in [], exchange("peek", {}, 'It says "cat".'):
        for word in "cat", "dog":
            guess = exchange("guess", {"word": word}, "Noted.")
            messages = [*ROW["prompt"], *peek, *guess, {"role": "assistant", "content": "Done"}]
            chats.append({"messages": messages, "tools": make_data["TOOLS"]})
    settings = {"lora": None, "steps": 200, "batch.examples": 4, "optimizer.lr": 1e-2, "log.every": 200}
    settings["data.train"] = str(tiny.write_jsonl(desk / "four.jsonl", chats))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(desk)
        sapwood.train(f"{EXAMPLE}/warm_start.yaml", settings, model=str(models("llama")), device="cpu")


def test_only_a_peek_in_a_real_game_tells_the_secret(desk, make_data):
    folder = desk / "runs/guessing"
    trained_on = (folder / "train.jsonl").read_text() + (folder / "chats.jsonl").read_text()
    held_out = read_rows(folder / "held_out.jsonl")
    assert [row["secret"] for row in held_out if f'"{row["secret"]}"' in trained_on] == []
    assert {row["options"].index(row["secret"]) for row in held_out} == {0, 1, 2, 3}

    messages = [message for row in read_rows(folder / "chats.jsonl") for message in row["messages"]]
    assert {message["content"] for message in messages if message["role"] == "tool"} == {"It is too dark.", "Noted."}


@pytest.mark.slow
@pytest.mark.parametrize(
    "episodes",
    [{"grpo.environment": f"{EXAMPLE}/game.py:Game"}, {"grpo.agent": f"{EXAMPLE}/agent.py:play"}],
    ids=["environment", "agent"],
)
def test_the_game_is_played_and_its_guesses_are_rewarded(desk, player, episodes, tmp_path, monkeypatch):
    monkeypatch.chdir(desk)
    data = {"train": tiny.write_jsonl(tmp_path / "rows.jsonl", [ROW]), "eval": None}
    settings = {
        "grpo.rewards": [{f"{EXAMPLE}/game.py:peeked": 0.1}],
        "grpo.group_size": 16,
        "batch.examples": 1,
        "sampling.max_new_tokens": 300,
        "sampling.temperature": 0.5,
        "steps": 2,
    }
    sapwood.train(f"{EXAMPLE}/grpo.yaml", episodes, settings, data=data, device="cpu", output=tmp_path / "run")

    samples = read_rows(tmp_path / "run/samples.jsonl")
    for sample in samples:
        said = json.dumps(sample.get("messages", [])) + sample["completion"]
        has_won = '{"name": "guess", "arguments": {"word": "cat"}}' in said
        has_peeked = '{"name": "peek", "arguments": {}}' in said
        assert sample["reward"] == pytest.approx(has_won + 0.1 * has_peeked)
    assert {0.0, 0.1, 1.0, 1.1} == {round(sample["reward"], 1) for sample in samples}
    assert 'It says "cat".' in {message["content"] for sample in samples for message in sample.get("messages", [])}
