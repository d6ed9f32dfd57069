"""Finding out whether the ranks hold the same model."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from horovod.common import preprocessing
from horovod.common.arguments import declared_local, identity_of
from horovod.common.collectives import gather_by_rank, require_same
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.job import host_name, place
from horovod.common.process_sets import ProcessSet

_NAME = "check_replicas"


class Replica(NamedTuple):
    name: str  # Keras numbers its layers across models, so this may differ between ranks.
    kind: str  # Its dtype, shape, and name or position, which must match on all ranks.
    digest: int | bytes


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def compare_replicas(tensors: Sequence[Replica], process_set: ProcessSet) -> None:
    """Raises on every rank unless all ranks have the same tensors."""
    place()
    total = _digest(repr([tensor[1:] for tensor in tensors]).encode())
    if len(set(gather_by_rank(total, _NAME, process_set).values())) == 1:
        if not tensors:
            raise ValueError("model has no tensors to compare; build it first")
        return
    require_same([tensor.kind for tensor in tensors], _NAME, _NAME, process_set)
    held = gather_by_rank((host_name(), [one.digest for one in tensors]), _NAME, process_set)
    differences = []
    for index, tensor in enumerate(tensors):
        ranks_by_digest: dict[object, list[int]] = {}
        for rank, (_, digests) in held.items():
            ranks_by_digest.setdefault(digests[index], []).append(rank)
        if len(ranks_by_digest) > 1:
            usual = max(ranks_by_digest.values(), key=len)  # The lowest rank wins a tie.
            differences.append((tensor.name, usual[0], sorted(held.keys() - set(usual))))
    name, usual_rank, (odd, *more) = differences[0]
    raise HorovodMismatchError(
        f"{_NAME}: {name!r} of rank {odd} on {held[odd][0]} differs from rank {usual_rank}'s"
        + f", as it does on {len(more)} more" * bool(more)
        + f"; {len(differences)} of {len(tensors)} tensors differ; broadcast the model after "
        "building or loading it, and change it in the same way on every rank"
    )


def describe(variables: Iterable[Any]) -> list[str]:
    """What must match for TensorFlow's or Keras's variables to be broadcast."""
    return [
        f"variable {index}, {getattr(one.dtype, 'name', one.dtype)}"
        + ("[...]" if getattr(one.shape, "rank", 0) is None else str(list(one.shape)))
        for index, one in enumerate(variables)
    ]


def compare_variables(model: Any, to_array: Callable[[Any], Any], process_set: ProcessSet) -> None:
    """`compare_replicas` for a Keras or TensorFlow model, or a list or dict of its variables."""
    layers = preprocessing.layers_of(model)
    if hasattr(model, "variables"):
        # A Keras model's `variables` include its random generators' and its metrics' state.
        own = getattr(model, "weights", None) or model.variables
        metrics = [one for metric in getattr(model, "metrics", ()) for one in metric.variables]
        left_out = set(map(identity_of, [*metrics, *declared_local()]))
        own = [one for one in own if identity_of(one) not in left_out]
        model = [one for one in own if "moving_" not in getattr(one, "name", "")]
    if not isinstance(model, Iterable) or hasattr(model, "dtype"):
        raise TypeError(f"model must be a model or a list of variables, not {type(model).__name__}")
    tensors = []
    for key, variable in model.items() if isinstance(model, Mapping) else enumerate(model):
        if hasattr(variable, "get_tensors"):  # Keras 2 lists a vocabulary among the weights.
            layers += [] if variable._layer in layers else [variable._layer]
            continue
        array = to_array(variable)
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        name = key if isinstance(key, str) else getattr(variable, "path", None)
        kind = f"variable {key}, {array.dtype}{list(array.shape)}"
        tensors.append(Replica(name or getattr(variable, "name", str(key)), kind, _digest(data)))
    for layer in layers:
        digest = _digest(preprocessing.as_bytes(layer))
        tensors.append(Replica(layer.name, type(layer).__name__, digest))
    compare_replicas(tensors, process_set)
