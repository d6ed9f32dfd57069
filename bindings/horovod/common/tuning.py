"""`--autotune`: a plain search, during training, for the settings that give the shortest step."""

import collections
import functools
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Generator, Hashable
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple, TextIO, TypeVar

from horovod.common import _core
from horovod.common.collectives import gather_by_rank
from horovod.common.constants import WITHOUT_JOINED
from horovod.common.job import host_name, place
from horovod.common.process_sets import ProcessSet

Value = TypeVar("Value")

_MEBIBYTE = 1 << 20
_SIZES = [mebibytes * _MEBIBYTE for mebibytes in (16, 64, 256, 4, 1)]  # The default is the first.
_FINAL_ROUNDS = 3
# A smaller gain may be noise, so the earlier trial is kept.
_LEAST_GAIN = 0.02


class Trial(NamedTuple):
    bucket_bytes: int
    hierarchical: bool

    def __str__(self) -> str:
        flag = "hierarchical-allreduce" if self.hierarchical else "no-hierarchical-allreduce"
        return f"--bucket-mb {self.bucket_bytes / _MEBIBYTE:g} --{flag}"


def is_on() -> bool:
    return bool(_core.parse_setting("HOROVOD_AUTOTUNE"))


def warn_if_on(what: str) -> None:
    if is_on():
        warnings.warn(f"HOROVOD_AUTOTUNE is set, but {what} is not tuned", stacklevel=2)


def configured() -> Trial:
    names = "HOROVOD_HIERARCHICAL_ALLREDUCE", "HOROVOD_TORUS_ALLREDUCE"
    bucket_bytes = int(_core.parse_setting("HOROVOD_BUCKET_BYTES"))
    return Trial(bucket_bytes, any(map(_core.parse_setting, names)))


def search(start: Trial, effect: Callable[[Trial], Hashable]) -> Generator[Trial, float, Trial]:
    """Yields each trial, is sent its step time, and returns the best.

    Trials with the same `effect` are timed only once.
    """
    times: dict[Trial, list[float]] = {}

    def best(count: int) -> list[Trial]:
        return sorted(times, key=lambda trial: statistics.median(times[trial]))[:count]

    def try_new(*trials: Trial) -> Generator[Trial, float, None]:
        for trial in trials:
            if effect(trial) not in map(effect, times):
                times[trial] = [(yield trial)]

    yield from try_new(start, start._replace(hierarchical=not start.hierarchical))
    usual, *others = [best(1)[0]._replace(bucket_bytes=size) for size in _SIZES]
    yield from try_new(usual, *others)
    # A machine's speed drifts, so the two best trials are timed again, interleaved with the
    # starting trial and the default size, which one slow sample must not rule out. Only these times
    # count.
    effects = set(map(effect, (start, usual, *best(2))))
    finalists = [trial for trial in times if effect(trial) in effects]
    times = {trial: [] for trial in finalists}
    for trial in finalists * _FINAL_ROUNDS if len(finalists) > 1 else ():
        times[trial].append((yield trial))
    winner = finalists[0]
    for trial in finalists[1:]:
        if statistics.median(times[trial]) < statistics.median(times[winner]) * (1 - _LEAST_GAIN):
            winner = trial
    return winner


def _log_file() -> TextIO | None:
    path = os.environ.get("HOROVOD_AUTOTUNE_LOG")
    return _open_log(path) if path and place().rank == 0 else None


@functools.cache
def _open_log(path: str) -> TextIO:
    try:
        file = open(path, "w", buffering=1)  # noqa: SIM115 - It is the process's, to its end.
    except OSError as error:
        raise ValueError(
            f"HOROVOD_AUTOTUNE_LOG is {path!r}, which cannot be written: {error}"
        ) from None
    print("optimizer,bucket_bytes,hierarchical_allreduce,step_seconds,chosen", file=file)
    return file


class Tuner:
    """One optimizer's search. All ranks use the same mean times, so all have the same `trial`."""

    def __init__(self, process_set: ProcessSet, effect: Callable[[Trial], Hashable]) -> None:
        self._process_set, self._effect = process_set, effect
        self._chosen: Trial | None = None
        _log_file()  # So that a bad path fails before any training.
        self.reset()

    def reset(self) -> None:
        """Restarts the search when the ranks may be out of step, as after a join or a reset."""
        self.trial = configured()
        self._search: Generator[Trial, float, Trial] | None = None
        self._has_synced_choice = False
        self._warmups = int(_core.parse_setting("HOROVOD_AUTOTUNE_WARMUP_SAMPLES"))
        steps = int(_core.parse_setting("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE"))
        # The first step with new settings also makes its buckets, and is not timed.
        self._ends: collections.deque[float] = collections.deque(maxlen=steps + 1)

    def stepped(self, name: str) -> None:
        """Every rank calls this at the end of each step."""
        if not self._has_synced_choice:
            self._has_synced_choice = True
            self._chosen = next(filter(None, self._of_all(self._chosen, name)), None)
        if self._chosen is not None:
            self.trial = self._chosen
            return
        self._ends.append(perf_counter())
        if len(self._ends) != self._ends.maxlen:
            return
        own = statistics.median(later - earlier for earlier, later in pairwise(self._ends))
        self._ends.clear()
        if self._warmups > 0:
            self._warmups -= 1
            return
        seconds = statistics.fmean(self._of_all(own, name))
        if self._search is None:
            self._search = search(self.trial, self._effect_here(name))
            next(self._search)
        self._log(name, seconds)
        try:
            self.trial = self._search.send(seconds)
        except StopIteration as end:
            self.trial = self._chosen = end.value
            self._log(name, None)

    def _effect_here(self, name: str) -> Callable[[Trial], Hashable]:
        """Ignores `hierarchical` unless there are several hosts, and one has several ranks."""
        hosts = self._of_all(host_name(), name)
        if 1 < len(set(hosts)) < len(hosts):
            return self._effect
        return lambda trial: self._effect(trial._replace(hierarchical=False))

    def _of_all(self, value: Value, name: str) -> list[Value]:
        return [
            *gather_by_rank(value, f"{name}.tuning", self._process_set, WITHOUT_JOINED).values()
        ]

    def _log(self, name: str, seconds: float | None) -> None:
        """Logs the current trial. `seconds` is None if it is the final choice."""
        if place().rank != self._process_set.ranks[0]:
            return
        result = "is the choice" if seconds is None else f"takes {seconds * 1e3:.2f} ms a step"
        print(f"horovod: autotune: {name}: {self.trial} {result}", file=sys.stderr)
        if file := _log_file():
            size, hierarchical = self.trial
            row = (
                name,
                size,
                int(hierarchical),
                "" if seconds is None else seconds,
                int(seconds is None),
            )
            print(*row, sep=",", file=file)
