"""What users' rewards, losses and callbacks can do to a run, and what a run notices of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import matrix
import methods
import prepared
import pytest
import tiny

import sapwood
from sapwood._data.store import originals
from sapwood._rl.episode_loop import EpisodeLoop
from sapwood._rl.user_calls import UsersCalls
from sapwood._setup.users_code import rollout_setup

ROWS = [{"prompt": word, "answer": "ash", "weight": 1, "note": "a"} for word in tiny.WORDS]
REWARD = "def reward(completion_ids, answer):\n    return [ids[0] % {} for ids in completion_ids]\n"


@pytest.fixture
def grpo(job):
    settings = {"data.train": ROWS, "data.ignore": "weight", "sampling.max_new_tokens": 3, "steps": 2}
    return job | settings | {"grpo": {"rewards": methods.EVEN, "group_size": 3}}


def changed(**columns):
    return {"data.train": [ROWS[0] | columns, *ROWS[1:]], "steps": 3}


def test_a_run_doesnt_resume_across_changed_answers_and_names_changed_code(grpo, tmp_path, capsys):
    (file := tmp_path / "own.py").write_text(REWARD.format(2))
    grpo |= {"grpo.rewards": f"{file}:reward"}
    sapwood.train(grpo)
    with pytest.raises(sapwood.Refused, match="the answers and other columns"):
        sapwood.train(grpo, changed(answer="elm"))
    sapwood.train(grpo, changed(note="unread"))
    assert "has changed" not in capsys.readouterr().err
    file.write_text(REWARD.format(10))
    sapwood.train(grpo, steps=4)
    assert "the code of reward has changed" in capsys.readouterr().err
    record = json.loads(Path(grpo["output"], "run.json").read_text())
    assert record["code_changes"] == [{"function": "reward", "from_step": 4}]


def test_a_run_doesnt_resume_across_a_changed_reward_model(job, grpo, tmp_path):
    judge = job | {"head": "reward", "data.train": tiny.pairs(8), "output": tmp_path / "judge"}
    grpo |= {"grpo.rewards": sapwood.train(judge)["model"]}
    sapwood.train(grpo)
    sapwood.train(judge, steps=4)
    with pytest.raises(sapwood.Refused, match="a reward model"):
        sapwood.train(grpo, steps=3)


def test_a_loss_doesnt_resume_across_changed_weights(job):
    job |= {"data.train": ROWS, "loss": f"{methods.REWARDS.with_name('losses.py')}:weighted", "steps": 2}
    sapwood.train(job)
    with pytest.raises(sapwood.Refused, match="the answers and other columns"):
        sapwood.train(job, changed(weight=5))
    assert sapwood.train(job, changed(note="unread"))["step"] == 3


@pytest.mark.parametrize(("score", "beta"), [(1.0, 0), (None, 0), (0.0, 0.1)])
def test_a_run_whose_rewards_teach_nothing_fails(grpo, score, beta):
    grpo |= {"grpo.rewards": lambda completions: [score] * len(completions), "grpo.beta": beta}
    for _ in range(2):
        with pytest.raises(sapwood.SapwoodError, match="rewards were all equal or None") as failure:
            sapwood.train(grpo)
        assert failure.value.exit_status == 1 and not Path(grpo["output"], "model").exists()


def leaves_in_step_two(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        sys.exit(0)
    return [ids[0] % 2 for ids in completion_ids]


@pytest.mark.parametrize(
    "settings",
    [
        {"grpo.rewards": leaves_in_step_two},
        {"callbacks": lambda: sys.exit(0)},
        {"data.transform": lambda row: sys.exit(0)},
        {"grpo": None, "loss": lambda log_probs: sys.exit(0)},
    ],
    ids=["reward", "callback", "transform", "loss"],
)
def test_sys_exit_in_a_users_function_is_a_failure(grpo, settings):
    with pytest.raises(BaseException, match="SystemExit") as failure:
        sapwood.train(grpo, settings)
    assert isinstance(failure.value, sapwood.SapwoodError)


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        (lambda completions: dict.fromkeys(range(len(completions)), 1.0), "not a number or None for each"),
        (lambda completions: set(range(len(completions))), "not a number or None for each"),
        (lambda completions: [10**400] * len(completions), "too large"),
        (lambda completions: [1e200] * len(completions), r"gave 1e\+200"),
    ],
    ids=["dict", "set", "10**400", "1e200"],
)
def test_a_reward_that_gives_no_scores_is_refused(grpo, reward, said):
    with pytest.raises(sapwood.Refused, match=said):
        sapwood.train(grpo, {"grpo.rewards": reward})


def test_finding_the_rows_takes_work_in_proportion_to_their_number(grpo, monkeypatch):

    compared = []

    class Line(int):
        def __hash__(self):
            compared.append(self)
            return super().__hash__()

    rows = [{"prompt": f"oak {number}"} for number in range(400)]
    dataset = prepared.data(grpo, {"data.train": rows}).whole[0]
    read = originals.Recipe.rows
    monkeypatch.setattr(originals.Recipe, "rows", lambda recipe: ((Line(line), row) for line, row in read(recipe)))
    assert len(originals.all_originals([dataset])) == 400
    assert len(compared) < 20 * 400


def test_no_more_of_a_tools_result_is_tokenized_than_could_fit(grpo):

    def dump() -> str:
        """Gives all that there is."""
        return "oak " * 2_000_000

    setup = rollout_setup(matrix.set_up(grpo, {"grpo.tools": dump, "data.chat_template": "basic"}))
    loop = EpisodeLoop()
    running = loop.start(setup.rollouts.episodes.tools.run([{"name": "dump", "arguments": {}}], {}, {}, UsersCalls(60)))
    loop.run_until_done([running])
    _, tokens = running.result
    assert grpo["sampling.max_new_tokens"] < len(tokens) < 1000


@pytest.mark.slow
def test_the_command_line_finds_a_function_that_python_was_given_from_a_file_beside_it(job, tmp_path):
    (tmp_path / "sql.py").write_text("def short(completions):\n    return [len(text) < 99 for text in completions]\n")
    settings = job | {"data.eval": 0.2, "eval.max_new_tokens": 2}
    script = f"import sapwood, sql; sapwood.train({settings!r}, eval={{'metrics': [sql.short]}})"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    sapwood_command = [sys.executable, "-P", "-m", "sapwood", "eval", job["output"], "--json"]
    for folder, more in (tmp_path, "eval.metrics=sql:short"), (os.sep, "--trust-code"):
        done = subprocess.run([*sapwood_command, more], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0 and json.loads(done.stdout)["short"] == 1, done.stderr
