"""Writes the launcher's own messages."""

import contextlib
import sys
from itertools import groupby


def tell_user(text: str) -> None:
    with contextlib.suppress(OSError):  # Nobody may be reading any more.
        for line in text.splitlines():
            print(f"horovodrun: {line}", file=sys.stderr)


def list_ranks(ranks: list[int]) -> str:
    """Such as "ranks 0, 1, 4-9", of ranks in ascending order."""
    parts = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}"
