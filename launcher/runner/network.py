"""What this host is called and how it is connected."""

import contextlib
import fcntl
import ipaddress
import socket
import struct

_SIOCGIFADDR = 0x8915


def is_plainly_this_host(name: str) -> bool:
    """What can be told without asking a name server."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.lower() in ("localhost", socket.gethostname().lower())


def is_this_host(name: str) -> bool:
    """May wait for a name server. A name that it does not know may still be one that ssh knows."""
    if is_plainly_this_host(name):
        return True
    try:
        found = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in found:
        # This sends nothing. It asks which address the route starts from.
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            if probe.getsockname()[0] == address[0] or is_plainly_this_host(str(address[0])):
                return True
    return False


def interfaces() -> dict[str, str | None]:
    """Each interface's IPv4 address, if it has one."""
    found: dict[str, str | None] = {}
    # A sandbox may allow no network at all.
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            found[name] = None
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
