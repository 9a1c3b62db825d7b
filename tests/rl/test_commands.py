"""The commands that use a run of episodes: `eval`, `predict`, `chat`, the report, `data`, `plan` and `verify`."""

import json
import re
import signal
from dataclasses import replace
from pathlib import Path

import games
import methods
import pytest
import taught
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood
from sapwood._evaluation import comparison
from sapwood._rl.trajectory import SampledTokens
from sapwood._training.runner import ModelRunner

pytestmark = pytest.mark.xdist_group("player")
ROWS = games.ROWS[:3]
KINDS = [{"grpo.environment": games.ENVIRONMENT}, {"grpo.agent": games.AGENT}]


@pytest.fixture(scope="module")
def run(player, tmp_path_factory):
    settings = games.settings(player, tmp_path_factory.mktemp("played"))
    return sapwood.train(settings, KINDS[0], {"sampling.temperature": "auto"}, steps=1)["output"]


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "some.jsonl", ROWS)


def reward_of(messages):
    return [message["content"] for message in messages].count("tall") / games.GUESSES


def test_predict_plays_the_episodes_that_transformers_would_and_eval_does(run, rows, tmp_path):
    sapwood.predict(run, input=rows, to=tmp_path / "out.jsonl", trust_code=True)
    predicted = taught.lines_of(tmp_path / "out.jsonl")
    assert [row["reward"] for row in predicted] == [reward_of(row["messages"]) for row in predicted]
    assert len({row["reward"] for row in predicted}) > 1

    tokenizer = AutoTokenizer.from_pretrained(Path(run, "model"))
    model = AutoModelForCausalLM.from_pretrained(Path(run, "model"))
    *earlier, last = predicted[0]["messages"]
    prompt = tokenizer.apply_chat_template(earlier, tools=games.TOOLS, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(tokens, skip_special_tokens=True).strip() == last["content"] == predicted[0]["reply"]

    sapwood.eval(run, {"data.eval": str(rows)}, predictions=tmp_path / "eval.jsonl", trust_code=True)
    for line, row in zip(taught.lines_of(tmp_path / "eval.jsonl"), predicted, strict=True):
        assert (line["messages"], line["rewards"]) == (row["messages"], {"Game": row["reward"]})
    assert sapwood.load(run, trust_code=True).predict(ROWS) == predicted


def test_code_that_only_the_run_names_is_not_run_without_trust(run, monkeypatch, capsys):
    monkeypatch.setattr("sapwood._rl.tools.load_function", pytest.fail)
    monkeypatch.setattr("sapwood._rl.environments.load_function", pytest.fail)
    (row,) = sapwood.load(run, "sampling.max_new_tokens=4").predict(ROWS[:1])
    assert "messages" not in row and capsys.readouterr().err.count("add --trust-code") == 1
    sapwood.chat(run, "sampling.max_new_tokens=4", prompt="guess the tree")
    assert capsys.readouterr().err.count("add --trust-code") == 1


def test_plain_tools_run_only_if_asked(game):
    settings = game | {"lora": None, "grpo.tools": f"{methods.REWARDS}:fell", "grpo.rewards": methods.EVEN}
    settings |= {"sampling.max_new_tokens": 4}
    assert "messages" not in sapwood.load(settings).predict(["oak"])[0]
    assert sapwood.load(settings, trust_code=True).predict(["oak"])[0]["messages"][0]["content"] == "oak"


class Picky(games.Game):
    def get_reward(self):
        return {"oak": 1, "ash": 2}[self.secret]


def test_episodes_that_fail_keep_their_places(run, rows, tmp_path):
    picky = {"grpo.environment": Picky}
    scores = sapwood.eval(run, picky, {"data.eval": str(rows)}, predictions=tmp_path / "eval.jsonl", against="base")
    assert (scores["reward"], scores["failed_episodes"]) == (1.5, 1)
    for lines in taught.lines_of(tmp_path / "eval.jsonl"), sapwood.load(run, picky).predict(ROWS):
        assert [line["reward"] for line in lines] == [1, 2, None] and "KeyError: 'elm'" in lines[2]["error"]


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_agree_only_if_every_turn_does(run, rows, kind, monkeypatch):
    settings = {"grpo.environment": None, "data.eval": str(rows)} | kind
    outcomes = []
    monkeypatch.setattr(comparison, "are_equal", lambda first, _: outcomes.append(first) or True)
    sapwood.eval(run, settings, against="base", trust_code=True)
    monkeypatch.undo()
    episode = outcomes[0]
    assert len(episode.earlier_turns) > 1 and comparison.are_equal(episode, episode)
    assert not comparison.are_equal(episode, replace(episode, earlier_turns=episode.earlier_turns[1:]))


def test_an_interrupted_predict_goes_on(run, tmp_path):
    played = []

    class Game(games.Game):
        def get_reward(self):
            played.append(self.secret)
            if len(played) == 5:
                signal.raise_signal(signal.SIGTERM)
            return super().get_reward()

    settings = {"grpo.environment": Game, "sampling": {"batch": 1, "temperature": 1}}
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", games.ROWS[:6])
    with pytest.raises(sapwood.Stopped, match="after 4 rows"):
        sapwood.predict(run, settings, input=rows, to=tmp_path / "resumed.jsonl")
    before = len(played)
    sapwood.predict(run, settings, input=rows, to=tmp_path / "resumed.jsonl")
    assert len(played) == before + 2
    sapwood.predict(run, settings, input=rows, to=tmp_path / "unbroken.jsonl")
    assert (tmp_path / "resumed.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()


@pytest.mark.parametrize("kind", KINDS, ids=["environment", "agent"])
def test_chat_shows_each_turn(game, kind, monkeypatch, capsys):
    typed = iter(["guess the ", json.dumps(ROWS[0])])

    def type_in(_):
        for line in typed:
            return line
        raise EOFError

    monkeypatch.setattr("builtins.input", type_in)
    assert sapwood.chat(game, kind, {"lora": None, "sampling.temperature": 0}) == "root"
    printed = capsys.readouterr()
    turns = r'User: guess the tree\n(Assistant: ask\({"tree": "\w+"}\)\nTool.*: (tall|old)\n){2}Assistant: root\n'
    assert re.fullmatch(turns + f"Reward: {printed.out.count('tall') / 2:g}\n", printed.out)
    assert "'secret'" in printed.err  # which the first line lacked


def test_the_report_shows_each_turn_and_it_and_the_proof_say_what_they_leave_out(run, tmp_path):
    page = sapwood.report(run, to=tmp_path / "report.html").read_text()
    samples = [sample for sample in taught.lines_of(Path(run, "samples.jsonl")) if sample["group"] == 0]
    roles = [message["role"] for sample in samples for message in (*sample["messages"], sample["last_message"])]
    assert re.findall(r'class="turn (\w+)"', page) == roles and "tool" in roles
    assert ">guess the tree<" in page and "a report plays no episodes" in page
    exported = sapwood.export(run, "export.dtype=fp16", to=tmp_path / "exported")
    assert "a proof plays no episodes" in exported.proof["verdict"]


def test_rows_that_differ_in_any_column_are_neither_duplicates_nor_leaks(game, tmp_path, capsys):
    class Task(games.Game):
        def reset(self, task_id):
            return super().reset(games.TREES[task_id % 3])

    def on_one_line(name, numbers):
        (tmp_path / name).write_text(json.dumps([{"prompt": "guess the ", "task_id": number} for number in numbers]))
        return str(tmp_path / name)

    game |= {"grpo.environment": Task, "data.train": on_one_line("train.json", [0, 1, 2, 2])}
    summary = sapwood.data(game, {"data.eval": on_one_line("eval.json", [2, 3, 4])}, show=3)
    assert (summary["duplicates"], summary["eval_overlap"], summary["unused"]) == (1, 1, {})
    assert [shown["row"]["task_id"] for shown in summary["shown"]] == [0, 1, 2]

    run = sapwood.train(game, {"batch.examples": 4}, steps=1)["output"]
    sapwood.eval(run, {"grpo.environment": Task, "data.eval": str(tmp_path / "eval.json")})
    assert "trained on 1 of these 3 examples" in capsys.readouterr().err


def test_a_table_needs_no_prompt_and_a_template_does_not_decide_what_is_held_out(game, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("secret,kind\n" + "".join(f"{word},tree\n" for word in ("text", "query", *tiny.WORDS)))
    game |= {"grpo.environment": games.ENVIRONMENT, "data.train": str(table)}
    assert sapwood.data(game, show=1)["shown"][0]["row"] == {"secret": "text", "kind": "tree"}
    held_out = [sapwood.data(game, {"data.eval": 0.4}, more)["eval_examples"] for more in ({}, "data.prompt=a {kind}")]
    assert held_out[0] == held_out[1]


@pytest.fixture
def large(game):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    game |= KINDS[0] | {"device": "auto"}
    return game | {"init": "random", "model_config": sizes | {"head_dim": 128}, "precision": "bf16"}


def test_the_plan_counts_an_engine_for_each_step_in_flight(large):
    large |= {"lora": None, "parallel.devices": 8, "memory": {"offload": "none", "mlp_chunk": "none"}}
    plan = sapwood.plan(large, "grpo.staleness=2", gpu="H100")
    sampling = plan["sampling"]
    assert plan["fits"] and sampling["weight_bytes"] == pytest.approx(2 * plan["parameters"], rel=0.01)
    cache = sampling["bytes"] - sampling["unused_bytes"]
    parts = plan["memory_bytes"]
    in_step = sum(parts.values()) + 2 * cache  # the step's own engine has finished, and may be kept as a spare
    between_steps = parts["weights"] + parts["optimizer"] + parts["reserve"] + 3 * cache
    assert plan["peak_memory_bytes"] == pytest.approx(max(in_step, between_steps) + 3 * sampling["weight_bytes"])

    too_many = sapwood.plan(large, "grpo.staleness=8", gpu="H100")
    assert not too_many["fits"] and any(
        re.fullmatch(r"\['grpo.staleness=[2-4]'\]", str(change)) for change in too_many["suggestions"]
    )


def test_the_peak_counts_the_cache_that_episodes_fill_and_not_all_that_it_may_take(large):
    large |= {"batch.micro_tokens": 1024, "model_config": large["model_config"] | {"max_position_embeddings": 2**16}}
    short, long = (sapwood.plan(large, f"data.max_length={length}", gpu="H100") for length in (4096, 2**16))
    assert long["sampling"]["bytes"] > 2 * short["sampling"]["bytes"]
    assert long["peak_memory_bytes"] == short["peak_memory_bytes"]


def test_the_plan_counts_the_time_of_turns_and_refills_and_says_what_it_assumes(large):
    def sampling_seconds(plan):
        return plan["seconds"][0] * plan["sampling"]["time_share"]

    plan = sapwood.plan(large, gpu="H100")
    assumed = {entry["name"]: entry["tokens"] for entry in plan["assumed"]}
    assert assumed == {"what reset adds": 256, "turns and results": 300}
    assert f"{plan['sampling']['time_share']:.0%} is sampling" in plan["time_assumption"]
    # Each of the 300 tokens of two steps reads the weights once, at an H100's 3.35 TB/s.
    assert 0.8 < sampling_seconds(plan) / (2 * 300 * 2 * plan["parameters"] / 3.35e12) < 1.5
    refilled = sapwood.plan(large, "grpo.refill=true", gpu="H100")
    assert sampling_seconds(refilled) == pytest.approx(2 * sampling_seconds(plan))
    agent = sapwood.plan(large, {"grpo.environment": None} | KINDS[1], gpu="H100")
    assert sampling_seconds(agent) == pytest.approx(3 * sampling_seconds(plan), rel=0.1)


def test_the_plan_leaves_a_servers_sampling_out(game):
    served = {"grpo": {"staleness": 2, "server": "http://127.0.0.1:8000"}, "data.eval": 0.3, "sampling.temperature": 1}
    plan = sapwood.plan(game | KINDS[0], served, device="auto", precision="bf16", gpu="H100")
    assert (plan["sampling"]["engines"], plan["sampling"]["time_share"]) == (1, 0)
    assert "without the sampling" in plan["time_assumption"]


def tools_tokens_as_targets(monkeypatch):
    """The training side takes one token of each episode's context for a target, in place of one of the model's."""
    forward_backward = ModelRunner.forward_backward

    def shifted(example):
        ((tokens, is_target),) = example.sequences()
        targets = is_target.nonzero()[0].tolist()
        in_a_result = next(index for index in range(targets[0], len(tokens)) if not is_target[index])
        return replace(example, packed=example.of_sequences([(tokens, [*targets[1:], in_a_result])], ()).packed)

    def faulty(runner, objective, batch):
        return forward_backward(runner, objective, replace(batch, examples=list(map(shifted, batch.examples))))

    monkeypatch.setattr(ModelRunner, "forward_backward", faulty)


def another_context(monkeypatch):
    """Both sides train in a context that the model didn't have."""
    append = SampledTokens.append

    def faulty(sequence, turn):
        append(sequence, turn)
        sequence.tokens[len(turn.context) - 2] = 7

    monkeypatch.setattr(SampledTokens, "append", faulty)


def another_truncation(monkeypatch):
    monkeypatch.setattr("sapwood._kernels.logprobs.MAX_IMPORTANCE_RATIO", 4.0)


@pytest.mark.parametrize("plant", [None, tools_tokens_as_targets, another_context, another_truncation])
def test_verify_checks_real_episodes(game, plant, monkeypatch, capsys):
    if plant:
        plant(monkeypatch)
    result = sapwood.verify(game, KINDS[0], {"grpo": {"staleness": 1, "beta": 0.5}, "batch.examples": 3})
    assert result["ok"] == (plant is None), result
    assert re.search(r"6 episodes, with 1[5-8] turns", capsys.readouterr().err)


@pytest.mark.slow
def test_two_ranks_with_steps_in_flight_resume_to_the_same_bits_and_play_as_one_does(game, tmp_path):
    stop = tmp_path / "stop.py"
    stop.write_text(
        "import signal\n"
        "def once(event, step):\n"
        "    if (event, step) == ('step', 2):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
    )
    game |= KINDS[0] | {"grpo.staleness": 1, "grpo.refill": True, "lora": None, "optimizer.lr": 1e-4, "steps": 4}
    alone = sapwood.train(game, output=tmp_path / "alone")
    game |= {"parallel.devices": 2}
    undisturbed = sapwood.train(game, output=tmp_path / "undisturbed")
    with pytest.raises(sapwood.Stopped):
        sapwood.train(game, callbacks=f"{stop}:once")
    resumed = sapwood.train(game)
    for file in "samples.jsonl", "model/model.safetensors":
        assert Path(resumed["output"], file).read_bytes() == Path(undisturbed["output"], file).read_bytes()
    assert Path(resumed["output"], "samples.jsonl").read_text() == Path(alone["output"], "samples.jsonl").read_text()
    assert resumed["sampler_mismatch"] == pytest.approx(alone["sampler_mismatch"], rel=0.01)
