"""Finds and runs llama.cpp's programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sapwood._errors import Refused, SapwoodError

INSTALL_ADVICE = "Install llama.cpp, as with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."
# The shell becomes the program, and leaves a watcher that kills it if standard input closes before a line has come.
# The system closes that pipe however Sapwood ends, on macOS as on Linux.
_TIED_TO_INPUT = 'exec 3<&0; { read -r _ <&3 || kill -9 $$; } >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def find_program(name: str) -> str | None:
    """Returns the path of one of llama.cpp's programs, such as `llama-server`, or None if it isn't on the PATH."""
    return shutil.which(name)


@contextmanager
def running_program(
    name: str, arguments: Sequence[object], variables: Mapping[str, str] = {}, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs one of llama.cpp's programs until the block ends, or until this process does, even if that is killed.

    `options` go to `subprocess.Popen`. The program gets the `variables`, and none of the environment's `LLAMA_ARG_`
    ones, which would add arguments.
    """
    program = find_program(name)
    if not program:
        raise Refused(f"{name} isn't on the PATH. {INSTALL_ADVICE}")
    command = ["/bin/sh", "-c", _TIED_TO_INPUT, name, os.path.abspath(program), *map(str, arguments)]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, env={**environment, **variables}, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            assert process.stdin
            with suppress(BrokenPipeError):  # Ctrl-C may have ended the watcher
                process.stdin.write(b"\n")


def run_program(name: str, arguments: Sequence[object], folder: Path) -> str:
    """Runs one of llama.cpp's programs in a folder, and returns what it printed. Its failure becomes one line."""
    with running_program(name, arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        output = process.stdout.read().decode(errors="replace")
        status = process.wait()
    if status:
        raise SapwoodError(f"{name} failed: {cause_of_failure(output, status)}")
    return output


def cause_of_failure(output: str, status: int) -> str:
    """Returns the first line of a program's output that tells of an error, or else how the program ended."""
    error = re.search(r"^.*(\berror\b|\bfailed\b).*$", output, re.MULTILINE | re.IGNORECASE)
    if error:
        return error[0].strip()[:200]
    return f"it was ended by signal {-status}." if status < 0 else f"its exit status was {status}."
