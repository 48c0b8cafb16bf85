"""Which address to give to peers, and where to listen. Names are resolved anew for each question."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from .settings import Endpoint

_SIOCGIFADDR = 0x8915


def resolve(host: str) -> list[str]:
    try:
        return list(dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))
    except (OSError, UnicodeError):
        return []


def _parse(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(address)
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    """Whether the address is spelt as loopback. A host's own name may resolve to 127.0.1.1 only there, so it is not."""
    return address == "localhost" or (
        (parsed := _parse(address)) is not None and (parsed.is_loopback or parsed.is_unspecified)
    )


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def own_addresses(host: str) -> list[str]:
    """Those addresses of `host` that are this machine's."""
    found = []
    for address in resolve(host):
        with contextlib.suppress(OSError), socket.socket(_family(address)) as probe:
            probe.bind((address, 0))
            found.append(address)
    return found


def advertised(endpoints: Sequence[Endpoint]) -> str | None:
    """The address from which we reach the store, since the peers are on its network too. None if it is not known yet.

    An endpoint on loopback says nothing: the others may know this node by its name, or each have a member of etcd.
    """
    sources = []
    for endpoint in endpoints:
        for address in resolve(endpoint.host):
            # Connecting a datagram socket sends nothing. It only picks the route.
            with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, endpoint.port))
                source = str(probe.getsockname()[0])
                sources.append(endpoint.host if is_loopback(source) and not is_loopback(endpoint.host) else source)
    if sources and all(map(is_loopback, sources)):
        name = socket.gethostname()
        sources += [
            name if is_loopback(address) else address for address in sorted(own_addresses(name), key=is_loopback)
        ]
    return min(sources, key=is_loopback, default=None)


def listen(address: str, port: int) -> socket.socket:
    """Listen on `address` if it is an IP address of ours. Else on all, since a name may mean another to the peers."""
    address = "127.0.0.1" if address == "localhost" else address
    if _parse(address) is not None:
        try:
            return socket.create_server((address, port), family=_family(address), backlog=4096)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:  # that one is translated on its way here
                raise
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)


def interface_for_gloo(address: str) -> str | None:
    """gloo listens where the host's name resolves to. If that is nowhere or loopback, the interface of `address`."""
    parsed = _parse(address)
    if parsed is None or parsed.is_loopback or not all(map(is_loopback, own_addresses(socket.gethostname()))):
        return None
    if parsed.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == parsed.packed.hex()), None)
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as probe:
            if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == parsed.packed:
                return name
    return None
