"""Starting a thread, as Horovod's helper does."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Starts `target(*args)`, and returns its thread. With `silent`, its error is dropped."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {args!r}")

    def run() -> None:
        with contextlib.suppress(*[BaseException] * silent):
            target(*args)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread
