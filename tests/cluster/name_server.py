"""A stand-in for a cluster's DNS: `name_server.py ADDRESS FOLDER`.

FOLDER/known has a file for each name, with its IPv4 address. Each other name that is asked for
gets NXDOMAIN, and a file in FOLDER/missed.
"""

import socket
import struct
import sys
from pathlib import Path

HEADER, TYPE_A, NXDOMAIN = 12, 1, 3


def answer(query, folder):
    labels, end = [], HEADER
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode())
        end += 1 + length
    name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, end + 1)
    code, record = 0, b""
    if not (folder / "known" / name).exists():
        (folder / "missed" / name).touch()
        code = NXDOMAIN
    elif kind == TYPE_A:
        address = socket.inet_aton((folder / "known" / name).read_text())
        record = struct.pack("!HHHIH", 0xC000 | HEADER, TYPE_A, 1, 0, 4) + address
    header = query[:2] + struct.pack("!5H", 0x8580 | code, 1, bool(record), 0, 0)
    return header + query[HEADER : end + 5] + record


if __name__ == "__main__":
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((sys.argv[1], 53))
        print("ready", flush=True)
        while True:
            query, client = server.recvfrom(512)
            server.sendto(answer(query, Path(sys.argv[2])), client)
