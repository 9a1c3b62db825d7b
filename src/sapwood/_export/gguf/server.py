"""Runs a GGUF file in llama.cpp's own server, on loopback, for as long as an evaluation asks it."""

import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sapwood._data.chat.template import Template
from sapwood._errors import Refused
from sapwood._evaluation.outside import Prompting, Response
from sapwood._evaluation.questions import Question
from sapwood._evaluation.remote_model import RemoteModel
from sapwood._export.gguf.programs import INSTALL_ADVICE, cause_of_failure, find_program, running_program
from sapwood._inference.chat_client import ChatClient, RequestRefused, ServerFailed

_PROGRAM = "llama-server"
_KEY_VARIABLE = "LLAMA_API_KEY"
_MAX_SLOTS = 8  # the requests that the server works on together
_CACHED_TOKENS = 2**15  # for all slots, unless one needs more
_SPARE_TOKENS = 256  # in a slot, as the file's template may write more than the one that the prompts were measured with
_LIKELIEST_TOKENS = 4  # that are reported beside each forced one


def why_no_server() -> str | None:
    """Returns why a GGUF file can't be run on this machine, or None if it can."""
    return None if find_program(_PROGRAM) else f"{_PROGRAM} isn't on the PATH. {INSTALL_ADVICE}"


def check_runnable(file: Path) -> None:
    """Refuses a file that is missing or isn't GGUF, and a machine that has no server for it."""
    try:
        with file.open("rb") as content:
            is_gguf = content.read(4) == b"GGUF"
    except OSError as error:
        raise Refused(f"Can't read {file}: {error.strerror}.") from None
    if not is_gguf:
        raise Refused(f"{file} isn't a GGUF file. If it was downloaded, it may be only a pointer to one.")
    if cause := why_no_server():
        raise Refused(f"{file} can't be run, as {cause}")


class LlamaModel(RemoteModel):
    """A model in llama-server, which also tells how it tokenizes a prompt, and can score a reply that it is given."""

    def has_tokens_of(self, template: Template, question: Question) -> bool:
        reply = list(question.expected_tokens)
        text = template.tokenizer.decode([*question.context.tolist(), *reply])
        return bool(reply) and self._tokenize(text, adds_special=False)[-len(reply) :] == reply

    def _response(self, question: Question, sample: int, prompting: Prompting, max_new_tokens: int) -> Response:
        """Generates a reply, and then scores the expected one while the prompt is still cached."""
        response = super()._response(question, sample, prompting, max_new_tokens)
        if sample or not prompting.shares_tokens:
            return response
        body = self._body(question, sample, prompting)
        text = body["prompt"] if "prompt" in body else self._post_native("apply-template", body)["prompt"]
        prompt_tokens = self._tokenize(text, adds_special=True)
        try:
            loss = self._loss(prompt_tokens, question.expected_tokens, prompting)
        except RequestRefused:
            loss = None
        return replace(response, prompt_tokens=prompt_tokens, loss=loss)

    def _loss(self, prompt: list[int], reply: Sequence[int], prompting: Prompting) -> float | None:
        """Returns the summed loss of a reply's tokens, or None if the server doesn't report them all.

        The server can't score a prompt. So a grammar makes it generate the reply, and it reports each token's log-prob
        from before the grammar. It leaves out a token that ends in the middle of a character.
        """
        if not reply:
            return None
        # A grammar can't name a stop token. Once it is complete, the server takes the likeliest of those.
        ends_with_a_stop = reply[-1] in prompting.reader.stop_criteria.tokens
        forced = reply[:-1] if ends_with_a_stop else reply
        grammar = " ".join(["root ::=", '""', *(f"<[{token}]>" for token in forced)])
        body = {"prompt": prompt, "grammar": grammar, "n_predict": len(reply), "n_probs": _LIKELIEST_TOKENS}
        positions = self._post_native("completion", body | {"temperature": 0}).get("completion_probabilities") or []
        if len(positions) != len(reply):
            return None
        loss = 0.0
        for token, position in zip(reply, positions, strict=True):
            log_probs = {candidate["id"]: candidate["logprob"] for candidate in (position, *position["top_logprobs"])}
            if log_probs.get(token) is None:
                return None
            loss -= log_probs[token]
        return loss

    def _tokenize(self, text: str, adds_special: bool) -> list[int]:
        return list(self._post_native("tokenize", {"content": text, "add_special": adds_special})["tokens"])

    def _post_native(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Posts to one of llama-server's own endpoints, which stand beside OpenAI's."""
        return self._client.post(f"{self._client.url.removesuffix('/v1')}/{path}", body)


@contextmanager
def llama_server(file: Path, longest_sequence: int) -> Iterator[LlamaModel]:
    """Yields the model in a GGUF file, served with room for a prompt and reply of `longest_sequence` tokens.

    The server has a port and a key of its own, and llama.cpp's defaults for all that decides a reply.
    """
    slot_tokens = longest_sequence + _SPARE_TOKENS
    slots = min(max(_CACHED_TOKENS // slot_tokens, 1), _MAX_SLOTS)
    arguments = ["--model", str(file.absolute()), "--host", "127.0.0.1", "--port", "0", "--jinja"]
    arguments += ["--parallel", str(slots), "--ctx-size", str(slots * slot_tokens), "--cache-ram", "0"]
    arguments += ["--threads", str(torch.get_num_threads())]
    key = secrets.token_hex(16)
    with (
        tempfile.NamedTemporaryFile() as log_file,
        running_program(_PROGRAM, arguments, {_KEY_VARIABLE: key}, stdout=log_file, stderr=log_file) as process,
    ):
        log = Path(log_file.name)
        url = _wait_until_listening(process, log, file.name)
        with closing(ChatClient(url, key, _KEY_VARIABLE, slots, is_private=True)) as client:
            try:
                yield LlamaModel(client, client.models()[0], _PROGRAM)
            except ServerFailed:
                if process.poll() is None:
                    raise
                raise ServerFailed(f"{_PROGRAM} ended while it ran {file.name}: {_cause(process, log)}") from None


def _wait_until_listening(process: subprocess.Popen[bytes], log: Path, name: str) -> str:
    """Returns the server's address, which it names once the model is loaded."""
    while True:
        if listening := re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log.read_text(errors="replace")):
            return listening[1]
        if process.poll() is not None:
            raise ServerFailed(f"{_PROGRAM} can't load {name}: {_cause(process, log)}")
        time.sleep(0.05)


def _cause(process: subprocess.Popen[bytes], log: Path) -> str:
    return cause_of_failure(log.read_text(errors="replace"), process.returncode)
