"""Chooses the network interface on which a rank listens.

Left alone, gloo listens at the address that the machine's name resolves to, which is often loopback.
"""

import os
import socket
import sys
from ipaddress import ip_address

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ANY_PORT = 9


def stay_on_loopback(overrides_user: bool = False) -> None:
    """Keeps ranks that are all on this machine from listening on its network."""
    for name in GLOO_INTERFACE, "NCCL_SOCKET_IFNAME":
        if overrides_user or not os.environ.get(name):
            os.environ[name] = _LOOPBACK


def family_of(address: str) -> socket.AddressFamily:
    """Returns whether a numeric address is of IPv4 or IPv6."""
    return socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET


def source_address(destination: str) -> str:
    """Returns this machine's address on its route to a numeric address. Connecting a UDP socket sends nothing."""
    with socket.socket(family_of(destination), socket.SOCK_DGRAM) as unsent:
        unsent.connect((destination, _ANY_PORT))
        return str(unsent.getsockname()[0])


def objection_to_users_interface() -> str | None:
    """Returns why other machines couldn't reach the interface that the user chose for gloo, or None."""
    chosen = _chosen_interface()
    addresses = _addresses_by_interface().get(chosen)
    if chosen and (not addresses or ip_address(addresses[0]).is_loopback):
        return (
            f"{GLOO_INTERFACE} is {chosen}, but {socket.gethostname()} has no such interface that other machines can "
            "reach. Unset it, and each machine takes the one that leads to the others."
        )
    return None


def point_gloo_at(source: str) -> str:
    """Has gloo use the interface that has the address `source`, unless the user chose another.

    Returns the address at which gloo will listen, which is the interface's first.
    """
    addresses = _addresses_by_interface()
    if not _chosen_interface():
        routed = next((name for name in addresses if source in addresses[name]), _LOOPBACK)
        if routed == _LOOPBACK:  # some clusters route to an address on loopback, which no interface's name can give
            return source
        os.environ[GLOO_INTERFACE] = routed
    return addresses[_chosen_interface()][0]


def _chosen_interface() -> str:
    """Returns the first interface that gloo is told to use, or an empty string."""
    return os.environ.get(GLOO_INTERFACE, "").split(",")[0]


def _addresses_by_interface() -> dict[str, list[str]]:
    """Returns each interface's IP addresses, in the order in which gloo tries them: IPv4 first."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
