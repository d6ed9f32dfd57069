"""Which gradients share a bucket. Every rank makes the same plan from the same facts."""

from collections.abc import Collection, Iterable

from horovod.common.bucketing import cut_by_size, cut_evenly
from horovod.common.constants import OTHER_HIERARCHY
from horovod.common.tuning import Trial, configured
from horovod.torch._optim.bucket import Bucket
from horovod.torch._optim.gradient import Gradient
from horovod.torch._optim.options import Options

# A gradient that no rank has produced for this many exchanges, as after freezing, is dropped from
# the plan. Until then its bucket never fills, and so cannot be sent early.
_MAX_IDLE_EXCHANGES = 8


def _bytes_of(gradient: Gradient) -> int:
    return gradient.parameter.numel() * gradient.parameter.element_size()


def cut(order: list[Gradient], options: Options, bucket_bytes: int) -> list[list[Gradient]]:
    if isinstance(options.groups, int):
        return cut_evenly(order, options.groups)
    group_of = {id(p): number for number, group in enumerate(options.groups or ()) for p in group}
    lists: dict[int | None, list[Gradient]] = {}
    for gradient in order:
        lists.setdefault(group_of.get(id(gradient.parameter)), []).append(gradient)
    return [*cut_by_size(lists.pop(None, []), _bytes_of, bucket_bytes), *lists.values()]


class Plan:
    def __init__(self, name: str, order: list[Gradient], options: Options, trial: Trial) -> None:
        """`order` is the order in which the gradients are expected to arrive."""
        self.order, self.trial = order, trial
        flags = 0 if trial.hierarchical == configured().hierarchical else OTHER_HIERARCHY
        self.buckets = [
            Bucket(f"{name}.bucket.{number}", gradients, options, flags)
            for number, gradients in enumerate(cut(order, options, trial.bucket_bytes))
        ]
        self.bucket_of = {g: bucket for bucket in self.buckets for g in bucket.gradients}
        self._idle: dict[Gradient, int] = {}

    def revise(
        self, due: Collection[Gradient], arrivals: Iterable[Gradient]
    ) -> list[Gradient] | None:
        """Records an exchange. Returns the order for a new plan if one is needed, or else None."""
        self._idle = {g: self._idle.get(g, 0) + 1 for g in self.order if g not in due}
        all_planned = len(self.order) - len(self._idle) == len(due)
        if all_planned and max(self._idle.values(), default=0) < _MAX_IDLE_EXCHANGES:
            return None
        kept = [g for g in self.order if self._idle.get(g, 0) < _MAX_IDLE_EXCHANGES]
        return list(dict.fromkeys([*(g for g in arrivals if g in due), *due, *kept]))

    def discard(self) -> None:
        for bucket in self.buckets:
            bucket.discard()
