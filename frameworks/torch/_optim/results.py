"""The memory that a bucket's results are written to, and that may then become the gradients."""

import contextlib
import mmap
import weakref

import torch
from horovod.torch._submit import Tensors
from torch import Tensor

# Below this, copying a result back is as quick as making a tensor on the bucket's memory.
_SMALLEST_LOAN = 256 << 10


def blank_like(parameter: Tensor) -> Tensor:
    """The dtype, shape and strides of a dense gradient, with no memory."""
    dtype = getattr(parameter, "grad_dtype", None) if parameter.is_leaf else None
    return torch.empty_like(parameter.detach(), dtype=dtype, device="meta")


class HostResults:
    """One block with a slot for each result. A slot can be lent out as the `.grad` tensor.

    A loan saves copying the result to `.grad`. The block must not be written while any loan is
    alive.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._blanks = [blank_like(parameter) for parameter in parameters]
        self._extents: list[slice] = []
        end = 0
        for blank in self._blanks:
            begin = -(-end // blank.element_size()) * blank.element_size()
            end = begin + blank.numel() * blank.element_size()
            self._extents.append(slice(begin, end))
        block = mmap.mmap(-1, max(end, 1), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Only a hint, which not every kernel takes.
            block.madvise(mmap.MADV_HUGEPAGE)
        self._block = memoryview(block)
        self._loans: list[weakref.ref[memoryview]] = []
        self._slots = tuple(self._tensor(i, self._block[e]) for i, e in enumerate(self._extents))
        self._is_large = [extent.stop - extent.start >= _SMALLEST_LOAN for extent in self._extents]

    def take_slots(self) -> Tensors:
        return self._slots

    def _tensor(self, index: int, memory: memoryview) -> Tensor:
        blank = self._blanks[index]
        with torch.inference_mode(False):
            if not memory:
                return torch.empty_like(blank, device="cpu")
            flat = torch.frombuffer(memory, dtype=blank.dtype)
            # `.data`, because older scripts call `detach_()` on gradients, which a view refuses.
            return flat.as_strided(blank.shape, blank.stride()).data

    def lend(self, index: int, slot: Tensor) -> Tensor | None:
        """A tensor on the slot's memory, if that is better than a copy."""
        if not self._is_large[index]:
            return None
        # The tensor's storage keeps this memoryview alive, whoever else comes to share it.
        memory = self._block[self._extents[index]]
        self._loans.append(weakref.ref(memory))
        return self._tensor(index, memory)

    def is_lent(self) -> bool:
        self._loans = [loan for loan in self._loans if loan() is not None]
        return bool(self._loans)


class GpuResults:
    """A new block for each send, from PyTorch's allocator. It is freed with its last gradient.

    The slots of one dtype are contiguous, so NCCL reduces them in place.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._sizes: dict[tuple[torch.dtype, torch.device], int] = {}
        self._places = []
        for parameter in parameters:
            blank = blank_like(parameter)
            kind = blank.dtype, parameter.device
            offset = self._sizes.get(kind, 0)
            self._sizes[kind] = offset + blank.numel()
            self._places.append((kind, (blank.shape, blank.stride(), offset)))

    def take_slots(self) -> Tensors:
        with torch.inference_mode(False):
            blocks = {
                (dtype, device): torch.empty(size, dtype=dtype, device=device)
                for (dtype, device), size in self._sizes.items()
            }
            return tuple(blocks[kind].as_strided(*place).data for kind, place in self._places)

    def lend(self, index: int, slot: Tensor) -> Tensor | None:
        return slot

    def is_lent(self) -> bool:
        return False
