"""This machine's IPv4 addresses and ports."""

import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...trainer.errors import UserError


class Meeting(NamedTuple):
    """Where one launch's ranks meet, as one node sees it."""

    address: str
    port: int
    node: int


def _interfaces() -> dict[str, str]:
    """By address."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = psutil.net_if_addrs().items()
    return {one.address: name for name, some in found for one in some if one.family == socket.AF_INET and name in up}


def own_address(asked: str | None) -> str:
    """The one at which other nodes reach this one. `asked` is an address, a host name or an interface."""
    interfaces, resolved = _interfaces(), []
    if named := [address for address, name in interfaces.items() if name == asked]:
        return named[0]
    with suppress(OSError, UnicodeError):
        resolved = [socket.gethostbyname(asked or socket.gethostname())]
    if asked is None:  # many machines give their own name a loopback address
        return min([*(a for a in resolved if a in interfaces), *interfaces], key=lambda a: a.startswith("127."))
    if not resolved or resolved[0] not in interfaces:
        raise UserError(f"launch.address={asked} is not node 0, which has {', '.join(map(str, interfaces.items()))}")
    return resolved[0]


def interface_towards(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # which only asks the routing table
        return _interfaces().get(probe.getsockname()[0])
    return None


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as server:
        return server.getsockname()[1]
