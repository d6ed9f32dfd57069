"""Reads the dynamic section of a program or a shared library, without loading it."""

import struct

_SHT_DYNAMIC = 6
_DT_RPATH, _DT_RUNPATH = 15, 29


def read_dynamic(path: str) -> tuple[bytes, list[str]]:
    """The file's dynamic string table, and the folders of its RPATH or RUNPATH.

    Both are empty for anything but a readable 64-bit ELF file with section headers.
    """
    try:
        return _read_dynamic(path)
    except (OSError, ValueError, LookupError, OverflowError, MemoryError, struct.error):
        return b"", []


def _read_dynamic(path: str) -> tuple[bytes, list[str]]:
    with open(path, "rb") as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        magic, table, entry_size, count = struct.unpack("=5s35xQ10xHH", read(0, 62))
        if magic != b"\x7fELF\x02":
            return b"", []
        # For each section: its type, offset, size and linked section.
        sections = list(struct.iter_unpack("=4xI16xQQI20x", read(table, entry_size * count)))
        ((_, offset, size, link),) = (one for one in sections if one[0] == _SHT_DYNAMIC)
        names = read(*sections[link][1:3])
        folders = []
        for tag, start in struct.iter_unpack("=qQ", read(offset, size)):
            if tag in (_DT_RPATH, _DT_RUNPATH):
                text = names[start : names.index(0, start)].decode(errors="surrogateescape")
                folders += text.split(":")
        return names, folders
