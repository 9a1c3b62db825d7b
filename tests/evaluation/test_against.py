"""`eval --against`: two models on the same rows, and conversations scored on every trained turn."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import served
import taught
import tiny
import yaml

import sapwood
from sapwood._cli import score_tables

pytestmark = pytest.mark.xdist_group("taught")


@pytest.fixture(scope="module")
def plain(taught_run):
    return taught.plain_results(taught_run / "model")


def scores_of(results):
    matches = [reply == row["response"] for (reply, _, _), row in zip(results, taught.rows()[1], strict=True)]
    return sum(matches) / len(matches), sum(loss for _, loss, _ in results) / sum(tokens for _, _, tokens in results)


@contextmanager
def scripted(reply_to, models=("scripted",)):
    """Serves chat completions on loopback. `reply_to` takes a request's body, and gives a message or a status."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((body, dict(self.headers)))
            reply = reply_to(body)
            if isinstance(reply, int):
                self.send(reply, {"error": {"message": "too long for me"}})
            else:
                self.send(200, {"choices": [{"message": {"role": "assistant"} | reply, "finish_reason": "stop"}]})

        def send(self, status, content):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()


def test_a_run_against_its_base(taught_run, plain, models, tmp_path, capsys):
    result = sapwood.eval(taught_run, "eval.max_new_tokens=4", against="base", predictions=tmp_path / "both.jsonl")
    base = taught.plain_results(models("llama", **taught.WIDTHS))
    for scores, results in (result, plain), (result["against"], base):
        assert (scores["exact_match"], scores["loss"]) == pytest.approx(scores_of(results), abs=1e-4)
        assert scores["intervals"]["exact_match"]["count"] == 20
    assert result["exact_match"] >= 0.9
    for key in "exact_match", "loss":
        difference = result["differences"][key]
        assert difference["mean"] == pytest.approx(result[key] - result["against"][key])
        assert difference["low"] < difference["mean"] <= difference["high"]
        assert difference["verdict"] == "better"
    assert result["agreement"] == 0
    assert result["changed"]["better"] == round(20 * result["differences"]["exact_match"]["mean"])

    lines = taught.lines_of(tmp_path / "both.jsonl")
    assert [line["prediction"] for line in lines] == [reply for reply, _, _ in plain]
    assert [line["against_prediction"] for line in lines] == [reply for reply, _, _ in base]
    assert taught.lines_of(taught_run / "evaluations.jsonl")[-1]["differences"] == result["differences"]
    score_tables.evaluation(result)
    assert "0 of 20 replies agree" in capsys.readouterr().out


def test_another_run_is_asked_as_it_was_trained_on_the_very_same_rows(taught_run, models, tmp_path):
    other_data = {"data.system": "near the root", "data.eval": 0.3, "steps": 2, "lora.rank": 2}
    other = taught.train(models, tmp_path, **other_data)
    result = sapwood.eval(taught_run, "eval.limit=7", against=other, predictions=tmp_path / "both.jsonl")
    lines = taught.lines_of(tmp_path / "both.jsonl")
    theirs = taught.plain_results(other / "model", "near the root")
    theirs = [theirs[line["line"] - 1] for line in lines]
    assert result["against"]["examples"] == result["differences"]["loss"]["rows"] == 7
    assert result["against"]["loss"] == pytest.approx(sum(row[1] for row in theirs) / sum(row[2] for row in theirs))


def test_a_held_out_share_is_the_same_rows_for_a_model_with_other_tokens(job, gpt2):
    rows = [{"prompt": f"{first} {second}", "response": second} for first in tiny.WORDS for second in tiny.WORDS[:2]]
    run = sapwood.train(job, {"data.train": rows, "data.eval": 0.4, "eval.limit": 3, "steps": 1})["output"]
    result = sapwood.eval(run, against=gpt2)
    assert result["changed"]["of"] == result["against"]["examples"] == 3
    assert "loss" not in result["differences"]  # over other tokens, it isn't the same quantity


def test_an_exported_folder_and_a_server_agree_with_the_run(taught_run, monkeypatch):
    assert sapwood.eval(taught_run, against=taught_run / "model")["differences"]["loss"]["verdict"] == "within noise"
    monkeypatch.setenv("SAPWOOD_API_KEY", "secret")
    with served.serving(taught_run, key="secret") as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        result = sapwood.eval(taught_run, against=url)
        alone = sapwood.eval(url, {"data.eval": taught.rows()[1]})
    assert result["agreement"] == 1
    assert result["against"]["loss"] is None
    assert result["against"]["exact_match"] == alone["exact_match"] == result["exact_match"]


def test_a_gguf_file_runs_in_llama_server(taught_run, plain, tmp_path, llama_cpp):
    file = sapwood.export(taught_run, format="gguf", to=tmp_path / "a b.gguf", proof=False)
    result = sapwood.eval(taught_run, against=file)
    assert result["agreement"] == 1
    assert result["against"]["loss"] == pytest.approx(scores_of(plain)[1], abs=2e-3)
    assert sapwood.eval(file, {"data.eval": taught.rows()[1]})["exact_match"] == result["exact_match"]

    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(sapwood.SapwoodError, match=r"^llama-server can't load a b.gguf: [^\n]*$"):
        sapwood.eval(taught_run, against=file)


def call(name, **arguments):
    return {"content": "", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


def conversation(ask):
    messages = [
        {"role": "user", "content": ask},
        {"role": "assistant"} | call("height", tree="oak"),
        {"role": "tool", "content": "9"},
        {"role": "assistant", "content": "tall"},
    ]
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("height", "age")]
    return {"messages": messages, "tools": tools}


def test_each_way_to_get_a_call_wrong_is_told_apart(tmp_path, monkeypatch):
    first_turns = {
        "right": call("height", tree="oak"),
        "eager": call("height", tree="oak"),
        "arguments": call("height", tree="ash"),
        "function": call("age", tree="oak"),
        "missed": {"content": "Sorry."},
    }

    def reply_to(body):
        ask, *later = body["messages"]
        if not later:
            return first_turns[ask["content"]]
        assert json.loads(later[0]["tool_calls"][0]["function"]["arguments"]) == {"tree": "oak"}
        assert later[1]["tool_call_id"] == later[0]["tool_calls"][0]["id"]
        return call("age") if ask["content"] == "eager" else {"content": "tall"}

    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "for OpenAI alone")
    with scripted(reply_to) as (url, requests):
        result = sapwood.eval(
            url, {"data.eval": list(map(conversation, first_turns))}, predictions=tmp_path / "p.jsonl"
        )
    expected = {"tool_call_match": (2, 5), "right_function": (3, 5), "right_arguments": (2, 3)}
    expected |= {"missed_call": (1, 5), "false_call": (1, 5), "exact_match": (6, 10)}
    for key, (hits, turns) in expected.items():
        assert (result[key], result["intervals"][key]["count"]) == (hits / turns, turns), key
    assert [line["turn"] for line in taught.lines_of(tmp_path / "p.jsonl")] == [1, 2] * 5
    assert all(len(body["tools"]) == 2 and "OpenAI alone" not in str(headers) for body, headers in requests)


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_a_scorer_gets_each_trained_turn_with_what_came_before_it(model, train_on, tmp_path):
    texts = ["oak", "ash", "elm", "fir", "yew", "pine", "old", "root", "tall " * 60, "birch"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    messages[3]["weight"] = 0
    seen = []

    def spy(prompts, **_):
        seen.extend(prompt[-1]["content"] for prompt in prompts)
        return [0.5] * len(prompts)

    data = {"eval": [{"messages": messages}], "train_on": train_on, "max_length": 100 if train_on != "last" else "auto"}
    sapwood.eval(model, data=data, eval={"metrics": [spy], "max_new_tokens": 2}, predictions=tmp_path / "p.jsonl")
    turns = [8] if train_on == "last" else [0, 4, 6]  # the last doesn't fit in 100 tokens
    assert seen == [texts[index] for index in turns]
    assert [line["expected"] for line in taught.lines_of(tmp_path / "p.jsonl")] == [texts[index + 1] for index in turns]


@pytest.mark.slow
def test_every_call_in_the_glaive_sample_is_scored(samples, models):
    file = samples / "data/sharegpt_glaive_toolcall_en.json"
    turns = [turn["from"] for row in json.loads(file.read_text()) for turn in row["conversations"]]
    with scripted(lambda _: {"content": "Sorry."}) as (url, _):
        result = sapwood.eval(url, f"data.eval={file}")
    assert result["intervals"]["missed_call"]["count"] == turns.count("function_call") == 211
    assert result["intervals"]["exact_match"]["count"] == turns.count("function_call") + turns.count("gpt")


def test_a_long_row_and_a_refused_request_are_counted(taught_run, capsys):
    rows = [*taught.rows()[1][:4], {"prompt": "oak " * 600, "response": "oak"}]
    refused = rows[0]["prompt"]
    with scripted(lambda body: 400 if body["messages"][-1]["content"] == refused else {"content": "x"}) as (url, asked):
        result = sapwood.eval(taught_run, {"data.eval": rows}, against=url)
    assert (result["examples"], result["long_rows"], result["against"]["failed_replies"]) == (4, 1, 1)
    assert all(body["messages"][0] == {"role": "system", "content": taught.SYSTEM} for body, _ in asked)
    assert "too long for me" in capsys.readouterr().err
    with pytest.raises(sapwood.Refused, match="can't be trained on"):
        sapwood.eval(taught_run, {"data.eval": [*rows, {"prompt": "oak"}]})


def test_rewards_are_compared_too(job, tmp_path):
    def length(completions, **_):
        return [len(completion) for completion in completions]

    rows = [{"prompt": word} for word in tiny.WORDS]
    settings = {"grpo": {"rewards": [length], "group_size": 2}, "sampling.max_new_tokens": 3}
    run = sapwood.train(job, settings, {"data.train": rows, "data.eval": rows[:5], "steps": 1})["output"]
    with scripted(lambda body: {"content": body["messages"][-1]["content"] * 100}) as (url, _):
        result = sapwood.eval(run, settings, against=url)
    assert result["against"]["reward"] == 300
    assert result["differences"]["reward"]["verdict"] == "worse"
    assert sapwood.eval(run, settings, against="base")["differences"]["reward"]["rows"] == 5


def test_the_training_yaml_stands_for_its_run(job, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text("def half(completions, **_):\n    return [0.5] * len(completions)\n")
    settings = job | {"lora.rank": 2, "output": "run", "eval.max_new_tokens": 2}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    before = sapwood.eval("run.yaml", f"data.eval={chats}")
    assert before["loss"] == sapwood.eval(job["model"], f"data.eval={chats}", "eval.max_new_tokens=2")["loss"]
    sapwood.train("run.yaml")
    Path("run.yaml").write_text(yaml.safe_dump(settings | {"data.eval": str(chats), "eval.metrics": "own.py:half"}))
    after = sapwood.eval("run.yaml", against="base")
    assert after["loss"] == sapwood.eval("run", f"data.eval={chats}")["loss"] < after["against"]["loss"]
    assert (after["half"], after["against"]["loss"]) == (0.5, pytest.approx(before["loss"]))


def test_what_can_not_be_compared_is_refused_before_any_weights_load(taught_run, model, tmp_path, port, monkeypatch):
    monkeypatch.setattr("sapwood._setup.inference.InferenceSetup.runner", None)
    (tmp_path / "text.gguf").write_text("version https://git-lfs")
    refusals = {
        tmp_path / "missing.gguf": "No such file",
        tmp_path / "text.gguf": "isn't a GGUF file",
        f"http://127.0.0.1:{port}/v1": "can't be reached",
        f"http://user:secret@127.0.0.1:{port}/v1": "^That URL has a login",
        tmp_path / "no-run": "no-run",
    }
    with scripted(None, models=("a", "b")) as (url, _):
        refusals |= {url: "has 2 models: a, b. Name one", f"{url}#c": "has no model c"}
        for against, cause in refusals.items():
            with pytest.raises(sapwood.Refused, match=cause):
                sapwood.eval(taught_run, against=against)
    with pytest.raises(sapwood.Refused, match="base is for a run's folder"):
        sapwood.eval(model, {"data.eval": taught.rows()[1]}, against="base")
