"""The arguments of DistributedOptimizer, checked."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from horovod.common.constants import Adasum, Average, Max, Min, Product, Sum
from horovod.common.process_sets import ProcessSet
from horovod.torch.compression import check_compression
from torch import Tensor


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_passes(passes: Any) -> int:
    if not isinstance(passes, Integral) or int(passes) < 1:
        raise ValueError(f"backward_passes_per_step is {passes!r}; it must be an int, at least 1")
    return int(passes)


def read_names(
    named_parameters: Iterable[tuple[str, Tensor]] | None, optimizer: torch.optim.Optimizer
) -> list[tuple[str, Tensor]]:
    pairs = [] if named_parameters is None else list(named_parameters)
    if not all(isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], Tensor) for p in pairs):
        raise ValueError(
            "named_parameters must give (name, parameter) pairs, as model.named_parameters() does"
        )
    uses = Counter(name for name, _ in {(name, id(parameter)) for name, parameter in pairs})
    if repeated := sorted(str(name) for name, count in uses.items() if count > 1):
        raise ValueError(
            f"named_parameters has duplicates: {', '.join(repeated)}; give each parameter a name "
            "of its own, or leave named_parameters out"
        )
    named = {id(parameter) for _, parameter in pairs}
    unnamed = [i for i, p in enumerate(parameters_of(optimizer)) if id(p) not in named]
    if pairs and unnamed:
        raise ValueError(
            f"named_parameters leaves {len(unnamed)} of the optimizer's parameters not named, the "
            f"first at position {unnamed[0]}; name them all, or leave named_parameters out"
        )
    return [(str(name), parameter) for name, parameter in pairs]


def read_groups(groups: Any, num_groups: int) -> int | list[list[Tensor]] | None:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; pass groups", DeprecationWarning, 3)
        groups = num_groups if groups is None else groups
    if groups is None:
        return None
    if isinstance(groups, Integral) and int(groups) >= 0:
        return int(groups) or None
    if isinstance(groups, list | tuple) and all(
        isinstance(group, Iterable) and not isinstance(group, Tensor) for group in groups
    ):
        lists = [list(group) for group in groups]
        if all(isinstance(parameter, Tensor) for group in lists for parameter in group):
            return lists
    raise ValueError("groups must be a non-negative int, or a list of lists of parameters")


@dataclass
class Options:
    names: list[tuple[str, Tensor]]
    compression: Any
    passes_per_step: int
    op: int
    predivide_factor: float
    groups: int | list[list[Tensor]] | None
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        check_compression(self.compression)
        self.passes_per_step = check_passes(self.passes_per_step)
        if self.op not in (Average, Sum, Adasum, Min, Max, Product):
            raise ValueError(
                f"op is {self.op!r}; it must be Average, Sum, Adasum, Min, Max or Product"
            )
        factor: object = self.predivide_factor
        if not isinstance(factor, Real) or not 0 < float(factor) < math.inf:
            raise ValueError(f"gradient_predivide_factor is {factor!r}; it must be above 0")
        if factor != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not isinstance(self.process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {self.process_set!r}")

    def ordered(self, parameters: list[Tensor]) -> list[tuple[str, Tensor]]:
        """Each parameter once, with its name, in an order that is the same on every rank."""
        names = {id(parameter): name for name, parameter in reversed(self.names)}
        distinct = list({id(parameter): parameter for parameter in parameters}.values())
        named = sorted(((names[id(p)], p) for p in distinct if id(p) in names), key=lambda e: e[0])
        return named + [(f"parameter {i}", p) for i, p in enumerate(distinct) if id(p) not in names]

    def has_peers(self) -> bool:
        """Whether this rank has anyone to exchange with. Raises before `init()`."""
        return self.process_set.included() and len(self.process_set.ranks) > 1
