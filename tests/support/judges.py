"""A small OpenAI-compatible server on the loopback address, whose answers a test decides."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Status(NamedTuple):
    """An answer that is an HTTP error."""

    code: int
    message: str = "No."
    retry_after: str = "0.001"


def text_of(body):
    return body["messages"][0]["content"]


def reply_in(body):
    return re.search(r"(?s)<reply>\n(.*)\n</reply>", text_of(body))[1]


def is_trial(body):
    return reply_in(body) == "Hello."


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self._send(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        self.server.bodies.append(body)
        answer = self.server.answer(body)
        if isinstance(answer, str):
            answer = {"choices": [{"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}]}
        self._send(answer)

    def _send(self, answer):
        is_error = isinstance(answer, Status)
        content = json.dumps({"error": {"message": answer.message}} if is_error else answer).encode()
        self.send_response(answer.code if is_error else 200)
        if is_error:
            self.send_header("Retry-After", answer.retry_after)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    """`answer` takes a request's body, and returns the judge's text, a `Status` or a whole response."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda _: "3"
        self.listing = {"data": [{"id": "owl"}]}
        self.bodies = []
        self.headers = []

    @property
    def judged(self):
        """The bodies of the requests, without those that only try the server."""
        return [body for body in self.bodies if not is_trial(body)]

    def handle_error(self, *_):
        """A client that was killed has left its connection broken."""


@contextmanager
def judge_server():
    with JudgeServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
