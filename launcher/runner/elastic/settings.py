"""An elastic job's settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from horovod.runner.base.console import tell_user
from horovod.runner.elastic.discovery import FixedHosts, HostDiscovery, HostDiscoveryScript
from horovod.runner.placement.hosts import choose_hosts, listed_hosts

_COOLDOWN = (5.0, 300.0)


@dataclass
class Elasticity:
    """Raises ValueError if the numbers make no sense."""

    discovery: HostDiscovery
    first: int  # How many slots there must be before any worker is started.
    least: int
    most: int | None = None
    reset_limit: int | None = None
    cooldown: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.least <= self.first <= (self.most or self.first):
            raise ValueError(
                f"--min-np is {self.least}, -np is {self.first} and --max-np is {self.most}; each "
                "must be at least 1, and at least the one before"
            )
        if self.reset_limit is not None and self.reset_limit < 0:
            raise ValueError(f"--reset-limit is {self.reset_limit}; it must not be negative")
        shortest, longest = self.cooldown_range if len(self.cooldown_range) == 2 else (0, -1)
        if not 0 <= shortest <= longest < math.inf:
            raise ValueError(
                f"--blacklist-cooldown-range is {list(self.cooldown_range)}; it must be the least "
                "and the most seconds, in that order"
            )

    @property
    def cooldown_range(self) -> Sequence[float]:
        return _COOLDOWN if self.cooldown is None else self.cooldown


def choose_elasticity(
    hosts: str | None,
    hostfile: str | None,
    script: str | None,
    slots: int | None,
    size: int | None,
    least: int | None,
    most: int | None,
    reset_limit: int | None,
    cooldown: Sequence[float] | None,
) -> Elasticity | None:
    """From horovodrun's flags. None if they ask for a fixed set of ranks."""
    if script is None and least is None:
        others = {
            "--max-np": most,
            "--slots-per-host": slots,
            "--reset-limit": reset_limit,
            "--blacklist-cooldown-range": cooldown,
        }
        if given := [flag for flag, value in others.items() if value is not None]:
            tell_user(
                f"warning: {' and '.join(given)} will do nothing, since the job is not elastic; "
                "--min-np or --host-discovery-script would make it so"
            )
        return None
    first = size or least or 1
    discovery: HostDiscovery
    if script is not None:
        if hosts is not None or hostfile is not None:
            raise ValueError("both hosts and --host-discovery-script were given; give only one")
        discovery = HostDiscoveryScript(script, slots)
    elif hosts is None and hostfile is None:
        discovery = FixedHosts(choose_hosts(None, None, first))
    else:
        choose_hosts(hosts, hostfile, first)  # Raises if there are too few slots.
        discovery = FixedHosts(listed_hosts(hosts, hostfile))
    return Elasticity(discovery, first, least or first, most, reset_limit, cooldown)
