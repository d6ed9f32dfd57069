"""Checksums of gradients, which show when the ranks' copies of a result differ."""

from collections.abc import Iterator

import torch
from horovod.torch import _gpu
from horovod.torch._internals import flatten_all
from horovod.torch._submit import fingerprint
from torch import Tensor

# A hash; or on a GPU the sampled values themselves, since hashing them would wait for the GPU.
Sample = int | Tensor

_MOST_BYTES_AT_ONCE = 32 << 20
_COLUMNS = 1021  # A prime, so that a tensor's own rows do not line up with these.


def checksum(grad: Tensor, whole: bool) -> int:
    """For host memory: a hash of its values or, unless `whole`, of a sample of them."""
    if grad.is_sparse:
        merged = grad.detach().coalesce()
        return checksum(merged.indices(), whole) ^ checksum(merged.values(), whole)
    found = fingerprint(grad, whole)
    return checksum(grad.contiguous(), whole) if found is None else found


def _dense_parts(grad: Tensor) -> list[Tensor]:
    if not grad.is_sparse:
        return [grad.detach().resolve_conj().resolve_neg()]
    merged = grad.detach().coalesce()
    return [merged.indices(), merged.values()]


def sample_of(grad: Tensor) -> Sample:
    if not _gpu.holds(grad):
        return checksum(grad, False)
    values = _dense_parts(grad)[-1].flatten()
    few = values[:: (len(values) // 256) | 1]
    return few.new_empty(few.shape).copy_(few).view(torch.uint8)


def has_sample(grad: Tensor, sample: Sample) -> bool:
    now = sample_of(grad)
    if isinstance(now, Tensor) and isinstance(sample, Tensor):
        return now.device == sample.device and torch.equal(now, sample)
    return type(now) is type(sample) and bool(now == sample)


def _runs(grads: dict[int, Tensor]) -> Iterator[list[tuple[int, Tensor]]]:
    """The gradients' dense parts, in lists of one device and dtype, which can be concatenated."""
    runs: dict[object, tuple[list[tuple[int, Tensor]], int]] = {}
    for index, grad in grads.items():
        for part in _dense_parts(grad):
            run, size = runs.pop((part.device, part.dtype), ([], 0))
            run.append((index, part))
            size += part.numel() * part.element_size()
            if size >= _MOST_BYTES_AT_ONCE:
                yield run
            else:
                runs[part.device, part.dtype] = run, size
    yield from (run for run, _ in runs.values())


def checksums_on_gpu(grads: dict[int, Tensor]) -> dict[int, int]:
    """Checksums of whole gradients; waits for the GPU. Many share one, to save kernel launches."""
    digests = []
    for run in _runs(grads):
        flat = flatten_all([part for _, part in run])
        words = flat.view(torch.int16 if flat.element_size() == 2 else torch.int32)
        rows, rest = words.tensor_split([len(words) // _COLUMNS * _COLUMNS])
        sums = rows.view(len(rows) // _COLUMNS, _COLUMNS).sum(0, dtype=torch.int64)
        digests.append(([index for index, _ in run], torch.cat([sums, rest.long()])))
    found = dict.fromkeys(grads, 0)
    for indices, digest in digests:
        value = hash(tuple(digest.tolist()))
        for index in indices:
            found[index] = hash((found[index], value))
    return found
