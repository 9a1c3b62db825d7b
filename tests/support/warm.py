"""Starts `python -m sapwood`, torchrun and ranks by forking a server that has imported everything and computed nothing.

A cold start spends five seconds on imports, and the tests make hundreds. A warm process is an ordinary child of whoever
asked for it, with its own arguments, environment, folder and pipes, so `subprocess`, signals and psutil see no
difference. It needs Linux, where a process can adopt its orphaned descendants.

    python warm.py --fork ...      is the server
    python warm.py ARGUMENTS...    stands in for the `sapwood` command, in a shell
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

COLD = "SAPWOOD_TESTS_COLD"  # in a new process's environment, to have it start as a user's does
SERVER = "SAPWOOD_TESTS_SERVER"  # the server's address
MODULES = ("sapwood", "sapwood._commands.rank", "torch.distributed.run", "matrix", "overlap_ranks")
PRELOADED = (
    *(f"sapwood._commands.{name}" for name in ("sweep", "predict", "evaluate", "data", "chat", "plan", "verify")),
    *("sapwood._cli.app", "torch._dynamo", "torch.distributed.launcher.api", "numba", "pyarrow"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.llama.modeling_llama", "tensorboard.summary.writer.record_writer", "torch.distributed.run"),
)
# Libraries read these as they are imported, so a process that differs from the server in one starts cold.
READ_AT_IMPORT = (
    "HF_",
    "TRANSFORMERS_",
    "LD_",
    "NUMBA_",
    "OMP_",
    "FSSPEC_",
    "PYTHONHASH",
    "LC_",
    COLD,
)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
NAMESPACES = {"net": "net", "uts": "uts", "mount": "mnt"}  # nsenter's options, and their files in /proc
PR_SET_CHILD_SUBREAPER = 36
ROOM_FOR_A_COMMAND_LINE = 4096


def start():
    """Starts the server, which ends with this process, and has `subprocess` use it from now on."""
    listener, address = _listen()
    lifeline, _ = os.pipe()  # whose other end stays open here
    quiet = {"HF_HUB_VERBOSITY": "error"}  # as the command sets it before its imports
    arguments = [__file__, "--fork", str(listener.fileno()), str(lifeline), " " * ROOM_FOR_A_COMMAND_LINE]
    subprocess.Popen([sys.executable, *arguments], pass_fds=[listener.fileno(), lifeline], env=os.environ | quiet)
    listener.close()
    os.close(lifeline)
    _use(address)


def command_in(folder):
    """Writes a `sapwood` command for shell scripts, and returns its folder."""
    is_warm = SERVER in os.environ
    words = f"-I -S {__file__}" if is_warm else "-P -m sapwood"
    (folder / "sapwood").write_text(f'#!/bin/sh\nexec {sys.executable} {words} "$@"\n')
    (folder / "sapwood").chmod(0o755)
    return folder


def _listen():
    """The sockets share a folder that only this user can enter."""
    address = os.path.join(os.path.dirname(os.environ.get(SERVER, "")) or tempfile.mkdtemp(), uuid.uuid4().hex)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    return listener, address


# The side that asks

_execute_cold = subprocess.Popen._execute_child


def _use(address):
    os.environ[SERVER] = address
    usual = _read_at_import(os.environ)

    def execute(popen, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        *_, shell, stdin, to_stdin, from_stdout, stdout, from_stderr, stderr = rest[:9]
        words = [] if shell else [os.fspath(word) for word in args]
        environment = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
        entering = None
        if words[:1] == ["nsenter"] and words[2:5] == [f"--{kind}" for kind in NAMESPACES]:
            entering = words[1].removeprefix("--target=")
            words = words[5:]
        module = [word for word in words[1:4] if word != "-u"][:2]
        is_ours = words[:1] == [sys.executable] and module in [["-m", name] for name in MODULES]
        if not is_ours or preexec_fn or pass_fds or _read_at_import(environment) != usual:
            return _execute_cold(popen, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
        request = {"words": words, "environment": environment, "folder": os.path.abspath(cwd or ".")}
        request["is_own_session"] = rest[14]
        request["namespaces_of"] = entering
        files = [number if file == -1 else file for number, file in enumerate((stdin, stdout, stderr))]
        with _adopting_orphans():
            popen.pid, popen._child_created = _ask(address, request, files), True
        popen._close_pipe_fds(stdin, to_stdin, from_stdout, stdout, from_stderr, stderr)

    subprocess.Popen._execute_child = execute


@contextmanager
def _adopting_orphans():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _read_at_import(environment):
    chosen = {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    of_modules = [folder for folder in folders if folder and not Path(folder, "sitecustomize.py").exists()]
    return chosen | {"HF_HUB_VERBOSITY": "error", "PYTHONPATH": of_modules}


def _ask(address, request, files):
    """Returns the new process's id or, if the request `waits`, its exit status."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        socket.send_fds(connection, [json.dumps(request).encode()], files)
        return int(connection.recv(64))


# The server


def _serve(listener, lifeline):
    """Returns a request, in the process that is to carry it out. The server itself ends when the lifeline closes."""
    for number in SIGNALS:  # tests send them to all of a run's processes
        signal.signal(number, signal.SIG_IGN)
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        connection, _ = listener.accept()
        message, files, _, _ = socket.recv_fds(connection, 2**20, 3)
        request = json.loads(message)
        told, tell = os.pipe()
        if not (parent := os.fork()):
            parent = os.getpid()
            if child := os.fork():
                answer = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if request.get("waits") else child
                os.write(tell, str(answer).encode())
                os._exit(0)
            while os.getppid() == parent and not request.get("waits"):  # until the one who asked has adopted it
                time.sleep(0.001)
            connection.close()
            listener.close()
            for number, file in enumerate(files):
                os.dup2(file, number)
            for file in (*files, told, tell, lifeline):
                os.close(file)
            return request
        for file in (*files, tell):
            os.close(file)
        os.waitpid(parent, 0)
        connection.send(os.read(told, 64))
        os.close(told)
        connection.close()
    os._exit(0)


def _own_server():
    """Leaves a copy of this process, still untouched, for its ranks to be forked from. Returns a request in those."""
    listener, address = _listen()
    lifeline, held_open = os.pipe()
    if os.fork():
        listener.close()
        os.close(lifeline)
        return address, None
    os.close(held_open)
    with open(os.devnull, "r+") as nothing:  # or the test would wait for this process's pipes too
        for number in range(3):
            os.dup2(nothing.fileno(), number)
    return address, _serve(listener, lifeline)


def _enter_namespaces(pid):
    """Does what `nsenter` would have."""
    for kind in NAMESPACES.values():
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _become(request):
    if request.get("namespaces_of"):
        _enter_namespaces(request["namespaces_of"])
    address, of_a_rank = _own_server()
    request = of_a_rank or request
    words = request["words"]
    if request.get("is_own_session"):
        os.setsid()
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    if not of_a_rank:
        _use(address)
    _show_as_the_command_line(words)
    module, *arguments = words[words.index("-m") + 1 :]
    sys.orig_argv, sys.argv = words, [module, *arguments]
    sys.path[:1] = [] if "-P" in words else [request["folder"]]
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if folder and Path(folder, "sitecustomize.py").exists():
            runpy.run_path(f"{folder}/sitecustomize.py")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _show_as_the_command_line(words):
    """The launcher knows its ranks by their command lines."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, "\0".join(words).encode()[: end - start - 1].ljust(end - start, b"\0"), end - start)


if __name__ == "__main__":
    if sys.argv[1] != "--fork":
        command = [sys.executable, "-P", "-m", "sapwood", *sys.argv[1:]]
        asked = {"words": command, "environment": dict(os.environ), "folder": os.getcwd(), "waits": True}
        sys.exit(_ask(os.environ[SERVER], asked, [0, 1, 2]))
    for name in PRELOADED:
        importlib.import_module(name)
    sys.modules["numba.core.registry"].cpu_target.target_context.refresh()  # as loading a first kernel would
    gc.freeze()
    _become(_serve(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])))
