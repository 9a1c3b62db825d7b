"""Environments and agents: what each episode is given, what is trained on, and what happens when one fails."""

import asyncio
import itertools
import sqlite3
import threading
from collections import Counter
from pathlib import Path

import games
import openai
import pytest
import taught
import tiny
from matrix import Session
from transformers import AutoTokenizer

import sapwood
from sapwood._data.examples import Example
from sapwood._inference.replies import Reply
from sapwood._rl.trajectory import Trajectory, Turn, sequences_of

pytestmark = pytest.mark.xdist_group("player")


def samples_of(run):
    return taught.lines_of(Path(run, "samples.jsonl"))


def first_batch(*settings):
    session = Session(*settings)
    return session, next(session.own_batches())


@pytest.mark.parametrize("kind", [{"grpo.environment": games.ENVIRONMENT}, {"grpo.agent": games.AGENT}], ids=str)
def test_an_episode_is_the_chat_that_transformers_renders_with_only_the_models_tokens_trained(game, kind):
    result = sapwood.train(game, kind, steps=1)
    tokenizer = AutoTokenizer.from_pretrained(game["model"])
    whole = [sample for sample in samples_of(result["output"]) if len(sample.get("messages", ())) == 2 * games.GUESSES]
    assert len(whole) >= 6 and result["turns"] > 2.5 and result["failed_episodes"] == 0
    for sample in whole:
        messages = [*sample["prompt"], *sample["messages"], sample["last_message"]]
        rendered = tokenizer.apply_chat_template(messages, tools=games.TOOLS, tokenize=False)
        assert tokenizer.decode(sample["prompt_ids"] + sample["completion_ids"]) == rendered.rstrip()
        assert sample["prompt"] == [{"role": "user", "content": "guess the tree"}]
        assert sample["reward"] == [message["content"] for message in messages].count("tall") / games.GUESSES
    assert result["sampler_mismatch"] < 1e-4

    session, batch = first_batch(game, kind)
    assert batch.extras["sampled"] == pytest.approx(session.runner.target_log_probs(batch), abs=1e-3)
    sequences = [sequence for example in batch.examples for sequence in example.sequences()]
    assert len(sequences) == len(batch.examples)
    # The player may garble its first call, and then no tool answers.
    assert sum("Tool:" in tokenizer.decode(tokens) for tokens, _ in sequences) >= len(whole)
    assert not any("Tool:" in tokenizer.decode(tokens[is_target]) for tokens, is_target in sequences)


def test_each_episode_has_an_instance_and_a_thread_of_its_own(game):
    instances = []

    class Database(games.Game):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # which refuses any other thread
            self.connection.execute("create table asked (tree)")
            self.is_closed = False
            instances.append(self)

        def ask(self, tree: str) -> str:
            self.connection.execute("insert into asked values (?)", [tree])
            return super().ask(tree)

        ask.__doc__ = games.Game.ask.__doc__

        def __exit__(self, *_):
            self.is_closed = True

    def asked(environments, log_metric):
        log_metric("seen", 7)
        return [
            environment.connection.execute("select count(*) from asked").fetchone()[0] for environment in environments
        ]

    def by_keyword(**kwargs):
        return [len(environment.guesses) for environment in kwargs["environments"]]

    rewards = [{asked: 10}, {by_keyword: 0}]
    result = sapwood.train(game, {"grpo.environment": Database, "grpo.rewards": rewards}, steps=1)
    played = instances[1:]  # the first is tried before the weights load
    assert len(played) == 8 and all(instance.is_closed for instance in instances)
    assert sorted(Counter(instance.secret for instance in played).values()) in ([4, 4], [8])
    assert result["reward/asked"] == result["reward/by_keyword"] == sum(len(game.guesses) for game in played) / 8
    assert result["reward"] == pytest.approx(10 * result["reward/asked"] + result["reward/Database"])
    assert result["reward/seen"] == 7


def test_rows_need_no_prompt_and_are_held_out_whole(game):
    class Silent(games.Game):
        def reset(self, secret):
            super().reset(secret)
            return "guess the tree"

    rows = [{"secret": tree, "seed": seed} for tree in games.TREES for seed in range(8)]
    data = {"train": rows, "eval": 0.25}
    result = sapwood.train(game, {"grpo.environment": Silent, "data": data}, steps=1)
    assert all(sample["prompt"][0]["content"] == "guess the tree" for sample in samples_of(result["output"]))
    assert 2 <= sapwood.eval(result["output"], {"grpo.environment": Silent})["examples"] <= 12


def test_an_episode_that_waits_holds_up_no_other(game):
    numbers = itertools.count()
    others_done = threading.Semaphore(0)

    class Blocked(games.Game):
        def reset(self, **row):
            self.number = next(numbers)
            if self.number == 1:  # until the other seven have played all their turns
                assert all(others_done.acquire(timeout=60) for _ in range(7))
            return super().reset(**row)

        def get_reward(self):
            others_done.release()
            return super().get_reward()

    assert sapwood.train(game, {"grpo.environment": Blocked}, steps=1)["retried_episodes"] == 0


def test_an_episode_that_fails_is_tried_again_or_left_out(game, tmp_path, capsys):
    expected = sapwood.train(game, {"grpo.environment": games.Game}, steps=1, output=tmp_path / "undisturbed")
    numbers = itertools.count()
    never = threading.Event()

    class Game(games.Game):
        def get_reward(self):
            number = next(numbers)
            if number == 0:
                raise ConnectionError("gone")
            if number == 1:
                never.wait(60)
            return super().get_reward()

    retried = sapwood.train(game, {"grpo.environment": Game, "grpo.timeout": "1s"}, steps=1)
    never.set()
    assert (retried["retried_episodes"], retried["failed_episodes"]) == (2, 0)
    assert samples_of(retried["output"]) == samples_of(expected["output"])

    class Picky(games.Game):
        def get_reward(self):
            return "none" if self.guesses == ["elm", "elm"] else super().get_reward()

    left_out = sapwood.train(
        game, {"grpo.environment": Picky, "batch.examples": 6}, steps=1, output=tmp_path / "uneven"
    )
    assert 0 < left_out["failed_episodes"] == 24 - len(samples_of(left_out["output"]))
    assert "failed twice, and are left out. For " in capsys.readouterr().err


def test_too_many_failures_stop_the_run_with_the_cause_and_the_last_step_is_saved(game):
    episodes = itertools.count()

    async def agent(client, row):
        if next(episodes) >= 8:
            raise KeyError("port")
        return await games.agent(client, row)

    cause = r"8 of the 8 episodes of step 2 failed twice. For .*, line \d+: The agent agent failed: KeyError: 'port' \("
    with pytest.raises(sapwood.SapwoodError, match=cause + r".*\nStep 1 is saved"):
        sapwood.train(game, {"grpo.agent": agent})


def test_an_agent_that_rewrites_its_history_trains_each_turn_in_its_own_context(game):
    seen = []

    async def forgetful(client, row):
        async def ask(text):
            messages = [{"role": "user", "content": text}]
            return await client.chat.completions.create(
                model="any", messages=messages, max_tokens=4, extra_body={"return_token_ids": True}
            )

        responses = [await ask("oak"), *await asyncio.gather(ask("oak ash"), ask("oak elm"))]
        seen.append(sorted((r.prompt_token_ids, r.choices[0].token_ids) for r in responses))
        return len(seen)

    session, batch = first_batch(game, {"grpo.agent": forgetful, "sampling.temperature": 2})
    trained = [
        sorted((tokens[~is_target].tolist(), tokens[is_target].tolist()) for tokens, is_target in example.sequences())
        for example in batch.examples
    ]
    assert sorted(trained) == sorted(seen)
    assert batch.extras["sampled"] == pytest.approx(session.runner.target_log_probs(batch), abs=1e-3)
    (forest,) = session.forward_backward(batch).forests
    assert len(forest) < batch.tokens / 2


def test_an_agents_key_works_only_during_its_episode(game):
    keys = []

    async def agent(client, row):
        chunks = await client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "oak"}], max_tokens=2, stream=True
        )
        assert [chunk async for chunk in chunks][-1].choices[0].finish_reason
        assert client.base_url.host == "127.0.0.1"
        for key in "guess", *keys[:1] * (len(keys) >= 8):
            with pytest.raises(openai.AuthenticationError):
                await client.with_options(api_key=key).models.list()
        keys.append(client.api_key)
        return len(keys)

    assert sapwood.train(game, {"grpo.agent": agent})["retried_episodes"] == 0
    assert len(set(keys)) == 16


def test_turns_join_where_one_goes_on_from_another_in_any_order():
    def turn(context, tokens):
        return Turn(context, Reply(tokens=tokens, log_probs=[-token for token in tokens]))

    turns = [turn([1], [2]), turn([1, 2, 3], [4]), turn([1, 2, 5], [6]), turn([1, 2, 3, 4, 7], [8])]
    for order in itertools.permutations(turns):
        trajectory = Trajectory(0, 0, sequences=sequences_of(order))
        assert Trajectory.from_json(trajectory.as_json()) == trajectory
        example = trajectory.example(Example.of_turn([1], []))
        sequences = [(tokens.tolist(), tokens[is_target].tolist()) for tokens, is_target in example.sequences()]
        assert sequences == [([1, 2, 3, 4, 7, 8], [2, 4, 8]), ([1, 2, 5, 6], [6])]
        assert trajectory.log_probs == [-2, -4, -8, -6]


class NoReset:
    pass


class NoReward:
    def reset(self):
        return "oak"


class NeedsAColumn(games.Game):
    def reset(self, level):
        pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"grpo.environment": NoReset}, "has no reset method"),
        ({"grpo.environment": NoReward}, "has no get_reward. Add one, or set grpo.rewards"),
        ({"grpo.environment": NeedsAColumn}, r"can't start on .*, line \d+: TypeError: .*'level'"),
        ({"grpo.agent": lambda client, row: 1}, "isn't async"),
        ({"grpo.agent": games.AGENT, "grpo.environment": games.ENVIRONMENT}, "an agent runs its own"),
        ({}, "needs rewards, an environment or an agent"),
    ],
)
def test_code_that_can_not_work_is_refused_before_the_weights_load(game, settings, cause, monkeypatch):
    monkeypatch.setattr("sapwood._setup.trainer.ModelRunner", None)
    with pytest.raises(sapwood.Refused, match=cause):
        sapwood.train(game, settings)


def test_flat_groups_are_refilled_from_further_prompts(job):
    rows = [{"prompt": word, "is_flat": index % 2} for index, word in enumerate(tiny.WORDS)]

    def reward(completion_ids, is_flat):
        return [0 if flat else sum(ids) for ids, flat in zip(completion_ids, is_flat, strict=True)]

    settings = {"grpo": {"rewards": [reward], "group_size": 2, "refill": True}, "sampling.max_new_tokens": 3}
    result = sapwood.train(job, settings, {"data.train": rows, "data.shuffle": False, "log.samples": "all"})
    tokenizer = tiny.tokenizer()
    for entry in tiny.metrics(result["output"], "reward"):
        samples = [sample for sample in samples_of(result["output"]) if sample["step"] == entry["step"]]
        words = [tokenizer.decode(sample["prompt_ids"]).split()[1].partition("<")[0] for sample in samples[::2]]
        assert (len(samples), entry["flat_groups"]) == (8, 0.5) and entry["refilled_groups"] >= 2
        assert words[:2] == tiny.WORDS[4 * entry["step"] - 4 :: 2][:2]  # the step's own prompts don't move
        assert all(
            (sample["reward"] == 0) == tiny.WORDS.index(words[index // 2]) % 2 for index, sample in enumerate(samples)
        )
    assert sum(sample["reward"] == 0 for sample in samples_of(result["output"])) < 6
