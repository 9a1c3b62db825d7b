"""Runs `sapwood.serve` on a thread and a free port of the loopback address, and asks it as clients do."""

import http.client
import json
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from unittest import mock
from urllib.parse import urlsplit

import openai

import sapwood
from sapwood._commands import serve as command
from sapwood._server.engine_loop import EngineLoop

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Server:
    def __init__(self, url, engine, key):
        self.port = urlsplit(url).port
        self.engine = engine
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120, http_client=direct)
        self.id = self.client.models.list().data[0].id

    def chat(self, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(**{"model": self.id, "messages": messages} | options)

    def text(self, messages, **options):
        return self.chat(messages, **options).choices[0].message.content

    def complete(self, prompt, **options):
        return self.client.completions.create(**{"model": self.id, "prompt": prompt} | options)

    def send(self, path, body=None, headers=None):
        """Returns the open connection of a request. A body that is a dict is sent as JSON, and None makes it a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """Returns a request's status and its body, which is parsed if it is JSON."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            content = response.read().decode()
            is_json = response.headers["content-type"] == "application/json"
            return response.status, json.loads(content) if is_json else content


@contextmanager
def serving(*arguments, key="none", **options):
    ready = Future()
    stop = threading.Event()
    options = {"port": 0, "device": "cpu", "precision": "fp32"} | options
    with ThreadPoolExecutor(1) as thread:
        try:
            with mock.patch.object(command, "EngineLoop", side_effect=EngineLoop) as engine_loop:
                ended = thread.submit(sapwood.serve, *arguments, on_ready=ready.set_result, stop=stop, **options)
                wait([ready, ended], return_when=FIRST_COMPLETED)
            if ended.done():
                ended.result()
            server = Server(ready.result(0), engine_loop.call_args.args[0], key)
            with server.client:
                yield server
        finally:
            stop.set()
    ended.result()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def joined(chunks, field="content", index=0):
    """Returns all that a stream of a chat completion gave for one field of one choice."""
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)
