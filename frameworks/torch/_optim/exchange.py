"""What every kind of distributed optimizer has, and how the ranks tell which is which."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from horovod.common.collectives import gather_by_rank
from horovod.common.constants import WITHOUT_JOINED
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.job import Job
from horovod.common.process_sets import ProcessSet
from horovod.torch._optim.agreement import compare
from horovod.torch._optim.options import Options

Closure = Callable[[], Any]


class Exchange:
    """Used by the thread that trains, and by autograd on its behalf."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.roster = _rosters.setdefault(options.process_set, Roster())
        self.number: int | None = None  # The same on every rank, from its first use on.
        self.serial = self.roster.enrol(self)

    @property
    def name(self) -> str:
        return f"optimizer.{self.number}"

    def introduce(self) -> None:
        """Makes sure that it has a name. Every rank calls this."""
        self.roster.follow_epoch()
        if self.number is None:
            self.roster.meet([self], "optimizer.first_step", 0)

    def start_anew(self) -> None:
        """Forgets what the ranks had agreed on, which one that joined early has missed."""
        self.number = None

    def find_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        """Called when the optimizer's parameters may have changed."""

    def synchronize(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes the gradients final."""

    def gradients_cleared(self) -> None:
        """Called after `zero_grad()`."""

    def wrap_closure(self, optimizer: torch.optim.Optimizer, closure: Closure) -> Closure:
        return closure

    def step(self, optimizer: torch.optim.Optimizer, local_step: Closure) -> Any:
        raise NotImplementedError


class _Wish(NamedTuple):
    """The optimizers that one rank brings to a meeting."""

    numbers: list[int]
    serials: list[int]  # Of those that have no number yet,
    enrolled: int  # and, if there are any, how many optimizers this rank has made.


class Roster:
    """The optimizers of one process set on this rank."""

    def __init__(self) -> None:
        self.members: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()
        self._enrolled = 0
        self._numbered = 0
        self._epoch = Job.epoch

    def enrol(self, exchange: Exchange) -> int:
        self._enrolled += 1
        self.members[self._enrolled] = exchange
        return self._enrolled

    def follow_epoch(self) -> None:
        if self._epoch != Job.epoch:
            self._epoch = Job.epoch
            self._numbered = 0
            for exchange in list(self.members.values()):
                exchange.start_anew()

    def meet(self, due: Sequence[Exchange], name: str, flags: int) -> list[Exchange]:
        """The optimizers that are due on any rank, numbered, in the same order on all."""
        process_set = due[0].options.process_set
        alive = dict(self.members)
        numbered = {e.number: e for e in alive.values() if e.number is not None}
        serials = sorted(e.serial for e in due if e.number is None)
        numbers = sorted(e.number for e in due if e.number is not None)
        _, wishes = compare(
            _Wish(numbers, serials, self._enrolled if serials else 0), name, process_set, flags
        )
        if len(wishes) > 1:
            # One that some rank has already dropped is left out.
            own = set(numbered), set(alive), self._enrolled
            held = list(gather_by_rank(own, name, process_set, WITHOUT_JOINED).values())
            wanted = {number for wish in wishes.values() for number in wish.numbers}
            numbers = sorted(wanted.intersection(*(numbers for numbers, _, _ in held)))
            if len({enrolled for _, _, enrolled in held}) == 1:
                wanted = {serial for wish in wishes.values() for serial in wish.serials}
                serials = sorted(wanted.intersection(*(serials for _, serials, _ in held)))
            # Otherwise a rank has made one for itself, and the new ones are paired as they come.
            elif len({len(wish.serials) for wish in wishes.values()}) > 1:
                raise HorovodMismatchError(
                    "the ranks have made different numbers of distributed optimizers, and now use "
                    "different new ones, so these cannot be paired; make the same on every rank"
                )
        for serial in serials:
            alive[serial].number = self._numbered
            self._numbered += 1
        return [numbered[number] for number in numbers] + [alive[serial] for serial in serials]


_rosters: weakref.WeakKeyDictionary[ProcessSet, Roster] = weakref.WeakKeyDictionary()
