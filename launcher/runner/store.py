"""The rendezvous store, through which ranks find one another in `init()`.

It listens on a Unix socket with an abstract name, which no network reaches, and serves only its
own user's processes that show the job's key; on other hosts, an agent's socket stands for it. A
frame is a 32-bit little-endian length and then fields, each a length and bytes. Requests:

    hello KEY VERSION RANK         first on each connection
    gather RANKS SECONDS CARD      answered with each listed rank's card, once all have asked
    blame RANK                     this rank is failing because of that one; no answer

An answer is "ok" and any cards, or one of "refused", "lost" and "timeout" and the reason.
"""

import hmac
import secrets
import select
import socket
import struct
import threading
from dataclasses import dataclass, field

import horovod
from horovod.runner.sockets import SECONDS_TO_SAY_HELLO, Server, read_exactly

_LENGTH = struct.Struct("<I")
_LARGEST_REQUEST = 1 << 20
_LARGEST_HELLO = 1 << 10
# What a rank sent before it exited is already on its way. But a child that it forked may keep its
# connection open, and then nothing shows that no more will come.
_SECONDS_FOR_LAST_WORDS = 1.0


def encode_frame(fields: list[bytes]) -> bytes:
    body = b"".join(_LENGTH.pack(len(one)) + one for one in fields)
    return _LENGTH.pack(len(body)) + body


def read_frame(connection: socket.socket, limit: int = _LARGEST_REQUEST) -> list[bytes]:
    (size,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size))
    if size > limit:
        raise ValueError("the frame is too large")
    body, fields = read_exactly(connection, size), []
    while body:
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        if end > len(body):
            raise ValueError("a field runs past its frame")
        fields.append(body[_LENGTH.size : end])
        body = body[end:]
    return fields


def list_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


@dataclass
class _Gathering:
    cards: dict[int, bytes] = field(default_factory=dict)
    answer: list[bytes] | None = None


class Store:
    """Serves from threads of its own until it is closed. Any thread may call its methods."""

    def __init__(self, size: int) -> None:
        self.key = secrets.token_hex(32)
        self._size = size
        self._changed = threading.Condition()
        self._gatherings: dict[tuple[int, ...], _Gathering] = {}
        self._connections: dict[int, socket.socket] = {}
        self._exited: set[int] = set()
        self._blamed: dict[int, int] = {}
        self._server = Server("store", self._serve)
        self.address = self._server.address

    def close(self) -> None:
        self._server.close()

    def rank_exited(self, rank: int) -> None:
        with self._changed:
            self._exited.add(rank)
            self._changed.notify_all()

    def blamed_by(self, rank: int) -> int | None:
        """The rank whose end made `rank` fail, if it has said so. `rank` must have exited."""
        with self._changed:
            self._changed.wait_for(
                lambda: rank in self._blamed or rank not in self._connections,
                _SECONDS_FOR_LAST_WORDS,
            )
            return self._blamed.get(rank)

    def _serve(self, connection: socket.socket) -> None:
        try:
            rank = self._admit(connection)
            while rank is not None:
                kind, *arguments = read_frame(connection)
                if kind == b"gather":
                    members, seconds, card = arguments
                    answer = self._gather(
                        rank, tuple(map(int, members.split())), float(seconds), card
                    )
                    connection.sendall(encode_frame(answer), socket.MSG_NOSIGNAL)
                elif kind == b"blame":
                    (culprit,) = arguments
                    with self._changed:
                        self._blamed[rank] = int(culprit)
                        self._changed.notify_all()
                else:
                    return
        finally:
            with self._changed:
                self._connections = {
                    rank: other
                    for rank, other in self._connections.items()
                    if other is not connection
                }
                self._changed.notify_all()

    def _admit(self, connection: socket.socket) -> int | None:
        connection.settimeout(SECONDS_TO_SAY_HELLO)
        kind, key, version, rank_text = read_frame(connection, _LARGEST_HELLO)
        connection.settimeout(None)
        rank = int(rank_text)
        with self._changed:
            if kind != b"hello" or not hmac.compare_digest(key, self.key.encode()):
                refusal = "HOROVOD_SECRET_KEY is not this job's key"
            elif version.decode() != horovod.__version__:
                refusal = (
                    f"rank {rank} has horovod-ng {version.decode()}, and horovodrun has "
                    f"{horovod.__version__}; use the horovodrun of the script's own environment"
                )
            elif not 0 <= rank < self._size:
                refusal = f"HOROVOD_RANK is {rank}, and the job has {self._size} ranks"
            elif self._is_connected(rank):
                refusal = (
                    f"another process is already rank {rank}; if this is its child, such as a "
                    "data loader's worker, call init() under `if __name__ == '__main__':`"
                )
            else:
                refusal = ""
                self._connections[rank] = connection
                self._blamed.pop(rank, None)
        answer = [b"refused", refusal.encode()] if refusal else [b"ok"]
        connection.sendall(encode_frame(answer), socket.MSG_NOSIGNAL)
        return None if refusal else rank

    def _is_connected(self, rank: int) -> bool:
        if rank not in self._connections:
            return False
        # Asks the socket, since its own thread may not yet have seen that it has closed.
        poller = select.poll()
        poller.register(self._connections[rank], select.POLLRDHUP)
        return not poller.poll(0)

    def _gather(
        self, rank: int, members: tuple[int, ...], seconds: float, card: bytes
    ) -> list[bytes]:
        with self._changed:
            gathering = self._gatherings.setdefault(members, _Gathering())
            gathering.cards[rank] = card

            def missing() -> list[int]:
                return [member for member in members if member not in gathering.cards]

            def lost() -> list[int]:
                return [member for member in members if member in self._exited]

            self._changed.wait_for(lambda: gathering.answer or not missing() or lost(), seconds)
            if gathering.answer is None:
                if not missing():
                    gathering.answer = [b"ok", *(gathering.cards[member] for member in members)]
                elif lost():
                    reason = f"{list_ranks(lost())} exited without joining the job"
                    gathering.answer = [b"lost", reason.encode()]
                else:
                    reason = (
                        f"{list_ranks(missing())} did not call init() within {seconds:g} s; if "
                        "starting takes longer, raise --start-timeout"
                    )
                    gathering.answer = [b"timeout", reason.encode()]
                del self._gatherings[members]
                self._changed.notify_all()
            return gathering.answer
