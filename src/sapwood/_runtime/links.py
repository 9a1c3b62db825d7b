"""Watches the network between a run's machines, from their meeting to the run's end.

A cut link closes no connection, so a rank that waits with no time limit would wait for ever. Each rank therefore
listens on a port, and each machine's first rank keeps connecting to the other machines'. The kernel answers those, so
a busy or frozen process doesn't look like a cut. No file is needed, since the run's folder may be beyond the cut.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import NamedTuple, NoReturn

from sapwood._runtime import failures
from sapwood._runtime.interfaces import GLOO_INTERFACE, family_of

_SECONDS_TO_CONNECT = 1.0
_MIN_ATTEMPTS = 3
_FIRST_ATTEMPTS = 5  # a first connection also waits for the addresses to be resolved
_MAX_SECONDS_BETWEEN_ROUNDS = 5.0
_SECONDS_FOR_THE_REPORTER = 2.0
_THREADS = 32


class Contact(NamedTuple):
    """Where a rank listens."""

    rank: int
    host_name: str
    address: str
    port: int


class Loss(NamedTuple):
    """Machines that a rank can no longer work with."""

    cause: str
    ranks: list[int]  # the first of each of those machines
    is_cut: bool  # nothing answers there; or else the machine does, and its ranks have ended
    reporter: int  # the lowest rank on this side


class _State(Enum):
    LISTENING = auto()
    ENDED = auto()
    SILENT = auto()


def listen_at(address: str) -> socket.socket:
    """Returns a socket that listens on a free port at one of this machine's addresses."""
    *_, socket_address = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]  # keeps an IPv6 address's scope
    return socket.create_server(socket_address, family=family_of(address), backlog=socket.SOMAXCONN)


class Links:
    """One rank's view of the other machines. It ends the process when one has been lost for the whole timeout."""

    def __init__(
        self, rank: int, contacts: list[Contact], listener: socket.socket, attempt: str, timeout: float
    ) -> None:
        """`contacts` has every rank's, in order. `attempt` is a name that only this run's ranks know.

        The process ends if a machine can't be reached even now.
        """
        self.timeout = timeout
        self.on_loss: Callable[[Loss], NoReturn] = self.say_and_exit  # the watchdog puts its fuller report here
        self._contact = contacts[rank]
        self._contacts = contacts
        self._listener = listener
        self._attempt = attempt.encode()
        self._closed = threading.Event()
        self._exit_lock = threading.Lock()
        self._machines: dict[Contact, list[int]] = {}  # the ranks of each machine, under its first rank's contact
        self._leader_of: dict[int, Contact] = {}
        leaders: dict[tuple[str, str], Contact] = {}
        for contact in contacts:
            leader = leaders.setdefault((contact.host_name, contact.address), contact)
            self._machines.setdefault(leader, []).append(contact.rank)
            self._leader_of[contact.rank] = leader
        threading.Thread(target=self._keep_answering, daemon=True).start()
        if self._contact in self._machines:
            self._prove()
            threading.Thread(target=self._keep_probing, daemon=True).start()

    @property
    def host_names(self) -> list[str]:
        """The name of each rank's machine."""
        return [contact.host_name for contact in self._contacts]

    def close(self) -> None:
        """Stops watching and listening."""
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        self._listener.close()

    def end_if_cut(self) -> None:
        """Ends the run if a machine is out of reach now. A cut makes other ranks look late, frozen or dead."""
        silent = self._probe_again(self._other_machines(), {_State.SILENT}, _MIN_ATTEMPTS)
        if silent:
            self._end(self._describe(silent))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns a communication error in the block into a report of the machine that was lost, if one was."""
        try:
            yield
        except Exception as error:
            if failures.is_echo(error):
                self._end_if_lost(_MIN_ATTEMPTS)
            raise

    def say_and_exit(self, loss: Loss) -> NoReturn:
        """Ends the process. One rank on each side of the loss first says why: in full, if it is the first rank."""
        self._exit_lock.acquire()  # never released, so that a second thread waits here for the end
        try:
            if self._contact.rank != loss.reporter:
                time.sleep(_SECONDS_FOR_THE_REPORTER)  # a launcher kills the other ranks once one has ended
            elif loss.reporter == 0:
                advice = failures.advice_on_cut(is_far_end_alive=False) if loss.is_cut else "Its own log may say why."
                print(f"{loss.cause}\n{advice} Then run the same command.", file=sys.stderr, flush=True)
            else:
                print(f"Stopping here: {loss.cause}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _other_machines(self) -> list[Contact]:
        return [leader for leader in self._machines if leader != self._leader_of[self._contact.rank]]

    def _prove(self) -> None:
        """Ends the run unless every other machine answers. Where one doesn't, gloo would hang as it connects."""
        lost = self._probe_again(self._other_machines(), {_State.SILENT, _State.ENDED}, _FIRST_ATTEMPTS)
        if lost:
            loss = self._describe(dict.fromkeys(lost, _State.SILENT))  # nothing has ended yet, so a refusal is a block
            hint = f"Ranks need every TCP port open to each other, and {GLOO_INTERFACE} chooses their interface."
            self._end(loss._replace(cause=f"{loss.cause} {hint}"))

    def _keep_probing(self) -> None:
        while not self._closed.wait(min(self.timeout / 4, _MAX_SECONDS_BETWEEN_ROUNDS)):
            # Attempts are counted, and not seconds, so that a job that was suspended doesn't wake to a verdict.
            self._end_if_lost(max(round(self.timeout / _SECONDS_TO_CONNECT), _MIN_ATTEMPTS))

    def _end_if_lost(self, attempts: int) -> None:
        lost = self._probe_again(self._other_machines(), {_State.SILENT, _State.ENDED}, attempts)
        if lost:
            self._end(self._describe(lost))

    def _probe_again(self, machines: list[Contact], bad_states: set[_State], attempts: int) -> dict[Contact, _State]:
        """Returns the last state of each machine that was in a bad one at every attempt. They are a second apart."""
        lost: dict[Contact, _State] = {}
        for _ in range(attempts):
            next_attempt = time.monotonic() + _SECONDS_TO_CONNECT
            states = _send_to_all(machines, b"")
            lost = {machine: state for machine, state in states.items() if state in bad_states}
            machines = list(lost)
            if not lost or self._closed.wait(next_attempt - time.monotonic()):
                return {}
        return lost

    def _describe(self, lost: dict[Contact, _State]) -> Loss:
        """Returns the loss of these machines. If any is silent, that is why the others' ranks have ended."""
        silent = [machine for machine, state in lost.items() if state is _State.SILENT]
        named = silent or list(lost)
        names = failures.first_few([self._name(machine) for machine in named])
        cause = f"The run has ended on {names}."
        if silent:
            cause = f"{self._name(self._leader_of[self._contact.rank])} can't reach {names}."
        reporter = min(leader.rank for leader in self._machines if leader not in lost)
        return Loss(cause, [machine.rank for machine in named], bool(silent), reporter)

    def _name(self, leader: Contact) -> str:
        return f"{leader.host_name} ({leader.address}, {failures.name_ranks(self._machines[leader])})"

    def _end(self, loss: Loss) -> NoReturn:
        """Tells every rank that is still within reach of the loss, and ends the process."""
        others = [contact for contact in self._contacts if self._leader_of[contact.rank].rank not in loss.ranks]
        others.remove(self._contact)
        _send_to_all(others, self._attempt + json.dumps(loss).encode())
        self.on_loss(loss)

    def _keep_answering(self) -> None:
        """Accepts probes, which are empty, and ends the process when a rank of this run tells of a loss."""
        while not self._closed.is_set():
            with suppress(OSError, ValueError):
                connection, _ = self._listener.accept()
                connection.settimeout(_SECONDS_TO_CONNECT)
                with connection, connection.makefile("rb") as stream:
                    if stream.read(len(self._attempt)) == self._attempt:
                        self.on_loss(Loss(*json.load(stream)))


def _send_to_all(contacts: list[Contact], message: bytes) -> dict[Contact, _State]:
    """Sends a message to each contact, and returns what that showed of it."""

    def send(contact: Contact) -> _State:
        try:
            with socket.create_connection((contact.address, contact.port), _SECONDS_TO_CONNECT) as connection:
                connection.sendall(message)
        except ConnectionError:  # refused or reset, which takes a machine at the other end
            return _State.ENDED
        except OSError:
            return _State.SILENT
        return _State.LISTENING

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(contacts, pool.map(send, contacts), strict=True))
