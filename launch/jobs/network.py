"""This machine's IPv4 addresses and ports."""

import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...trainer.errors import UserError

_LONGEST_SILENCE = 120.0


class Meeting(NamedTuple):
    """Where one launch's ranks meet, as one node sees it."""

    address: str
    port: int
    node: int


def _interfaces() -> dict[str, str]:
    """The name of each interface that is up, by its address."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and name in up
    }


def _resolved(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None


def own_address(asked: str | None) -> str:
    """The address at which other nodes reach this one. `asked` is an address, a host name or an interface."""
    interfaces = _interfaces()
    for address, name in interfaces.items():
        if name == asked:
            return address
    resolved = _resolved(asked or socket.gethostname())
    if asked is None:
        # That of its host name, unless that is a loopback address, as on many machines, and there is another.
        candidates = sorted(interfaces, key=lambda address: address != resolved)
        return min(candidates, key=lambda address: address.startswith("127."))
    if resolved is None or resolved not in interfaces:
        raise UserError(f"launch.address={asked} is not node 0, which has {', '.join(map(str, interfaces.items()))}")
    return resolved


def interface_towards(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # which only asks the routing table
        return _interfaces().get(probe.getsockname()[0])
    return None


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as server:
        return server.getsockname()[1]


def patience(timeout: float) -> float:
    """The silence after which a node is lost. It is under launch.timeout, or the ranks' own errors would hide that."""
    return min(_LONGEST_SILENCE, max(2.0, timeout / 2))
