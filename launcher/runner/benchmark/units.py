"""Sizes in bytes, as people write them."""

import re

from horovod.runner.base.parse_util import quote

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """`4`, `64K` or `1GiB`. All units are powers of 1024, as in nccl-tests."""
    match = re.fullmatch(r"(?i)([0-9]{1,13}) ?(?:([KMG])(?:i?B)?|B)?", text.strip())
    if not match or not int(match[1]):
        raise ValueError(f"{quote(text)} is not a size, such as 4, 64K, 16M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def show_size(size: int) -> str:
    """The exact size, in the largest unit that divides it."""
    power = max(power for power in range(len(_UNITS)) if size % 1024**power == 0)
    return f"{size >> 10 * power} {_UNITS[power]}"
