"""Finds the end of the outermost backward pass."""

import weakref
from typing import Protocol

from horovod.torch import _internals


class Listener(Protocol):
    @property
    def name(self) -> str: ...

    def pass_ended(self) -> None: ...


class _Pass:
    """Autograd holds the only reference, so a pass that raises leaves nothing behind."""

    def __init__(self) -> None:
        self.listeners: set[Listener] = set()

    def _move_to_current_pass(self) -> None:
        for listener in self.listeners:
            listen(listener)

    def end(self) -> None:
        if not _internals.continue_in_outer_pass(self._move_to_current_pass):
            # In one order on every rank, whichever optimizer's gradients came first.
            for listener in sorted(self.listeners, key=lambda listener: listener.name):
                listener.pass_ended()


_running: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def listen(listener: Listener) -> None:
    """From within a backward pass: has `listener` told, once, when the outermost one ends."""
    running = _running.get(_internals.current_pass())
    if running is None:
        running = _running[_internals.current_pass()] = _Pass()
        _internals.at_end_of_pass(running.end)
    running.listeners.add(listener)
