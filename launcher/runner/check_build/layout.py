"""Lays text out in aligned columns."""

import re
from collections.abc import Sequence

WIDTH = 100
_INDENT = " " * 4
_ARROW = "-> "

# The cells that are aligned, and then the paragraphs of the last column.
Row = tuple[Sequence[str], Sequence[str]]


def remedy(text: str) -> str:
    return text and _ARROW + text


def _wrapped(paragraph: str, width: int) -> list[str]:
    """Breaks no path and no `command`, so that either can be copied."""
    hanging = " " * len(_ARROW) * paragraph.startswith(_ARROW)
    # Scripts search for Horovod's ticks, and a library's message may hold anything.
    paragraph = re.sub(r"\[([X ])\]", r"(\1)", " ".join(paragraph.split()))
    paragraph = "".join(letter if letter.isprintable() else "?" for letter in paragraph)
    lines: list[str] = []
    for word in re.findall(r"(?:`[^`]*`|\S)+", paragraph):
        if lines and len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(hanging + word if lines else word)
    return lines


def table(title: str, rows: Sequence[Row]) -> list[str]:
    """A blank line, the title and the rows; or nothing, with no rows."""
    if not rows:
        return []
    columns = zip(*(cells for cells, _ in rows), strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    lines = ["", f"{title}:"]
    for cells, paragraphs in rows:
        start = _INDENT + "".join(map(str.ljust, cells, widths))
        room = max(WIDTH - len(start), WIDTH // 2)
        for line in [line for text in paragraphs for line in _wrapped(text, room)] or [""]:
            lines.append((start + line).rstrip())
            start = " " * len(start)
    return lines
