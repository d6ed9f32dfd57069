"""What the exchanges of PyTorch's optimizers have in common."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from horovod.common import exchange
from horovod.torch._optim.checksums import start_checksums
from horovod.torch._optim.options import Options, parameters_of
from horovod.torch._optim.parameters import shape_of


class Exchange(exchange.Exchange):
    def __init__(self, optimizer: Any, options: Options, **gradients: Any) -> None:
        self.options = options
        self.optimizer = weakref.ref(optimizer)
        self.refusal = ""  # Why no backward pass may reach the optimizer at present.
        identity = [(name, shape_of(p)) for name, p in options.ordered(parameters_of(optimizer))]
        super().__init__(options, (options.process_set.process_set_id, identity), **gradients)

    def find_parameters(self) -> None:
        """Called when the optimizer's parameters may have changed."""

    def gradients_cleared(self) -> None:
        """Called after `zero_grad()`."""

    def wrap_closure(self, closure: Callable[..., Any], is_certain: bool) -> Callable[..., Any]:
        return closure

    def step(self, optimizer: torch.optim.Optimizer, local_step: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _start_checksums(self) -> None:
        named = self.options.ordered(parameters_of(self.optimizer()))
        self._checked = [name for name, _ in named], start_checksums([p for _, p in named])

    def _finish_checksums(self) -> tuple[list[str], list[int]]:
        names, finish = self._checked
        return names, finish()
