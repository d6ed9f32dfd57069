"""Which rank updates which shard of each parameter. Every rank computes the same assignment."""

import itertools
import math
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

State = dict[Any, Any]
Split = Literal["elements", "tensors"]

# PyTorch's optimizers that update each element independently, and each tensor independently.
_BY_ELEMENTS = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
_BY_TENSORS = "SparseAdam Adafactor Muon"


def choose_split(local_class: type, sharded: object) -> Split:
    """How finely an optimizer of this class can be split, given the user's `sharded`."""
    if sharded is not True and sharded not in ("elements", "tensors"):
        raise ValueError(f"sharded is {sharded!r}; it must be True, False, 'elements' or 'tensors'")
    name = local_class.__name__
    if issubclass(local_class, torch.optim.LBFGS):
        raise ValueError(
            f"{name} cannot be sharded, since each of its steps depends on all parameters at once; "
            "leave sharded at False"
        )
    # A subclass counts as its PyTorch base unless it adds a method, which could change the update.
    known = next(
        (
            base
            for base in local_class.__mro__
            if base.__module__.startswith("torch.optim") or _adds_methods(base)
        ),
        local_class,
    )
    is_ours = getattr(torch.optim, known.__name__, None) is known
    if is_ours and known.__name__ in _BY_TENSORS.split():
        if sharded == "elements":
            raise ValueError(f"{name} is not element-wise; pass sharded=True or 'tensors'")
        return "tensors"
    if sharded == "tensors":
        return "tensors"
    if sharded == "elements" or (is_ours and known.__name__ in _BY_ELEMENTS.split()):
        return "elements"
    raise ValueError(
        f"sharded=True cannot tell whether {name} may be split: if its step takes a norm over all "
        "parameters, say, the result would be wrong. Pass sharded='tensors' if each parameter's "
        "update depends on that parameter alone, or 'elements' if each element's does"
    )


def _adds_methods(one: type) -> bool:
    return any(callable(value) and not name.startswith("__") for name, value in vars(one).items())


class Shard(NamedTuple):
    """One rank's part of a parameter: all of it, or some rows along one dimension."""

    owner: int  # A position in the process set.
    rows: tuple[int, int, int] | None  # The dimension, the first row, and how many.

    def of(self, tensor: Tensor) -> Tensor:
        """A view of this part, unless the tensor is sparse."""
        if self.rows is None:
            return tensor
        return tensor.narrow_copy(*self.rows) if tensor.is_sparse else tensor.narrow(*self.rows)

    def state_of(self, state: State, parameter: Tensor) -> State:
        """This part of a parameter's whole state, in memory of its own."""
        own = dict(state)
        for key, value in state.items() if self.rows else ():
            if follows_shape(key, value, parameter.shape):
                part = self.of(value)
                own[key] = (
                    part if part.is_sparse else part.clone(memory_format=torch.contiguous_format)
                )
        return own


def follows_shape(key: object, value: object, shape: torch.Size) -> bool:
    """True if a state entry has a value for each element, and False if it is one scalar."""
    own = getattr(value, "shape", None)
    if own == shape:
        return True
    if isinstance(value, Number | str | None) or (own is not None and math.prod(own) == 1):
        return False
    raise ValueError(
        f"the optimizer's state {key!r} is neither one number nor a tensor of its parameter's "
        "shape, so its shares could not be put together for saving; pass sharded='tensors'"
    )


def check_apart(named: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses parameters that share memory: one owner's update would overwrite the other's."""
    spans = sorted(
        (p.data_ptr(), p.nbytes if p.is_contiguous() else 1, name) for name, p in named if p.numel()
    )
    for (start, size, name), (next_start, _, next_name) in itertools.pairwise(spans):
        if next_start < start + size:
            raise ValueError(
                f"{name!r} and {next_name!r} share their memory, so they cannot be sharded; tie "
                "weights by using one Parameter twice, and not through .data"
            )


def _level(loads: Sequence[int], more: int) -> float:
    """The load that the least loaded ranks reach if `more` elements are spread over them."""
    ascending = sorted(loads)
    return min((sum(ascending[:n]) + more) / n for n in range(1, len(loads) + 1))


def _cut(shape: Sequence[int], loads: list[int], level: float) -> list[Shard]:
    ranks, elements = len(loads), torch.Size(shape).numel()
    if elements <= 1:
        return _give_whole(elements, loads)
    # Cut the outermost dimension that is long enough, so that a shard is usually contiguous.
    dimension = next((d for d, size in enumerate(shape) if size >= ranks), shape.index(max(shape)))
    rows, row = shape[dimension], elements // shape[dimension]
    counts, left = {}, rows
    for owner in range(ranks):
        if (count := min(left, int(max(level - loads[owner], 0) // row))) > 0:
            counts[owner] = count
            loads[owner] += count * row
            left -= count
            if not left:
                break
    for _ in range(left):  # Fewer rows are left than there are ranks.
        owner = loads.index(min(loads))
        counts[owner] = counts.get(owner, 0) + 1
        loads[owner] += row
    shards, first = [], 0
    for owner, count in sorted(counts.items()):
        shards.append(Shard(owner, None if count == rows else (dimension, first, count)))
        first += count
    return shards


def _give_whole(elements: int, loads: list[int]) -> list[Shard]:
    owner = loads.index(min(loads))
    loads[owner] += elements
    return [Shard(owner, None)]


def assign_shards(
    parameters: Iterable[Tensor], loads: list[int], split: Split
) -> dict[Tensor, list[Shard]]:
    """Shards more parameters. `loads` is each rank's element count so far, and is updated.

    The ranks are filled one after another, so few tensors are cut, however many ranks there are.
    """
    largest_first = sorted(parameters, key=lambda parameter: -parameter.numel())
    if split == "tensors":
        return {one: _give_whole(one.numel(), loads) for one in largest_first}
    level = _level(loads, sum(one.numel() for one in largest_first))
    return {one: _cut(one.shape, loads, level) for one in largest_first}
