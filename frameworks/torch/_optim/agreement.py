"""The ranks compare the state of their gradients, and agree on which to reduce."""

import array
import hashlib
from enum import IntEnum
from typing import NamedTuple, TypeVar

import torch
from horovod.common.collectives import gather_by_rank
from horovod.common.constants import ALLREDUCE, WAIT_FOLLOWS, WITHOUT_JOINED, Sum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.torch._optim.gradient import ABSENT, LOCAL
from horovod.torch._submit import submit

Value = TypeVar("Value")


class Progress(IntEnum):
    """What has become of the last exchange's result."""

    NONE = 0  # There has been none since the last step, or it was dropped.
    READY = 1  # It is waiting for step().
    RESTARTED = 2  # It was dropped without a step, and another backward pass has run.


class Sent(IntEnum):
    """Whether a bucket has been sent in this exchange."""

    NO = 0
    YES = 1
    STALE = 2  # It has, but a gradient in it may have changed since.


class Report(NamedTuple):
    """One rank's state in an exchange. Gradients are indexed in the optimizer's agreed order."""

    steps: int
    progress: int
    states: bytes
    checksums: list[int]  # For gradients that hold a reduced result; otherwise 0.
    sparse_dims: dict[int, int]  # For sparse gradients.
    buckets: bytes
    arrivals: list[int]  # The gradients in order of arrival; empty if the plan has them all.


class Agreement(NamedTuple):
    active: int  # How many ranks took part; the others have joined.
    dense: list[int]  # The gradients to reduce.
    sparse: dict[int, int]
    buckets: bytes  # Each bucket's `Sent`, combined over the ranks.
    arrivals: list[int]
    has_diverged: bool = False  # Some gradients are due only because the ranks' results differ.


def compare(
    value: Value, name: str, process_set: ProcessSet, flags: int
) -> tuple[int, dict[int, Value]]:
    """How many ranks took part, and each rank's value; or just one value, if all are equal.

    They nearly always are, and one allreduce of their hashes shows it.
    """
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    own = int.from_bytes(digest, "little", signed=True)
    numbers = array.array("q", (1, own))
    sums = torch.frombuffer(numbers, dtype=torch.int64)
    flags |= WAIT_FOLLOWS
    submit(ALLREDUCE, sums, sums, name, process_set, Sum, 1.0, 1.0, flags, None, None).wait()
    active, total = numbers
    if (total - active * own) % 2**64 == 0:
        return active, {0: value}
    return active, gather_by_rank(value, name, process_set, WITHOUT_JOINED)


def _check_in_step(reports: dict[int, Report], name: str) -> None:
    (first_rank, first), *others = reports.items()
    for rank, report in others:
        if len(report.states) != len(first.states):
            raise HorovodMismatchError(
                f"{name}: rank {rank}'s optimizer has {len(report.states)} parameters, rank "
                f"{first_rank}'s has {len(first.states)}; build the same optimizers, in the same "
                "order, on every rank"
            )
        if report.steps != first.steps:
            raise HorovodMismatchError(
                f"{name}: the ranks are on different steps: rank {rank} has taken {report.steps}, "
                f"rank {first_rank} has taken {first.steps}; call step() on all ranks or on none"
            )
    by_progress = {report.progress: rank for rank, report in reversed(reports.items())}
    if Progress.READY in by_progress and Progress.RESTARTED in by_progress:
        raise HorovodMismatchError(
            f"{name}: the ranks are on different steps: rank {by_progress[Progress.RESTARTED]} has "
            f"dropped a batch's gradients and begun another, which rank "
            f"{by_progress[Progress.READY]} has not; skip a batch on all ranks or on none"
        )


def _combine_buckets(reports: list[Report]) -> bytes:
    """A bucket is stale if it is stale on any rank, and otherwise sent if any rank has sent it."""
    return bytes(
        Sent.STALE if Sent.STALE in states else Sent.YES if Sent.YES in states else Sent.NO
        for states in zip(*(report.buckets for report in reports), strict=True)
    )


def agree(own: Report, name: str, process_set: ProcessSet) -> Agreement:
    active, reports = compare(own, name, process_set, 0)
    _check_in_step(reports, name)
    first, *others = everyone = list(reports.values())
    if not others and LOCAL not in first.states:  # As in nearly every step().
        return Agreement(active, [], {}, first.buckets, [])
    due = {i for report in everyone for i, state in enumerate(report.states) if state == LOCAL}
    local_count = len(due)
    # A result that the ranks have edited differently is averaged, so the replicas cannot drift.
    for report in others:
        due.update(
            i
            for i, (theirs, ours) in enumerate(zip(report.states, first.states, strict=True))
            if theirs != ours or report.checksums[i] != first.checksums[i]
        )
    sparse = {
        i: sparse_dim
        for report in everyone
        for i, sparse_dim in report.sparse_dims.items()
        if i in due
        and all(r.states[i] == ABSENT or r.sparse_dims.get(i) == sparse_dim for r in everyone)
    }
    return Agreement(
        active,
        sorted(due - sparse.keys()),
        dict(sorted(sparse.items())),
        _combine_buckets(everyone) if others else first.buckets,
        [i for report in everyone for i in report.arrivals],
        len(due) > local_count,
    )
