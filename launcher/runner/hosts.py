"""Which hosts a job asks for."""

import socket


def check_hosts(hosts: str, size: int) -> None:
    """Raises unless `hosts`, as in "localhost:4", gives `size` slots and all on this host."""
    own_names = {"localhost", "127.0.0.1", socket.gethostname().lower()}
    slots = 0
    for entry in hosts.split(","):
        name, colon, count = entry.strip().partition(":")
        if not name or (colon and not (count.isdecimal() and int(count) > 0)):
            raise ValueError(f"hosts has '{entry}'; each entry must be NAME or NAME:SLOTS")
        if name.lower() not in own_names:
            raise ValueError(
                f"hosts names '{name}', and this release runs on one host only; list localhost"
            )
        slots += int(count or 1)
    if slots < size:
        raise ValueError(f"{size} processes were asked for, and hosts has only {slots} slots")
