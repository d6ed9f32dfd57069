"""Helpers for parsing hostfiles, config files and flags."""

import codecs
import difflib
import re
from collections.abc import Iterable

_LONGEST_QUOTE = 60


def read_text(path: str, kind: str, limit: int) -> str:
    """The text of a file or pipe of at most `limit` bytes, with plain newlines and no BOM."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read the {kind} '{path}': {error.strerror}") from None
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise ValueError(f"{path}: it is larger than {size}, the limit for a {kind}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bad bytes are replaced, since a comment may be in any encoding. In a name or value, the
    # replacement character is refused later.
    text = data.decode("utf-16" if wide else "utf-8", errors="replace")
    text = re.sub(r"\r{1,2}\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise ValueError(f"{path}:{line}: it has a NUL byte; save the {kind} as UTF-8 text")
    return text


def quote(text: str) -> str:
    """`text` as a message shows it: short, and with what cannot be printed spelt out."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(word[:_LONGEST_QUOTE].lower(), known, 1)), None)


def whole_number(text: str) -> int | None:
    """Plain decimal digits as a number. `int` takes much else, and fails on very long ones."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
