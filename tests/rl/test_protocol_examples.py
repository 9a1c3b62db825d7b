"""The OpenEnv and MCP examples take a step through their real clients and servers, on scripted turns.

Each trains in a process of its own, as a user's would, which this file is also the script of.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

import sapwood
from bench.scripted import sapwood_following

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("player")]

ROOT = Path(__file__).parents[2]
PEEK = {"name": "peek", "arguments": {}}
OAK = {"name": "guess", "arguments": {"word": "oak"}}
ASH = {"name": "guess", "arguments": {"word": "ash"}}
CALLS = [[PEEK, OAK], [ASH], [OAK, ASH], []]  # of each group's episodes


def train(settings):
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])

    def turn(message):
        """Returns the tokens of a message, as the model's own template writes them."""
        question = [{"role": "user", "content": "oak"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        chat = tokenizer.apply_chat_template([*question, {"role": "assistant"} | message], tokenize=False)
        return tokenizer.encode(chat.removeprefix(prompt).rstrip())

    group = [
        [*(turn({"tool_calls": [{"type": "function", "function": call}]}) for call in calls), turn({"content": "root"})]
        for calls in CALLS
    ]
    with sapwood_following([group * 2], group_size=len(group)):
        sapwood.train(settings, {"data.shuffle": False, "steps": 1})
    print(json.dumps([child.pid for child in psutil.Process().children()]))


def assert_plays(python, example, game, **variables):
    """Returns the ids of the processes that the run had started."""
    settings = game | {"grpo.environment": f"{ROOT}/examples/{example}/environment.py:Game"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "src")])
    command = [python, __file__, json.dumps(settings)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

    samples = list(map(json.loads, Path(game["output"], "samples.jsonl").read_text().splitlines()))
    assert [sample["reward"] for sample in samples] == [1, 0, 0, 0, 0, 1, 0, 0]  # the secrets are oak and ash
    for sample, secret in (samples[0], "oak"), (samples[4], "ash"):
        results = [message["content"] for message in sample["messages"] if message["role"] == "tool"]
        assert results == [f'It says "{secret}".', "Noted."]
    metrics = json.loads(Path(game["output"], "metrics.jsonl").read_text().splitlines()[0])
    assert metrics["grad_norm"] > 0 and metrics["retried_episodes"] == 0
    return json.loads(done.stdout.splitlines()[-1])


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_all_episodes_share_one_mcp_server_which_ends_with_the_run(game):
    (server,) = assert_plays(sys.executable, "mcp_game", game)
    wait_until(lambda: not is_running(server))


def test_each_episode_has_a_session_on_an_openenv_server(game):
    python = ROOT / "build/openenv/bin/python"
    if not python.exists():
        pytest.skip("needs `make build/openenv/.ready`")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with psutil.Popen([python, ROOT / "examples/openenv_game/server.py", str(port)]) as server:
        try:
            wait_until(lambda: any(connection.status == psutil.CONN_LISTEN for connection in server.net_connections()))
            assert_plays(python, "openenv_game", game, OPENENV_URL=f"http://127.0.0.1:{port}")
        finally:
            server.kill()


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
