"""The ranks of test_guards.py."""

import contextlib
import os
import resource

import events
from faults.rank import RANK, await_file, join, say, train
from horovod.runner.transport import sockets


def pause_before_and_after_joining(folder):
    say("started", os.getpid())
    if RANK == 1:
        await_file(f"{folder}/join")
    join()
    if RANK == 1:
        await_file(f"{folder}/finish")
    train(3)


def meet_at_rank_0s_port(port, folder):
    os.environ["HOROVOD_RENDEZVOUS"] = f"127.0.0.1:{port}"
    if RANK == 1:
        await_file(f"{folder}/join")
    join()


def serve_with_few_descriptors():
    def serve(connection):
        sockets.admit(connection, "key")
        connection.send(b"!")

    sockets.SECONDS_TO_SAY_HELLO = 0.2
    # The server starts once the guest has spoken, who is therefore never too slow for it.
    listener, address = sockets.listen("test")
    if os.fork() == 0:
        *_strangers, guest = (sockets.connect(address) for _ in range(201))
        guest.sendall(b"key")
        events.mark("spoken")
        guest.settimeout(80)
        say(guest.recv(1))
        os._exit(0)
    events.await_mark("spoken")
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
    with contextlib.closing(sockets.Server("test", serve, listener)):
        os.wait()
