"""Bad requests, strangers, clients that leave and failures, none of which may cost another request its reply."""

import json
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest
import tiny
from served import CHAT, COMPLETIONS, Server, joined, serving, wait_until

import sapwood
from sapwood import _api
from sapwood._inference.sequences import SampledSequence
from sapwood._server import app, prompts
from sapwood._setup.inference import InferenceSetup

OAK = {"messages": [{"role": "user", "content": "oak"}], "max_tokens": 4}
ENDLESS = OAK | {"max_tokens": 400}


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "sampling.batch=4") as server:
        yield server


def saying(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


BAD_REQUESTS = {
    "not JSON": (CHAT, b"{", "JSON"),
    "not UTF-8": (CHAT, b'{"model": "\xff"}', "JSON"),
    "not an object": (CHAT, b"[]", "object"),
    "very deep": (CHAT, b"[" * 100_000, "JSON"),
    "deep": (CHAT, OAK | {"metadata": json.loads("[" * 80 + "]" * 80)}, "nested"),
    "NaN": (CHAT, OAK | {"temperature": float("nan")}, "JSON"),
    "infinite": (COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}', ""),
    "surrogate": (CHAT, saying("\ud800"), "JSON"),
    "noncharacter": (COMPLETIONS, {"prompt": "\ufdd1"}, "U+FDD1"),
    "no messages": (CHAT, {"messages": []}, "messages"),
    "role": (CHAT, saying("oak", "usr"), 'did you mean "user"'),
    "content": (CHAT, saying(7), "string or a list"),
    "image": (CHAT, saying([{"type": "image_url", "image_url": {"url": "data:,"}}]), "only text"),
    "long chat": (CHAT, saying("oak " * 600), "1 to 511"),
    "huge chat": (CHAT, saying("oak " * 100_000), "characters"),
    "long reply": (CHAT, OAK | {"max_tokens": 510}, "512 in all"),
    "no reply": (CHAT, OAK | {"max_tokens": 0}, "max_tokens"),
    "n": (CHAT, OAK | {"n": 129}, "128"),
    "n as text": (CHAT, OAK | {"n": "2"}, "integer"),
    "temperature": (CHAT, OAK | {"temperature": -1}, "temperature"),
    "seed": (CHAT, OAK | {"seed": 10**30}, "seed"),
    "stops": (CHAT, OAK | {"stop": ["a"] * 17}, "16"),
    "top_logprobs": (CHAT, OAK | {"top_logprobs": 2}, "logprobs=true"),
    "many logprobs": (CHAT, ENDLESS | {"n": 128, "logprobs": True, "top_logprobs": 20}, "log-probs"),
    "penalty": (CHAT, OAK | {"frequency_penalty": 0.5}, "isn't supported"),
    "typo": (CHAT, OAK | {"temprature": 0}, 'did you mean "temperature"'),
    "effort": (CHAT, OAK | {"reasoning_effort": "low"}, "reasoning_effort"),
    "tool": (CHAT, OAK | {"tools": [{"type": "web_search"}]}, "tool 0"),
    "no place for tools": (CHAT, OAK | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "no place"),
    "no tool": (CHAT, OAK | {"tool_choice": "required"}, "isn't among"),
    "template arguments": (CHAT, OAK | {"chat_template_kwargs": {"messages": []}}, "isn't theirs"),
    "no schema": (CHAT, OAK | {"response_format": {"type": "json_schema"}}, "no json_schema"),
    "empty prompt": (COMPLETIONS, {"prompt": []}, "0 tokens"),
    "large id": (COMPLETIONS, {"prompt": [1, tiny.VOCABULARY]}, "vocabulary"),
    "negative id": (COMPLETIONS, {"prompt": [1, -1]}, "negative"),
    "mixed ids": (COMPLETIONS, {"prompt": [1, True]}, "token ids"),
    "many prompts": (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "128"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_is_told_what_is_wrong_in_openais_form(server, name):
    path, body, cause = BAD_REQUESTS[name]
    status, answer = server.ask(path, body)
    assert status == 400 and cause in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_fields_that_ask_for_nothing_are_accepted(server):
    options = {"user": "me", "metadata": {"a": "b"}, "store": False, "frequency_penalty": 0.0, "logit_bias": {}}
    options |= {"stop": None, "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    assert server.text("oak", max_tokens=4, extra_body={"top_k": -1}, **options) == server.text("oak", max_tokens=4)


def test_unknown_routes_and_oversized_bodies_get_errors(server):
    assert server.ask("/v1/embeddings", {})[0] == 404
    assert server.ask(CHAT)[0] == 405
    assert server.ask("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."})[0] == 403
    assert server.ask(CHAT, b"", {"Content-Length": str(2**40)})[0] == 413
    status, answer = server.ask(CHAT, (b" " * 2**20 for _ in range(17)))  # in chunks, with no length
    assert status == 413 and "16 MiB" in answer["error"]["message"]


def test_web_pages_of_other_origins_are_refused(server):
    for headers in {"Origin": "https://pages.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}:
        assert server.ask(CHAT, OAK, headers)[0] == 403
    for name in "pages.example", "localhost.pages.example", "127.0.0.1.pages.example":
        rebound = f"{name}:{server.port}"
        assert server.ask("/v1/models", None, {"Host": rebound, "Origin": f"http://{rebound}"})[0] == 403
    for name in "localhost", "127.0.0.1", "[::1]":
        local = f"{name}:{server.port}"
        assert server.ask(CHAT, OAK, {"Host": local, "Origin": f"http://{local}"})[0] == 200


def test_a_key_that_is_set_is_needed_even_on_loopback(model, monkeypatch):
    monkeypatch.setenv("SAPWOOD_API_KEY", "acorn")
    with serving(model, key="acorn") as server:
        assert server.text("oak", max_tokens=4)
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="acor").models.list()
        for headers in {}, {"Authorization": "Basic acorn"}, {"Authorization": "Bearer é"}:
            assert server.ask(CHAT, OAK, headers)[0] == server.ask("/nowhere", None, headers)[0] == 401
        assert server.ask("/health") == (200, {"status": "ok"})


def test_what_cannot_be_served_is_refused_before_weights_load(server, model, monkeypatch, tmp_path):
    monkeypatch.setattr(InferenceSetup, "load", None)
    with pytest.raises(sapwood.Refused, match="in use"):
        sapwood.serve(model, port=server.port)
    with pytest.raises(sapwood.Refused, match="isn't one"):
        sapwood.serve(model, port=0, allow_adapters=tmp_path / "missing")
    with pytest.raises(sapwood.Refused, match="Two models"):
        sapwood.serve(model, model, port=0)
    monkeypatch.setenv("SAPWOOD_API_KEY", " ")
    monkeypatch.setattr(socket, "create_server", None)
    with pytest.raises(sapwood.Refused, match="SAPWOOD_API_KEY"):
        sapwood.serve(model, host="0.0.0.0", port=0)
    monkeypatch.setattr(_api, "find_spec", lambda _: None)
    with pytest.raises(sapwood.Refused, match=r"sapwood\[serve\]"):
        sapwood.serve(model)


@contextmanager
def spying(engine, monkeypatch):
    """Yields the replies that the engine is asked for, and a semaphore without which it takes no step that has work."""
    replies = []
    steps = threading.Semaphore(0)
    add = engine.add
    step = engine.step

    def noting_add(*arguments):
        added = add(*arguments)
        replies.extend(added)
        return added

    def step_when_allowed():
        if not engine.has_work or steps.acquire(timeout=0.002):
            step()

    monkeypatch.setattr(engine, "add", noting_add)
    monkeypatch.setattr(engine, "step", step_when_allowed)
    try:
        yield replies, steps
    finally:
        monkeypatch.undo()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows(server, monkeypatch, stream):
    with spying(server.engine, monkeypatch) as (replies, steps):
        with closing(server.send(CHAT, ENDLESS | {"stream": stream, "n": 6, "temperature": 0})) as connection:
            steps.release()
            wait_until(lambda: replies and replies[0].tokens)
            if stream:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
        wait_until(lambda: all(reply.is_aborted for reply in replies))
        steps.release()
        wait_until(lambda: not server.engine.has_work)
        assert max(len(reply.tokens) for reply in replies) == 1


def test_a_full_queue_says_so_and_takes_requests_again_later(model, monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING_REPLIES", 2)
    with serving(model, "sampling.batch=1") as server, ThreadPoolExecutor() as clients:
        with spying(server.engine, monkeypatch) as (replies, _):
            queued = clients.submit(server.chat, "oak", n=3, max_tokens=2)
            wait_until(lambda: replies)
            with pytest.raises(openai.RateLimitError):
                server.chat("oak")
            assert server.ask("/health")[0] == 200
        assert len(queued.result().choices) == len(server.chat("oak", n=3, max_tokens=2).choices) == 3


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, monkeypatch, capsys):
    expected = server.text("oak", max_tokens=4)
    with spying(server.engine, monkeypatch) as (replies, steps), ThreadPoolExecutor() as clients:
        steps.release()
        stream = server.chat("oak", max_tokens=400, stream=True)
        waiting = clients.submit(server.chat, "ash")
        wait_until(lambda: len(replies) == 2)
        monkeypatch.setattr(server.engine, "_step", lambda: 1 / 0)
        steps.release()
        assert isinstance(waiting.exception(), openai.InternalServerError)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            joined(stream)
    assert "division by zero" in capsys.readouterr().err
    assert server.text("oak", max_tokens=4) == expected


def test_a_reply_with_an_error_fails_alone(server, monkeypatch):
    expected = server.text("oak", max_tokens=9)
    append = SampledSequence.append

    def failing_append(sequence, drawn):
        if sequence.params.seed == 13 and sequence.reply.sample:
            sequence.reply.error = "its grammar gave up"
            sequence.reply.is_done = True
            return False
        return append(sequence, drawn)

    with spying(server.engine, monkeypatch) as (replies, steps), ThreadPoolExecutor() as clients:
        monkeypatch.setattr(SampledSequence, "append", failing_append)
        good = clients.submit(server.text, "oak", max_tokens=9)
        bad = clients.submit(server.text, "oak", seed=13, n=2)
        wait_until(lambda: len(replies) == 3)
        steps.release(20)
        assert good.result() == expected and "its grammar gave up" in str(bad.exception())


def test_rendering_a_huge_request_holds_up_no_other(server, monkeypatch):
    has_begun = threading.Event()
    may_end = threading.Event()
    chat_tokens = prompts.chat_tokens

    def slow_if_huge(template, chat, context):
        if len(chat.messages[0]["content"]) > 1000:
            has_begun.set()
            assert may_end.wait(60)
        return chat_tokens(template, chat, context)

    monkeypatch.setattr(prompts, "chat_tokens", slow_if_huge)
    huge = [server.send(CHAT, saying("oak " * 20_000)) for _ in range(40)]  # more than there are threads
    assert has_begun.wait(60)
    assert server.ask(CHAT, OAK)[0] == 200
    may_end.set()
    for connection in huge:
        with closing(connection):
            assert connection.getresponse().status == 400


@pytest.mark.parametrize("number", tiny.slow_but([signal.SIGINT, signal.SIGTERM], signal.SIGTERM))
def test_the_command_prints_its_address_and_a_signal_ends_it_cleanly(model, number):
    command = tiny.command("serve", {"device": "cpu", "sampling.batch": 1}, model, "--port", 0)
    environment = os.environ | {"SAPWOOD_API_KEY": ""}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            server = Server(process.stdout.readline().strip(), None, "none")
            stream = server.chat("oak", max_tokens=400, n=128, temperature=0, stream=True)
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="stopping"):
                joined(stream)
            _, messages = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and f"Serving {model.name} at" in messages and "Traceback" not in messages
