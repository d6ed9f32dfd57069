"""What every kind of distributed optimizer has: a name on which the ranks agree, and a step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from horovod.torch._optim.options import Options

Closure = Callable[[], Any]

_counts: Counter[tuple[object, ...]] = Counter()


class Exchange:
    """Used by the thread that trains, and by autograd on its behalf."""

    def __init__(self, options: Options, is_copy: bool) -> None:
        self.options = options
        # Optimizers are numbered as they are made. A copy may be made on one rank only, as for a
        # checkpoint, so copies are numbered apart, as they are first used.
        self._name = None if is_copy else self._next_name("optimizer")

    def _next_name(self, series: str) -> str:
        key = (series, self.options.process_set.process_set_id)
        _counts[key] += 1
        return f"{series}.{_counts[key] - 1}"

    @property
    def name(self) -> str:
        self._name = self._name or self._next_name("optimizer-copy")
        return self._name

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
