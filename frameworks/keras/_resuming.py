"""Keeps the ranks together when a callback restores a checkpoint as `fit()` begins.

Such a callback is usually on the root alone, and comes after ours. `fit()` reads its first epoch
right after the callbacks' `on_train_begin`, so Keras's `CallbackList` is patched to call us then.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from horovod.common.collectives import gather_by_rank
from horovod.common.constants import WITHOUT_JOINED
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.job import place
from horovod.common.process_sets import global_process_set

_NAME = "BroadcastGlobalVariablesCallback"


@functools.cache
def patch_callback_lists(package: Any) -> None:
    plain = package.callbacks.CallbackList.on_train_begin

    @functools.wraps(plain)
    def on_train_begin(self: Any, *arguments: Any, **keywords: Any) -> None:
        begin = functools.partial(plain, self, *arguments, **keywords)
        ours = [one for one in self.callbacks if hasattr(type(one), "_around_train_begin")]
        ours[0]._around_train_begin(self.callbacks, begin) if ours else begin()

    package.callbacks.CallbackList.on_train_begin = on_train_begin


def _gather(own: Any) -> dict[int, Any]:
    return gather_by_rank(own, _NAME, global_process_set, WITHOUT_JOINED)


def _may_load_weights(callback: Any) -> bool:
    package = str(getattr(callback.on_train_begin, "__module__", "")).partition(".")[0]
    is_known = package in ("keras", "tf_keras", "horovod")
    return not is_known or bool(getattr(callback, "load_weights_on_restart", False))


class _Plan(NamedTuple):
    """What a rank's callbacks may do."""

    may_load_weights: bool
    backup_folder: str | None
    has_local_variables: bool


def _position(model: Any, steps: int | None) -> tuple[int, int] | None:
    """The epoch and the step at which `BackupAndRestore` has told `fit()` to go on, if it has."""
    if hasattr(model, "_maybe_load_initial_counters_from_ckpt"):  # Keras 2.
        epoch, step = model._maybe_load_initial_counters_from_ckpt(steps, None)
    else:
        epoch, step = model._initial_epoch, 0
    return None if epoch is None else (int(epoch), int(step))


def _go_to(model: Any, position: tuple[int, int] | None) -> None:
    name = "_maybe_load_initial_counters_from_ckpt"
    if not hasattr(model, name):
        model._initial_epoch = position and position[0]
        return

    def once(steps_per_epoch: Any, initial_epoch: int) -> tuple[int, int]:
        del vars(model)[name]
        return position or (initial_epoch, 0)

    vars(model)[name] = once


class Outcome(NamedTuple):
    has_resumed: bool
    may_have_loaded: bool


def begin_together(
    ours: Any, callbacks: list[Any], has_local_variables: bool, begin: Callable[[], None]
) -> Outcome:
    """Calls `begin`, which runs each `on_train_begin`, and then goes where the root has gone."""
    backup = next((one for one in callbacks if hasattr(one, "backup_dir")), None)
    later = callbacks[callbacks.index(ours) + 1 :]
    folder = backup and str(backup.backup_dir)
    own = _Plan(any(map(_may_load_weights, later)), folder, has_local_variables)
    plans: dict[int, _Plan] = _gather(own)
    root, roots = ours.root_rank, plans.get(ours.root_rank, own)
    has_shards = any(plan.has_local_variables for plan in plans.values())
    # Ranks that wrote and deleted the same files would race, and only the root's backup is used.
    if folder and folder == roots.backup_folder and place().rank != root and not has_shards:
        callbacks.remove(backup)
    begin()
    may_have_loaded = any(plan.may_load_weights for plan in plans.values())
    if root not in plans or not any(plan.backup_folder for plan in plans.values()):
        return Outcome(False, may_have_loaded)
    position = _position(ours.model, (ours.params or {}).get("steps"))
    positions = _gather(position)
    for rank, theirs in positions.items():
        if theirs != positions[root] and plans[rank].has_local_variables:
            raise HorovodMismatchError(
                f"{_NAME}: rank {rank} has local variables, but its backup is "
                f"{_describe(theirs)} and rank {root}'s is {_describe(positions[root])}; give "
                "every rank a BackupAndRestore with a folder of its own"
            )
    if position != positions[root]:
        _go_to(ours.model, positions[root])
    return Outcome(any(positions.values()), may_have_loaded)


def _describe(position: tuple[int, int] | None) -> str:
    return "missing" if position is None else "at epoch {}, step {}".format(*position)
