"""Which hosts a job runs on, and how many ranks on each."""

import dataclasses
import ipaddress
import re
from collections import Counter
from collections.abc import Iterable

from horovod.runner.base.parse_util import nearest, quote, read_text, whole_number
from horovod.runner.placement.allocation import allocated_slots

# A line for each of 100,000 cores fits.
HOSTFILE_LIMIT = 4 << 20

# Neither may start with a dash, or hold anything that ssh or a shell would interpret.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_USER = re.compile(r"\w[\w.@-]{0,252}", re.ASCII)

# The spellings of Open MPI, MPICH and Torque.
_KEYS = {
    "slots": "slots",
    "cpu": "slots",
    "count": "slots",
    "np": "slots",
    "max_slots": "max_slots",
    "port": "port",
    "user": "user",
    "username": "user",
}


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int
    user: str | None = None
    port: int | None = None


def choose_hosts(hosts: str | None, hostfile: str | None, size: int) -> list[Host]:
    """The hosts of a job in rank order, each once, with `size` slots between them.

    They come from `hosts` or `hostfile`, or else from a Slurm or LSF allocation, or else are this
    host alone. Raises ValueError.
    """
    if hosts is not None or hostfile is not None:
        return _fill(listed_hosts(hosts, hostfile), size, _source(hostfile))
    slots = allocated_slots(size) or {"localhost": size}
    try:
        return [Host(_checked_name(name), count) for name, count in slots.items()]
    except ValueError as error:
        raise ValueError(f"the allocation's list of hosts: {error}") from None


def listed_hosts(hosts: str | None, hostfile: str | None) -> list[Host]:
    """The hosts in `hosts` or `hostfile`, each once, with all its slots. Raises ValueError."""
    if hosts is not None and hostfile is not None:
        raise ValueError("both hosts and a hostfile were given; give only one")
    if hostfile is None:
        found = _merge([("hosts", hosts or "")])
    else:
        lines = read_text(hostfile, "hostfile", HOSTFILE_LIMIT).split("\n")
        found = hosts_in(lines, f"{hostfile}:")
    if not found:
        raise ValueError(f"{_source(hostfile)} lists no host")
    return found


def hosts_in(lines: Iterable[str], prefix: str, default: int | None = 1) -> list[Host]:
    """The hosts in a hostfile's lines. In a ValueError, `prefix` comes before the line's number.

    A host with no number of slots gets `default`; if that is None, it is an error.
    """
    places = ((f"{prefix}{n}", line.partition("#")[0]) for n, line in enumerate(lines, 1))
    return _merge(places, default)


def _source(hostfile: str | None) -> str:
    return "hosts" if hostfile is None else f"the hostfile {hostfile}"


def _merge(lines: Iterable[tuple[str, str]], default: int | None = 1) -> list[Host]:
    """Reads (place, text) pairs. A host keeps its first position, and its slots add up."""
    firsts: dict[tuple[str, int | None], tuple[str, Host]] = {}
    slots: Counter[tuple[str, int | None]] = Counter()
    known: dict[str, Host] = {}  # A node file repeats each line once for every core.
    for place, line in lines:
        for entry in filter(None, map(str.strip, line.split(","))):
            try:
                host = known[entry] = known.get(entry) or _parse_entry(entry, default)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            key = host.name.lower(), host.port
            first_place, first = firsts.setdefault(key, (place, host))
            if host.user != first.user:
                raise ValueError(
                    f"{place}: {host.name} was listed with another user before ({first_place}); "
                    "the ranks of one host must belong to one user"
                )
            slots[key] += host.slots
    return [dataclasses.replace(host, slots=slots[key]) for key, (_, host) in firsts.items()]


def _fill(hosts: list[Host], size: int, source: str) -> list[Host]:
    chosen = []
    left = size
    for host in hosts:
        if taken := min(host.slots, left):
            chosen.append(dataclasses.replace(host, slots=taken))
            left -= taken
    if left:
        raise ValueError(
            f"{size} processes were asked for, and {source} has only {size - left} "
            f"slot{'s' * (size - left != 1)}; give each host its number, as in NAME:SLOTS"
        )
    return chosen


def _parse_entry(entry: str, default: int | None) -> Host:
    # Spaces around = and after the colon of NAME:SLOTS mean nothing.
    tight = re.sub(r" ?= ?", "=", " ".join(entry.split()))
    address, *words = re.sub(r"(?<!:) ?: ?(?=\d)", ":", tight).split()
    if "=" in address and not address.startswith("-"):
        raise ValueError(f"{quote(entry)} does not start with a host's name")
    given = [_parse_word(word) for word in words]
    user, at, address = address.rpartition("@")
    name, count = _split_address(address, has_slots=any("slots" in key for key, _ in given))
    if at:
        given.append(("user", user))
    if count is not None:
        given.append(("slots", count))
    values: dict[str, str] = {}
    for key, value in given:
        if values.setdefault(key, value) != value:
            raise ValueError(f"{key} is given twice, as {quote(value)} and {quote(values[key])}")
    if "user" in values:
        _check_user(values["user"])
    name, slots = _checked_name(name), _slots_in(values, default)
    if slots is None:
        raise ValueError(f"{quote(entry)} is not NAME:SLOTS, and there is no --slots-per-host")
    return Host(name, slots, values.get("user"), _port_in(values))


def _parse_word(word: str) -> tuple[str, str]:
    if whole_number(word) is not None:
        return "slots", word
    key, equals, value = word.partition("=")
    if equals and (meaning := _KEYS.get(key.lower().replace("-", "_"))):
        return meaning, value
    if guess := nearest(key.partition(":")[0], _KEYS):
        raise ValueError(f"{quote(word)} is not understood; did you mean {guess}=...?")
    raise ValueError(
        f"{quote(word)} is not understood; a host's name may be followed by slots=, max_slots=, "
        "port= and user=, and the next host needs a new line or a comma"
    )


def _is_ipv6(text: str) -> bool:
    try:
        scope = ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False
    return scope is None or bool(_NAME.fullmatch(scope))


def _split_address(address: str, has_slots: bool) -> tuple[str, str | None]:
    """NAME, NAME:SLOTS, or either with an IPv6 address, in brackets or not."""
    if (bracketed := re.fullmatch(r"\[([^]]*)\](?::(.*))?", address)) and _is_ipv6(bracketed[1]):
        return bracketed[1], bracketed[2]
    name, colon, count = address.rpartition(":")
    if _is_ipv6(address):
        if not has_slots and _is_ipv6(name) and count.isdecimal():
            raise ValueError(
                f"{quote(address)} may or may not end in a number of slots; "
                f"write [{name}]:{count} or [{address}]"
            )
        return address, None
    return (name, count) if colon else (address, None)


def _checked_name(name: str) -> str:
    if _is_ipv6(name):
        return ipaddress.IPv6Address(name).compressed
    if name.startswith("-"):
        raise ValueError(f"{quote(name)} is not a host's name: it starts with '-'")
    # ssh would take a bare number for an address.
    if not _NAME.fullmatch(name) or name.isdecimal():
        raise ValueError(
            f"{quote(name)} is not a host's name or address; write NAME, NAME:SLOTS or NAME slots=N"
        )
    return name


def _check_user(user: str) -> None:
    if not _USER.fullmatch(user):
        raise ValueError(f"{quote(user)} is not a user's name")


def _slots_in(values: dict[str, str], default: int | None) -> int | None:
    counts = []
    for key in filter(values.__contains__, ("slots", "max_slots")):
        if (count := whole_number(values[key])) is None:
            raise ValueError(
                f"{key} is {quote(values[key])}; it must be a whole number, "
                f"as in NAME:SLOTS or NAME {key}=2"
            )
        counts.append(count)
    if counts != sorted(counts):
        raise ValueError(f"slots is {counts[0]}, which is more than max_slots, {counts[1]}")
    return counts[0] if counts else default


def _port_in(values: dict[str, str]) -> int | None:
    return parse_port(values["port"]) if "port" in values else None


def parse_port(text: str) -> int:
    port = whole_number(text)
    if port is None or not 0 < port < 1 << 16:
        raise ValueError(f"the port is {quote(text)}; it must be a number from 1 to 65535")
    return port
