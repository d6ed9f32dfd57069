"""The base class of the gradient exchanges, and how the ranks match their optimizers."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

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
    """One optimizer's gradient exchange. Used by the training thread, and by autograd for it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.registry = _registries.setdefault(options.process_set, OptimizerRegistry())
        self.number: int | None = None  # The same on every rank, from its first use on.
        self.registry.register(self)

    @property
    def name(self) -> str:
        return f"optimizer.{self.number}"

    def ensure_number(self) -> None:
        """Agrees on this optimizer's number with the other ranks, if it has none. All call this."""
        self.registry.follow_epoch()
        if self.number is None:
            self.registry.negotiate([self], "optimizer.first_step", 0)

    def reset(self) -> None:
        """Forgets what the ranks have agreed on, since a rank that joined early has missed some."""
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


class OptimizerRegistry:
    """The optimizers of one process set on this rank."""

    def __init__(self) -> None:
        self.members: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()
        self._registered = 0
        self._numbered = 0
        self._epoch = Job.epoch

    def register(self, exchange: Exchange) -> None:
        self._registered += 1
        self.members[self._registered] = exchange

    def follow_epoch(self) -> None:
        if self._epoch != Job.epoch:
            self._epoch = Job.epoch
            self._numbered = 0
            for exchange in list(self.members.values()):
                exchange.reset()

    def negotiate(self, due: Sequence[Exchange], name: str, flags: int) -> list[Exchange]:
        """Returns the optimizers that are due on any rank, numbered, in the same order on all."""
        process_set = due[0].options.process_set
        alive = dict(self.members)
        numbered = {e.number: e for e in alive.values() if e.number is not None}
        # An optimizer that has no number yet is matched by its age: how many were created after it.
        # Extra optimizers that only one rank created earlier do not change that.
        new = {self._registered - serial: e for serial, e in alive.items() if e.number is None}
        numbers = sorted(number for number, e in numbered.items() if e in due)
        ages = sorted(age for age, e in new.items() if e in due)
        _, requests = compare((numbers, ages), name, process_set, flags)
        if len(requests) > 1:
            own = set(numbered), set(new)
            held = gather_by_rank(own, name, process_set, WITHOUT_JOINED).values()
            wanted = {number for theirs, _ in requests.values() for number in theirs}
            # Leave out any optimizer that some rank has already freed.
            numbers = sorted(wanted.intersection(*(theirs for theirs, _ in held)))
            wanted = {age for _, theirs in requests.values() for age in theirs}
            if all(wanted <= theirs for _, theirs in held):
                ages = sorted(wanted)
            # Otherwise a rank has since created an optimizer of its own, so its ages are off. The
            # new optimizers are then matched in order, which needs as many on every rank.
            elif len({len(theirs) for _, theirs in requests.values()}) > 1:
                raise HorovodMismatchError(
                    "a rank uses a new distributed optimizer that another rank does not have; "
                    "make the same ones on every rank"
                )
        for age in ages:
            new[age].number = self._numbered
            self._numbered += 1
        return [numbered[number] for number in numbers] + [new[age] for age in ages]


_registries: weakref.WeakKeyDictionary[ProcessSet, OptimizerRegistry] = weakref.WeakKeyDictionary()
