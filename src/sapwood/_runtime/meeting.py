"""Brings the ranks together before any process group exists: opens their store, and finds where each of them runs."""

import json
import math
import os
import socket
import sys
import time
import uuid
from functools import partial
from ipaddress import ip_address
from itertools import pairwise
from typing import Any, NamedTuple

import torch.distributed as dist

from sapwood._console import duration
from sapwood._errors import Refused, RefusedByRank, first_line
from sapwood._runtime import interfaces
from sapwood._runtime.deadline import within
from sapwood._runtime.environment import MEMORY_RESTARTS, has_elastic_launcher, launcher_folder, store_address
from sapwood._runtime.links import Contact, Links, listen_at

MIN_SECONDS_TO_MEET = 120.0  # ranks import their libraries at different speeds, however short `parallel.timeout` is
_SECONDS_TO_CONNECT = 5
_SECONDS_BEFORE_WARNING = 60


class Meeting(NamedTuple):
    """What a rank has once all ranks have met."""

    store: Any
    links: Links | None = None  # None if all ranks are on one machine


class _Arrival(NamedTuple):
    """What each rank first tells the others."""

    rank: int
    size: int
    host_name: str
    source: str | None  # its address on its route to the first machine, or None if it is on that one
    objection: str | None  # why it couldn't work with other machines


def meet(rank: int, size: int, timeout: float) -> Meeting:
    """Waits for all ranks, and sets the environment variables that choose this rank's network interface."""
    if folder := launcher_folder():
        interfaces.stay_on_loopback(overrides_user=True)
        # A restart gets a store of its own, or it would find the addresses of ranks that died.
        attempt = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ.get(MEMORY_RESTARTS, 0)}"
        return Meeting(dist.FileStore(str(folder / f"store-{attempt}"), size))
    host, port = store_address()
    seconds = max(timeout, MIN_SECONDS_TO_MEET)
    who = f"Rank {rank} on {socket.gethostname()}"
    try:
        return within(seconds, partial(_meet_over_the_network, rank, size, timeout))
    except TimeoutError:
        problem = f"{who} has waited {duration(seconds)} for all {size} ranks to meet at {host}, port {port}."
    except (dist.DistError, OSError) as error:
        problem = f"{who} couldn't meet the other ranks at {host}, port {port}: {first_line(error)[:200]}"
    raise RefusedByRank(
        f"{problem}\nCheck that all have started, and that every machine reaches the first at that address. "
        "It comes from MASTER_ADDR, or from torchrun's --local-addr."
    )


def _meet_over_the_network(rank: int, size: int, timeout: float) -> Meeting:
    source = _source_towards_store() if rank else None
    shared_store, _, _ = next(dist.rendezvous("env://", rank, size))
    attempt = _agree_on_a_prefix(shared_store, rank, size)
    store = dist.PrefixStore(attempt, shared_store)
    arrival = _Arrival(rank, size, socket.gethostname(), source, interfaces.objection_to_users_interface())
    arrivals = [_Arrival(*values) for values in _exchange(store, "arrivals", arrival, size)]
    arrivals.sort(key=lambda other: other.rank)
    _check_numbering(arrivals)

    neighbours = [other.rank for other in arrivals if (other.host_name, other.source) == (arrival.host_name, source)]
    if not has_elastic_launcher():
        os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK") or str(neighbours.index(rank))
        os.environ["LOCAL_WORLD_SIZE"] = str(len(neighbours))
    other_machines = [other.source for other in arrivals if other.source]
    if not other_machines:
        interfaces.stay_on_loopback()
        return Meeting(store)

    for other in arrivals:
        if other.objection:
            raise Refused(other.objection)
    # The first machine's route to itself may be loopback, so it takes its route to another machine.
    address = interfaces.point_gloo_at(source or interfaces.source_address(other_machines[0]))
    listener = listen_at(address)
    contact = Contact(rank, arrival.host_name, address, listener.getsockname()[1])
    contacts = sorted(Contact(*values) for values in _exchange(store, "contacts", contact, size))
    return Meeting(store, Links(rank, contacts, listener, attempt, timeout))


def _source_towards_store() -> str | None:
    """Waits for the store to listen. Returns the address that this rank reaches it from, or None if it is local.

    A real connection shows which of a name's addresses works. PyTorch's own attempts would each print a stack trace.
    """
    host, port = store_address()
    time_to_warn = time.monotonic() + _SECONDS_BEFORE_WARNING
    while True:
        try:
            with socket.create_connection((host, port), _SECONDS_TO_CONNECT) as connection:
                source: str = connection.getsockname()[0]
                is_local = ip_address(source).is_loopback or source == connection.getpeername()[0]
                return None if is_local else source
        except OSError as error:
            if time.monotonic() > time_to_warn:
                time_to_warn = math.inf
                warning = f"Warning: {socket.gethostname()} can't reach {host}, port {port}, yet: {first_line(error)}"
                print(warning, file=sys.stderr, flush=True)  # `warn` would leave it to the first rank
            time.sleep(0.2)


def _agree_on_a_prefix(store: Any, rank: int, size: int) -> str:
    """Returns a name that the live ranks share, and that no earlier attempt had.

    torchrun's restart count won't do, since each machine counts only the failures of its own ranks. So each rank draws
    a new ticket, and the first answers all tickets until every rank has arrived.
    """
    if rank != 0:
        ticket = store.add("sapwood/tickets", 1)
        prefix: str = store.get(f"sapwood/ticket-{ticket}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix = f"attempt-{uuid.uuid4().hex}"
    answered = 0
    while 1 + store.add(f"{prefix}/arrived", 0) < size:  # adding zero reads a counter
        drawn = store.add("sapwood/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"sapwood/ticket-{ticket}", prefix)
        answered = drawn
        time.sleep(0.01)
    return prefix


def _exchange(store: Any, topic: str, values: tuple[Any, ...], size: int) -> list[list[Any]]:
    """Returns every rank's values, in the order in which they came. Two processes may claim the same rank."""
    place = store.add(topic, 1) - 1
    store.set(f"{topic}/{place}", json.dumps(values))
    return [json.loads(text) for text in store.multi_get([f"{topic}/{place}" for place in range(size)])]


def _check_numbering(arrivals: list[_Arrival]) -> None:
    """Refuses ranks that disagree on how many they are, or of which two have one number. They come sorted by rank."""
    for earlier, later in pairwise(arrivals):
        where = f"on {earlier.host_name} and {later.host_name}"
        if earlier.rank == later.rank:
            raise Refused(f"Two processes, {where}, both have RANK={later.rank}. Give each its own.")
        if earlier.size != later.size:
            raise Refused(f"Two ranks, {where}, have WORLD_SIZE={earlier.size} and {later.size}. Give all the same.")
