"""Machines made of Linux namespaces, on a switch of their own. Nothing leads from them to this machine's network.

Each has a name that resolves to loopback on itself, as on Debian and Ubuntu, and an interface that leads nowhere.
"""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

NAMES = ("first", "second", "third")
INTERFACE = "fabric"
# Mounts a file system that nobody serves, so that every access blocks, as it does on an NFS mount that is cut off.
UNSERVED = 'exec 9<>/dev/fuse && mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 unserved "$0"'


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


class Machine:
    """A set of namespaces, which lasts as long as the processes in it."""

    def __init__(self, name, address, holder, folder):
        self.name = name
        self.address = address
        self.log = folder / f"{name}.log"
        self._holder = holder
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount"]
        self._started = []

    def run(self, *words):
        run(*self._enter, *words)

    def start(self, command, environment=None):
        """Starts a command here. What it says is added to `log`."""
        with self.log.open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
            self._started.append(subprocess.Popen([*self._enter, *command], env=environment, stderr=log))
        return self._started[-1]

    def lose_folder(self, folder):
        self._started.append(_hold([*self._enter, "sh", "-c", f"{UNSERVED} && echo && read _", folder]))

    def kill(self):
        """Kills all that was started here, at one stroke: no process sees another go."""
        network = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        assert network != os.readlink("/proc/self/ns/net")
        while processes := [process for process in _in_network(network) if process.pid != self._holder.pid]:
            for action in psutil.Process.suspend, psutil.Process.kill:
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        action(process)
        for process in self._started:
            process.wait()


class Network:
    def __init__(self, switch, machines):
        self._switch = switch
        self.machines = machines

    def unplug(self, machine):
        """The switch drops the machine's packets, and neither end is told."""
        self._switch.run("ip", "link", "set", machine.name, "nomaster")

    def separate(self, *machines):
        """These can't reach each other, and still reach the rest."""
        for machine in machines:
            self._switch.run("bridge", "link", "set", "dev", machine.name, "isolated", "on")


@contextmanager
def network(folder, count=2, ipv6=False):
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux, root and iproute2's ip")
    pattern = "2001:db8::{}" if ipv6 else "192.0.2.{}"
    addresses = {name: pattern.format(number) for number, name in enumerate(NAMES[:count], 1)}
    prefix = f"sapwood-{uuid.uuid4().hex[:12]}"
    # The names go once the wiring is done, so that not even a killed test leaves a namespace behind.
    with ExitStack() as lasting:
        with ExitStack() as names:
            for name in "switch", *addresses:
                run("ip", "netns", "add", f"{prefix}-{name}")
                names.callback(run, "ip", "netns", "delete", f"{prefix}-{name}")
            switch, *machines = (
                lasting.enter_context(_machine(f"{prefix}-{name}", name, addresses, folder))
                for name in ("switch", *addresses)
            )
            switch.run("ip", "link", "add", "switch", "up", "type", "bridge", "mcast_snooping", "0")
            for machine in machines:
                peer = ("peer", "name", INTERFACE, "netns", f"{prefix}-{machine.name}")
                run("ip", "-n", f"{prefix}-switch", "link", "add", machine.name, "type", "veth", *peer)
                switch.run("ip", "link", "set", machine.name, "master", "switch", "up")
                address = (f"{machine.address}/64", "nodad") if ipv6 else (f"{machine.address}/24",)
                machine.run("ip", "address", "add", *address, "dev", INTERFACE)
                machine.run("ip", "link", "set", INTERFACE, "up")
        yield Network(switch, machines)


@contextmanager
def _machine(namespace, name, addresses, folder):
    known = {"localhost": "127.0.0.1"} | addresses | {name: "127.0.1.1"}
    (folder / f"{name}.hosts").write_text("".join(f"{address} {host}\n" for host, address in known.items()))
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    script = f"""
        hostname {name}
        mount --bind "$0/{name}.hosts" /etc/hosts
        mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
        ip link set lo up
        ip link add docker0 up type bridge
        ip address add 198.51.100.1/24 dev docker0
        echo
        read _
    """
    with _hold(
        ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount", "sh", "-ec", script, folder]
    ) as holder:
        machine = Machine(name, addresses.get(name), holder, folder)
        try:
            yield machine
        finally:
            machine.kill()


def _hold(command):
    """Starts a script that prints a line when it is ready, and that then waits for its input to close."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline(), command
    return process


def _in_network(network):
    for process in psutil.process_iter():
        with suppress(OSError):
            if str(Path(f"/proc/{process.pid}/ns/net").readlink()) == network:
                yield process
