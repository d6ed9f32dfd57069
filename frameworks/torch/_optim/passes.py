"""Finds the end of the outermost backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

from horovod.torch import _internals


class _Pass:
    """Autograd holds the only reference, so a pass that raises leaves nothing behind."""

    def __init__(self, callback: Callable[[set[Any]], None]) -> None:
        self.callback = callback
        self.reached: set[Any] = set()

    def _move_to_current_pass(self) -> None:
        for item in self.reached:
            report_at_end(self.callback, item)

    def end(self) -> None:
        if not _internals.continue_in_outer_pass(self._move_to_current_pass):
            self.callback(self.reached)


_running: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def report_at_end(callback: Callable[[set[Any]], None], item: Any) -> None:
    """Call it in a backward pass. `callback` gets all the items when the outermost pass ends."""
    running = _running.get(_internals.current_pass())
    if running is None:
        running = _running[_internals.current_pass()] = _Pass(callback)
        _internals.at_end_of_pass(running.end)
    running.reached.add(item)
